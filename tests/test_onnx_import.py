import warnings

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper
from onnx.backend.test.case.node import collect_testcases
from tvm.relax.frontend.onnx import from_onnx

import relay_ops
import takeput

from .support.levels import assert_same, compile_module
from .support.models import onnx_model

OPERATORS = {
    "Compress",
    "Gather",
    "GatherElements",
    "GatherND",
    "Scatter",
    "ScatterElements",
    "ScatterND",
    "Slice",
    "TensorScatter",
}
with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    NODE_CASES = [
        x
        for x in collect_testcases()
        if [n.op_type in OPERATORS for n in x.model.graph.node] == [True]
    ]
node, r, A = helper.make_node, np.arange, np.array


def test_there_are_node_cases():
    assert len(NODE_CASES) >= 48


@pytest.mark.parametrize("case", NODE_CASES, ids=lambda case: case.name)
def test_node_case(case):
    model = takeput.compile(case.model)
    for data_set in case.data_sets:
        inputs, (expected,) = (
            [onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in side]
            for side in data_set
        )
        actual = model(*inputs)
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=1e-6)


def reference(model, **inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


@pytest.mark.parametrize("target", ["llvm", "cuda-scrambled"])
def test_slices_by_tensors_follow_onnx_runtime(target, rng):
    bounds = dict.fromkeys(("starts", "ends", "axes", "steps"), ("int64", [1]))
    model = onnx_model(
        [node("Slice", ["x", *bounds], ["y"])], {"x": ("float32", ["n", "m"]), **bounds}
    )
    run = compile_module(relay_ops.frontend.from_onnx(model), target)
    for _ in range(200):
        x = rng.random(rng.integers(1, 6, 2), np.float32)
        given = [
            *rng.integers(-8, 8, (2, 1)),
            rng.integers(-2, 2, 1),
            rng.choice([-3, -1, 1, 2], 1),
        ]
        assert_same(run(x, *given), reference(model, x=x, **dict(zip(bounds, given, strict=True))))
    with pytest.raises(ValueError, match="a step cannot be 0"):
        run(x, *given[:3], A([0]))


def test_a_backward_slice_from_before_the_start():
    constants = {"starts": A([-9]), "ends": A([-99]), "axes": A([0]), "steps": A([-1])}
    model = onnx_model(
        [node("Slice", ["x", *constants], ["y"])], {"x": ("int64", ["n"])}, constants
    )
    compiled = takeput.compile(model)
    for length in (3, 12):
        assert_same(compiled(r(length)), reference(model, x=r(length)))


def test_a_slice_to_a_dynamic_length_meets_that_length():
    nodes = [
        node("Shape", ["x"], ["n"]),
        node("Slice", ["table", "zero", "n"], ["part"]),
        node("Add", ["x", "part"], ["y"]),
    ]
    compiled = takeput.compile(
        onnx_model(nodes, {"x": ("int64", ["n"])}, {"table": r(8), "zero": A([0])})
    )
    assert_same(compiled(r(5)), 2 * r(5))
    with pytest.raises(ValueError, match=r"must agree differ \(8, not 9\)"):
        compiled(r(9))


def test_indices_are_checked_unless_trusted():
    inputs = {"x": ("int64", [None]), "i": ("int64", [None])}  # unnamed lengths are independent
    model = onnx_model([node("Gather", ["x", "i"], ["y"])], inputs)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        takeput.compile(model)(r(3), A([3]))
    trusting = takeput.compile(model, check_indices=False)
    assert_same(trusting(r(9)[:3], A([-1, 3])), A([2, 3]))


def test_tvms_importer_is_untouched_and_its_operators_become_ours():
    model = onnx_model(
        [node("Gather", ["x", "i"], ["y"])], {"x": ("int64", [3]), "i": ("int64", [1])}
    )
    assert "takeput.take" in relay_ops.frontend.from_onnx(model).script()
    stock = from_onnx(model)
    assert "takeput" not in stock.script()
    with pytest.raises(IndexError, match="take: index 7"):
        takeput.compile(stock)(r(3), A([7]))


def test_expand_and_add_stretch_a_dynamic_length_of_one():
    inputs = {"x": ("int64", ["n"]), "z": ("int64", ["m"])}
    nodes = [node("Shape", ["x"], ["n"]), node("Expand", ["z", "n"], ["wide"])]
    nodes += [node("Add", ["x", "z"], ["sum"]), node("Mul", ["wide", "sum"], ["y"])]
    compiled = takeput.compile(onnx_model(nodes, inputs))
    for z in (A([3]), r(4)):
        assert_same(compiled(r(4), z), z * (r(4) + z))
    with pytest.raises(ValueError, match="must agree differ"):
        compiled(r(4), r(2))


def test_the_last_column_has_a_static_length():
    constants = {"start": A([-1]), "end": A([2**63 - 1]), "axis": A([1])}
    nodes = [node("Slice", ["x", *constants], ["last"]), node("Sub", ["x", "last"], ["y"])]
    compiled = takeput.compile(onnx_model(nodes, {"x": ("int64", ["b", "n"])}, constants))
    assert_same(compiled(r(6).reshape(2, 3)), A([[-2, -1, 0]] * 2))
