"""What "llvm" and "cuda" stand for."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeAlias

import tvm
from tvm.target import Target, codegen

from .machine import cuda_runtime, missing_features

TargetLike: TypeAlias = str | Mapping[str, Any] | Target
_OLDEST_GPU = "sm_80"  # assumed where there is no GPU to ask; its PTX runs on later ones too


def resolve_target(target: TargetLike) -> Target:
    """A tvm Target. Unless it names a CPU or a GPU architecture, it means this machine's."""
    if isinstance(target, str) and target.lstrip().startswith("{"):
        target = json.loads(target)
    if isinstance(target, str):
        target = {"kind": target}
    config = dict(target.export() if isinstance(target, Target) else target)
    kind = config.get("kind")
    if kind not in ("llvm", "cuda"):
        raise ValueError(f"unknown target {kind!r}; use llvm or cuda")
    if kind == "cuda":
        with suppress(OSError):  # TVM then keeps the CUDA C, to compile it where it is loaded
            cuda_runtime()
        if "arch" not in config:
            gpu = tvm.cuda()
            config["arch"] = _architecture_of(gpu) if gpu.exist else _OLDEST_GPU
    elif not ("mcpu" in config or "mattr" in config):
        host = codegen.llvm_get_system_triple()
        if config.get("mtriple", host) == host:
            config["mcpu"] = codegen.llvm_get_system_cpu()
            if masked := _masked_features(Target(config)):
                config["mattr"] = [f"-{feature}" for feature in masked]
    return Target(config)


def _masked_features(target: Target) -> list[str]:
    """Returns the features that this CPU model should have but a hypervisor has switched off."""
    return sorted(set(map(str, codegen.llvm_get_cpu_features(target))) & set(missing_features()))


def _architecture_of(gpu: tvm.runtime.Device) -> str:
    return f"sm_{gpu.compute_version.replace('.', '')}"
