"""The indices and functions that a region takes in, against eager PyTorch."""

import logging
from math import inf, nan

import pytest
import torch
import torch.nn.functional as F

from takeput import runtime
from tests.support.fusion import assert_matches_eager, compiled, launches, saved_shapes
from tests.support.processes import run_python

thinned = pytest.mark.thinned("sample")
NODES, EDGES = 30, 600


def floats(*shape, dtype=torch.float32):
    return torch.randn(shape, dtype=dtype, requires_grad=True)


def ids(*shape, limit=NODES - 2):
    return torch.randint(limit, shape)


def left_to_pytorch(ours, *inputs):
    """The ATen operators that a training step runs."""
    with torch.profiler.profile() as profile:
        ours(*inputs).sum().backward()
    return {x.name.removeprefix("aten::") for x in profile.events()}


INDEXING = {"index", "index_select", "gather", "embedding", "embedding_dense_backward"}
INDEXING |= {"index_add", "index_put", "scatter_add", "scatter_reduce", "index_reduce"}


def _zeros(x):
    return torch.zeros_like(x)


def _spread(i, x):
    return i[..., None].expand(-1, -1, x.shape[-1])


# The function, the shape of `x`, and those of `i` and `j`.
INDICES = {
    "negatives": (lambda x, i, j: (x[i][:, None] * x[j]).sum(-1), (NODES, 20), (100,), (100, 6)),
    "embedding": (lambda x, i, j: F.embedding(i, x, 3).tanh().mean(1), (NODES, 20), (9, 6, 10), ()),
    "second axis": (
        lambda x, i, j: _zeros(x).index_reduce(1, j, x[:, i] * 2, "mean", include_self=False),
        (3, NODES, 20), (EDGES,), (EDGES,),
    ),
    "last axis": (
        lambda x, i, j: x.index_add(-1, j, x.index_select(-1, i).sin()),
        (20, NODES), (EDGES,), (EDGES,),
    ),
    "a graph for each batch": (
        lambda x, i, j: x.scatter_add(1, _spread(j, x), x.gather(1, _spread(i, x)).relu()),
        (3, NODES, 20), (3, 200), (3, 200),
    ),
    "each element": (
        lambda x, i, j: x.scatter_reduce(0, j, x.gather(0, i) * 2, "amax"),
        (NODES, 20), (40, 20), (40, 20),
    ),
    "two indices": (
        lambda x, i, j: x.index_put((j, i), x[i, j].exp(), accumulate=True),
        (NODES, NODES, 16), (30, 1), (1, 20),
    ),
    "two apart": (lambda x, i, j: x[i, :, j].square(), (NODES, 17, NODES), (EDGES,), (EDGES,)),
    "flattened": (
        lambda x, i, j: (x[j.flatten()].view(*j.shape, -1) - x[i, None]).norm(dim=-1),
        (NODES, 20), (100,), (100, 6),
    ),
}  # fmt: skip


@thinned
@pytest.mark.parametrize("name", INDICES)
@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_any_index(name, dynamic):
    torch.manual_seed(0)
    function, shape, *others = INDICES[name]
    ours = compiled(function, dynamic=dynamic)
    for _ in range(2):
        inputs = floats(*shape), *(ids(*x) if x else torch.tensor(0) for x in others)
        assert assert_matches_eager(function, ours, *inputs)
    assert not left_to_pytorch(ours, *inputs) & INDEXING
    inputs[1].view(-1)[-1] = NODES
    with pytest.raises((IndexError, RuntimeError)) as expected:
        function(*inputs)
    with pytest.raises(expected.type) as found:
        ours(*inputs)
    assert str(found.value) == str(expected.value)


def _gated(x):
    first, second = x.chunk(2, -1)
    return torch.cat([second.sigmoid() * first, first[:, 2:9], x[:, :5] * 2], 1)


FUNCTIONS = {
    "norms": lambda x: x / x.norm(dim=-1, keepdim=True) + x.norm(1, 1, True) * x.norm(inf, 1, True),
    "layer norm": lambda x: F.layer_norm(x, (24,), x[0].detach(), None) * x,
    "rms norm": lambda x: F.rms_norm(x, (24,)) + F.normalize(x),
    "softmax": lambda x: x.view(-1, 3, 8).softmax(-1).flatten(1),
    "softplus": lambda x: F.softplus(x * 20) + F.softplus(x, 2, 1),
    "gelu": lambda x: F.gelu(x) * F.gelu(x, approximate="tanh"),
    "elu": lambda x: F.elu(x, 0.5) + F.selu(x),
    "waves": lambda x: (x * 100).sin() + x.cos() * x.erf(),
    "logarithms": lambda x: x.abs().log() + x.square().log1p() + x.expm1() + x.abs() ** 1.7,
    "split and cat": _gated,
    "unbind and stack": lambda x: torch.stack(x.view(-1, 8, 3).unbind(-1)[::-1], -1).flatten(1),
    "transposed": lambda x: (x.view(-1, 4, 6).mT * x[:, :4, None].mT).sum(1),
}


@thinned
@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        *(pytest.param(x, marks=pytest.mark.sweep) for x in (torch.float64, torch.bfloat16)),
    ],
    ids=str,
)
def test_the_usual_functions(name, dtype):
    def layer(x, i, j):
        messages = FUNCTIONS[name](x[i] - x[j] * 0.5)
        return messages.new_zeros(NODES, messages.shape[1]).index_add(0, j, messages)

    torch.manual_seed(0)
    ours, inputs = compiled(layer), (floats(NODES, 24, dtype=dtype), ids(EDGES), ids(EDGES))
    tolerance = 0.1 if dtype is torch.bfloat16 else 1e-4
    assert assert_matches_eager(layer, ours, *inputs, tolerance=tolerance)
    with torch.no_grad(), launches() as jobs:
        ours(*inputs)
    assert len(jobs) == 1 or name == "layer norm"


def test_vector_functions_at_every_magnitude():
    def apply(x, i):
        return [f(x[i] + x[i]) for f in (torch.log, torch.log1p, torch.sin, torch.cos, F.softplus)]

    bits = torch.randint(-(2**31), 2**31, (EDGES, 20), generator=torch.Generator().manual_seed(0))
    x, i = bits.int().view(torch.float32), torch.arange(EDGES)
    x[0, :8] = torch.tensor([0, -0.0, inf, -inf, nan, 1e-42, -0.5, torch.pi / 2])
    expected = [y.float() for y in apply(x.double().masked_fill(x.abs() > 1.7e38, nan), i)]
    with launches() as jobs:
        found = compiled(apply)(x.masked_fill(x.abs() > 1.7e38, nan), i)
    assert jobs
    torch.testing.assert_close(found, expected, rtol=1e-6, atol=1e-38, equal_nan=True)


def test_fused_sums_do_not_drift():
    def totals(x, i, j):
        messages = x[i] * 2
        return _zeros(x).index_add(0, j, messages), messages.sum(0)

    i = ids(2_000_000)
    with launches() as jobs:
        by_node, whole = compiled(totals)(torch.full((NODES, 16), 500.05), i, _zeros(i))
    assert jobs and not by_node[1:].any()
    for total in by_node[0], whole:
        torch.testing.assert_close(total, torch.full((16,), 1000.1 * len(i)), rtol=1e-5, atol=0)


@pytest.mark.sample
def test_fused_sums_ignore_the_number_of_threads():
    script = """
import hashlib, torch
def totals(x, i, j):
    messages = (x[i] * x[j]).sin()
    return torch.zeros_like(x).index_add(0, j, messages), messages.sum(0)
torch.manual_seed(0)
inputs = torch.randn(500, 32), torch.randint(500, (90_000,)), torch.randint(23, (90_000,)) ** 2
ours, digests = torch.compile(totals, backend="takeput"), set()
for threads in 1, 2, 7:
    torch.set_num_threads(threads)
    digests.add(hashlib.sha256(b"".join(x.numpy().tobytes() for x in ours(*inputs))).digest())
print(len(digests))
"""
    assert run_python(script).strip() == "1"


def test_several_results_come_from_one_pass():
    def attend(x, i, j):
        products = x[i] * x[j]
        return _zeros(x).index_add(0, j, products), products.sum(1), products.sum(0)

    inputs = floats(NODES, 20).detach(), ids(EDGES), ids(EDGES)
    before = set(runtime.kernels.loaded)
    assert len(assert_matches_eager(attend, compiled(attend), *inputs)) == 1
    (key,) = (x for x in runtime.kernels.loaded.keys() - before if x.operator == "region")
    assert runtime.kernels.rules(key) == ["one pass"]


@pytest.mark.parametrize("count", [5, pytest.param(26, marks=pytest.mark.sample)])
def test_more_results_or_operands_than_the_short_path_has_room_for(count):
    def scaled(x, i):
        return tuple(x[i] * k for k in range(2, count + 2))

    inputs = floats(NODES, 20).detach(), ids(EDGES)
    assert len(assert_matches_eager(scaled, compiled(scaled), *inputs)) < count / 4


def test_a_fixed_graph_size_is_no_part_of_a_kernel(monkeypatch):
    def total(x, i, j):
        return x.index_add(0, j, x[i].tanh())

    for nodes, edges in (NODES, EDGES), (41, 700):
        inputs = floats(nodes, 20), ids(edges), ids(edges)
        assert assert_matches_eager(total, compiled(total, dynamic=False), *inputs)
        monkeypatch.setattr(runtime.kernels, "_load", None)


def test_a_lone_gather_is_ours_once_it_is_large():
    ours = compiled(lambda x, i: x[i], options=None, dynamic=True)
    for edges, is_ours in (EDGES, False), (20_000, True):
        inputs = floats(NODES, 20).detach(), ids(edges)
        assert bool(assert_matches_eager(lambda x, i: x[i], ours, *inputs)) == is_ours


@thinned
@pytest.mark.parametrize(
    "options",
    [{"mode": "sum"}, {"padding_idx": 2}, {"mode": "sum", "include_last_offset": True}],
    ids=str,
)
def test_bags(options):
    def pooled(table, i, offsets, weights):
        weights = weights if options.get("mode") else None
        return F.embedding_bag(i, table, offsets, per_sample_weights=weights, **options).tanh()

    torch.manual_seed(0)
    ours, offsets = compiled(pooled), torch.tensor([0, 0, 5, 400, EDGES])
    inputs = floats(NODES, 20), ids(EDGES), offsets, floats(EDGES)
    assert_matches_eager(pooled, ours, *inputs, tolerance=1e-4)
    assert "_embedding_bag" not in left_to_pytorch(ours, *inputs)
    offsets[0] = 1
    with pytest.raises(RuntimeError, match=r"offsets\[0\] has to be 0"):
        ours(*inputs)
    offsets[0], inputs[1][7] = 0, NODES
    with pytest.raises((IndexError, RuntimeError)) as expected:
        pooled(*inputs)
    with pytest.raises(expected.type):
        ours(*inputs)


def test_no_wide_row_is_saved_for_a_norm_of_gathered_rows():
    def score(x, i, j):
        return (x[i] - x[j]).norm(dim=-1)

    assert (EDGES, 20) not in saved_shapes(
        compiled(score), floats(NODES, 20), ids(EDGES), ids(EDGES)
    )


@pytest.mark.sample
def test_the_log_says_when_no_graph_came():
    script = """
import torch
torch.compile(lambda x: x, backend="takeput")(3)
"""
    assert "no graph" in run_python(
        f"import sys; sys.stderr = sys.stdout\n{script}", TAKEPUT_LOG_FUSION="1"
    )


def test_the_log_names_what_ends_a_region(caplog):
    with caplog.at_level(logging.INFO, "takeput.backend"), torch.no_grad():
        compiled(lambda x, i, j: (x[i] * x[j]).cumsum(1))(floats(NODES, 20), ids(EDGES), ids(EDGES))
    assert "inference: fused index, index, mul, up to cumsum" in caplog.messages
