"""Seeded random calls of the operators against plain loops, on every schedule."""

import numpy as np
import pytest
import torch

import takeput
from tests.support import reference
from tests.support.reference import (
    MODES,
    assert_same_outcome,
    random_indices,
    random_shape,
    random_values,
    resolve,
)

TRIALS = 40
REDUCTIONS = ["update", "add", "mul", "min", "max", "mean"]


def both_ways(write, a, expected):
    """A write as a new array and in place, where an error must change nothing."""
    before = a.copy()
    assert_same_outcome(lambda: write(a, None), expected)
    np.testing.assert_array_equal(a, before)
    target = a.copy()
    assert_same_outcome(lambda: write(target, target), expected)
    if reference.outcome(expected) is IndexError:
        np.testing.assert_array_equal(target, before)


@pytest.mark.thinned("sample", "sweep")
@pytest.mark.parametrize("mode", MODES[:4])  # test_modes.py has the others
@pytest.mark.parametrize(
    ("rank", "axis", "index_rank"), [(2, None, 1), (2, 0, 2), (2, -1, 1), (3, 1, 0)]
)
def test_take(backend, rng, mode, rank, axis, index_rank):
    for _ in range(TRIALS):
        a = rng.random(random_shape(rng, rank), np.float32)
        indices = random_indices(
            rng, random_shape(rng, index_rank), a.size if axis is None else a.shape[axis]
        )
        assert_same_outcome(
            lambda: takeput.take(a, indices, axis, mode, fill_value=5),
            lambda: reference.take(a, indices, axis, mode, 5),
        )


@pytest.mark.thinned("sample")
@pytest.mark.parametrize(
    ("dtype", "index_type"), [("int8", "int16"), ("float16", "uint64"), ("float64", "int32")]
)
def test_take_agrees_with_numpy_in_other_types(backend, rng, dtype, index_type):
    for _ in range(TRIALS):
        a = rng.integers(0, 100, rng.integers(1, 70, 2)).astype(dtype)
        for axis in (0, 1):
            indices = rng.integers(0, 2 * a.shape[axis], rng.integers(0, 90))
            expected = np.take(a, indices, axis, mode="wrap")
            np.testing.assert_array_equal(
                takeput.take(a, indices.astype(index_type), axis, "wrap"), expected
            )


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("axis", [0, 1])
def test_take_along_axis_and_gather_elements(backend, rng, axis):
    for _ in range(TRIALS):
        a = rng.random(rng.integers(1, 20, 2), np.float32)
        shape = [rng.choice([1, n]) if n > 1 else rng.integers(1, 4) for n in a.shape]
        shape[axis] = rng.integers(0, 30)
        indices = random_indices(rng, shape, a.shape[axis])
        if indices.size:
            assert_same_outcome(
                lambda: takeput.take_along_axis(a, indices, axis),
                lambda: np.take_along_axis(a, indices, axis),
            )
        shape[1 - axis] = rng.integers(1, a.shape[1 - axis] + 1)
        indices = rng.integers(0, a.shape[axis], shape)
        expected = torch.gather(torch.from_numpy(a), axis, torch.from_numpy(indices))
        np.testing.assert_array_equal(takeput.gather_elements(a, indices, axis), expected)


@pytest.mark.thinned("sample", "sweep")
@pytest.mark.parametrize(("batch_dims", "depth"), [(0, 1), (0, 3), (1, 1), (1, 2), (0, 0)])
def test_gather_nd(backend, rng, batch_dims, depth):
    for _ in range(TRIALS):
        a = rng.random(rng.integers(1, 9, 3), np.float32)
        points = random_indices(rng, (len(a), rng.integers(0, 9), depth), min(a.shape))

        def expected():
            out = np.zeros((*points.shape[:2], *a.shape[batch_dims + depth :]), np.float32)
            for where in np.ndindex(points.shape[:2]):
                out[where] = a[(*where[:batch_dims], *points[where])]
            return out

        assert_same_outcome(lambda: takeput.gather_nd(a, points, batch_dims), expected)


@pytest.mark.thinned("sample", "sweep")
@pytest.mark.parametrize("mode", MODES[:4])
@pytest.mark.parametrize("accumulate", [False, True])
def test_put(backend, rng, mode, accumulate):
    for _ in range(TRIALS):
        a = random_values(rng, random_shape(rng, 2))
        indices = random_indices(rng, random_shape(rng, 2), a.size)
        values = random_values(rng, indices.size)

        def expected():
            writes = [
                ((resolve(i, a.size, mode),), v) for i, v in zip(indices.flat, values, strict=True)
            ]
            return reference.scatter(a.ravel(), writes, "add" if accumulate else "update").reshape(
                a.shape
            )

        both_ways(
            lambda x, out: takeput.put(x, indices, values, accumulate, mode, out=out), a, expected
        )


@pytest.mark.thinned("sample", "sweep")
@pytest.mark.parametrize(
    ("name", "mode", "axis", "dtype"),
    [
        ("add", "raise", 0, "float32"),
        ("add", "fill", 1, "int8"),
        ("copy", "wrap", 0, "float32"),
        ("copy", "fill", 1, "int16"),
        ("fill", "clip", 0, "float64"),
        ("prod", "raise", 0, "int64"),
        ("amax", "raise", 1, "float16"),
        ("amin", "fill", 0, "int32"),
        ("mean", "fill", 0, "float32"),
        ("mean", "raise", 1, "int32"),
        ("add", "skip", 0, "float16"),
        ("copy", "strict", 0, "int8"),
    ],
)
def test_index_family(backend, rng, name, mode, axis, dtype):
    include_self = mode == "raise"
    reduction = {
        "copy": "update",
        "fill": "update",
        "prod": "mul",
        "amax": "max",
        "amin": "min",
    }.get(name, name)
    for _ in range(TRIALS):
        a = random_values(
            rng, [max(n, int(k != axis)) for k, n in enumerate(random_shape(rng, 3))], dtype
        )
        index = random_indices(rng, rng.integers(0, 20), a.shape[axis])
        source = random_values(rng, (*a.shape[:axis], len(index), *a.shape[axis + 1 :]), dtype)
        updates = {"add": source * 3, "fill": np.full_like(source, 9)}.get(name, source)

        def write(x, out):
            if name == "add":
                return takeput.index_add(x, axis, index, source, 3, mode, out=out)
            if name == "copy":
                return takeput.index_copy(x, axis, index, source, mode, out=out)
            if name == "fill":
                return takeput.index_fill(x, axis, index, 9, mode, out=out)
            return takeput.index_reduce(x, axis, index, source, name, include_self, mode, out=out)

        def expected():
            lead = (slice(None),) * axis
            writes = [
                ((*lead, resolve(i, a.shape[axis], mode)), updates[(*lead, k)])
                for k, i in enumerate(index)
            ]
            return reference.scatter(a, writes, reduction, include_self or name == "add")

        both_ways(write, a, expected)


@pytest.mark.thinned("sample", "sweep")
@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_scatters(backend, rng, reduction):
    turn = REDUCTIONS.index(reduction)
    mode, axis = MODES[turn], turn % 2
    for _ in range(TRIALS):
        a = random_values(rng, rng.integers(1, 9, 3))
        shape = [rng.integers(1, 12 if k == axis else n + 1) for k, n in enumerate(a.shape)]
        indices, updates = random_indices(rng, shape, a.shape[axis]), random_values(rng, shape)

        def by_elements():
            for where in np.ndindex(*shape):
                position = resolve(indices[where], a.shape[axis], mode)
                yield (*where[:axis], position, *where[axis + 1 :]), updates[where]

        assert_same_outcome(
            lambda: takeput.scatter_elements(a, indices, updates, axis, reduction, mode),
            lambda: reference.scatter(a, by_elements(), reduction),
        )
        points = random_indices(rng, (rng.integers(0, 20), 2), min(a.shape))
        rows = random_values(rng, (len(points), a.shape[2]))
        places = (
            tuple(resolve(*pair, mode) for pair in zip(point, a.shape, strict=False))
            for point in points
        )
        assert_same_outcome(
            lambda: takeput.scatter_nd(a, points, rows, reduction, mode),
            lambda: reference.scatter(a, zip(places, rows, strict=True), reduction),
        )


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("backend", ["llvm", "llvm-large", "cuda-forward"], indirect=True)
def test_sums_round_as_numpy_and_torch_do(backend, rng):
    for _ in range(10):
        a = rng.standard_normal((7, rng.integers(1, 40)), np.float32)
        index = rng.integers(-7, 7, 300)
        source = rng.standard_normal((300, a.shape[1]), np.float32)
        expected = a.copy()
        np.add.at(expected, index, np.float32(0.3) * source)
        np.testing.assert_array_equal(takeput.index_add(a, 0, index, source, 0.3), expected)
        np.put(expected, index, source[:, 0])
        np.testing.assert_array_equal(takeput.put(expected, index, source[:, 0]), expected)
        tensors = torch.from_numpy(a), 0, torch.from_numpy(index % 7), torch.from_numpy(source)
        for reduce in ("mean", "amin"):
            theirs = torch.index_reduce(*tensors, reduce, include_self=False)
            torch.testing.assert_close(takeput.index_reduce(*tensors, reduce, False), theirs)


@pytest.mark.thinned("sample", "sweep")
@pytest.mark.parametrize(
    ("reduce", "weighted"), [("sum", False), ("sum", True), ("mean", False), ("max", False)]
)
@pytest.mark.parametrize("ragged", [False, True])
def test_embedding_bag(backend, rng, reduce, weighted, ragged):
    for _ in range(TRIALS):
        table = rng.standard_normal((rng.integers(1, 30), rng.integers(1, 150)), np.float32)
        indices = rng.integers(
            0, len(table), rng.integers(0, 50) if ragged else rng.integers(1, 9, 2)
        )
        offsets = (
            np.sort([0, *rng.integers(0, len(indices) + 1, rng.integers(0, 9))]) if ragged else None
        )
        weights = rng.random(indices.shape, np.float32) if weighted else None
        t, i, o, w = (
            x if x is None else torch.from_numpy(x) for x in (table, indices, offsets, weights)
        )
        expected = torch.nn.functional.embedding_bag(i, t, o, mode=reduce, per_sample_weights=w)
        actual = takeput.embedding_bag(table, indices, offsets, reduce, weights)
        np.testing.assert_allclose(actual, expected, atol=1e-5)
