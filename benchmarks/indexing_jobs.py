"""The jobs that read or write by an index or a mask, with each peer's spelling.

A job's `contenders` are calls that give the same array. A write is in place, on the contender's own
copy of the data.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod
from typing import Any

import numpy as np
import scipy.sparse
import torch

import takeput

from . import loops
from .calls import Call

Contenders = tuple[dict[str, Call], Callable[[Any], np.ndarray]]


@dataclass(frozen=True)
class OnArray:
    shape: tuple[int, ...]
    dtype: str = "float64"
    layout: str = "C"  # or F, or "strided" for every second slice of a longer array

    def data(self, shape: tuple[int, ...] | None = None) -> np.ndarray:
        """The same small whole numbers on every call, so that sums are exact in any order."""
        length, *rest = shape or self.shape
        step = 2 if self.layout == "strided" else 1
        values = np.random.default_rng(0).integers(0, 8, (length * step, *rest), np.uint8)
        return np.asarray(values, self.dtype, "F" if self.layout == "F" else "C")[::step]


@dataclass(frozen=True, kw_only=True)
class _ByIndex(OnArray):
    count: int
    axis: int = 0
    order: str = "uniform"  # or reversed, distinct, or "near" for neighbours in a mesh
    index_type: str = "int64"

    def ids(self) -> np.ndarray:
        rng, length = np.random.default_rng(1), self.shape[self.axis]
        steps = np.arange(self.count)
        return {
            "uniform": lambda: rng.integers(0, length, self.count),
            "reversed": lambda: length - 1 - steps,
            "distinct": lambda: rng.permutation(length)[: self.count],
            "near": lambda: (
                (steps * length // self.count + rng.integers(0, 999, self.count)) % length
            ),
        }[self.order]().astype(self.index_type)

    @property
    def kind(self) -> str:
        return "elements" if len(self.shape) == 1 else "columns" if self.axis else "rows"


class Take(_ByIndex):
    def contenders(self) -> Contenders:
        a, ids, axis = self.data(), self.ids(), self.axis
        tensor, wide_ids = torch.from_numpy(a), torch.from_numpy(ids.astype(np.int64))
        return {
            "takeput": partial(takeput.take, a, ids, axis),
            "NumPy take": partial(a.take, ids, axis),
            "NumPy key": partial(a.__getitem__, (slice(None),) * axis + (ids,)),
            "PyTorch": partial(tensor.index_select, axis, wide_ids),
            **loops.contenders(getattr(loops, f"take_{self.kind}"), a, ids),
        }, np.asarray


@dataclass(frozen=True, kw_only=True)
class Write(_ByIndex):
    adds: bool

    def contenders(self) -> Contenders:
        ids, axis, verb = self.ids(), self.axis, "add" if self.adds else "copy"
        values = self.data((*self.shape[:axis], self.count, *self.shape[axis + 1 :]))
        ours, numpy, key = self.data(), self.data(), (slice(None),) * axis + (ids,)

        def by_numpy() -> np.ndarray:
            (partial(np.add.at, numpy) if self.adds else numpy.__setitem__)(key, values)
            return numpy

        loop = getattr(loops, f"{verb}_to_{self.kind}")
        calls = {
            "takeput": partial(
                getattr(takeput, f"index_{verb}"), ours, axis, ids, values, out=ours
            ),
            "NumPy": by_numpy,
            **_each_on_its_own(loop, self.data, ids, values),
        }
        if self.adds or self.order == "distinct":  # PyTorch's threads race on a repeated index
            write = getattr(torch.from_numpy(self.data()), f"index_{verb}_")
            operands = map(torch.from_numpy, (ids.astype(np.int64), values))
            calls["PyTorch"] = partial(write, axis, *operands)
        return calls, np.asarray


@dataclass(frozen=True, kw_only=True)
class AlongRows(OnArray):
    """Some elements of each row, which are read, or else set to 1."""

    count: int
    writes: bool = False

    def contenders(self) -> Contenders:
        a, (rows, width) = self.data(), self.shape
        ids = np.random.default_rng(1).integers(0, width, (rows, self.count))
        tensor, numpy = torch.from_numpy(self.data()), self.data()
        if not self.writes:
            return {
                "takeput": partial(takeput.take_along_axis, a, ids, 1),
                "NumPy": partial(np.take_along_axis, a, ids, 1),
                "PyTorch": partial(tensor.gather, 1, torch.from_numpy(ids)),
                **loops.contenders(loops.take_along_rows, a, ids),
            }, np.asarray
        return {
            "takeput": partial(takeput.scatter_elements, a, ids, 1, 1, out=a),
            "NumPy": lambda: (np.put_along_axis(numpy, ids, 1, 1), numpy)[1],
            "PyTorch": partial(tensor.scatter_, 1, torch.from_numpy(ids), 1),
            **_each_on_its_own(loops.put_along_rows, self.data, ids, 1),
        }, np.asarray


@dataclass(frozen=True, kw_only=True)
class Points(OnArray):
    """`a[y, x]`, which is read, or else added to."""

    count: int
    adds: bool = False

    def contenders(self) -> Contenders:
        a, rng = self.data(), np.random.default_rng(1)
        key = tuple(rng.integers(0, length, self.count) for length in self.shape)
        tensor, torch_key = torch.from_numpy(self.data()), tuple(map(torch.from_numpy, key))
        if not self.adds:
            return {
                "takeput": partial(takeput.index, a, key),
                "NumPy": partial(a.__getitem__, key),
                "PyTorch": partial(tensor.__getitem__, torch_key),
                **loops.contenders(loops.take_points, a, *key),
            }, np.asarray
        values, numpy = self.data((self.count,)), self.data()
        return {
            "takeput": partial(takeput.index_put, a, key, values, True, out=a),
            "NumPy": lambda: (np.add.at(numpy, key, values), numpy)[1],
            "PyTorch": partial(tensor.index_put_, torch_key, torch.from_numpy(values), True),
            **_each_on_its_own(loops.add_to_points, self.data, *key, values),
        }, np.asarray


@dataclass(frozen=True, kw_only=True)
class Masked(OnArray):
    """`a[mask]`, which is read, or else set to 0. The mask covers `axes` axes."""

    share: float | None  # of the mask that is true, at random; None for a disc
    axes: int = 1
    writes: bool = False

    def contenders(self) -> Contenders:
        a, covered = self.data(), self.shape[: self.axes]
        if self.share is None:
            mask = sum((2 * x / x.size - 1) ** 2 for x in np.indices(covered, sparse=True)) < 0.8
        else:
            mask = np.random.default_rng(1).random(covered) < self.share
        row = self.shape[self.axes :]
        flat, rows = (lambda: self.data().reshape(-1, *row)), "_rows" * len(row)
        tensor, torch_mask = torch.from_numpy(self.data()), torch.from_numpy(mask)
        if not self.writes:
            return {
                "takeput": partial(takeput.index, a, mask),
                "NumPy key": partial(a.__getitem__, mask),
                "NumPy compress": partial(flat().compress, mask.ravel(), 0),
                "PyTorch": partial(tensor.__getitem__, torch_mask),
                **loops.contenders(getattr(loops, f"read_masked{rows}"), flat(), mask.ravel()),
            }, np.asarray
        keyed, copied, where = self.data(), self.data(), mask.reshape(covered + (1,) * len(row))
        return {
            "takeput": partial(takeput.index_put, a, mask, 0, out=a),
            "NumPy key": lambda: (keyed.__setitem__(mask, 0), keyed)[1],
            "NumPy copyto": lambda: (np.copyto(copied, 0, where=where), copied)[1],
            "PyTorch": partial(tensor.masked_fill_, torch.from_numpy(where), 0),
            **_each_on_its_own(getattr(loops, f"fill_masked{rows}"), flat, mask.ravel(), 0),
        }, np.ravel


@dataclass(frozen=True, kw_only=True)
class Stencil(OnArray):
    """The product of a CSR matrix and a vector. Each point of a grid has its nearest neighbours."""

    def contenders(self) -> Contenders:
        size, x = prod(self.shape), self.data().ravel()
        steps = [prod(self.shape[axis + 1 :]) for axis in range(len(self.shape))]
        diagonals = [0, *steps, *(-step for step in steps)]
        matrix = scipy.sparse.diags_array(
            range(1, len(diagonals) + 1), offsets=diagonals, shape=(size, size), dtype=self.dtype
        ).tocsr()
        parts = offsets, columns, values = matrix.indptr, matrix.indices, matrix.data
        rows = takeput.Segments.from_offsets(offsets)
        tensor = torch.sparse_csr_tensor(*map(torch.from_numpy, parts), check_invariants=False)
        return {
            "takeput": partial(takeput.gather_reduce, x, columns, rows, weights=values),
            "SciPy": partial(matrix.dot, x),
            "PyTorch": partial(tensor.mv, torch.from_numpy(x)),
            **loops.contenders(loops.csr_product, *parts, x),
        }, np.asarray


def _each_on_its_own(
    loop: Callable[..., Any], data: Callable[[], np.ndarray], *others: Any
) -> dict[str, Call]:
    return {name: loops.contenders(loop, data(), *others)[name] for name in loops.contenders(loop)}
