"""The instruction sets that the CPU has.

A CPU's name does not tell: a hypervisor or an emulator may have switched some of them off.
"""

import ctypes
import os
from functools import cache
from pathlib import Path

ARCHITECTURE = os.uname().machine


def _alike(names: str) -> dict[str, str]:
    return {name: name for name in names.split()}


# Every feature that code generation can pick up unasked: LLVM's name, and that in /proc/cpuinfo.
# Those of x86 are grouped by the generation that brought them.
_SSE = _alike("ssse3 movbe popcnt sse4a") | {
    "sse3": "pni",
    "sse4.1": "sse4_1",
    "sse4.2": "sse4_2",
    "lzcnt": "abm",
}
_AVX = _alike("avx fma f16c xop fma4 tbm")
_AVX2 = _alike("avx2 bmi2 adx") | {"bmi": "bmi1"}
_NEWER = (
    _alike("avx512f avx512dq avx512ifma avx512cd avx512bw avx512vl avx512vbmi gfni")
    | {
        f"avx512{x}": f"avx512_{x}"
        for x in ("vbmi2", "vnni", "bitalg", "vpopcntdq", "fp16", "bf16")
    }
    | {"avxvnni": "avx_vnni"}
)
_ARM = _alike("bf16 i8mm sha3 sve sve2") | {
    "dotprod": "asimddp",
    "fullfp16": "asimdhp",
    "lse": "atomics",
}

# glibc keeps what CPUID told it at the start of the process: see <sys/platform/x86.h>. It has
# eight words for each leaf: the four registers, then those of their bits that are usable.
_LEAF_1, _LEAF_7, _LEAF_7_1, _LEAF_24 = 0, 1, 6, 9
_EAX, _EBX, _ECX, _EDX, _USABLE_EDX = 0, 1, 2, 3, 7
_GENERATIONS = (
    (_AVX, "avx", (_LEAF_1, _ECX, 28)),
    (_AVX2, "avx2", (_LEAF_7, _EBX, 5)),
    (_NEWER, "avx512f", (_LEAF_7, _EBX, 16)),
)
# Linux lists none of these. Each has the listed feature that it extends, and its bit.
_UNLISTED = {
    "avxifma": ("avx2", (_LEAF_7_1, _EAX, 23)),
    "avxvnniint8": ("avx2", (_LEAF_7_1, _EDX, 4)),
    "avxneconvert": ("avx2", (_LEAF_7_1, _EDX, 5)),
    "avxvnniint16": ("avx2", (_LEAF_7_1, _EDX, 10)),
    "avx10.1": ("avx512f", (_LEAF_7_1, _EDX, 19)),
} | dict.fromkeys(
    ("egpr", "ndd", "push2pop2", "ppx", "ccmp", "nf", "cf", "zu"),  # APX
    ("avx2", (_LEAF_7_1, _USABLE_EDX, 21)),
)

_LISTED = {"x86_64": _SSE | _AVX | _AVX2 | _NEWER, "aarch64": _ARM}
FEATURES = {"x86_64": (*_LISTED["x86_64"], *_UNLISTED, "avx10.2"), "aarch64": tuple(_ARM)}


@cache
def cpu_features(listing: Path = Path("/proc/cpuinfo")) -> frozenset[str]:
    """Those of `FEATURES` that this CPU has."""
    with listing.open() as lines:
        flags = next((x for x in lines if x.startswith(("flags", "Features"))), "").split()
    found = {name for name, flag in _LISTED.get(ARCHITECTURE, {}).items() if flag in flags}
    return frozenset(_corrected_by_glibc(found) if _cpuid(_LEAF_1) else found)


def missing_features() -> list[str]:
    return [name for name in FEATURES.get(ARCHITECTURE, ()) if name not in cpu_features()]


def _corrected_by_glibc(listed: set[str]) -> set[str]:
    """Adds the features that Linux does not list, and drops those that an emulator lacks.

    Under Valgrind or QEMU, /proc/cpuinfo describes the host.
    """

    def has(leaf: int, word: int, bit: int) -> bool:
        return bool(_cpuid(leaf)[word] >> bit & 1)

    found = set(listed)
    for features, first, place in _GENERATIONS:
        if first in listed and not has(*place):
            found -= features.keys()
    found |= {name for name, (base, place) in _UNLISTED.items() if base in found and has(*place)}
    if "avx10.1" in found and _cpuid(_LEAF_24)[_EBX] & 0xFF >= 2:
        found.add("avx10.2")
    return found


def _cpuid(leaf: int) -> list[int]:
    """glibc's words for a leaf. Empty except on x86 with glibc 2.33 or later."""
    if (find := getattr(ctypes.CDLL(None), "__x86_get_cpuid_feature_leaf", None)) is None:
        return []
    find.restype = ctypes.POINTER(ctypes.c_uint32 * 8)
    return list(find(leaf).contents)
