"""Derivatives, as calls to our other operators. So they can be differentiated in turn."""

from typing import Any

from .._algebra import Algebra, T
from .._operator import Call
from .._plans import Bags, Plan, Read, Write
from .._segments import (
    GatherDot,
    GatherReduce,
    SegmentReduce,
    Softmax,
    SoftmaxChange,
    Statistic,
    WinnerSums,
)
from .._tensors import Tensor
from ._bags import OfBags
from ._base import Derivative
from ._edges import OfDot, OfGatherReduce
from ._extremes import OfExtreme, OfWinnerSums
from ._products import OfProduct, OfRemainder
from ._reads import OfRead
from ._segments import OfGatheredProduct, OfSoftmax, OfSoftmaxChange
from ._statistics import OfFilled, OfStatistic, OnTensors
from ._writes import OfWrite

__all__ = ["OnTensors", "derivative", "operands_read", "reads_result"]

_BY_PLAN: dict[type[Plan], type[Derivative[Any]]] = {
    Read: OfRead,
    Write: OfWrite,
    GatherReduce: OfGatherReduce,
    SegmentReduce: OfWrite,
    Statistic: OfStatistic,
    GatherDot: OfDot,
    Softmax: OfSoftmax,
    SoftmaxChange: OfSoftmaxChange,
    WinnerSums: OfWinnerSums,
    Bags: OfBags,
}


def derivative(ops: Algebra[T], call: Call, result: T | None = None) -> Derivative[T]:
    """Where `reads_result(call)`, the call's `result` spares computing it again."""
    if isinstance(call.plan, Statistic) and call.plan.fill_value is not None:
        operands, attributes = (*call.operands[:-1], None), tuple(call.attributes.values())
        unfilled = call.operator.check(call.check, operands, attributes)
        return OfFilled(ops, call, derivative(ops, unfilled))
    return _kind(call.plan)(ops, call, result)


def reads_result(call: Call) -> bool:
    return _kind(call.plan) in (OfExtreme, OfSoftmax)


def _kind(plan: Plan) -> type[Derivative[Any]]:
    if isinstance(plan, Write) and plan.reduction == "mul":
        return OfGatheredProduct if isinstance(plan, GatherReduce) else OfProduct
    if isinstance(plan, SegmentReduce) and plan.reduction in ("min", "max") and not plan.axis:
        return OfExtreme
    if isinstance(plan, Read) and plan.refusal:
        return OfRemainder
    return _BY_PLAN.get(type(plan), Derivative)


def operands_read(call: Call) -> list[bool]:
    """For each operand, whether a derivative may need its values, and not only its shape."""
    plan = call.plan
    is_linear = isinstance(plan, Read) and not plan.refusal
    if isinstance(plan, Bags):
        is_linear = plan.reduce != "max" and plan.weights is None
    elif isinstance(plan, Write):
        is_scaled = plan.scale is not None and isinstance(plan.scale.operand, Tensor)
        is_linear = plan.reduction in ("update", "add", "mean") and not is_scaled
    roles = call.operator.roles_of(len(call.operands))
    return [not (is_linear and role.has_data_type) for role in roles]
