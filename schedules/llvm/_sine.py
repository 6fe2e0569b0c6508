"""Float32 `sin` and `cos` made of vector arithmetic, as `_exp` makes `exp`."""

from math import factorial, pi

from tvm import tirx

from topi.tir import CallExpr, Expr, constant, rewrite_calls

from ._polynomials import Bindings, as_float, is_plain_float32, polynomial

_TURNS_PER_RADIAN, _FRACTION_BITS = 0x517CC1B727220A94FE13ABE8FA9A6EE06DB14ACC9E21C820FF2, 205
_PIECE_BITS = 29  # so that a piece's product with a float32 is exact in a float64
_PIECES = [
    (_TURNS_PER_RADIAN >> shift & (1 << _PIECE_BITS) - 1) * 2.0 ** (shift - _FRACTION_BITS)
    for shift in reversed(range(0, _TURNS_PER_RADIAN.bit_length(), _PIECE_BITS))
]
_HALF = constant(0.5, "float64")
_SERIES = [(-1) ** k / factorial(2 * k + 1) for k in range(1, 7)]  # of (sin(x) - x) / x ** 3


def with_vector_sines(func: tirx.PrimFunc) -> tirx.PrimFunc:
    body = rewrite_calls(func.body, "tirx.sin", lambda call: _sine(call, 0))
    return func.with_body(rewrite_calls(body, "tirx.cos", lambda call: _sine(call, 0.25)))


def _sine(call: CallExpr, ahead: float) -> Expr:
    """Returns the sine of the argument plus `ahead` turns.

    Range reduction drops whole turns from each exact product, so the argument may have any size.
    """
    if not is_plain_float32(call):
        return call
    let, turns = Bindings(), constant(ahead, "float64")
    x = let("x", call.args[0])
    for piece in _PIECES:
        product = let("product", x.astype("float64") * constant(piece, "float64"))
        turns += product - tirx.floor(product)
    halves = let("halves", turns * 2)
    nearest = let("nearest", tirx.floor(halves + _HALF))
    is_even = tirx.floor(nearest * _HALF).equal(nearest * _HALF)
    factor = tirx.Select(is_even, constant(pi, "float64"), constant(-pi, "float64"))
    angle = ((halves - nearest) * factor).astype("float32")
    # A small argument skips range reduction, which keeps the sign of a zero.
    angle = let("angle", angle if ahead else tirx.Select(tirx.abs(x) < as_float(1), x, angle))
    square = let("square", angle * angle)
    return let.around(angle * (square * polynomial(_SERIES, square) + 1))
