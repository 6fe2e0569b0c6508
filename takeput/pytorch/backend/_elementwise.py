"""ATen's elementwise operators as formulas, whose variables are named after ATen's arguments."""

from collections.abc import Mapping
from typing import Any

import torch

aten = torch.ops.aten
_CDF = "0.5 * (1 + erf(self * 0.7071067811865476))"
_GELU_TANH = "tanh(0.7978845608028654 * (self + 0.044715 * self ** 3))"
_CLAMPED = "min(max(self, min), max)"
_SIGN = "where(self > 0, 1.0, where(self < 0, -1.0, 0.0))"

COMPARISONS: dict[Any, str] = {
    aten.lt: "self < other",
    aten.le: "self <= other",
    aten.gt: "self > other",
    aten.ge: "self >= other",
    aten.eq: "self == other",
    aten.ne: "self != other",
    aten.isnan: "self != self",
}
# These give a mask from masks.
LOGIC: dict[Any, str] = {
    **dict.fromkeys([aten.logical_and, aten.bitwise_and], "min(self, other)"),
    **dict.fromkeys([aten.logical_or, aten.bitwise_or], "max(self, other)"),
    **dict.fromkeys([aten.logical_not, aten.bitwise_not], "not self"),
}
# These give floats. The operands have the result's type, except those in `MASKS`.
ARITHMETIC: dict[Any, str] = {
    aten.add: "self + other * alpha",
    aten.sub: "self - other * alpha",
    aten.rsub: "other - self * alpha",
    aten.mul: "self * other",
    aten.div: "self / other",
    aten.addcmul: "self + value * tensor1 * tensor2",
    aten.neg: "-self",
    aten.reciprocal: "1 / self",
    aten.rsqrt: "1 / sqrt(self)",
    aten.pow: "self ** exponent",
    aten.sgn: _SIGN,
    aten.sign: _SIGN,
    **{
        getattr(aten, name): f"{name}(self)"
        for name in "abs sqrt exp log log1p sin cos tanh erf sigmoid".split()  # noqa: SIM905
    },
    aten.expm1: "tanh(self / 2) * (exp(self) + 1)",
    aten.maximum: "max(self, other)",
    aten.minimum: "min(self, other)",
    aten.clamp: _CLAMPED,
    aten.clamp_min: "max(self, min)",
    aten.clamp_max: "min(self, max)",
    aten.where: "where(condition, self, other)",
    aten.masked_fill: "where(mask, value, self)",
    aten.relu: "where(self < 0, 0, self)",
    aten.threshold_backward: "where(self <= threshold, 0, grad_output)",
    aten.leaky_relu: "where(self > 0, self, self * negative_slope)",
    aten.leaky_relu_backward: "where(self > 0, grad_output, grad_output * negative_slope)",
    aten.sigmoid_backward: "grad_output * (1 - output) * output",
    aten.tanh_backward: "grad_output * (1 - output * output)",
    aten.silu: "self / (1 + exp(-self))",
    aten.silu_backward: "grad_output * sigmoid(self) * (self * (1 - sigmoid(self)) + 1)",
    aten.softplus: "where(self * beta > threshold, self, log1p(exp(self * beta)) / beta)",
    aten.softplus_backward: (
        "where(self * beta > threshold, grad_output, grad_output * sigmoid(self * beta))"
    ),
    aten.elu: (
        "where(self > 0, self * scale, "
        "tanh(self * input_scale / 2) * (exp(self * input_scale) + 1) * (alpha * scale))"
    ),
    aten.elu_backward: (
        "where(self_or_result > 0, grad_output * scale, "
        "grad_output * input_scale * (alpha * scale) * exp(self_or_result * input_scale))"
    ),
    aten.gelu: f"self * ({_CDF})",
    aten.gelu_backward: (
        f"grad_output * ({_CDF} + self * 0.3989422804014327 * exp(-0.5 * self * self))"
    ),
    aten.native_dropout_backward: "grad_output * mask * scale",
}
FORMULAS = ARITHMETIC | COMPARISONS | LOGIC
# The formula to use instead when an operator's argument has a particular value.
_VARIANTS: dict[tuple[Any, str, object], str] = {
    (aten.add, "alpha", 1): "self + other",
    (aten.sub, "alpha", 1): "self - other",
    (aten.rsub, "alpha", 1): "other - self",
    (aten.clamp, "min", None): "min(self, max)",
    (aten.clamp, "max", None): "max(self, min)",
    (aten.gelu, "approximate", "tanh"): f"0.5 * self * (1 + {_GELU_TANH})",
    (aten.gelu_backward, "approximate", "tanh"): (
        f"grad_output * 0.5 * (1 + {_GELU_TANH} + self * (1 - {_GELU_TANH} ** 2) "
        "* 0.7978845608028654 * (1 + 0.134145 * self * self))"
    ),
    (aten.elu_backward, "is_result", True): (
        "where(self_or_result > 0, grad_output * scale, "
        "grad_output * input_scale * (self_or_result + alpha * scale))"
    ),
}
MASKS = {(aten.where, "condition"), (aten.masked_fill, "mask")}
# With half types, eager rounds a scalar to that type before it computes, except in these places.
UNROUNDED_SCALARS = {
    (aten.mul, "other"),
    (aten.div, "other"),
    (aten.pow, "exponent"),
    (aten.addcmul, "value"),
    (aten.threshold_backward, "threshold"),
    (aten.native_dropout_backward, "scale"),
    *((x, "negative_slope") for x in (aten.leaky_relu, aten.leaky_relu_backward)),
    *((x, y) for x in (aten.softplus, aten.softplus_backward) for y in ("beta", "threshold")),
    *((x, y) for x in (aten.elu, aten.elu_backward) for y in ("alpha", "scale", "input_scale")),
}


def formula_of(packet: Any, arguments: Mapping[str, object]) -> str:
    variants = (_VARIANTS.get((packet, *pair)) for pair in arguments.items())
    return next(filter(None, variants), FORMULAS[packet])
