"""Keeps one tensor for each table end to end in a single array, which the kernels use."""

from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch

from ..pytorch.private import local
from ._shards import Shards


class Packed:
    """The array behind the tables, or behind their accumulators.

    Each tensor has a storage of its own over its part of the array, since pickle writes a tensor's
    whole storage and safetensors refuses a tensor that is only part of one. In shared memory the
    tensors are ordinary views, which is how PyTorch hands them to another process.
    """

    array: torch.Tensor

    def __init__(self, shards: Shards) -> None:
        self._shards, self.is_shared = shards, False
        self._parts: list[torch.Tensor] = []
        self._places: list[tuple[Any, ...]] = []

    def holds(self, tensors: Sequence[torch.Tensor]) -> bool:
        """Whether `tensors` are still in the array.

        `to`, `share_memory`, a copy or an assignment moves them out of it.
        """
        return [_place(local(tensor)) for tensor in tensors] == self._places

    def pack(self, tensors: Sequence[torch.Tensor], row: tuple[int, ...]) -> None:
        """Moves `tensors`, whose rows must have the shape `row`, into a new array."""
        parts = list(map(local, tensors))
        for number, part in enumerate(parts):
            if part.shape != (shape := (len(self._shards.held(number)), *row)):
                problem = f"table {number} needs shape {shape}, not {tuple(part.shape)}"
                raise ValueError(f"EmbeddingTables: {problem}")
        self._move(parts, all(x.is_cpu and x.is_shared() for x in parts if x.numel()))

    def adopt(self, array: torch.Tensor, parts: list[torch.Tensor], is_shared: bool) -> None:
        """Points `parts` at their places in `array`, which holds their values already."""
        for part, view in zip(parts, self._shards.views(array), strict=True):
            part.data = view if is_shared else with_own_storage(view)
        self.array, self._parts, self.is_shared = array, parts, is_shared
        self._places = list(map(_place, parts))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as an empty `Packed`, since the module's own tensors carry the values."""
        return Packed, (self._shards,)

    def _move(self, parts: list[torch.Tensor], shares: bool) -> None:
        with torch.inference_mode(False), torch.no_grad():
            array = parts[0].new_empty(self._shards.total, *parts[0].shape[1:])
            if shares:
                array.share_memory_()
            for part, view in zip(parts, self._shards.views(array), strict=True):
                view.copy_(part)
            self.adopt(array, parts, shares)

    def _reduce_for_another_process(self) -> tuple[Any, ...]:
        """Moves the array to shared memory, so both processes share it as for any module."""
        if not self.is_shared:
            self._move(self._parts, shares=True)
        return _received, (self._shards, self.array, self._parts)


def _received(shards: Shards, array: torch.Tensor, parts: list[torch.Tensor]) -> Packed:
    packed = Packed(shards)
    packed.adopt(array, parts, is_shared=True)
    return packed


ForkingPickler.register(Packed, Packed._reduce_for_another_process)


def with_own_storage(view: torch.Tensor) -> torch.Tensor:
    """Returns `view` in a storage that covers only its bytes, and keeps the whole array alive."""
    if view.is_meta or not view.nbytes:
        return view.new_empty(view.shape)
    start = view.storage_offset() * view.itemsize
    storage = view.untyped_storage()[start : start + view.nbytes]
    return view.new_empty(0).set_(storage, 0, view.shape)


def _place(part: torch.Tensor) -> tuple[Any, ...]:
    return part.data_ptr(), part.device, part.dtype, part.shape, part.is_contiguous()
