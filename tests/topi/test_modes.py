"""`strict` and `skip`, in every operator that takes a mode."""

import numpy as np
import pytest
import torch

import takeput
from tests.support.levels import assert_same, compile_graph, compile_topi
from tests.support.reference import random_indices, random_values

A = np.array
sample = pytest.mark.sample


def across(index):
    return np.repeat(index[:, None], 3, 1)


def column(index):
    return index[:, None]


# Each takes a table of 3 columns, a vector of indices and one row of values for each index.
READS = {
    "take": lambda a, i, v, **k: takeput.take(a, i, 0, **k),
    "take, flat": lambda a, i, v, **k: takeput.take(a[:, 0], i, **k),
    "take, columns": lambda a, i, v, **k: takeput.take(a.T, i, 1, **k).T,
    "take_along_axis": lambda a, i, v, **k: takeput.take_along_axis(a, column(i), 0, **k),
    "gather_elements": lambda a, i, v, **k: takeput.gather_elements(a, across(i), 0, **k),
    "gather_nd": lambda a, i, v, **k: takeput.gather_nd(a, column(i), **k),
}
OTHERS = {
    "put": lambda a, i, v, **k: takeput.put(a[:, 0], i, v[:, 0], True, **k),
    "index_add": lambda a, i, v, **k: takeput.index_add(a, 0, i, v, **k),
    "index_copy": lambda a, i, v, **k: takeput.index_copy(a, 0, i, v, **k),
    "index_fill": lambda a, i, v, **k: takeput.index_fill(a, 0, i, 7, **k),
    "index_reduce": lambda a, i, v, **k: takeput.index_reduce(a, 0, i, v, "mean", False, **k),
    "scatter_elements": lambda a, i, v, **k: takeput.scatter_elements(
        a, across(i), v, 0, "max", include_self=False, **k
    ),
    "scatter_nd": lambda a, i, v, **k: takeput.scatter_nd(a, column(i), v, "mul", **k),
    "bag sum": lambda a, i, v, **k: takeput.embedding_bag(a, i, [0], weights=v[:, 0], **k),
    "bag mean": lambda a, i, v, **k: takeput.embedding_bag(a, i[None], reduce="mean", **k),
    "bag max": lambda a, i, v, **k: takeput.embedding_bag(a, i, [0], "max", **k),
}


@pytest.mark.thinned("sample")
@pytest.mark.parametrize(
    "backend", ["llvm-large", pytest.param("cuda-scrambled", marks=sample)], indirect=True
)
@pytest.mark.parametrize("name", READS | OTHERS)
def test_skip_leaves_out_what_strict_refuses(backend, name, rng):
    call, refused = (READS | OTHERS)[name], 0
    for _ in range(30):
        a = random_values(rng, (rng.integers(1, 20), 3))
        index = random_indices(rng, rng.integers(1, 40), len(a))
        values, kept = random_values(rng, (len(index), 3)), (index >= 0) & (index < len(a))
        values[~kept] = np.nan
        expected = call(a, index[kept], values[kept], mode="strict")
        if name in READS:
            assert_same(expected, a[index[kept], 0] if expected.ndim == 1 else a[index[kept]])
            skipped = call(a, index, values, mode="skip", fill_value=9)
            assert_same(skipped[kept], expected)
            assert (skipped[~kept] == 9).all()
        else:
            assert_same(call(a, index, values, mode="skip"), expected)
        if not kept.all():
            refused += 1
            with pytest.raises(IndexError, match=f"index {index[~kept][0]} is out of range"):
                call(a, index, values, mode="strict")
    assert 5 < refused < 25


@pytest.mark.parametrize(("level", "target"), [(compile_topi, "plain"), (compile_graph, "llvm")])
def test_minus_one_is_padding(level, target):
    def run(call, *arrays):
        return level(call, arrays, target, True)(*arrays)

    arrays = np.zeros(2, int), A([0, -1, 1]), A([1, 100, 2])
    assert_same(run(lambda o, a, *x: o.index_add(a, 0, *x, mode="skip"), *arrays), A([1, 2]))
    with pytest.raises(IndexError, match="index_add: index -1 is out of range"):
        run(lambda o, a, *x: o.index_add(a, 0, *x, mode="strict"), *arrays)
    bags = A([[1.0], [2], [100]]), A([[1, 3], [-1, -1]])
    means = run(lambda o, *x: o.embedding_bag(*x, reduce="mean", mode="skip"), *bags)
    assert_same(means, A([[2.0], [0]]))


def test_a_skipped_index_has_no_gradient():
    table = torch.ones(3, 1, requires_grad=True)
    bags = takeput.embedding_bag(table, torch.tensor([[1, -1, 0]]), reduce="mean", mode="skip")
    (bags.sum() + takeput.take(table, torch.tensor([-1, 0]), 0, "skip").sum()).backward()
    assert table.grad.tolist() == [[1.5], [0.5], [0]]
