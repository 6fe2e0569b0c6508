"""Totals are accurate at any length, and have the same bits on any number of threads."""

import hashlib

import numpy as np
import pytest
import torch

import takeput
from tests.support.processes import run_python

sample = pytest.mark.sample
ORDERS = "skewed", "sorted", "random"


def draw_ids(order, count, groups):
    rng = np.random.default_rng(groups)
    if order == "skewed":
        return (rng.zipf(1.3, count) - 1) % groups
    ids = rng.integers(0, groups, count)
    return np.sort(ids) if order == "sorted" else ids


def near_1000(*shape):
    """Their float32 sums drift, since every term rounds the same way."""
    return (1000 + np.random.default_rng(0).integers(0, 2, shape)).astype("f4") + np.float32(0.1)


def exact_sums(values, ids, groups):
    columns = values.reshape(len(values), -1).T
    sums = np.stack([np.bincount(ids, column, groups) for column in columns], 1)
    return sums.reshape(groups, *values.shape[1:])


def assert_accurate(result, exact):
    assert result.dtype == np.float32
    np.testing.assert_allclose(result, exact, rtol=1e-5, atol=0)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("groups", [1, 10, 3_000_000])
def test_ten_million_terms(order, groups):
    values, ids = near_1000(10**7), draw_ids(order, 10**7, groups)
    exact, counts = exact_sums(values, ids, groups), np.bincount(ids, minlength=groups)
    assert_accurate(takeput.segment_reduce(values, ids, groups), exact)
    assert_accurate(takeput.segment_reduce(values, ids, groups, "mean"), exact / counts.clip(1))
    if groups == 10:
        assert_accurate(takeput.segment_reduce(values, takeput.Segments(ids, groups)), exact)


# Private tables, a destination in cache, one that is sorted for, and one with few updates.
@pytest.mark.parametrize(
    ("groups", "width"), [(7, 3), (40_000, 5), (100_000, 32), (5_000_000, 2), (3, 1)]
)
@pytest.mark.parametrize("order", ["skewed", "sorted"])
def test_rows_with_a_hub(order, groups, width):
    values, ids = near_1000(400_000, width), draw_ids("skewed", 400_000, groups)
    ids = np.sort(ids) if order == "sorted" else ids
    exact = exact_sums(values, ids, groups)
    for segments in ids, takeput.Segments(ids, groups):
        assert_accurate(takeput.segment_reduce(values, segments, groups), exact)


def test_bags_edges_and_dots():
    table, ids = near_1000(50, 20), draw_ids("random", 10**6, 50)
    edges = [0, 3, 3, 700, 10**6 - 5000]
    bags = np.searchsorted(edges, np.arange(len(ids)), "right") - 1
    exact = exact_sums(table[ids], bags, len(edges))
    assert_accurate(takeput.embedding_bag(table, ids, edges), exact)
    assert_accurate(takeput.gather_reduce(table, ids, bags, len(edges)), exact)
    halves = exact_sums(table[ids], np.arange(len(ids)) // 500_000, 2)
    assert_accurate(
        takeput.embedding_bag(table, ids.reshape(2, -1), None, "mean"), halves / 500_000
    )
    long = near_1000(2, 4 * 10**6)
    dot = long[0].astype("f8") @ long[1].astype("f8")
    assert_accurate(takeput.gather_dot(long, [0], long, [1]), [dot])


@sample
def test_quantised_bags():
    table, ids = takeput.quantize_table(near_1000(50, 24)), draw_ids("random", 10**6, 50)
    exact = np.bincount(ids) @ table.dequantize().astype("f8")
    assert_accurate(takeput.embedding_bag(table, ids, [0])[0], exact)


def test_the_mean_of_equal_values_and_the_sum_of_a_softmax():
    ids = np.zeros(3 * 10**7, np.int64)
    values = np.full(len(ids), 1000, np.float32)
    assert takeput.segment_reduce(values, ids, 1, "mean") == 1000
    assert takeput.segment_reduce(values, takeput.Segments(ids), reduce="mean") == 1000
    assert (takeput.embedding_bag(values[:4].reshape(2, 2), ids, [0], "mean") == 1000).all()
    assert abs(takeput.segment_softmax(values, ids, 1).sum(dtype="f8") - 1) < 1e-5


@sample
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_types_round_once(dtype):
    ids = torch.zeros(3 * 10**7, dtype=torch.int64)
    for row in (), (2,):
        values = torch.full((len(ids), *row), 3, dtype=dtype)
        assert (takeput.segment_reduce(values, ids, 1, "mean") == 3).all()


def test_an_optimisers_sum():
    tables = takeput.nn.EmbeddingTables([2], 4, optimizer="sgd", lr=1)
    with torch.no_grad():
        tables.weights[0].zero_()
    count = 10**6
    tables(torch.zeros(count, dtype=torch.int64), [0, count]).backward(torch.full((1, 4), 0.1))
    assert_accurate(tables.weights[0][0].detach().numpy(), [-0.1 * count] * 4)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("groups", [5, 200_000])
def test_extremes_and_integer_sums_equal_the_plain_loop(rng, order, groups):
    ids, values = draw_ids(order, 500_000, groups), rng.integers(-999, 999, 500_000)
    sums, peaks = np.arange(groups), np.full(groups, -np.inf)
    written = takeput.index_add(sums, 0, ids, values)
    np.add.at(sums, ids, values)
    np.testing.assert_array_equal(written, sums)

    floats = np.where(rng.random(len(ids)) < 1e-5, np.nan, values)
    with np.errstate(invalid="ignore"):
        np.maximum.at(peaks, ids, floats)
    peaks[np.bincount(ids, minlength=groups) == 0] = 0
    np.testing.assert_array_equal(takeput.segment_reduce(floats, ids, groups, "max"), peaks)
    (wins,), firsts = ((floats == peaks[ids]) | np.isnan(floats)).nonzero(), np.full(groups, -1)
    firsts[ids[wins[::-1]]] = wins[::-1]
    np.testing.assert_array_equal(takeput.segment_argmax(floats, ids, groups), firsts)


def digest():
    found = hashlib.sha256()
    for order in ORDERS:
        for groups, row in (10, ()), (3_000_000, ()), (10, (3,)), (40_000, (5,)), (90_000, (32,)):
            count = 300_000 if row else 4_000_000
            values = np.random.default_rng(1).normal(size=(count, *row)).astype("f4")
            ids = draw_ids(order, count, groups)
            found.update(takeput.segment_reduce(values, ids, groups))
            found.update(takeput.segment_reduce(values, takeput.Segments(ids, groups)))
    return found.hexdigest()


def test_the_same_bits_on_1_2_and_7_threads():
    here, script = digest(), "from tests.topi.test_totals import digest; print(digest())"
    for threads in "127":
        assert run_python(script, TVM_NUM_THREADS=threads).strip() == here


def test_out_with_a_grouping_checks_the_sources_themselves(rng):
    """The check once read the sorted copy of the sources before it was made."""
    table, out = rng.random((50, 4)), np.zeros((20, 4))
    sources, segments = rng.integers(0, 50, 300), takeput.Segments(rng.integers(0, 20, 300), 20)
    with pytest.raises(IndexError, match="index 99 is out of range"):
        takeput.gather_reduce(table, np.where(sources == 7, 99, sources), segments, out=out)
    assert not out.any()
    takeput.gather_reduce(table, sources, segments, out=out)
    np.testing.assert_array_equal(out, takeput.gather_reduce(table, sources, segments))


@pytest.mark.thinned("sample")
@pytest.mark.parametrize("dtype", ["float64", "float32", "int32", "uint8"])
@pytest.mark.parametrize("reduce", ["min", "max"])
def test_a_group_of_identities_is_not_empty(reduce, dtype, rng):
    low, high = (
        (-np.inf, np.inf) if "float" in dtype else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    expected = np.array([low if reduce == "max" else high, 5, 7, 9], dtype)
    for ids in (x := rng.choice([0, 1, 3], 300_000)), np.sort(x):
        values = expected[ids]
        if "float" in dtype:
            values[np.flatnonzero(ids == 3)[100]] = np.nan
        wanted = np.where(np.arange(4) == 3, np.nan, expected)
        found = takeput.segment_reduce(values, ids, 4, reduce, fill_value=7)
        np.testing.assert_array_equal(found, wanted if "float" in dtype else expected)
