"""What the rules know of the CPU, and of the function that they are writing."""

from dataclasses import dataclass

from tvm.target import Target, codegen

from topi.tir import Buffer, Code

from ..analysis import Memory
from ..thresholds import Thresholds

LINE_BYTES = 64
STREAM_UNIT_BYTES = 16  # what malloc aligns to, so ordinary arrays qualify


@dataclass(frozen=True)
class Machine:
    vector_bytes: int
    registers: int
    can_stream: bool
    # Bytes prefetched ahead of use: memory latency times one core's bandwidth.
    prefetch_bytes: int = 4096
    # Whether the first-level cache can wait for enough lines at once to keep memory busy.
    tracks_many_misses: bool = False
    # Whether a core can wait for few lines at once, whichever cache they are prefetched to.
    tracks_few_misses: bool = False
    # Whether a few 512-bit instructions slow down the scalar ones around them.
    slows_at_full_width: bool = False

    @property
    def has_two_prefetch_levels(self) -> bool:
        """Whether stopping a prefetch at the second-level cache gains anything."""
        return not (self.tracks_many_misses or self.tracks_few_misses)

    @property
    def narrowest_masked_store(self) -> int:
        """The size in bytes of the narrowest element for which the CPU has masked stores."""
        return {64: 1, 32: 4}.get(self.vector_bytes, LINE_BYTES)

    @staticmethod
    def of(target: Target) -> "Machine":
        x86 = str(target.attrs.get("mtriple", codegen.llvm_get_system_triple())).startswith("x86")
        if not x86:
            return Machine(16, 32, False)  # NEON, and a safe guess elsewhere
        if codegen.target_has_features("avx512f", target):
            return _MEASURED_CPUS.get(str(target.attrs.get("mcpu")), Machine(64, 32, True))
        return Machine(32 if codegen.target_has_features("avx", target) else 16, 16, True)


# No feature flag reveals these traits, so CPUs are listed by name. On a Skylake server, a prefetch
# to any level, or a non-temporal store, ties up one of a core's few fill buffers. Cascade Lake and
# Cooper Lake have the same core.
_SKYLAKE = Machine(
    64,
    32,
    can_stream=False,
    prefetch_bytes=2048,
    tracks_few_misses=True,
    slows_at_full_width=True,
)
_MEASURED_CPUS = {
    "znver5": Machine(64, 32, True, tracks_many_misses=True),
    **dict.fromkeys(("skylake-avx512", "cascadelake", "cooperlake"), _SKYLAKE),
}


@dataclass(frozen=True)
class Context:
    """What every rule needs while it writes one function."""

    code: Code
    machine: Machine
    thresholds: Thresholds
    memory: Memory
    flag: Buffer  # set by any thread that meets an invalid index
