"""Other kernels behind the `takeput` operators, so that one test of them covers every schedule."""

import sys
from functools import cache
from pathlib import Path

from takeput import runtime

from .. import standin
from ..standin.host_arrays import on_host_arrays

BACKENDS = ["llvm", "llvm-large", "cuda-forward", "cuda-scrambled"]
# With these, small arrays take the paths meant for large ones.
LARGE = {
    "private_cache_bytes": 0,
    "distant_table_bytes": 0,
    "stream_bytes": 0,
    "streamed_row_bytes": 0,
    "parallel_work": 0,
    "sorted_table_bytes": 0,
    "sorted_row_bytes": 0,
    "tested_indices": 16,
    "min_slices": 3,
    "part_terms": 128,
}
# Several blocks, several turns of each, and reductions that are split.
SMALL_GRID = {"gpu_threads": 4, "gpu_blocks": 3, "gpu_serial_terms": 8, "gpu_sorted_items": 1}


class Tuned(runtime.Kernels):
    def __init__(self, variant="", **thresholds):
        super().__init__()
        self.thresholds = self.thresholds._replace(**thresholds)
        # What the tests' own code changes in a kernel is part of its name on disk.
        self.variant = variant and (variant, _support_source())


class OnStandIn(Tuned):
    """Runs CUDA kernels on the stand-in GPU, which is lent the arrays for each call.

    cuda-forward sums in order, as `deterministic=True` does; cuda-scrambled uses atomics.
    """

    def __init__(self, name, variant, mutate):
        unsplit = {"gpu_serial_terms": 256} if name == "cuda-forward" else {}
        super().__init__(f"stand-in {variant}", **SMALL_GRID | unsplit)
        self.in_order, self.mutate, self.lending = name == "cuda-forward", mutate, {}

    def target(self, device):
        return super().target("cuda:0")

    def compile(self, key):
        from tvm import tirx

        from schedules.kernels import PIPELINE, compiling_for
        from takeput.compiler import scheduled, target_of

        with compiling_for(target := target_of(key)):
            quickly = target.with_host({"kind": "llvm", "opt-level": 0})
            return tirx.build(self.mutate(scheduled(key)), quickly, PIPELINE)

    def get(self, key):
        if self.in_order and "float" in key.operands[0].dtype:  # the others' kernels are the same
            key = key._replace(deterministic=True)
        if key not in self.lending:
            kernel = super().get(key)
            self.lending[key] = kernel._replace(run=on_host_arrays(kernel.run))
        return self.lending[key]


_made = {}


def use(name, monkeypatch, mutate=lambda module: module, variant=""):
    """Kernels that differ by `mutate` or by a patch need a `variant` of their own."""
    if (name, variant) == ("llvm", ""):
        return
    if name.startswith("cuda"):
        standin.plug_in(monkeypatch)
    if (name, variant) not in _made:
        thresholds = LARGE if name == "llvm-large" else {}
        on_cpu = name.startswith("llvm")
        _made[name, variant] = (
            Tuned(variant, **thresholds) if on_cpu else OnStandIn(name, variant, mutate)
        )
    monkeypatch.setattr(runtime, "kernels", _made[name, variant])


def use_gpus(monkeypatch):
    """Unchanged kernels. On disk they need a name of their own, as they hold no real cubin."""
    standin.plug_in(monkeypatch)
    monkeypatch.setattr(runtime, "kernels", _made.setdefault("gpus", Tuned("stand-in")))


def replace_everywhere(monkeypatch, package, name, value):
    __import__(package)
    homes = [x for key, x in sys.modules.items() if key.startswith(package) and hasattr(x, name)]
    assert homes, f"{package} has no {name}"
    for module in homes:
        monkeypatch.setattr(module, name, value)


@cache
def _support_source():
    return [Path(__file__).with_name(f"{x}.py").read_text() for x in ("backends", "guarded")]
