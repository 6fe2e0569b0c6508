"""Defaults for TVM's thread pool, which reads them from the environment at its first launch."""

import os

# Yields before an idle worker sleeps: about a millisecond, which bridges the kernels of a model.
# TVM's own 300,000 keep a core busy for a tenth of a second after every call.
_SPIN_COUNT = 4000


def configure() -> None:
    # Left alone, TVM takes half of the machine's cores and pins the calling thread to core 0.
    os.environ.setdefault("TVM_NUM_THREADS", str(len(os.sched_getaffinity(0))))
    os.environ.setdefault("TVM_BIND_THREADS", "0")
    os.environ.setdefault("TVM_THREAD_POOL_SPIN_COUNT", str(_SPIN_COUNT))
    os.register_at_fork(after_in_child=_run_serially)


def _run_serially() -> None:
    """A forked child inherits the pool but not its threads, and would wait for them for ever."""
    os.environ["TVM_NUM_THREADS"] = "1"
