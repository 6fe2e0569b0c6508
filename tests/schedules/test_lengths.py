"""Lengths on either side of each block, line and tile that the CPU rules cut their loops into."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import takeput
from tests.support.levels import compile_graph

pytestmark = pytest.mark.parametrize("backend", ["llvm", "llvm-large"], indirect=True)
DTYPES = pytest.mark.parametrize("dtype", ["u1", "f4", "i8"])
same = np.testing.assert_array_equal


@pytest.mark.thinned("sample")
@DTYPES
def test_every_row_width(backend, dtype, rng):
    for width in [*range(1, 140), 255, 256, 257, 5000]:
        a, source = (rng.integers(0, 9, (rows, width)).astype(dtype) for rows in (7, 40))
        index = rng.integers(-7, 7, 40)
        summed, copied = a.copy(), a.copy()
        np.add.at(summed, index, source)
        copied[index] = source
        same(takeput.take(a, index, 0), a[index])
        same(takeput.index_add(a, 0, index, source), summed)
        same(takeput.index_copy(a, 0, index, source), copied)
        same(takeput.embedding_bag(a, index.reshape(2, 20)), a[index].reshape(2, 20, -1).sum(1))


@pytest.mark.thinned("sample", "sweep")
@DTYPES
@pytest.mark.parametrize("index_type", ["i2", "i8"])
def test_one_odd_index_anywhere_among_many(backend, dtype, index_type, rng):
    a = rng.integers(0, 99, (6, 50)).astype(dtype)
    for count, place in [(n, n - 1) for n in range(1, 40)] + [(700, k) for k in range(0, 700, 13)]:
        index = rng.integers(0, 50, count).astype(index_type)
        index[place] = -3
        same(takeput.take(a[0], index), a[0, index])
        same(takeput.take(a, index, 1), a[:, index])
        summed = a[0].copy()
        np.add.at(summed, index, 1)
        same(takeput.put(a[0], index, 1, accumulate=True), summed)
        index[place] = 50
        for table, axis in (a[0], None), (a, 1):
            with pytest.raises(IndexError, match="index 50 is out of range"):
                takeput.take(table, index, axis)


def test_elements_have_one_owner_where_the_compiler_knows_their_range(backend):
    arrays = [np.zeros(1), np.zeros(700, np.uint8), np.ones(700)]
    model = compile_graph(lambda ops, a, i, v: ops.put(a, i, v, True, "clip"), arrays)
    same([model(*arrays) for _ in range(20)], 700)


@pytest.mark.parametrize("odd", [2**32, 2**32 + 1, -(2**32), 2**63 - 1, -(2**63)])
def test_an_index_whose_low_half_is_in_range(backend, odd):
    index = np.ones(600, np.int64)
    index[300] = odd
    a = np.arange(7.0)
    same(takeput.take(a, index, mode="wrap"), a[index % 7])
    with pytest.raises(IndexError, match=f"index {odd} is out of range"):
        takeput.take(a, index)


@pytest.mark.thinned("sample", "sweep")
@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", "i4", bfloat16, bool])
@pytest.mark.parametrize(("reduction", "combine"), [("max", np.maximum), ("add", np.add)])
def test_duplicates_within_a_block_see_each_other(backend, reduction, combine, dtype, rng):
    index = np.repeat(rng.integers(0, 1 << 20, 4000), 3)
    values = rng.integers(0, 3, len(index)).astype(dtype)
    a, expected = np.zeros((2, 1 << 20), dtype)
    combine.at(expected, index, values)
    same(takeput.scatter_elements(a, index, values, 0, reduction), expected)
