"""Writes the stages of a pass for one row. Lengths are constants, so vectors fit exactly."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from math import prod
from typing import Any

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Buffer, Code, Expr, Load, Var, i64

from ..analysis import Axes, Axis, Fold, Reduce, Store, cuts, is_cut, item_bytes, loads, stride
from ._intrinsics import stream
from ._lanes import wide_type
from ._loops import store_at
from ._machine import LINE_BYTES

_MAX_UNROLLED_NODES = 3000  # nodes of a row's expression, over all its vectors
_MAX_UNROLLED_VECTORS = 24  # more would not stay in registers anyway
_FEWEST_LANES = 4  # with fewer outputs, summing them side by side does not pay
Place = Callable[[Any], Any]  # substitutes the loop variables of a row into an expression


@dataclass(frozen=True)
class RowWriter:
    code: Code
    vector_bytes: int

    def run(self, stage: Store, streams: Expr = tir.FALSE) -> None:
        """Writes one stage.

        Where `streams` holds, the target's rows are whole cache lines and get non-temporal stores.
        """
        if not isinstance(stage, Reduce):
            self._map(stage, streams)
            return
        fold = Fold.of(stage)
        assert fold
        is_long = prod(int(x.extent) for x in stage.over) > tir.BLOCK_TERMS
        if stage.over and self._is_along(stage):
            with self._points(stage.axes, self._unrolls(stage.all_axes(), fold.term)) as place:
                total = fold.merge(place(stage.initial), self._total(fold, place(fold.term)))
                self._store(
                    place(stage.target), tir.substitute(place(stage.finish), {stage.total: total})
                )
            return
        total = self.row(stage.axes, wide_type(fold) if is_long else tir.dtype_of(stage.total))
        self.store(stage.axes, total, stage.initial.astype(tir.dtype_of(total)))
        self.add(fold, total)
        self.store(stage.axes, stage.target, fold.finished(stage.finish, total))

    def row(self, axes: Axes, dtype: str) -> Load:
        """Allocates a local array over `axes`, and returns its element at their variables."""
        extents = [int(axis.extent) for axis in axes]
        array = self.code.array("row", prod(extents), dtype)
        return array[tir.ravel_index([axis.var for axis in axes], extents)]

    def add(self, fold: Fold, total: Load) -> None:
        """Merges the terms of a reduction into a row of totals."""
        stage = fold.stage
        with self._points(stage.over, self._unrolls(stage.all_axes(), fold.term)) as place:
            term = place(fold.term).astype(tir.dtype_of(total))
            self.store(stage.axes, total, fold.merge(total, term))

    def store(self, axes: Axes, target: Load, value: Expr) -> None:
        if not axes:
            self._store(target, value)
            return
        unrolls, lanes = self._unrolls(axes, value), self._lanes([target, value])
        with self._points(axes[:-1], unrolls) as outer:
            for width, place in self._vectors(
                axes[-1], outer(value), lanes, unrolls, _as_one_width
            ):
                with self.code.lanes(width) as lane:
                    self._store(*place(outer([target, value]), lane))

    def _map(self, stage: Store, streams: Expr) -> None:
        code, axes, target = self.code, stage.axes, stage.target
        per_line = LINE_BYTES // item_bytes(target)
        if tir.is_constant(streams, 0) or int(axes[-1].extent) % per_line:
            self.store(axes, target, stage.value)
            return
        self.store(axes, row := self.row(axes, tir.dtype_of(target)), stage.value)
        first = tir.substitute(target, {axis.var: i64(0) for axis in axes})
        streamed = partial(stream, code, first, row.source, LINE_BYTES)
        code.branch(streams, streamed, partial(self.store, axes, target, row))

    def _total(self, fold: Fold, term: Expr) -> Expr:
        """Returns the total of `term` for one output, from partial totals in vector lanes."""
        code, over, dtype = self.code, fold.stage.over, tir.dtype_of(fold.stage.total)
        length, unrolls = int(over[-1].extent), self._unrolls(over, term)
        lanes = min(self._lanes([term, fold.stage.total]), 1 << length.bit_length() - 1)
        widths = [lanes >> shift for shift in range(lanes.bit_length())]
        partials: dict[int, Buffer] = {}
        for first, last in _pieces(over[-1], term):
            for width in {*_as_powers_of_two((last - first) % lanes), lanes} - partials.keys():
                partials[width] = code.array("partial", width, dtype)
                with code.lanes(width) as lane:
                    code.store(partials[width], lane, fold.identity)
        with self._points(over[:-1], unrolls) as outer:
            for width, place in self._vectors(
                over[-1], outer(term), lanes, unrolls, _as_powers_of_two
            ):
                with code.lanes(width) as lane:
                    found = fold.merge(partials[width][lane], place(outer(term), lane))
                    code.store(partials[width], lane, found)
        for wide, narrow in pairwise(widths):
            own, partials[narrow] = partials.get(narrow), code.array("half", narrow, dtype)
            with code.lanes(narrow) as lane:
                found = fold.merge(partials[wide][lane], partials[wide][lane + narrow])
                code.store(
                    partials[narrow], lane, found if own is None else fold.merge(found, own[lane])
                )
        return partials[1][0]

    def _vectors(
        self, axis: Axis, root: Expr, lanes: int, unrolls: bool, divide: Callable[[int], list[int]]
    ) -> Iterator[tuple[int, Callable[[Any, Expr], Any]]]:
        """Yields each vector's width, and a function that places an expression at a lane of it.

        `divide` splits the remainder after the whole vectors into narrower widths.
        """
        for first, last in _pieces(axis, root):
            whole, rest = divmod(last - first, lanes)

            def placed(start: Any, first: int = first) -> Callable[[Any, Expr], Any]:
                return lambda x, lane: tir.substitute(
                    _with_branches_resolved(x, axis.var, first), {axis.var: start + lane}
                )

            if whole:
                with self._loop(whole, unrolls) as step:
                    yield lanes, placed(first + step * lanes)
            for width in divide(rest):
                yield width, placed(last - rest)
                rest -= width

    @contextmanager
    def _points(self, axes: Axes, unrolls: bool) -> Iterator[Place]:
        with ExitStack() as loops:
            at = {x.var: loops.enter_context(self._loop(int(x.extent), unrolls)) for x in axes}
            yield lambda root: tir.substitute(root, at)

    def _loop(self, count: int, unrolls: bool) -> Any:
        return (self.code.unrolled if unrolls else self.code.loop)("step", count)

    def _store(self, target: Load, value: Expr) -> None:
        store_at(self.code, target, value, {})

    def _lanes(self, root: list[Expr]) -> int:
        is_wide = any(tir.dtype_of(x) == "float64" for x in [*root, *loads(root)])
        return self.vector_bytes // (8 if is_wide else 4)

    def _unrolls(self, axes: Axes, value: Expr) -> bool:
        *outer, last = [int(x.extent) for x in axes] or [1]
        vectors = prod(outer) * -(-last * item_bytes(value) // self.vector_bytes)
        nodes = len(tir.collect(value, tvm.ir.Expr))
        return vectors <= _MAX_UNROLLED_VECTORS and vectors * nodes <= _MAX_UNROLLED_NODES

    def _is_along(self, stage: Reduce) -> bool:
        """Whether vectors should run along the last reduced axis, and not across the outputs."""
        if not stage.axes:
            return True

        def is_dense(axis: Axis) -> bool:
            steps = [stride(load, axis.var) for load in loads(stage.value)]
            return all(tir.is_constant(x, 0) or tir.is_constant(x, 1) for x in steps)

        across = stage.axes[-1]
        return not (is_dense(across) and int(across.extent) >= _FEWEST_LANES)


def _pieces(axis: Axis, root: Expr) -> list[tuple[int, int]]:
    length = int(axis.extent)
    return list(pairwise([0, *(x for x in cuts(root, axis.var) if 0 < x < length), length]))


def _with_branches_resolved(root: Any, var: Var, place: int) -> Any:
    """Returns `root` with its branches on `var` resolved for the piece that contains `place`."""

    def decided(test: Any) -> Expr:
        return tir.constant(place < int(test.b), "bool") if is_cut(test, var) else test

    def taken(call: Any) -> Expr:
        condition, *sides = call.args
        return sides[not int(condition)] if isinstance(condition, tirx.IntImm) else call

    return tir.rewrite_calls(tir.rewrite(root, tirx.LT, decided), tir.IF_THEN_ELSE, taken)


def _as_one_width(count: int) -> list[int]:
    return [count] * bool(count)


def _as_powers_of_two(count: int) -> list[int]:
    return [1 << k for k in reversed(range(count.bit_length())) if count >> k & 1]
