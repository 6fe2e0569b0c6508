"""Defaults for TVM's thread pool, which reads them from the environment at its first launch."""

import os
from pathlib import Path

import tvm

# Yields before an idle worker sleeps: about a millisecond, which bridges the kernels of a model.
# TVM's own 300,000 keep a core busy for a tenth of a second after every call.
_SPIN_COUNT = 4000
_BIG_CORES_FIRST = 1  # TVM's default affinity mode


def configure() -> None:
    # Left alone, TVM takes half of the machine's cores and pins the calling thread to core 0.
    os.environ.setdefault("TVM_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", str(_SPIN_COUNT))
    os.register_at_fork(after_in_child=_run_serially)
    wanted = int(os.environ["TVM_NUM_THREADS"])
    if wanted > _fastest_cores():  # TVM would leave the other threads idle
        tvm.get_global_func("runtime.config_threadpool")(_BIG_CORES_FIRST, wanted)


def _fastest_cores() -> int:
    files = Path("/sys/devices/system/cpu").glob("cpu*/cpufreq/cpuinfo_max_freq")
    speeds = [int(file.read_text()) for file in files]
    return speeds.count(max(speeds)) if speeds else os.cpu_count() or 1


def _run_serially() -> None:
    """A forked child inherits the pool but not its threads, and would wait for them for ever."""
    os.environ["TVM_NUM_THREADS"] = "1"
