"""The rows along one axis of a tensor, cut into parts for threads to share."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

from tvm import te, tirx

from ..spec import Dim
from ..tir import Code, Expr, i64, product, simplify, unravel_index

MOST_PARTS = 64
_MIN_PART_SIZE = 2048  # a shorter part would not repay the work of joining it to the others


class Part(NamedTuple):
    row: Expr
    number: Expr
    start: Expr
    size: Expr
    at: Callable[[Expr], list[Expr]]  # the coordinates of the row's element `k`


class Rows:
    """Cuts rows into parts by their lengths alone, so no result depends on the thread count."""

    def __init__(self, a: te.Tensor, axis: int, least_part: Dim = 0) -> None:
        self._axis, self._others = axis, [dim for k, dim in enumerate(a.shape) if k != axis]
        self.count, self.length = product(self._others), i64(a.shape[axis])
        wanted = tirx.max(
            _ceiling(self.length, MOST_PARTS), tirx.max(i64(least_part), _MIN_PART_SIZE)
        )
        self.part_size = simplify(tirx.max(tirx.min(wanted, self.length), 1))
        self.parts = _ceiling(self.length, self.part_size)

    @contextmanager
    def each_part(self, code: Code, parts: Expr | None = None) -> Iterator[Part]:
        """A parallel loop over the first `parts` parts of every row, by default all of them."""
        parts = self.parts if parts is None else parts
        with code.loop("part", self.count * parts, tirx.ForKind.PARALLEL) as point:
            row, number = (code.once("at", x) for x in unravel_index(point, [self.count, parts]))
            others = [code.once("coord", x) for x in unravel_index(row, self._others)]
            start = code.once("start", number * self.part_size)
            size = code.once("size", tirx.min(self.part_size, self.length - start))
            before, after = others[: self._axis], others[self._axis :]
            yield Part(row, number, start, size, lambda k: [*before, k, *after])


def _ceiling(dividend: Expr, divisor: Dim) -> Expr:
    return tirx.truncdiv(dividend + divisor - 1, divisor)
