"""Software prefetch: of rows that an index selects, and of arrays that are read in order."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tvm import tirx

from topi import tir
from topi.tir import Code, Expr, Load, Position, i64

from ..analysis import Axis, Values, count, item_bytes, loads, offset_of, stride, total_bytes
from ._intrinsics import prefetch
from ._machine import Context, Machine

_AHEAD_ROWS = 16  # more rows than this ahead outnumber the misses that a core can track
_AHEAD_MEMBERS = 32  # a narrow member takes so little time that fewer would arrive late
_PREFETCHED_ROW_BYTES = 16 << 10  # a wider row would be evicted before its turn


def rows_ahead(machine: Machine, row_bytes: Expr, far: bool = False) -> Expr:
    """Returns how many rows ahead to prefetch. The limit doubles for a `far` prefetch, to L2."""
    rows = tirx.min(_rows_in_flight(machine, row_bytes), _AHEAD_ROWS << far)
    return rows * i64(row_bytes <= _PREFETCHED_ROW_BYTES)


def members_ahead(machine: Machine, member_bytes: Expr, far: Expr = tir.FALSE) -> Expr:
    """As `rows_ahead`, for rows that are only read into registers."""
    return tirx.min(_rows_in_flight(machine, member_bytes), _AHEAD_MEMBERS) << i64(far)


def _rows_in_flight(machine: Machine, row_bytes: Expr) -> Expr:
    return tirx.truncdiv(machine.prefetch_bytes, tirx.max(row_bytes, 1)) + 1


def from_memory(context: Context, tables: Sequence[Load]) -> Expr:
    """Whether a table is so large that a far prefetch of members is the faster."""
    return tir.any_of(
        total_bytes(x.source) > context.thresholds.distant_table_bytes for x in tables
    )


def indexed_loads(root: Sequence[Expr]) -> list[Load]:
    return tir.distinct(load for load in loads(root) if tir.calls(list(load.indices), tir.POSITION))


@dataclass(frozen=True)
class Upcoming:
    """The accesses of a later iteration, to prefetch now."""

    code: Code
    accesses: list[Load]
    exists: Expr = tir.TRUE
    far: bool = False

    @staticmethod
    def at(code: Code, accesses: list[Load], point: Values, far: bool = False) -> "Upcoming":
        # Only a mode that drops indices gets here with an empty axis. The others have raised.
        lengths = [index.length for index in tir.positions(accesses) if index.drops]
        guess = lambda call: code.let("guess", Position.of(call).guess())  # noqa: E731
        guessed = [
            tir.rewrite_calls(tir.substitute(load, point), tir.POSITION, guess) for load in accesses
        ]
        return Upcoming(code, guessed, tir.all_of(length > 0 for length in lengths), far)

    def within(self, values: Values) -> "Upcoming":
        return replace(self, accesses=list(tir.substitute(self.accesses, values)))

    def prefetch(self, values: Values) -> None:
        with self.code.when(self.exists):
            for load in self.accesses:
                prefetch(self.code, tir.substitute(load, values), self.far)


def has_own_line(load: Load, line: Axis) -> bool:
    """Whether each point of `line` reads its own contiguous slice, at a single index."""
    index, *more = tir.positions(load)
    place = tir.variable("place")
    sweep = tir.rewrite_calls(load, tir.POSITION, lambda _: place)
    is_dense = tir.uses(sweep, line.var) and tir.is_constant(stride(sweep, place), 1)
    return is_dense and not more and not index.drops  # a dropping index's axis may be empty


def prefetch_next_line(
    code: Code, load: Load, line: Axis, at: Values, place: Expr, lines: int
) -> None:
    """Prefetches the element at `place` in the slice that lies `lines` lines ahead."""
    sweep = tir.rewrite_calls(
        load, tir.POSITION, lambda x: tirx.min(place, Position.of(x).length - 1)
    )
    following = tirx.min(at[line.var] + lines, line.extent - 1)
    prefetch(code, tir.substitute(sweep, at | {line.var: following}))


def prefetch_streams(context: Context, root: Sequence[Expr], var: Expr, at: Expr) -> None:
    """Prefetch what lies ahead in the arrays that `root` reads in order along `var`.

    Hardware prefetch follows a stream poorly between random accesses.
    """
    # Twice as far, since indices are tested ahead of their use.
    ahead_bytes = 2 * context.machine.prefetch_bytes
    for load in tir.distinct(loads(root)):
        in_order = not tir.calls(load, tir.POSITION) and tir.is_constant(stride(load, var), 1)
        if in_order and context.memory.is_compact(load.source):
            ahead = tir.substitute(offset_of(load), {var: at}) + ahead_bytes // item_bytes(load)
            prefetch(context.code, load.source[tirx.min(ahead, count(load.source) - 1)])
