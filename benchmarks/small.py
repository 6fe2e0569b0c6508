"""Small calls of every operator beside PyTorch's, each at lengths that no earlier call had.

A second table has calls on 100 elements beside NumPy's.
"""

import random
import statistics
import time
import timeit
from collections.abc import Callable, Iterator
from itertools import islice, product
from typing import Any

import numpy as np
import pandas
import torch
from tabulate import tabulate
from torch.nn import functional

import takeput as tp

from .timing import show

_CALLS = 500
Spelling = Callable[..., Any]
# Of a table `a`, row ids `i`, rows `v`, ids `e` in the shape of `v`, and pairs of ids `p`.
_OPERATORS: dict[str, tuple[Spelling, Spelling]] = {
    "take": (lambda x: tp.take(x.a, x.i, 0), lambda x: x.a.index_select(0, x.i)),
    "take_along_axis": (
        lambda x: tp.take_along_axis(x.a, x.e, 0),
        lambda x: torch.take_along_dim(x.a, x.e, 0),
    ),
    "gather_elements": (lambda x: tp.gather_elements(x.a, x.e), lambda x: x.a.gather(0, x.e)),
    "gather_nd": (lambda x: tp.gather_nd(x.a, x.p), lambda x: x.a[x.p.unbind(1)]),
    "index, `a[i, 2:9]`": (lambda x: tp.index(x.a, (x.i, slice(2, 9))), lambda x: x.a[x.i, 2:9]),
    "embedding_bag": (
        lambda x: tp.embedding_bag(x.a, x.p),
        lambda x: functional.embedding_bag(x.p, x.a, mode="sum"),
    ),
    "put": (lambda x: tp.put(x.a, x.e, x.v), lambda x: x.a.put(x.e, x.v)),
    "index_add": (lambda x: tp.index_add(x.a, 0, x.i, x.v), lambda x: x.a.index_add(0, x.i, x.v)),
    "index_add, in place": (
        lambda x: tp.index_add(x.own, 0, x.i, x.v, out=x.own),
        lambda x: x.own.index_add_(0, x.i, x.v),
    ),
    "index_copy": (
        lambda x: tp.index_copy(x.a, 0, x.i, x.v),
        lambda x: x.a.index_copy(0, x.i, x.v),
    ),
    "index_fill": (lambda x: tp.index_fill(x.a, 0, x.i, 2), lambda x: x.a.index_fill(0, x.i, 2)),
    "index_reduce, mean": (
        lambda x: tp.index_reduce(x.a, 0, x.i, x.v, "mean"),
        lambda x: x.a.index_reduce(0, x.i, x.v, "mean"),
    ),
    "scatter_elements": (
        lambda x: tp.scatter_elements(x.a, x.e, x.v, 0, "add"),
        lambda x: x.a.scatter_add(0, x.e, x.v),
    ),
    "scatter_nd": (
        lambda x: tp.scatter_nd(x.a, x.column, x.v),
        lambda x: x.a.index_put((x.i,), x.v),
    ),
    "index_put": (lambda x: tp.index_put(x.a, x.i, x.v), lambda x: x.a.index_put((x.i,), x.v)),
}


class _Operands:
    def __init__(self, rows: int, width: int, count: int, kind: str) -> None:
        tracked = kind == "gradient"
        self.a = torch.rand(rows, width, requires_grad=tracked)
        self.v = torch.rand(count, width, requires_grad=tracked)
        self.i, self.e = torch.randint(rows, (count,)), torch.randint(rows, (count, width))
        self.p, self.column = torch.randint(min(rows, width), (count, 2)), self.i[:, None]
        self.own = torch.rand(rows, width)
        if kind == "arrays":
            vars(self).update({name: x.numpy() for name, x in vars(self).items()})


def report(rounds: int) -> str:
    lengths = list(product(range(12, 44), range(12, 44), range(2, 17)))
    random.Random(0).shuffle(lengths)
    unseen = iter(lengths)
    columns = [_medians(kind, unseen, rounds) for kind in ("arrays", "tensors", "gradient")]
    rows = [
        [name, *(f"{show(x[name][0])} ({x[name][0] / x[name][1]:.2f})" for x in columns)]
        for name in _OPERATORS
    ]
    headers = ["Time (over PyTorch's)", "Arrays", "Tensors", "Tracking gradients"]
    return f"{tabulate(rows, headers, 'github', disable_numparse=True)}\n\n{_beside_numpy(rounds)}"


def _beside_numpy(rounds: int) -> str:
    rng = np.random.default_rng(0)
    a, ids, groups = rng.random(100), rng.integers(0, 100, 100), rng.integers(0, 10, 100)
    mask, listed, series = a > 0.5, ids.tolist(), pandas.Series(a)
    pairs = {
        "take": (lambda: tp.take(a, ids), lambda: a.take(ids)),
        "take, by a list": (lambda: tp.take(a, listed), lambda: a.take(listed)),
        "take, from a Series": (lambda: tp.take(series, ids), lambda: series.to_numpy().take(ids)),
        "sum": (lambda: tp.segment_reduce(a, groups, 10), lambda: np.bincount(groups, a, 10)),
        "sum, uncounted": (lambda: tp.segment_reduce(a, groups), lambda: np.bincount(groups, a)),
        "mask": (lambda: tp.index(a, mask), lambda: a[mask]),
    }
    rows = []
    for name, pair in pairs.items():
        np.testing.assert_allclose(*(call() for call in pair))
        turns = [
            [timeit.timeit(x, number=_CALLS) / _CALLS for x in pair] for _ in range(9 * rounds)
        ]
        ours, theirs = np.median(turns, 0)
        rows.append([name, show(ours), show(theirs), theirs / ours])
    return tabulate(
        rows, ["On 100 elements", "takeput", "NumPy", "Ratio"], "github", floatfmt=".2f"
    )


def _medians(kind: str, unseen: Iterator[Any], rounds: int) -> dict[str, list[float]]:
    """For each operator, our seconds per call and PyTorch's."""
    samples: dict[str, list[list[float]]] = {name: [[], []] for name in _OPERATORS}
    kinds = kind, "tensors" if kind == "arrays" else kind
    for turn in range(rounds + 1):  # the first round loads the kernels
        lengths = list(islice(unseen, _CALLS))
        both = [[_Operands(*x, each) for x in lengths] for each in kinds]
        # Whichever goes first finds its operands out of the cache.
        for name, spellings in random.Random(turn).sample([*_OPERATORS.items()], len(_OPERATORS)):
            for times, call, operands in zip(samples[name], spellings, both, strict=True):
                began = time.perf_counter()
                for x in operands:
                    call(x)
                times.append((time.perf_counter() - began) / len(operands))
    return {name: [statistics.median(x[1:]) for x in pair] for name, pair in samples.items()}
