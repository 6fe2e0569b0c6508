"""A node gives the same result on constants as on inputs."""

import numpy as np
import onnx
import pytest
from onnx import helper

import takeput
from relay_ops.frontend._onnx._folding import FOLDS, fold
from tests.support.levels import assert_same
from tests.support.models import onnx_model

A, F = np.array, np.float32
FLOATS = F([0, 0.5, -1.5, 2.5, 7, -0.3, 100, -100, 3e9, -3e9, np.inf, -np.inf, np.nan])
INTEGERS = A([0, 1, -1, 7, -7, 100, 2**31 - 1, -(2**31)], np.int32)
FLAGS, GRID = A([False, True]), np.arange(24, dtype=F).reshape(2, 3, 4)
NONE, FAR = np.zeros(0, np.int64), 2**63 - 1


def each(names, *operands, **attributes):
    return [(name, operands, attributes) for name in names.split()]


def pairs(names, values):
    return each(names, values[:, None], values)


COMPARISONS = "Add Sub Mul Equal Greater GreaterOrEqual Less LessOrEqual Max Min"
CASES = {
    "floats": [
        *pairs(f"{COMPARISONS} Div Pow", FLOATS),
        *each("Abs Ceil Cos Exp Floor IsNaN Log Neg Reciprocal Round Sin Sqrt", FLOATS),
        *each("Clip", FLOATS, F(1), F(-1)),
        *each("MatMul", GRID, GRID[0, 0]),
        *each("Where", FLAGS[:, None], FLOATS, F(1)),
    ],
    "integers": [
        *pairs(f"{COMPARISONS} BitwiseAnd BitwiseOr BitwiseXor", INTEGERS),
        *pairs("And Or Xor", FLAGS),
        *each("Not", FLAGS),
        *each("Abs BitwiseNot Neg ReduceMax ReduceMin ReduceProd ReduceSum", INTEGERS[:-1]),
        *each("ReduceSum", INTEGERS.reshape(2, 4), A([-1]), keepdims=0),
        *each("CumSum", INTEGERS, A(0)),
        *each("Range", A(2**60), A(2**60 - 7), A(-3)),
    ],
    "moves": [
        *each("Concat", GRID, GRID[:, :0], GRID, axis=-2),
        *each("ConstantOfShape", A([2, 0])),
        *each("Expand", GRID[:, :1], A([2, 1, 3, 1])),
        *each("Flatten", GRID, axis=-1),
        *each("Gather", GRID, NONE.reshape(0, 2), axis=1),
        *each("Gather", GRID, A(-1), axis=-1),
        *each("GatherND", GRID, A([[1, -1], [0, 2]])),
        *each("Reshape", GRID, A([0, -1])),
        *each("Slice", GRID, A([-10, FAR]), A([-FAR, -3]), A([1, -1]), A([-1, -1])),
        *each("Slice", GRID, A([-10]), A([FAR]), A([2]), A([3])),
        *each("Split", GRID, A([4]), axis=2),
        *each("Squeeze", GRID[:1, :1], A([-2])),
        *each("Tile", GRID, A([1, 2, 1])),
        *each("Transpose", GRID),
        *each("Trilu", GRID, A(-1), upper=0),
        *each("Unsqueeze", GRID, A([-1, 1])),
    ],
    "quantisation": [
        *each("QuantizeLinear", FLOATS[:-1], F(1), np.int8(1)),
        *each("QuantizeLinear", GRID, F([0.1, 2, -4])),
        *each("QuantizeLinear", GRID, GRID[..., :2] + 1, axis=2, block_size=3),
        *each("DequantizeLinear", INTEGERS, F(0.3)),
        *each("DequantizeLinear", np.uint8(GRID), F([0.3, 2]), np.uint8([1, 255]), axis=0),
    ],
    "left to kernels": [
        *each("Softplus Sigmoid Relu Sign", FLOATS),
        *each("Div Mod", INTEGERS[:, None], INTEGERS[1:]),
        *each("ReduceLogSumExp ReduceMax ArgMax", FLOATS),
        *each("ReduceMean", A([2**60 + 1] * 3)),
        *each("Cast", F([300, -3e9, 2.5]), to=onnx.TensorProto.INT8),
        *each("OneHot", A([-1, 5]), A(3), F([1e30, 1])),
        *each("Pad", GRID, A([0, 0, -1, 0, 0, 2]), mode="reflect"),
    ],
}


def results(cases, as_constants):
    nodes, arrays = [], {}
    for number, (name, operands, attributes) in enumerate(cases):
        own = {f"x{number}_{k}": np.asarray(x) for k, x in enumerate(operands)}
        nodes.append(helper.make_node(name, list(own), [f"y{number}"], **attributes))
        arrays |= own
    constants, inputs = (arrays, {}) if as_constants else ({}, arrays)
    model = onnx_model(nodes, {name: (x.dtype, x.shape) for name, x in inputs.items()}, constants)
    model.opset_import[0].version = 21
    del model.graph.output[:]
    model.graph.output.extend(helper.make_empty_tensor_value_info(x.output[0]) for x in nodes)
    return takeput.compile(model)(**inputs)


def test_saturation_and_a_backward_slice_of_constants():
    cases = [
        *each("QuantizeLinear", F([3e9]), F(1), np.int8(0)),
        *each("Slice", A([1, 2, 3]), A([-10]), A([-FAR]), A([0]), A([-1])),
    ]
    assert [x.tolist() for x in results(cases, as_constants=True)] == [[127], [1]]


@pytest.mark.quick
def test_every_fold_has_a_case_that_it_takes():
    cases = [case for kind in CASES.keys() - {"left to kernels"} for case in CASES[kind]]
    assert {name for name, _, _ in cases} == FOLDS.keys()
    for name, operands, attributes in cases:
        extra = {"outputs": 1} if name == "Split" else {}
        assert fold(name, list(map(np.asarray, operands)), attributes | extra), name


@pytest.mark.sample
@pytest.mark.parametrize("kind", CASES)
def test_constants_give_what_inputs_give(kind):
    found = (results(CASES[kind], as_constants) for as_constants in (True, False))
    for (name, _, _), folded, computed in zip(CASES[kind], *found, strict=True):
        if name in ("Cos", "Exp", "Log", "Pow", "Sin"):
            np.testing.assert_allclose(folded, computed, 2e-7, err_msg=name, strict=True)
        else:
            np.testing.assert_array_equal(folded, computed, name, strict=True)


def test_constant_weights_of_4_bits_are_widened():
    nodes = [helper.make_node("DequantizeLinear", ["codes", "scale"], ["y"])]
    model = onnx_model(nodes, {}, {"scale": A(0.5, F)})
    model.graph.initializer.append(helper.make_tensor("codes", onnx.TensorProto.INT4, [2], [-8, 7]))
    assert_same(takeput.compile(model)(), F([-4, 3.5]))
