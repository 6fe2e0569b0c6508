"""`takeput.torch_scatter` against loops that state torch_scatter's conventions."""

import inspect
import itertools
import math

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from takeput import torch_scatter as ts
from tests.support.processes import run_python

T, sample, sweep = torch.tensor, pytest.mark.sample, pytest.mark.sweep
TRIALS = 8
REDUCTIONS = ["sum", "add", "mean", "min", "max"]
# The shapes of src and of its index, in units that each trial scales; and dim.
LAYOUTS = {
    "rows": ((3, 1), (3,), 0),
    "columns": ((1, 3), (3,), -1),
    "elements": ((1, 3), (1, 3), 1),
    "batches": ((1, 3, 2), (1, 3), 1),
}


def cases(layouts, reductions):
    early = {
        ("rows", "sum"): (),
        ("rows", "max"): (),
        ("batches", "mean"): sample,
        ("batches", "max"): sample,
    }
    pairs = itertools.product(layouts, reductions)
    return [pytest.param(*pair, marks=early.get(pair, sweep)) for pair in pairs]


def swept(*layouts):
    return [pytest.param(layout, marks=sweep) for layout in layouts]


def random_case(rng, layout):
    (shape, index_shape, dim), unit = LAYOUTS[layout], int(rng.integers(2, 4))
    src = T(rng.integers(-3, 4, [x * unit for x in shape]), dtype=torch.float64)
    index = T(rng.choice([0, 1, 3], [x * unit for x in index_shape]))
    return src.requires_grad_(), index, dim


def by_loops(src, index, dim, count, function):
    """`function` of each segment's members, their positions and the segment's own place."""
    index, shape = ts.utils.broadcast(index, src, dim), list(src.shape)
    shape[dim] = count
    results = []
    for place in np.ndindex(*shape):
        line = list(place)
        line[dim] = slice(None)
        positions = (index[tuple(line)] == place[dim]).nonzero().flatten()
        results.append(function(src[tuple(line)][positions], positions, place))
    return torch.stack(results).view(shape)


def expected(src, index, dim, count, reduce, out=None):
    def winner(members, positions, place):
        sign = 1 if reduce == "max" else -1
        best, found = -math.inf if out is None else sign * out[place], T(src.shape[dim])
        for member, position in zip(members, positions, strict=True):
            best, found = (sign * member, position) if sign * member > best else (best, found)
        return found

    def value(members, positions, place):
        start = src.new_tensor(reduce == "mul") if out is None else out[place]
        if reduce in ("min", "max"):
            chosen = members[positions == winner(members, positions, place)]
            return chosen[0] if len(chosen) else start
        if reduce == "mul":
            return start * members.prod()
        return (start + members.sum()) / (max(len(members), 1) if reduce == "mean" else 1)

    values = by_loops(src, index, dim, count, value)
    return (
        (values, by_loops(src, index, dim, count, winner)) if reduce in ("min", "max") else values
    )


def assert_agree(found, wanted, src):
    """In their values, their positions and their gradients."""
    assert_close(found, wanted)
    found, wanted = (x[0] if isinstance(x, tuple) else x for x in (found, wanted))
    incoming = torch.randn_like(found)
    slopes = (torch.autograd.grad(x + 0 * src.sum(), src, incoming) for x in (found, wanted))
    assert_close(*slopes)


@pytest.mark.parametrize(("layout", "reduce"), cases(LAYOUTS, [*REDUCTIONS, "mul"]))
def test_scatter(rng, reduce, layout):
    function = getattr(ts, f"scatter_{reduce}")
    for _ in range(TRIALS):
        src, index, dim = random_case(rng, layout)
        wanted = expected(src, index, dim, int(index.max()) + 1, reduce)
        assert_agree(function(src, index, dim), wanted, src)
        values = ts.scatter(src, index, dim, dim_size=5, reduce=reduce)
        wanted = expected(src, index, dim, 5, reduce)
        assert_agree(values, wanted[0] if reduce in ("min", "max") else wanted, src)
        out = T(rng.integers(-2, 3, values.shape), dtype=src.dtype)
        wanted = expected(src, index, dim, 5, reduce, out.clone())
        found = function(src, index, dim, out)
        assert (found[0] if isinstance(found, tuple) else found) is out
        assert_agree(found, wanted, src)


@pytest.mark.parametrize(("layout", "reduce"), cases(["rows", "elements", "batches"], REDUCTIONS))
def test_coo_and_csr(rng, reduce, layout):
    coo, csr = (getattr(ts, f"segment_{reduce}_{form}") for form in ("coo", "csr"))
    for _ in range(TRIALS):
        src, index, dim = random_case(rng, layout)
        index = index.sort().values
        indptr = (index[..., None] < torch.arange(6)).sum(-2)
        assert_agree(coo(src, index, dim_size=5), expected(src, index, dim, 5, reduce), src)
        assert_agree(csr(src, indptr), expected(src, index, dim, 5, reduce), src)
        # These pointers leave out the first segment and the last that has members.
        inner = expected(src, index - 1, dim, 2, reduce)
        assert_agree(csr(src, indptr[..., 1:4]), inner, src)
        values = ts.segment_coo(src, index, None, 5, reduce)
        out = torch.full_like(values, 9)
        assert ts.segment_csr(src, indptr, out, reduce) is out
        assert_close(out, values)


@pytest.mark.parametrize("layout", ["rows", *swept("elements", "batches")])
def test_gathers(rng, layout):
    for _ in range(TRIALS):
        src, index, dim = random_case(rng, layout)
        index, full = index.sort().values, src
        src = src.detach().narrow(dim, 0, 4).clone().requires_grad_()
        indptr = (index[..., None] < torch.arange(5)).sum(-2)
        wanted = lambda: src.gather(dim, ts.utils.broadcast(index, full, dim))  # noqa: E731
        for function, where in ((ts.gather_coo, index), (ts.gather_csr, indptr)):
            assert_agree(function(src, where), wanted(), src)
            out = torch.empty_like(full)
            assert function(src, where, out) is out
            assert_close(out, wanted())


@pytest.mark.parametrize(
    "layout", [pytest.param("rows", marks=sample), *swept("columns", "elements", "batches")]
)
def test_composites(rng, layout):
    for _ in range(TRIALS):
        src, index, dim = random_case(rng, layout)
        src = (src.detach() + T(rng.random(src.shape)) + 800).requires_grad_()

        def each(function):
            return by_loops(src, index, dim, 5, lambda x, *_: function(x) if len(x) else x.sum())

        def logarithms():
            totals = each(lambda x: x.logsumexp(0))
            return src - totals.gather(dim, ts.utils.broadcast(index, src, dim))

        totals = ts.scatter_logsumexp(src, index, dim, dim_size=5)
        assert_agree(totals, each(lambda x: x.logsumexp(0)), src)
        assert_agree(ts.scatter_log_softmax(src, index, dim), logarithms(), src)
        assert_agree(ts.scatter_softmax(src, index, dim), logarithms().exp(), src)
        for unbiased in (True, False):
            wanted = each(lambda x: x.std(correction=int(unbiased and len(x) > 1)))
            found = ts.scatter_std(src, index, dim, None, 5, unbiased)
            assert_close(found, wanted, rtol=1e-6, atol=0)


@sample
def test_conventions_at_the_edges():
    inf, index = math.inf, T([0, 0, 1, 2])
    values, positions = ts.scatter_max(T([math.nan, 1, -inf, math.nan]), index, dim_size=4)
    assert (values.tolist(), positions.tolist()) == ([1, 0, 0, 0], [1, 4, 4, 4])
    integers = T([-3, 0, 5, 7])
    assert ts.scatter_mean(integers, index).tolist() == [-2, 5, 7]
    assert ts.segment_mean_coo(integers, index).tolist() == [-1, 5, 7]
    assert ts.scatter_logsumexp(T([-inf, 2, -inf, 3]), index, dim_size=4).tolist() == [
        2,
        -inf,
        3,
        0,
    ]
    out = T([2.0, 5, 3, 7])
    assert ts.scatter_logsumexp(T([-inf, 2, -inf, 3]), index, out=out) is out
    assert_close(out[[0, 2, 3]], T([2 + math.log(2), 3 + math.log(2), 7]))
    out = T([9.0, 9, 9, 9])
    assert ts.gather_csr(T([1.0, 2]), T([1, 2, 3]), out).tolist() == [9, 1, 2, 9]
    shared = ts.segment_csr(T([[1.0, 2, 3], [4, 5, 6]]), T([[0, 1, 3]]))
    assert shared.tolist() == [[1, 5], [4, 11]]


@pytest.mark.parametrize(
    ("src", "index", "out", "wanted", "slopes"),
    [
        ([-math.inf, 2, -math.inf], [0, 1, 0], None, [-math.inf, 2, 0], [0, 1, 0]),
        ([math.inf, 2, 1], [0, 1, 0], None, [math.inf, 2, 0], [0, 1, 0]),
        ([1.0], [1], [-7.0, 1, 3], [-7, 1 + math.log(2), 3], [0.5]),
        ([-100.0, -math.inf], [0, 1], [2.0, 5, -math.inf], [2, 5, -math.inf], [0, 0]),
    ],
)
def test_logsumexp_at_the_extremes(src, index, out, wanted, slopes):
    src = T(src, requires_grad=True)
    found = ts.scatter_logsumexp(src, T(index), out=out and T(out), dim_size=3)
    assert_close(found, T(wanted))
    assert_close(torch.autograd.grad(found.sum(), src)[0], T(slopes, dtype=src.dtype))


def test_a_log_softmax_of_only_minus_infinity_in_half_precision():
    src = T([-math.inf, 2], dtype=torch.float16)
    assert ts.scatter_log_softmax(src, T([0, 1])).tolist() == [-math.inf, 0]


class Calling(torch.nn.Module):
    def __init__(self, name):
        super().__init__()
        self.name = name

    def forward(self, x, src, index):
        function, count = getattr(ts, self.name), x.shape[0]
        if self.name.endswith("csr"):
            return function(src, (index[:, None] < torch.arange(count + 1)).sum(0))
        along = {} if self.name.endswith("coo") else {"dim": 0}
        return function(src, index, dim_size=count, **along)


TRACED = [x for x in ts.__all__ if not x.startswith("gather") and "add_" not in x]


@pytest.mark.parametrize(
    "name",
    [pytest.param(x, marks=() if x in ("scatter_min", "scatter_add") else sample) for x in TRACED],
)
def test_tracing_with_lengths_that_vary(name):
    def inputs(count, length):
        src = torch.randn(length, 3, dtype=torch.float64)
        src[0, 0] = math.nan
        return torch.empty(count), src, torch.randint(count, (length,)).sort().values

    module, varies = Calling(name), {0: torch.export.Dim.DYNAMIC}
    exported = torch.export.export(module, inputs(4, 9), dynamic_shapes=[varies] * 3).module()
    torch.compiler.reset()
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="aot_eager")
    compiled(*inputs(4, 9))
    with torch.compiler.set_stance("fail_on_recompile"):
        for traced in exported, compiled:
            arguments = inputs(7, 20)
            assert_close(traced(*arguments), module(*arguments), equal_nan=True)


@sample
def test_traced_pointers_are_still_checked():
    compiled = torch.compile(ts.segment_csr, fullgraph=True, backend="aot_eager")
    with pytest.raises(RuntimeError, match="indptr must never decrease"):
        compiled(torch.ones(3), T([0, 2, 1]))


@sweep
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_no_elements(reduce):
    src, index = torch.rand(0, 2, dtype=torch.float64, requires_grad=True), torch.arange(0)
    for size, indptr in ((None, index), (3, T([0, 0, 0, 0]))):
        for result in (
            ts.scatter(src, index, 0, dim_size=size, reduce=reduce),
            ts.segment_coo(src, index, dim_size=size, reduce=reduce),
            ts.segment_csr(src, indptr, reduce=reduce),
        ):
            assert result.tolist() == [[0, 0]] * (size or 0)
            assert torch.autograd.grad(result.sum(), src)[0].shape == src.shape
    assert ts.gather_coo(src, index).shape == ts.gather_csr(src, index).shape == src.shape


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: ts.scatter(x, T([0, -1]), 0, dim_size=2), IndexError),
        (lambda x: ts.scatter(x, T([0, 2]), 0, dim_size=2), IndexError),
        (lambda x: ts.scatter(x, T([0, 1]), 2), IndexError),
        (lambda x: ts.scatter(x, T([0, 1]), 0, reduce="prod"), ValueError),
        (lambda x: ts.scatter(x, T([0, 1]), 0, x.new_zeros(2, 4)), ValueError),
        (lambda x: ts.segment_csr(x, T([0, 3])), ValueError),
        (lambda x: ts.segment_csr(x, T([0, 2, 1])), ValueError),
        (lambda x: ts.gather_csr(x, T([0, 2])), ValueError),
        (lambda x: ts.scatter_softmax(x.long(), T([0, 1]), 0), ValueError),
    ],
)
def test_bad_input(call, error):
    with pytest.raises(error):
        call(torch.ones(2, 3, dtype=torch.float64))


@pytest.mark.quick
def test_the_names_and_arguments():
    def arguments(name):
        return " ".join(inspect.signature(getattr(ts, name)).parameters)

    assert len(ts.__all__) == 25
    assert all(getattr(ts, name).__name__ == name for name in ts.__all__)
    assert arguments("scatter_max") == "src index dim out dim_size"
    assert arguments("segment_max_coo") == "src index out dim_size"
    assert arguments("segment_csr") == "src indptr out reduce"
    assert arguments("scatter_log_softmax") == "src index dim eps dim_size"


@sample
def test_it_stands_in_for_the_package_in_pyg():
    script = """
import sys, takeput.torch_scatter; sys.modules["torch_scatter"] = takeput.torch_scatter
import tests.support.geometric, torch, torch_geometric
from torch_scatter import scatter
from torch_scatter.composite import scatter_std
from torch_scatter.utils import broadcast
assert torch_geometric.typing.WITH_TORCH_SCATTER and callable(scatter)
print(torch_geometric.utils.segment(torch.arange(4.0), torch.tensor([0, 1, 4])).tolist())
"""
    assert run_python(script).strip() == "[0.0, 6.0]"
