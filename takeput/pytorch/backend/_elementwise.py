"""ATen's elementwise operators, as formulas on rows. Arguments have ATen's order and defaults."""

from collections.abc import Callable
from typing import Any

import torch

from ._terms import Row

aten = torch.ops.aten
Formula = Callable[..., Row]


def _sigmoid(x: Row) -> Row:
    return 1 / ((-x).apply("exp") + 1)


def _silu_backward(grad: Row, x: Row) -> Row:
    return grad * _sigmoid(x) * (x * (1 - _sigmoid(x)) + 1)


def _clamp(x: Row, low: Row | float | None = None, high: Row | float | None = None) -> Row:
    x = x if low is None else x.apply("max", low)
    return x if high is None else x.apply("min", high)


def _sign(x: Row) -> Row:
    return x.like(0).where(x > 0, 1).where(x < 0, -1)


POWERS: dict[float, Formula] = {
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
    0.5: lambda x: x.apply("sqrt"),
    -0.5: lambda x: 1 / x.apply("sqrt"),
    -1: lambda x: 1 / x,
    -2: lambda x: 1 / (x * x),
}
COMPARISONS: dict[Any, Formula] = {
    aten.lt: Row.__lt__,
    aten.le: Row.__le__,
    aten.gt: Row.__gt__,
    aten.ge: Row.__ge__,
    aten.eq: lambda a, b: a.apply("eq", b),
    aten.ne: lambda a, b: a.apply("eq", b).apply("not"),
}
# These give a mask from masks.
LOGIC: dict[Any, Formula] = {
    **dict.fromkeys([aten.logical_and, aten.bitwise_and], lambda a, b: a.apply("and", b)),
    **dict.fromkeys([aten.logical_or, aten.bitwise_or], lambda a, b: a.apply("or", b)),
    **dict.fromkeys([aten.logical_not, aten.bitwise_not], lambda x: x.apply("not")),
}
# These give floats. The operands have the result's type, except those in `MASKS`.
ARITHMETIC: dict[Any, Formula] = {
    aten.add: lambda a, b, alpha=1: a + a.like(b) * alpha,
    aten.sub: lambda a, b, alpha=1: a - a.like(b) * alpha,
    aten.rsub: lambda a, b, alpha=1: a.like(b) - a * alpha,
    aten.mul: Row.__mul__,
    aten.div: Row.__truediv__,
    aten.neg: Row.__neg__,
    aten.reciprocal: POWERS[-1],
    aten.sqrt: POWERS[0.5],
    aten.rsqrt: POWERS[-0.5],
    aten.pow: lambda x, exponent: POWERS[exponent](x),
    aten.abs: lambda x: x.apply("abs"),
    aten.sgn: _sign,
    aten.sign: _sign,
    aten.exp: lambda x: x.apply("exp"),
    aten.maximum: lambda a, b: a.apply("max", b),
    aten.minimum: lambda a, b: a.apply("min", b),
    aten.clamp: _clamp,
    aten.clamp_min: _clamp,
    aten.clamp_max: lambda x, high: _clamp(x, None, high),
    aten.where: lambda condition, a, b: b.where(condition, a),
    aten.masked_fill: Row.where,
    aten.relu: lambda x: x.where(x < 0, 0),
    aten.threshold_backward: lambda grad, x, threshold: grad.where(x <= threshold, 0),
    aten.leaky_relu: lambda x, slope=0.01: (x * slope).where(x > 0, x),
    aten.leaky_relu_backward: lambda grad, x, slope, _: (grad * slope).where(x > 0, grad),
    aten.sigmoid: _sigmoid,
    aten.sigmoid_backward: lambda grad, y: grad * (1 - y) * y,
    aten.tanh: lambda x: x.apply("tanh"),
    aten.tanh_backward: lambda grad, y: grad * (1 - y * y),
    aten.silu: lambda x: x / ((-x).apply("exp") + 1),
    aten.silu_backward: _silu_backward,
    aten.native_dropout_backward: lambda grad, mask, scale: grad * mask * scale,
}
MASKS = {(aten.where, 0), (aten.masked_fill, 1)}  # (operator, argument)
# With half types, eager rounds a scalar to that type before it computes, except in these places.
UNROUNDED_SCALARS = {
    (aten.mul, 1),
    (aten.div, 1),
    (aten.pow, 1),
    (aten.leaky_relu, 1),
    (aten.leaky_relu_backward, 2),
    (aten.threshold_backward, 2),
    (aten.native_dropout_backward, 2),
}
COPIES = aten.clone, aten._to_copy
