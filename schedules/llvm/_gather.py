"""CPU rules for stages that write each element once: gathers and elementwise work."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import tirx

from topi._code import Buffer, Code
from topi._expr import (
    FALSE,
    TRUE,
    Expr,
    all_of,
    dtype_of,
    i64,
    is_constant,
    rewrite_calls,
    substitute,
    uses,
)
from topi._modes import POSITION

from .._checks import all_inside, bind_positions, positions, unchecked
from .._memory import address, item_bytes, offset_of, stride, total_bytes
from .._stages import Axes, Axis, Map, Values, every, size, split_rows
from ._loops import (
    ELEMENT_WORK,
    MISS_WORK,
    WHOLE,
    Share,
    element_work,
    holds_along,
    lane_count,
    quick_blocks,
    runs,
    share_out,
    vectors,
)
from ._machine import (
    STREAM_BYTES,
    STREAM_UNIT_BYTES,
    Kernel,
    finish_streaming,
    prefetch,
    rows_ahead,
    shift_down,
)
from ._rows import (
    beyond_cache,
    indexed_loads,
    prefetch_rows,
    prefetch_streams,
    stream_row,
    stream_staged,
)

_BLOCK = 8  # elements whose indices are tested together; one cache line of int64
_GROUP = 4  # lines that share one load of their indices; more would crowd L1 with their rows
_CAREFUL_STRETCH = 64  # elements done singly after a block that was out of range


def schedule(kernel: Kernel, stage: Map) -> str:
    outer, tail = split_rows(stage.axes, [index.raw for index in positions(stage.value)])
    if not outer:
        _elementwise(kernel, stage)
        return "elementwise"
    if tail:
        _rows(kernel, stage, outer, tail)
        return "gather rows"
    _elements(kernel, stage)
    return "gather elements"


def _elementwise(kernel: Kernel, stage: Map) -> None:
    code = kernel.code
    target, value = bind_positions(code, [stage.target, stage.value], kernel.flag)
    if not stage.axes:
        _store(code, target, value, {})
        return
    run = stage.axes[-1].var
    lanes = lane_count(kernel.machine, [target, value], run)

    def body(share: Share) -> None:
        with runs(code, stage.axes, share) as (at, first, last):
            vectors(
                code, first, last, lanes, lambda x: _store(code, target, value, at | {run: x}), True
            )

    share_out(code, size(stage.axes) * element_work(value, target), body)


def _rows(kernel: Kernel, stage: Map, outer: Axes, tail: Axes) -> None:
    code, run, column = kernel.code, outer[-1], tail[-1]
    tables = indexed_loads([stage.value])
    lanes = lane_count(kernel.machine, [stage.target, stage.value], column.var)
    unit = STREAM_UNIT_BYTES // item_bytes(stage.target)
    ahead = code.let("ahead", rows_ahead(column.extent * item_bytes(stage.target)))
    aligned = (address(stage.target.source[0]) & (STREAM_UNIT_BYTES - 1)).equal(0)
    streams = all_of([_streams(kernel, stage), aligned, (column.extent & (unit - 1)).equal(0)])

    def row(target: Expr, value: Expr, may_stream: bool) -> None:
        def cached() -> None:
            write = lambda x: _store(code, target, value, {column.var: x})  # noqa: E731
            vectors(code, i64(0), column.extent, lanes, write, True)

        code.branch(
            may_stream and streams,
            lambda: stream_row(code, target, value, column),
            cached,
        )

    def body(share: Share) -> None:
        with (
            runs(code, outer, share) as (at, first, last),
            code.between("row", first, last) as step,
        ):
            prefetch_rows(
                code, tables, tail, at | {run.var: tirx.min(step + ahead, run.extent - 1)}
            )
            here = substitute([stage.target, stage.value], at | {run.var: step})
            bound = bind_positions(code, here, kernel.flag)
            with every(code, tail[:-1]) as middle:
                target, value = substitute(bound, middle)
                row(target, value, share is not WHOLE)
        _finish(kernel, stage, share)

    each = size(tail) * element_work(stage.value, stage.target) + _access_work(tables)
    share_out(code, size(outer) * each, body)


def _elements(kernel: Kernel, stage: Map) -> None:
    """Blocks whose indices are all in range skip the mode's arithmetic, so every mode is fast."""
    code, (*lead, run) = kernel.code, stage.axes
    inside, direct = all_inside(stage.value), unchecked(stage.value)
    block = max(_BLOCK, STREAM_UNIT_BYTES // item_bytes(stage.target))
    axes, streams, tested_once = stage.axes, _streams(kernel, stage), TRUE
    # Lines that share their indices test them once, and go in groups that load them once.
    indices = [index.raw for index in positions(stage.value)]
    shared = bool(lead) and not any(uses(indices, axis.var) for axis in lead)
    if shared:
        tested_once, inside = (
            code.let("inside", holds_along(code, inside, run, 0, run.extent)),
            TRUE,
        )
        groups = Axis(lead[-1].var, shift_down(lead[-1].extent + (_GROUP - 1), _GROUP))
        axes, streams = (*lead[:-1], groups, run), FALSE

    @contextmanager
    def lines(at: Values) -> Iterator[Values]:
        if not shared:
            yield at
            return
        top = at[lead[-1].var] * _GROUP
        with code.loop("line", tirx.min(lead[-1].extent - top, _GROUP)) as step:
            yield at | {lead[-1].var: top + step}

    def careful(at: Values, first: Expr, last: Expr) -> None:
        with lines(at) as line, code.between("element", first, last) as step:
            here = substitute([stage.target, stage.value], line | {run.var: step})
            target, value = bind_positions(code, here, kernel.flag)
            _store(code, target, value, {})

    def quick(at: Values, cursor: Buffer, last: Expr, parallel: bool, streamed: bool) -> None:
        with (
            quick_blocks(code, substitute(inside, at), run.var, cursor, last, block) as start,
            lines(at) as line,
        ):
            target, value = substitute([stage.target, direct], line)
            if parallel:
                _prefetch_streams(kernel, stage, line | {run.var: start}, _GROUP if shared else 1)
            staged = code.array("staged", block, dtype_of(target))
            for lane in range(block):
                code.store(staged, lane, substitute(value, {run.var: start + lane}))
            if streamed:
                stream_staged(code, substitute(target, {run.var: start}), staged)
                return
            with code.lanes(block) as lane:
                _store(code, target, staged[lane], {run.var: start + lane})

    def sweep(at: Values, first: Expr, last: Expr, parallel: bool) -> None:
        head = i64(0)
        if parallel and not is_constant(streams, 0):  # streaming stores must be aligned
            origin = address(substitute(stage.target, at | {run.var: first}))
            head = -shift_down(origin, item_bytes(stage.target)) & (block - 1)
        cursor, stop = code.cell("cursor", first), code.cell("stop", first + head)
        with code.repeat_while(cursor[0] < last):
            begin, end = code.let("begin", cursor[0]), code.let("end", tirx.min(stop[0], last))
            careful(at, begin, end)
            code.store(cursor, 0, end)
            with code.when(tested_once):
                code.branch(
                    parallel and streams,
                    lambda: quick(at, cursor, last, parallel, True),
                    lambda: quick(at, cursor, last, parallel, False),
                )
            code.store(stop, 0, cursor[0] + _CAREFUL_STRETCH)

    def body(share: Share) -> None:
        with runs(code, axes, share) as (at, first, last):
            sweep(at, first, last, share is not WHOLE)
        _finish(kernel, stage, share)

    each = element_work(stage.value, stage.target) + _access_work(indexed_loads([stage.value]))
    share_out(code, size(stage.axes) * each, body)


def _prefetch_streams(kernel: Kernel, stage: Map, at: Values, lines: int) -> None:
    """Request the indices ahead; and where each line reads a row of its own, the next such row."""
    code, (*lead, run) = kernel.code, stage.axes
    raws = [index.raw for index in positions(stage.value)]
    others = {var: value for var, value in at.items() if not var.same_as(run.var)}
    prefetch_streams(kernel, substitute(raws, others), run.var, at[run.var])
    for load in indexed_loads([stage.value]):
        index, *more = positions(load)
        sweep = rewrite_calls(load, POSITION, lambda call: run.var)
        own_row = lead and uses(sweep, lead[-1].var) and is_constant(stride(sweep, run.var), 1)
        if own_row and not more and index.mode != "fill":  # whose axis may be empty
            following = tirx.min(at[lead[-1].var] + lines, lead[-1].extent - 1)
            place = tirx.min(at[run.var], index.length - 1)
            prefetch(code, substitute(sweep, at | {lead[-1].var: following, run.var: place}))


def _access_work(tables: list[Expr]) -> Expr:
    far = beyond_cache(tables)
    if isinstance(far, tirx.IntImm):
        return i64(MISS_WORK if int(far) else ELEMENT_WORK)
    return tirx.Select(far, i64(MISS_WORK), i64(ELEMENT_WORK))


def _streams(kernel: Kernel, stage: Map) -> Expr:
    out = stage.target.source
    possible = kernel.machine.can_stream and kernel.memory.is_compact(out)
    if not possible or dtype_of(stage.target) == "bool":
        return FALSE
    return total_bytes(out) >= STREAM_BYTES


def _finish(kernel: Kernel, stage: Map, share: Share) -> None:
    if share is not WHOLE and not is_constant(_streams(kernel, stage), 0):
        finish_streaming(kernel.code)


def _store(code: Code, target: Expr, value: Expr, at: Values) -> None:
    code.store(target.source, substitute(offset_of(target), at), substitute(value, at))
