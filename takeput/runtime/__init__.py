"""Runs compiled code: kernel keys, the disk cache, the loader, threads and memory. No compiler."""

from ._compiler import compiler_here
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
from ._results import RECYCLED_BYTES, recycled, release_spare_memory, releases
from .gpu import device_ids

kernels = Kernels()
