"""Compiled models on the stand-in's GPUs."""

import dataclasses
import gc

import numpy as np
import pytest
import torch
import tvm
from tvm import relax

import relay_ops
import takeput
from relay_ops.pipeline import STATE
from relay_ops.transform import _gpu as gathering
from schedules.machine import cuda_runtime
from tests import standin
from tests.standin import GPUS, driver
from tests.support import families
from tests.support.levels import module_of, n
from tests.support.processes import run_python

op, sample = relax.op, pytest.mark.sample
TABLE, IDS = torch.arange(12.0).reshape(4, 3), torch.tensor([3, 1, 1, 0])
INPUTS = ([4, 3], "float32"), ([n], "int64")


def on_gpu(*tensors):
    return [x.to("cuda:0") for x in tensors]


def lookups(mode="raise"):
    """Three gathers, with a kernel of dlight's and an intermediate tensor between them."""

    def body(builder, table, ids):
        rows = op.nn.softmax(relay_ops.take(table, ids, 0, mode))
        rows = relay_ops.take(rows, op.add(ids, relax.const(-1, "int64")), 0, mode)
        return relay_ops.take(op.nn.softmax(rows), ids, 1, "wrap")

    return module_of(body, *INPUTS)


def expected_of(table, ids):
    return table[ids].softmax(-1)[ids - 1].softmax(-1)[:, ids % 3]


def masked():
    def body(builder, table, ids):
        return relay_ops.index(ids, op.greater(ids, relax.const(0, "int64")))

    return module_of(body, *INPUTS)


@pytest.fixture(scope="module")
def compiled():
    with standin.plugged_in():
        return takeput.compile(lookups(), "cuda")


def test_a_model_gathers_its_checks_and_waits_once(gpus, compiled):
    inputs = on_gpu(TABLE, IDS)
    compiled(*inputs)
    with standin.recording() as log:
        result = compiled(*inputs)
    assert (log.waits, log.uploads, log.allocations) == (1, 0, 0)
    torch.testing.assert_close(result.cpu(), expected_of(TABLE, IDS))
    # The first failure is reported, whether the second gather would fail too or alone.
    for ids, message in ([0, 7, 9], "index 7 .* length 4"), ([3, 0], "index 2 .* length 2"):
        (ids,) = on_gpu(torch.tensor(ids))
        with standin.recording() as log, pytest.raises(IndexError, match=message):
            compiled(inputs[0], ids)
        assert log.waits == 1


@pytest.mark.parametrize("is_recorded", [False, True])
def test_record_stream_keeps_a_result_for_another_stream(gpus, compiled, is_recorded):
    result = compiled(*on_gpu(TABLE, IDS))
    address = result.data_ptr()
    if is_recorded:
        result.record_stream(standin.side_stream())
    del result
    GPUS[0].synchronize()
    assert GPUS[0].memory.holds(address, 1) == is_recorded


def test_inputs_on_the_host(gpus, compiled, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: False)
    torch.testing.assert_close(compiled(TABLE, IDS), expected_of(TABLE, IDS))
    GPUS[0].synchronize()
    live = set(GPUS[0].memory.sizes)
    with standin.recording() as log:
        result = compiled(TABLE.numpy(), IDS.numpy())
    assert log.waits == 2  # for the checks, and for the result
    np.testing.assert_allclose(result, expected_of(TABLE, IDS), rtol=1e-6)
    assert compiled(TABLE.numpy(), np.zeros(0, int)).shape == (0, 0)
    GPUS[0].synchronize()
    assert set(GPUS[0].memory.sizes) <= live


def test_two_streams_share_no_memory_and_a_graph_can_capture_the_call(gpus):
    model, streams = takeput.compile(lookups("wrap"), "cuda"), [standin.side_stream() for _ in "ab"]
    inputs, results = [on_gpu(TABLE * k, IDS) for k in (1, -1)], []
    model(*inputs[0])
    with standin.recording() as log:
        for stream, given in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                results.append(model(*given))
    assert log.waits == 0
    while any([driver.stream_of(stream).step() for stream in streams]):  # noqa: C419
        pass  # one kernel of each in turn
    for k, result in zip((1, -1), results, strict=True):
        torch.testing.assert_close(result.cpu(), expected_of(TABLE * k, IDS))

    with torch.cuda.stream(streams[0]), standin.capturing(streams[0]) as replay:
        result = model(*inputs[0])
    inputs[0][0].copy_(TABLE * 2)
    replay()
    torch.testing.assert_close(result.cpu(), expected_of(TABLE * 2, IDS))


def branching():
    def body(builder, table, ids):
        is_large = builder.emit(op.greater(op.sum(ids), relax.const(4, "int64")))
        return relax.If(is_large, op.negative(ids), op.add(ids, ids))

    return module_of(body, *INPUTS)


@pytest.mark.parametrize(
    ("module", "reference"),
    [(masked, lambda ids: ids[ids > 0]), (branching, lambda x: -x if x.sum() > 4 else 2 * x)],
    ids=["mask", "if"],
)
def test_lengths_and_conditions_are_read_on_the_callers_stream(gpus, module, reference):
    model = takeput.compile(module(), "cuda")
    model(TABLE, IDS)
    for ids in IDS, torch.tensor([0, 1]), torch.tensor([0]):
        inputs = on_gpu(TABLE, ids)
        with torch.cuda.stream(standin.side_stream()):
            with standin.recording() as log:
                result = model(*inputs)
            assert torch.equal(result.cpu(), reference(ids))
        assert log.waits == 1


def test_the_stand_in_catches_a_planted_missing_wait(gpus, monkeypatch, tmp_path):
    monkeypatch.setattr(gathering._Gatherer._cls, "_read", lambda self, tensor: tensor)
    model, inputs = takeput.compile(branching(), "cuda"), on_gpu(TABLE, torch.tensor([0, 1]))
    assert model(*inputs).cpu().tolist() == [0, 2]
    with torch.cuda.stream(standin.side_stream()):
        assert model(*inputs).cpu().tolist() != [0, 2]
        # Files in format 1 have no such wait, and are run where they need none.
        model._on_gpu._manifest = dataclasses.replace(model.manifest, format_version=1)
        del model._main
        assert model(*inputs).cpu().tolist() == [0, 2]


def test_state_follows_the_caller_from_stream_to_stream_and_survives_an_error(gpus):
    def body(builder, table, ids, cache):
        rows = builder.emit(relay_ops.take(table, ids, 0, "raise"))
        cache = builder.emit(relay_ops.index_add(cache, 0, op.multiply(ids, ids), rows))
        return relax.Tuple([relay_ops.take(cache, op.negative(ids), 0, "strict"), cache, cache])

    module = module_of(body, *INPUTS, ([8, 3], "float32"))
    module["main"] = module["main"].with_attr(STATE, [tvm.runtime.tensor(np.ones((8, 3), "f4"))])
    model, expected = takeput.compile(module, "cuda"), torch.ones(8, 3)
    for ids in (
        [0],
        [0, 4],
        [0, 3],
        [0, 1],
        [0],
    ):  # all good, then bad before, in and after the write
        inputs = on_gpu(TABLE, torch.tensor(ids))
        with torch.cuda.stream(standin.side_stream()):
            if len(ids) > 1:
                with pytest.raises(IndexError):
                    model(*inputs)
            else:
                expected[0] += TABLE[0]
                assert torch.equal(model(*inputs)[1].cpu(), expected)


def test_a_saved_model_names_its_gpu_and_runs_on_later_ones(gpus, tmp_path):
    def saved(arch):
        path = tmp_path / f"{arch}.so"
        takeput.compile(masked(), {"kind": "cuda", "arch": arch}).save(path)
        return path

    model = takeput.load(saved("sm_75"))
    assert model.manifest.gpu_architecture == "sm_75"
    assert model(TABLE, IDS).tolist() == [3, 1, 1]
    with pytest.raises(RuntimeError, match="compiled for sm_100, but the GPU is an sm_90"):
        takeput.load(saved("sm_100"))


def test_the_current_gpu_stays_and_the_models_memory_goes(gpus):
    gc.collect(), GPUS[0].synchronize()
    live = set(GPUS[0].memory.sizes)
    weights = relax.const(TABLE.numpy())
    module = module_of(lambda _, ids: relay_ops.take(weights, ids, 0), INPUTS[1])
    model = takeput.compile(module, "cuda")
    cuda_runtime().cudaSetDevice(1)
    try:
        assert torch.equal(model(IDS), TABLE[IDS])
        assert driver.thread.device == 1
        del model
        assert driver.thread.device == 1
    finally:
        cuda_runtime().cudaSetDevice(0)
    GPUS[0].synchronize()
    assert set(GPUS[0].memory.sizes) <= live


@sample
def test_a_file_from_a_machine_without_a_gpu_is_compiled_as_it_loads(tmp_path):
    takeput.compile(masked(), "cuda").save(tmp_path / "model.so")
    script = f"""
import numpy as np, takeput
from tests import standin
with standin.plugged_in():
    print(takeput.load({str(tmp_path / "model.so")!r})(np.ones((4, 3), "f4"), np.arange(3)))
"""
    assert run_python(script) == "[1 2]\n"


@pytest.mark.parametrize("axes", [None, [0]], ids=["mean", "sum"])
def test_a_reduction_fed_by_a_gather_uses_the_whole_device(gpus, rng, axes):
    def body(builder, table, ids):
        return (op.sum if axes else op.mean)(relay_ops.take(table, ids, 0), axes)

    model, ids = takeput.compile(module_of(body, *INPUTS), "cuda"), rng.integers(0, 4, 100_000)
    with standin.recording() as log:
        result = model(TABLE.numpy(), ids)
    rows = TABLE.double().numpy()[ids]
    np.testing.assert_allclose(result, rows.sum(0) if axes else rows.mean(), rtol=1e-6)
    assert max(launch.grid[0] for launch in log.launches) > 16
    assert max(launch.longest_thread for launch in log.launches) < 300


@pytest.mark.parametrize("batch", [n, pytest.param(70_000, marks=sample)], ids=str)
def test_a_batch_too_large_for_the_second_axis_of_a_grid(gpus, rng, batch, monkeypatch):
    module = module_of(lambda _, a, b: op.matmul(a, b), *[([batch, 4, 4], "float32")] * 2)
    model, a = takeput.compile(module, "cuda"), rng.integers(0, 9, (70_000, 4, 4)).astype("f4")
    if batch is n:
        np.testing.assert_array_equal(model(a[:5], a[5:10]), a[:5] @ a[5:10])
    counts = standin.kernels._Launch()
    monkeypatch.setattr(standin.kernels.Kernel, "_run", lambda *_: counts)  # it would take minutes
    with standin.recording() as log:
        model(a, a)
    assert max(launch.grid[0] for launch in log.launches) >= 70_000


def test_operands_that_share_their_symbolic_lengths():
    """TVM once found a division by 0 here, in the branch for rows of no length."""
    shape = [n, tvm.tirx.Var("m", "int64")]
    module = module_of(
        lambda _, a, i: relay_ops.gather_elements(a, i, 1), (shape, "float32"), (shape, "int64")
    )
    with standin.plugged_in():
        result = takeput.compile(module, "cuda")(TABLE, torch.ones(4, 3, dtype=torch.int64))
    assert torch.equal(result, TABLE[:, [1, 1, 1]])


def _family(name):
    return pytest.param(name, marks=sample if name == "roberta" else pytest.mark.sweep)


@pytest.mark.parametrize("name", list(map(_family, families.FAMILIES)))
def test_a_family_on_a_side_stream(gpus, name):
    family = families.build(name)
    model, inputs = takeput.compile(family.exported(), "cuda"), family.inputs(1)
    expected, given = family.expected(inputs), on_gpu(*inputs)
    model(*given), model.reset()
    with torch.cuda.stream(standin.side_stream()):
        with standin.recording() as log:
            results = model(*given)
        results = [x.cpu() for x in (results if isinstance(results, tuple) else [results])]
    torch.testing.assert_close(results, list(expected), rtol=1e-3, atol=1e-4)
    assert log.waits == 1 or name != "roberta"
