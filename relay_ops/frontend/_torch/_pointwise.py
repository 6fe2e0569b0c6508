"""Elementwise operators. `_promoted` is the one place that applies PyTorch's type promotion."""

from functools import partial
from typing import Any

import torch

from topi.spec import is_float, is_one, product

from ..._nodes import Node, shape_of
from .. import _tensors as tensors
from ._context import TorchGraph, is_tensor, type_name
from ._private import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from ._registry import converts

_SAME_NAMES = """abs acos acosh asin asinh atan atan2 atanh ceil cos cosh erf erfc exp exp2 expm1
floor hypot isinf isnan log log10 log1p log2 maximum minimum relu round rsqrt sigmoid sign signbit
sin sinh sqrt tan tanh trunc"""
_WITH_SCALAR_OVERLOAD = {  # each has the overloads Tensor and Scalar
    "mul": "multiply",
    "div": "divide",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
    **{x: x for x in ("bitwise_and", "bitwise_or", "bitwise_xor", "copysign", "fmod", "remainder")},
}
_OTHERS = {
    "neg": "negative",
    "floor_divide floor_divide.Scalar": "floor_divide",
    "remainder.Scalar_Tensor": "remainder",
    **{
        f"bitwise_{side}_shift.Tensor bitwise_{side}_shift.Tensor_Scalar "
        f"__{side[0]}shift__.Tensor __{side[0]}shift__.Scalar": f"{side}_shift"
        for side in ("left", "right")
    },
}
_SCALINGS = ("multiply", "divide", "floor_divide", "truncate_divide")
_POWERS = {0.5: "sqrt", -0.5: "rsqrt"}


def _promoted(context: TorchGraph, *operands: Any, scales: bool = False) -> list[Node]:
    """Returns the operands in the type that PyTorch computes in.

    That is the result's type, or the operands' common type if the result is a bool. Arithmetic on
    16-bit floats runs in float32, on operands first rounded to 16 bits. With `scales`, the last
    operand is a factor or a divisor, and if it is a single number it is not rounded, as on
    PyTorch's CPU.
    """
    dtype = context.dtype
    is_test = dtype == "bool"
    if is_test:
        examples = torch.fx.map_arg(context.node.args, lambda source: source.meta["val"])
        given = [example for example in examples[: len(operands)] if example is not None]
        kind = ELEMENTWISE_TYPE_PROMOTION_KIND.DEFAULT
        dtype = type_name(elementwise_dtypes(*given, type_promotion_kind=kind)[1])
    wide = tensors.wide_type(dtype)
    *others, last = operands
    if not (
        scales and is_float(dtype) and (not is_tensor(last) or is_one(product(shape_of(last))))
    ):
        last = context.operand(last, dtype)
    return [context.operand(x, wide) for x in (*(context.operand(x, dtype) for x in others), last)]


def _finished(context: TorchGraph, result: Node) -> Node:
    return tensors.cast(context, result, context.dtype)


def _elementwise(name: str, context: TorchGraph, *operands: Any) -> Node:
    promoted = _promoted(context, *operands, scales=name in _SCALINGS)
    return _finished(context, tensors.apply(context, name, *promoted))


for _overloads, _name in {
    **{name: name for name in _SAME_NAMES.split()},
    **{f"{x}.Tensor {x}.Scalar": name for x, name in _WITH_SCALAR_OVERLOAD.items()},
    **_OTHERS,
}.items():
    converts(_overloads)(partial(_elementwise, _name))


def _sum(name: str, context: TorchGraph, a: Any, b: Any, *, alpha: Any) -> Node:
    if isinstance(alpha, int | float) and alpha == 1:
        return _elementwise(name, context, a, b)
    first, second = _promoted(context, a, b)
    factor = context.operand(context.operand(alpha, context.dtype), tensors.dtype_of(second))
    scaled = tensors.apply(context, "multiply", second, factor)
    return _finished(context, tensors.apply(context, name, first, scaled))


converts("add.Tensor add.Scalar")(partial(_sum, "add"))
converts("sub.Tensor sub.Scalar")(partial(_sum, "subtract"))


def _logical(name: str, context: TorchGraph, *operands: Node) -> Node:
    return tensors.apply(context, name, *(tensors.cast(context, x, "bool") for x in operands))


for _name in ("and", "or", "xor"):
    converts(f"logical_{_name}")(partial(_logical, f"bitwise_{_name}"))


@converts("logical_not")
def _not(context: TorchGraph, a: Node) -> Node:
    return _logical("bitwise_xor", context, a, tensors.scalar(context, True, "bool"))


@converts("bitwise_not")
def _invert(context: TorchGraph, a: Node) -> Node:
    return _not(context, a) if context.dtype == "bool" else _elementwise("bitwise_not", context, a)


@converts("div.Tensor_mode div.Scalar_mode")
def _divide(context: TorchGraph, a: Any, b: Any, *, rounding_mode: str | None) -> Node:
    name = {None: "divide", "floor": "floor_divide", "trunc": "truncate_divide"}[rounding_mode]
    return _elementwise(name, context, a, b)


@converts("reciprocal")
def _reciprocal(context: TorchGraph, a: Node) -> Node:
    return _elementwise("divide", context, 1, a)


@converts("pow.Tensor_Tensor pow.Tensor_Scalar pow.Scalar")
def _power(context: TorchGraph, a: Any, exponent: Any) -> Node:
    is_fixed = isinstance(exponent, int | float)
    if is_fixed and exponent in _POWERS:
        return _elementwise(_POWERS[exponent], context, a)
    base, power = _promoted(context, a, exponent)
    if is_fixed and exponent in (1, 2, 3):
        result = base
        for _ in range(int(exponent) - 1):
            result = tensors.apply(context, "multiply", result, base)
        return _finished(context, result)
    name = "power" if is_float(context.dtype) else "integer_power"
    return _finished(context, tensors.apply(context, name, base, power))


@converts("clamp clamp.Tensor hardtanh")
def _clamp(context: TorchGraph, a: Node, least: Any, most: Any) -> Node:
    limits = {name: x for name, x in (("maximum", least), ("minimum", most)) if x is not None}
    result, *bounds = _promoted(context, a, *limits.values())
    for name, bound in zip(limits, bounds, strict=True):
        result = tensors.apply(context, name, result, bound)
    return _finished(context, result)


@converts("gelu")
def _gelu(context: TorchGraph, a: Node, *, approximate: str) -> Node:
    return _elementwise({"none": "gelu", "tanh": "gelu_tanh"}[approximate], context, a)


@converts("where.self")
def _where(context: TorchGraph, condition: Node, a: Any, b: Any) -> Node:
    choices = (context.operand(x, context.dtype) for x in (a, b))
    return tensors.where(context, context.operand(condition, "bool"), *choices)
