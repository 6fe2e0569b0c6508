"""Sorts, selections and scans of long rows, which threads share."""

import numpy as np
import pytest
import torch
from tvm import relax

from relay_ops._lengths import lengths_of
from relay_ops._scans import kth, top
from tests import standin
from tests.relay_ops.frontend.test_torch_semantics import agrees
from tests.support.levels import assert_same, compile_module, m, module_of, n

op, sample = relax.op, pytest.mark.sample
OTHER_TYPES = ["float16", "float64", "bool", "int8", "int32", "uint32", "int64", "uint64"]


def rows(rng, length, dtype):
    """Random, rising, falling and constant, with ties and with each type's extremes."""
    if dtype == "bool":
        special = [False, True]
    elif "float" in dtype:
        special = [-np.inf, -1, -0.0, 0, np.inf, np.nan, -np.nan]
    else:
        special = [np.iinfo(dtype).min, 0, 1, np.iinfo(dtype).max]
    special, plain = (
        np.array(special, dtype),
        (rng.random(length) * 60_000 - 9).astype(int).astype(dtype),
    )
    mixed = np.where(rng.random(length) < 0.01, rng.choice(special, length), plain)
    ordered = np.sort(plain)
    extremes = [np.full(length, x) for x in special[[0, -1]]]
    return np.stack([mixed, rng.choice(special, length), ordered, ordered[::-1], *extremes])


def order_of(x, descending):
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)  # NaNs are equal, and last
    return np.argsort(-ranks if descending else ranks, stable=True)


@pytest.mark.parametrize(
    ("dtype", "target"),
    [
        ("float32", "llvm"),
        *(pytest.param(x, "llvm", marks=sample) for x in OTHER_TYPES),
        *(pytest.param("float32", x, marks=sample) for x in ("cuda-scrambled", "plain")),
    ],
)
def test_selections_are_the_start_of_a_stable_sort(dtype, target, rng):
    descending = dtype not in ("int8", "float64")

    def body(builder, x, counts):
        (count,) = lengths_of(builder, counts)
        return relax.Tuple([*top(builder, x, 1, descending, count), *kth(builder, x, 1, count)])

    run = compile_module(module_of(body, ([n, m], dtype), ([1], "int64")), target)
    cases = [(1, 1), (63, 63), (200, 3), (2049, 1), (9000, 2), (9000, 700), (9000, 5000)]
    for length, count in cases + [(140_001, 1), (140_001, 140_000)] * (target == "llvm"):
        x = rows(rng, length, dtype)
        orders = order_of(x, descending)[:, :count], order_of(x, False)[:, count - 1 : count]
        expected = [y for order in orders for y in (np.take_along_axis(x, order, 1), order)]
        for pair in zip(run(x, np.array([count])), expected, strict=True):
            assert_same(*pair)
    with pytest.raises(RuntimeError if target == "plain" else ValueError, match="k is"):
        run(x, np.array([length + 1]))


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda-scrambled", marks=sample)])
def test_long_columns_are_sorted_and_totalled_in_parts(target, rng):
    def body(builder, x):
        whole = builder.emit(op.astype(x, "int32"))
        totals = op.cumsum(x, 0), op.cumsum(whole, 0, exclusive=True), op.cumprod(whole, 0)
        narrow = op.cumsum(op.astype(x, "float16"), 0)
        return relax.Tuple([op.argsort(x, 0, dtype="int64"), *totals, narrow])

    run = compile_module(module_of(body, ([n, 2], "float32")), target)
    for length in 0, 2048, 2049, 11_000:
        x = rng.choice(np.float32([-3, -1, 1, 3]), (length, 2))
        whole, sums = x.astype("i4"), x.cumsum(0)
        expected = sums, (sums - x).astype("i4"), whole.cumprod(0, "i4"), sums.astype("f2")
        for pair in zip(run(x), (np.argsort(x, 0, stable=True), *expected), strict=True):
            assert_same(*pair)
    assert (np.diff(run(rng.random((11_000, 2), "f4") ** 30)[1], axis=0) >= 0).all()


@sample
def test_gpu_threads_share_one_row():
    def busiest(body, length):
        run = compile_module(module_of(body, ([n], "float32")), "cuda-forward", fresh=True)
        with standin.recording() as log:
            run(np.arange(length, dtype="f4"))
        return max(launch.longest_thread for launch in log.launches)

    assert busiest(lambda _, x: op.cumsum(x, 0), 100_000) < 100_000 / 4
    assert busiest(lambda _, x: op.sort(x), 50_000) < 2 * busiest(lambda _, x: op.sort(x), 2048)


def test_kthvalue_and_median():
    def function(x):
        middle = x.median(1)
        return *x.kthvalue(3, 0, keepdim=True), x.kthvalue(2).values, middle.values, x.median()

    x = torch.randn(5, 4000)
    x[1, 7] = torch.nan
    agrees(function, [torch.randn(3, 4000)], [x])
