"""Cheap range checks for a CPU's inner loops."""

from dataclasses import replace

from tvm import tirx

from topi import tir
from topi.spec import Dim
from topi.tir import Buffer, Code, Expr, Position, Root, Var, i64

from ..analysis import Axis, replace_positions, resolve_position
from ._intrinsics import likely, shift_down
from ._machine import Context

INDEX_BLOCK = 8  # one cache line of int64 indices


def bind_likely_positions(code: Code, root: Root, flag: Buffer | None = None) -> Root:
    """As `bind_positions`, with the mode's arithmetic behind a branch that valid indices skip."""

    def bind(index: Position) -> Expr:
        index = replace(index, raw=code.let("index", index.raw))
        cell = code.cell("position", index.unchecked())
        code.branch(
            likely(index.inside()),
            lambda: None,
            lambda: code.store(cell, 0, resolve_position(code, index, flag)),
        )
        return code.let("position", cell[0])

    return replace_positions(root, bind)


def holds_in_block(condition: Expr, var: Var, first: Expr, block: int) -> Expr:
    """Whether `condition` holds over a block, by branches, which cost less than combining bits."""
    ready = tir.TRUE
    for lane in reversed(range(0 if tir.is_constant(condition, 1) else block)):
        ready = tirx.if_then_else(tir.substitute(condition, {var: first + lane}), ready, False)
    return ready


def holds_along(code: Code, condition: Expr, axis: Axis, first: Dim, last: Expr) -> Expr:
    """Whether `condition` holds over a range of `axis`, by a loop with no branch."""
    broken = code.cell("broken", i64(0))
    with code.between("index", first, last) as step:
        code.store(
            broken, 0, broken[0] | i64(tirx.Not(tir.substitute(condition, {axis.var: step})))
        )
    return broken[0].equal(0)


class RangeTest:
    """Tests whether `indices` are in range, over the blocks along `var` given to `add_block`.

    Vectors have a fast unsigned maximum for 32 bits but not for 64, so each half of an index gets
    its own maximum. The test is exact below 2**32. Beyond that it may reject valid indices, but
    never accepts an invalid one.
    """

    def __init__(self, context: Context, indices: list[Position], var: Var) -> None:
        code = self._code = context.code
        self._var = var
        self._lanes = INDEX_BLOCK // 2 if context.machine.slows_at_full_width else INDEX_BLOCK
        self._tops = [
            (index, start, code.array("top", self._lanes, "uint64"))
            for index in indices
            if not tir.is_constant(index.inside(), 1)
            for start in range(0, INDEX_BLOCK, self._lanes)
        ]
        for *_, top in self._tops:
            with code.lanes(self._lanes) as lane:
                code.store(top, lane, tir.unsigned(0))

    def add_block(self, first: Expr) -> None:
        code, lanes = self._code, self._lanes
        halves, every_lane = f"uint32x{2 * lanes}", tirx.Ramp(i64(0), i64(1), lanes)
        for index, start, top in self._tops:
            staged = code.array("indices", lanes, "uint64")
            with code.lanes(lanes) as lane:
                raw = tir.substitute(index.raw, {self._var: first + start + lane})
                code.store(staged, lane, tir.unsigned(raw))
            larger = tirx.max(*(tirx.reinterpret(halves, x[every_lane]) for x in (top, staged)))
            code.store(top, [every_lane], tirx.reinterpret(f"uint64x{lanes}", larger))

    def passed(self) -> Expr:
        lanes = range(self._lanes)
        return tir.all_of(
            top[k] < tir.unsigned(x.length) for x, _, top in self._tops for k in lanes
        )


def all_inside_along(
    context: Context, indices: list[Position], var: Var, first: Expr, length: Expr
) -> Expr:
    """Whether `indices` are all in range over `length`, a whole number of blocks."""
    test = RangeTest(context, indices, var)
    with context.code.loop("block", shift_down(length, INDEX_BLOCK)) as step:
        test.add_block(first + step * INDEX_BLOCK)
    return test.passed()
