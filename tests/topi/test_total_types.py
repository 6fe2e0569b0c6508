"""What totals share: NumPy's result types, one definition, and the mark that frees their order."""

import numpy as np
import pytest
import torch
from torch import func
from torch.utils._python_dispatch import TorchDispatchMode
from tvm import relax

import takeput
from takeput import Segments, torch_scatter
from takeput.arrays import checked
from takeput.pytorch import SCHEMAS
from tests.support import backends, levels
from tests.support.levels import assert_same
from tests.support.released import NARROW_INPUTS, narrow_totals
from topi import spec

sample, sweep = pytest.mark.sample, pytest.mark.sweep
WIDE_TOTALS = [
    *np.uint64([[[600, 4]], [[600, 3]], [[600, 3]]]),
    *np.float64([[[200, 4 / 3]], [[200, 1]], [[200, 1]]]),
]


def in_one_group(way, column, reduce, **options):
    table, rows, zeros = column[:, None], np.arange(len(column)), np.zeros(len(column), int)
    if way == "bag":
        return takeput.embedding_bag(table, rows[None], reduce=reduce, **options)
    if way == "edges":
        return takeput.gather_reduce(table, rows, zeros, 1, reduce, **options)
    segments = Segments(zeros) if way == "grouped" else zeros
    return takeput.segment_reduce(table, segments, 1, reduce, **options)


@pytest.mark.parametrize(
    "way", ["ids", "bag", pytest.param("grouped", marks=sample), pytest.param("edges", marks=sweep)]
)
@pytest.mark.parametrize(
    ("column", "reduce", "expected"),
    [
        (np.uint8([200] * 3), "sum", np.uint64(600)),
        (np.array([True] * 3), "sum", np.int64(3)),
        (np.array([1, 1, 1, 0]), "mean", np.float64(0.75)),
        (np.array([17 * 10**17] * 6), "mean", np.float64(1.7e18)),
        pytest.param(np.array([True, False]), "mean", np.float64(0.5), marks=sweep),
        pytest.param(np.int8([-100, -7]), "max", np.int8(-7), marks=sweep),
    ],
)
def test_totals_have_numpys_types(way, column, reduce, expected):
    for _ in range(2):  # the second call takes the short path
        assert_same(in_one_group(way, column, reduce), np.array([[expected]]))


@pytest.mark.parametrize(
    "reduce", ["sum", "prod", "mean", "max", "var", "std", "nansum", "nanmean", "nanmin"]
)
@pytest.mark.quick
def test_every_result_type_is_numpys(reduce):
    for dtype in [
        "bool",
        "int8",
        "uint8",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "float32",
        "float64",
    ]:
        values, ids = torch.ones(2, dtype=getattr(torch, dtype), device="meta"), [0, 0]
        found = takeput.segment_reduce(values, ids, 1, reduce).dtype
        assert str(found) == f"torch.{getattr(np, reduce)(np.ones(2, dtype)).dtype}"


def test_weights_multiply_in_the_wide_type():
    table, weights = np.int8([[100]]), np.int8([100, -3])
    assert_same(
        takeput.gather_reduce(table, [0, 0], [0, 0], 1, "prod", weights), np.array([[-3 * 10**6]])
    )


@pytest.mark.parametrize("way", ["ids", "bag"])
def test_out_has_the_results_type(way):
    column = np.uint8([200] * 3)
    for dtype in ("=u8", "=u8", ">u8"):
        out = np.zeros((1, 1), dtype)
        assert in_one_group(way, column, "sum", out=out) is out and out[0, 0] == 600
    with pytest.raises(TypeError, match="out has type uint8, but must be uint64"):
        in_one_group(way, column, "sum", out=np.zeros((1, 1), np.uint8))
    with pytest.raises(TypeError, match="there is no mean of type bool"):
        in_one_group(way, column > 0, "mean", keep_dtype=True)


def test_a_few_rows_of_a_byte_swapped_table():
    table = np.full((9, 1), 30_000, ">i2")
    assert_same(takeput.embedding_bag(table, [[0, 1]]), np.array([[60_000]]))


def under_vmap(table, ids):
    return [x[0] for x in func.vmap(lambda x: narrow_totals(takeput, x, ids))(table[None])]


def registered(table, ids):
    class Operators:
        segment_reduce = torch.ops.takeput.segment_reduce
        gather_reduce = torch.ops.takeput.gather_reduce

        @staticmethod
        def embedding_bag(table, ids, offsets, reduce):
            return torch.ops.takeput.embedding_bag(table, ids, torch.tensor(offsets), reduce)

    return narrow_totals(Operators, table, ids)


def in_a_graph(*tensors):
    module = levels.graph(lambda *x: relax.Tuple(narrow_totals(*x)), NARROW_INPUTS)
    return levels.compile_module(module)(*(x.numpy() for x in tensors))


def in_onnx(*tensors):
    import onnxruntime

    class Totals(torch.nn.Module):
        def forward(self, table, ids):
            return narrow_totals(takeput, table, ids)

    exported = torch.onnx.export(Totals().eval(), tensors, dynamo=True, verbose=False)
    session = onnxruntime.InferenceSession(exported.model_proto.SerializeToString())
    return session.run(None, {"table": tensors[0].numpy(), "ids": tensors[1].numpy()})


@pytest.mark.parametrize(
    "run", [registered, *(pytest.param(x, marks=sample) for x in (under_vmap, in_a_graph, in_onnx))]
)
def test_the_types_are_the_same_at_every_level(run):
    for total, expected in zip(run(*map(torch.tensor, NARROW_INPUTS)), WIDE_TOTALS, strict=True):
        assert_same(np.asarray(total), expected)


@pytest.mark.parametrize("ids", [[0, 0, 0], [[0, 0]] * 3])
def test_torch_scatter_keeps_pytorchs_types(ids):
    table, ids = torch.tensor(NARROW_INPUTS[0]), torch.tensor(ids)
    assert_same(torch_scatter.scatter_sum(table, ids, 0).numpy(), np.uint8([[88, 4]]))


@sample
def test_an_imported_sparse_product_keeps_pytorchs_type():
    class Product(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("matrix", torch.tensor([[1, 2], [0, 3]]).int().to_sparse())

        def forward(self, x):
            return self.matrix @ x

    x = torch.tensor([[1, 2], [3, 4]]).int()
    found = takeput.compile(torch.export.export(Product(), (x,)))(x.numpy())
    assert_same(found, np.int32([[7, 10], [9, 12]]))


def test_scatter_std_of_a_million_draws():
    draws = torch.normal(1000, 1, (10**6, 2), generator=torch.Generator().manual_seed(0))
    for ids in torch.zeros(10**6, dtype=torch.int64), torch.zeros_like(draws, dtype=torch.int64):
        found = torch_scatter.scatter_std(draws, ids, 0)
        np.testing.assert_allclose(found[0], draws.double().std(0), 1e-4)


@pytest.mark.parametrize("on", ["llvm", pytest.param("llvm-large", marks=sweep)])
@pytest.mark.parametrize(("size", "width"), [(30, 70), (300, 8), (70_000, 8), (300, 1)])
def test_a_weighted_bag_has_the_bits_of_gather_reduce(on, monkeypatch, rng, size, width):
    backends.use(on, monkeypatch)
    table, rows = rng.normal(size=(50, width)).astype("f4"), rng.integers(0, 50, 5 * size)
    weights, offsets = rng.normal(size=5 * size).astype("f4"), np.arange(6) * size
    expected = takeput.gather_reduce(table, rows, Segments.from_offsets(offsets), weights=weights)
    for bags, options in (
        ((rows, offsets, "sum", weights), {"include_last_offset": True}),
        ((rows, offsets[:-1], "sum", weights), {}),
        ((rows.reshape(5, size), None, "sum", weights.reshape(5, size)), {}),
    ):
        assert_same(takeput.embedding_bag(table, *bags, **options), expected)


class FloatSums(TorchDispatchMode):
    """Notes, for each of our writes that adds floats, whether it is marked as a total."""

    def __init__(self):
        super().__init__()
        self.marks = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "takeput":
            schema = SCHEMAS[op.overloadpacket.__name__]
            plan = checked(schema.operator, *schema.split(args)).plan
            is_sum = isinstance(plan, spec.Write) and plan.reduction in ("add", "mean")
            if is_sum and spec.is_float(plan.data.dtype):
                self.marks.add(plan.is_total)
        return op(*args, **kwargs or {})


def marks_of(call):
    """Meta tensors need no kernel."""
    x, ids = torch.ones(4, 4, device="meta"), torch.zeros(4, 4, dtype=torch.int64, device="meta")
    with FloatSums() as sums:
        call(x.requires_grad_(), ids)
    return sums.marks


GATHERS = {
    "take": lambda x, ids: takeput.take(x, ids, 0),
    "take_along_axis": lambda x, ids: takeput.take_along_axis(x, ids, 0),
    "gather_nd": lambda x, ids: takeput.gather_nd(x, ids[:, :2]),
    "index": lambda x, ids: takeput.index(x, ids),
    "bag": lambda x, ids: takeput.embedding_bag(x, ids),
    "bag, max": lambda x, ids: takeput.embedding_bag(x, ids, reduce="max"),
}
TOTALS = {
    "sum": lambda x, ids: torch_scatter.scatter_sum(x, ids, 0, None, 2),
    "mean": lambda x, ids: torch_scatter.scatter_mean(x, ids, 0, None, 2),
    "std": lambda x, ids: torch_scatter.scatter_std(x, ids, 0, None, 2),
    "std of slices": lambda x, ids: torch_scatter.scatter_std(x, ids[0], 0, None, 2),
    "softmax": lambda x, ids: torch_scatter.scatter_softmax(x, ids, 0, 2).sum().backward(),
    "vmap": lambda x, ids: func.vmap(takeput.segment_reduce, (0, 0, None))(x, ids, 2),
    "vmap, softmax": lambda x, ids: func.vmap(takeput.segment_softmax, (0, 0, None))(x, ids, 2),
    "vmap, bags": lambda x, ids: func.vmap(takeput.embedding_bag, (None, 0))(x, ids[None]),
}
WRITES = {
    "put": lambda x, ids: takeput.put(x, ids, x, True),
    "index_add": lambda x, ids: takeput.index_add(x, 0, ids[0], x),
    "index_reduce": lambda x, ids: takeput.index_reduce(x, 0, ids[0], x, "mean"),
    "index_put": lambda x, ids: takeput.index_put(x, ids[0], x, True),
    "scatter_elements": lambda x, ids: takeput.scatter_elements(x, ids, x, 0, "add"),
    "vmap": lambda x, ids: func.vmap(lambda a, i: takeput.index_add(a, 0, i, a))(x, ids),
}


@pytest.mark.parametrize("name", GATHERS)
@pytest.mark.quick
def test_the_gradient_of_a_gather_is_a_total(name):
    assert marks_of(lambda *operands: GATHERS[name](*operands).sum().backward()) == {True}


@pytest.mark.parametrize("name", TOTALS)
@pytest.mark.quick
def test_a_composed_reduction_is_a_total(name):
    assert marks_of(TOTALS[name]) == {True}


@pytest.mark.parametrize("name", WRITES)
@pytest.mark.quick
def test_a_users_write_is_the_plain_loop(name):
    assert marks_of(WRITES[name]) == {False}
