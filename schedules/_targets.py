"""What "llvm" and "cuda" stand for."""

import json
from typing import Any

import tvm
from tvm.target import Target, codegen

_OLDEST_GPU = "sm_80"  # assumed where there is no GPU to ask; its PTX runs on later ones too


def resolve_target(target: Any) -> Target:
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
        if "arch" not in config:
            gpu = tvm.cuda()
            config["arch"] = architecture_of(gpu) if gpu.exist else _OLDEST_GPU
    elif not ("mcpu" in config or "mattr" in config):
        host = codegen.llvm_get_system_triple()
        if config.get("mtriple", host) == host:
            config["mcpu"] = codegen.llvm_get_system_cpu()
    return Target(config)


def architecture_of(gpu: Any) -> str:
    return f"sm_{gpu.compute_version.replace('.', '')}"
