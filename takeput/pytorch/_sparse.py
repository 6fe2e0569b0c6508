"""Sparse gradients: a table's gradient as a list of the rows that were read."""

from collections.abc import Callable
from typing import Any

import torch

from topi import spec

from ..arrays import as_indices, as_operands, embedding_bag, holder_of, run, take
from ..runtime import use_openmp_threads

Members = Callable[..., tuple[torch.Tensor, torch.Tensor]]  # rows, and their gradients


def sparse_take(
    table: torch.Tensor,
    indices: Any,
    axis: int | None,
    mode: str,
    batch_dims: int,
    fill: Any,
    padding_idx: int | None = None,
) -> torch.Tensor:
    if axis not in (0, -table.ndim) or batch_dims or not table.ndim:
        raise ValueError("take: a sparse gradient is of whole rows: pass axis=0, and no batch")
    indices = as_indices("take", indices, holder_of(table), table)

    def members(incoming: torch.Tensor, indices: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        axis = indices.new_empty((), dtype=torch.int8).expand(len(table))
        rows = run(spec.positions, (axis, indices), ("flat", mode)).reshape(-1)
        if padding_idx is not None:
            rows = rows.masked_fill(rows == padding_idx, -1)
        values = incoming.reshape(len(rows), *table.shape[1:])
        return (
            _without_unread(rows, values) if _may_leave_out(mode, padding_idx) else (rows, values)
        )

    result = run(spec.take, (table.detach(), indices, fill), (0, mode, 0))
    return _SparseGradient.apply(result, table, members, indices)


def sparse_bags(
    table: torch.Tensor, others: tuple[Any, ...], options: tuple[Any, ...], deterministic: bool
) -> torch.Tensor:
    reduce, *membership = options
    if reduce in ("max", "amax"):
        raise ValueError("embedding_bag: max does not support sparse gradients")
    frozen = table.detach()
    if not all(x is None or type(x) is torch.Tensor for x in others):
        others = as_operands(spec.embedding_bag, (frozen, *others), holder_of(table))[1:]

    def members(
        incoming: torch.Tensor, indices: torch.Tensor, offsets: Any, weights: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        rows, bags, sizes = run(spec.bag_members, (frozen, indices, offsets), tuple(membership))
        if reduce == "mean":
            wide = getattr(torch, spec.accumulator(holder_of(table).dtype_name(table)))
            incoming = (incoming.to(wide) / sizes.clamp(min=1)[:, None]).to(table.dtype)
        if weights is None:
            values = take(incoming, bags, 0, "skip")
        else:  # bags of one member gather and scale each row in one kernel
            scales = weights.reshape(-1, 1)
            values = embedding_bag(incoming, bags[:, None], None, "sum", scales, "skip")
        if _may_leave_out(*membership[:2]) or sizes.sum().item() < rows.shape[0]:
            return _without_unread(rows.masked_fill(bags < 0, -1), values)
        return rows, values

    result = run(spec.embedding_bag, (frozen, *others), (*options, False), None, deterministic)
    return _SparseGradient.apply(result, table, members, *others)


def _may_leave_out(mode: str, padding_idx: int | None) -> bool:
    return mode in spec.DROPPING_MODES or padding_idx is not None


def _without_unread(rows: torch.Tensor, values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns `rows` and `values` without the members that were not read, whose row is -1."""
    if (is_read := rows >= 0).all():
        return rows, values
    kept = is_read.nonzero().view(-1)
    return take(rows, kept), take(values, kept, 0)


def sparse_rows(rows: torch.Tensor, values: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    """Returns a sparse tensor with `values` at `rows`, which must be in range and may repeat."""
    return torch.sparse_coo_tensor(rows[None], values, shape, check_invariants=False)


class _SparseGradient(torch.autograd.Function):
    """Gives `table` a sparse gradient from a `result` that was computed with the table detached."""

    @staticmethod
    def forward(
        ctx: Any, result: torch.Tensor, table: torch.Tensor, members: Members, *saved: Any
    ) -> torch.Tensor:
        ctx.members, ctx.shape = members, table.shape
        ctx.save_for_backward(*saved)
        ctx.mark_dirty(result)  # or it would become a view that cannot be written to
        return result

    @staticmethod
    def backward(ctx: Any, incoming: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        use_openmp_threads()  # a derivative alternates with PyTorch's own operators
        saved = ctx.saved_tensors
        rows, values = ctx.members(incoming, *saved)
        # Some sparse operators assume dense strides, and a gradient may be broadcast.
        gradient = sparse_rows(rows, values.contiguous(), ctx.shape)
        return incoming, gradient, None, *(None for _ in saved)
