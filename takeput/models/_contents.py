"""The bytes of a loaded library, without a second copy of its weights."""

import ctypes
import mmap
import struct
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from math import prod

import numpy as np

from ..runtime import ffi

WEIGHTS = "takeput_weights"  # the name of the graph function that returns its large constants
LEAST_WEIGHT_BYTES = 64 << 10
# TVM serialises a tensor as this magic number, a reserved word, the device, rank, type, shape and
# byte count, and then the data.
_MARK = struct.pack("<QQ", 0xDD5E40F096B4A13F, 0)
_RANK, _SIZE = struct.Struct("<24xI4x"), struct.Struct("<Q")
_COMPARED_BYTES = 1 << 16


class Contents:
    """A loaded library's bytes, kept so that the model can be saved again.

    TVM has its own copy of the weights, so their pages here are freed, and `write` uses that copy.
    """

    def __init__(self, library: mmap.mmap, weights: Callable[[], Sequence[ffi.Object]]) -> None:
        self._library, self._holes = library, dict[int, ffi.Object]()
        starts = defaultdict(list)
        for start, size in _tensors_in(library):
            starts[size].append(start)
        for weight in weights() if max(starts, default=0) >= LEAST_WEIGHT_BYTES else ():
            data = _bytes_of(weight)
            if found := next((x for x in starts[len(data)] if self._holds(x, data)), None):
                starts[len(data)].remove(found)
                self._holes[found], first = weight, found + -found % mmap.PAGESIZE
                length = (found + len(data) - first) // mmap.PAGESIZE * mmap.PAGESIZE
                with suppress(OSError):  # a sandbox may not allow it
                    library.madvise(mmap.MADV_REMOVE, first, length)

    def write(self, name: str) -> None:
        with open(name, "wb") as file, memoryview(self._library) as library:
            for start, weight in sorted(self._holes.items()):
                file.write(library[file.tell() : start])
                file.write(_bytes_of(weight).data)
            file.write(library[file.tell() :])

    def _holds(self, start: int, data: np.ndarray) -> bool:
        stored = np.frombuffer(self._library, np.uint8, len(data), start)
        pieces = (slice(k, k + _COMPARED_BYTES) for k in range(0, len(data), _COMPARED_BYTES))
        return all(np.array_equal(stored[piece], data[piece]) for piece in pieces)


def _tensors_in(library: mmap.mmap) -> Iterator[tuple[int, int]]:
    """Yields the offset and the size in bytes of each serialised tensor's data."""
    end = 0
    with suppress(struct.error):
        while (mark := library.find(_MARK, end)) >= 0:
            start = mark + _RANK.size + _SIZE.size * (_RANK.unpack_from(library, mark)[0] + 1)
            end = start + _SIZE.unpack_from(library, start - _SIZE.size)[0]
            if end > len(library):
                return
            yield start, end - start


def _bytes_of(weight: ffi.Object) -> np.ndarray:
    tensor = weight.tensor()
    size = prod(tensor.shape[: tensor.ndim]) * (tensor.dtype >> 8 & 0xFF) // 8
    return np.frombuffer((ctypes.c_char * size).from_address(tensor.data), np.uint8)
