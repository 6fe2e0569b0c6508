"""takeput as a guest in somebody's process."""

import pytest

from schedules.machine import thread_count
from tests.support.processes import run_python

LARGE_TAKE = """
import os, numpy as np, takeput
table, ids = np.arange(64_000.0).reshape(1000, 64), np.arange(50_000) % 1000
def right(): return np.array_equal(takeput.take(table, ids, 0), table[ids])
"""


WORKERS = """
from pathlib import Path
tasks = Path("/proc/self/task")
def workers(): return sum("takeput" in x.read_text() for x in tasks.glob("*/comm"))
"""


def test_import_is_light():
    script = "import sys, takeput; print({'numpy', 'torch', 'onnx', 'tvm'} & set(sys.modules))"
    assert run_python(script) == "set()\n"


@pytest.mark.parametrize(
    ("environment", "count"),
    [
        ({}, thread_count),
        ({"OMP_NUM_THREADS": "1"}, lambda: 1),
        ({"TVM_NUM_THREADS": "5"}, lambda: 5),
    ],
)
def test_the_thread_count_and_the_affinity(environment, count, monkeypatch):
    monkeypatch.delenv("TVM_NUM_THREADS")
    script = """
before = os.sched_getaffinity(0)
print(right(), os.sched_getaffinity(0) == before, workers() + 1)
"""
    printed = run_python(LARGE_TAKE + WORKERS + script, **environment)
    assert printed == f"True True {count()}\n"


def test_short_threads_leave_no_workers_behind():
    script = """
import threading
for _ in range(60):
    (thread := threading.Thread(target=takeput.take, args=(table, ids, 0))).start()
    thread.join()
print(workers(), len(os.listdir("/proc/self/task")) < 10)
"""
    environment = {"TVM_NUM_THREADS": "2", "OPENBLAS_NUM_THREADS": "1"}
    assert run_python(LARGE_TAKE + WORKERS + script, **environment) == "1 True\n"


def test_running_out_of_memory():
    script = """
import resource, pytest
def allow(spare):
    size = int(open("/proc/self/statm").read().split()[0]) * 4096
    resource.setrlimit(resource.RLIMIT_AS, (size + spare, resource.RLIM_INFINITY))
def rows(count): return takeput.take(table, np.zeros(count, int), 0)
counts, many = np.zeros(10**9, "f2"), np.broadcast_to(1, 50_000_000)
takeput.put_(counts, many[:9], 1, True), rows(200_000)  # whose 102 MB are now spare
allow(60 << 20)
print(len(rows(280_000)))
with pytest.raises(MemoryError, match="no memory for a result"):
    rows(900_000)
with pytest.raises(MemoryError, match="scratch"):
    takeput.put_(counts, many, 1, True)
print(counts[:4].tolist())
"""
    assert run_python(LARGE_TAKE + script, TVM_NUM_THREADS="1") == "280000\n[0.0, 9.0, 0.0, 0.0]\n"


def test_forked_workers():
    script = """
import torch
class Lookups(torch.utils.data.Dataset):
    def __len__(self): return 4
    def __getitem__(self, k): return right() and takeput.take(table.astype("f2"), [k]).item() == k
assert right()
loader = torch.utils.data.DataLoader(Lookups(), num_workers=2, multiprocessing_context="fork")
print([x.item() for x in loader], right())
"""
    assert run_python(LARGE_TAKE + script, TVM_NUM_THREADS="2") == "[True, True, True, True] True\n"


def test_many_threads_from_the_first_compilation():
    script = """
from concurrent.futures import ThreadPoolExecutor
def work(k):
    counts = takeput.put_(np.zeros(1000, ["i4", "f4", "f8"][k % 3]), ids, 1, accumulate=True)
    try:
        takeput.take(table, ids + 1000 + k, 0)
    except IndexError as error:
        return right() and (counts == 50).all() and f"index {1000 + k} " in str(error)
with ThreadPoolExecutor(8) as pool:
    print(all(pool.map(work, range(64))))
"""
    assert run_python(LARGE_TAKE + script, TVM_NUM_THREADS="2") == "True\n"


def test_memory_stays_flat():
    script = """
def resident(): return int(open("/proc/self/statm").read().split()[1]) * 4096
def calls(count):
    for k in range(count):
        a, index = table[: 1 + k % 997], ids[: k % 101] * 0
        if k % 10:
            takeput.take(a, index, 0)
        else:
            try:
                takeput.index_reduce(a, 0, index + k % 3, table[: len(index)], "mean")
                takeput.put_(a[:1, :4].copy(), ids[:200] + 2, 1)
            except IndexError:
                pass
calls(15_000)
before = resident()
calls(100_000)
print((resident() - before) // 10**6)
"""
    assert int(run_python(LARGE_TAKE + script)) < 10
