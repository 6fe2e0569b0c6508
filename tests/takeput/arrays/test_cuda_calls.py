"""Calls on CUDA tensors, through the whole launch path, on the stand-in's GPUs."""

import gc

import numpy as np
import pytest
import torch
import tvm
import tvm_ffi

import schedules
import takeput
from schedules.machine import cuda_runtime
from tests import standin
from tests.standin import GPUS, driver
from tests.support import backends
from tests.support.levels import compile_topi, prim_func

A, V = torch.arange(32.0).reshape(4, 8), torch.arange(40.0).reshape(5, 8)
IDS, OFFSETS = torch.tensor([3, 1, 1, 0, 3]), torch.tensor([0, 2, 2])
sample = pytest.mark.sample
# Each is a function of the table, the ids, the values, the offsets and the mode.
CALLS = {
    "take": lambda a, i, v, s, mode: takeput.take(a, i, 0, mode),
    "replacing write": lambda a, i, v, s, mode: takeput.index_copy(a, 0, i, v, mode),
    "in place": lambda a, i, v, s, mode: takeput.index_add(a, 0, i, v, 2, mode=mode, out=a),
    "bags": lambda a, i, v, s, mode: takeput.embedding_bag(a, i, s, mode=mode),
}
MORE_CALLS = {
    "fill": lambda a, i, v, s, mode: takeput.index_fill(a, 0, i, 2.5, mode),
    "mean": lambda a, i, v, s, mode: takeput.index_reduce(a, 0, i, v, "mean", mode=mode),
    "segments": lambda a, i, v, s, mode: takeput.segment_reduce(v, i, 4, "max", mode=mode),
    "argmax": lambda a, i, v, s, mode: takeput.segment_argmax(v, i, 4, mode=mode),
    "softmax": lambda a, i, v, s, mode: takeput.segment_softmax(v, i, 4, mode=mode),
    "edges": lambda a, i, v, s, mode: takeput.gather_reduce(a, i, i, 4, "mean", v[:, 0], mode),
    "dots": lambda a, i, v, s, mode: takeput.gather_dot(a, i, v, i, mode),
}


def cases(quick_modes, other_modes):
    return [
        pytest.param(
            call, mode, id=f"{name}-{mode}", marks=() if name in CALLS else pytest.mark.sweep
        )
        for name, call in (CALLS | MORE_CALLS).items()
        for mode in quick_modes + (other_modes if name == "take" else [])
    ]


def on_gpu(*tensors, device="cuda:0"):
    return [x.to(device) for x in tensors]


@pytest.mark.parametrize(("call", "mode"), cases(["raise"], ["strict"]))
def test_a_checked_call_waits_once(gpus, call, mode):
    operands, expected = on_gpu(A, IDS, V, OFFSETS), call(A.clone(), IDS, V, OFFSETS, mode)
    takeput.take(*operands[:2], 0)  # the first check on a GPU allocates its mailbox
    with torch.cuda.stream(stream := standin.side_stream()):
        with standin.recording() as log:
            result = call(*operands, mode)
        assert (log.waits, log.uploads, log.allocations) == (1, 0, 0)
        assert {launch.stream for launch in log.launches} == {stream}
        torch.testing.assert_close(result.cpu(), expected)

        before, operands[1] = operands[0].cpu(), torch.tensor([0, 1, 9, 8, 0]).to("cuda:0")
        with pytest.raises(IndexError, match="index 9 is out of range"):
            call(*operands, mode)
        assert torch.equal(operands[0].cpu(), before)


@pytest.mark.thinned("sample")
@pytest.mark.parametrize(("call", "mode"), cases(["skip"], ["clip", "wrap", "fill"]))
def test_the_other_modes_can_be_captured(gpus, call, mode):
    operands, later = on_gpu(A, IDS, V, OFFSETS), torch.tensor([-1, 2, 9, 2, 0])
    takeput.take(*operands[:2], 0)
    with torch.cuda.stream(stream := standin.side_stream()):
        with standin.recording() as log, standin.capturing(stream) as replay:
            result = call(*operands, mode)
        assert (log.waits, log.uploads) == (0, 0)
        operands[1].copy_(later)
        replay()
        torch.testing.assert_close(result.cpu(), call(A.clone(), later, V, OFFSETS, mode))


@pytest.mark.parametrize("mode", ["clip", "wrap", "fill", "skip"])
def test_the_other_modes_never_wait_for_indices(gpus, mode):
    a, ids = on_gpu(A, IDS)
    with standin.recording() as log:
        takeput.take(a, ids, 0, mode)
    assert (len(log.launches), log.waits) == (1, 0)


def captured(call):
    """A call's result, and the function that replays it."""
    call()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = call()
    return result, graph.replay


@pytest.mark.parametrize(("call", "mode"), cases(["raise"], []))
def test_a_captured_check_writes_nothing_and_is_raised_by_the_next_wait(gpus, call, mode):
    operands = a, ids, values, _ = on_gpu(A, IDS, V, OFFSETS)
    result, replay = captured(lambda: call(*operands, mode))
    a.copy_(A)
    replay()
    before = result.cpu()
    torch.testing.assert_close(before, call(A.clone(), IDS, V, OFFSETS, mode))

    ids.copy_(torch.tensor([0, 1, 9, 8, 0]))
    replay()
    assert torch.equal(result.cpu(), before)
    other, good = on_gpu(A, IDS)
    with pytest.raises(IndexError, match="index 9 is out of range"):
        takeput.index_add(other, 0, good, values, out=other)
    assert torch.equal(other.cpu(), A)
    assert torch.equal(takeput.take(other, good, 0).cpu(), A[IDS])  # it is raised once


@pytest.mark.filterwarnings("ignore:.*mode='fast'")
@sample
def test_modules_groupings_and_unchecked_bags_can_be_captured(gpus):
    a, ids, values, offsets = on_gpu(A, IDS, V, OFFSETS)
    module = takeput.nn.Embedding.from_pretrained(a)

    def calls(module, a, ids, values, offsets):
        segments = takeput.Segments(ids, 4, "skip")
        sums = takeput.segment_reduce(values, segments, mode="skip")
        return module(ids), sums, takeput.embedding_bag(a, ids, offsets, mode="fast")

    results, replay = captured(lambda: calls(module, a, ids, values, offsets))
    replay()
    expected = calls(takeput.nn.Embedding.from_pretrained(A), A, IDS, V, OFFSETS)
    assert all(map(torch.equal, (x.cpu() for x in results), expected))


@pytest.mark.parametrize("mode", ["raise", "skip", pytest.param("clip", marks=sample)])
def test_bad_offsets_raise_in_every_mode(gpus, mode):
    a, ids, overrun, falling = on_gpu(A, IDS, torch.tensor([0, 1, 99]), torch.tensor([0, 3, 2]))
    with pytest.raises(ValueError, match="but 99 is outside 0 to 5"):
        takeput.embedding_bag(a, ids, overrun, mode=mode)
    with pytest.raises(ValueError, match="but 2 is outside 3 to 5"):
        takeput.embedding_bag(a, ids, falling, mode=mode)


def test_a_large_checked_call_returns_while_the_gpu_works(gpus):
    table, ids = torch.ones(4, 1 << 14), torch.arange(256) % 4
    operands = on_gpu(table, ids)
    with standin.recording() as log:
        result = takeput.take(*operands, 0)
    assert [launch.longest_thread > 0 for launch in log.launches] == [True, False]
    assert log.waits == 1
    assert torch.equal(result.cpu(), table[ids])
    with pytest.raises(IndexError, match="index 4 is out of range"):
        takeput.take(operands[0], operands[1] + 1, 0)


def test_scratch_is_pytorchs_and_is_given_back_even_after_an_error(gpus):
    a, ids, values, bad = on_gpu(A, IDS, V, IDS + 9)
    takeput.index_copy(a, 0, ids, values)
    GPUS[0].synchronize(), gpus.allocations.clear()
    live = set(GPUS[0].memory.sizes)
    with standin.recording() as log:
        takeput.index_copy(a, 0, ids, values)
        with pytest.raises(IndexError):
            takeput.index_copy(a, 0, bad, values)
    assert log.allocations == 0
    assert gpus.allocations.count(8 * len(A)) == 2  # a claim for each row
    GPUS[0].synchronize()
    assert set(GPUS[0].memory.sizes) <= live


def test_without_an_allocator_scratch_is_still_ordered_on_the_stream(gpus):
    arrays = [x.numpy() for x in (A, IDS, V)]
    func = prim_func(lambda o, a, i, v: o.index_copy(a, 0, i, v, "clip"), arrays)
    kernel = tvm.compile(schedules.apply(func, "cuda"), "cuda")  # by TVM's own pipeline
    tensors = [tvm.runtime.tensor(x, tvm.cuda()) for x in (*arrays, arrays[0])]
    with (
        tvm_ffi.use_raw_stream(tvm.cuda(), stream := standin.side_stream()),
        standin.capturing(stream) as replay,
    ):
        kernel(*tensors)
    replay()
    np.testing.assert_array_equal(tensors[-1].numpy(), takeput.index_copy(A, 0, IDS, V))


def test_no_memory_for_scratch(gpus, monkeypatch):
    ids, a, one = on_gpu(IDS, A, torch.ones(1))
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)  # so CUDA's own allocator
    many = ids[:1].expand(2**31)
    with pytest.raises(MemoryError):
        takeput.put_(a, many, one.expand(2**31), True, "clip", deterministic=True)
    assert cuda_runtime().cudaStreamSynchronize(None) == 0


def test_each_gpu_gets_its_own_kernel_and_the_current_one_stays(gpus):
    for gpu in (1, 0, 1):
        a, ids = on_gpu(A, IDS, device=f"cuda:{gpu}")
        takeput.take(a, ids, 0), gc.collect()  # a dying module of an earlier test sets its GPU
        with standin.recording() as log:
            result = takeput.take(a, ids, 0)
        assert {launch.gpu for launch in log.launches} == {gpu}
        assert (driver.thread.device, log.contexts) == (0, {gpu})
        assert result.device == a.device
        assert torch.equal(result.cpu(), A[IDS])
    with pytest.raises(IndexError):
        takeput.take(a[:1], ids, 0)
    assert driver.thread.device == 0
    with pytest.raises(ValueError, match="an operand is on cuda:0, but the data is on cuda:1"):
        takeput.take(a, IDS.to("cuda:0"), 0)


@pytest.mark.parametrize("gradient", [False, True])
def test_pytorchs_switch_selects_the_deterministic_kernels(gpus, rng, gradient):
    count = 100 if gradient else 300  # a gradient is a total: in order, within one block
    values = torch.from_numpy(
        rng.normal(size=(count, 2)).astype("f4") * 10 ** rng.random((count, 1), "f")
    )
    ids, zeros = torch.zeros(count, dtype=torch.int64), torch.zeros(2, 2)
    in_order = takeput.index_add(zeros, 0, ids, values)
    zeros, ids, values = on_gpu(zeros, ids, values)

    def total():
        if not gradient:
            return takeput.index_add(zeros, 0, ids, values).cpu()
        # PyTorch's engine needs a real GPU, so this calls the one step that it would.
        taken = takeput.take(zeros.detach().requires_grad_(), ids, 0)
        with torch.no_grad():
            return next(x for x in taken.grad_fn.apply(values) if x is not None).cpu()

    assert torch.equal(total(), in_order) == gradient
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.equal(total(), in_order)
    finally:
        torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("others", [0, 70_000], ids=["alone", "among short bags"])
def test_one_long_bag_uses_the_whole_device(gpus, rng, others):
    ids = torch.from_numpy(rng.integers(0, 4, 100_000 + others))
    offsets, table = torch.cat([torch.arange(others), torch.tensor([others])]), A[:, :4].clone()
    operands = on_gpu(table, ids, offsets)
    with standin.recording() as log:
        result = takeput.embedding_bag(*operands).cpu()
    assert torch.equal(result, takeput.embedding_bag(table, ids, offsets))
    assert max(launch.longest_thread for launch in log.launches) < 2000


@pytest.mark.parametrize("dtype", [torch.bfloat16, pytest.param(torch.float16, marks=sample)])
def test_infinite_constants(monkeypatch, dtype):
    backends.use("cuda-scrambled", monkeypatch)
    a, values = A.to(dtype), -V.to(dtype)
    largest = takeput.index_reduce(a, 0, IDS, values, "amax", include_self=False)
    assert torch.equal(largest, a.index_reduce(0, IDS, values, "amax", include_self=False))
    assert torch.equal(takeput.index_fill(a, 0, IDS, -np.inf), a.index_fill(0, IDS, -np.inf))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.int32])
@sample
def test_the_parts_of_a_long_bag_merge_by_its_own_reduction(monkeypatch, rng, dtype):
    table, ids = torch.from_numpy(rng.integers(-99, 99, (60, 3))).to(dtype), rng.integers(0, 70, 90)
    calls = [(ids, [0, 2, 50], x) for x in ("max", "mean")] + [(ids.reshape(2, 45), None, "max")]
    expected = [takeput.embedding_bag(table, *call, mode="skip") for call in calls]
    backends.use("cuda-scrambled", monkeypatch)
    for call, bags in zip(calls, expected, strict=True):
        assert torch.equal(takeput.embedding_bag(table, *call, mode="skip"), bags)


def test_a_small_float64_constant_keeps_its_digits():
    arrays = [np.ones(3), np.array([1])]
    run = compile_topi(lambda o, a, i: o.index_fill(a, 0, i, 1e-20 / 3), arrays, "cuda-scrambled")
    assert run(*arrays)[1] == 1e-20 / 3
