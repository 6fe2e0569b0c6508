"""Runs compiled code: kernel keys, the disk cache, the loader, threads and memory. No compiler."""

from ._interrupts import import_uninterrupted
from ._kernels import Kernel, Kernels
from ._keys import Key, Layout, Scalar
from ._libraries import (
    load_from_memory,
    load_library,
    native,
    share_cores,
    use_openmp_threads,
    with_our_threads,
)
from ._linker import link, linked, require_room
from ._results import RECYCLED_BYTES, recycled, release_spare_memory
from .gpu import device_ids

__all__ = [
    "RECYCLED_BYTES",
    "Kernel",
    "Kernels",
    "Key",
    "Layout",
    "Scalar",
    "device_ids",
    "import_uninterrupted",
    "kernels",
    "link",
    "linked",
    "load_from_memory",
    "load_library",
    "native",
    "recycled",
    "release_spare_memory",
    "require_room",
    "share_cores",
    "use_openmp_threads",
    "with_our_threads",
]

kernels = Kernels()
