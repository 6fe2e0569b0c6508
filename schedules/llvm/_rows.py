"""Writing one row, a cache line at a time, with ordinary or non-temporal stores."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from topi import tir
from topi.tir import Expr, Load, i64

from .. import analysis
from ..analysis import Axis, Values
from ._intrinsics import keep_rolled, prefetch, shift_down, stream
from ._loops import elements_per_line, lane_count, store_at, vectors
from ._machine import LINE_BYTES, STREAM_UNIT_BYTES, Context
from ._prefetch import Upcoming


def worth_streaming(context: Context, target: Load, written_bytes: Expr) -> Expr:
    """Whether so much is written that non-temporal stores pay."""
    if not context.machine.can_stream or tir.dtype_of(target) == "bool":
        return tir.FALSE
    return written_bytes >= context.thresholds.stream_bytes


def streams_to(context: Context, target: Load) -> Expr:
    """Whether an output that is written whole should get non-temporal stores."""
    if not context.memory.is_compact(target.source):
        return tir.FALSE
    aligned = (analysis.address(target.source[0]) & (analysis.item_bytes(target) - 1)).equal(0)
    return tir.all_of(
        [worth_streaming(context, target, analysis.total_bytes(target.source)), aligned]
    )


def has_rows_of(unit_bytes: int, target: Load, width: Expr) -> Expr:
    """Whether the rows of a compact output start and end on multiples of `unit_bytes`."""
    edges = analysis.address(target.source[0]) | width * analysis.item_bytes(target)
    return (edges & (unit_bytes - 1)).equal(0)


@dataclass(frozen=True)
class Row:
    """One row of work. Each of its cache lines prefetches the same line of a later row.

    Prefetching whole rows would alternately fill and drain the core's queue of cache misses.
    """

    context: Context
    column: Axis
    target: Load
    value: Expr
    upcoming: Upcoming
    # Later rows of contiguous arrays. Neighbouring rows cover their edges, so only whole lines are
    # prefetched.
    contiguous: Sequence[Load] = ()

    def within(self, values: Values) -> "Row":
        target, value, rows = tir.substitute((self.target, self.value, self.contiguous), values)
        return Row(self.context, self.column, target, value, self.upcoming.within(values), rows)

    def write(self, combine: Callable[[Expr, Expr], Expr] | None = None) -> None:
        """Store `value`, or `combine(target, value)`."""
        overlap = combine is None  # writing an element twice is then harmless
        code, extent = self.context.code, self.column.extent
        lanes, per_line = self._lanes, self._per_line

        def element(place: Expr) -> None:
            old, new = tir.substitute((self.target, self.value), {self.column.var: place})
            code.store(old.source, analysis.offset_of(old), combine(old, new) if combine else new)

        def line(start: Expr) -> None:
            with code.lanes(per_line) as lane:
                element(start + lane)

        def rest(start: Expr) -> None:
            vectors(code, start, extent, lanes, element, overlap)

        def overlapping_rest(start: Expr) -> None:
            code.branch(start > 0, lambda: line(extent - per_line), lambda: rest(i64(0)))

        self._by_lines(per_line, line, overlapping_rest if overlap else rest)

    def write_long(self) -> None:
        """Store `value` in a row that fills at least one cache line."""
        code, per_line = self.context.code, self._per_line

        def line(start: Expr) -> None:
            with code.lanes(per_line) as lane:
                store_at(code, self.target, self.value, {self.column.var: start + lane})

        self._by_lines(per_line, line, lambda _: line(self.column.extent - per_line))

    def stream(self, whole_lines: Expr = tir.FALSE) -> None:
        """Store `value` non-temporally.

        The row's address and size are multiples of 16 bytes, or of a cache line if `whole_lines`.
        """
        code, var = self.context.code, self.column.var
        unit = STREAM_UNIT_BYTES // analysis.item_bytes(self.target)
        per_line = max(self._per_line, unit)

        def piece(start: Expr, length: int = per_line) -> None:
            staged = code.array("staged", length, tir.dtype_of(self.target))
            with code.lanes(length) as lane:
                code.store(staged, lane, tir.substitute(self.value, {var: start + lane}))
            store = partial(stream, code, tir.substitute(self.target, {var: start}), staged)
            is_line = length * analysis.item_bytes(self.target) == LINE_BYTES and whole_lines
            code.branch(is_line, partial(store, LINE_BYTES), partial(store, STREAM_UNIT_BYTES))

        def rest(start: Expr) -> None:
            with code.loop("unit", shift_down(self.column.extent & (per_line - 1), unit)) as step:
                keep_rolled(code)
                piece(start + step * unit, unit)

        self._by_lines(per_line, piece, rest)

    @property
    def _lanes(self) -> int:
        return lane_count(self.context.machine, [self.target, self.value], self.column.var)

    @property
    def _per_line(self) -> int:
        return elements_per_line(self.context.machine, [self.target, self.value], self.column.var)

    def _by_lines(
        self, per_line: int, line: Callable[[Expr], None], rest: Callable[[Expr], None]
    ) -> None:
        code, var, extent = self.context.code, self.column.var, self.column.extent
        with code.loop("line", shift_down(extent, per_line)) as step:
            keep_rolled(code)
            self.upcoming.prefetch({var: step * per_line})
            for load in self.contiguous:
                prefetch(code, tir.substitute(load, {var: step * per_line}))
            line(step * per_line)
        with code.when((extent & (per_line - 1)) != 0):
            self.upcoming.prefetch({var: extent & -per_line})
            rest(extent & -per_line)
        self.upcoming.prefetch({var: extent - 1})  # a row may straddle one more line
