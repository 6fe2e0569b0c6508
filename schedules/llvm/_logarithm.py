"""Float32 `log` and `log1p` made of vector arithmetic, as `_exp` makes `exp`."""

from math import inf, log, nan

from tvm import tirx

from topi.tir import CallExpr, Expr, rewrite_calls

from ._polynomials import Bindings, as_float, is_plain_float32, polynomial

_SERIES = [2 / (2 * k + 1) for k in range(5)]  # of log((1 + s) / (1 - s)) / s, in s * s
_MANTISSA_BITS, _LEAST_NORMAL = 23, 2.0**-126
_ROOT_HALF_BITS = 0x3F3504F3


def with_vector_logarithms(func: tirx.PrimFunc) -> tirx.PrimFunc:
    body = rewrite_calls(func.body, "tirx.log", lambda call: _logarithm(call, False))
    return func.with_body(rewrite_calls(body, "tirx.log1p", lambda call: _logarithm(call, True)))


def _logarithm(call: CallExpr, adds_one: bool) -> Expr:
    """Returns `n * log(2) + log(m)`, for the exponent `n` that puts `m` nearest to 1."""
    if not is_plain_float32(call):
        return call
    let, zero = Bindings(), as_float(0)
    given = let("given", call.args[0])
    x = let("x", given + 1 if adds_one else given)
    is_tiny = x < as_float(_LEAST_NORMAL)  # `given + 1` is never subnormal
    scaled = x if adds_one else tirx.Select(is_tiny, x * as_float(2**_MANTISSA_BITS), x)
    bits = let("bits", (tirx.reinterpret("int32", scaled) & 0x7FFFFFFF) - _ROOT_HALF_BITS)
    mantissa = tirx.reinterpret("float32", (bits & (1 << _MANTISSA_BITS) - 1) + _ROOT_HALF_BITS)
    n, excess = (bits >> _MANTISSA_BITS).astype("float32"), mantissa - 1
    if adds_one:  # near 0, rounding the sum has lost digits
        excess = tirx.Select(n.equal(zero), given, excess)
    else:
        n -= tirx.Select(is_tiny, as_float(_MANTISSA_BITS), zero)
    excess = let("excess", excess)
    ratio = let("ratio", excess / (excess + 2))
    square = let("square", ratio * ratio)
    # In this form the largest term, `excess` itself, is exact.
    series = excess - ratio * (excess - square * polynomial(_SERIES[1:], square))
    otherwise = tirx.Select(x < zero, as_float(nan), tirx.Select(x.equal(zero), as_float(-inf), x))
    is_regular = tirx.all(x > zero, x < as_float(inf))
    return let.around(tirx.Select(is_regular, n * as_float(log(2)) + series, otherwise))
