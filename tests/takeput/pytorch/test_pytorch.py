"""The operators under PyTorch's derivatives, transforms, tracers and exporters."""

import ast
import gzip
import inspect
import io
import re

import numpy as np
import onnxruntime
import pytest
import torch
from torch import func
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import takeput
from examples import force_field
from takeput import torch_scatter
from takeput.pytorch import SCHEMAS
from tests.support.processes import ROOT, run_python
from tests.topi.test_gradients import CASES as ARRAY_CASES
from tests.topi.test_gradients import MASK, S

T = torch.tensor
CASES = ARRAY_CASES | {
    "index, mask": (lambda o, a: o.index(a, S[:, MASK]), [(2, 3)]),
    "take, fill_value": (lambda o, a, v: o.take(a, [5, 1], 1, "fill", fill_value=v), [(2, 3), ()]),
    "take, skip": (lambda o, a: o.take(a, [-1, 1], 0, "skip", fill_value=2), [(2, 3)]),
    "index_add, alpha": (lambda o, a, v, s: o.index_add(a, 0, [1, 1], v, s), [(2, 3), (2, 3), ()]),
    "gather_reduce": (
        lambda o, a, w: o.gather_reduce(a, [0, 1, 1], [2, 2, 0], 3, weights=w),
        [(2, 3), (3,)],
    ),
    "gather_dot": (
        lambda o, a, b: o.gather_dot(a, [0, 1, 1], b, [2, 2, 0]),
        [(2, 3), (3, 3)],
    ),
    **{
        f"gather_reduce, {reduce}": (
            lambda o, a, w, r=reduce: o.gather_reduce(
                a, [0, 1, 5, 1], [2, 2, 2, 0], 3, r, w, "skip"
            ),
            [(2, 3), (4,)],
        )
        for reduce in ("mean", "max", "prod")
    },
    "segment_reduce, min": (lambda o, a: o.segment_reduce(a, [2, 0, 2], 3, "min"), [(3, 2)]),
    "segment_reduce, mean": (lambda o, a: o.segment_reduce(a, [2, 0, 2], 3, "mean", 1), [(2, 3)]),
    "segment_softmax": (lambda o, a: o.segment_softmax(a, [2, -1, 2], 3, 0, "skip"), [(3, 2)]),
    "segment_argmax": (lambda o, a: a * o.segment_argmax(a, [2, 0, 2], 3), [(3, 2)]),
}
del CASES["index, basic"]  # a view, by PyTorch's own indexing
QUICK = ["take, fill_value", "index_add, alpha", "bags, weighted", "index_reduce, amax, True"]
# CI runs one case of each operator.
SAMPLE = {case.partition(",")[0]: case for case in CASES}.values()
every_case = pytest.mark.parametrize(
    "case",
    [
        x
        if x in QUICK
        else pytest.param(x, marks=getattr(pytest.mark, "sample" if x in SAMPLE else "sweep"))
        for x in CASES
    ],
)


def prepared(case, dtype=torch.float64):
    call, shapes = CASES[case]
    torch.manual_seed(0)
    tensors = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return (lambda *operands: call(takeput, *operands)), tensors


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ours = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "takeput":
            self.ours.append((op, args, kwargs))
        return op(*args, **kwargs)


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *operands):
        return self.function(*operands)


@pytest.mark.thinned("sample")
@every_case
def test_first_and_second_derivatives(case):
    function, tensors = prepared(case)
    batched = {"check_batched_grad": True}
    assert gradcheck(
        function, tensors, check_forward_ad=True, check_batched_forward_grad=True, **batched
    )
    assert gradgradcheck(function, tensors, check_fwd_over_rev=True, **batched)


@pytest.mark.thinned("sample")
@every_case
def test_opcheck(case):
    function, tensors = prepared(case)
    with Calls() as calls:
        function(*tensors).sum().backward()
    assert calls.ours
    for op, args, kwargs in {call[0]: call for call in calls.ours}.values():
        args = torch.utils._pytree.tree_map_only(torch.Tensor, leaf_copy, args)
        torch.library.opcheck(op, args, kwargs)
        if getattr(SCHEMAS.get(op._opname), "can_update", False):
            with torch.no_grad():
                args = torch.utils._pytree.tree_map_only(torch.Tensor, torch.clone, args)
            torch.library.opcheck(SCHEMAS[op._opname].op_in_place, args, kwargs)


def leaf_copy(tensor):
    return tensor.detach().contiguous().clone().requires_grad_(tensor.is_floating_point())


@every_case
def test_every_way_to_a_hessian_agrees(case):
    function, (first, *others) = prepared(case)

    def loss(x):
        return function(x, *others).sin().sum()

    expected = torch.autograd.functional.hessian(loss, first)
    for outer, inner in (
        (func.jacfwd, func.jacrev),
        (func.jacrev, func.jacfwd),
        (func.jacfwd,) * 2,
    ):
        assert_close(outer(inner(loss))(first), expected)


@every_case
def test_compiled_whole_with_dynamic_shapes(case):
    function, tensors = prepared(case)
    torch.compiler.reset()
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    is_old = torch.__version__ < (2, 13)  # where PyTorch's own `x[mask]` needs this setting too
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=is_old):
        results = [x(*tensors) for x in (compiled, function)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(x.sin().sum(), tensors) for x in results))


@pytest.mark.thinned("sample")
@every_case
def test_exported(case):
    function, tensors = prepared(case, torch.float32)
    tensors = [x.detach() for x in tensors]
    program = torch.export.export(Module(function), tuple(tensors))
    assert "takeput" in str(program.graph)
    saved = io.BytesIO()
    torch.export.save(program, saved)
    others = [x * 2 + 1 for x in tensors]
    assert_close(torch.export.load(saved).module()(*others), function(*others))
    model = torch.onnx.export(program, verbose=False).model_proto
    assert {node.domain for node in model.graph.node} <= {""}
    assert_close(in_onnx_runtime(model, others), function(*others))


def in_onnx_runtime(model, tensors):
    session = onnxruntime.InferenceSession(model.SerializeToString())
    feeds = {x.name: y.numpy() for x, y in zip(model.graph.input, tensors, strict=True)}
    return T(session.run(None, feeds)[0])


def test_onnx_refuses_the_indices_that_we_do():
    class Doubling(torch.nn.Module):
        def forward(self, a, i):
            return takeput.index_add(a, 1, i, takeput.take(a, i, 1, "strict"))

    function = Doubling()
    a, lengths = torch.rand(2, 3), ({0: "rows", 1: "width"}, {0: "count"})
    exported = torch.onnx.export(function, (a, T([0, 1])), dynamic_shapes=lengths, verbose=False)
    a, i = torch.rand(4, 5), T([4, 4, 0])
    assert_close(in_onnx_runtime(exported.model_proto, [a, i]), function(a, i))
    for bad in (5, -1):
        with pytest.raises(Exception, match="out of data bounds"):
            in_onnx_runtime(exported.model_proto, [a, T([bad])])


def test_a_reversal_leaves_lengths_dynamic():
    class Reversal(torch.nn.Module):
        def forward(self, x):
            return takeput.index(x, S[1:-1, ::-1])

    free = dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC)
    program = torch.export.export(Reversal(), (torch.rand(5, 3),), dynamic_shapes=[free])
    assert_close(program.module()(x := torch.rand(7, 4)), x[1:-1].flip(1))


BATCHED = {
    "take": lambda a, i, v: takeput.take(a, i, 0),
    "gather_nd": lambda a, i, v: takeput.gather_nd(a, i.reshape(2, 2)),
    "put": lambda a, i, v: takeput.put(a, i, v[:, 0], True),
    "index_reduce": lambda a, i, v: takeput.index_reduce(a, 0, i, v, "mean", False),
    "index_put": lambda a, i, v: takeput.index_put(a, S[i, 1:], v[0, 0]),
    "bag, max": lambda a, i, v: takeput.embedding_bag(a, i, i[:2].sort().values, "max"),
    "bag, mean": lambda a, i, v: takeput.embedding_bag(
        a, i.view(2, 2) - 1, None, "mean", mode="skip"
    ),
}


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("name", BATCHED)
def test_vmap_over_any_operands(name):
    torch.manual_seed(0)
    operands = torch.rand(5, 3, 3), torch.randint(3, (5, 4)), torch.rand(5, 4, 3)

    def function(*operands):
        return func.grad_and_value(lambda *xs: BATCHED[name](*xs).sin().sum())(*operands)

    for axes in ((0, 0, 0), (None, 0, None), (0, None, None), (None, None, 0)):
        given = [x[0] if axis is None else x for x, axis in zip(operands, axes, strict=True)]
        each = [
            function(*(x if axis is None else x[k] for x, axis in zip(given, axes, strict=True)))
            for k in range(5)
        ]
        assert_close(
            func.vmap(function, axes)(*given), tuple(map(torch.stack, zip(*each, strict=True)))
        )


def test_a_vmapped_call_is_one_kernel():
    a, i = torch.rand(4, 5, 3), torch.randint(3, (5, 2))
    with Calls() as calls:
        result = func.vmap(func.vmap(takeput.take), (0, None))(a, i)
    assert len(calls.ours) == 1
    assert_close(result, a.gather(2, i.expand(4, 5, 2)))
    with pytest.raises(IndexError, match="index 3 is out of range"):
        func.vmap(takeput.take)(a[0], i * 0 + 3)


def test_a_write_in_place_whose_derivative_reads_the_data():
    def loss(x):
        y = x * 2
        return takeput.index_reduce(y, 0, [0], x[1:], "prod", out=y).sum()

    assert func.grad(loss)(T([3.0, 5])).tolist() == [10, 8]


def test_a_forward_derivative():
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(T([1.0, 2]), torch.ones(2))
        assert forward_ad.unpack_dual(takeput.take(dual, [1, 0]) + dual).tangent.tolist() == [2, 2]


@pytest.mark.parametrize("factors", [[2, 0, 3], [0, 0, 3], [0, 0, 0], [0, 5, 0, 0]])
def test_products_with_zeros_to_the_third_order(factors):
    def ours(x):
        return takeput.index_reduce(x.new_ones(1), 0, [0] * len(x), x, "prod")[0]

    def theirs(x):
        return x[0] * x[1] * x[2] * (x[3] if len(x) > 3 else 1)

    for _ in range(3):
        ours, theirs = func.jacrev(ours), func.jacrev(theirs)
        assert_close(*(x(T(factors, dtype=torch.float64)) for x in (ours, theirs)))


@pytest.mark.parametrize("case", ["take, duplicates", "take, fill_value", "index_copy"])
def test_complex_data_that_is_moved(case):
    assert gradcheck(*prepared(case, torch.complex128), check_forward_ad=True)


def test_a_gradient_that_is_known_to_be_zero():
    x = torch.rand(3, requires_grad=True)
    takeput.take(x, [1, 1]).sgn().sum().backward()
    assert x.grad.tolist() == [0, 0, 0]


def test_only_what_a_derivative_reads_is_kept():
    x = torch.ones(2, 3, requires_grad=True)
    source = x * 2
    result = takeput.index_add(x, 0, T([1, 1]), source)
    source.zero_()
    result.sum().backward()
    assert (x.grad == 3).all()


TRACERS = {
    "make_fx": lambda function, *operands: make_fx(function)(*operands),
    "symbolic": lambda function, *operands: make_fx(function, tracing_mode="symbolic")(*operands),
    "pre-dispatch": lambda function, *operands: make_fx(function, pre_dispatch=True)(*operands),
    "jit": lambda function, *operands: torch.jit.trace(function, operands),
    "functionalize": lambda function, *operands: func.functionalize(function),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_traced_call_is_recorded(tracer):
    if tracer == "jit" and not hasattr(torch.jit, "trace"):
        pytest.skip("this PyTorch has no torch.jit.trace")

    def function(x, i):
        y = takeput.put_(takeput.take(x, i) + x, i[:1], 7)
        return takeput.index(y, y > 2)

    operands = T([1.0, 2, 3]), T([2, 0, 1])
    function(*operands)  # the short path now knows these calls
    traced = TRACERS[tracer](function, *operands)
    assert traced(T([0.0, 1, 4]), T([1, 0, 0])).tolist() == [7, 4]


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: takeput.segment_reduce(x, i),
        lambda x, i: takeput.segment_reduce(x, takeput.Segments.from_offsets(i)),
        lambda x, i: torch_scatter.scatter_add(x, i),
        lambda x, i: torch_scatter.gather_csr(x[:1], i),
    ],
)
def test_a_trace_does_not_freeze_a_length_that_is_read_from_data(function):
    with pytest.raises(ValueError, match="would freeze a length"):
        torch.jit.trace(function, (T([1.0, 2]), T([0, 2])))


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("count", [3, None])
def test_segments_are_made_inside_compiled_code(count):
    def function(x, i):
        grouped = takeput.Segments(i, count)
        return takeput.segment_reduce(x, grouped) + takeput.segment_reduce(x, i, count)

    torch.compiler.reset()
    compiled = torch.compile(function, backend="aot_eager", fullgraph=count is not None)
    assert compiled(T([1.0, 2, 4]), T([2, 0, 2])).tolist() == [4, 0, 10]
    assert compiled(T([1.0, 2, 4]), T([1, 1, 0])).tolist() == [8, 6, 0][: count or 2]


def test_vmap_refuses_a_batch_of_masks_even_with_equal_counts():
    with pytest.raises(RuntimeError, match="cannot batch a boolean mask"):
        torch.vmap(lambda mask: takeput.index(T([1.0, 2]), mask))(torch.eye(2, dtype=torch.bool))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_the_legacy_onnx_exporter_refuses_by_name():
    module = Module(lambda x, i: takeput.take(x, i) + x)
    with pytest.raises(Exception, match=r"takeput::take|unrecognized namespace"):
        torch.onnx.export(module, (torch.ones(2), T([1, 0])), io.BytesIO(), dynamo=False)


def test_meta_tensors_and_subclasses():
    assert takeput.take(torch.ones(2, 3, device="meta"), [0] * 5, 1).shape == (2, 5)
    with pytest.raises(ValueError, match="index has 1 entries, but source has 2"):
        takeput.index_add(*(x := torch.ones(2, device="meta"), 0, [0], x))

    class Tagged(torch.Tensor):
        pass

    result = takeput.take(T([5.0, 6]).as_subclass(Tagged), [1])
    assert (type(result), result.item()) == (Tagged, 6)
    edges = pytest.importorskip("tests.support.geometric").EdgeIndex([[0, 1], [1, 0]])
    assert takeput.take(T([5.0, 6]), edges[1]).tolist() == [6, 5]
    assert takeput.take(np.array([5.0, 6]), edges[1]).tolist() == [6, 5]


def test_autocast_promotes():
    half, ids, full = torch.zeros(2, dtype=torch.bfloat16), T([1]), T([1.001])
    with torch.autocast("cpu"):
        for result in (
            takeput.index_add(half, 0, ids, full),
            torch.ops.takeput.index_add(half, 0, ids, full),
        ):
            assert_close(result, T([0, 1.001]))
        assert takeput.index_add(half, 0, ids, full, out=half).tolist() == [0, 1]
    with pytest.raises(TypeError, match="source has type float32"):
        takeput.index_add(half, 0, ids, full)


@pytest.mark.sample
def test_the_first_call_may_be_a_compiled_one():
    script = """
import numpy as np, torch, takeput
from torch._dynamo.utils import counters
@torch.compile(backend="eager", fullgraph=True, dynamic=True)
def step(x, i): return takeput.take(x, i, 0) * 2
for n in (3, 5, 8):
    assert step(torch.arange(n * 1.0), torch.arange(n - 1)).tolist() == list(range(0, 2 * n - 2, 2))
print(counters["stats"]["unique_graphs"])
print(torch.compile(lambda x: takeput.take(x, [1]), backend="eager")(np.arange(3)))
"""
    assert run_python(script).split() == ["1", "[1]"]


@pytest.mark.sample
def test_inductor_writes_in_place():
    def step(cache, position, row):
        takeput.index_copy(cache, 0, position, row.sin(), out=cache)
        return takeput.take(cache, position - 1, 0) + 1

    operands = torch.rand(4, 3), T([2]), torch.rand(1, 3)
    copies = [x.clone() for x in operands]
    compiled = torch.compile(step, fullgraph=True)
    result, (code,) = torch._inductor.utils.run_and_get_code(compiled, *copies)
    assert_close((result, copies[0]), (step(*operands), operands[0]))
    assert ("takeput.index_copy_" in code) == (torch.__version__ >= (2, 13))


def test_the_registered_take_checks_by_default():
    a, take = torch.ones(3), torch.ops.takeput.take
    exported = torch.export.export(Module(take), (a, T([0])))
    for function in (
        take,
        torch.compile(lambda a, i: take(a, i), backend="aot_eager", fullgraph=True),
        lambda a, i: func.vmap(take, (0, None))(a[None], i),
        lambda a, i: func.grad(lambda a: take(a, i).sum())(a),
        exported.module(),
        exported.run_decompositions().module(),
        takeput.compile(exported),
    ):
        assert function(a, T([-1])).sum() == 1
        with pytest.raises(IndexError, match="index 3 is out of range"):
            function(a, T([3]))
    assert take(a, T([3]), mode="clip") == 1
    assert take(a, T([3]), 0, "fill") == 0
    assert take(a, T([3]), 0, "fill", fill_value=T(5.0)) == 5


@pytest.mark.parametrize("name", sorted(set(SCHEMAS) & set(takeput.__all__) - {"expression"}))
@pytest.mark.quick
def test_a_registered_operator_has_the_defaults_of_the_function(name):
    packet = getattr(torch.ops.takeput, name)
    arguments = getattr(packet, packet.overloads()[0])._schema.arguments
    public = inspect.signature(getattr(takeput, name)).parameters
    # A tensor can only default to None, which stands for the function's number.
    ours = {x.name: x.default_value for x in arguments if x.default_value is not None}
    ours = {x: default for x, default in ours.items() if x in public}
    assert ours == {x: public[x].default for x in ours}


def test_a_registered_segment_operator_is_deterministic_by_default():
    def asked(**options):
        with Calls() as calls:
            total = torch.ops.takeput.segment_reduce(torch.ones(3), T([0, 0, 1]), 2, **options)
        assert total.tolist() == [2, 1]
        return calls.ours[-1][2].get("deterministic", False)

    assert (asked(), asked(deterministic=False)) == (True, False)


def test_a_program_exported_by_a_release_means_what_it_meant():
    """Its first three calls clip, and none of them names its mode."""
    saved = gzip.decompress((ROOT / "tests/saved/exported-program-1.pt2.gz").read_bytes())
    module = torch.export.load(io.BytesIO(saved)).module()
    a, beyond = torch.arange(6.0).view(3, 2), T([9, -1])
    ends = [[4, 5], [0, 1]]
    assert [x.tolist() for x in module(a, beyond, T([2, 0]))] == [
        *([5, 0], ends, [5, 0], ends),
        *([[2, 4], [2, 3], [4, 6]], [[2, 3], [0, 0], [0, 1]], [[4, 6]]),
    ]
    with pytest.raises(IndexError, match="index 9 is out of range"):
        module(a, beyond, T([9, 0]))


@pytest.mark.quick
def test_released_schemas_only_gain_arguments_with_defaults():
    def described(arguments):
        return [(x.name, str(x.type), x.has_default_value(), x.default_value) for x in arguments]

    for line in (ROOT / "tests/saved/torch-schemas.txt").read_text().splitlines():
        old = torch._C.parse_schema(line)
        new = getattr(torch.ops.takeput, old.name.removeprefix("takeput::")).default._schema
        names = {x.name for x in old.arguments}
        assert described(x for x in new.arguments if x.name in names) == described(old.arguments)
        assert all(x.has_default_value() for x in new.arguments if x.name not in names)


@pytest.mark.quick
def test_operators_that_may_wait_are_kept_out_of_cuda_graphs():
    names = [*SCHEMAS, *(f"{x}_" for x in SCHEMAS if SCHEMAS[x].can_update), "true_positions"]
    for packet in (getattr(torch.ops.takeput, name) for name in names):
        for overload in packet.overloads():
            assert torch.Tag.cudagraph_unsafe in getattr(packet, overload).tags


def test_pytorchs_private_names_are_used_in_one_module():
    not_torch, of_tuples = ("self", "aten", "sys"), ("_make", "_replace")

    def private_names(source):
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.ImportFrom) and not node.level:
                parts = [*node.module.split("."), *(x.name for x in node.names)]
            elif isinstance(node, ast.Attribute) and ast.unparse(node.value) not in not_torch:
                parts = [node.attr]
            else:
                continue
            yield from (x for x in parts if x[0] == "_" and x[1] != "_" and x not in of_tuples)

    files = (ROOT / "takeput/pytorch").rglob("*.py")
    assert [x.name for x in files if any(private_names(x.read_text()))] == ["private.py"]
    # Elsewhere our own objects have private names too, so only PyTorch's modules are looked at.
    reaches_in = re.compile(r"\btorch(\.\w+)*(\.| import )_[a-zA-Z]")
    files = (x for package in ("takeput", "relay_ops") for x in (ROOT / package).rglob("*.py"))
    found = [str(x.relative_to(ROOT)) for x in files if reaches_in.search(x.read_text())]
    assert found == ["takeput/pytorch/private.py", "relay_ops/frontend/_torch/_private.py"]


@pytest.mark.sample
def test_a_force_field_trains_as_in_pytorch():
    losses, difference = force_field.train()
    assert difference < 1e-9
    assert losses[-1] < losses[0] / 10
