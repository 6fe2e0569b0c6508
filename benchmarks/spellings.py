"""An operator, beside an expression and a `te.compute` that spell the same loops."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import tvm
from tabulate import tabulate
from tvm import te

import schedules
import takeput

from .calls import Call
from .timing import medians, show

_SIZES = (200_000, 64), (4000, 64), (20_000, 300), (100_000, 8)  # of the table
_COUNT, _BAG = 200_000, 20


def _kernel(define: Callable[..., te.Tensor], *arrays: np.ndarray) -> Call:
    """With Python's ints as lengths, as a newcomer to TVM writes them."""
    inputs = [te.placeholder(x.shape, str(x.dtype)) for x in arrays]
    result, target = define(*inputs), schedules.resolve_target("llvm")
    kernel = tvm.compile(
        schedules.apply(te.create_prim_func([*inputs, result]), target), target
    ).jit()["main"]
    out = np.empty([int(n) for n in result.shape], str(result.dtype))

    def call() -> np.ndarray:
        kernel(*arrays, out)
        return out

    return call


def _bag(a: te.Tensor, i: te.Tensor) -> te.Tensor:
    j = te.reduce_axis((0, i.shape[1]))
    return te.compute((i.shape[0], a.shape[1]), lambda b, k: te.sum(a[i[b, j], k], j))


def _dot(a: te.Tensor, i: te.Tensor, j: te.Tensor) -> te.Tensor:
    k = te.reduce_axis((0, a.shape[1]))
    return te.compute(i.shape, lambda e: te.sum(a[i[e], k] * a[j[e], k], k))


def _take(a: te.Tensor, i: te.Tensor) -> te.Tensor:
    return te.compute((i.shape[0], a.shape[1]), lambda n, k: a[i[n], k])


def _spellings(shape: tuple[int, int]) -> Iterator[tuple[str, dict[str, Call]]]:
    rng = np.random.default_rng(0)
    a, (i, j) = rng.random(shape, np.float32), rng.integers(0, shape[0], (2, _COUNT))
    v, bags = rng.random((_COUNT, shape[1]), np.float32), i.reshape(-1, _BAG)

    def ways(operator: Call, text: str, define: Any = None, **given: Any) -> dict[str, Call]:
        calls = {"operator": operator, "expression": partial(takeput.expression(text), **given)}
        return calls | ({"te.compute": _kernel(define, *given.values())} if define else {})

    yield "take", ways(partial(takeput.take, a, i, 0), "y[n, k] = a[i[n], k]", _take, a=a, i=i)
    add = partial(takeput.index_add, a, 0, i, v)
    yield "index_add", ways(add, "y[i[n], k] += v[n, k]", y=a, i=i, v=v)
    bag = partial(takeput.embedding_bag, a, bags)
    yield "bag", ways(bag, "y[b, k] += a[i[b, j], k]", _bag, a=a, i=bags)
    dot = partial(takeput.gather_dot, a, i, a, j)
    yield "gather_dot", ways(dot, "s[e] += a[i[e], k] * a[j[e], k]", _dot, a=a, i=i, j=j)


def report(rounds: int) -> str:
    rows = []
    for shape in _SIZES:
        for name, calls in _spellings(shape):
            for call in calls.values():
                np.testing.assert_allclose(call(), calls["operator"](), 1e-4)
            own, *others = medians(calls, rounds).values()
            rows.append([name, f"{shape[0]:,} x {shape[1]}", show(own), *(x / own for x in others)])
    headers = "Operator", "Table", "Its time", "Expression / operator", "te.compute / operator"
    return tabulate(rows, headers, "github", floatfmt=".2f")
