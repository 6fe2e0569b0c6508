"""CPU rules for stages that write each element once: gathers and elementwise work."""

from collections.abc import Callable
from functools import partial

from tvm import tirx

from topi.tir import Load, all_of, distinct, is_constant, positions, substitute, uses

from .. import analysis
from ..analysis import Axes, Map, Step
from ._intrinsics import finish_streaming
from ._loops import elements_per_line, lane_count, runs, store_at, vectors
from ._machine import LINE_BYTES, STREAM_UNIT_BYTES, Context
from ._positions import bind_likely_positions
from ._prefetch import Upcoming, indexed_loads, rows_ahead
from ._rows import Row, has_rows_of, streams_to
from ._short import short_rows
from ._threads import WHOLE, Share, share_out
from ._work import access_work, element_work


def elementwise(context: Context, step: Step) -> str | None:
    if not isinstance(step.stage, Map) or _split(step.stage)[0]:
        return None
    _elementwise(context, step.stage)
    return "elementwise"


def gather_rows(context: Context, step: Step) -> str | None:
    if not isinstance(step.stage, Map) or not all(axes := _split(step.stage)):
        return None
    _rows(context, step.stage, *axes)
    return "gather rows"


def _split(stage: Map) -> tuple[Axes, Axes]:
    return analysis.split_rows(stage.axes, [index.raw for index in positions(stage.value)])


def _elementwise(context: Context, stage: Map) -> None:
    code = context.code
    target, value = analysis.bind_positions(code, (stage.target, stage.value), context.flag)
    if not stage.axes:
        store_at(code, target, value, {})
        return
    run = stage.axes[-1].var
    lanes = lane_count(context.machine, [target, value], run)

    def body(share: Share) -> None:
        with runs(code, stage.axes, share) as (at, first, last):
            write = lambda x: store_at(code, target, value, at | {run: x})  # noqa: E731
            vectors(code, first, last, lanes, write, overlap=True)

    share_out(context, analysis.size(stage.axes) * element_work(value, target), body)


def _rows(context: Context, stage: Map, outer: Axes, tail: Axes) -> None:
    code, run, column = context.code, outer[-1], tail[-1]
    tables, many_misses = indexed_loads([stage.value]), context.machine.tracks_many_misses
    # Hardware prefetch follows these sequential loads poorly between random accesses.
    in_order = [
        x
        for x in distinct(analysis.loads(stage.value))
        if not positions(x) and uses(x, run.var) and is_constant(analysis.stride(x, column.var), 1)
    ]
    is_aligned = has_rows_of(STREAM_UNIT_BYTES, stage.target, column.extent)
    streams = all_of([streams_to(context, stage.target), is_aligned])

    def sweep(share: Share, write: Callable[[Row], None], contiguous: list[Load]) -> None:
        far = share is not WHOLE
        ahead = rows_ahead(
            context.machine, analysis.size(tail) * analysis.item_bytes(stage.target), far
        )
        ahead = code.let("ahead", ahead * 2 if far and many_misses else ahead)
        with (
            runs(code, outer, share) as (at, first, last),
            code.between("row", first, last) as step,
        ):
            later = at | {run.var: tirx.min(step + ahead, run.extent - 1)}
            upcoming = Upcoming.at(code, tables, later, far)
            here = substitute((stage.target, stage.value), at | {run.var: step})
            target, value = bind_likely_positions(code, here, context.flag)
            with analysis.every(code, tail[:-1]) as middle:
                row = Row(context, column, target, value, upcoming, substitute(contiguous, later))
                write(row.within(middle))

    def streamed(share: Share) -> None:
        whole_lines = code.let("whole_lines", has_rows_of(LINE_BYTES, stage.target, column.extent))
        sweep(share, partial(Row.stream, whole_lines=whole_lines), in_order)
        finish_streaming(code)

    def cached(share: Share) -> None:
        # A large output is seldom still in cache, and a store waits for its line like a load.
        output = [] if many_misses else [stage.target]
        per_line = elements_per_line(context.machine, [stage.target, stage.value], column.var)
        code.branch(
            column.extent >= per_line,
            lambda: sweep(share, Row.write_long, [] if share is WHOLE else [*output, *in_order]),
            lambda: short_rows(context, stage, outer, tail, share, per_line),
        )

    def body(share: Share) -> None:
        code.branch(share is not WHOLE and streams, lambda: streamed(share), lambda: cached(share))

    each = analysis.size(tail) * element_work(stage.value, stage.target) + access_work(
        context, tables
    )
    share_out(context, analysis.size(outer) * each, body)
