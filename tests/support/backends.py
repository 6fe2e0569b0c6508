"""Other kernels behind the `takeput` operators, so that one test of them covers every schedule."""

import sys
from collections import defaultdict
from dataclasses import replace

from tvm import tirx

import schedules
from schedules._pipeline import PIPELINE
from takeput import _dispatch, _kernels, _operators, _shortcuts

from . import emulate

BACKENDS = ["llvm", "llvm-large", "cuda-forward", "cuda-scrambled"]
# With these, small arrays take the paths meant for large ones.
_LARGE = {
    "PARALLEL_WORK": 0,
    "STREAM_BYTES": 0,
    "_STREAMED_ROW_BYTES": 0,
    "_SORTED_ROW_BYTES": 0,
    "_SORTED_TABLE_BYTES": 0,
    "_STRETCH": 16,
    "PRIVATE_CACHE_BYTES": 0,
    "_MIN_PRIVATE_EXTENT": 3,
}
_SMALL_GRID = {"THREADS": 4, "MAX_BLOCKS": 3}  # several blocks, and several turns of each
_caches = defaultdict(lambda: ({}, {}, {}))


def use(name, monkeypatch, mutate=lambda module: module, cache=None):
    """cuda-forward sums in order, as `deterministic=True` does; cuda-scrambled uses atomics."""
    if name == "llvm":
        return
    kernels, launches, takes = _caches[cache or name]
    monkeypatch.setattr(_kernels, "_kernels", kernels)
    monkeypatch.setattr(_dispatch, "_launches", launches)
    for module in (_shortcuts, _operators):
        monkeypatch.setattr(module, "shortcuts", takes)
    if name == "llvm-large":
        set_constants(monkeypatch, "schedules.llvm", _LARGE)
        return
    set_constants(monkeypatch, "schedules.cuda", _SMALL_GRID)

    def build(kind, target):
        kind = replace(kind, deterministic=name != "cuda-scrambled")
        module = mutate(_kernels.scheduled(kind, schedules.resolve_target("cuda")))
        host = schedules.resolve_target({"kind": "llvm", "opt-level": 1})
        return tirx.build(emulate.on_cpu(module, name != "cuda-forward"), host, PIPELINE)

    monkeypatch.setattr(_kernels, "build", build)


def set_constants(monkeypatch, package, constants):
    for constant, value in constants.items():
        homes = [
            m
            for name, m in sys.modules.items()
            if name.startswith(package) and hasattr(m, constant)
        ]
        assert homes, f"{package} has no {constant}"
        for module in homes:
            monkeypatch.setattr(module, constant, value)
