"""take as a compute definition and as a graph operator."""

import warnings

import numpy as np
import pytest
import tvm
from tvm import relax, te, tirx

import relay_ops
import schedules
import topi
from tests.support import reference
from tests.support.levels import (
    TARGETS,
    assert_same,
    compile_graph,
    compile_module,
    compile_topi,
    graph,
    prim_func,
    scheduled_rules,
)
from topi.tir import collect

r = np.arange
ALL = ["clip", "wrap", "raise", "fill", "fast"]
INDEX_TYPES = ["int32", "int64", "uint8", "uint16", "uint32"]
LEVELS = pytest.mark.parametrize("level", [compile_topi, compile_graph])
pytestmark = pytest.mark.filterwarnings("ignore:.*mode='fast'")


def verify_take(src_shape, indices, axis=None, mode="clip", targets=("llvm",)):
    """Against NumPy, in every index type that holds the indices, at both levels."""
    a = r(np.prod(src_shape), dtype=np.float32).reshape(src_shape) + 1
    typed = [np.array(indices, x) for x in INDEX_TYPES if np.min(indices) >= np.iinfo(x).min]
    if mode == "fill":
        expected = reference.take(a, typed[0], axis, mode, -7)
    else:
        expected = np.take(a, indices, axis, mode="raise" if mode == "fast" else mode)

    def each_type(ops, a, *typed):
        return [ops.take(a, x, axis, mode, fill_value=-7) for x in typed]

    def stacked(ops, *tensors):
        return tvm.topi.stack(each_type(ops, *tensors), 0)

    for target in targets:
        assert_same(
            compile_topi(stacked, [a, *typed], target)(a, *typed), np.stack([expected] * len(typed))
        )
        for result in compile_graph(lambda *xs: relax.Tuple(each_type(*xs)), [a, *typed], target)(
            a, *typed
        ):
            assert_same(result, expected)


@pytest.mark.thinned("sample", "sweep")
@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "indices", "axes", "modes"),
    [
        ((4,), [1], [None, 0], ALL),
        ((4,), [[0, 1, 2, 3]], [None, 0], ALL),
        ((3, 3, 3), [[11, 25]], [None], ALL),
        ((2, 2), [[[1, 0], [0, 1]]], [0, 1], ALL),
        ((4, 3, 5, 6), [[2, 1, 0, 0]], [-2], ALL),
        ((3, 4), [0, 2], [0, 1], ALL),
        ((3, 4), [-1, 2], [0, 1], ["clip", "wrap", "raise"]),
        ((3, 4), [-5, 20], [None], ["clip", "wrap", "fill"]),
    ],
)
def test_verify_take(shape, indices, axes, modes, target):
    for axis in axes:
        for mode in modes:
            verify_take(shape, indices, axis, mode, [target])


@pytest.mark.thinned("sample", "sweep")
@pytest.mark.parametrize("target", ["plain", "llvm", "cuda-scrambled"])
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize(
    ("a", "indices", "axis", "mode", "expected"),
    [
        (np.array([[4, 3, 5], [6, 7, 8]]), np.array([0, 2, 5]), None, "clip", [4, 5, 8]),
        (r(5), np.array(2**62), 0, "wrap", 4),
        (r(5), np.array([-(2**63), 2**63 - 1]), 0, "clip", [0, 4]),
        (r(5), np.array([-(2**63), 2**63 - 1]), 0, "wrap", [2, 2]),
        (r(300), np.array([-1], np.int8), 0, "raise", [299]),
        (r(256), np.array([255], np.uint8), 0, "wrap", [255]),
        (r(5), np.array([2**64 - 1], np.uint64), 0, "clip", [4]),
        (r(5), np.array([2**64 - 1], np.uint64), 0, "raise", "index 18446744073709551615 "),
        (
            r(5),
            np.array([1, -6, 7]),
            0,
            "raise",
            "take: index -6 is out of range for axis 0 of length 5",
        ),
        (np.zeros((0, 2), int), np.array([0]), 0, "clip", "length 0"),
        (np.zeros((0, 2), int), np.array([0]), 0, "wrap", "length 0"),
        (np.zeros((0, 2), int), np.array([0]), None, "raise", "length 0"),
        (np.zeros((0, 2), int), np.array([0]), 0, "fill", [[0, 0]]),
        (np.zeros((3, 4), int), np.zeros(0, int), 0, "raise", np.zeros((0, 4), int)),
        (np.array(7), np.array([0, -1]), None, "raise", [7, 7]),
        (np.array(7), np.array([1]), None, "raise", "index 1 "),
    ],
)
def test_awkward_inputs(a, indices, axis, mode, expected, symbolic, target):
    run = compile_graph(lambda ops, *xs: ops.take(*xs, axis, mode), [a, indices], target, symbolic)
    if isinstance(expected, str):
        with pytest.raises(IndexError, match=expected):
            run(a, indices)
    else:
        assert_same(run(a, indices), np.array(expected))


@pytest.mark.parametrize("mode", ALL)
@pytest.mark.parametrize("target", ["llvm", "cuda-scrambled"])
def test_batch_dims(mode, target, rng):
    a = rng.random((3, 2, 5, 4), np.float32)
    indices = rng.integers(
        *((0, 5) if mode == "fast" else (-5, 5) if mode == "raise" else (-9, 9)), (3, 6)
    )
    run = compile_topi(
        lambda ops, *xs: ops.take(*xs, 2, mode, batch_dims=1), [a, indices], target, True
    )
    assert_same(
        run(a, indices),
        np.stack([reference.take(*pair, 1, mode) for pair in zip(a, indices, strict=True)]),
    )
    with pytest.raises(ValueError, match=r"batch axes \(2, not 3\)"):
        run(a, indices[:2])


@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("axis", [0, None])
def test_past_two_to_the_31_elements(symbolic, axis):
    table = np.zeros((2_200_000, 1000), np.int8)  # its pages are never touched
    table[-1] = r(1000) % 100 + 1
    indices = np.array([2_199_999], np.int32) if axis == 0 else r(table.size - 1000, table.size)
    func = prim_func(lambda ops, *xs: ops.take(*xs, axis, "raise"), [table, indices], symbolic)
    out = np.zeros((1, 1000) if axis == 0 else 1000, np.int8)
    tvm.compile(schedules.apply(func, "llvm"), "llvm")(table, indices, out)
    assert_same(out.ravel(), table[-1])


@pytest.mark.parametrize(
    "shape", [(4, 5, 6), ("a", "b", "c"), ("a", 5, 6), ("a", "b", 1, 6), (3, "b", 6)]
)
@pytest.mark.quick
def test_flat_take_has_no_division(shape):
    a = te.placeholder([tirx.Var(x, "int64") if isinstance(x, str) else x for x in shape])
    indices = te.placeholder([tirx.Var("m", "int64")], "int64")
    func = te.create_prim_func([a, indices, topi.take(a, indices)])
    divisions = (tirx.Div, tirx.Mod, tirx.FloorDiv, tirx.FloorMod)
    assert collect(func.body, divisions)
    assert not collect(schedules.apply(func, "llvm")["main"].body, divisions)


@pytest.mark.quick
def test_unravel_index():
    coords = topi.unravel_index(tirx.const(59, "int32"), (3, 4, 5))
    assert [int(x) for x in coords] == [2, 3, 4]
    assert topi.unravel_index(tirx.const(0, "int64"), ()) == []


@pytest.mark.parametrize("make", [prim_func, graph])
@pytest.mark.parametrize(
    ("index_type", "options", "error", "message"),
    [
        ("int64", {"mode": "riase"}, ValueError, "'riase'; use clip, wrap, fast, raise, fill"),
        ("int64", {"axis": 2}, IndexError, "take: axis 2 is out of range for rank 2"),
        ("int64", {"axis": 0.5}, TypeError, "axis must be an integer, not 0.5"),
        ("int64", {"axis": 0, "batch_dims": 1}, ValueError, "batch_dims 1"),
        ("int64", {"mode": "fill", "fill_value": 0.5}, TypeError, "0.5, which int64 cannot hold"),
        ("float32", {}, TypeError, "integer type, not float32"),
        ("bool", {}, TypeError, "integer type, not bool"),
    ],
)
@pytest.mark.quick
def test_refused_when_defined(make, index_type, options, error, message):
    with pytest.raises(error, match=message):
        make(
            lambda ops, *xs: ops.take(*xs, **options), [r(6).reshape(2, 3), np.zeros(2, index_type)]
        )


@LEVELS
def test_fast_warns_once(level):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        level(lambda ops, *xs: ops.take(*xs, mode="fast"), [r(4), r(2)], fresh=True)
    assert ["does not check" in str(x.message) for x in caught] == [True]


def test_call_carries_attrs_and_survives_json():
    a, indices = r(12.0).reshape(3, 4), np.array([1, 9])
    module = graph(lambda ops, *xs: ops.take(*xs, -1, "fill", fill_value=2.5), [a, indices], True)
    loaded = tvm.ir.load_json(tvm.ir.save_json(module))
    tvm.ir.assert_structural_equal(loaded, module)
    call = loaded["main"].body.blocks[0].bindings[0].value
    assert isinstance(call.attrs, relay_ops.TakeAttrs)
    assert (call.attrs.axis, call.attrs.mode, call.attrs.batch_dims, call.attrs.fill_value) == (
        -1,
        "fill",
        0,
        2.5,
    )
    assert_same(compile_module(loaded)(a, indices), reference.take(a, indices, 1, "fill", 2.5))


@pytest.mark.parametrize("target", ["llvm", "cuda-scrambled"])
def test_any_thread_raises_and_the_model_goes_on(target, rng):
    table, ids = rng.random((100, 64), np.float32), rng.integers(0, 100, 50_000)
    run = compile_graph(lambda ops, *xs: ops.take(*xs, 0, "raise"), [table, ids], target, True)
    for place in (0, 12_500, 25_000, 49_999):
        bad = ids.copy()
        bad[place:] += 1000
        with pytest.raises(IndexError, match=f"index {bad[place]} .* axis 0 of length 100"):
            run(table, bad)
        assert_same(run(table, ids), table[ids])


@pytest.mark.parametrize("target", TARGETS)
def test_fuses_with_elementwise_neighbours(target, rng):
    table, ids, bias = (
        rng.random((50, 24), np.float32),
        rng.integers(0, 49, (3, 7)),
        rng.random(24, np.float32),
    )

    def model(ops, table, ids, bias):
        rows = ops.take(table, relax.op.add(ids, relax.const(1, "int64")), 0, "raise")
        return relax.op.nn.relu(relax.op.subtract(rows, bias))

    module = graph(model, [table, ids, bias])
    assert list(scheduled_rules(module, target.split("-")[0]).values()) == [["gather rows"]]
    assert_same(
        compile_module(module, target)(table, ids, bias), np.maximum(table[ids + 1] - bias, 0)
    )


def test_an_index_that_a_later_slice_drops_is_still_checked():
    run = compile_graph(
        lambda ops, *xs: ops.index(ops.take(*xs, 0, "raise"), slice(1)), [r(4), r(2)]
    )
    with pytest.raises(IndexError, match="index 9"):
        run(r(4), np.array([0, 9]))
