"""Elementwise functions on TIR scalars of type float32, float64, int64 or uint64.

TVM's versions treat floats as reals: they fold `x != x`, turn `not a < b` into `a >= b`, and lose
NaN in a max. Several of TVM's transcendental functions are short series, so ours call the C
library.
"""

import operator
from collections.abc import Callable
from functools import partial

from tvm import tirx

from topi.spec import is_float
from topi.tir import FALSE, Expr, Requirement, constant, dtype_of, guarded, i64

Formula = Callable[..., Expr]
_C_LIBRARY = """acos acosh asin asinh atan atan2 atanh copysign cosh erfc exp2 expm1 hypot log10
log1p log2 nextafter pow sinh tan"""
_INFINITY_BITS = {"float32": 0xFF << 23, "float64": 0x7FF << 52}


def bits_of(x: Expr) -> Expr:
    return tirx.reinterpret(dtype_of(x).replace("float", "int"), x)


def _like(number: float, x: Expr) -> Expr:
    return constant(number, dtype_of(x))


def _compare_bits_with_infinity(compare: Formula, x: Expr) -> Expr:
    if not is_float(dtype_of(x)):
        return FALSE
    bits = bits_of(x)
    return compare(bits & tirx.max_value(dtype_of(bits)), _like(_INFINITY_BITS[dtype_of(x)], bits))


is_nan = partial(_compare_bits_with_infinity, tirx.GT)


def _compare(compare: Formula, a: Expr, b: Expr) -> Expr:
    return tirx.all(compare(a, b), tirx.Not(tirx.any(is_nan(a), is_nan(b))))


def is_true(x: Expr) -> Expr:
    return tirx.any(tirx.NE(x, _like(0, x)), is_nan(x))


def narrowed(x: Expr, dtype: str) -> Expr:
    """Casts `x` to `dtype`. For bfloat16, `x` must be a float32, and is rounded explicitly.

    TVM rounds to bfloat16 only when it stores, and can then turn a NaN into a number.
    """
    if dtype != "bfloat16":
        return x.astype(dtype)
    bits = tirx.reinterpret("uint32", tirx.Select(is_nan(x), _like(float("nan"), x), x))
    one, half, shift = (_like(number, bits) for number in (1, 0x7FFF, 16))
    nearest_even = bits + half + ((bits >> shift) & one)
    return tirx.reinterpret("float32", nearest_even >> shift << shift).astype(dtype)


def _c_function(name: str, *operands: Expr) -> Expr:
    dtype = dtype_of(operands[0])
    return tirx.call_pure_extern(dtype, name + "f" * (dtype == "float32"), *operands)


def _rounding(function: Formula, x: Expr) -> Expr:
    return function(x) if is_float(dtype_of(x)) else x


def _integer_division(divide: Formula, by_minus_one: Formula, a: Expr, b: Expr) -> Expr:
    """Divides without a CPU trap: a divisor of 0 is an error, and -1 uses `by_minus_one`.

    The CPU would trap on the least integer over -1.
    """
    if isinstance(b, tirx.IntImm) and int(b) > 0:
        return divide(a, b)
    zero, one = _like(0, a), _like(1, a)
    checked = Requirement(i64(b.equal(zero)), i64(0), i64(0), "integer division by zero")
    safe = divide(a, tirx.Select(b.equal(zero), one, b))
    if dtype_of(a) == "int64":
        is_trap = tirx.any(b.equal(0), b.equal(-1))
        safe = tirx.Select(is_trap, by_minus_one(a), divide(a, tirx.Select(is_trap, one, b)))
    return guarded(checked.marker(), safe, zero)


def _fmod(a: Expr, b: Expr) -> Expr:
    if is_float(dtype_of(a)):
        return _c_function("fmod", a, b)
    return _integer_division(tirx.truncmod, partial(_like, 0), a, b)


def _has_other_sign(rest: Expr, b: Expr) -> Expr:
    return tirx.all(is_true(rest), (bits_of(rest) ^ bits_of(b)) < 0)


def _remainder(a: Expr, b: Expr) -> Expr:
    """Returns the remainder that has the sign of the divisor."""
    if not is_float(dtype_of(a)):
        return _integer_division(tirx.floormod, partial(_like, 0), a, b)
    rest = _fmod(a, b)
    return tirx.Select(_has_other_sign(rest, b), rest + b, rest)


def _floor_divide(a: Expr, b: Expr) -> Expr:
    if not is_float(dtype_of(a)):
        return _integer_division(tirx.floordiv, operator.neg, a, b)
    rest = _fmod(a, b)  # as in Python: `floor(a / b)` would round twice
    whole = tirx.nearbyint((a - rest) / b) - _has_other_sign(rest, b).astype(dtype_of(a))
    return tirx.Select(is_true(b), whole, a / b)


def _truncate_divide(a: Expr, b: Expr) -> Expr:
    if is_float(dtype_of(a)):
        return tirx.trunc(a / b)
    return _integer_division(tirx.truncdiv, operator.neg, a, b)


def _shift(shift: Formula, beyond: Formula, a: Expr, count: Expr) -> Expr:
    inside = tirx.all(count >= 0, count < 64)
    return tirx.Select(inside, shift(a, count & _like(63, a)), beyond(a))


FORMULAS: dict[str, Formula] = {
    **{name: partial(_c_function, name) for name in _C_LIBRARY.split()},
    **{name: partial(_rounding, getattr(tirx, name)) for name in ("ceil", "floor", "trunc")},
    "erf": tirx.erf,
    "tanh": lambda x: tirx.tanh(x) if dtype_of(x) == "float32" else _c_function("tanh", x),
    "round": partial(_rounding, tirx.nearbyint),
    "less": partial(_compare, tirx.LT),
    "less_equal": partial(_compare, tirx.LE),
    "greater": partial(_compare, tirx.GT),
    "greater_equal": partial(_compare, tirx.GE),
    "equal": partial(_compare, tirx.EQ),
    "not_equal": lambda a, b: tirx.any(tirx.NE(a, b), is_nan(a), is_nan(b)),
    "isnan": is_nan,
    "isinf": partial(_compare_bits_with_infinity, tirx.EQ),
    "signbit": lambda x: (bits_of(x) if is_float(dtype_of(x)) else x) < 0,
    "maximum": lambda a, b: tirx.Select(tirx.any(a > b, is_nan(a)), a, b),
    "minimum": lambda a, b: tirx.Select(tirx.any(a < b, is_nan(a)), a, b),
    "relu": lambda x: tirx.Select(x < _like(0, x), _like(0, x), x),
    "sign": lambda x: (x > _like(0, x)).astype(dtype_of(x)) - (x < _like(0, x)).astype(dtype_of(x)),
    "fmod": _fmod,
    "remainder": _remainder,
    "floor_divide": _floor_divide,
    "truncate_divide": _truncate_divide,
    "left_shift": partial(_shift, operator.lshift, partial(_like, 0)),
    "right_shift": partial(_shift, operator.rshift, lambda a: a >> _like(63, a) >> _like(1, a)),
}
