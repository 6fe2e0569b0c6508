import re

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import helper
from tvm.relax.frontend.onnx import from_onnx

import relay_ops
import takeput
from tests.support.levels import assert_same, compile_module
from tests.support.models import exported_to_onnx, onnx_model
from tests.sweeps import onnx_nodes

node, r, A = helper.make_node, np.arange, np.array
INDEXING = "^(compress|gather|scatter|slice|tensorscatter)"
ONCE_WRONG = [
    "nonmaxsuppression_iou_threshold_boundary",
    "dynamicquantizelinear_zero_input",
    "mod_float_edge_cases_fmod_0_float32",
    "reduce_max_empty_set",
    "reduce_min_empty_set",
]


# The first release compiled these.
RELEASED = """averagepool_2d_ceil_last_window_starts_on_pad cast_e8m0_FLOAT8E8M0_to_FLOAT$ ^if_seq
convtranspose_kernel_shape training_dropout_zero_ratio$ optional_get_element_optional_tensor
batchnorm_example_training_mode"""


@pytest.mark.parametrize("names", [INDEXING, *ONCE_WRONG, *RELEASED.split()])
def test_node_cases_are_right(names):
    cases = {name: x for name, x in onnx_nodes.cases().items() if re.search(names, name)}
    assert len(cases) >= (48 if names == INDEXING else 1)
    assert not {name: refusal for name, x in cases.items() if (refusal := onnx_nodes.check(x))}


@pytest.mark.parametrize(
    "part",
    [pytest.param(k, marks=pytest.mark.sweep) for k in range(16)]
    + [pytest.param(None, marks=pytest.mark.sample)],
)
def test_node_cases_are_right_or_refused(part, rng):
    names = list(onnx_nodes.cases())
    chosen = rng.choice(names, 100, replace=False) if part is None else names[part::16]
    refused = [name for name in chosen if onnx_nodes.check(onnx_nodes.cases()[name])]
    assert len(refused) < len(chosen) / 3


def reference(model, **inputs):
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0]


@pytest.mark.sample
def test_unique_rows_of_any_width(rng):
    x = np.tile(rng.integers(0, 3, 101), (40, 1))
    x[np.arange(40), rng.choice([0, 50, 99, 100], 40)] = rng.integers(0, 3, 40)
    node = helper.make_node("Unique", ["x"], ["y"], axis=0)
    model = takeput.compile(onnx_model([node], {"x": ("int64", ["n", 101])}))
    assert_same(model(x), np.unique(x, axis=0))


@pytest.mark.parametrize(
    ("operator", "dtype", "constants", "attributes"),
    [
        (
            "AveragePool",
            "float32",
            {},
            {"kernel_shape": [3, 2], "strides": [2, 3], "pads": [1, 0, 0, 1]}
            | {"ceil_mode": 1, "count_include_pad": 1},
        ),
        (
            "ConvTranspose",
            "float32",
            {"w": np.arange(9, dtype="f4").reshape(1, 1, 3, 3)},
            {"strides": [2, 2], "output_shape": [14, 11]},
        ),
        ("Resize", "uint8", {"": None, "scales": np.float32([1, 1, 2, 2])}, {"mode": "linear"}),
    ],
)
def test_images_follow_onnx_runtime(operator, dtype, constants, attributes, rng):
    x, given = rng.integers(0, 255, (1, 1, 7, 6)).astype(dtype), constants.copy()
    given.pop("", None)
    node = helper.make_node(operator, ["x", *constants], ["y"], **attributes)
    model = onnx_model([node], {"x": (dtype, x.shape)}, given)
    np.testing.assert_allclose(takeput.compile(model)(x), reference(model, x=x), 1e-6, strict=True)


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


def parsed(text, functions=""):
    header = '<ir_version: 10, opset_import: ["": 24, "mine": 1]>'
    return onnx.parser.parse_model(f"{header} model {text} {functions}")


LENGTHS = """(float[n, m, 2] x, float[k] z) => (y) <int64[3] order = {0, 2, 1}, int64[1] zero = {0},
int64[1] one = {1}, int64[1] open = {-1}> { shape = Shape(x) count = Shape(z) """
FROM_LENGTHS = {
    "expand": "last = Unsqueeze(z, one) wide = Concat<axis=0>(count, count) y = Expand(last, wide)",
    "size": "size = Size(x) real = Cast<to=1>(size) y = Mul(z, real)",
    "tile": "y = Tile(x, shape)",
    "reshape": "turned = Gather(shape, order) y = Reshape(x, turned)",
    "reshape, open": "new = Concat<axis=0>(zero, open) y = Reshape(x, new)",
    "topk": "few = Sub(count, one) y, at = TopK(z, few)",
    "slice": "back = Neg(count) y = Slice(x, back, count, one)",
    "scatter": "at = Sub(count, one) real = Cast<to=1>(at) y = ScatterElements(z, at, real)",
    "through floats": """real = Cast<to=1>(count) root = Sqrt(real) whole = Cast<to=7>(root)
        new = Concat<axis=0>(whole, one) y = ConstantOfShape(new)""",
}


@pytest.mark.parametrize("name", FROM_LENGTHS)
def test_lengths_meet_tensors(name, rng):
    model = parsed(LENGTHS + FROM_LENGTHS[name] + "}")
    compiled = takeput.compile(model)
    for n, m, k in (3, 4, 5), (1, 7, 2):
        inputs = {"x": rng.random((n, m, 2), np.float32), "z": rng.random(k, np.float32)}
        assert_same(compiled(**inputs), reference(model, **inputs))


@pytest.mark.parametrize("operation", ["MatMul(x, z)", "Concat<axis=0>(x, z)", "Reshape(x, shape)"])
def test_lengths_that_must_agree_are_checked(operation):
    compiled = takeput.compile(
        parsed(f"(float[a, b] x, float[c, d] z) => (y) {{ shape = Shape(z) y = {operation} }}")
    )
    assert compiled(np.ones((2, 2), "f"), np.ones((2, 2), "f")).ndim == 2
    with pytest.raises(ValueError, match=r"must agree|another number"):
        compiled(np.ones((2, 1), "f"), np.ones((3, 3), "f"))


def test_a_local_function_is_not_the_operator_of_that_name():
    function = '<domain: "mine", opset_import: ["": 24]> Gather (a, b) => (c) { c = Add(a, b) }'
    model = parsed("(int64[2] x) => (y) { y = mine.Gather(x, x) }", function)
    assert_same(takeput.compile(model)(A([1, 0])), A([2, 0]))


@pytest.mark.parametrize("source", ["x", "table"])
def test_only_the_branch_that_is_taken_runs(source):
    model = parsed(f"""(bool c, int64[n] x) => (y)
        <int64[1] far = {{5}}, int64[2] table = {{1, 2}}> {{
        y = If(c) <then_branch = a () => (p) {{ p = Gather({source}, far) }},
                   else_branch = b () => (q) {{ q = Neg(x) }}> }}""")
    compiled = takeput.compile(model)
    assert_same(compiled(A(False), r(3)), -r(3))
    with pytest.raises(IndexError, match="index 5"):
        compiled(A(True), r(3))


def test_an_initialiser_that_is_an_input_can_be_overridden(tmp_path):
    model = parsed("(int64[2] x, int64[2] w) => (y) <int64[2] w = {1, 2}> { y = Add(x, w) }")
    takeput.compile(model).save(tmp_path / "model.so")
    loaded = takeput.load(tmp_path / "model.so")
    assert (loaded.input_names, loaded.optional_inputs) == (("x",), (("w", "int64", (2,)),))
    assert [loaded(r(2), w=[5, 5]).tolist(), loaded(r(2)).tolist()] == [[5, 6], [1, 3]]


@pytest.mark.parametrize("mode", ["linear", "circular"])
def test_tensor_scatter_refuses_a_negative_start(mode):
    signature = "(float[1, 4, 1] cache, float[1, 1, 1] row, int64[1] at) => (y)"
    compiled = takeput.compile(
        parsed(f'{signature} {{ y = TensorScatter<mode="{mode}">(cache, row, at) }}')
    )
    with pytest.raises(ValueError, match="a write index is out of range"):
        compiled(np.zeros((1, 4, 1), "f"), np.ones((1, 1, 1), "f"), [-1])


def test_an_integer_division_does_not_trap():
    compiled = takeput.compile(parsed("(int64[n] a, int64[n] b) => (y) { y = Div(a, b) }"))
    assert compiled([-7, -(2**63)], [2, -1]).tolist() == [-3, -(2**63)]
    with pytest.raises(ValueError, match="by zero"):
        compiled([1, 1], [1, 0])


@pytest.mark.quick
def test_refusals_name_every_operator_or_the_node(capfd):
    with pytest.raises(NotImplementedError, match=r"Det \(node 'a'\), mine.Gather \(node 'y'\)"):
        takeput.compile(parsed("(float[2, 2] x) => (y) { a = Det(x) y = mine.Gather(a, a) }"))
    with pytest.raises(NotImplementedError, match=r"node 'y' \(Relu\): the attribute gain"):
        takeput.compile(parsed("(float[2] x) => (y) { y = Relu<gain=2>(x) }"))
    with pytest.raises(ValueError, match=r"node 'y' \(Add\): two lengths"):
        takeput.compile(parsed("(float[2] x, float[3] z) => (y) { y = Add(x, z) }"))
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ('y = Add(x, "")', r"'y' \(Add\): the node is invalid: .*input 1 .* empty"),
        ("y = MatMul(x)", r"'y' \(MatMul\): the node is invalid: .*input size 1"),
        ("y = Concat(x, x)", r"'y' \(Concat\): the node is invalid: .*'axis' is missing"),
        ("y = Transpose<perm=[3]>(x)", r"'y' \(Transpose\): the node is invalid: .*perm"),
        ("c = Constant() y = Add(x, c)", r"'c' \(Constant\): it has no value"),
        ("y = mine.Sum(x)", r"'c' \(Add\): the node is invalid: .*input 1 .* empty"),
    ],
)
@pytest.mark.quick
def test_an_invalid_node_is_explained(body, problem):
    function = '<domain: "mine", opset_import: ["": 24]> Sum (a, b) => (c) { c = Add(a, b) }'
    with pytest.raises(ValueError, match=problem):
        takeput.compile(parsed(f"(float[2] x) => (float[2] y) {{ {body} }}", function))


@pytest.mark.parametrize("batch_axis", [0, 1])
@pytest.mark.parametrize(
    "target", ["llvm", pytest.param("cuda-scrambled", marks=pytest.mark.sample)]
)
def test_reverse_sequence(batch_axis, target, rng):
    axes = {"batch_axis": batch_axis, "time_axis": 1 - batch_axis}
    inputs = {"x": ("float32", ["a", "b", 16]), "lengths": ("int64", ["n"])}
    model = onnx_model([node("ReverseSequence", list(inputs), ["y"], **axes)], inputs)
    run = compile_module(relay_ops.frontend.from_onnx(model), target)
    for size in 3, 200 if target == "llvm" else 5:
        x, lengths = rng.random((size, size, 16), np.float32), rng.integers(0, size + 1, size)
        assert_same(run(x, lengths), reference(model, x=x, lengths=lengths))
        for bad in -1, size + 1, 2**62:
            with pytest.raises(ValueError, match=rf"length is out of range \({bad} is outside"):
                run(x, np.append(lengths[1:], bad))
    with pytest.raises(ValueError, match="must agree differ"):
        run(x, lengths[1:])


class Bags(torch.nn.Module):
    def __init__(self, last):
        super().__init__()
        modes = "sum", "sum", "mean", "max"
        self.bags = torch.nn.ModuleList(
            torch.nn.EmbeddingBag(9, 4, mode=x, include_last_offset=last) for x in modes
        )

    def forward(self, ids, offsets, weights):
        first, *others = self.bags
        return first(ids, offsets, weights), *(bag(ids, offsets) for bag in others)


@pytest.mark.parametrize("last", [False, pytest.param(True, marks=pytest.mark.sample)])
@pytest.mark.parametrize("route", ["traced", pytest.param("dynamo", marks=pytest.mark.sample)])
def test_an_embedding_bag_as_pytorch_exports_it(route, last):
    example = torch.arange(5), torch.tensor([0, 2, 5]), torch.ones(5)
    axes = {"ids": {0: "n"}, "offsets": {0: "bags"}, "weights": {0: "n"}}
    model = exported_to_onnx(Bags(last).eval(), example, axes, route)
    inputs = A([8, 1, 1, 3, 0, 2]), A([0, 3, 3, 4, 6]), r(6, dtype="f")
    compiled = takeput.compile(model, verify=inputs)
    assert sum("bag" in x.name and x.calls for x in compiled.manifest.indexing_kernels) == 4
    with pytest.raises(IndexError, match="index 9"):
        compiled(inputs[0] + 1, *inputs[1:])
    if route == "dynamo":  # which carries its two values in either order
        for loop in (node for node in model.graph.node if node.op_type == "Loop"):
            body = loop.attribute[0].g
            for values in (loop.input, loop.output, body.input, body.output):
                values.append(values.pop(-2))
            for node in (node for node in body.node if node.op_type in ("Add", "Equal")):
                node.input.reverse()
        takeput.compile(model, verify=inputs)
        for loop in (node for node in model.graph.node if node.op_type == "Loop"):
            next(x for x in loop.attribute[0].g.node if x.op_type == "Add").op_type = "Sub"
        with pytest.raises(NotImplementedError, match="unless the loop is an embedding bag"):
            takeput.compile(model)


def test_tanh_of_bfloat16():
    x = np.linspace(-2, 2, 40).astype(ml_dtypes.bfloat16)
    result = takeput.compile(parsed("(bfloat16[n] x) => (y) { y = Tanh(x) }"))(x)
    assert_same(result, np.tanh(x.astype("f")).astype(x.dtype))


def test_roi_align_scales_a_box_before_it_shifts_it(rng):
    signature = "(float[n, 2, h, w] x, float[k, 4] boxes, int64[k] images) => (y)"
    model = parsed(f"{signature} {{ y = RoiAlign<spatial_scale=0.5>(x, boxes, images) }}")
    model.opset_import[0].version = 20
    inputs = rng.random((2, 2, 7, 8), np.float32), np.float32([[1, 2, 9, 11]])
    with pytest.raises(IndexError, match="index 2"):
        takeput.compile(model, verify=(*inputs, [1]))(*inputs, [2])
