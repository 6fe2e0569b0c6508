"""One call's ids, checked and located in the tables."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from topi import spec

from ..arrays import as_indices, holder_of, run


class Batch(NamedTuple):
    """One call's bags. The first three fields, from `spec.table_rows`, have an entry per id."""

    shards: torch.Tensor
    rows: torch.Tensor
    bags: torch.Tensor
    offsets: torch.Tensor
    weights: torch.Tensor | None
    table_count: int

    @property
    def size(self) -> int:
        return (self.offsets.numel() - 1) // self.table_count


def located(
    indices: Any,
    offsets: Any,
    weights: torch.Tensor | None,
    layout: torch.Tensor,
    table: torch.Tensor,
) -> Batch:
    """Checks a call's arguments, and returns a `Batch` with the shard and row of each id."""
    indices, offsets = (
        _vector(name, x, table) for name, x in (("indices", indices), ("offsets", offsets))
    )
    count = layout.shape[0]
    _check_offsets(offsets, count, indices.numel())
    if weights is not None:
        _check_weights(weights, indices.shape, table)
    batch = Batch(*run(spec.table_rows, (indices, offsets, layout), ()), offsets, weights, count)  # type: ignore[call-arg]
    if indices.numel() and int(batch.rows.min()) < 0:
        member = batch.rows.argmin()
        sample, number = divmod(int(batch.bags[member]), count)
        raise IndexError(
            f"EmbeddingTables: index {indices[member].item()} of sample {sample} is out of range "
            f"for table {number} of length {int(layout[number, 0])}"
        )
    return batch


def _vector(name: str, given: Any, table: torch.Tensor) -> torch.Tensor:
    is_vector = type(given) is torch.Tensor and given.ndim == 1
    if is_vector and (given.dtype, given.device) == (torch.int64, table.device):
        return given.contiguous()
    holder = holder_of(table)
    vector = as_indices("EmbeddingTables", given, holder, table)
    if not spec.is_integer(holder.dtype_name(vector)):
        raise TypeError(f"EmbeddingTables: {name} must have an integer type, not {vector.dtype}")
    if vector.ndim != 1:
        raise ValueError(f"EmbeddingTables: {name} must be a vector, not {tuple(vector.shape)}")
    return vector.long().contiguous()


def _check_offsets(offsets: torch.Tensor, tables: int, members: int) -> None:
    bags = offsets.numel() - 1
    if bags < 0 or bags % tables:
        raise ValueError(
            f"EmbeddingTables: {tables} tables need {tables} * B + 1 offsets, not {len(offsets)}"
        )
    ends = offsets[:: max(bags, 1)].tolist()
    if (ends[0], ends[-1]) != (0, members):
        raise ValueError(
            f"EmbeddingTables: offsets must run from 0 to the number of indices, {members}, "
            f"not from {ends[0]} to {ends[-1]}"
        )
    if (falls := offsets[1:] < offsets[:-1]).any():
        raise ValueError(f"EmbeddingTables: offsets decrease after entry {int(falls.nonzero()[0])}")


def _check_weights(weights: torch.Tensor, shape: Sequence[int], table: torch.Tensor) -> None:
    if not isinstance(weights, torch.Tensor) or weights.dtype != table.dtype:
        given = getattr(weights, "dtype", type(weights).__name__)
        raise TypeError(f"EmbeddingTables: weights must be a {table.dtype} tensor, not {given}")
    if (weights.shape, weights.device) != (shape, table.device):
        raise ValueError(
            f"EmbeddingTables: weights must have shape {tuple(shape)} on {table.device}, "
            f"not {tuple(weights.shape)} on {weights.device}"
        )
