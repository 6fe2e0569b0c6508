"""Which instruction sets a compiled model may use, and whether this machine has them."""

import platform
import re
from pathlib import Path

from tvm.target import Target, codegen

_SAME_NAME = """adx avx avx2 avx512bw avx512cd avx512dq avx512f avx512ifma avx512vbmi avx512vl bmi2
f16c fma fma4 gfni movbe popcnt sse4a ssse3 tbm xop"""
# Linux's name for each of LLVM's features that code generation can pick up unasked.
_FEATURES = {
    "x86_64": {name: name for name in _SAME_NAME.split()}
    | {
        f"avx512{x}": f"avx512_{x}"
        for x in ("bf16", "bitalg", "fp16", "vbmi2", "vnni", "vpopcntdq")
    }
    | {"avxvnni": "avx_vnni", "bmi": "bmi1", "lzcnt": "abm", "sse3": "pni"}
    | {"sse4.1": "sse4_1", "sse4.2": "sse4_2"},
    "aarch64": {name: name for name in ("bf16", "i8mm", "sha3", "sve", "sve2")}
    | {"dotprod": "asimddp", "fullfp16": "asimdhp", "lse": "atomics"},
}


def needs(target: Target) -> tuple[str, list[str]]:
    """The architecture and the features of the host code for `target`."""
    host = target if target.kind.name == "llvm" else target.host or Target("llvm")
    architecture = str(host.attrs.get("mtriple", codegen.llvm_get_system_triple())).split("-")[0]
    known = _FEATURES.get(architecture, {})
    return architecture, sorted(known[x] for x in known if codegen.target_has_features(x, host))


def refuse_unless_able(architecture: str, features: list[str]) -> None:
    if architecture != platform.machine():
        raise RuntimeError(f"the model is for {architecture}, but this is {platform.machine()}")
    listed = re.findall(r"^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text(), re.M)
    if missing := sorted(set(features) - set(listed[0].split())):
        advice = "compile it here, or for an older CPU"
        raise RuntimeError(
            f"the model needs CPU features this one lacks ({', '.join(missing)}); {advice}"
        )
