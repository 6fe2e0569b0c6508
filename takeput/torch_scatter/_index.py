"""Finds each element's segment from any of torch_scatter's index forms: scatter, COO and CSR."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from takeput import arrays
from takeput.pytorch.private import assert_async
from topi import spec

from .utils import broadcast


@dataclass(frozen=True)
class ElementIds:
    """An id for each element. `ids` has the rank of the source, and broadcasts to it."""

    ids: Tensor
    dim: int
    count: int
    mode: str = "strict"

    def reduce(self, src: Tensor, reduce: str) -> Tensor:
        start = src.new_full((), reduce == "mul").expand(with_length(src, self.dim, self.count))
        include_self, is_total = reduce in ("sum", "mul"), True
        how = f"elements {self.dim} 0", self.mode, reduce, include_self, is_total
        operands = start, src, self.ids.expand(src.shape)
        result: Tensor = arrays.run(spec.scatter, operands, how, deterministic=True)
        return result

    def spread(self, reduced: Tensor) -> Tensor:
        """Gathers, for each element, its segment's value in `reduced`."""
        ids = self.ids.expand(with_length(reduced, self.dim, self.ids.shape[self.dim]))
        return arrays.gather_elements(reduced, ids, self.dim, self.mode)

    def first_winners(self, src: Tensor, reduce: str) -> Tensor:
        """As `segment_argmax`, except that an empty segment may give any position."""
        length, wins = src.shape[self.dim], src == self.spread(self.reduce(src, reduce))
        positions = broadcast(torch.arange(length, device=src.device), src, self.dim)
        return self.reduce(torch.where(wins | src.isnan(), positions, length), "min")

    def softmax(self, src: Tensor) -> Tensor:
        powers = self.shifted(src).exp()
        return powers / self.spread(self.reduce(powers, "sum").clamp_min(0.5))  # 0 or at least 1

    def shifted(self, src: Tensor) -> Tensor:
        """`src` less each segment's maximum, which is a constant."""
        peaks = self.reduce(src.detach(), "max")
        return src - self.spread(peaks.clamp_min(torch.finfo(src.dtype).min))

    def sizes(self) -> Tensor:
        """How many elements each segment has. It broadcasts against a reduced tensor."""
        return self.reduce(self.ids.new_ones((), dtype=torch.int64).expand(self.ids.shape), "sum")


@dataclass(frozen=True)
class SliceIndex(ElementIds):
    """One id for each whole slice, which is what the segment operators take."""

    grouped: arrays.Segments | None = None

    def reduce(self, src: Tensor, reduce: str) -> Tensor:
        how = self.count, reduce, self.dim, self.mode
        return arrays.segment_reduce(src, self._segments, *how, keep_dtype=True)

    def spread(self, reduced: Tensor) -> Tensor:
        return arrays.take(reduced, self.ids.flatten(), self.dim, self.mode)

    def first_winners(self, src: Tensor, reduce: str) -> Tensor:
        find = arrays.segment_argmax if reduce == "max" else arrays.segment_argmin
        return find(src, self._segments, self.count, self.dim, self.mode)

    def softmax(self, src: Tensor) -> Tensor:
        return arrays.segment_softmax(src, self._segments, self.count, self.dim, self.mode)

    @property
    def _segments(self) -> Any:
        return self.ids.flatten() if self.grouped is None else self.grouped


def scattered(
    src: Tensor, index: Tensor, dim: int, out: Tensor | None = None, dim_size: int | None = None
) -> ElementIds:
    if not -src.ndim <= dim < src.ndim:
        raise IndexError(f"dim {dim} is out of range for src of shape {tuple(src.shape)}")
    dim %= src.ndim
    ids = broadcast(index, src, dim)
    if out is not None:
        dim_size = out.shape[dim]
    elif dim_size is None:
        largest = arrays.length_from_data(index.max(), "pass dim_size") if ids.numel() else -1
        dim_size = max(largest + 1, 0)
    # `int()` would specialise a SymInt to its present value. Dynamo 2.9 cannot trace a union.
    is_symbol = isinstance(dim_size, (int, torch.SymInt))
    return _simplest(ids, dim, dim_size if is_symbol else int(dim_size))


def in_coo(shape: tuple[int, ...], index: Tensor, count: int, mode: str = "strict") -> ElementIds:
    """Returns the ids for a COO `index`.

    `index` has the leading axes of `shape`, and the last of them is the one to reduce.
    """
    ids = index.reshape((*index.shape, *[1] * (len(shape) - index.ndim)))
    return _simplest(ids.expand(shape), last_axis(shape, index), count, mode)


def in_csr(shape: tuple[int, ...], indptr: Tensor) -> ElementIds:
    """Returns the ids for CSR pointers. Elements outside their batch's ranges are left out."""
    dim = last_axis(shape, indptr)
    length, pointers = shape[dim], indptr.shape[-1]
    is_valid = (indptr.diff() >= 0).all() & ((indptr >= 0) & (indptr <= length)).all()
    if is_traced(indptr):
        assert_async(is_valid, "indptr must never decrease, and must lie within src")
    elif not is_valid:
        raise ValueError(f"indptr must never decrease, and must lie from 0 to {length}")
    elif indptr.numel() == pointers > 0 and indptr[..., 0] == 0 and indptr[..., -1] == length:
        grouped = arrays.Segments.from_offsets(indptr.flatten())
        ids = grouped.ids.view([length if axis == dim else 1 for axis in range(len(shape))])
        return SliceIndex(ids, dim, pointers - 1, grouped=grouped)
    # The batches lie end to end, with one more segment for the gap between each and the next.
    batches = indptr.shape[:-1]
    count = math.prod(batches)
    starts = torch.arange(count, device=indptr.device).view(*batches, 1) * length
    flat = arrays.run(spec.segment_ids, ((indptr + starts).flatten(), count * length), ())
    ids = flat.view(*batches, length) % max(pointers, 1)
    return in_coo(shape, ids, max(pointers - 1, 0), "skip")


def is_traced(tensor: Tensor) -> bool:
    """Whether a tracer or a transform is running, so that no branch may depend on the values."""
    return torch.compiler.is_compiling() or arrays.holder_of(tensor).is_traced((tensor,))


def with_length(like: Tensor, dim: int, length: int) -> tuple[int, ...]:
    return (*like.shape[:dim], length, *like.shape[dim + 1 :])


def last_axis(shape: tuple[int, ...], index: Tensor) -> int:
    if not 0 < index.ndim <= len(shape):
        raise ValueError(f"the index must have 1 to {len(shape)} axes, not {index.ndim}")
    return int(index.ndim) - 1


def _simplest(ids: Tensor, dim: int, count: int, mode: str = "strict") -> ElementIds:
    cuts = (slice(None if step or axis == dim else 1) for axis, step in enumerate(ids.stride()))
    ids = ids[tuple(cuts)]
    is_vector = all(length == 1 for axis, length in enumerate(ids.shape) if axis != dim)
    return (SliceIndex if is_vector else ElementIds)(ids, dim, count, mode)
