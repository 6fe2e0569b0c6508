"""The counts, variances and NaN-skipping reductions of `segment_reduce`, and its `fill_value`."""

import io
import warnings

import numpy as np
import pytest
import torch
import tvm
from torch import func
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close
from tvm import relax

import takeput
from takeput import Segments, runtime
from tests.support import backends, levels
from tests.support.levels import assert_same

sample, sweep = pytest.mark.sample, pytest.mark.sweep
NAN = np.nan
STATISTICS = "count", "var", "std", "nansum", "nanmean", "nanmax", "nanmin"
# Segment 1 is empty, 3 has one member, and the id 9 is left out under `skip`.
IDS = np.array([2, 0, 2, 3, 0, 9, 2])
VALUES = np.array([[1, 7], [2, 3], [4, 5.5], [8, 9], [-1, 2.5], [NAN, NAN], [0.5, -2]])
WITH_NANS = np.where([[1, 0], [0, 1], [0, 0], [1, 0], [0, 1], [0, 0], [0, 0]], NAN, VALUES)


def in_numpy(values, ids, count, reduce, axis=0, fill_value=0, **options):
    def of(members):
        if reduce == "count":
            return np.full(members.shape[1:], len(members))
        if options.get("ddof", 0) >= len(members):
            return getattr(np, reduce)(members, 0) * NAN
        return getattr(np, reduce)(members, 0, **options)

    rows = np.moveaxis(values, axis, 0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # of a segment of only NaN
        empty = np.full_like(of(np.ones((9, *rows.shape[1:]), rows.dtype)), fill_value)
        found = [of(rows[ids == k]) if k in ids else empty for k in range(count)]
    return np.moveaxis(np.array(found, empty.dtype).reshape(count, *empty.shape), 0, axis)


def assert_near(actual, expected, tolerance=1e-5):
    np.testing.assert_allclose(np.asarray(actual), expected, tolerance, tolerance, strict=True)


def options_for(reduce):
    return {"ddof": 1} if reduce == "std" else {}


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("on", "reduce", "rank", "axis", "dtype", "mode"),
    [
        ("llvm-large", "std", 2, 0, "float32", "skip"),
        ("llvm-large", "count", 1, 0, "float32", "strict"),
        ("llvm-large", "nanmean", 1, 0, "float64", "strict"),
        ("llvm-large", "nanmax", 2, 0, "float32", "skip"),
        pytest.param("llvm-large", "var", 3, 1, "uint8", "strict", marks=sample),
        pytest.param("llvm-large", "nansum", 2, -1, "float16", "skip", marks=sample),
        pytest.param("llvm", "nanmin", 1, 0, "float16", "strict", marks=sweep),
        pytest.param("llvm", "count", 3, 1, "bool", "skip", marks=sweep),
        pytest.param("llvm", "nanmean", 2, 0, "int8", "skip", marks=sweep),
        pytest.param("cuda-forward", "std", 2, 0, "float32", "skip", marks=sample),
        pytest.param("cuda-scrambled", "nanmax", 1, 0, "float32", "strict", marks=sweep),
        pytest.param("cuda-forward", "count", 2, 0, "float32", "strict", marks=sweep),
    ],
)
def test_against_numpy(monkeypatch, rng, on, reduce, rank, axis, dtype, mode, grouped):
    backends.use(on, monkeypatch)
    for _ in range(20):
        members, count, width = (rng.choice(x) for x in ([0, 1, 9, 300], [1, 4, 20], [0, 1, 3, 70]))
        rows = (rng.normal(size=(members, *(2, width)[3 - rank :])) * 9).astype(int).astype(dtype)
        if "float" in dtype:
            rows[rng.random(rows.shape) < rng.choice([0, 0.1, 0.9])] = NAN
        values = np.ascontiguousarray(np.moveaxis(rows, 0, axis))
        ids = rng.integers(-(mode == "skip"), count, members)
        segments = Segments(ids, count, mode) if grouped else ids
        options = options_for(reduce) | {"fill_value": int(rng.integers(-9, 9))}
        found = takeput.segment_reduce(values, segments, count, reduce, axis, mode, **options)
        assert_near(found, in_numpy(values, ids, count, reduce, axis, **options))


@pytest.mark.parametrize(
    ("reduce", "expected"),
    [
        ("count", [2, 0, 2, 1]),
        ("nansum", [0, 0, -np.inf, 5]),
        ("nanmean", [NAN, 0, -np.inf, 5]),
        ("nanmax", [NAN, 0, -np.inf, 5]),
        pytest.param("nanmin", [NAN, 0, -np.inf, 5], marks=sample),
        ("std", [NAN, 0, NAN, NAN]),
    ],
)
def test_segments_that_are_empty_too_short_or_all_nan(reduce, expected):
    values, ids = np.array([NAN, NAN, -np.inf, NAN, 5]), [0, 0, 2, 2, 3]
    found = takeput.segment_reduce(values, ids, 4, reduce, **options_for(reduce))
    assert_same(found, np.array(expected, np.int64 if reduce == "count" else float))


@pytest.mark.parametrize("grouped", [False, True])
def test_a_variance_around_a_large_mean(rng, grouped):
    values, ids = rng.normal(1e6, 1, (10**6, 2)).astype(np.float32), rng.integers(0, 2, 10**6)
    values[ids == 1, 1] = 1234567.9
    segments = Segments(ids, 2, "skip") if grouped else ids
    found = takeput.segment_reduce(values, segments, 2, "std", mode="skip", ddof=1)
    assert_near(found, in_numpy(values.astype(float), ids, 2, "std", ddof=1).astype("f4"), 1e-6)
    assert found[1, 1] == 0


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_a_fill_value_has_the_results_type_and_compiles_nothing(kind, monkeypatch):
    values, ids = kind(np.uint8([1, 2])), kind([0, 0])
    assert takeput.segment_reduce(values, ids, 2, "mean", fill_value=0.5).tolist() == [1.5, 0.5]
    with monkeypatch.context() as patch:
        patch.setattr(runtime.kernels, "compile", None)
        for fill in (NAN, -np.inf, 1e300, -1, np.float32(0.25), np.array(3), 0.0, -0.0):
            found = takeput.segment_reduce(values, ids, 2, "mean", fill_value=fill)
            assert np.asarray(found).tobytes() == np.float64([1.5, fill]).tobytes()
    for fill in (2**64 - 1, 7):
        assert takeput.segment_reduce(values, ids, 2, "prod", fill_value=fill).tolist() == [2, fill]
    with pytest.raises(TypeError, match="fill_value is -1, which uint64 cannot hold"):
        takeput.segment_reduce(values, ids, 2, "prod", fill_value=-1)


@pytest.mark.parametrize(
    ("values", "options", "error", "message"),
    [
        ([1, 2], {"fill_value": NAN}, TypeError, "fill_value is nan, which int64 cannot hold"),
        ([1.0, 2], {"fill_value": [1.0, 2]}, ValueError, "fill_value must be one number"),
        ([1.0, 2], {"fill_value": "none"}, TypeError, "fill_value has type"),
        ([1.0, 2], {"ddof": 1}, ValueError, "ddof goes with reduce='var' or 'std'"),
        ([1.0, 2], {"reduce": "var", "ddof": 0.5}, TypeError, "ddof must be an integer"),
        ([1.0, 2], {"reduce": "var", "ddof": -1}, ValueError, "ddof cannot be negative"),
        ([1.0, 2], {"reduce": "count", "num_segments": 1}, IndexError, "index 1 is out of range"),
        ([1.0], {"reduce": "count"}, ValueError, "there are 2 segment ids"),
        ([1j, 2], {"reduce": "var"}, TypeError, "not computed with"),
    ],
)
def test_bad_input(values, options, error, message):
    with pytest.raises(error, match=message):
        takeput.segment_reduce(np.array(values), [0, 1], **options)


def on_tensors(reduce, ids=IDS, **options):
    """A function of the values, and values for it. They hold a NaN only where it is skipped."""
    segments, options = (
        ids if isinstance(ids, Segments) else torch.tensor(ids),
        options_for(reduce) | options,
    )

    def call(values, fill_value=-1.5 if reduce != "count" else -1):
        how = 4, reduce, 0, "skip"
        return takeput.segment_reduce(values, segments, *how, fill_value=fill_value, **options)

    return call, torch.tensor(WITH_NANS if reduce.startswith("nan") else VALUES)


def each_reduction(quick, others):
    return [*quick, *(pytest.param(x, marks=sweep) for x in others if x not in quick)]


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("grouped", [False, pytest.param(True, marks=sweep)])
@pytest.mark.parametrize(
    "reduce", each_reduction(["std", "nanmax"], [*STATISTICS[1:], "mean", "max", "prod"])
)
def test_derivatives(reduce, grouped):
    call, values = on_tensors(reduce, Segments(torch.tensor(IDS), 4, "skip") if grouped else IDS)
    inputs = values.requires_grad_(), torch.tensor(2.0, dtype=torch.float64, requires_grad=True)

    def finite(*operands):
        return call(*operands).nan_to_num().sin()

    assert gradcheck(finite, inputs, check_forward_ad=True)
    assert gradgradcheck(finite, inputs, check_fwd_over_rev=True)


def test_ties_share_a_gradient_and_a_flat_segment_has_none():
    values = torch.tensor([[3.0], [NAN], [3], [-np.inf], [NAN]], dtype=torch.float64)
    call, _ = on_tensors("nanmax", [0, 0, 0, 1, 1])
    assert func.grad(lambda x: call(x).sum())(values)[:, 0].tolist() == [0.5, 0, 0.5, 1, 0]
    call, _ = on_tensors("std", [0, 0, 0, 1, 2])
    assert not func.grad(lambda x: call(x).sum())(torch.ones_like(values)).any()


@pytest.mark.parametrize("reduce", each_reduction(["std"], [*STATISTICS, "max"]))
def test_under_vmap(reduce):
    call, values = on_tensors(reduce)
    batch = torch.stack([values, values * 3, values * 0])
    assert_close(func.vmap(call)(batch), torch.stack([*map(call, batch)]), equal_nan=True)
    if reduce != "count":
        slope = func.grad(lambda x: call(x).nansum())
        expected = torch.stack([*map(slope, batch)])
        assert_close(func.vmap(slope)(batch), expected)
        assert_close(func.grad(lambda x: func.vmap(call)(x).nansum())(batch), expected)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, values):
        return self.function(values)


def test_traced_whole():
    call, values = on_tensors("std")
    compiled = torch.compile(call, backend="aot_eager", fullgraph=True)
    for fill in (NAN, 1.5, 2.5):
        results = [f(values.requires_grad_(), fill) for f in (compiled, call)]
        assert_close(*results, equal_nan=True)
        assert_close(*(torch.autograd.grad(x.nansum(), values) for x in results))
    torch.export.save(torch.export.export(Module(call), (values,)), file := io.BytesIO())
    assert_close(torch.export.load(file).module()(values), call(values), equal_nan=True)


@sample
def test_an_exported_program_is_imported():
    call, values = on_tensors("std")
    model = takeput.compile(torch.export.export(Module(call), (values,)))
    assert_near(model(values.numpy()), call(values).numpy())


@sample
def test_onnx_export():
    import onnxruntime

    def narrow_sum(values):
        return takeput.segment_reduce((values > 2).byte(), IDS % 9, 5, fill_value=7)

    calls = [narrow_sum, *(on_tensors(x)[0] for x in STATISTICS)]
    module, values = Module(lambda x: [call(x) for call in calls]), torch.tensor(WITH_NANS).float()
    exported = torch.onnx.export(module.eval(), (values,), dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    for given in (values, torch.tensor(VALUES).float()):
        found = session.run(None, {session.get_inputs()[0].name: given.numpy()})
        for actual, call in zip(found, calls, strict=True):
            assert_near(actual, call(given).numpy())


def spread_of(ops, values, ids):
    return ops.segment_reduce(values, ids, 4, "std", 0, "skip", fill_value=NAN, ddof=1)


@pytest.mark.parametrize("grouped", [False, True])
def test_unscheduled_in_topi(grouped):
    def call(topi, values, ids):
        grouping = topi.group(ids, 4, "skip") if grouped else ()
        return topi.segment_reduce(values, ids, 4, "var", 0, "skip", *grouping, fill_value=-1)

    run = levels.compile_topi(call, [VALUES, IDS], "plain", symbolic=True)
    assert_near(run(VALUES, IDS), in_numpy(VALUES, IDS, 4, "var", fill_value=-1))
    with pytest.raises(ValueError, match="segment ids"):
        run(VALUES[:3].copy(), IDS)


def test_a_graph_is_saved_and_loaded():
    module = levels.graph(spread_of, [VALUES, IDS], symbolic=True)
    run = levels.compile_module(tvm.ir.load_json(tvm.ir.save_json(module)))
    assert_near(run(VALUES, IDS), in_numpy(VALUES, IDS, 4, "std", fill_value=NAN, ddof=1))


@pytest.mark.parametrize(
    "reduce", [pytest.param("std", marks=sample), pytest.param("nanmean", marks=sweep)]
)
def test_a_graphs_gradient_is_that_of_tensors(reduce):
    call, values = on_tensors(reduce)

    def loss(ops, x, fill):
        options = options_for(reduce) | {"fill_value": fill}
        return relax.op.sum(ops.segment_reduce(x, IDS, 4, reduce, 0, "skip", **options))

    arrays = values.numpy(), np.array(2.0)
    module = relax.transform.Gradient("main")(levels.graph(loss, arrays))
    _, found = levels.compile_module(module, name="main_adjoint")(*arrays)
    expected = func.grad(lambda *x: call(*x).sum(), (0, 1))(*map(torch.tensor, arrays))
    for actual, gradient in zip(found, expected, strict=True):
        assert_near(actual, gradient.numpy())
