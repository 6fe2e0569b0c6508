"""Registers every operator of `topi.spec` with TVM: its type, its kernel and its gradient."""

from functools import partial
from typing import Any

import tvm
from tvm import relax

from topi import spec
from topi.compute import checked_call, define
from topi.tir import i64

from ._algebra import GraphAlgebra
from ._calls import checked, op_name
from ._kernels import Pattern, kernel_call
from ._lengths import shaped, true_positions
from ._nodes import Builder, CallNode, Node, described, is_unknown

_PATTERNS = {
    spec.Fusion.NONE: Pattern.OPAQUE,
    spec.Fusion.PRODUCERS: Pattern.REDUCTION,
    spec.Fusion.BOTH_SIDES: Pattern.INJECTIVE,
}


def register(operator: spec.Operator) -> None:
    hooks = {
        "FInferType": partial(_infer, operator),
        "FLegalize": partial(_legalize, operator),
        "FPrimalGradient": partial(_differentiate, operator),
        "FPurity": True,
        "FDataDependent": True,
        "RequiresArgumentShapes": False,
    }
    for key, hook in hooks.items():
        tvm.ir.register_op_attr(op_name(operator), key, hook)


def _infer(operator: spec.Operator, call: CallNode, builder: Builder) -> Any:
    plan = checked(operator, [described(operator.name, x) for x in call.args], call.attrs).plan
    types = [_type_of(result, call.args[0].ty.vdevice) for result in plan.results]
    return types[0] if len(types) == 1 else tvm.ir.TupleType(types)


def _type_of(result: spec.Result, vdevice: Any) -> Any:
    if is_unknown(result.shape):
        return relax.TensorType(ndim=len(result.shape), dtype=result.dtype, vdevice=vdevice)
    return relax.TensorType([i64(dim) for dim in result.shape], result.dtype, vdevice)


def _legalize(operator: spec.Operator, builder: Builder, call: CallNode) -> Node:
    _, ready = _checked_with_shapes(operator, builder, call)
    spec.warn_if_unchecked(ready, stacklevel=1)

    def results(*operands: Any) -> Any:
        tensors = define(checked_call(operator, operands, tuple(ready.attributes.values())))
        return tensors[0] if len(tensors) == 1 else tensors

    pattern = _PATTERNS[ready.plan.fusion]
    return kernel_call(builder, operator.name, pattern, results, *ready.with_operands({}))


def _differentiate(
    operator: spec.Operator, var: Node, call: CallNode, incoming: Node, builder: Builder
) -> list[Node]:
    arguments, ready = _checked_with_shapes(operator, builder, call)
    found: dict[spec.Tensor, Node] = {}
    if not isinstance(ready.plan, spec.Helper):
        if incoming.ty.shape is None or call.ty.shape is None:
            incoming = builder.match_cast(incoming, _type_of(ready.plan.results[0], None))
        floats = [x for x in arguments if isinstance(x, spec.Tensor) and spec.is_float(x.dtype)]
        found = spec.derivative(GraphAlgebra(builder), ready).gradients(incoming, floats)
    return [
        found[x] if isinstance(x, spec.Tensor) and x in found else relax.op.grad.no_grad(node)
        for x, node in zip(arguments, call.args, strict=True)
    ]


def _checked_with_shapes(
    operator: spec.Operator, builder: Builder, call: CallNode
) -> tuple[list[Any], spec.Call]:
    """Gives every length a symbol, then returns the described arguments and the checked call."""

    def positions(mask: spec.Tensor) -> spec.Tensor:
        return described(operator.name, true_positions(builder, mask.value))

    arguments = [described(operator.name, shaped(builder, node)) for node in call.args]
    return arguments, checked(operator, arguments, call.attrs, positions)


for _operator in spec.OPERATORS.values():
    register(_operator)
