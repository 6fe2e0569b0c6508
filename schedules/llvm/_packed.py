"""CPU rules for quantised rows: gathers and bags that widen bytes, or half bytes, to floats.

The row's width is static, and each vector starts at a multiple of its own length. So a vector lies
in one block of columns, whose scale is one number, and starts on a whole byte.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import gcd

import tvm
from tvm import tirx

from topi import tir
from topi.spec import is_float
from topi.tir import Binary, Expr, Load, Root, Var, i64

from ..analysis import (
    Fold,
    Map,
    Reduce,
    Step,
    Store,
    Values,
    item_bytes,
    offset_of,
    size,
    stride,
    values_at,
)
from ._lookahead import later_members, unclamped_members
from ._loops import store_at
from ._machine import LINE_BYTES, Context
from ._positions import bind_likely_positions
from ._prefetch import Upcoming, from_memory, indexed_loads
from ._threads import Share, share_out
from ._tiles import Tile
from ._totals import Totals
from ._work import MISS_WORK, beyond_cache

_QUOTIENTS, _REMAINDERS = (tirx.Div, tirx.FloorDiv), (tirx.Mod, tirx.FloorMod)
_ROWS_AHEAD = 48
_NEAR_ROWS = 8
_SINGLE_PREFETCH_ROWS = 12
_WORD_BYTES = 4


def gather_packed_rows(context: Context, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Map) or not (row := _PackedRow.of(context, stage)):
        return None
    code, lead, tables = context.code, stage.axes[:-1], indexed_loads([stage.value])

    def gather(point: Expr, span: _Span) -> None:
        def later(rows: Expr) -> Upcoming:
            return Upcoming.at(
                code, tables, values_at(lead, tirx.min(point + rows, size(lead) - 1))
            )

        span.prefetch(later)
        here = tir.substitute((stage.target, stage.value), values_at(lead, point))
        target, value = bind_likely_positions(code, here, context.flag)
        for start, length in span.vectors:
            with code.lanes(length) as lane:
                vector = row.in_vector(value, start, length, lane)
                store_at(code, target, vector, {row.column: start + lane})

    def body(share: Share) -> None:
        with code.between("point", *share.of(code, size(lead))) as point:
            for span in row.spans():
                gather(point, span)

    share_out(context, size(lead) * (row.width * item_bytes(stage.target) + MISS_WORK), body)
    return "gather packed rows"


def reduce_packed_rows(context: Context, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Reduce) or not (row := _PackedRow.of(context, stage)):
        return None
    if not (totals := _PackedTotals.of(context, Fold.of(stage))):
        return None
    totals.row = row
    totals.run()
    return "gather-reduce packed rows"


class _PackedTotals(Totals):
    row: "_PackedRow"

    @property
    def unit(self) -> int:
        return 1 << self.row.width.bit_length()  # its tiles are static, so a row is never divided

    def each_tile(
        self, columns: tuple[Expr, Expr], widest: int, body: Callable[[Tile], None]
    ) -> None:
        with self.context.code.when(columns[0] < columns[1]):
            for span in self.row.spans():
                body(_PackedTile(span, self.stage.total))

    def add_members(self, tile: Tile, at: Values, first: Expr, last: Expr, share: Share) -> None:
        context, code, stage = self.context, self.context.code, self.stage
        assert isinstance(tile, _PackedTile)
        tables, span = indexed_loads([stage.value]), tile.span

        def loop(later: Callable[[Values, Expr], Upcoming] | None, is_far: bool = True) -> None:
            with self.each_member(at, first, last) as here:
                if later:
                    span.prefetch(partial(later, here), is_far)
                tile.store(
                    bind_likely_positions(code, tir.substitute(stage.value, here), context.flag)
                )

        clamped = tir.TRUE, partial(later_members, context, stage)
        has_room, later = unclamped_members(context, stage, last, i64(_ROWS_AHEAD)) or clamped
        prefetches = tirx.all(beyond_cache(context, tables), tir.substitute(has_room, at))
        code.first_of(
            (tirx.Not(prefetches), partial(loop, None)),
            (from_memory(context, tables), partial(loop, later)),
            (tir.TRUE, partial(loop, later, is_far=False)),
        )


class _PackedTile(Tile):
    def __init__(self, span: "_Span", total: Var) -> None:
        super().__init__(span.row.context.code, span.row.column, total, span.vectors)
        self.span = span

    def in_vector(self, value: Expr, start: Expr, length: int, lane: Expr) -> Expr:
        return self.span.row.in_vector(value, start, length, lane)


@dataclass(frozen=True)
class _PackedRow:
    context: Context
    column: Var
    width: int
    lanes: int

    @staticmethod
    def of(context: Context, stage: Store) -> "_PackedRow | None":
        if not stage.axes or not isinstance(stage.axes[-1].extent, tirx.IntImm):
            return None
        column, width = stage.axes[-1].var, int(stage.axes[-1].extent)
        choosers = [index.raw for index in tir.positions(stage.value)]
        choosers += [axis.extent for axis in stage.all_axes()]
        narrow = [
            x for x in indexed_loads([stage.value]) if item_bytes(x) == 1 and tir.uses(x, column)
        ]
        if not (width and narrow and is_float(tir.dtype_of(stage.target))) or tir.uses(
            choosers, column
        ):
            return None
        lanes = context.machine.vector_bytes // _WORD_BYTES
        for quotient in tir.collect(stage.value, _QUOTIENTS):
            if (divisor := _divisor(quotient, column)) > 2:
                lanes = gcd(lanes, divisor)
        return _PackedRow(context, column, width, lanes)

    def spans(self) -> Iterator["_Span"]:
        """Yields the row in spans, each of as many columns as half of the registers hold."""
        widest = self.lanes * self.context.machine.registers // 2
        whole, rest = divmod(self.width, widest)
        if whole:
            with self.context.code.loop("tile", whole) as number:
                yield _Span(self, number * widest, widest)
        if rest:
            yield _Span(self, i64(whole * widest), rest)

    def in_vector(self, root: Root, start: Expr, length: int, lane: Expr) -> Root:
        """Rewrites `root` for columns `start + lane`, without divisions that TVM scalarises."""
        column = self.column

        def fixed(quotient: Binary) -> Expr:
            divisor = _divisor(quotient, column)
            is_fixed = divisor and divisor % length == 0
            return tirx.truncdiv(start, i64(divisor)) if is_fixed else quotient

        def parity(remainder: Binary) -> Expr:
            is_parity = length > 1 and _divisor(remainder, column) == 2
            return lane & 1 if is_parity else remainder

        def paired(load: Load) -> Expr:
            if item_bytes(load) != 1 or not tir.uses(load, column) or not _is_paired(load, column):
                return load
            first = tir.substitute(offset_of(load), {column: start})
            return _each_byte_twice(lambda k: load.source[first + k], length, lane)

        root = tir.rewrite(tir.rewrite(root, _QUOTIENTS, fixed), _REMAINDERS, parity)
        return tir.rewrite(root, tvm.ir.TensorLoad, paired)


@dataclass(frozen=True)
class _Span:
    row: _PackedRow
    begin: Expr
    length: int

    @property
    def vectors(self) -> list[tuple[Expr, int]]:
        """Each vector's start and length: whole vectors, then smaller powers of two."""
        found, done = [], 0
        while done < self.length:
            length = min(self.row.lanes, 1 << (self.length - done).bit_length() - 1)
            found.append((self.begin + done, length))
            done += length
        return found

    def prefetch(self, later: Callable[[Expr], Upcoming], is_far: bool = True) -> None:
        """Prefetches a distant row from memory into L2, and a near row's codes into L1.

        Without `is_far`, the table lies in the shared cache, so one prefetch is enough.
        """
        column, machine = self.row.column, self.row.context.machine
        turns = [(_ROWS_AHEAD, True), (_NEAR_ROWS, False)][: 1 + machine.has_two_prefetch_levels]
        if machine.tracks_few_misses or not is_far:
            turns = [(_SINGLE_PREFETCH_ROWS, False)]
        for turn, (rows, far) in enumerate(turns):
            upcoming = later(i64(rows))
            lines = [
                tir.substitute(load, {column: self.begin + place})
                for load in upcoming.accesses
                for place in (self._lines(load) if tir.uses(load, column) else [0] * (turn == 0))
            ]
            replace(upcoming, accesses=lines, far=far).prefetch({})

    def _lines(self, load: Load) -> list[int]:
        """Returns one column in each cache line that `load` reaches."""
        divisors = [_divisor(x, self.row.column) for x in tir.collect(load, _QUOTIENTS)]
        per_line = LINE_BYTES * max([1, *divisors]) // item_bytes(load)
        return sorted({*range(0, self.length, per_line), self.length - 1})


def _divisor(division: Binary, column: Var) -> int:
    """Returns `k` if `division` divides `column` by a constant `k`, and otherwise 0."""
    return (
        int(division.b)
        if tir.equal(division.a, column) and isinstance(division.b, tirx.IntImm)
        else 0
    )


def _is_paired(load: Load, column: Var) -> bool:
    """Whether the offset is `column // 2` plus terms that do not depend on `column`."""
    half = tirx.Var("half", "int64")
    halved = tir.rewrite(load, _QUOTIENTS, lambda x: half if _divisor(x, column) == 2 else x)
    return not tir.uses(halved, column) and tir.is_constant(stride(halved, half), 1)


def _each_byte_twice(byte: Callable[[int], Load], length: int, lane: Expr) -> Expr:
    """Returns `byte(lane // 2)`, as shifts of whole words. LLVM merges a word's loads into one."""
    count, words = length // 2, []
    for first in range(0, count, _WORD_BYTES):
        word = byte(first).astype("uint32")
        for k in range(1, min(_WORD_BYTES, count - first)):
            word = word | byte(first + k).astype("uint32") << tirx.const(8 * k, "uint32")
        words.append(word)
    chosen = words.pop()
    while words:
        chosen = tirx.Select(lane < 2 * _WORD_BYTES * len(words), words.pop(), chosen)
    shift = ((lane >> 1 & _WORD_BYTES - 1) * 8).astype("uint32")
    return (chosen >> shift).astype(tir.dtype_of(byte(0)))
