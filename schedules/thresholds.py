"""The sizes at which a kernel changes its strategy. Imports no TVM."""

from functools import cache
from typing import NamedTuple

from .machine import cache_bytes

__all__ = ["Thresholds"]

_MOST_SHARED_CACHE_BYTES = 64 << 20  # a larger one serves many more cores than one process has


class Thresholds(NamedTuple):
    """Tuning sizes. They affect speed, and some also affect how a long sum of floats rounds."""

    # A core's own cache. A table beyond it is worth a prefetch; one within it is only slowed by
    # the extra instructions.
    private_cache_bytes: int = 512 << 10
    # The rows of a larger table are prefetched further ahead, and on most CPUs only to level 2.
    distant_table_bytes: int = 8 << 20
    # Output beyond this would not stay in the shared cache beside its source. It goes straight to
    # memory, which spares reading the lines that it replaces.
    stream_bytes: int = 8 << 20
    # A narrower row is mostly partial cache lines, which stream poorly.
    streamed_row_bytes: int = 128
    # Counted in bytes streamed from cache. Below this, about 12 microseconds, a second thread does
    # not win back its launch.
    parallel_work: int = 512 << 10
    # A smaller destination stays in the shared cache, where a sort or a filter saves nothing.
    sorted_table_bytes: int = 8 << 20
    # Narrower rows lose more by being read out of order than a sort saves.
    sorted_row_bytes: int = 128
    # Indices whose range is tested together. One out of range sends them all down the slow path.
    tested_indices: int = 256
    # Fewer independent slices than this would balance poorly among threads.
    min_slices: int = 16
    # A group of twice this many terms is cut into parts, for threads to share. A power of two.
    part_terms: int = 2048
    # Threads in a GPU block: enough warps to hide latency, and several blocks to a multiprocessor.
    gpu_threads: int = 256
    # Beyond this many blocks, each GPU thread runs several iterations.
    gpu_blocks: int = 1 << 20
    # This many threads keep a large GPU busy, so a reduction with as many outputs is not split.
    gpu_busy_threads: int = 1 << 16
    # A longer reduction is split among GPU threads. That changes how its floats round.
    gpu_serial_terms: int = 256
    # Loads that a GPU thread issues before it waits for the first.
    gpu_loads_in_flight: int = 4
    # Items that each GPU thread holds in a pass of the sort.
    gpu_sorted_items: int = 8
    # With this much work, a call checks its indices first, and returns while the GPU still runs.
    gpu_early_check_bytes: int = 16 << 20

    @staticmethod
    @cache
    def for_this_machine() -> "Thresholds":
        private, shared = cache_bytes()
        shared = min(shared, _MOST_SHARED_CACHE_BYTES)
        return Thresholds(
            private_cache_bytes=private,
            distant_table_bytes=shared // 4,
            stream_bytes=shared // 4,
            sorted_table_bytes=shared // 4,
        )
