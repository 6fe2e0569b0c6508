"""PyTorch's symbolic numbers, as TIR expressions."""

import math
import operator
from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import sympy
import torch
from tvm import tirx

from topi.spec import is_float
from topi.tir import Expr, constant, dtype_of, i64

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def as_expr(number: Any) -> Expr:
    if not isinstance(number, bool | int | float):
        return number
    kind = "bool" if isinstance(number, bool) else "int64" if isinstance(number, int) else "float64"
    return constant(number, kind)


def _real(x: Expr) -> Expr:
    return x.astype("float64")


def _promoting(function: Callable[..., Expr]) -> Callable[..., Expr]:
    """Wraps `function` to run on floats if any operand is one, and otherwise on integers."""

    def promoted(*operands: Expr) -> Expr:
        convert = _real if any(is_float(dtype_of(x)) for x in operands) else i64
        return reduce(function, map(convert, operands))

    return promoted


def _to_integer(rounding: Callable[[Expr], Expr], x: Expr) -> Expr:
    return i64(rounding(x) if is_float(dtype_of(x)) else x)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    if is_float(dtype_of(a)):
        return tirx.floor(a / b)
    return a // _nonzero(b)


def _modulo(a: Expr, b: Expr) -> Expr:
    return a - tirx.floor(a / b) * b if is_float(dtype_of(a)) else a % _nonzero(b)


def _nonzero(divisor: Expr) -> Expr:
    """Replaces a divisor of 0 by 1, since a length's expression cannot raise an error.

    The node of the division has the guard against 0.
    """
    if isinstance(divisor, tirx.IntImm) and int(divisor):
        return divisor
    return tirx.Select(divisor.equal(0), i64(1), divisor)


def _power(base: Expr, exponent: Expr) -> Expr:
    if isinstance(exponent, tirx.IntImm) and 0 <= int(exponent) <= 8:
        return math.prod([base] * int(exponent), start=constant(1, dtype_of(base)))
    return tirx.power(_real(base), _real(exponent))


def _bitwise(logical: Any, on_bits: Any) -> Callable[..., Expr]:
    return lambda *xs: reduce(logical if dtype_of(xs[0]) == "bool" else on_bits, xs)


# Each function's name in an FX graph, then the names of its classes in SymPy.
_SPELLINGS: dict[str, Callable[..., Expr]] = {
    "add sym_sum Add": _promoting(operator.add),
    "sub": _promoting(operator.sub),
    "mul Mul": _promoting(operator.mul),
    "floordiv FloorDiv CleanDiv": _promoting(_floor_divide),
    "mod Mod PythonMod": _promoting(_modulo),
    "sym_max max Max": _promoting(tirx.max),
    "sym_min min Min": _promoting(tirx.min),
    "eq Equality": _promoting(tirx.EQ),
    "ne Unequality": _promoting(tirx.NE),
    "lt StrictLessThan": _promoting(tirx.LT),
    "le LessThan": _promoting(tirx.LE),
    "gt StrictGreaterThan": _promoting(tirx.GT),
    "ge GreaterThan": _promoting(tirx.GE),
    "truediv IntTrueDiv FloatTrueDiv": lambda a, b: _real(a) / _real(b),
    "pow Pow FloatPow": _power,
    "PowByNatural": lambda a, b: i64(_power(a, b)),
    "neg": operator.neg,
    "pos Identity": lambda x: x,
    "abs Abs": tirx.abs,
    "sym_float ToFloat": _real,
    "sym_int trunc TruncToInt": i64,
    "floor FloorToInt": partial(_to_integer, tirx.floor),
    "ceil ceiling CeilToInt": partial(_to_integer, tirx.ceil),
    "round RoundToInt": partial(_to_integer, tirx.nearbyint),
    "sqrt sym_sqrt _sym_sqrt OpaqueUnaryFn_sqrt": lambda x: tirx.sqrt(_real(x)),
    "and_ And BitwiseFn_bitwise_and": _bitwise(tirx.all, operator.and_),
    "or_ Or BitwiseFn_bitwise_or": _bitwise(tirx.any, operator.or_),
    "sym_not not_ Not": tirx.Not,
    "sym_ite Where": tirx.Select,
}
FUNCTIONS = {name: function for names, function in _SPELLINGS.items() for name in names.split()}


def expression_of(value: Any) -> sympy.Basic:
    return value.node.expr if isinstance(value, SYMBOLIC) else sympy.sympify(value)


def translate(expression: sympy.Basic, known: Mapping[sympy.Basic, Any]) -> Expr:
    if expression in known:
        return as_expr(known[expression])
    if expression in (sympy.true, sympy.false):
        return as_expr(bool(expression))
    if expression.is_Number:
        return as_expr(int(expression) if expression.is_Integer else float(expression))
    if (function := FUNCTIONS.get(type(expression).__name__)) is None:
        raise NotImplementedError(f"the symbolic number {expression} cannot be computed")
    return function(*(translate(argument, known) for argument in expression.args))
