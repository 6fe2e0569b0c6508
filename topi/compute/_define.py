"""The compute definition of each kind of plan."""

from collections.abc import Callable

from tvm import te

from ..spec import (
    Bags,
    Call,
    Dot,
    Helper,
    MaskedRead,
    QuantizedBags,
    QuantizedRead,
    Read,
    RowUpdate,
    SegmentReduce,
    Softmax,
    SoftmaxChange,
    Statistic,
    WinnerSums,
    Write,
)
from . import _bags, _gather, _group, _masks, _quantized, _scatter, _segments, _statistics, _tables
from ._reader import Reader

Definition = Callable[..., list[te.Tensor]]
_PLANS: dict[type, Definition] = {
    Read: _gather.read,
    MaskedRead: _masks.read,
    Write: _scatter.write,
    Bags: _bags.bags,
    SegmentReduce: _segments.segment_reduce,
    Statistic: _statistics.statistic,
    Softmax: _segments.softmax,
    SoftmaxChange: _segments.softmax_change,
    Dot: _gather.dot,
    WinnerSums: _segments.winner_sums,
    QuantizedRead: _quantized.read,
    QuantizedBags: _quantized.bags,
    RowUpdate: _tables.update_rows,
}
_HELPERS: dict[str, Definition] = {
    "bag_members": _bags.bag_members,
    "bag_winners": _bags.bag_winners,
    "group": _group.group,
    "sorted_offsets": _group.sorted_offsets,
    "segment_ids": _segments.segment_ids,
    "first_winners": _segments.first_winners,
    "table_rows": _tables.table_rows,
    "positions": _gather.positions,
    "mask_starts": lambda _, mask: [_masks.mask_starts(mask.value)],
    "mask_positions": lambda _, mask, starts, count: [
        _masks.mask_positions(mask.value, starts.value, count)
    ],
}


def define(call: Call) -> list[te.Tensor]:
    """One tensor for each result. The call's operands describe `te.Tensor`s."""
    plan, reader = call.plan, Reader(call)
    if isinstance(plan, Helper):
        return _HELPERS[plan.name](reader, *plan.arguments)
    return next(_PLANS[kind] for kind in type(plan).__mro__ if kind in _PLANS)(reader, plan)
