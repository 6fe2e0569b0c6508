"""Float32 `erf` and `tanh` made of vector arithmetic, as `_exp` makes `exp`.

Both are odd. Near 0 each is `x` times a polynomial in its square, and beyond that 1 less a term
that falls exponentially.
"""

import math
from collections.abc import Callable
from functools import cache

import numpy as np
from tvm import tirx

from topi.tir import CallExpr, Expr, dtype_of, has_emulated_type, rewrite_calls, variable

from ._polynomials import as_float, polynomial

_NEAR_ZERO_LIMIT = 1.0
_ERF_SATURATES_AT = 4.0


def with_vector_erf_and_tanh(func: tirx.PrimFunc) -> tirx.PrimFunc:
    body = rewrite_calls(
        func.body, "tirx.erf", lambda call: _odd_function(call, math.erf, _erf_tail)
    )
    return func.with_body(
        rewrite_calls(body, "tirx.tanh", lambda call: _odd_function(call, math.tanh, _tanh_tail))
    )


def _odd_function(
    call: CallExpr, function: Callable[[float], float], tail: Callable[[Expr], Expr]
) -> Expr:
    if dtype_of(call) != "float32":
        return call
    if has_emulated_type(call):
        return tirx.call_pure_extern("float32", f"{function.__name__}f", call.args[0])
    x, size, square = (variable(name, "float32") for name in ("x", "size", "square"))
    near, far = x * polynomial(_near_zero(function), square), 1 - tail(size)
    result = tirx.Select(
        size > as_float(_NEAR_ZERO_LIMIT),
        far * tirx.Select(x < as_float(0), as_float(-1), as_float(1)),
        near,
    )
    return tirx.Let(x, call.args[0], tirx.Let(size, tirx.abs(x), tirx.Let(square, x * x, result)))


def _erf_tail(size: Expr) -> Expr:
    past = variable("past", "float32")
    exponent = polynomial(_log_erfc(), past)
    return tirx.exp(
        tirx.Let(
            past, tirx.min(size, as_float(_ERF_SATURATES_AT)) - as_float(_NEAR_ZERO_LIMIT), exponent
        )
    )


def _tanh_tail(size: Expr) -> Expr:
    return 2 / (tirx.exp(2 * size) + 1)


@cache
def _near_zero(function: Callable[[float], float]) -> list[float]:
    return _fitted(lambda square: function(square**0.5) / square**0.5, _NEAR_ZERO_LIMIT**2)


@cache
def _log_erfc() -> list[float]:
    return _fitted(
        lambda past: math.log(math.erfc(past + _NEAR_ZERO_LIMIT)),
        _ERF_SATURATES_AT - _NEAR_ZERO_LIMIT,
    )


def _fitted(function: Callable[[float], float], end: float) -> list[float]:
    """Returns the coefficients that interpolate `function` at Chebyshev points in [0, `end`]."""
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(function), 8, [0, end])
    return list(series.convert(kind=np.polynomial.Polynomial).coef)
