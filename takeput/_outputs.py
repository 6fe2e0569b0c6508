"""Memory for large results.

The system allocator hands a large block back to the kernel when it is freed, and the page faults
of the next one then cost more than filling it. So the last few blocks are kept for reuse.
"""

import mmap
import weakref
from collections import deque
from contextlib import suppress

import numpy as np

RECYCLED_BYTES = 4 << 20  # smaller blocks malloc reuses
_HOARDED_BYTES = 256 << 20  # a larger spare block is the kernel's to take back if memory runs short
_SLACK = 1.25  # a block serves results up to this much smaller than itself

_spare: deque[mmap.mmap] = deque(maxlen=2)


def recycled(size: int) -> np.ndarray:
    """`size` uninitialised bytes, which become spare again when the last view of them dies."""
    block = _take_spare(size) or _new_block(size)
    lease = np.frombuffer(block, np.uint8, size)
    weakref.finalize(lease, _make_spare, block).atexit = False
    return lease


def _take_spare(size: int) -> mmap.mmap | None:
    with suppress(IndexError):  # another thread took the last one
        for _ in range(len(_spare)):
            block = _spare.popleft()
            if size <= len(block) <= size * _SLACK:
                return block
            _spare.append(block)
    return None


def _new_block(size: int) -> mmap.mmap:
    try:
        block = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(f"no memory for a result of {size:,} bytes") from error
    with suppress(OSError):  # the kernel may have no huge pages
        block.madvise(mmap.MADV_HUGEPAGE)
    return block


def _make_spare(block: mmap.mmap) -> None:
    if len(block) > _HOARDED_BYTES:
        block.madvise(mmap.MADV_FREE)
    _spare.append(block)
