"""What a script pays before its first result."""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from tabulate import tabulate

from .timing import show

_ARRAYS = "import numpy as np, takeput; a, i = np.ones((9, 8)), np.arange(4); "
_SCRIPTS = {
    "`import numpy`": "import numpy",
    "one `take`": _ARRAYS + "takeput.take(a, i, 0)",
    "one `index_add`": _ARRAYS + "takeput.index_add(a, 0, i, a[:4])",
    "those two and a `segment_reduce`": _ARRAYS + "takeput.take(a, i, 0); "
    "takeput.index_add(a, 0, i, a[:4]); takeput.segment_reduce(a[:4], i, 4)",
}
_PRINT_PEAK = "; print(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"


def report(rounds: int) -> str:
    runs = [{name: _twice(script) for name, script in _SCRIPTS.items()} for _ in range(rounds)]
    cold, warm = (
        {name: statistics.median(run[name][k] for run in runs) for name in _SCRIPTS} for k in (0, 1)
    )
    numpy = warm["`import numpy`"]
    rows = [
        [
            name,
            f"{show(cold[name])} ({cold[name] / numpy:.1f})",
            f"{show(seconds)} ({seconds / numpy:.2f})",
            f"{runs[-1][name][2] / 1e6:.0f} MB",
        ]
        for name, seconds in warm.items()
    ]
    headers = ["Time (over NumPy's import)", "Empty cache", "Warm cache", "Peak memory"]
    return tabulate(rows, headers, "github", disable_numparse=True)


def _twice(script: str) -> tuple[float, float, int]:
    """Its seconds on an empty cache, then its seconds and peak bytes on the one that it left."""
    with tempfile.TemporaryDirectory() as cache:
        return _run(script, cache)[0], *_run(script, cache)


def _run(script: str, cache: str) -> tuple[float, int]:
    """The whole process's seconds and peak bytes."""
    environment, began = os.environ | {"TAKEPUT_CACHE_DIR": cache}, time.perf_counter()
    peak = subprocess.check_output([sys.executable, "-c", script + _PRINT_PEAK], env=environment)
    return time.perf_counter() - began, 1024 * int(peak)
