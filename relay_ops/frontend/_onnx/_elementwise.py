"""Elementwise operators. One scalar definition serves both kernels and arithmetic on lengths."""

import operator
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

import numpy as np
from tvm import relax, tirx

from topi import tir
from topi.spec import accumulator, is_float, is_integer
from topi.tir import Expr, constant

from .. import _tensors as tensors
from .._tensors import FORMULAS, is_nan, is_true, narrowed, select, wide_type
from ._graph import OnnxGraph
from ._registry import apply, converts
from ._values import (
    MAX_SYMBOLIC_SIZE,
    Value,
    dtype_named,
    dtype_of,
    from_entries,
    is_constant,
    is_known,
    is_small,
    shape_of,
)

_TRAINING_ERROR = "training mode is not supported"


def mapped(graph: OnnxGraph, scalar: Callable[..., Expr], *operands: Value) -> Value:
    shape: Any = graph.broadcast([shape_of(x) for x in operands])
    readers = [graph.reader(x, shape) for x in operands]
    if (
        all(is_known(x) and is_small(x) for x in operands)
        and 0 < np.prod(shape) <= MAX_SYMBOLIC_SIZE
    ):
        columns = [np.broadcast_to(x, shape).ravel().tolist() for x in operands]
        typed = [
            [_as_expr(x, dtype_of(y)) for x in xs] for xs, y in zip(columns, operands, strict=True)
        ]
        results = list(map(scalar, *typed))
        dtype = tir.dtype_of(results[0])
        if dtype in ("bool", "int32", "int64") and not tir.calls(results, tir.REQUIRE):
            return from_entries(map(graph.simplify, results), shape, dtype)
    return graph.compute(shape, lambda at: scalar(*(read(at) for read in readers)))


def _as_expr(entry: Any, dtype: str) -> Expr:
    return constant(entry, dtype) if isinstance(entry, int | float) else entry


def number(value: float, like: Expr) -> Expr:
    return constant(value, tir.dtype_of(like))


def _is_float(x: Expr) -> bool:
    return is_float(tir.dtype_of(x))


def wide(x: Expr) -> Expr:
    return x.astype(wide_type(tir.dtype_of(x)))


def _in_wide(formula: Callable[..., Expr]) -> Callable[..., Expr]:
    def scalar(*xs: Expr) -> Expr:
        result = formula(*map(wide, xs))
        return result if tir.dtype_of(result) == "bool" else result.astype(tir.dtype_of(xs[0]))

    return scalar


def _not(x: Expr) -> Expr:
    return select(x, tir.FALSE, tir.TRUE)


def _equal(first: Expr, second: Expr) -> Expr:
    if tir.dtype_of(first) == "bool":  # TVM cannot compare vectors of bools
        return select(first, second, _not(second))
    return FORMULAS["equal"](wide(first), wide(second))


def _extreme(name: str, *xs: Expr) -> Expr:
    """Returns the max or min of `xs`. Integers use TVM's own, which it can simplify in lengths."""
    return reduce(FORMULAS[f"{name}imum"] if _is_float(xs[0]) else getattr(tirx, name), xs)


def _cast(x: Expr, dtype: str) -> Expr:
    if not _is_float(x):
        return x.astype(accumulator(dtype)).astype(dtype)
    if dtype == "bool":
        return is_true(wide(x))
    return narrowed(wide(x).astype(wide_type(dtype)), dtype)


def _power(base: Expr, exponent: Expr) -> Expr:
    dtype = tir.dtype_of(base)
    if isinstance(exponent, tirx.IntImm | tirx.FloatImm) and exponent.value in (1, 2, 3):
        return reduce(operator.mul, [wide(base)] * int(exponent.value)).astype(dtype)
    real = accumulator(dtype) if _is_float(base) else "float64"
    return FORMULAS["pow"](wide(base).astype(real), wide(exponent).astype(real)).astype(dtype)


_SAME_NAME = """Acos Acosh Asin Asinh Atan Atanh Ceil Cosh Erf Expm1 Floor Greater IsNaN Less Log1p
Relu Round Sinh Tan"""
_ARITHMETIC: dict[str, Callable[..., Expr]] = {
    **{name: FORMULAS[name.lower()] for name in _SAME_NAME.split()},
    **{
        name: getattr(tirx, name.lower())
        for name in ("Cos", "Exp", "Log", "Sigmoid", "Sin", "Sqrt", "Tanh")
    },
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda x: x if tir.dtype_of(x) == "uint64" else tirx.abs(x),
    "Sign": lambda x: select(is_nan(x), x, FORMULAS["sign"](x)),
    "LessOrEqual": FORMULAS["less_equal"],
    "GreaterOrEqual": FORMULAS["greater_equal"],
    "Max": partial(_extreme, "max"),
    "Min": partial(_extreme, "min"),
    "Sum": lambda *xs: reduce(operator.add, xs),
    "Mean": lambda *xs: reduce(operator.add, xs) / len(xs),
    "PRelu": lambda x, slope: select(x < number(0, x), x * slope, x),
    "Reciprocal": lambda x: number(1, x) / x,
    "Softplus": lambda x: FORMULAS["relu"](x) + FORMULAS["log1p"](tirx.exp(-tirx.abs(x))),
}
_SCALARS: dict[str, Callable[..., Expr]] = {
    **{name: _in_wide(formula) for name, formula in _ARITHMETIC.items()},
    "Equal": _equal,
    "And": tirx.all,
    "Or": tirx.any,
    "Xor": lambda a, b: select(a, _not(b), b),
    "Not": _not,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
    "BitwiseXor": operator.xor,
    "BitwiseNot": operator.invert,
    "Where": select,
}
# Kept as graph operators on floats, so that TVM's passes can differentiate and match them.
_GRAPH_OPERATORS = {
    "Add": relax.op.add,
    "Sub": relax.op.subtract,
    "Mul": relax.op.multiply,
    "Div": relax.op.divide,
    "Neg": relax.op.negative,
    **{x: getattr(relax.op, x.lower()) for x in ("Exp", "Log", "Sigmoid", "Sqrt", "Tanh")},
}


def _convert(name: str, scalar: Callable[..., Expr], graph: OnnxGraph, *operands: Value) -> Value:
    if name not in _GRAPH_OPERATORS or dtype_of(operands[0]) not in ("float32", "float64"):
        return mapped(graph, scalar, *operands)
    return graph.emit(_GRAPH_OPERATORS[name](*graph.aligned(operands)[0]))


for _name, _scalar in _SCALARS.items():
    converts(_name)(partial(_convert, _name, _scalar))


def _division(
    graph: OnnxGraph, name: str, on_lengths: Callable[..., Expr], a: Value, b: Value
) -> Value:
    def scalar(x: Expr, y: Expr) -> Expr:
        if is_small(a) and is_known(a) and is_known(b) and graph.proves(tirx.all(x >= 0, y > 0)):
            return on_lengths(x, y)  # TVM simplifies floor division best
        return FORMULAS[name](x, y)

    return mapped(graph, _in_wide(scalar), a, b)


@converts("Div")
def _div(graph: OnnxGraph, a: Value, b: Value) -> Value:
    if is_float(dtype_of(a)):
        return _convert("Div", _in_wide(operator.truediv), graph, a, b)
    return _division(graph, "truncate_divide", operator.floordiv, a, b)


@converts("Mod")
def _mod(graph: OnnxGraph, a: Value, b: Value, fmod: int = 0) -> Value:
    if fmod or not is_float(dtype_of(a)):
        return _division(graph, "fmod" if fmod else "remainder", operator.mod, a, b)
    # The result has the divisor's sign, even where it is zero.
    return mapped(
        graph, _in_wide(lambda x, y: FORMULAS["copysign"](FORMULAS["remainder"](x, y), y)), a, b
    )


@converts("Pow")
def _pow(graph: OnnxGraph, base: Value, exponent: Value) -> Value:
    if is_float(dtype_of(base)) or is_float(dtype_of(exponent)):
        return mapped(graph, _power, base, exponent)
    power = tensors.integer_power(graph, *(cast(graph, x, "int64") for x in (base, exponent)))
    return cast(graph, power, dtype_of(base))


@converts("BitShift")
def _bit_shift(graph: OnnxGraph, x: Value, y: Value, direction: str) -> Value:
    return mapped(graph, _in_wide(FORMULAS[f"{direction.lower()}_shift"]), x, y)


@converts("Cast")
def _cast_to(
    graph: OnnxGraph, x: Value, to: int, saturate: int = 1, round_mode: str = "up"
) -> Value:
    """Ignores `saturate` and `round_mode`, which apply only to the unsupported 8-bit floats."""
    return cast(graph, x, dtype_named(to))


@converts("CastLike")
def _cast_like(
    graph: OnnxGraph, x: Value, like: Value, saturate: int = 1, round_mode: str = "up"
) -> Value:
    return cast(graph, x, dtype_of(like))


def cast(graph: OnnxGraph, x: Value, dtype: str) -> Value:
    if dtype_of(x) == dtype:
        return x
    if is_constant(x) and _is_defined(x, dtype):
        with np.errstate(over="ignore"):
            return x.astype(dtype)
    return mapped(graph, partial(_cast, dtype=dtype), x)


def _is_defined(x: np.ndarray, dtype: str) -> bool:
    """Whether every element has a defined cast. NumPy and kernels differ on out-of-range floats."""
    if not (is_float(dtype_of(x)) and is_integer(dtype)):
        return True
    numbers, limits = x.astype(np.float64), np.iinfo(dtype)
    return bool(((numbers > limits.min - 1.0) & (numbers < limits.max + 1.0)).all())


@converts("BitCast")
def _bit_cast(graph: OnnxGraph, x: Value, to: int) -> Value:
    if "bool" in (dtype_of(x), dtype_named(to)):
        raise NotImplementedError("the bits of a bool cannot be reinterpreted")
    return mapped(graph, partial(tirx.reinterpret, dtype_named(to)), x)


@converts("Clip")
def _clip(graph: OnnxGraph, x: Value, min: Value = None, max: Value = None) -> Value:
    for name, bound in ("Max", min), ("Min", max):
        if bound is not None:
            x = apply(
                graph, name, x, np.array(bound, dtype_of(x)) if isinstance(bound, float) else bound
            )
    return x


@converts("IsInf")
def _is_inf(
    graph: OnnxGraph, x: Value, detect_negative: int = 1, detect_positive: int = 1
) -> Value:
    wanted = [-np.inf] * bool(detect_negative) + [np.inf] * bool(detect_positive)
    return mapped(graph, lambda y: tir.any_of(y.equal(number(z, y)) for z in wanted), x)


@converts("Dropout")
def _dropout(
    graph: OnnxGraph, x: Value, ratio: Value = 0.5, training_mode: Value = None, seed: int = 0
) -> tuple[Value, Value]:
    if training_mode is not None:
        share = graph.entry(0.5 if ratio is None else ratio)
        drops = tirx.all(
            _as_expr(graph.entry(training_mode), "bool"), _as_expr(share, "float32") > 0
        )
        if graph.proves(drops):
            raise NotImplementedError(_TRAINING_ERROR)
        graph.require_between(tir.i64(drops), 0, 0, _TRAINING_ERROR)
        x = graph.checked(x)
    return x, graph.compute(shape_of(x), lambda at: tir.TRUE)
