import os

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


@pytest.fixture
def gpus(monkeypatch):
    """The stand-in's GPUs, with PyTorch tensors on them and the kernels that a real one gets."""
    from .standin import pytorch

    backends.use_gpus(monkeypatch)
    pytorch.plug_in(monkeypatch)
    return pytorch


@pytest.fixture(params=backends.BACKENDS)
def backend(request, monkeypatch):
    backends.use(request.param, monkeypatch)
    return request.param
