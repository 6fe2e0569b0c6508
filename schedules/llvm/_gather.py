"""CPU rules for stages that write each element once: gathers and elementwise work."""

from tvm import tirx

from topi._code import Code
from topi._expr import (
    Expr,
    all_of,
    distinct,
    dtype_of,
    i64,
    is_constant,
    rewrite_calls,
    substitute,
    uses,
)
from topi._modes import POSITION, Position

from .._checks import bind_positions, positions
from .._memory import address, count, item_bytes, offset_of, stride, total_bytes
from .._stages import Axes, Map, Values, every, loads, size, split_rows
from ._loops import (
    ELEMENT_WORK,
    MISS_WORK,
    WHOLE,
    Share,
    element_work,
    lane_count,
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
    stream,
)
from ._rows import beyond_cache, indexed_loads, prefetch_rows

_BLOCK = 8  # elements whose indices are tested together; one cache line of int64
_INDICES_AHEAD = 128  # the hardware follows a stream poorly between random accesses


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

        def streamed() -> None:
            with code.loop("unit", shift_down(column.extent, unit)) as step:
                _stream(code, target, value, column.var, step * unit, unit)

        code.branch(may_stream and streams, streamed, cached)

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
                row(*substitute(bound, middle), share is not WHOLE)
        _finish(kernel, stage, share)

    each = size(tail) * element_work(stage.value, stage.target) + _access_work(tables)
    share_out(code, size(outer) * each, body)


def _elements(kernel: Kernel, stage: Map) -> None:
    """Blocks whose indices are all in range skip the mode's arithmetic, so every mode is fast."""
    code, (*lead, run) = kernel.code, stage.axes
    indices = positions(stage.value)
    inside = all_of(index.inside() for index in indices)
    direct = rewrite_calls(stage.value, POSITION, lambda call: Position.of(call).unchecked())
    block = max(_BLOCK, STREAM_UNIT_BYTES // item_bytes(stage.target))
    streams = _streams(kernel, stage)
    reused = bool(lead) and not any(uses(inside, axis.var) for axis in lead)
    known_inside = _all_inside(code, inside, run.var, run.extent) if reused else None

    def careful(at: Values, first: Expr, last: Expr) -> None:
        with code.between("element", first, last) as step:
            here = substitute([stage.target, stage.value], at | {run.var: step})
            _store(code, *bind_positions(code, here, kernel.flag), {})

    def quick(at: Values, start: Expr, may_stream: bool) -> None:
        target, value = substitute([stage.target, direct], at)

        def cached() -> None:
            with code.unrolled("lane", block) as lane:
                _store(code, target, value, {run.var: start + lane})

        code.branch(
            may_stream and streams,
            lambda: _stream(code, target, value, run.var, start, block),
            cached,
        )

    def body(share: Share) -> None:
        with runs(code, stage.axes, share) as (at, first, last):
            skew = i64(0)
            if share is not WHOLE and not is_constant(streams, 0):
                # Blocks start at aligned addresses, as streaming stores need.
                origin = address(substitute(stage.target, at | {run.var: first}))
                skew = code.let("skew", shift_down(origin, item_bytes(stage.target)) & (block - 1))
            with code.loop("block", shift_down(last - first + skew + (block - 1), block)) as step:
                start = code.let("start", first - skew + step * block)
                if share is not WHOLE:
                    _prefetch_streams(kernel, stage, at, start)
                lanes = [substitute(inside, at | {run.var: start + lane}) for lane in range(block)]
                tested = _in_turn(lanes)
                if known_inside is not None:
                    tested = tirx.if_then_else(known_inside, True, tested)
                whole = tirx.all(first <= start, start + block <= last)
                code.branch(
                    tirx.if_then_else(whole, tested, False),
                    lambda: quick(at, start, share is not WHOLE),
                    lambda: careful(at, tirx.max(start, first), tirx.min(start + block, last)),
                )
        _finish(kernel, stage, share)

    each = element_work(stage.value, stage.target) + _access_work(indexed_loads([stage.value]))
    share_out(code, size(stage.axes) * each, body)


def _in_turn(conditions: list[Expr]) -> Expr:
    """Their conjunction as a chain of well-predicted branches, which costs less than the bits."""
    result = conditions[-1]
    for condition in reversed(conditions[:-1]):
        result = tirx.if_then_else(condition, result, False)
    return result


def _all_inside(code: Code, inside: Expr, var: Expr, extent: Expr) -> Expr:
    outside = code.cell("outside", i64(0))
    with code.loop("index", extent) as step:
        code.store(outside, 0, outside[0] | i64(tirx.Not(substitute(inside, {var: step}))))
    return code.let("all_inside", outside[0].equal(0))


def _prefetch_streams(kernel: Kernel, stage: Map, at: Values, start: Expr) -> None:
    """Request the indices ahead; and where each line reads a row of its own, the next such row."""
    code, (*lead, run) = kernel.code, stage.axes
    here = at | {run.var: tirx.max(start, 0)}
    for load in distinct(loads([index.raw for index in positions(stage.value)])):
        if kernel.memory.is_compact(load.source) and uses(load, run.var):
            ahead = substitute(offset_of(load), here) + _INDICES_AHEAD
            prefetch(code, load.source[tirx.min(ahead, count(load.source) - 1)])
    for load in indexed_loads([stage.value]):
        index, *others = positions(load)
        if not lead or others or not uses(offset_of(load), lead[-1].var):
            continue
        sweep = rewrite_calls(load, POSITION, lambda call: run.var)
        if is_constant(stride(sweep, run.var), 1):
            following = tirx.min(at[lead[-1].var] + 1, lead[-1].extent - 1)
            with code.when(tirx.all(start < index.length, index.length <= run.extent * 2)):
                prefetch(code, substitute(sweep, here | {lead[-1].var: following}))


def _access_work(tables: list[Expr]) -> Expr:
    far = beyond_cache(tables)
    if isinstance(far, tirx.IntImm):
        return i64(MISS_WORK if int(far) else ELEMENT_WORK)
    return tirx.Select(far, i64(MISS_WORK), i64(ELEMENT_WORK))


def _streams(kernel: Kernel, stage: Map) -> Expr:
    out = stage.target.source
    possible = kernel.machine.can_stream and kernel.memory.is_compact(out)
    if not possible or dtype_of(stage.target) == "bool":
        return tirx.const(False, "bool")
    return total_bytes(out) >= STREAM_BYTES


def _finish(kernel: Kernel, stage: Map, share: Share) -> None:
    if share is not WHOLE and not is_constant(_streams(kernel, stage), 0):
        finish_streaming(kernel.code)


def _stream(code: Code, target: Expr, value: Expr, var: Expr, start: Expr, length: int) -> None:
    staged = code.array("staged", length, dtype_of(target))
    with code.lanes(length) as lane:
        code.store(staged, lane, substitute(value, {var: start + lane}))
    for piece in range(0, length, STREAM_UNIT_BYTES // item_bytes(target)):
        stream(code, substitute(target, {var: start + piece}), staged[piece])


def _store(code: Code, target: Expr, value: Expr, at: Values) -> None:
    code.store(target.source, substitute(offset_of(target), at), substitute(value, at))
