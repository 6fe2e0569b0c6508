"""No size overflows, and the short path refuses all that a first call refuses."""

import numpy as np
import pytest
import tvm
from tvm import te

import schedules
import takeput
import topi
from tests.support.processes import python, run_python


@pytest.mark.parametrize("layout", ["dense", pytest.param("broadcast", marks=pytest.mark.sample)])
def test_later_calls_with_absurd_lengths_end_as_first_ones_do(layout):
    result = python("-m", "tests.support.absurd", layout)
    assert result.returncode == 0, result.stderr[-2000:]
    assert int(result.stdout) > 1000  # calls that were refused


@pytest.mark.parametrize(
    ("ids", "count", "message"),
    [
        ([0, 0, 2**62], None, "num_segments is 4611686018427387905, above the limit"),
        ([0, 0, 1], 2**60, "above the limit"),
        ([0, 0, 1], 2**64 + 2, "above the limit"),
        ([0, 0, 1], 2**47, "the lengths are too large"),
        ([0, 10**7, 10**9], -1, "cannot be negative"),
    ],
)
def test_an_absurd_number_of_segments(ids, count, message, backend):
    values = np.ones((3, 4), "f4")
    assert takeput.segment_softmax(values, np.array([0, 0, 1]), 2)[:, 0].tolist() == [0.5, 0.5, 1]
    with pytest.raises(ValueError, match=message):
        takeput.segment_softmax(values, np.array(ids), count)


def test_a_count_of_updates_that_wraps_to_zero():
    def count_pairs(length):
        key = tuple(np.broadcast_to(0, shape) for shape in ((length, 1), (1, length)))
        return takeput.index_put(np.zeros((2, 2)), key, 1.0, accumulate=True)[0, 0]

    assert count_pairs(2) == 4
    with pytest.raises(ValueError, match="the lengths are too large"):
        count_pairs(2**32)


def test_bags_over_more_indices_than_a_kernel_can_count():
    table, offsets = np.ones((3, 4), "f4"), np.array([0, 2, 4])

    def bags(length):
        indices = np.broadcast_to(0, length)
        return takeput.embedding_bag(table, indices, offsets, include_last_offset=True)

    assert bags(2**40).tolist() == [[2] * 4] * 2
    with pytest.raises(ValueError, match="the lengths are too large"):
        bags(2**59)


@pytest.mark.sample
def test_scratch_in_a_users_own_function():
    values, ids = te.placeholder((3, 4), "float32"), te.placeholder((3,), "int64")
    count = te.var("count", "int64")
    function = te.create_prim_func([values, ids, count, topi.segment_softmax(values, ids, count)])
    kernel = tvm.compile(schedules.apply(function, "llvm"), schedules.resolve_target("llvm"))
    arrays, out = (np.ones((3, 4), "f4"), np.array([0, 0, 1])), np.empty((3, 4), "f4")
    kernel(*arrays, 2, out)
    assert out[:, 0].tolist() == [0.5, 0.5, 1]
    for absurd in -(2**62), 2**60, 2**62 + 1:  # the scratch's size in bytes wraps to almost nothing
        with pytest.raises(ValueError, match="num_segments is out of range"):
            kernel(*arrays, absurd, out)


def test_a_kernel_that_runs_out_of_scratch_gives_back_what_it_has():
    script = """
import resource, numpy as np, pytest, takeput
def size(): return int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
def softmax(count): return takeput.segment_softmax(np.ones((3, 4), "f4"), np.arange(3) // 2, count)
softmax(2)
resource.setrlimit(resource.RLIMIT_AS, ((before := size()) + (1500 << 20), resource.RLIM_INFINITY))
with pytest.raises(MemoryError, match="scratch"):
    softmax(1 << 26)  # the peaks fit, in 1 GB, and the totals do not
print((size() - before) >> 20)
"""
    assert int(run_python(script)) < 500
