"""Indices that are checked once per call of a graph, and grouped once for all kernels and layers.

Groupings are cached by the contents of their ids, not by tensor identity. Graph breaks and
self-loops give each layer a new tensor with the same ids, and a tensor can change without PyTorch
knowing.
"""

import ctypes
from functools import cached_property
from typing import NamedTuple

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from topi import spec

from ...arrays import run, take

_MAX_CACHED = 32  # the most index vectors in the cache
_MAX_ORPHANS = 2  # the latest entries outlive their tensors, as the next layer may repeat them
_compare = ctypes.CDLL(None).memcmp
_compare.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_size_t


class GroupedOrder(NamedTuple):
    order: torch.Tensor
    offsets: torch.Tensor


class _Known(NamedTuple):
    copy: torch.Tensor
    groupings: dict[int, GroupedOrder]  # by the number of groups
    storage: StorageWeakRef  # the storage and address where the ids were last seen
    address: int


_known: list[_Known] = []  # oldest first


def forget_groupings() -> None:
    """Frees the copies of recent index vectors, and their groupings."""
    _known.clear()


class CheckedIds:
    """An index tensor in one call of a graph. It is checked once, when a kernel first needs it."""

    def __init__(self, ids: torch.Tensor) -> None:
        self._ids, self._wrapped = ids, dict[int, CheckedIds]()
        self._ordered: dict[torch.Tensor, torch.Tensor] = {}

    @cached_property
    def values(self) -> torch.Tensor:
        return self._ids.contiguous().view(-1)

    def below(self, limit: int, wraps: bool) -> "CheckedIds | None":
        """Returns these ids as positions in `range(limit)`, or None if any is out of range."""
        low, high = self._bounds
        if high >= limit or low < -limit * wraps:
            return None
        if low < 0 and limit not in self._wrapped:
            self._wrapped[limit] = CheckedIds(self.values % limit)
        return self._wrapped[limit] if low < 0 else self

    def part(self, name: str, count: int) -> torch.Tensor:
        """Returns the "ids", or the "order" or "offsets" of their grouping into `count` groups."""
        if name == "ids":
            return self.values
        if (found := self._groupings.get(count)) is None:
            found = GroupedOrder(*run(spec.group, (self.values, count), ("strict",)))
            for old in list(self._groupings)[:-1]:
                self._groupings.pop(old, None)
            self._groupings[count] = found
        return found.order if name == "order" else found.offsets

    def in_order(self, grouping: "CheckedIds", count: int) -> torch.Tensor:
        """Returns these ids, permuted by the order that sorts `grouping` into `count` groups."""
        order = grouping.part("order", count)
        if order not in self._ordered:
            self._ordered[order] = take(self.values, order)
        return self._ordered[order]

    @cached_property
    def _bounds(self) -> list[int]:
        bounds = torch.aminmax(self.values)
        return list(map(int, bounds)) if self.values.is_cpu else torch.stack(bounds).tolist()

    @cached_property
    def _groupings(self) -> dict[int, GroupedOrder]:
        global _known
        values, address, known = self.values, self._ids.data_ptr(), _known
        found = next((x for x in reversed(known) if _are_equal(x.copy, values)), None)
        others = [x for x in known if x is not found and x.address != address]
        if found is None:
            recent = others[-_MAX_ORPHANS:]
            others = [x for x in others[:-_MAX_ORPHANS] if not x.storage.expired()] + recent
        copy, groupings = found[:2] if found else (values.clone(), {})
        latest = _Known(copy, groupings, StorageWeakRef(self._ids.untyped_storage()), address)
        _known = [*others, latest][-_MAX_CACHED:]
        return groupings


def _are_equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
        return False
    if first.is_cpu:
        return not _compare(first.data_ptr(), second.data_ptr(), first.nbytes)
    return torch.equal(first, second)
