"""The CPU rule for a pass: every stage in turn on one row, with the totals in registers."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Buffer, Expr, Load, Position

from .. import analysis
from ..analysis import Fold, Pass, Step, Store, Values
from ._fixed_rows import RowWriter
from ._intrinsics import finish_streaming, keep_in_memory, keep_rolled, likely, prefetch, shift_down
from ._lanes import wide_type
from ._machine import LINE_BYTES, Context
from ._rows import has_rows_of, streams_to
from ._threads import WHOLE, Share, share_out
from ._work import MISS_WORK, element_work

_MOST_BLOCKS, _BLOCK_ROWS = 256, 16
# Rows are prefetched this multiple of `Machine.prefetch_bytes` ahead, up to this many rows.
_PREFETCH_DISTANCE_FACTOR, _MAX_ROWS_AHEAD = 3, 32
_PREFETCHED_LINES = 16  # per row; hardware prefetch covers the rest of a longer row


def one_pass(context: Context, step: Step) -> str | None:
    """Writes a pass in blocks of rows.

    The blocks depend only on the lengths, so sums are the same at any thread count.
    """
    if not isinstance(stage := step.stage, Pass):
        return None
    code, writer = context.code, RowWriter(context.code, context.machine.vector_bytes)
    cost = stage.row_count + stage.axes[0].extent if stage.grouping else stage.row_count
    blocks = code.let("blocks", tirx.min(shift_down(cost, _BLOCK_ROWS) + 1, _MOST_BLOCKS))
    sums = [_fold(x) for x in stage.sums]
    parts = [
        code.array("parts", _MOST_BLOCKS * analysis.size(x.stage.axes), wide_type(x), "global")
        for x in sums
    ]

    def body(share: Share) -> None:
        rows = () if share is WHOLE else stage.on_rows
        outputs = [x for x in rows if _is_only_stored(context, stage, x)]
        streams = {x: code.let("streams", _streams(context, x)) for x in outputs}
        with code.between("block", *share.of(code, blocks)) as block:
            keep_rolled(code)
            totals = [writer.row(x.stage.axes, wide_type(x)) for x in sums]
            for fold, total in zip(sums, totals, strict=True):
                writer.store(fold.stage.axes, total, fold.identity.astype(wide_type(fold)))
            goals = (code.once("goal", tirx.truncdiv(cost * x, blocks)) for x in (block, block + 1))
            _BlockWriter(context, stage, writer, totals, streams).run(*goals)
            for fold, total, array in zip(sums, totals, parts, strict=True):
                axes = fold.stage.axes
                writer.store(
                    axes, array[block * analysis.size(axes) + analysis.offset_of(total)], total
                )
        with code.when(tir.any_of(streams.values())):
            finish_streaming(code)

    each = sum(analysis.size(x.all_axes()) * element_work(x.value, x.target) for x in stage.stages)
    share_out(context, cost * (each + MISS_WORK * len(stage.scattered)), body)
    for fold, array in zip(sums, parts, strict=True):
        own = fold.stage
        total = writer.row(own.axes, wide_type(fold))
        writer.store(own.axes, total, own.initial.astype(wide_type(fold)))
        with code.loop("block", blocks) as block:
            part = array[block * analysis.size(own.axes) + analysis.offset_of(total)]
            writer.store(own.axes, total, fold.merge(total, part))
        writer.store(own.axes, own.target, fold.finished(own.finish, total))
    return "one pass"


@dataclass
class _BlockWriter:
    context: Context
    stage: Pass
    writer: RowWriter
    sums: list[Load]
    streams: dict[Store, Expr]  # whether a stage's stores bypass the caches

    def __post_init__(self) -> None:
        code = self.context.code
        self._kept: dict[Buffer, Buffer] = {
            x.source: code.array("kept", int(analysis.offset_of(x)) + 1, tir.dtype_of(x))
            for x in self.stage.kept
        }

    def run(self, first: Expr, last: Expr) -> None:
        """Writes one block. Its bounds count rows plus groups, so skewed groups divide evenly."""
        code, stage, outer = self.context.code, self.stage, self.stage.axes[0]
        if (grouping := stage.grouping) is None:
            with code.between("row", first, last) as row:
                keep_rolled(code)
                self._prefetch(row)
                self._row({stage.row: row}, [])
            return

        def first_group(goal: Expr) -> Expr:
            start = lambda x: tir.substitute(grouping.start, {outer.var: x})  # noqa: E731
            return code.bisect(0, outer.extent, lambda x: start(x) + x < goal)

        with code.between("group", first_group(first), first_group(last)) as group:
            keep_rolled(code)
            self._group({outer.var: group})

    def _group(self, at: Values) -> None:
        code, stage, writer = self.context.code, self.stage, self.writer
        grouping = stage.grouping
        assert grouping
        start = code.once("start", tir.substitute(grouping.start, at))
        length = code.once("length", tir.substitute(grouping.length, at))
        totals = [writer.row(x.axes, tir.dtype_of(x.total)) for x in stage.totals]
        for own, total in zip(stage.totals, totals, strict=True):
            writer.store(own.axes, total, tir.substitute(own.initial, at))
        blocked = [
            (own, total, writer.row(own.axes, "float64"))
            for own, total in zip(stage.totals, totals, strict=True)
            if _fold(own).has_blocks
        ]

        with code.loop(
            "block", shift_down(length + (tir.BLOCK_TERMS - 1), tir.BLOCK_TERMS)
        ) as block:
            keep_rolled(code)
            end = code.once("end", tirx.min((block + 1) * tir.BLOCK_TERMS, length))
            with code.between("member", block * tir.BLOCK_TERMS, end) as member:
                keep_rolled(code)
                self._prefetch(rank := code.let("rank", start + member))
                self._row(at | self._at_rank(rank), totals)
            with code.when(tirx.Not(likely(length <= tir.BLOCK_TERMS))):
                for own, total, joined in blocked:
                    keep_in_memory(code, joined.source)
                    earlier = tirx.Select(block > 0, joined, tir.constant(0, "float64"))
                    writer.store(own.axes, joined, earlier + total.astype("float64"))
                    zero, whole = tir.constant(0, "float32"), joined.astype("float32")
                    writer.store(own.axes, total, tirx.Select(end < length, zero, whole))
        for own, total in zip(stage.totals, totals, strict=True):
            finish = self._placed([own.target, tir.substitute(own.finish, {own.total: total})], at)
            writer.store(own.axes, *finish)
        for later in stage.on_groups:
            writer.run(later.map(partial(self._placed, at=at)))

    def _row(self, at: Values, totals: list[Load]) -> None:
        stage = self.stage
        stages: list[Store] = [*stage.on_rows, *(stage.totals if totals else ()), *stage.sums]
        # All values are bound in one call, so that an index which they share is read once.
        values = self._placed([x.value for x in stages], at)
        for own, value, total in zip(
            stages, values, [*(None for _ in stage.on_rows), *totals, *self.sums], strict=True
        ):
            if total is None:
                placed = replace(own, value=value).map(partial(self._placed, at=at))
                self.writer.run(placed, self.streams.get(own, tir.FALSE))
            else:
                self.writer.add(_fold(replace(own, value=value)), total)

    def _at_rank(self, rank: Expr) -> Values:
        if (grouping := self.stage.grouping) is None:
            return {self.stage.row: rank}
        row = self.context.code.let("row", tir.substitute(grouping.row, {grouping.rank: rank}))
        return {grouping.rank: rank, self.stage.row: row}

    def _placed(self, root: Any, at: Values) -> Any:
        """Returns `root` at a row or group. Loads of a shrunk array read its one local row."""

        def shrunk(load: Load) -> Expr:
            row = self._kept.get(load.source)
            return load if row is None else row[analysis.offset_of(load)]

        placed = tir.substitute(tir.rewrite(root, tvm.ir.TensorLoad, shrunk), at)
        return analysis.bind_positions(self.context.code, placed)

    def _prefetch(self, rank: Expr) -> None:
        code, stage = self.context.code, self.stage
        rows = [(x, n) for x, n in stage.scattered if not any(y.drops for y in tir.positions(x))]
        row_bytes = sum(length * analysis.item_bytes(x) for x, length in rows)
        reach = _PREFETCH_DISTANCE_FACTOR * self.context.machine.prefetch_bytes
        ahead = min(reach // max(row_bytes, 1) + 1, _MAX_ROWS_AHEAD)
        indices = [y.raw for x, _ in rows for y in tir.positions(x)]
        later = {
            turns: self._at_rank(
                code.let("later", tirx.min(rank + turns * ahead, stage.row_count - 1))
            )
            for turns in (1, 2)
            if rows
        }
        for load, length in rows:
            is_index = tir.uses(indices, load.source)
            upcoming = tir.substitute(load, later[1 + is_index])
            upcoming = tir.rewrite_calls(upcoming, tir.POSITION, lambda x: Position.of(x).guess())
            start, per_line = (
                code.let("start", analysis.offset_of(upcoming)),
                LINE_BYTES // analysis.item_bytes(load),
            )
            places = list(range(0, length, per_line))
            # The row may straddle one more cache line.
            places += [length - 1] * bool(length % per_line and per_line % length)
            for place in places[:_PREFETCHED_LINES]:
                prefetch(code, load.source[start + place], far=True)


def _is_only_stored(context: Context, whole: Pass, stage: Store) -> bool:
    """Whether a pass writes these rows of a result in order, and does not read them again."""
    values = [x.value for x in whole.stages]
    is_result = context.memory.is_param(stage.target.source) and bool(stage.axes)
    return whole.grouping is None and is_result and not tir.uses(values, stage.target.source)


def _streams(context: Context, stage: Store) -> Expr:
    whole_lines = has_rows_of(LINE_BYTES, stage.target, stage.axes[-1].extent)
    return tir.all_of([streams_to(context, stage.target), whole_lines])


def _fold(stage: Any) -> Fold:
    fold = Fold.of(stage)
    assert fold
    return fold
