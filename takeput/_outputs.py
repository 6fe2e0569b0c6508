"""Memory for large results.

The system allocator hands a large block back to the kernel when it is freed, and the page faults
of the next one then cost more than filling it. So the last few blocks are kept for reuse.
"""

import weakref
from collections import deque
from contextlib import suppress

import numpy as np

RECYCLED_BYTES = range(4 << 20, 512 << 20)  # smaller blocks malloc reuses; larger are not hoarded
_SLACK = 1.25  # a block serves results up to this much smaller than itself

_spare: deque[np.ndarray] = deque(maxlen=2)


def recycled(size: int) -> np.ndarray:
    """`size` uninitialised bytes, which become spare again when the last view of them dies."""
    block = None
    with suppress(IndexError):  # another thread took the last one
        for _ in range(len(_spare)):
            candidate = _spare.popleft()
            if size <= candidate.size <= size * _SLACK:
                block = candidate
                break
            _spare.append(candidate)
    if block is None:
        block = np.empty(size, np.uint8)
    # Through a memoryview, so that views of the result keep the lease alive and not the block.
    lease = np.frombuffer(block.data, np.uint8, size)
    weakref.finalize(lease, _spare.append, block).atexit = False
    return lease
