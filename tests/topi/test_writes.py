"""Writes: their small cases, their refusals, and what they promise at scale."""

import tracemalloc

import numpy as np
import pytest
from ml_dtypes import bfloat16
from tvm import relax

import takeput
from tests.support import reference
from tests.support.levels import (
    assert_same,
    compile_graph,
    compile_module,
    compile_topi,
    graph,
    scheduled_rules,
)
from tests.support.processes import run_python

r, A = np.arange, np.array


def on_arrays(call, arrays, target, symbolic):
    return lambda *given: call(takeput, *given)


EVERYWHERE = pytest.mark.parametrize(
    ("level", "target", "symbolic"),
    [
        (on_arrays, None, None),
        (compile_topi, "plain", True),
        (compile_topi, "llvm", False),
        (compile_graph, "plain", False),
        (compile_graph, "llvm", True),
        (compile_graph, "cuda-scrambled", False),
    ],
)
CASES = {
    "put": (
        lambda o, *x: o.put(*x),
        [A([[4, 3, 5], [6, 7, 8]]), A([1, 3]), A([9, 10])],
        [[4, 9, 5], [10, 7, 8]],
    ),
    "put, accumulating": (
        lambda o, *x: o.put(*x, accumulate=True),
        [np.ones((2, 2), int), A([[0, 1], [0, 1]]), A([1, 2, 3, 4])],
        [[5, 7], [1, 1]],
    ),
    "put one value": (lambda o, *x: o.put(*x, 7, mode="clip"), [r(4), A([-3, 9])], [7, 1, 2, 7]),
    "put into 0-d": (lambda o, *x: o.put(*x, True), [A(1), A([0, -1]), A([2, 3])], 6),
    "put into nothing": (lambda o, *x: o.put(*x, 1, mode="wrap"), [r(0), A([0])], IndexError),
    "put past the end": (lambda o, *x: o.put(*x, 1), [r(3), A([0, 99])], IndexError),
    "index_add, 0-d": (lambda o, a, i, s: o.index_add(a, 0, i, s, 2), [A(1), A(0), A(5)], 11),
    "index_copy, nothing": (
        lambda o, a, i, s: o.index_copy(a, 0, i, s),
        [r(2), r(0), r(0)],
        [0, 1],
    ),
    "index_fill": (
        lambda o, a, i: o.index_fill(a, -1, i, 0),
        [np.ones((2, 2), int), A(1)],
        [[1, 0], [1, 0]],
    ),
    "index_reduce": (
        lambda o, a, i, s: o.index_reduce(a, 0, i, s, "mean", False),
        [A([9.0, 9.0]), A([0, 0]), A([1.0, 2.0])],
        [1.5, 9.0],
    ),
    "index_put a row": (
        lambda o, a, i, v: o.index_put(a, i, v),
        [np.zeros((3, 2), int), A([0, 2]), A([1, 2])],
        [[1, 2], [0, 0], [1, 2]],
    ),
    "scatter_elements, smaller indices": (
        lambda o, *x: o.scatter_elements(*x, axis=2),
        [np.zeros((2, 3, 4), int), A([[[3, 0], [1, 1]]]), A([[[1, 2], [3, 4]]])],
        [[[2, 0, 0, 1], [0, 4, 0, 0], [0] * 4], [[0] * 4] * 3],
    ),
    "max with NaN": (
        lambda o, *x: o.scatter_elements(*x, reduction="max"),
        [A([np.nan, 0.0]), A([0, 1, 1]), A([1.0, np.nan, 5.0])],
        [np.nan, np.nan],
    ),
    "mul, dropping": (
        lambda o, *x: o.scatter_elements(*x, reduction="mul", mode="fill"),
        [A([2, 3]), A([1, 2, -2]), A([5, 6, 7])],
        [14, 15],
    ),
    "sums wrap": (
        lambda o, *x: o.put(*x, 100, True),
        [A([100], np.int8), A([0])],
        A([-56], np.int8),
    ),
    "booleans": (
        lambda o, *x: o.put(*x, True),
        [A([False, True]), A([0, 1]), A([True, False])],
        [True, True],
    ),
}


@pytest.mark.thinned("sample")
@EVERYWHERE
@pytest.mark.parametrize("case", CASES)
def test_cases(case, level, target, symbolic):
    call, arrays, expected = CASES[case]
    run = level(call, arrays, target, symbolic)
    if expected is IndexError:
        with pytest.raises(IndexError, match="put: index"):
            run(*arrays)
    else:
        assert_same(run(*arrays), A(expected))


def test_scatter_nd_in_a_graph():
    arrays = np.zeros((2, 2, 2), int), A([[1, -1], [1, 1]]), A([[1, 2], [3, 4]])
    result = compile_graph(lambda o, *x: o.scatter_nd(*x, "add"), arrays)(*arrays)
    assert_same(result, A([[[0, 0], [0, 0]], [[0, 0], [4, 6]]]))


def test_put_in_place_lands_in_a_views_order():
    base = r(6).reshape(2, 3)
    assert takeput.put_(base.T, [1, 2], [10, 20]).base is base.base
    assert_same(base, A([[0, 20, 2], [10, 4, 5]]))


@pytest.mark.parametrize(("bins", "count"), [(3, 2), (16, 100_000), (1_000_000, 100_000)])
def test_a_write_that_raises_changes_nothing(bins, count, rng):
    a, other, indices = r(float(bins)), np.zeros(bins), rng.integers(0, bins, count)
    indices[-1] = 99 * bins
    for out in (a, other):
        with pytest.raises(IndexError, match=f"put: index {99 * bins} .* length {bins}"):
            takeput.put(a, indices, np.ones(count), True, out=out)
    assert_same(a, r(float(bins)))
    assert not other.any()


def test_a_million_ones(rng):
    indices = rng.integers(0, 16, 1_000_000)
    for _ in range(5):
        assert_same(takeput.put_(np.zeros(16, int), indices, 1, True), np.bincount(indices))


@pytest.mark.parametrize("skip", [0, 1])
def test_rows_replaced_in_bulk(skip, rng):
    a = np.zeros((90_000, 49), np.float32)[:, skip : 48 + skip]  # only some rows are aligned
    index, source = rng.integers(-9, 90_009, 60_000), rng.random((60_000, 48), np.float32)
    expected = np.zeros_like(a)
    expected[index[index < len(a)]] = source[index < len(a)]
    assert_same(takeput.index_copy(a, 0, index, source, "fill", out=a), expected)


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("mode", ["raise", "fill"])
@pytest.mark.parametrize("view", [np.s_[:, :40], np.s_[::-1, :40], np.s_[:, ::2]])
@pytest.mark.parametrize("order", [np.asarray, np.sort, lambda x: np.sort(x) // 30_000])
def test_rows_updated_many_times(order, view, mode, rng):
    whole = rng.standard_normal((60_000, 80), np.float32)
    a, expected = whole[view], whole.copy()
    low = -60_000 if order is np.asarray else 0
    index = order(rng.integers(low, 70_000 if mode == "fill" else 60_000, 90_001))
    source = rng.standard_normal((len(index), 40), np.float32)
    np.add.at(expected[view], index[index < len(a)], source[index < len(a)])
    takeput.index_add(a, 0, index, source, mode=mode, out=a)
    assert_same(whole, expected)


@pytest.mark.parametrize("target", ["plain", "llvm", "cuda-forward"])
@pytest.mark.parametrize("symbolic", [False, True])
@pytest.mark.parametrize("count", [2, 5])  # fewer updates than rows, and more
def test_a_mean_leaves_the_columns_beyond_its_indices(count, symbolic, target):
    a, indices = np.full((3, 4), 6.0), np.ones((count, 1), int)
    module = graph(
        lambda ops, a, i, v: ops.scatter_elements(a, i, v, 0, "mean"),
        arrays := [a, indices, np.zeros((count, 1))],
        symbolic,
    )
    expected = a.copy()
    expected[1, 0] = 6 / (count + 1)
    assert_same(compile_module(module, target)(*arrays), expected)


@pytest.mark.parametrize("reduction", ["update", "add", "mean"])
def test_an_index_that_is_expanded_along_its_rows(backend, reduction, rng):
    a, updates = (rng.integers(0, 9, (rows, 20)).astype(float) for rows in (5, 30))
    index = np.broadcast_to(rng.integers(0, 4, (30, 1)), updates.shape)
    writes = [((index[at], at[1]), updates[at]) for at in np.ndindex(index.shape)]
    expected = reference.scatter(a, writes, reduction)
    assert_same(takeput.scatter_elements(a, index, updates, 0, reduction), expected)


@pytest.mark.parametrize("dtype", ["f2", "f4", bfloat16])
def test_a_mean_keeps_the_bits_of_other_rows(dtype):
    a = np.full(3, np.inf, dtype)
    bits = a.view(f"u{a.itemsize}")
    bits += 1  # signalling NaNs, which any arithmetic would quiet
    result = takeput.index_reduce(a, 0, np.zeros(5, int), np.ones(5, dtype), "mean")
    assert result[1:].tobytes() == a[1:].tobytes()


@pytest.mark.parametrize("dtype", [bool, bfloat16])
@pytest.mark.parametrize(("reduce", "own", "given"), [("amax", 1, 0), ("amin", 0, 1)])
def test_reducing_without_self_in_rarer_types(reduce, own, given, dtype):
    a, source = np.full((2, 70), own, dtype), np.full((1, 70), given, dtype)
    assert_same(takeput.index_reduce(a, 0, [1], source, reduce, False), A([a[0], source[0]]))


@pytest.mark.parametrize("backend", ["llvm-large"], indirect=True)
def test_bfloat16_scratch_between_two_operators(backend, rng):
    def model(ops, a, index, table):
        return ops.take(ops.put(a, index, ops.take(table, index, mode="wrap"), True), index)

    table, index = r(5).astype(bfloat16), rng.permutation(3000).reshape(-1, 3)
    arrays = [np.zeros(3000, bfloat16), index, table]
    assert_same(compile_topi(model, arrays)(*arrays), table[index % 5])


THREAD_SCRIPT = """
import numpy as np, pathlib, takeput
rng = np.random.default_rng(0)
for shape in (400_000,), (3_000, 50), (45_000, 50):  # the last is grouped by destination
    for index in rng.zipf(1.3, 60_000) % shape[0], np.sort(rng.integers(0, 700, 60_000)):
        a, source = (rng.standard_normal(s, np.float32) for s in (shape, index.shape + shape[1:]))
        summed, copied = a.copy(), a.copy()
        np.add.at(summed, index, source)
        copied[index] = source
        assert takeput.index_add(a, 0, index, source).tobytes() == summed.tobytes()
        assert takeput.index_copy(a, 0, index, source).tobytes() == copied.tobytes()
names = [x.read_text().strip() for x in pathlib.Path("/proc/self/task").glob("*/comm")]
print(1 + names.count("takeput"))
"""


@pytest.mark.parametrize("threads", ["1", "2", "5"])
def test_same_bits_at_any_thread_count(threads):
    assert run_python(THREAD_SCRIPT, TVM_NUM_THREADS=threads).strip() == threads


@pytest.mark.parametrize("name", ["index_add", "index_copy", "index_reduce"])
@pytest.mark.parametrize(
    ("axis", "index", "source", "error", "message"),
    [
        (0, A([[0]]), np.zeros((1, 3)), ValueError, r"rank 0 or 1, not shape \(1, 1\)"),
        (0, A([0.0]), np.zeros((1, 3)), TypeError, "integer type, not float64"),
        (
            0,
            A([0]),
            np.zeros((1, 3)),
            TypeError,
            "source has type float64, but must be float32",
        ),
        (1, A([0]), np.zeros(2), IndexError, r"source of shape \(2,\) has no axis 1"),
        (2, A([0]), np.zeros((1, 3)), IndexError, "axis 2 is out of range for rank 2"),
        (
            0,
            A([0]),
            np.zeros((2, 3)),
            ValueError,
            "index has 1 entries, but source has 2 on axis 0",
        ),
        (
            0,
            A([0]),
            np.zeros((1, 4)),
            ValueError,
            r"source \(1, 4\) and a \(2, 3\) differ off axis 0",
        ),
    ],
)
@pytest.mark.parametrize("level", [on_arrays, compile_topi, compile_graph])
@pytest.mark.quick
def test_index_family_refusals(level, name, axis, index, source, error, message):
    def call(ops, a, index, source):
        return getattr(ops, name)(a, axis, index, source, *["prod"] * (name == "index_reduce"))

    arrays = np.zeros((2, 3), "f4" if "must be float32" in message else "f8"), index, source
    with pytest.raises(error, match=f"{name}: .*{message}"):
        level(call, arrays, "llvm", False)(*arrays)


@pytest.mark.parametrize("target", ["plain", "llvm", "cuda-forward"])
def test_symbolic_lengths_are_checked_when_run(target):
    arrays = np.zeros((2, 3)), A([0]), np.zeros((1, 3))
    run = compile_topi(lambda o, a, i, s: o.index_add(a, 0, i, s), arrays, target, True)
    with pytest.raises(ValueError, match=r"differ off axis 0 \(2, not 3\)"):
        run(*arrays[:2], np.zeros((1, 2)))


def test_out_may_not_overlap():
    memory = np.zeros(8, np.int64)
    a, index, source = np.ones(4, np.int64), A([0, 1]), A([1, 2])
    twice = np.lib.stride_tricks.as_strided(memory, (4,), (0,))
    for message, call in {
        "out overlaps itself": lambda: takeput.index_add(a, 0, index, source, out=twice),
        "out overlaps index": lambda: takeput.index_add(a, 0, memory[:2], source, out=memory[1:5]),
        "out overlaps source": lambda: takeput.index_copy(a, 0, index, memory[:2], out=memory[1:5]),
        "out overlaps a": lambda: takeput.index_copy(memory[:4], 0, index, source, out=memory[1:5]),
        "take: out overlaps a": lambda: takeput.take(a[None], [3, 2, 1, 0], axis=1, out=a[None]),
        r"shape \(8,\), but must have \(4,\)": lambda: takeput.put(a, [0], 1, out=memory),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
    assert not memory.any()
    takeput.index_copy(memory[::2], 0, index, memory[1:4:2] + 5, out=memory[::2])
    takeput.index_add(
        memory[1::2], 0, index, memory[:4:2], out=memory[1::2]
    )  # interleaved, not shared
    assert_same(memory, A([5, 5, 5, 5, 0, 0, 0, 0]))


@pytest.mark.parametrize("reduce", ["amax", "mean"])
def test_in_place_touches_only_its_rows(reduce):
    script = f"""
import numpy as np, resource, takeput
def write(a): takeput.index_reduce(a, 0, [1, len(a) - 1], np.ones((2, 4), "f4"), "{reduce}", out=a)
write(np.zeros((9, 4), "f4"))
a, before = np.zeros((100_000_000, 4), "f4"), resource.getrusage(0).ru_maxrss
write(a)
print(a[-1, 0] > 0, resource.getrusage(0).ru_maxrss - before < 20_000)
"""
    assert run_python(script).split() == ["True", "True"]


def test_a_graph_reuses_a_temporary_but_nothing_that_is_read_again(rng):
    a, index = rng.random((4, 4), np.float32), A([1, 1])

    def model(ops, a, index, read_again=False):
        square = relax.op.matmul(a, a)
        written = ops.index_fill(square, 0, index, 0)
        return relax.op.add(written, square) if read_again else written

    expected = (a @ a) * A([[1], [0], [1], [1]], np.float32)
    reusing, sharing = graph(model, [a, index]), graph(lambda *x: model(*x, True), [a, index])
    assert scheduled_rules(reusing)["takeput_index_fill_in_place"] == ["scatter rows"]
    np.testing.assert_allclose(compile_module(reusing)(a, index), expected, 1e-6)
    np.testing.assert_allclose(compile_module(sharing)(a, index), expected + a @ a, 1e-6)


def test_a_graph_never_writes_into_its_input_through_a_view():
    a, index = r(6.0), A([0])
    model = takeput.compile(
        graph(lambda o, a, i: o.index_fill(relax.op.reshape(a, (2, 3)), 0, i, 9), [a, index])
    )
    assert_same(model(a, index), A([[9.0, 9, 9], [3, 4, 5]]))
    assert_same(a, r(6.0))


@pytest.mark.parametrize("target", ["llvm", "cuda-forward"])
@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("scatter", [False, True])
def test_message_passing_is_one_kernel(target, scaled, scatter, rng):
    x, weights = rng.random((300, 40), np.float32), rng.random(5000, np.float32)
    source, destination = rng.integers(0, 300, (2, 5000))

    def model(ops, x, source, destination, weights):
        messages = ops.take(x, source, 0, "raise")
        if scaled:
            messages = relax.op.multiply(messages, relax.op.expand_dims(weights, 1))
        if not scatter:
            return ops.index_add(relax.op.zeros_like(x), 0, destination, messages)
        spread = relax.op.broadcast_to(relax.op.expand_dims(destination, 1), (5000, 40))
        return ops.scatter_elements(relax.op.zeros_like(x), spread, messages, 0, "add")

    module = graph(model, [x, source, destination, weights])
    assert list(scheduled_rules(module).values()) == [["elementwise", "scatter rows"]]
    expected = np.zeros_like(x)
    np.add.at(expected, destination, x[source] * (weights[:, None] if scaled else 1))
    run = compile_module(module, target, deterministic=True)
    assert_same(run(x, source, destination, weights), expected)
    with pytest.raises(IndexError, match="take: index 30"):
        run(x, source * 0 + 301, destination, weights)


@pytest.mark.parametrize("target", ["plain", "llvm", "cuda-forward"])
@pytest.mark.parametrize("dtype", ["i4", "u4", "i8", "u8"])
def test_integers_wrap_even_where_the_compiler_knows_an_operand(dtype, target, rng):
    limits = np.iinfo(dtype)
    a = rng.integers(limits.min, limits.max, 40, dtype, endpoint=True)
    index, all_ones = r(40), int(A(-1).astype(dtype))

    def model(ops, a, index, source):
        less_one = ops.put(a, index, all_ones, True)
        negated = ops.index_add(less_one, 0, index, source, all_ones)
        return ops.index_reduce(negated, 0, index, source, "prod")

    source = a[::-1].copy()
    arrays = [a, index, source]
    assert_same(compile_topi(model, arrays, target)(*arrays), (a - 1 - source) * source)


@pytest.mark.parametrize(
    ("spellings", "expected"),
    [(("sum", "add"), 9), (("prod", "mul"), 24), (("amax", "max"), 4), (("amin", "min"), 2)],
)
def test_both_spellings_of_a_reduction(spellings, expected):
    a, index, source = A([2]), A([0, 0]), A([3, 4])
    for name in spellings:
        assert takeput.index_reduce(a, 0, index, source, name) == expected
        assert takeput.scatter_elements(a, index, source, 0, name) == expected
        assert takeput.scatter_nd(a, index[:, None], source, name) == expected
        if name in ("sum", "add", "amax", "max"):
            assert takeput.embedding_bag(A([[2], [3], [4]]), [[0, 1, 2]], reduce=name) == expected


@pytest.mark.parametrize(
    ("rank", "reduction"),
    [
        (6, "add"),
        *(pytest.param(*x, marks=pytest.mark.sample) for x in [(16, "mean"), (32, "add")]),
    ],
)
def test_high_ranks(rank, reduction, rng):
    shape = (3, 2, *[1] * (rank - 5), 2, 3, 2)
    a, updates, index = rng.random(shape), rng.random(shape), rng.integers(0, 3, shape)
    writes = [((index[at], *at[1:]), updates[at]) for at in np.ndindex(shape)]
    expected = reference.scatter(a, writes, reduction)
    assert_same(takeput.scatter_elements(a, index, updates, 0, reduction), expected)


def test_rows_of_every_short_width(rng):
    for width in range(1, 140):
        a, index = rng.integers(0, 99, (5, width + 1), "i1"), A([3, 0, 3])
        rows = takeput.take(a[:, :width], index, 0)
        assert_same(rows, a[index, :width])
        expected = a.copy()
        np.add.at(expected[:, :width], index[::-1] + 1, rows)
        takeput.index_add(view := a[:, :width], 0, index[::-1] + 1, rows, out=view)
        assert_same(a, expected)


def test_index_put_into_another_array_needs_no_scratch():
    a, out = np.ones((1000, 1000)), np.zeros((1000, 1000))
    for key in [1, 2], np.s_[1:3]:
        takeput.index_put(a, key, 3, out=out)
        tracemalloc.start()
        takeput.index_put(a, key, 5, out=out)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < a.nbytes / 100
        assert out.sum() == a.size + 2 * 1000 * 4
