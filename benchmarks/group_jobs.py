"""The jobs that reduce by id, with each peer's spelling."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numba
import numpy as np
import polars
import pyarrow
import torch

import takeput

from . import loops
from .calls import Call

_ZIPF_EXPONENT = 1.2
_UFUNCS = {"sum": np.add, "max": np.maximum}


@dataclass(frozen=True)
class GroupBy:
    reduce: str  # or "count" for a histogram, or "argmax"
    groups: int
    order: str = "uniform"  # or zipf, or sorted
    row: tuple[int, ...] = ()
    dtype: str = "float64"
    layout: str = "C"
    elements: int = 4_000_000

    def contenders(self) -> tuple[dict[str, Call], Callable[[Any], np.ndarray]]:
        """Each one's call, and the function that makes a result comparable with the others."""
        rng, count = np.random.default_rng(0), self.elements // max((*self.row, 1))
        ids = rng.integers(0, self.groups, count)
        if self.order == "zipf":
            ids = (rng.zipf(_ZIPF_EXPONENT, count) - 1) % self.groups
        ids = np.sort(ids) if self.order == "sorted" else ids
        values = np.asarray(rng.random((count, *self.row)), self.dtype, self.layout)
        used = np.unique(ids)

        def of_used_groups(result: Any) -> np.ndarray:
            if isinstance(result, polars.DataFrame | pyarrow.Table):
                return polars.DataFrame(result).sort("id").drop("id").to_numpy()[:, 0]
            return np.asarray(result)[used]

        calls = {"takeput": self._ours(ids, values), **self._numpy(ids, values)}
        calls["Numba"] = partial(self._numba, ids, values, 1)
        calls["Numba prange"] = partial(self._numba, ids, values, numba.get_num_threads())
        if self.reduce != "argmax":
            calls["PyTorch"] = self._pytorch(*map(torch.from_numpy, (ids, values)))
        if self.reduce != "argmax" and not self.row:
            frame = polars.DataFrame({"id": ids, "value": values})
            table, total = frame.to_arrow(), getattr(polars.col("value"), self.reduce)()
            calls["Polars"] = lambda: frame.group_by("id").agg(total)
            calls["Arrow"] = lambda: table.group_by("id").aggregate([("value", self.reduce)])
        return calls, of_used_groups

    def _ours(self, ids: np.ndarray, values: np.ndarray) -> Call:
        if self.reduce == "argmax":
            return partial(takeput.segment_argmax, values, ids, self.groups)
        if self.reduce == "count":
            return lambda: takeput.put_(np.zeros(self.groups, np.int64), ids, 1, accumulate=True)
        return partial(takeput.segment_reduce, values, ids, self.groups, self.reduce)

    def _numpy(self, ids: np.ndarray, values: np.ndarray) -> dict[str, Call]:
        groups, counts = self.groups, partial(np.bincount, ids, minlength=self.groups)

        def at() -> np.ndarray:
            totals = np.zeros((groups, *self.row), self.dtype)  # no value is negative
            _UFUNCS[self.reduce].at(totals, ids, values)
            return totals

        def reduceat() -> np.ndarray:
            edges = np.searchsorted(ids, np.arange(groups + 1))
            ufunc = _UFUNCS.get(self.reduce, np.add)
            totals = ufunc.reduceat(values, edges[:-1].clip(max=len(ids) - 1))
            return totals / np.diff(edges).clip(1) if self.reduce == "mean" else totals

        calls: dict[str, Call] = {"NumPy reduceat": reduceat} if self.order == "sorted" else {}
        if self.reduce in _UFUNCS and not self.row:
            calls["NumPy at"] = at
        by_bincount = {
            "count": counts,
            "mean": lambda: counts(values) / counts().clip(1),
            "sum": lambda: (
                np.stack([counts(x) for x in values.T], 1) if self.row else counts(values)
            ),
        }
        if self.reduce in by_bincount:
            calls["NumPy bincount"] = by_bincount[self.reduce]
        return calls

    def _numba(self, ids: np.ndarray, values: np.ndarray, threads: int) -> np.ndarray:
        row = (2,) if self.reduce in ("mean", "argmax") else self.row
        dtype = np.int64 if self.reduce == "count" else self.dtype
        loop = {
            "sum": loops.add_rows if self.row else loops.add,
            "count": loops.count,
            "mean": loops.add_and_count,
            "max": loops.maximum,
            "argmax": loops.argmax,
        }[self.reduce]
        tables = loops.run(loop, np.zeros((threads, self.groups, *row), dtype), ids, values)
        if self.reduce == "argmax":
            return reduce(lambda a, b: np.where(b[:, :1] > a[:, :1], b, a), tables)[:, 1]
        ufunc = _UFUNCS.get(self.reduce, np.add)
        totals = reduce(lambda a, b: ufunc(a, b, out=a), tables)
        return totals[:, 0] / totals[:, 1].clip(1) if self.reduce == "mean" else totals

    def _pytorch(self, ids: torch.Tensor, values: torch.Tensor) -> Call:
        zeros = partial(values.new_zeros, self.groups, *self.row)
        if self.reduce == "count":
            return partial(torch.bincount, ids, minlength=self.groups)
        if self.row:
            return lambda: zeros().index_add_(0, ids, values)
        name = {"max": "amax"}.get(self.reduce, self.reduce)
        return lambda: zeros().scatter_reduce_(0, ids, values, name, include_self=name != "mean")
