"""From a checked call to the compute definition of its plan."""

from tvm import te

from ..spec import Call, Helper
from . import _bags, _expression, _gather, _group, _quantized, _statistics, _tables  # noqa: F401
from ._masks import mask_positions, mask_starts
from ._reader import HELPERS, Reader, definition_of

HELPERS["mask_starts"] = lambda _, mask: [mask_starts(mask.value)]
HELPERS["mask_positions"] = lambda _, mask, starts, count: [
    mask_positions(mask.value, starts.value, count)
]


def define(call: Call) -> list[te.Tensor]:
    """One tensor for each result. The call's operands describe `te.Tensor`s."""
    plan, reader = call.plan, Reader(call)
    if isinstance(plan, Helper):
        return HELPERS[plan.name](reader, *plan.arguments)
    return definition_of(plan)(reader, plan)
