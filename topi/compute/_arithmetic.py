"""The functions of an expression, on TIR values.

Integers are held in 64 bits and half types as float32, whatever type they stand for.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
import tvm
from tvm import tirx

from ..spec import accumulator, is_float, is_integer
from ..tir import FORMULA, Expr, bits_of, collect, constant, dtype_of, formula, is_call

_COMPARE: dict[str, Callable[[Any, Any], Any]] = {
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "equal": tirx.EQ,
}
_LOOP_BITS = 48  # every kernel checks its sizes against this
_MAX_UNROLLED_EXPONENT = 8  # a higher float power would lose digits to repeated rounding


def held_as(dtype: str) -> str:
    return "int64" if is_integer(dtype) and dtype != "uint64" else accumulator(dtype)


def converted(value: Expr, dtype: str) -> Expr:
    own = dtype_of(value)
    if dtype == "bool" and own != "bool":
        return compare("not_equal", value, constant(0, own))
    if isinstance(value, tirx.FloatImm) and dtype in ("float16", "float32"):
        with np.errstate(over="ignore"):  # TVM refuses a literal that would become infinite
            return constant(np.dtype(dtype).type(value.value), dtype)
    if dtype == "bfloat16" != own:  # TVM drops a cast to it that another cast follows
        return formula("bfloat16", converted(value, "float32")).astype(dtype)
    if (own, dtype) == ("int64", "uint64"):
        return bits_of(value)
    if (own, dtype) == ("uint64", "int64"):
        return tirx.reinterpret(dtype, value)
    is_narrowed = is_integer(dtype) and own.endswith("int64") and not dtype.endswith("64")
    if is_narrowed:  # TVM's simplifier assumes that a narrowing cast keeps the value
        bits = tvm.DataType(dtype).bits
        return (
            (bits_of(value) & tirx.const((1 << bits) - 1, "uint64"))
            .astype(f"uint{bits}")
            .astype(dtype)
        )
    return value.astype(dtype)


def compare(function: str, first: Expr, second: Expr) -> Expr:
    """Compares two values. Floats use a formula, because TVM's simplifier ignores NaN."""
    if function == "not_equal":
        return tirx.Not(compare("equal", first, second))
    if is_float(dtype_of(first)):
        return formula(function, first, second, dtype="bool")
    if dtype_of(first) == "bool":
        first, second = first.astype("int64"), second.astype("int64")
    test, is_signed = _COMPARE[function], [dtype_of(x) == "int64" for x in (first, second)]
    if is_signed[0] == is_signed[1]:
        return test(first, second)
    when_negative = test(*(constant(not x, "int64") for x in is_signed))
    signed = first if is_signed[0] else second
    return tirx.Select(signed < 0, when_negative, test(bits_of(first), bits_of(second)))


def on_floats(function: str, first: Expr, second: Any = None) -> Expr:
    dtype = dtype_of(first)
    one = constant(1, dtype)
    match function:
        case "divide" if not collect(second, tvm.ir.Call) and not _is_nonzero(second):
            return formula(function, first, second)  # TVM refuses to fold a division by 0
        case "divide" if _is_zero(first):
            return formula(function, first, second)  # TVM folds `0 / a` to 0
        case "subtract" if not _is_zero(first):
            # TVM cancels `(a + b) - b`, and with it rounding, a NaN and the checks of `b`.
            return tirx.Add(first, on_floats("negative", second))
        case "add" | "subtract" | "divide":
            return {"add": tirx.Add, "subtract": tirx.Sub, "divide": tirx.Div}[function](
                first, second
            )
        case "negative":
            return tirx.Mul(first, constant(-1, dtype))
        case "sigmoid":
            return one / (one + tirx.exp(on_floats("negative", first)))
        case "power":
            return _float_power(first, second)
        case "tanh" | "erf" | "log1p" if dtype == "float64":
            # TVM's own versions have only float32 precision.
            return tirx.call_pure_extern(dtype, function, first)
        case "int":
            return formula(function, first, dtype="int64")
    return getattr(tirx, function)(first) if second is None else formula(function, first, second)


def on_integers(function: str, first: Expr, second: Any = None) -> Expr:
    """Applies `function` to integers or booleans, wrapping around. Callers check any divisor."""
    if dtype_of(first) == "bool":
        return (
            first if second is None else (tirx.Or if function == "max" else tirx.And)(first, second)
        )
    match function:
        case "min" | "max":
            return getattr(tirx, function)(first, second)
        case "negative":
            return on_integers("subtract", constant(0, dtype_of(first)), first)
        case "abs":
            return first if dtype_of(first) == "uint64" else formula(function, first)
        case "floor":
            return first
        case "power":
            return formula(function, first, second) if int(second) else constant(1, dtype_of(first))
        case "floor_divide" | "remainder" if is_positive(second) and _is_loop_arithmetic(first):
            return first // second if function == "floor_divide" else first % second
    plain = {"add": tirx.Add, "subtract": tirx.Sub, "multiply": tirx.Mul}.get(function)
    if plain and dtype_of(first) == "int64" and _bits(plain(first, second)) < 63:
        return plain(first, second)
    return formula(function, first, second)


def _is_zero(value: Expr) -> bool:
    return isinstance(value, tirx.FloatImm) and not value.value


def _is_nonzero(value: Expr) -> bool:
    return isinstance(value, tirx.FloatImm) and bool(value.value)


def is_positive(value: Expr) -> bool:
    return isinstance(value, tirx.IntImm) and int(value) > 0


def _is_loop_arithmetic(value: Any) -> bool:
    """Whether `value` is arithmetic on loop indices, whose quotient schedules can bound."""
    if isinstance(value, tirx.Add | tirx.Mul | tirx.FloorDiv | tirx.FloorMod):
        return _is_loop_arithmetic(value.a) and _is_loop_arithmetic(value.b)
    return isinstance(value, tirx.Var) or is_positive(value)


def _bits(value: Any) -> int:
    """Returns a bound on the bit length of an int64's magnitude. Below 63, it cannot overflow."""
    if isinstance(value, tirx.IntImm):
        return abs(int(value)).bit_length()
    if isinstance(value, tirx.Add | tirx.Sub | tirx.Min | tirx.Max):
        return max(_bits(value.a), _bits(value.b)) + 1
    if isinstance(value, tirx.Mul):
        return _bits(value.a) + _bits(value.b)
    if isinstance(value, tirx.FloorDiv | tirx.FloorMod):
        return _bits(value.a if isinstance(value, tirx.FloorDiv) else value.b)
    if is_call(value, FORMULA) and value.args[0].value == "remainder":
        return _bits(value.args[2])
    if isinstance(value, tirx.Cast):
        return int(tvm.DataType(dtype_of(value.value)).bits)
    return _LOOP_BITS if isinstance(value, tirx.Var) else 64


def _float_power(base: Expr, exponent: Any) -> Expr:
    number = exponent.value if isinstance(exponent, tirx.FloatImm) else math.nan
    one = constant(1, dtype_of(base))
    if number in (0.5, -0.5):
        return tirx.sqrt(base) if number > 0 else one / tirx.sqrt(base)
    if number not in range(-_MAX_UNROLLED_EXPONENT, _MAX_UNROLLED_EXPONENT + 1):
        return tirx.pow(base, exponent)
    product = formula("power", base, constant(abs(number), "int64")) if number else one
    return product if number >= 0 else one / product
