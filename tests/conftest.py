import os
from collections import Counter

# One thread would hide races, even on a machine that has only one core.
os.environ.setdefault("TVM_NUM_THREADS", str(max(2, len(os.sched_getaffinity(0)))))
# Where the benchmarks have brought Numba, PyTorch's tests would try it on the stand-in driver.
os.environ["NUMBA_DISABLE_CUDA"] = "1"

import numpy as np
import pytest
from hypothesis import HealthCheck, settings

from .support import backends

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(autouse=True)
def quick_tests_compile_nothing(request, monkeypatch):
    if request.node.get_closest_marker("quick"):
        for name in "takeput.runtime.Kernels.get", "tvm.tirx.build", "tvm.relax.build":
            monkeypatch.setattr(name, lambda *_, **__: pytest.fail("a quick test needs a kernel"))


@pytest.fixture
def gpus(monkeypatch):
    """The stand-in's GPUs, with PyTorch tensors on them and the kernels that a real one gets."""
    import torch

    from .standin import pytorch

    if torch.backends.cuda.is_built():
        pytest.skip("the stand-in's tensors need PyTorch's CPU build")
    backends.use_gpus(monkeypatch)
    pytorch.plug_in(monkeypatch)
    return pytorch


@pytest.fixture(params=backends.BACKENDS)
def backend(request, monkeypatch):
    backends.use(request.param, monkeypatch)
    return request.param


@pytest.hookimpl(tryfirst=True)  # ahead of the choice by marker
def pytest_collection_modifyitems(items):
    """`make test` runs a third of a `thinned` test's cases. The marker says where the rest go."""
    turns = Counter()
    for item in items:
        thinned = item.get_closest_marker("thinned")
        if thinned and not any(map(item.get_closest_marker, ("sample", "sweep"))):
            turns[item.function] += 1
            turn = turns[item.function] - 1
            # The shift keeps a parameter that has three values from meeting only one of them.
            if place := (turn + turn // 9) % 3:
                item.add_marker(thinned.args[-1 if place == 2 else 0])
