"""The CPU rule for gathers of single elements.

Blocks whose indices are all in range skip the mode's arithmetic, so every mode is fast.
"""

from dataclasses import replace
from functools import partial, reduce
from operator import or_

from tvm import tirx

from topi import tir
from topi.tir import Buffer, Code, Expr, Position, i64

from .. import analysis
from ..analysis import Axis, Map, Step, Values
from ._intrinsics import finish_streaming, keep_rolled, shift_down, stream
from ._loops import runs, store_at
from ._machine import STREAM_UNIT_BYTES, Context
from ._positions import INDEX_BLOCK, RangeTest, all_inside_along
from ._prefetch import Upcoming, has_own_line, indexed_loads, prefetch_next_line, prefetch_streams
from ._rows import streams_to
from ._short import SHORT_LINE, short_lines
from ._threads import WHOLE, Share, share_out
from ._work import access_work, element_work

_STAGED_LANES = 16
# A group of lines shares one load of its indices. A larger one would crowd L1 with its rows.
_LINES_PER_GROUP = 4
# With more, unrolled code compiles slowly: the 16 taps of a bicubic filter take minutes.
_MAX_INDICES_PER_ELEMENT = 6
# This prefetch distance keeps enough cache misses in flight even where most elements hit.
_ELEMENTS_AHEAD = 96


def gather_elements(context: Context, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Map):
        return None
    *lead, _ = stage.axes
    raws = [index.raw for index in tir.positions(stage.value)]
    each = element_work(stage.value, stage.target) + access_work(
        context, indexed_loads([stage.value])
    )
    shared = lead and not any(tir.uses(raws, axis.var) for axis in lead)
    # Such indices are too costly to compute twice.
    is_costly = len(raws) > _MAX_INDICES_PER_ELEMENT or tir.has_formula(raws)
    write = _staged if is_costly else _in_groups if shared else _in_blocks
    work, parts = analysis.size(stage.axes) * each, (stage.target, stage.value)
    store = partial(store_at, context.code, at={})
    context.code.branch(
        bool(lead) and write is not _staged and stage.axes[-1].extent < SHORT_LINE,
        lambda: share_out(context, work, partial(short_lines, context, stage.axes, parts, store)),
        lambda: write(context, stage, work),
    )
    return "gather elements"


def _staged(context: Context, stage: Map, work: Expr) -> None:
    """Gathers by indices that need arithmetic or further gathers, computing each once in vectors.

    Several short loops keep more loads in flight than one long one, and a select needs no branch.
    """
    code, run, place = context.code, stage.axes[-1].var, tir.variable("place")

    def block(at: Values, start: Expr) -> None:
        outside = code.array("outside", _STAGED_LANES, "int32")
        with code.lanes(_STAGED_LANES) as lane:
            code.store(outside, lane, tir.constant(0, "int32"))

        def staged(index: Position) -> Expr:
            indices = code.array("indices", _STAGED_LANES, tir.dtype_of(index.raw))
            with code.lanes(_STAGED_LANES) as lane:
                code.store(indices, lane, tir.substitute(index.raw, at | {run: start + lane}))
            with code.lanes(_STAGED_LANES) as lane:
                is_outside = tirx.Not(replace(index, raw=indices[lane]).inside())
                code.store(outside, lane, outside[lane] | is_outside.astype("int32"))
            return replace(index, raw=indices[place]).unchecked()

        def in_range() -> None:
            with code.lanes(_STAGED_LANES) as lane:
                store_at(code, stage.target, value, at | {run: start + lane, place: lane})

        value = analysis.replace_positions(stage.value, staged)
        any_outside = reduce(or_, (outside[k] for k in range(_STAGED_LANES)))
        code.branch(
            any_outside.equal(0),
            in_range,
            partial(_checked, context, stage, at, start, start + _STAGED_LANES),
        )

    def blocks(at: Values, first: Expr, last: Expr) -> None:
        """Covers the range with blocks, of which the last may overlap the one before."""
        with code.loop(
            "block", shift_down(last - first + (_STAGED_LANES - 1), _STAGED_LANES)
        ) as step:
            keep_rolled(code)
            block(
                at, code.once("start", tirx.min(first + step * _STAGED_LANES, last - _STAGED_LANES))
            )

    def body(share: Share) -> None:
        with runs(code, stage.axes, share) as (at, first, last):
            is_long = (
                len(tir.positions(stage.value)) <= _MAX_INDICES_PER_ELEMENT
                and last - first >= _STAGED_LANES
            )
            code.branch(
                is_long,
                partial(blocks, at, first, last),
                partial(_checked, context, stage, at, first, last),
            )

    share_out(context, work, body)


def _in_blocks(context: Context, stage: Map, work: Expr) -> None:
    code, run = context.code, stage.axes[-1]
    block = _block_of(stage)
    longest = context.thresholds.tested_indices & -block

    def in_range(at: Values, start: Expr, large: bool, streams: Expr) -> None:
        if large:
            _prefetch(context, stage, at, start, block, 1)
        first = at | {run.var: start}
        (staged,) = _gather(code, stage, [first], block)
        code.branch(
            streams,
            lambda: stream(code, tir.substitute(stage.target, first), staged, STREAM_UNIT_BYTES),
            lambda: _store(code, stage, first, staged, block),
        )

    def stretch(first: Expr, last: Expr) -> Expr:
        """Returns how many indices to range-check together."""
        return tirx.min(last - first, longest) & -block

    def while_in_range(at: Values, cursor: Buffer, last: Expr, large: bool, streams: Expr) -> None:
        """Gathers stretches of elements from `cursor` on, while their indices are in range.

        Each stretch is checked while the one before it is gathered. A separate check would read the
        indices in a burst, with no work to hide their latency.
        """
        here, first = tir.positions(tir.substitute(stage.value, at)), code.let("first", cursor[0])
        length = code.let("length", stretch(first, last))
        inside = all_inside_along(context, here, run.var, first, length)
        ready = code.cell("ready", length * i64(inside))
        with code.repeat_while(ready[0] > 0):
            begin, length = code.let("begin", cursor[0]), code.let("length", ready[0])
            following = RangeTest(context, here, run.var)
            with code.loop("block", shift_down(length, block)) as step:
                keep_rolled(code)
                in_range(at, begin + step * block, large, streams)
                later = code.let("later", tirx.min(begin + step * block + longest, last - block))
                for offset in range(0, block, INDEX_BLOCK):
                    following.add_block(later + offset)
            code.store(cursor, 0, begin + length)
            code.store(ready, 0, stretch(begin + length, last) * i64(following.passed()))

    def sweep(at: Values, first: Expr, last: Expr, large: bool, streams: Expr) -> None:
        head = i64(0)
        if not tir.is_constant(streams, 0):  # streaming stores must be aligned
            origin = analysis.address(tir.substitute(stage.target, at | {run.var: first}))
            head = (
                -shift_down(origin, analysis.item_bytes(stage.target)) & (block - 1) & -i64(streams)
            )
        cursor, stop = code.cell("cursor", first), code.cell("stop", first + head)
        with code.repeat_while(cursor[0] < last):
            begin, end = code.let("begin", cursor[0]), code.let("end", tirx.min(stop[0], last))
            _checked(context, stage, at, begin, end)
            code.store(cursor, 0, end)
            while_in_range(at, cursor, last, large, streams)
            failed = code.let("failed", stretch(cursor[0], last))
            code.store(stop, 0, tirx.Select(failed > 0, cursor[0] + failed, last))

    def body(share: Share) -> None:
        large = share is not WHOLE
        streams = code.let("streams", streams_to(context, stage.target)) if large else tir.FALSE
        with runs(code, stage.axes, share) as (at, first, last):
            sweep(at, first, last, large, streams)
        with code.when(streams):
            finish_streaming(code)

    share_out(context, work, body)


def _in_groups(context: Context, stage: Map, work: Expr) -> None:
    """Gathers lines that share their indices, which are checked once and loaded once per group."""
    code, (*outer, line, run) = context.code, stage.axes
    block = _block_of(stage)
    tested = code.let("tested", run.extent & -block)
    inside = all_inside_along(context, tir.positions(stage.value), run.var, i64(0), tested)
    tested = code.let("tested", tested * i64(inside))
    groups = Axis(line.var, shift_down(line.extent + (_LINES_PER_GROUP - 1), _LINES_PER_GROUP))

    def blocks(at: Values, first: Expr, count: Expr, lines: int, large: bool) -> None:
        with code.loop("block", count) as step:
            keep_rolled(code)
            start = first + step * block
            points = [at | {line.var: at[line.var] + k, run.var: start} for k in range(lines)]
            for point, elements in zip(points, _gather(code, stage, points, block), strict=True):
                if large:
                    _prefetch(context, stage, point, start, block, _LINES_PER_GROUP)
                _store(code, stage, point, elements, block)

    def body(share: Share) -> None:
        large = share is not WHOLE
        with runs(code, (*outer, groups, run), share) as (at, first, last):
            top = code.let("top", at[line.var] * _LINES_PER_GROUP)
            lines = code.let("lines", tirx.min(line.extent - top, _LINES_PER_GROUP))
            count = code.let(
                "count", shift_down(tirx.max(tirx.min(last, tested) - first, 0), block)
            )
            with code.when(lines.equal(_LINES_PER_GROUP)):
                blocks(at | {line.var: top}, first, count, _LINES_PER_GROUP, large)
            with code.between("line", top, top + lines) as each:
                with code.when(lines < _LINES_PER_GROUP):
                    blocks(at | {line.var: each}, first, count, 1, large)
                _checked(context, stage, at | {line.var: each}, first + count * block, last)

    share_out(context, work, body)


def _block_of(stage: Map) -> int:
    return max(INDEX_BLOCK, STREAM_UNIT_BYTES // analysis.item_bytes(stage.target))


def _checked(context: Context, stage: Map, at: Values, first: Expr, last: Expr) -> None:
    code = context.code
    with code.between("element", first, last) as step:
        keep_rolled(code)
        here = tir.substitute((stage.target, stage.value), at | {stage.axes[-1].var: step})
        target, value = analysis.bind_positions(code, here, context.flag)
        store_at(code, target, value, {})


def _gather(code: Code, stage: Map, firsts: list[Values], block: int) -> list[Buffer]:
    """Gathers one block from each of `firsts` into a local array. Indices must be in range."""
    run, value = stage.axes[-1].var, analysis.unchecked(stage.value)
    staged = [code.array("staged", block, tir.dtype_of(stage.target)) for _ in firsts]
    for lane in range(block):
        for first, elements in zip(firsts, staged, strict=True):
            code.store(elements, lane, tir.substitute(value, first | {run: first[run] + lane}))
    return staged


def _store(code: Code, stage: Map, first: Values, staged: Buffer, block: int) -> None:
    run = stage.axes[-1].var
    with code.lanes(block) as lane:
        store_at(code, stage.target, staged[lane], first | {run: first[run] + lane})


def _prefetch(
    context: Context, stage: Map, at: Values, start: Expr, block: int, lines: int
) -> None:
    """Prefetches later indices, the next line's slice of a table, and a large table's elements."""
    code, (*lead, run) = context.code, stage.axes
    at = {var: value for var, value in at.items() if not var.same_as(run.var)}
    raws = [index.raw for index in tir.positions(stage.value)]
    if lines == 1:
        prefetch_streams(context, tir.substitute(raws, at), run.var, start)
    for load in indexed_loads([stage.value]):
        if lead and has_own_line(load, lead[-1]):
            prefetch_next_line(code, load, lead[-1], at | {run.var: start}, start, lines)
        limits, lengths = context.thresholds, [x.length for x in tir.positions(load)]
        far = tir.any_of(
            x * analysis.item_bytes(load) > limits.private_cache_bytes for x in lengths
        )
        # Prefetching by several indices costs more, so it needs a larger table to pay off.
        if len(lengths) > 1:
            far = tirx.any(
                far, tir.product(lengths) * analysis.item_bytes(load) > limits.distant_table_bytes
            )
        with code.when(lines == 1 and far):
            later = code.let("later", tirx.min(start + _ELEMENTS_AHEAD, run.extent - block))
            with code.unrolled("lane", block) as lane:
                Upcoming.at(code, [load], at | {run.var: later + lane}, far=True).prefetch({})
