"""Memory for large results.

malloc hands a large block back to the operating system when it is freed, and the page faults of
the next one then cost more than filling it. So the last few blocks are kept for reuse.
"""

import mmap
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress

import numpy as np

from ._libraries import native

RECYCLED_BYTES = 4 << 20  # smaller blocks malloc reuses
_HOARDED_BYTES = 256 << 20  # the operating system may take back a larger spare block
_SLACK = 1.25  # a block serves results up to this much smaller than itself

_spare: deque[mmap.mmap] = deque(maxlen=2)


class _Lease(weakref.ref[np.ndarray]):
    """Lighter than `weakref.finalize`, which counts when a kernel has just emptied the caches."""

    __slots__ = ("block",)
    block: mmap.mmap

    def end(self) -> None:
        del _leases[id(self)]
        if len(self.block) > _HOARDED_BYTES:
            self.block.madvise(mmap.MADV_FREE)
        _spare.append(self.block)


_leases: dict[int, _Lease] = {}


def recycled(size: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """An uninitialised array of `size` bytes, which become spare again when its last view dies."""
    block = _take_spare(size) or _new_block(size)
    # The lease follows the result's base, which users can reach, and not the result itself.
    base = np.frombuffer(block, np.uint8, size)
    lease = _Lease(base, _Lease.end)
    lease.block, _leases[id(lease)] = block, lease
    return np.ndarray(shape, dtype, base)


releases: list[Callable[[], None]] = [_spare.clear]  # PyTorch's results add theirs


def release_spare_memory() -> None:
    """Frees the results and the scratch that are held for reuse."""
    for release in releases:
        release()
    if library := native():
        library.takeput_release_scratch()


def _take_spare(size: int) -> mmap.mmap | None:
    """The latest that fits, which may still be in cache."""
    try:
        for _ in range(len(_spare)):
            block = _spare.pop()
            if size <= len(block) <= size * _SLACK:
                return block
            _spare.appendleft(block)
    except IndexError:  # another thread took the last one
        pass
    return None


def _new_block(size: int) -> mmap.mmap:
    for _ in range(2):
        with suppress(OSError):
            block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
            with suppress(OSError):  # the operating system may have no huge pages
                block.madvise(mmap.MADV_HUGEPAGE)
            return block
        release_spare_memory()
    raise MemoryError(f"no memory for a result of {size:,} bytes")
