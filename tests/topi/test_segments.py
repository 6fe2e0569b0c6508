"""The segment operators against plain loops and PyTorch, with their ids plain and grouped."""

import pickle

import numpy as np
import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.testing import assert_close

import takeput
from takeput import Segments
from takeput.arrays import run
from tests.support import backends, levels, reference
from tests.support.levels import assert_same
from tests.support.reference import assert_same_outcome, random_indices, random_values, resolve
from topi import spec

TRIALS = 30
REDUCTIONS = {"sum": "add", "mean": "mean", "max": "max", "min": "min", "prod": "mul"}
WIDTHS = [0, 1, 3, 4, 7, 8, 17, 33, 70, 300]
IDS = np.array([2, 0, 2, 2, 0])
sample, sweep = pytest.mark.sample, pytest.mark.sweep


def cases(*rows):
    """Each row on each schedule. Kernels take long to compile, so most are left to the sweep."""
    early = {("llvm-large", 0): (), ("llvm-large", 1): sample, ("cuda-forward", 0): sample}
    return [
        pytest.param(name, *row, marks=early.get((name, k), sweep))
        for name in ("llvm-large", "cuda-forward", "llvm")
        for k, row in enumerate(rows)
    ]


@pytest.fixture
def on(request, monkeypatch):
    backends.use(request.param, monkeypatch)


def random_ids(rng, edges, count, mode):
    """Half the time, one hub has half of them."""
    ids = random_indices(rng, edges, count)
    if mode == "strict" and count and rng.random() < 0.7:
        ids %= count
    ids[rng.random(edges) < rng.choice([0, 0.5])] = count // 2
    return ids


def lengths(rng):
    return (int(rng.choice(x)) for x in ([0, 1, 9, 60, 60], [0, 1, 4, 4, 20, 20], WIDTHS))


def given(ids, count, mode, grouped):
    return Segments(ids, count, mode) if grouped else ids


def reduced(rows, places, count, reduce):
    rows = rows.astype(getattr(np, reduce)(np.ones(1, rows.dtype)).dtype)
    start = np.full((count, *rows.shape[1:]), reduce == "prod", rows.dtype)
    return reference.scatter(start, zip(zip(places), rows, strict=True), REDUCTIONS[reduce], False)


def resolved(ids, count, mode):
    return [resolve(x, count, mode) for x in ids]


def has_no_room(mode, *counts):
    """Whether these modes then raise depends on whether any element is read."""
    return mode in ("clip", "wrap") and not all(counts)


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("on", "reduce", "rank", "axis", "dtype", "mode"),
    cases(
        ("mean", 2, 0, "float32", "strict"),
        ("mean", 3, 0, "uint8", "clip"),
        ("max", 1, 0, "float32", "skip"),
        ("sum", 3, 1, "float16", "wrap"),
        ("prod", 2, -1, "int8", "raise"),
        ("min", 2, 0, "bool", "fill"),
    ),
    indirect=["on"],
)
def test_segment_reduce(on, rng, reduce, rank, axis, dtype, mode, grouped):
    for _ in range(TRIALS):
        edges, count, width = lengths(rng)
        if has_no_room(mode, count):
            continue
        rows = (rng.normal(size=(edges, *(2, width)[3 - rank :])) * 50).astype(int).astype(dtype)
        rows, ids = rows / 7 if "float" in dtype else rows, random_ids(rng, edges, count, mode)
        values = np.ascontiguousarray(np.moveaxis(rows, 0, axis))
        assert_same_outcome(
            lambda: takeput.segment_reduce(
                values, given(ids, count, mode, grouped), count, reduce, axis, mode
            ),
            lambda: np.moveaxis(reduced(rows, resolved(ids, count, mode), count, reduce), 0, axis),
        )


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("on", "reduce", "rank", "weighted", "mode"),
    cases(
        ("sum", 3, 2, "strict"),
        ("mean", 2, 1, "skip"),
        ("max", 2, 0, "fill"),
        ("prod", 1, 1, "raise"),
        ("min", 2, 2, "wrap"),
    ),
    indirect=["on"],
)
def test_gather_reduce(on, rng, reduce, rank, weighted, mode, grouped):
    """Bit for bit, as each total is summed in the order of the edges."""
    for _ in range(TRIALS):
        (edges, count, width), nodes = lengths(rng), int(rng.integers(1, 9))
        if has_no_room(mode, count):
            continue
        table = rng.normal(size=(nodes, *(3, width)[3 - rank :])).astype(np.float32)
        sources, ids = random_ids(rng, edges, nodes, mode), random_ids(rng, edges, count, mode)
        weights = rng.random((edges, *table.shape[1:])[:weighted], np.float32) if weighted else None

        def expected():
            rows, places = reference.take(table, sources, 0, mode), resolved(ids, count, mode)
            kept = zip(places, resolved(sources, nodes, mode), strict=True)
            rows = rows if weights is None else (rows.T * weights.T).T
            return reduced(rows, [None if y is None else x for x, y in kept], count, reduce)

        assert_same_outcome(
            lambda: takeput.gather_reduce(
                table, sources, given(ids, count, mode, grouped), count, reduce, weights, mode
            ),
            expected,
        )


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("on", "rank", "dtype", "mode"),
    cases((3, "float32", "skip"), (2, "float16", "strict"), (2, "int32", "raise")),
    indirect=["on"],
)
def test_gather_dot(on, rng, rank, dtype, mode, grouped):
    for _ in range(TRIALS):
        edges, count, width = lengths(rng)
        a, b = (random_values(rng, (n, *(3, width)[3 - rank :]), dtype) for n in (count, 5))
        rows, columns = random_ids(rng, edges, count, mode), random_ids(rng, edges, 5, mode)
        assert_same_outcome(
            lambda: takeput.gather_dot(a, given(rows, count, mode, grouped), b, columns, mode),
            lambda: (reference.take(a, rows, 0, mode) * reference.take(b, columns, 0, mode)).sum(
                -1, dtype
            ),
        )


@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("on", "name", "axis", "dtype"),
    cases(("argmax", 0, "float32"), ("argmin", 1, "int8")),
    indirect=["on"],
)
def test_the_first_winner(on, rng, name, axis, dtype, grouped):
    extremes = [np.nan, np.inf, -np.inf] if dtype == "float32" else [127, -128, 0]
    for _ in range(TRIALS):
        edges, count, width = lengths(rng)
        rows = rng.choice([*extremes, *range(-4, 4)], (edges, width)).astype(dtype)
        ids, expected = random_ids(rng, edges, count, "skip"), np.full((count, width), -1)
        for segment in set(ids) & set(range(count)):
            members = np.flatnonzero(ids == segment)
            expected[segment] = members[getattr(rows[members], name)(0)]
        values, segments = np.moveaxis(rows, 0, axis).copy(), given(ids, count, "skip", grouped)
        found = getattr(takeput, f"segment_{name}")(values, segments, count, axis, "skip")
        assert_same(found, np.moveaxis(expected, 0, axis))


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("grouped", [False, True])
@pytest.mark.parametrize(
    ("on", "rank", "dtype"),
    cases((2, torch.float32), (2, torch.bfloat16), (1, torch.float64)),
    indirect=["on"],
)
def test_segment_softmax(on, rng, rank, dtype, grouped):
    for _ in range(TRIALS):
        edges, count, width = lengths(rng)
        scores = rng.normal(rng.choice([0, 1e4, -1e30]), rng.choice([1, 40]), (edges, width)[:rank])
        scores[rng.random(scores.shape) < rng.choice([0, 0.3, 1])] = -np.inf
        scores, ids = torch.tensor(scores).to(dtype), random_ids(rng, edges, count, "skip")
        expected = torch.zeros_like(scores)
        for segment in range(count):
            expected[ids == segment] = scores[ids == segment].softmax(0).nan_to_num()
        found = takeput.segment_softmax(
            scores, given(ids, count, "skip", grouped), count, 0, "skip"
        )
        assert_close(found, expected, rtol=8e-3 if dtype is torch.bfloat16 else 2e-6, atol=1e-37)


def test_each_column_of_a_guarded_bfloat16_softmax_has_its_own_value():
    scores = torch.tensor([[0, 0, 0, 0], [0, 1, 2, 3], [9, 9, 9, 9]], dtype=torch.bfloat16)
    found = takeput.segment_softmax(scores, [0, 0, -1], 1, 0, "skip")
    assert_close(found, torch.cat([scores[:2].softmax(0), 0 * scores[2:]]))


def test_a_nan_or_an_infinity_spoils_only_its_own_softmax():
    scores = np.float32([[np.nan, np.inf], [0, 0], [1, 1], [2, 2], [0, 0]])
    expected = np.where(IDS[:, None] == 2, np.nan, np.float32([0.5, 0.5]))
    found = takeput.segment_softmax(scores, IDS)
    assert_same(found[:, 0], expected[:, 0])
    assert np.isnan(found[0, 1]) and (found[IDS == 0] == 0.5).all()


def test_the_vector_exp_is_right_to_the_last_place_or_so(rng):
    from tvm import te

    x = np.float32([*rng.uniform(-110, 95, 50_000), 0, np.inf, -np.inf, np.nan, 88.72, 1e30])
    exp = levels.compile_topi(lambda _, a: te.compute(a.shape, lambda i: te.exp(a[i])), [x])
    with np.errstate(over="ignore"):
        expected = np.exp(x.astype(np.float64)).astype(np.float32)
    np.testing.assert_allclose(exp(x), expected, rtol=2.5e-7, atol=2e-45)


def in_pytorch(rows, ids, count, reduce):
    """The start is NaN because PyTorch lets it tie for a max, even where it is not included."""
    index = ids.view(-1, *[1] * (rows.ndim - 1)).expand_as(rows)
    start = rows.new_full((count, *rows.shape[1:]), torch.nan if reduce in ("max", "min") else 0)
    name = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    return start.scatter_reduce(0, index, rows, name, include_self=False)


@pytest.mark.parametrize(
    ("on", "reduce", "dtype"),
    cases(
        ("max", torch.float32),
        ("mean", torch.float32),
        ("prod", torch.float32),
        ("min", torch.bfloat16),
    ),
    indirect=["on"],
)
def test_gradients_with_ties_and_zeros_are_pytorchs(on, rng, reduce, dtype):
    for _ in range(TRIALS // 3):
        (edges, count, width), nodes = lengths(rng), 6
        sources, ids = (torch.tensor(rng.integers(0, n, edges)) for n in (nodes, count + 1))
        inputs = [
            torch.tensor(rng.integers(-1, 3, shape), dtype=dtype, requires_grad=True)
            for shape in ((nodes, 2, width), (edges, 2))
        ]
        table, weights = inputs
        ends = Segments(sources, nodes), Segments(ids, count + 1)
        ours = takeput.gather_reduce(table, *ends, None, reduce, weights)
        rows = table.double()[sources] * weights.double()[..., None]
        theirs, incoming = in_pytorch(rows, ids, count + 1, reduce), torch.randn_like(ours)
        found, expected = (torch.autograd.grad(x, inputs, incoming) for x in (ours, theirs))
        assert_close(found, expected, rtol=1e-2 if dtype is torch.bfloat16 else 1e-4, atol=1e-4)


@sweep
def test_third_derivatives_with_both_ends_grouped():
    sources, ids = Segments(torch.tensor([0, 1, 1, 2, 0])), Segments(torch.tensor(IDS))

    def attention(x):
        weights = takeput.segment_softmax(takeput.gather_dot(x, ids, x, sources), ids)
        mixed = takeput.gather_reduce(x, sources, ids, weights=weights)
        return takeput.gather_reduce(mixed.sin(), ids, sources, None, "max", weights).sin().sum()

    def slope(x):
        return torch.autograd.grad(attention(x), x, create_graph=True)[0]

    x = torch.randn(3, 2, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    assert gradcheck(attention, x.requires_grad_())
    assert gradcheck(slope, x)
    assert gradgradcheck(slope, x)


@pytest.mark.parametrize("reduce", ["sum", pytest.param("max", marks=sweep)])
def test_no_row_is_written_for_an_edge(reduce):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Sizes(TorchDispatchMode):
        largest = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs)
            sizes = [x.numel() for x in torch.utils._pytree.tree_leaves(result)]
            self.largest = max([self.largest, *sizes])
            return result

    ids = torch.arange(400) % 5
    table, weights = torch.rand(5, 8).requires_grad_(), torch.rand(400).requires_grad_()
    with Sizes() as sizes:
        result = takeput.gather_reduce(table, ids.flip(0), ids, 5, reduce, weights)
        takeput.gather_dot(result, ids, table, ids).sum().backward()
    assert sizes.largest == 400


def attend(ops, x, sources, ids):
    scores = ops.segment_softmax(ops.gather_dot(x, ids, x, sources), ids, 3)
    return ops.gather_reduce(x, sources, ids, 3, "max", scores)


@pytest.mark.parametrize(
    ("compile", "target"),
    [
        (levels.compile_topi, "plain"),
        pytest.param(levels.compile_graph, "llvm", marks=sample),
        pytest.param(levels.compile_topi, "llvm", marks=sweep),
        pytest.param(levels.compile_graph, "cuda-scrambled", marks=sweep),
    ],
)
def test_topi_and_graphs_agree_with_arrays(rng, compile, target):
    arrays = rng.normal(size=(3, 6)).astype(np.float32), np.array([0, 1, 1, 2, 0]), IDS
    function = compile(attend, arrays, target)
    np.testing.assert_allclose(function(*arrays), attend(takeput, *arrays), 1e-5, 1e-7)
    with pytest.raises(IndexError, match="index 3 is out of range"):
        function(*arrays[:2], IDS + 1)


@pytest.mark.parametrize("target", ["plain", pytest.param("llvm", marks=sweep)])
def test_a_grouping_in_topi(rng, target):
    def call(topi, values, ids):
        order, offsets = topi.group(ids, 4)
        return topi.segment_reduce(values, ids, 4, "max", order=order, offsets=offsets)

    values = rng.normal(size=(5, 3)).astype(np.float32)
    found = levels.compile_topi(call, [values, IDS], target)(values, IDS)
    assert_same(found, reduced(values, IDS, 4, "max"))


@sample
def test_a_graphs_gradient_is_that_of_tensors(rng):
    from tvm import relax

    def loss(ops, *inputs):
        return relax.op.sum(attend(ops, *inputs))

    x, sources = rng.normal(size=(3, 6)).astype(np.float32), np.array([0, 1, 1, 2, 0])
    module = levels.graph(loss, [x, sources, IDS])
    module = relax.transform.Gradient("main", module["main"].params[:1])(module)
    _, (found,) = levels.compile_module(module, name="main_adjoint")(x, sources, IDS)
    leaf = torch.tensor(x, requires_grad=True)
    attend(takeput, leaf, sources, IDS).sum().backward()
    np.testing.assert_allclose(found, leaf.grad, 1e-4, 1e-6)


@pytest.mark.parametrize("kind", [np.array, torch.tensor])
def test_segments_keep_their_own_ids(kind):
    ids, values = kind(IDS), kind(np.ones((5, 2), np.float32))
    segments = Segments(ids)
    ids[:] = segments.ids[:] = segments.counts[:] = 10**9
    for same in (segments, pickle.loads(pickle.dumps(segments))):
        assert (len(same), same.num_segments, same.counts.tolist()) == (5, 3, [2, 0, 3])
        assert takeput.segment_reduce(values, same)[:, 0].tolist() == [2, 0, 3]


@pytest.mark.parametrize("dtype", ["int64", pytest.param("uint64", marks=sample)])
def test_offsets_are_found_only_for_sorted_ids_in_range(rng, dtype, monkeypatch):
    backends.use("llvm-large", monkeypatch)
    for _ in range(200):
        count, length = rng.integers(0, 700), rng.choice([0, 1, 2, 512, 513, 514, 1500])
        ids = np.sort(rng.integers(0, max(count, 1), length))
        if length and rng.random() < 0.6:
            place = rng.choice([0, length - 1, min(512, length - 1), rng.integers(length)])
            ids[place] = rng.choice([-1, 0, count, count - 1, -(2**63), 2**63 - 1])
        offsets = run(spec.sorted_offsets, (ids.astype(dtype), count), ())
        if (ids[1:] >= ids[:-1]).all() and ((ids >= 0) & (ids < count)).all():
            assert_same(offsets, np.searchsorted(ids, np.arange(count + 1)))
        else:
            assert offsets[-1] == -1


@pytest.mark.parametrize("arrange", [np.sort, np.asarray])
def test_many_ids_with_a_result_that_is_streamed(rng, arrange, monkeypatch):
    backends.use("llvm-large", monkeypatch)
    count, edges = 11_000, 40_000  # the result is recycled, and so aligned to a cache line
    ids = torch.from_numpy(arrange(np.minimum(rng.integers(5, 2 * count, edges), count - 9)))
    values = torch.from_numpy(rng.integers(-9, 9, (edges, 96)).astype("f4")).requires_grad_()
    spread, nothing = ids[:, None].expand(-1, 96), torch.full((count, 96), -torch.inf)
    expected = nothing.scatter_reduce(0, spread, values, "amax").nan_to_num(neginf=0)
    for segments in ids, Segments(ids, count):
        result = takeput.segment_reduce(values, segments, count, "max")
        assert_close(result, expected, rtol=0, atol=0)
        gradients = (torch.autograd.grad(x, values, x, True) for x in (result, expected))
        assert_close(*gradients)
    ids[-1] = count
    with pytest.raises(IndexError, match=f"index {count} "):
        takeput.segment_reduce(values, ids, count, "max")


def test_segments_from_offsets():
    offsets = np.array([0, 2, 2, 5])
    segments = Segments.from_offsets(offsets)
    offsets[:] = 99
    assert segments.ids.tolist() == [0, 0, 2, 2, 2]
    assert takeput.segment_reduce(np.arange(5.0), segments).tolist() == [1, 0, 9]
    assert Segments.from_offsets([0]).num_segments == Segments([]).num_segments == 0
    for bad in ([], [1, 2], [0, 3, 2]):
        with pytest.raises(ValueError, match="must start at 0, and never decrease"):
            Segments.from_offsets(bad)


@pytest.mark.parametrize(
    ("order", "offsets", "error"),
    [
        ([0, 1, 5, 3, 4], [0, 2, 2, 5], IndexError),
        ([0, 1, -1, 3, 4], [0, 2, 2, 5], IndexError),
        (range(5), [0, 2, 2, 6], ValueError),
        (range(5), [-1, 2, 2, 5], ValueError),
        (range(5), [0, 3, 2, 5], ValueError),
        (range(5), [0, 2, 5], ValueError),
        (range(4), [0, 2, 2, 4], ValueError),
    ],
)
def test_a_grouping_is_checked(order, offsets, error):
    operands = np.ones((5, 2), np.float32), IDS, 3, np.array(order), np.array(offsets), None
    with pytest.raises(error, match="segment_reduce"):
        run(spec.segment_reduce, operands, ("sum", 0, "strict", 0, False))


ONES = np.ones((5, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Segments([0, -1]), IndexError, "index -1 is out of range"),
        (lambda: Segments([0.5]), TypeError, "ids must have an integer type"),
        (lambda: Segments([[0]]), ValueError, "ids must be a vector"),
        (lambda: Segments([0], -1), ValueError, "cannot be negative"),
        (lambda: takeput.segment_reduce(ONES, IDS[1:]), ValueError, "there are 4 segment ids"),
        (lambda: takeput.segment_reduce(ONES, IDS / 2), TypeError, "integer type"),
        (lambda: takeput.segment_reduce(ONES, IDS, 3, "median"), ValueError, "unknown reduce"),
        (lambda: takeput.segment_reduce(ONES, IDS, axis=2), IndexError, "axis 2"),
        (lambda: takeput.segment_reduce(ONES, Segments(IDS), 4), ValueError, "num_segments=3"),
        (lambda: takeput.segment_reduce(ONES, Segments(IDS, 2, "skip")), ValueError, "'skip'"),
        (lambda: takeput.segment_softmax(IDS, IDS), TypeError, "floating type"),
        (lambda: takeput.gather_reduce(ONES, IDS[1:], IDS), ValueError, "of one length"),
        (lambda: takeput.gather_reduce(ONES, Segments(IDS), IDS), ValueError, "5 segments or rows"),
        (lambda: takeput.gather_reduce(ONES, IDS, IDS, weights=ONES.T), ValueError, "leading axes"),
        (lambda: takeput.gather_reduce(ONES, IDS, IDS, weights=2), TypeError, "must be a tensor"),
        (lambda: takeput.gather_dot(ONES, IDS, ONES.T, IDS), ValueError, "differ off axis 0"),
        (lambda: takeput.gather_dot(ONES, IDS, 1, IDS), TypeError, "b must be a tensor"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
