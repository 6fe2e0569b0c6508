"""Scatters into few destinations, where the order is free.

The updates are cut into blocks that depend only on the lengths. Each block has its own table, in
float64 for a sum of float32, and the tables are merged in order.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tvm import tirx

from topi import tir
from topi.spec import Dim, is_float
from topi.tir import Buffer, Expr, Load, i64

from ..analysis import (
    Accumulate,
    Fold,
    Reduce,
    Scatter,
    Step,
    Winners,
    bind_values,
    item_bytes,
    offset_of,
    size,
)
from ._intrinsics import bit_length, capped, keep_rolled, likely, shift_down
from ._lanes import add_along
from ._loops import store_at, vectors
from ._machine import LINE_BYTES, Context
from ._positions import INDEX_BLOCK, holds_along
from ._prefetch import prefetch_streams
from ._serial import in_order
from ._threads import Share, share_out, threads_if
from ._updates import Updates

_MOST_BLOCKS, _FEW_BLOCKS = 64, 8
# The updates that a block needs per table row, to use up to `_MOST_BLOCKS` and `_FEW_BLOCKS`
# blocks. With fewer, its table costs more than another thread gains.
_UPDATES_PER_ROW = 256, 16
# Runs are cut at this length, so that reads of ids and values alternate and both stay prefetched.
_LONGEST_RUN = 512
# This many updates at a time are tested for sharing a destination, as sorted ids mostly do.
_RUN_STEP = 64


def applies(updates: Updates) -> Expr:
    stage, thresholds = updates.stage, updates.context.thresholds
    is_free = not stage.rounds_in_order or stage.combiner in ("min", "max")
    if not is_free or len(updates.outer) != 1:
        return tir.FALSE
    if stage.combiner in ("update", "divide") or updates.outer[0] in updates.private:
        return tir.FALSE
    if tir.dtype_of(stage.value) in ("float16", "bfloat16", "bool"):
        return tir.FALSE
    # For rows in a table beyond the private cache, the "owners" strategy is faster.
    largest = thresholds.private_cache_bytes if updates.tail else 2 * thresholds.sorted_table_bytes
    table_bytes, count = updates.row_count * size(updates.tail) * 8, size(updates.outer)
    return tir.all_of([table_bytes <= largest, count >= updates.row_count, count > tir.BLOCK_TERMS])


def scatter(updates: Updates) -> None:
    context, code, stage = updates.context, updates.context.code, updates.stage
    is_float_sum = stage.combiner == "add" and is_float(tir.dtype_of(stage.value))
    dtype = "float64" if is_float_sum else tir.dtype_of(stage.value)
    start = tir.constant(-0.0, dtype) if is_float_sum else tir.identity(stage.combiner, dtype)
    # An accumulation keeps one more column: a sum's count, or a mark that differs from `start`.
    is_counted, width = isinstance(stage, Accumulate), code.let("width", size(updates.tail))
    # A min or max needs no mark unless it equals `start`. That rare case sets a byte in `noted`.
    is_own_mark = is_counted and stage.combiner in ("min", "max") and not updates.tail
    pitch = width + int(is_counted and not is_own_mark)
    mark = tir.constant(1 if stage.combiner != "mul" else 0, dtype)
    rows = capped(updates.row_count, size(updates.outer))
    tables = _Tables(replace(updates, row_count=rows), pitch, dtype)
    column = tir.ravel_index([x.var for x in updates.tail], [x.extent for x in updates.tail])

    noted = tables.flags() if is_own_mark else None

    def fill(base: Expr, first: Expr, last: Expr) -> None:
        def count(target: Load, updates: Dim = 1) -> None:
            place = tir.substitute(offset_of(target), {x.var: i64(0) for x in stage.axes})
            if noted is None:
                counted = tables.cells[place + width] + i64(updates).astype(dtype)
                code.store(
                    tables.cells, place + width, counted if stage.combiner == "add" else mark
                )
            else:
                note = partial(code.store, noted, place - base, tir.constant(1, "int8"))
                code.branch(likely(tirx.Not(tables.cells[place].equal(start))), lambda: None, note)

        tables.clear(tables.cells, base, start)
        target = tables.cells[base + updates.row_number * pitch + column]
        into_table = Scatter(
            stage.axes, target, stage.value.astype(dtype), stage.guard, stage.combiner
        )
        own = replace(updates, stage=into_table, after=count if is_counted else None)
        if updates.tail or tir.positions(stage.value):
            in_order(own, first, last)
        else:
            _by_runs(own, first, last, count if is_counted else None)

    def merge(into: Expr, other: Expr) -> None:
        code.store(
            tables.cells, into, tir.combine(stage.combiner, tables.cells[into], tables.cells[other])
        )

    def finish(row: Expr) -> None:
        counted = tables.cells[row * pitch + width] if is_counted and noted is None else None
        is_named = tir.TRUE if counted is None else counted != start
        if noted is not None:
            is_named = tirx.any(tirx.Not(tables.cells[row].equal(start)), noted[row] != 0)
        with code.when(is_named), code.loop("column", width) as place:
            target = tir.substitute(
                updates.target_in_row(row), bind_values(code, updates.tail, place)
            )
            total = tir.combine(
                stage.combiner,
                updates.initial(target).astype(dtype),
                tables.cells[row * pitch + place],
            )
            members = i64(counted) if counted is not None and stage.combiner == "add" else i64(1)
            store_at(code, target, updates.finish(total, members).astype(tir.dtype_of(target)), {})

    tables.fill(fill)
    tables.merge(merge, finish, context.machine.vector_bytes // item_bytes(tables.cells))


def first_winners(context: Context, step: Step) -> str | None:
    """The rule for an argmax or argmin. Tables hold each winner so far, and its value's bits."""
    if not isinstance(stage := step.stage, Winners):
        return None
    updates, code, (member,) = Updates.of(context, step), context.code, stage.axes
    tables, dtype = _Tables(updates, i64(2), "int64"), tir.dtype_of(stage.value)
    wide = "float64" if is_float(dtype) else "uint64" if dtype == "uint64" else "int64"
    cells = tables.cells

    def offer(place: Expr, candidate: Expr, value: Expr) -> None:
        best = tirx.reinterpret(wide, cells[place + 1])

        def compare() -> None:
            with code.when(tirx.any(cells[place] < 0, tir.beats(stage.combiner, value, best))):
                code.store(cells, place, candidate)
                code.store(cells, place + 1, tirx.reinterpret("int64", value))

        # As a float, the -1 of an empty row is a NaN, which fails this quick test.
        loses = value <= best if stage.combiner == "max" else value >= best
        loses = loses if is_float(dtype) else tirx.all(loses, cells[place] >= 0)
        code.branch(likely(loses), lambda: None, compare)

    def fill(base: Expr, first: Expr, last: Expr) -> None:
        tables.clear(cells, base, i64(-1))
        target = cells[base + 2 * updates.row_number]
        into_table = replace(stage, target=target, value=member.var)

        def apply(target: Load, candidate: Expr) -> None:
            value = tir.substitute(stage.value, {member.var: candidate}).astype(wide)
            offer(code.let("place", offset_of(target)), candidate, code.let("value", value))

        in_order(
            replace(updates, stage=into_table, instead=apply, streams=(stage.value,)), first, last
        )

    def merge(into: Expr, other: Expr) -> None:
        with code.when(tirx.all((into & 1).equal(0), cells[other] >= 0)):
            offer(into, cells[other], tirx.reinterpret(wide, cells[other + 1]))

    tables.fill(fill)
    tables.merge(
        merge, lambda row: store_at(code, updates.target_in_row(row), cells[2 * row], {}), 1
    )
    return "first winners"


class _Tables:
    """One table per block, with `pitch` cells per row. No two tables share a cache line."""

    def __init__(self, updates: Updates, pitch: Expr, dtype: str) -> None:
        context = self._context = updates.context
        code, count, rows = context.code, size(updates.outer), updates.row_count
        self._count, self._rows, self._pitch = count, rows, pitch
        many, some = (tirx.truncdiv(count, tirx.max(rows * x, 1)) for x in _UPDATES_PER_ROW)
        most = tirx.max(tirx.min(many, _MOST_BLOCKS), tirx.min(some, _FEW_BLOCKS))
        most = tirx.min(
            most, tirx.truncdiv(2 * updates.work, max(context.thresholds.parallel_work, 1))
        )
        has_two = tirx.all(count >= 2 * rows, updates.work >= context.thresholds.parallel_work)
        self._bits = code.let("block_bits", bit_length(tirx.max(most, i64(has_two) + 1)) - 1)
        self._size = code.let("table_size", (rows * pitch | LINE_BYTES - 1) + 1)
        self.cells = code.array("tables", self._size << self._bits, dtype, "global")

    def flags(self) -> Buffer:
        """Allocates a zeroed byte for each cell of one table."""
        flags = self._context.code.array("flags", self._size, "int8", "global")
        self.clear(flags, i64(0), tir.constant(0, "int8"))
        return flags

    def clear(self, cells: Buffer, base: Expr, value: Expr) -> None:
        code = self._context.code
        with code.loop("line", shift_down(self._size, LINE_BYTES)) as line:
            keep_rolled(code)
            with code.lanes(LINE_BYTES) as lane:
                code.store(cells, base + line * LINE_BYTES + lane, value)

    def fill(self, body: Callable[[Expr, Expr, Expr], None]) -> None:
        """Calls `body` for each block, with its table's first cell and its range of updates."""
        code = self._context.code

        def block(number: Expr) -> None:
            first, last = (
                code.let("edge", self._count * x >> self._bits) for x in (number, number + 1)
            )
            body(code.let("base", number * self._size), first, last)

        def parallel() -> None:
            with code.loop("block", i64(1) << self._bits, tirx.ForKind.PARALLEL) as number:
                block(number)

        threads_if(code, self._bits > 0, parallel, partial(block, i64(0)))

    def merge(
        self, merge: Callable[[Expr, Expr], None], finish: Callable[[Expr], None], lanes: int
    ) -> None:
        """Merges each cell into the first table's, and then finishes each row."""
        code = self._context.code

        def body(share: Share) -> None:
            first, last = share.of(code, self._rows)
            with code.between("block", 1, i64(1) << self._bits) as block:
                keep_rolled(code)
                other = lambda cell: merge(cell, block * self._size + cell)  # noqa: E731
                if lanes > 1:
                    vectors(code, first * self._pitch, last * self._pitch, lanes, other, False)
                else:
                    with code.between("cell", first * self._pitch, last * self._pitch) as cell:
                        other(cell)
            with code.between("row", first, last) as row:
                finish(row)

        share_out(self._context, 8 * self._size << self._bits, body)


def _by_runs(
    updates: Updates, first: Expr, last: Expr, count: Callable[[Load, Expr], None] | None
) -> None:
    """Applies updates of single elements. A run with one destination is totalled in lanes first."""
    context, code, stage = updates.context, updates.context.code, updates.stage
    (member,), raws = (
        updates.outer,
        [index.raw for index in tir.positions([stage.target, stage.guard])],
    )
    total = tir.variable("total", tir.dtype_of(stage.value))
    fold = Fold.by(
        stage.combiner, stage.value, Reduce((), stage.target, total, (), total, total, total)
    )
    cursor = code.cell("cursor", first)
    with code.repeat_while(cursor[0] < last):
        begin = code.let("begin", cursor[0])
        firsts = [code.let("index", tir.substitute(raw, {member.var: begin})) for raw in raws]
        is_same = tir.all_of(raw.equal(own) for raw, own in zip(raws, firsts, strict=True))
        run_end, going = code.cell("run_end", begin), code.cell("going", tir.TRUE)
        ends = (
            tir.substitute(is_same, {member.var: run_end[0] + x})
            for x in (_RUN_STEP - 1, _RUN_STEP // 2)
        )
        has_room = run_end[0] + _RUN_STEP <= tirx.min(last, begin + _LONGEST_RUN)
        with code.repeat_while(
            tir.guarded(tirx.all(going[0], has_room), tir.all_of(ends), tir.FALSE)
        ):
            start = code.let("start", run_end[0])
            with code.unrolled("line", _RUN_STEP // INDEX_BLOCK) as line:
                prefetch_streams(context, updates.parts, member.var, start + line * INDEX_BLOCK)
            code.store(going, 0, holds_along(code, is_same, member, start, start + _RUN_STEP))
            code.store(run_end, 0, start + i64(going[0]) * _RUN_STEP)
        run = code.once("run", run_end[0] - begin)

        def as_one() -> None:
            target, _, guard = updates.bound({member.var: begin})
            with code.when(guard):
                run_total = code.cell("total", target)
                add_along(context, fold, run_total, stage.value, member.var, begin, begin + run)
                store_at(code, target, run_total[0], {})
                if count:
                    count(target, run)

        end = code.once("end", tirx.Select(run > 0, begin + run, tirx.min(begin + _RUN_STEP, last)))
        code.branch(run > 0, as_one, partial(in_order, updates, begin, end))
        code.store(cursor, 0, end)
