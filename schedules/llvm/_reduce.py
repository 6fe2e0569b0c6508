"""CPU rules for reductions: bags of gathered rows, and the plain reductions of a model."""

from dataclasses import replace

import tvm
from tvm import tirx

from topi._expr import (
    Expr,
    dtype_of,
    i64,
    is_constant,
    product,
    rewrite,
    rewrite_calls,
    substitute,
    uses,
    variable,
)
from topi._modes import POSITION, Position

from .._checks import bind_positions, positions
from .._memory import count, item_bytes, offset_of, stride
from .._stages import Axis, Reduce, Values, every, loads, size
from ._loops import (
    MISS_WORK,
    Share,
    element_work,
    points,
    share_out,
)
from ._machine import PREFETCH_ROWS, Kernel, shift_down
from ._rows import indexed_loads, prefetch_rows

_PARTIAL_VECTORS = 4  # independent sums that hide the latency of an addition


def schedule(kernel: Kernel, stage: Reduce) -> str:
    indexed = bool(positions(stage.value))
    if stage.axes and _has_columns(stage):
        _across_columns(kernel, stage)
        return "gather-reduce rows" if indexed else "reduce columns"
    _along_rows(kernel, stage)
    return "gather-reduce elements" if indexed else "reduce rows"


def _has_columns(stage: Reduce) -> bool:
    """Whether neighbours on the last axis read neighbouring elements of the same rows."""
    column = stage.axes[-1].var
    choosers = [index.raw for index in positions(stage.value)] + [a.extent for a in stage.over]
    moving = [load for load in loads(stage.value) if uses(load, column)]
    return not uses(choosers, column) and all(is_constant(stride(x, column), 1) for x in moving)


def _work(stage: Reduce) -> Expr:
    indices = [load.source for index in positions(stage.value) for load in loads(index.raw)]
    each = element_work(stage.value, stage.total)
    if any(loads(axis.extent) for axis in stage.over):
        # Ragged bags hold, between them, about as many members as there are indices.
        members = size(stage.axes[:-1]) + sum(map(count, indices), i64(0))
        return members * (size(stage.axes[-1:]) * each + MISS_WORK)
    return size(stage.axes) * (i64(product(axis.extent for axis in stage.over)) + 1) * each


def _across_columns(kernel: Kernel, stage: Reduce) -> None:
    """Keep a tile of one output row in registers while its inputs stream past."""
    code, (*lead, column) = kernel.code, stage.axes
    lanes, width = kernel.machine.vector_bytes // item_bytes(stage.total), column.extent
    most = kernel.machine.registers // 2

    def tile(at: Values, start: Expr, vectors: int, lanes: int) -> None:
        totals = code.array("totals", vectors * lanes, dtype_of(stage.total))

        def each_lane(buffer: Expr, index: Expr | None, value: Expr) -> None:
            with code.unrolled("vector", vectors) as vector, code.lanes(lanes) as lane:
                slot = vector * lanes + lane
                here = at | {column.var: start + slot, stage.total: totals[slot]}
                code.store(
                    buffer,
                    slot if index is None else substitute(index, here),
                    substitute(value, here),
                )

        each_lane(totals, None, stage.initial)
        with every(code, stage.over, at) as step:
            if stage.over:
                tile_axis = Axis(variable("column"), i64(vectors * lanes))
                here = at | step | {column.var: start + tile_axis.var}
                _prefetch_members(kernel, stage, tile_axis, here)
            each_lane(
                totals, None, bind_positions(code, substitute(stage.value, at | step), kernel.flag)
            )
        each_lane(stage.target.source, offset_of(stage.target), stage.finish)

    def row(at: Values) -> None:
        def wide() -> None:
            with code.loop("tile", shift_down(width, most * lanes)) as step:
                tile(at, step * (most * lanes), most, lanes)
            with code.when((width & (most // 2 * lanes)) != 0):
                tile(at, width & -(most * lanes), most // 2, lanes)
            # The last tile overlaps the one before it rather than fall back to single elements.
            rest = width & (most // 2 * lanes - 1)
            with code.loop("tile", shift_down(rest + (lanes - 1), lanes)) as step:
                tile(
                    at,
                    code.let("start", tirx.min(width - rest + step * lanes, width - lanes)),
                    1,
                    lanes,
                )

        def narrow() -> None:
            with code.loop("column", width) as step:
                tile(at, step, 1, 1)

        code.branch(width >= lanes, wide, narrow)

    def body(share: Share) -> None:
        with points(code, tuple(lead), share) as at:
            row(at)

    share_out(code, _work(stage), body)


def _prefetch_members(kernel: Kernel, stage: Reduce, column: Axis, at: Values) -> None:
    """Look ahead in the index array itself, so as to run on into the next bag."""
    member = stage.over[-1].var

    def later(load: Expr) -> Expr:
        if not uses(load, member):
            return load
        if not kernel.memory.is_compact(load.source):
            return substitute(
                load, {member: tirx.min(member + PREFETCH_ROWS, stage.over[-1].extent - 1)}
            )
        offset = substitute(offset_of(load), {member: member + PREFETCH_ROWS})
        return load.source[tirx.max(tirx.min(offset, count(load.source) - 1), 0)]

    def later_position(call: Expr) -> Expr:
        index = Position.of(call)
        return replace(index, raw=rewrite(index.raw, tvm.ir.TensorLoad, later)).marker()

    tables = [rewrite_calls(x, POSITION, later_position) for x in indexed_loads([stage.value])]
    prefetch_rows(kernel.code, list(substitute(tables, at)), (column,), {})


def _along_rows(kernel: Kernel, stage: Reduce) -> None:
    code = kernel.code

    def body(share: Share) -> None:
        with points(code, stage.axes, share) as at:
            total = code.cell("total", substitute(stage.initial, at))
            current = at | {stage.total: total[0]}
            if _is_vectorisable(stage):
                _vector_steps(kernel, stage, at, total)
            else:
                with every(code, stage.over, at) as step:
                    value = substitute(stage.value, current | step)
                    code.store(total, 0, bind_positions(code, value, kernel.flag))
            offset, finish = substitute([offset_of(stage.target), stage.finish], current)
            code.store(stage.target.source, offset, finish)

    share_out(code, _work(stage), body)


def _is_vectorisable(stage: Reduce) -> bool:
    value = stage.value
    if not stage.over or not isinstance(value, tirx.Add | tirx.Max | tirx.Min) or positions(value):
        return False
    neutral = not isinstance(value, tirx.Add) or getattr(stage.initial, "value", None) == 0
    return neutral and value.a.same_as(stage.total) and not uses(value.b, stage.total)


def _vector_steps(kernel: Kernel, stage: Reduce, at: Values, total: Expr) -> None:
    """Partial results side by side along the last reduced axis, joined at the end."""
    code, (*outer, run) = kernel.code, stage.over
    lanes = kernel.machine.vector_bytes // item_bytes(stage.total)
    width, extent = lanes * _PARTIAL_VECTORS, substitute(run.extent, at)
    partial = code.array("partial", width, dtype_of(stage.total))
    with code.loop("slot", width) as slot:
        code.store(partial, slot, total[0])
    with every(code, tuple(outer), at) as step:
        value = substitute(stage.value, at | step)
        with (
            code.loop("block", shift_down(extent, width)) as block,
            code.unrolled("vector", _PARTIAL_VECTORS) as vector,
            code.lanes(lanes) as lane,
        ):
            slot = vector * lanes + lane
            here = {run.var: block * width + slot, stage.total: partial[slot]}
            code.store(partial, slot, substitute(value, here))
        with code.between("rest", extent & -width, extent) as rest:
            code.store(total, 0, substitute(value, {run.var: rest, stage.total: total[0]}))
    join = type(stage.value)
    for vector in range(1, _PARTIAL_VECTORS):
        with code.lanes(lanes) as lane:
            code.store(partial, lane, join(partial[lane], partial[vector * lanes + lane]))
    with code.unrolled("lane", lanes) as lane:
        code.store(total, 0, join(total[0], partial[lane]))
