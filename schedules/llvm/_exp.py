"""A float32 `exp` made of vector arithmetic. LLVM would call the C library for each lane."""

from math import factorial, log

from tvm import tirx

from topi.tir import CallExpr, Expr, dtype_of, has_emulated_type, rewrite_calls

from ._polynomials import Bindings, as_float, polynomial

_LIMITS = -104.0, 89.0  # beyond these, the result is 0 or infinite
_ROUNDER = 1.5 * 2**23  # adding this to a float leaves its nearest integer in the low bits
_ROUNDER_BITS = 0x4B400000
# The leading part of log(2). It has so few bits that its product with an exponent is exact.
_LOG_2_HIGH = 0.693359375
_DEGREE = 7  # of the Taylor series; its error is then below a tenth of the last place
_MANTISSA_BITS, _BIAS = 23, 127


def with_vector_exp(func: tirx.PrimFunc) -> tirx.PrimFunc:
    return func.with_body(rewrite_calls(func.body, "tirx.exp", _exp))


def _exp(call: CallExpr) -> Expr:
    """Returns `2**n * exp(x - n * log(2))`, where `n` is the integer nearest to `x / log(2)`."""
    floats = dtype_of(call)
    if has_emulated_type(call) or not floats.startswith("float32"):  # or a vector of float32
        return call
    integers, lanes = floats.replace("float", "int"), int(floats.partition("x")[2] or 1)
    let = Bindings()
    x, (low, high) = let("x", call.args[0]), map(as_float, _LIMITS)
    low, high = (tirx.Broadcast(limit, lanes) if lanes > 1 else limit for limit in (low, high))
    x = let("clamped", tirx.Select(x < low, low, tirx.Select(x > high, high, x)))  # keeps a NaN
    rounded = tirx.reinterpret(integers, x * as_float(1 / log(2)) + as_float(_ROUNDER))
    n = let("n", (rounded & 0x7FFFFFFF) - _ROUNDER_BITS)
    whole = let("whole", n.astype(floats))
    rest = let("rest", x - whole * as_float(_LOG_2_HIGH) - whole * as_float(log(2) - _LOG_2_HIGH))
    result = polynomial([1 / factorial(power) for power in range(_DEGREE + 1)], rest)
    # Scale in two steps, since `2**n` is no normal float32 for the smallest and largest results.
    for exponent in (n >> 1, n - (n >> 1)):
        result = result * tirx.reinterpret(floats, ((exponent + _BIAS) & 0xFF) << _MANTISSA_BITS)
    return let.around(result)
