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

RECYCLED_BYTES = 4 << 20  # malloc itself reuses smaller blocks
_HOARDED_BYTES = 256 << 20  # the operating system may take back a larger spare block
_MAX_SIZE_RATIO = 1.25  # a spare block may be up to this many times the size of its result

_spare: deque[mmap.mmap] = deque(maxlen=2)


class _Lease(weakref.ref[np.ndarray]):
    """A weak reference that returns a block to the spares when its array is freed.

    It is cheaper than `weakref.finalize`, which matters after a kernel has flushed the CPU caches.
    """

    __slots__ = ("block",)
    block: mmap.mmap

    def end(self) -> None:
        del _leases[id(self)]
        if len(self.block) > _HOARDED_BYTES:
            self.block.madvise(mmap.MADV_FREE)
        _spare.append(self.block)


_leases: dict[int, _Lease] = {}


def recycled(size: int, shape: Sequence[int], dtype: np.dtype) -> np.ndarray:
    """Returns an uninitialised array of `size` bytes, reused once its last view is freed."""
    block = _take_spare(size) or _new_block(size)
    # The lease follows the result's base, which users can reach, and not the result itself.
    base = np.frombuffer(block, np.uint8, size)
    lease = _Lease(base, _Lease.end)
    lease.block, _leases[id(lease)] = block, lease
    return np.ndarray(shape, dtype, base)


releases: list[Callable[[], None]] = [_spare.clear]  # `takeput.pytorch` adds one for its tensors


def release_spare_memory() -> None:
    """Frees the results and the scratch that are held for reuse."""
    for release in releases:
        release()
    if library := native():
        library.takeput_release_scratch()


def _take_spare(size: int) -> mmap.mmap | None:
    """Takes the most recently freed block that fits, which may still be in the CPU cache."""
    try:
        for _ in range(len(_spare)):
            block = _spare.pop()
            if size <= len(block) <= size * _MAX_SIZE_RATIO:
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
