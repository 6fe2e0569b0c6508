"""Each operator as `gather`, `scatter` and elementwise work, for vmap and for ONNX.

Unlike the operators' own kernels, these write out a row for each edge, or each member of a bag.
"""

from collections.abc import Callable
from typing import Any

import torch

from topi import spec
from topi.spec import DROPPING_MODES, Bags, Call, Read, Tensor, Write, accumulator

from ._algebra import TensorAlgebra
from ._types import type_name


def composed(ops: TensorAlgebra, call: Call) -> Any:
    if call.operator in _BY_OPERATOR:
        return _BY_OPERATOR[call.operator](ops, *call.with_operands({}), **call.attributes)
    if call.operator in (spec.segment_argmax, spec.segment_argmin):
        assert isinstance(call.plan, spec.Helper)
        return _first_winners(ops, call.operands[0].value, *call.plan.arguments)
    if type(call.plan) not in _BY_PLAN:
        raise call.check.error(
            NotImplementedError, "cannot be batched by vmap, or exported to ONNX"
        )
    return _BY_PLAN[type(call.plan)](ops, call.plan)


def _write(ops: TensorAlgebra, plan: Write) -> torch.Tensor:
    how = plan.reduction, plan.include_self, plan.is_total
    return spec.scattered(ops, plan.data.value, plan.selection, spec.updates_of(ops, plan), *how)


def _segment_reduce(ops: TensorAlgebra, plan: spec.SegmentReduce) -> torch.Tensor:
    assert isinstance(plan.values.operand, Tensor)
    values = _as_terms(ops, plan.values.operand.value, plan.data.dtype)
    return ops.astype(_by_segment(ops, plan, values, plan.reduction), plan.data.dtype)


def _statistic(ops: TensorAlgebra, plan: spec.Statistic) -> torch.Tensor:
    return spec.OnTensors(ops, plan).result().expand(plan.results[0].shape).contiguous()


def _read(ops: TensorAlgebra, plan: Read) -> torch.Tensor:
    source, selection, fill = plan.source.value, plan.selection, plan.fill_value
    if not isinstance(fill, Tensor):
        return spec.gathered(ops, source, selection, fill)
    filled = spec.gathered(ops, ops.full(selection.row_shapes()[0], False, "bool"), selection, True)
    return torch.where(filled, fill.value, spec.gathered(ops, source, selection))


def _rows(
    ops: TensorAlgebra, table: torch.Tensor, ids: torch.Tensor, mode: str, fill: int = 0
) -> Any:
    return ops.call(
        spec.gather, table, fill if mode in DROPPING_MODES else None, [ids], "along 0 0", mode
    )


def _resolved(ops: TensorAlgebra, length: spec.Dim, ids: torch.Tensor, mode: str) -> Any:
    """Returns the position that each id selects under `mode`, or -1 if the mode drops it."""
    return _rows(ops, ops.arange(length), ids, mode, -1)


def _scatter_rows(
    ops: TensorAlgebra, count: spec.Dim, start: int, rows: Any, ids: Any, *how: object
) -> Any:
    initial = ops.full((count, *rows.shape[1:]), start, type_name(rows.dtype))
    return ops.call(spec.scatter, initial, rows, [ids], "along 0 0", "skip", *how, is_total=True)


def _widened(ops: TensorAlgebra, tensor: torch.Tensor) -> torch.Tensor:
    return ops.astype(tensor, accumulator(type_name(tensor.dtype)))


def _as_terms(ops: TensorAlgebra, values: torch.Tensor, dtype: str) -> torch.Tensor:
    """Casts `values` for a reduction to `dtype`.

    PyTorch cannot add uint64, so int64 is used instead, which wraps in the same way.
    """
    if dtype == type_name(values.dtype):
        return values
    return ops.astype(values, "int64" if dtype == "uint64" else dtype)


def _gather_reduce(
    ops: TensorAlgebra,
    table: Any,
    sources: Any,
    segments: Any,
    count: int,
    weights: Any,
    *grouping: Any,
    reduce: str,
    mode: str,
    keep_dtype: bool,
) -> torch.Tensor:
    dtype = type_name(table.dtype)
    dtype = dtype if keep_dtype else spec.reduced_type(dtype, reduce)
    weights = None if weights is None else _as_terms(ops, weights, dtype)
    sources, segments = (
        _resolved(ops, table.shape[0], sources, mode),
        _resolved(ops, count, segments, mode),
    )
    kept = torch.where(sources < 0, -1, segments)
    rows = _rows(ops, table, torch.where(kept < 0, -1, sources), "skip")
    rows = _widened(ops, _as_terms(ops, rows, dtype))
    if weights is not None:
        weights = weights.reshape(*weights.shape, *[1] * (rows.ndim - weights.ndim))
        rows = rows * torch.where(kept.reshape(-1, *[1] * (rows.ndim - 1)) < 0, 0, weights)
    return ops.astype(_scatter_rows(ops, count, reduce == "mul", rows, kept, reduce, False), dtype)


def _gather_dot(
    ops: TensorAlgebra, a: Any, rows: Any, b: Any, columns: Any, *grouping: Any, mode: str
) -> torch.Tensor:
    rows, columns = (
        _resolved(ops, a.shape[0], rows, mode),
        _resolved(ops, b.shape[0], columns, mode),
    )
    left = _rows(ops, a, torch.where(columns < 0, -1, rows), "skip")
    right = _rows(ops, b, torch.where(rows < 0, -1, columns), "skip")
    return (_widened(ops, left) * right).sum(-1).to(a.dtype)


def _by_segment(
    ops: TensorAlgebra, plan: spec.SegmentReduce, values: Any, reduction: str, empty: int = 0
) -> Any:
    dtype = type_name(values.dtype)
    initial = ops.full(plan.data.shape, 1 if reduction == "mul" else empty, dtype)
    return spec.scattered(ops, initial, plan.selection, values, reduction, False, is_total=True)


def _first_winners(ops: TensorAlgebra, values: Any, plan: spec.SegmentReduce) -> Any:
    values, length = values.detach(), values.shape[plan.axis]
    peaks = spec.gathered(ops, _by_segment(ops, plan, values, plan.reduction), plan.selection)
    positions = ops.arange(length).reshape(length, *[1] * (values.ndim - plan.axis - 1))
    candidates = torch.where((values == peaks) | (values != values), positions, length)
    return _by_segment(ops, plan, candidates, "min", -1)


def _softmax(ops: TensorAlgebra, plan: spec.Softmax) -> Any:
    values, selection = _widened(ops, plan.values.value), plan.peaks.selection
    peaks = _by_segment(ops, plan.peaks, values.detach(), "max")
    shifts = spec.gathered(ops, peaks.clamp_min(torch.finfo(peaks.dtype).min), selection)
    kept = spec.gathered(ops, torch.ones_like(peaks), selection) > 0
    powers = torch.where(kept, values - shifts, -torch.inf).exp()
    totals = spec.gathered(ops, _by_segment(ops, plan.peaks, powers, "add"), selection)
    return (powers / torch.where(totals == 0, 1, totals)).to(plan.values.value.dtype)


def _group(ops: TensorAlgebra, ids: Any, count: int, mode: str) -> Any:
    keys, turns = _resolved(ops, count, ids, mode), ops.arange(ids.shape[0])
    sizes = _scatter_rows(
        ops, count + 1, 0, torch.ones_like(keys), torch.where(keys < 0, -1, keys + 1), "add"
    )
    return (keys % (count + 1) * ids.shape[0] + turns).sort().indices, sizes.cumsum(0)


def _bag_of_each(ops: TensorAlgebra, indices: Any, offsets: Any) -> tuple[torch.Tensor, int]:
    """Returns each member's bag (-1 if it is in none), and the number of bags."""
    if offsets is None:
        bags = ops.arange(indices.shape[0])[:, None].expand(indices.shape)
        return bags.reshape(-1), indices.shape[0]
    offsets, count = offsets.long(), indices.shape[0]
    # An offset that decreases becomes -1, which the strict scatter below rejects.
    starts = torch.where(offsets < torch.cat([offsets[:1], offsets])[:-1], -1, offsets)
    marks = ops.call(
        spec.scatter, ops.full((count + 1,), 0, "int64"), 1, [starts], "along 0 0", "strict", "add"
    )
    return marks.cumsum(0)[:-1] - 1, offsets.shape[0]


def _members(
    ops: TensorAlgebra,
    table: Any,
    indices: Any,
    offsets: Any,
    mode: str,
    padding_idx: int | None,
    include_last_offset: bool,
) -> tuple[Any, ...]:
    """Returns each member's row, its bag (-1 if it is left out), and the number of bags."""
    bags, count = _bag_of_each(ops, indices, offsets)
    rows = _resolved(ops, table.shape[0], indices.reshape(-1), mode)
    if include_last_offset and offsets is not None:
        count -= 1
        bags = torch.where(bags == count, -1, bags)
    if padding_idx is not None:
        bags = torch.where(rows == padding_idx % table.shape[0], -1, bags)
    return rows, torch.where(rows < 0, -1, bags) if mode == "skip" else bags, count


def _quantized_bags(ops: TensorAlgebra, plan: spec.QuantizedBags) -> torch.Tensor:
    table = plan.table
    tensors = (x and x.value for x in (table.scales, table.codes, table.biases, table.zero_points))
    scales, codes, *others = tensors
    form = table.bits, table.block, table.width, "skip"

    def read(rows: torch.Tensor) -> Any:
        return ops.run(spec.quantized_take, (scales, codes, rows, *others, 0), form)

    return _bags(
        ops, plan.bags, ops.full((), 0, table.scales.dtype).expand(plan.bags.table.shape), read
    )


def _bags(
    ops: TensorAlgebra,
    plan: Bags,
    table: torch.Tensor | None = None,
    read: Callable[[torch.Tensor], Any] | None = None,
) -> torch.Tensor:
    """Reduces each bag. If `read` is given, it fetches the rows, and `table` gives only a shape."""
    table, offsets = (
        plan.table.value if table is None else table,
        plan.offsets and plan.offsets.value,
    )
    options = plan.mode, plan.padding_idx, plan.include_last_offset
    rows, bags, count = _members(ops, table, plan.indices.value, offsets, *options)
    rows = torch.where(bags < 0, -1, rows)
    values = read(rows) if read else _rows(ops, table, rows, "skip")
    values = _widened(ops, _as_terms(ops, values, plan.dtype))
    if plan.weights is not None:
        weights = _as_terms(ops, plan.weights.value, plan.dtype).reshape(-1)
        values = values * torch.where(bags < 0, 0, weights)[:, None]
    return ops.astype(_scatter_rows(ops, count, 0, values, bags, plan.reduce, False), plan.dtype)


def _bag_members(ops: TensorAlgebra, *operands: Any, **options: Any) -> Any:
    rows, bags, count = _members(ops, *operands, **options)
    sizes = _scatter_rows(ops, count, 0, torch.ones_like(bags), bags, "add")
    return torch.where(bags < 0, -1, rows), torch.where(rows < 0, -1, bags), sizes


def _bag_winners(ops: TensorAlgebra, table: Any, *operands: Any, **options: Any) -> Any:
    rows, bags, count = _members(ops, table, *operands, **options)
    values, members = _rows(ops, table.detach(), rows, "skip"), rows.shape[0]
    best = _rows(ops, _scatter_rows(ops, count, 0, values, bags, "max", False), bags, "skip")
    turns = torch.where((values == best) | values.isnan(), ops.arange(members)[:, None], members)
    return _rows(ops, rows, _scatter_rows(ops, count, -1, turns, bags, "min", False), "skip", -1)


_BY_PLAN: dict[type, Callable[..., torch.Tensor]] = {
    Read: _read,
    Write: _write,
    Bags: _bags,
    spec.QuantizedBags: _quantized_bags,
    spec.SegmentReduce: _segment_reduce,
    spec.Softmax: _softmax,
    spec.Statistic: _statistic,
}
_BY_OPERATOR: dict[spec.Operator, Callable[..., Any]] = {
    spec.gather_reduce: _gather_reduce,
    spec.gather_dot: _gather_dot,
    spec.group: _group,
    spec.bag_members: _bag_members,
    spec.bag_winners: _bag_winners,
}
