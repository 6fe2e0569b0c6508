"""Memory for large results on a CPU, which is reused to avoid page faults.

PyTorch can only resize a storage that it allocated itself, so the runtime's blocks cannot be used.
PyTorch does not report when a storage becomes unused, so this module holds the most recent ones and
checks their reference counts when it needs one.
"""

import ctypes
import mmap
import sys
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

import torch

from ..runtime import releases
from .private import storage_use_count

_MAX_HELD_BYTES = 256 << 20  # a larger result is freed with its last tensor
_MAX_SIZE_RATIO = 1.25  # a storage is reused for a result that is smaller by at most this factor
_madvise = ctypes.CDLL(None).madvise
_madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int


class _HeldStorage(NamedTuple):
    storage: torch.UntypedStorage

    def references(self) -> tuple[int, int]:
        """Returns the storage's reference counts: from tensors, and from Python."""
        return storage_use_count(self.storage), sys.getrefcount(self.storage)

    def can_serve(self, size: int) -> bool:
        storage_size = self.storage.nbytes()
        if (
            self.references() != _UNUSED_REFERENCES
            or not size <= storage_size <= size * _MAX_SIZE_RATIO
        ):
            return False
        # `numpy()` fixes a storage's size for good, and another process may read a shared one.
        return bool(self.storage.resizable() and not self.storage.is_shared())


_UNUSED_REFERENCES = _HeldStorage(torch.UntypedStorage(1, device="cpu")).references()
_latest: deque[_HeldStorage] = deque(maxlen=2)
releases.append(_latest.clear)


def large_result(size: int, shape: Sequence[int], like: torch.Tensor) -> torch.Tensor:
    """Returns an uninitialised tensor of `size` bytes, with the type of `like`."""
    block = _take_unused(size) or _new_block(size)
    result = like.new_empty(0).set_(block.storage, 0, tuple(shape))
    if block.storage.nbytes() <= _MAX_HELD_BYTES:
        _latest.append(block)
    return result


def _take_unused(size: int) -> _HeldStorage | None:
    """Removes and returns the most recent unused storage that fits, which may still be in cache."""
    with suppress(IndexError):  # another thread took the last one
        for _ in range(len(_latest)):
            block = _latest.pop()
            if block.can_serve(size):
                # `torch.save` writes a whole storage, so clear the old data past the new result.
                ctypes.memset(block.storage.data_ptr() + size, 0, block.storage.nbytes() - size)
                return block
            _latest.appendleft(block)
    return None


def _new_block(size: int) -> _HeldStorage:
    for _ in range(2):
        with suppress(RuntimeError):
            storage = torch.UntypedStorage(size, device="cpu")
            to_page = -storage.data_ptr() % mmap.PAGESIZE
            _madvise(storage.data_ptr() + to_page, size - to_page, mmap.MADV_HUGEPAGE)
            return _HeldStorage(storage)
        _latest.clear()
    raise MemoryError(f"no memory for a result of {size:,} bytes")
