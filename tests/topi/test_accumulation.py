"""Narrow types total in wide ones and round once; and the grouping that this rests on."""

import numpy as np
import pytest
import torch
from ml_dtypes import bfloat16, finfo

import takeput
from schedules.llvm import _sort
from takeput.arrays import run
from tests.support import backends, reference
from tests.support.levels import assert_same, compile_graph, compile_topi
from tests.support.processes import run_python
from tests.support.reference import random_indices, resolve
from topi import spec

A = np.array
sample = pytest.mark.sample
SOME_BACKENDS = pytest.mark.parametrize(
    "backend",
    ["llvm-large", *(pytest.param(x, marks=sample) for x in ("llvm", "cuda-scrambled"))],
    indirect=True,
)


def zeros(count):
    return np.zeros(count, int)


CASES = {
    "float16 mean": (
        lambda o, a, i, v: o.index_reduce(a, 0, i, v, "mean", False),
        [np.ones(2, "f2"), zeros(5000), np.full(5000, 3, "f2")],
        [3, 1],
    ),
    "int8 mean": (
        lambda o, a, i, v: o.index_reduce(a, 0, i, v, "mean", False),
        [np.zeros((1, 1), "i1"), zeros(300), np.ones((300, 1), "i1")],
        [[1]],
    ),
    "bfloat16 rows": (
        lambda o, a, i, v: o.index_add(a, 0, i, v),
        [np.zeros((1, 3), bfloat16), zeros(1000), np.ones((1000, 3), bfloat16)],
        [[1000] * 3],
    ),
    "a product that overflows on the way": (
        lambda o, a, i, v: o.index_reduce(a, 0, i, v, "prod"),
        [A([1024], "f2"), zeros(2), A([1024, 1 / 1024], "f2")],
        [1024],
    ),
    "alpha is applied before rounding": (
        lambda o, a, i, v: o.index_add(a, 0, i, v, 3),
        [A([-384], bfloat16), zeros(1), A([129], bfloat16)],
        [3],
    ),
    "uint8 bag mean": (
        lambda o, a, i: o.embedding_bag(a, i, reduce="mean", keep_dtype=True),
        [A([[200]], "u1"), A([[0, 0]])],
        [[200]],
    ),
    "an integer mean rounds down": (
        lambda o, a, i: o.embedding_bag(a, i, reduce="mean", keep_dtype=True),
        [A([[-128], [-127]], "i1"), A([[0, 1]])],
        [[-128]],
    ),
    "a bag's sum wraps": (
        lambda o, a, i, w: o.embedding_bag(a, i, weights=w),
        [A([[2**62 + 1]]), A([[0, 0]]), A([[2, 3]])],
        [[2**62 + 5]],
    ),
}


@pytest.mark.parametrize(
    ("level", "target", "symbolic"),
    [
        (compile_topi, "plain", True),
        (compile_graph, "llvm", False),
        pytest.param(compile_topi, "llvm", True, marks=sample),
        pytest.param(compile_graph, "cuda-scrambled", True, marks=sample),
    ],
)
@pytest.mark.parametrize("case", CASES)
def test_cases(case, level, target, symbolic):
    call, arrays, expected = CASES[case]
    assert_same(level(call, arrays, target, symbolic)(*arrays), A(expected, arrays[0].dtype))


def test_gradients_of_half_types():
    for read in (
        lambda table: takeput.take(table, torch.zeros(1000, dtype=int), 0),
        lambda table: takeput.embedding_bag(table, torch.zeros(500, 2, dtype=int)),
    ):
        table = torch.zeros(1, 3, dtype=torch.bfloat16, requires_grad=True)
        result = read(table)
        result.backward(torch.ones_like(result))
        assert table.grad.tolist() == [[1000] * 3]


def draw(rng, shape, dtype, reduction):
    if np.dtype(dtype).kind in "iu":
        return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)
    spread = np.exp(rng.normal(0, 0.02, shape)) if reduction == "mul" else rng.random(shape)
    return spread.astype(dtype)


def reduced(a, index, source, reduction, include_self, wide):
    """By NumPy's `at`, which goes in order, in the type `wide`."""
    totals, counts = a.astype(wide), np.bincount(index, minlength=len(a)) + include_self
    if not include_self:
        totals[index] = reduction == "mul"
    (np.multiply if reduction == "mul" else np.add).at(totals, index, source.astype(wide))
    if reduction != "mean":
        return totals
    counts = np.maximum(counts, 1).reshape(-1, *[1] * (a.ndim - 1)).astype(wide)
    return totals // counts if totals.dtype.kind in "iu" else totals / counts


@pytest.mark.thinned("sample")
@SOME_BACKENDS
@pytest.mark.parametrize("rank", [1, 2])
@pytest.mark.parametrize(
    ("dtype", "reduction", "include_self"),
    [
        ("f2", "add", True),
        (bfloat16, "mean", False),
        (bfloat16, "mul", False),
        ("i1", "mean", True),
        pytest.param("u8", "mean", False, marks=sample),
        pytest.param("f4", "mean", True, marks=sample),
    ],
)
def test_thousands_of_duplicates(backend, rng, rank, dtype, reduction, include_self):
    for rows, width in (1, 300), (3, 1), (7, 3), (40, 70), (900, 17), (30_000, 2):
        a = draw(rng, (rows, width)[:rank], dtype, reduction)
        index = (rng.zipf(1.5, 4000) * 7919) % rows
        index = np.sort(index) if width == 17 else index
        source = draw(rng, index.shape + a.shape[1:], dtype, reduction)
        arguments = a, index, source, reduction, include_self
        expected = reduced(*arguments, reference.accumulator(a.dtype, reduction)).astype(dtype)
        if a.itemsize == 2:  # one rounding away from the exact answer
            exact = reduced(*arguments, np.float64)
            np.testing.assert_allclose(expected.astype(float), exact, float(finfo(dtype).eps))
        assert_same(takeput.index_reduce(a, 0, *arguments[1:], out=a), expected)


@pytest.mark.thinned("sample")
@SOME_BACKENDS
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_strided_destinations_with_axes_on_both_sides(backend, rng, axis):
    for length, count in (3, 50), (70, 5), (0, 4), (4, 0):
        shape = [3, 4, 5]
        shape[axis] = length
        whole = rng.random([2 * n + 1 for n in shape]).astype("f2")
        a, expected = whole[1::2, -2::-2, 1::2], whole.copy()
        index = rng.integers(-2, length + 2, count)
        source = rng.random((*shape[:axis], count, *shape[axis + 1 :])).astype("f2")
        lead = (slice(None),) * axis
        places = ((*lead, resolve(i, length, "skip")) for i in index)
        writes = zip(places, np.moveaxis(source, axis, 0), strict=True)
        expected[1::2, -2::-2, 1::2] = reference.scatter(a, writes, "mean")
        takeput.index_reduce(a, axis, index, source, "mean", mode="skip", out=a)
        assert_same(whole, expected)


def test_keys_without_duplicates_and_with(rng):
    a, values = (rng.random((4, 6)).astype("f2") for _ in range(2))
    assert_same(takeput.index_put(a, np.s_[:, :], values, True), a + values)
    mask = a > 0.5
    assert_same(takeput.index_put(a, mask, 1, True), a + mask)
    result = takeput.index_put(np.zeros((4, 6), "f2"), np.s_[1:3, zeros(3000)], 1, True)
    assert result[:, 0].tolist() == [0, 3000, 3000, 0]


def test_more_rows_than_a_sort_key_holds(monkeypatch, rng):
    backends.use("llvm-large", monkeypatch, variant="short keys")
    monkeypatch.setattr(_sort, "ENTRY_BITS", 12)  # 9 for the updates leave windows of 7 rows
    a, index, source = rng.random((50, 3)), rng.integers(0, 50, 400), rng.random((400, 3))
    expected = reduced(a, index, source, "mean", True, float)
    assert_same(takeput.index_reduce(a, 0, index, source, "mean"), expected)


def test_a_mean_into_a_file_larger_than_memory(tmp_path):
    a = np.memmap(tmp_path / "sparse", np.int8, "w+", shape=1 << 38)
    takeput.index_reduce(a, 0, [len(a) - 1, 5, 5], A([100, 3, 6], np.int8), "mean", out=a)
    assert (a[-1], a[5], a[6]) == (50, 3, 0)


THREAD_SCRIPT = """
import hashlib, numpy as np, takeput
rng, digest = np.random.default_rng(0), hashlib.sha256()
for shape in (900,), (900_000,), (900, 300):  # a hub's row is wide enough to be divided
    index = rng.zipf(1.3, 70_000) % shape[0]
    a, source = (rng.random(s).astype("f2") for s in (shape, index.shape + shape[1:]))
    digest.update(takeput.index_reduce(a, 0, index, source, "mean"))
print(digest.hexdigest())
"""


@sample
def test_same_bits_at_any_thread_count():
    assert len({run_python(THREAD_SCRIPT, TVM_NUM_THREADS=n) for n in "125"}) == 1


@pytest.mark.parametrize("backend", ["llvm", "llvm-large"], indirect=True)
@pytest.mark.parametrize("mode", ["strict", "skip", "wrap"])
def test_group(backend, rng, mode):
    sizes = [(0, 0), (0, 3), (1, 1), (5, 0), (9, 100_000), (70, 5), (3000, 700), (40_000, 5000)]
    for count, segments in sizes * 2:
        ids = random_indices(rng, count, segments, np.int32)

        def expected():
            keys = [resolve(i, segments, mode) for i in ids]
            keys = A([segments if key is None else key for key in keys], int)
            offsets = np.searchsorted(np.sort(keys), np.arange(segments + 1))
            return np.concatenate([np.argsort(keys, kind="stable"), offsets])

        reference.assert_same_outcome(
            lambda: np.concatenate(run(spec.group, (ids, segments), (mode,))), expected
        )
