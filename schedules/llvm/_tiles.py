"""Tiles of a row whose running totals stay in vector registers."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from tvm import tirx

from topi import tir
from topi.tir import Buffer, Code, Expr, Load, Var

from ..analysis import item_bytes
from ._intrinsics import keep_rolled, likely, shift_down, stream
from ._loops import store_at
from ._machine import LINE_BYTES, Machine
from ._prefetch import Upcoming

_NARROWEST_HALF = 2
WIDEST_TILE = 256
NARROW_TILE = 32  # for code that is seldom hot or cannot use vectors, and should compile quickly


Vectors = list[tuple[Expr, int]]  # each one's first column and length


class Tile:
    """Running totals for some `vectors` of columns. In expressions, `total` stands for one."""

    def __init__(self, code: Code, column: Var, total: Var, vectors: Vectors) -> None:
        self._code, self._column, self._total, self.vectors = code, column, total, vectors
        self.width = sum(length for _, length in vectors)
        self._totals = [code.array("totals", length, tir.dtype_of(total)) for _, length in vectors]

    def in_vector(self, value: Expr, start: Expr, length: int, lane: Expr) -> Expr:
        """Returns `value` for the columns `start + lane`. A subclass may simplify it."""
        return value

    def store(self, value: Expr, target: Load | None = None) -> None:
        """Store `value` in `target`, or else in the totals."""
        for (start, length), totals in zip(self.vectors, self._totals, strict=True):
            with self._code.lanes(length) as lane:
                here = {self._column: start + lane, self._total: totals[lane]}
                into = totals[lane] if target is None else target
                store_at(self._code, into, self.in_vector(value, start, length, lane), here)

    def finish(self, value: Expr, target: Load, streams: Expr) -> None:
        """Store `value` in `target`, non-temporally where `streams` holds.

        `streams` implies that the target's rows are whole cache lines.
        """
        code = self._code

        def streamed() -> None:
            for (start, length), totals in zip(self.vectors, self._totals, strict=True):
                staged = code.array("staged", length, tir.dtype_of(target))
                with code.lanes(length) as lane:
                    here = {self._column: start + lane, self._total: totals[lane]}
                    code.store(staged, lane, tir.substitute(value, here))
                stream(code, tir.substitute(target, {self._column: start}), staged, LINE_BYTES)

        has_lines = all(n * item_bytes(target) % LINE_BYTES == 0 for _, n in self.vectors)
        code.branch(has_lines and streams, streamed, partial(self.store, value, target))

    @contextmanager
    def in_blocks(self, first: Expr, last: Expr, joined: Buffer) -> Iterator[tuple[Expr, Expr]]:
        """Yields a range of terms in blocks for the caller to sum, and joins them in `joined`."""
        code, dtype, wide = self._code, tir.dtype_of(self._total), tir.dtype_of(joined)
        with code.loop(
            "block", shift_down(last - first + (tir.BLOCK_TERMS - 1), tir.BLOCK_TERMS)
        ) as block:
            keep_rolled(code)
            begin = code.once("begin", first + block * tir.BLOCK_TERMS)
            end = code.once("end", tirx.min(begin + tir.BLOCK_TERMS, last))
            yield begin, end
            with code.when(tirx.Not(likely(last - first <= tir.BLOCK_TERMS))):
                done = 0
                for (_, length), totals in zip(self.vectors, self._totals, strict=True):
                    with code.lanes(length) as lane:
                        earlier = tirx.Select(block > 0, joined[done + lane], tir.constant(0, wide))
                        code.store(joined, done + lane, earlier + totals[lane].astype(wide))
                        total = joined[done + lane].astype(dtype)
                        code.store(
                            totals, lane, tirx.Select(end < last, tir.constant(0, dtype), total)
                        )
                    done += length

    def prefetch(self, upcoming: Upcoming, element_bytes: int, far: Expr = tir.FALSE) -> None:
        """Prefetch each cache line of the tile's columns in the upcoming rows."""
        (first, length), (last, _) = self.vectors[0], self.vectors[-1]
        per_line = LINE_BYTES // element_bytes
        columns = [first + x for x in range(0, length + (length >= per_line), per_line)]
        columns += [last + (length - 1 - x) for x in range(0, length, per_line)]

        def each_line(is_far: bool) -> None:
            for column in columns:
                replace(upcoming, far=is_far).prefetch({self._column: column})

        self._code.branch(far, partial(each_line, True), partial(each_line, False))


def widest_tile(machine: Machine, total: Var) -> int:
    return min(machine.vector_bytes // item_bytes(total) * machine.registers // 2, WIDEST_TILE)


def each_tile(
    code: Code,
    column: Var,
    total: Var,
    columns: tuple[Expr, Expr],
    widest: int,
    body: Callable[[Tile], None],
) -> None:
    """Cover a range of `columns`. Two halves that overlap cover any width up to twice their own."""
    first, last = columns
    halves = [widest >> shift for shift in range(1, (widest // _NARROWEST_HALF).bit_length())]
    with code.loop("tile", shift_down(last - first + (widest - 1), widest)) as step:
        begin = code.once("begin", first + step * widest)
        end = code.once("end", tirx.min(begin + widest, last))

        def in_halves(half: int) -> None:
            body(Tile(code, column, total, [(begin, half), (end - half, half)]))

        def singly() -> None:
            with code.between("column", begin, end) as place:
                body(Tile(code, column, total, [(place, 1)]))

        code.first_of(
            *((end - begin >= x + (x > _NARROWEST_HALF), partial(in_halves, x)) for x in halves),
            (tir.TRUE, singly),
        )
