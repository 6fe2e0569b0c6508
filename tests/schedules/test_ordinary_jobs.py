"""Short axes, masks, Fortran order and converted operands, on small and on large arrays."""

import numpy as np
import pytest
import torch

import takeput
from takeput.arrays import _dispatch, _keyed
from tests.support.levels import assert_same

sample = pytest.mark.sample
TYPES = [
    "uint8",
    "float64",
    pytest.param("float16", marks=sample),
    pytest.param("S3", marks=sample),
]
LINES = 70, 50_001  # on one thread, and on all of them


def numbers(rng, shape, dtype):
    return rng.integers(0, 100, shape).astype(dtype)


@pytest.mark.parametrize("dtype", TYPES)
def test_rows_of_every_short_width(dtype, rng):
    for width in range(1, 67):
        for rows, count in (50, 70), (50 if width % 4 else 30_000, 40_001):
            a, ids = numbers(rng, (rows, width), dtype), rng.integers(-rows, rows, count)
            assert_same(takeput.take(a, ids, 0), a[ids])
    ids[-2] = rows
    with pytest.raises(IndexError, match=f"index {rows} is out of range"):
        takeput.take(a[:, :3].copy(), ids, 0)


@pytest.mark.parametrize("lines", LINES)
def test_short_lines_of_elements(lines, rng):
    for count in 1, 2, 3, 8, 31, 32:
        a, shared = rng.random((lines, 5)), rng.integers(-5, 5, count)
        own, values = rng.integers(-5, 5, (lines, count)), rng.random((lines, count))
        assert_same(takeput.take(a, shared, 1), a[:, shared])
        assert_same(takeput.gather_elements(a, own, 1), np.take_along_axis(a, own, 1))
        expected = a.copy()  # repeated indices must keep their order, which shows in the rounding
        np.add.at(expected, (np.arange(lines)[:, None], own), values)
        np.add.at(expected, (slice(None), shared), values)
        takeput.scatter_elements(a, own, values, 1, "add", out=a)
        assert_same(takeput.index_add(a, 1, shared, values, out=a), expected)
        own[-1, -1] = shared[-1] = 5
        for call in (
            lambda: takeput.take(a, shared, 1),
            lambda: takeput.gather_elements(a, own, 1),
            lambda: takeput.scatter_elements(a, own, values, 1, "add", out=a),
        ):
            with pytest.raises(IndexError, match="index 5 is out of range"):
                call()
        assert_same(a, expected)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("row", [(), (3,)])
def test_masks_of_any_density(dtype, row, rng):
    for shape in (0, 5), (3, 21), (8, 128), (5, 205), (1100, 1001):
        a = numbers(rng, shape + row, dtype)
        runs = np.arange(np.prod(shape)).reshape(shape) % 500 < 300
        for mask in runs, *(rng.random(shape) < share for share in (0, 0.02, 0.5, 1)):
            assert_same(takeput.index(a, mask), a[mask])
            expected, ours = a.copy(), a.copy()
            expected[mask] = 7
            assert_same(takeput.index_put(ours, mask, 7, out=ours), expected)


@sample
@pytest.mark.parametrize(
    "layout", [np.asfortranarray, lambda x: x[::-1, ::2], lambda x: torch.from_numpy(x).T]
)
def test_masks_in_other_layouts(layout, rng):
    for shape in (9, 150), (1100, 1001), (9, 150):
        a, mask = layout(rng.random(shape)), layout(rng.random(shape) < 0.7)
        assert_same(np.asarray(takeput.index(a, mask)), np.asarray(a[mask]))
        expected = np.where(mask, np.asarray(a) + 2, a)
        assert_same(np.asarray(takeput.index_put(a, mask, 2, True, out=a)), expected)


def test_a_mask_whose_true_bytes_are_not_one(rng):
    flags, a = rng.integers(0, 4, 3000, np.uint8), rng.random(3000)
    for _ in range(2):
        assert_same(takeput.index(a, flags.view(bool)), a[flags != 0])
        assert_same(takeput.index_put(a, flags.view(bool), 0), np.where(flags, 0, a))


@pytest.mark.parametrize("dtype", ["float64", pytest.param("S3", marks=sample)])
def test_a_result_follows_operands_in_fortran_order(dtype, rng):
    for rows, count in (9, 4), (7, 1), (7, 0), (5, 6), (200_000, 150_000), (200_000, 150_001):
        a, ids = np.asfortranarray(numbers(rng, (rows, 5), dtype)), rng.integers(0, rows, count)
        taken = takeput.take(a, ids, 0)
        assert_same(taken, a[ids])
        assert taken.flags.f_contiguous
        written = takeput.index_copy(a, 0, ids[::-1].copy(), taken)
        a[ids[::-1]] = taken
        assert_same(written, a)
        assert written.flags.f_contiguous == (count > 1)
    assert takeput.take(torch.ones(5, 9).T, torch.arange(4), 0).is_contiguous()


@sample
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_sums_into_fortran_order_keep_their_order(axis, rng):
    for shape in (4, 5, 6), (40, 90, 70):
        a, ids = np.asfortranarray(rng.random(shape, "f4")), rng.integers(0, shape[axis], 99)
        values, expected = np.asfortranarray(a.take(ids[::-1], axis)), a.copy()
        np.add.at(expected, (slice(None),) * axis + (ids,), values)
        assert_same(takeput.index_add(a, axis, ids, values), expected)
        assert_same(takeput.index_add(a, axis, ids, values, out=a), expected)


def test_lists_masks_and_uncounted_segments_take_the_short_path(monkeypatch):
    a, ids = np.arange(5.0), np.array([2, 0, 2, 1, 0])

    def calls():
        return [
            takeput.take(a, [4, -5]).tolist(),
            takeput.take([1.5, 2.5], [1]).tolist(),
            takeput.index(a, a > 2).tolist(),
            takeput.segment_reduce(a, ids).tolist(),
        ]

    calls()
    for unusual, error in ([1, 2**64], IndexError), ([1, 2.0], TypeError), ([True], TypeError):
        with pytest.raises(error):
            takeput.take(a, unusual)
    monkeypatch.setattr(_dispatch, "as_operands", None)
    monkeypatch.setattr(_keyed, "as_data", None)
    assert calls() == [[4, 0], [2.5], [3, 4], [5, 3, 2]]


def test_a_series_takes_the_short_path(monkeypatch):
    pandas = pytest.importorskip("pandas")
    a, ids = pandas.Series([5.0, 6.0, 7.0], index=[2, 1, 0]), pandas.Series([0, 2])
    assert takeput.take(a, ids).tolist() == [5, 7]
    assert takeput.take(a, ids.astype("Int64")).tolist() == [5, 7]
    monkeypatch.setattr(_dispatch, "as_operands", None)
    assert takeput.take(a, ids[::-1].copy()).tolist() == [7, 5]


@pytest.mark.parametrize("layout", [np.asfortranarray, pytest.param(np.flip, marks=sample)])
def test_a_small_strided_destination_is_put_back_after_a_bad_index(layout, rng):
    a, key = layout(rng.random((7, 9))), tuple(rng.integers(0, 7, (2, 50_000)))
    expected = a.copy()
    np.add.at(expected, key, 0.1)
    assert_same(takeput.index_put(a, key, 0.1, True, out=a), expected)
    key[1][-1] = 9
    with pytest.raises(IndexError, match="index 9 is out of range"):
        takeput.index_put(a, key, 0.1, True, out=a)
    assert_same(a, expected)


def test_short_groups_of_single_elements(rng):
    for groups in 30, 100_000:
        counts, x = rng.integers(0, 11, groups), numbers(rng, 999, "f8")
        columns, values = rng.integers(0, 999, counts.sum()), numbers(rng, counts.sum(), "f8")
        rows = takeput.Segments.from_offsets(np.append(0, counts.cumsum()))
        expected = np.bincount(rows.ids, x[columns] * values, groups)
        assert_same(takeput.gather_reduce(x, columns, rows, weights=values), expected)
        columns[len(columns) // 2] = 999
        with pytest.raises(IndexError, match="index 999 is out of range"):
            takeput.gather_reduce(x, columns, rows, weights=values)
