"""takeput as a guest in somebody's process."""

import os

from .support.processes import run_python

LARGE_TAKE = """
import os, numpy as np, takeput
table, ids = np.arange(64_000.0).reshape(1000, 64), np.arange(50_000) % 1000
def right(): return np.array_equal(takeput.take(table, ids, 0), table[ids])
"""


def test_import_is_light():
    assert (
        run_python("import sys, takeput; print({'torch', 'onnx'} & set(sys.modules))") == "set()\n"
    )


def test_all_cores_are_used_and_affinity_is_kept():
    script = """
before = os.sched_getaffinity(0)
print(right(), os.sched_getaffinity(0) == before)
print(__import__("tvm").get_global_func("runtime.NumThreads")())
"""
    assert run_python(LARGE_TAKE + script).split() == [
        "True",
        "True",
        str(len(os.sched_getaffinity(0))),
    ]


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
