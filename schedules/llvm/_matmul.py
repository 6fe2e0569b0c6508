"""The CPU rule for matmul, batched or not, in register tiles. It serves a model's dense layers."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Buffer, Code, Expr, i64

from ..analysis import Axes, Axis, Reduce, Step, Values, item_bytes, loads, offset_of, size, stride
from ._intrinsics import keep_rolled, prefetch, shift_down
from ._loops import points, vectors
from ._machine import Context
from ._threads import Share, share_out

_TILE_VECTORS = 2  # with six rows, a tile this wide fills twelve of AVX2's sixteen registers
_PANEL_DEPTH = 512  # rows of the packed panel, which then stays in L1 or close to it
_TILES_PER_PANEL = 16  # tiles that share one packing of the panel
_SHORT_TILE_ROWS = 4  # for the last few rows, or the one token of a decoding step
_WEIGHT_ROWS_AHEAD = 48  # rows by which packed weights are prefetched
_FLOPS_PER_WORK = 2


def matmul(context: Context, step: Step) -> str | None:
    if not isinstance(step.stage, Reduce) or not (matched := Matmul.match(step.stage)):
        return None
    matched.schedule(context)
    return (
        "matmul of packed weights" if matched.panel_pitch(_width(context, step.stage)) else "matmul"
    )


def _width(context: Context, stage: Reduce) -> int:
    return _TILE_VECTORS * context.machine.vector_bytes // item_bytes(stage.total)


@dataclass(frozen=True)
class Matmul:
    stage: Reduce
    batch: Axes
    rows: Axis
    left: Expr  # the same for every column
    right: Any  # the same for every row

    @staticmethod
    def match(stage: Reduce) -> "Matmul | None":
        value = stage.value
        if len(stage.axes) < 2 or len(stage.over) != 1 or tir.positions(value):
            return None
        if not isinstance(value, tirx.Add) or not isinstance(value.b, tirx.Mul):
            return None
        *batch, rows, columns = stage.axes
        if not value.a.same_as(stage.total) or tir.uses(stage.over[0].extent, rows.var):
            return None
        if not all(tir.uses(x, stage.over[0].var) for x in (value.b.a, value.b.b)):
            return None  # such as a bag of a broadcast table, which must round as any bag does
        for left, right in ((value.b.a, value.b.b), (value.b.b, value.b.a)):
            if not tir.uses(left, columns.var) and not tir.uses(right, rows.var):
                return Matmul(stage, tuple(batch), rows, left, right)
        return None

    def schedule(self, context: Context) -> None:
        code, stage = context.code, self.stage
        height = 6 if context.machine.registers < 32 else 12
        width = _width(context, stage)
        block = Axis(
            tir.variable("block"), tirx.ceildiv(self.rows.extent, height * _TILES_PER_PANEL)
        )
        panel = Axis(tir.variable("panel"), tirx.ceildiv(stage.axes[-1].extent, width))

        def body(share: Share) -> None:
            with points(code, (*self.batch, block, panel), share) as at:
                top, left_edge = at[block.var] * (height * _TILES_PER_PANEL), at[panel.var] * width
                self._block(context, at, (top, left_edge), (height, width))

        share_out(context, size(stage.all_axes()) // _FLOPS_PER_WORK, body)

    def _block(
        self, context: Context, at: Values, corner: tuple[Expr, Expr], tile: tuple[int, int]
    ) -> None:
        code, stage, (top, edge), (height, width) = context.code, self.stage, corner, tile
        column, inner, dtype = stage.axes[-1], stage.over[0], tir.dtype_of(stage.total)
        lanes = width // _TILE_VECTORS
        rows = code.let("rows", tirx.min(self.rows.extent - top, height * _TILES_PER_PANEL))
        columns = code.let("columns", tirx.min(column.extent - edge, width))
        tiles = code.let("tiles", tirx.ceildiv(rows, height))
        sums = code.array("sums", _TILES_PER_PANEL * height * width, dtype)
        with code.loop("slot", tiles * height * _TILE_VECTORS) as slot, code.lanes(lanes) as lane:
            code.store(sums, slot * lanes + lane, stage.initial)
        with code.loop("slab", tirx.ceildiv(inner.extent, _PANEL_DEPTH)) as slab:
            depth = code.let("depth", tirx.min(inner.extent - slab * _PANEL_DEPTH, _PANEL_DEPTH))
            here = at | {inner.var: slab * _PANEL_DEPTH, column.var: edge}
            pitch = self.panel_pitch(width)
            if pitch:
                panel = self.right.source
                first = code.let("first", tir.substitute(offset_of(self.right), here))
            else:
                panel, first = self._packed(code, here, (depth, columns), width), i64(0)

            def multiply(step: Expr, count: int) -> None:
                """Computes a tile. At an edge it repeats the last row or column, to be dropped."""
                starts = [
                    code.let("row", top + tirx.min(step * height + r, rows - 1))
                    for r in range(count)
                ]
                totals, corner = code.array("totals", count * width, dtype), step * (height * width)
                with _slots(code, count * _TILE_VECTORS, lanes) as slot:
                    code.store(totals, slot, sums[corner + slot])
                with code.loop("k", depth) as k:
                    start = code.let("start", first + k * (pitch or width))
                    for vector in range(_TILE_VECTORS if pitch else 0):
                        prefetch(
                            code,
                            panel[start + _WEIGHT_ROWS_AHEAD * pitch + vector * lanes],
                            far=True,
                        )
                    for r, row in enumerate(starts):
                        place = at | {self.rows.var: row, inner.var: slab * _PANEL_DEPTH + k}
                        factor = code.let("factor", tir.substitute(self.left, place))
                        with _slots(code, _TILE_VECTORS, lanes) as slot:
                            total = totals[r * width + slot] + factor * panel[start + slot]
                            code.store(totals, r * width + slot, total)
                with _slots(code, count * _TILE_VECTORS, lanes) as slot:
                    code.store(sums, corner + slot, totals[slot])

            with code.loop("tile", tiles) as step:
                is_short = (
                    rows - step * height <= _SHORT_TILE_ROWS
                    if pitch
                    else self.rows.extent <= _SHORT_TILE_ROWS
                )
                code.branch(
                    is_short,
                    partial(multiply, step, _SHORT_TILE_ROWS),
                    partial(multiply, step, height),
                )
        with code.loop("row", rows) as row:

            def finish(slot: Expr) -> None:
                here = {
                    self.rows.var: top + row,
                    column.var: edge + slot,
                    stage.total: sums[row * width + slot],
                }
                offset, value = tir.substitute([offset_of(stage.target), stage.finish], at | here)
                code.store(stage.target.source, offset, value)

            vectors(code, i64(0), columns, lanes, finish, overlap=True)

    def panel_pitch(self, width: int) -> int:
        """Returns the stride between a panel's rows, or 0 if the right operand is not packed."""
        column, right = self.stage.axes[-1], self.right
        if not isinstance(right, tvm.ir.TensorLoad) or not tir.is_constant(
            column.extent % width, 0
        ):
            return 0
        pair, pitch = tir.variable("pair"), stride(right, self.stage.over[0].var)
        if not isinstance(pitch, tirx.IntImm) or not 0 < int(pitch) <= 2 * width:
            return 0
        analyzer = tvm.sym.Analyzer()
        analyzer.bind(pair, tvm.ir.Range(i64(0), column.extent))
        # Two tiles at a time: a panel that suits the widest vectors holds two of half that width.
        places = [
            tir.substitute(offset_of(right), {column.var: pair * (2 * width) + k})
            for k in range(2 * width)
        ]
        in_order = (
            analyzer.can_prove_equal(x, places[k - k % width] + k % width)
            for k, x in enumerate(places)
        )
        return int(pitch) if all(in_order) else 0

    def _packed(self, code: Code, corner: Values, shape: tuple[Expr, Expr], width: int) -> Buffer:
        """Returns a packed copy of the right operand's panel that starts at `corner`."""
        column, inner, (depth, columns) = self.stage.axes[-1].var, self.stage.over[0].var, shape
        packed = code.array("packed", _PANEL_DEPTH * width, tir.dtype_of(self.stage.total))
        done = self._pack_transposed(code, corner, shape, packed, width)
        with code.between("k", done, depth) as k:

            def pack(loop: AbstractContextManager[Expr], last: Expr | None) -> None:
                with loop as lane:
                    place = corner[column] + (lane if last is None else tirx.min(lane, last))
                    here = corner | {inner: corner[inner] + k, column: place}
                    code.store(packed, k * width + lane, tir.substitute(self.right, here))

            code.branch(
                columns.equal(width),
                lambda: pack(code.lanes(width), None),
                lambda: pack(code.loop("lane", width), columns - 1),
            )
        return packed

    def _pack_transposed(
        self, code: Code, corner: Values, shape: tuple[Expr, Expr], packed: Buffer, width: int
    ) -> Expr:
        """Packs contiguous columns by transposing squares. Returns how many rows it packed."""
        column, inner, (depth, columns) = self.stage.axes[-1].var, self.stage.over[0].var, shape
        moving = [load for load in loads(self.right) if tir.uses(load, column)]
        if not moving or not all(tir.is_constant(stride(load, inner), 1) for load in moving):
            return i64(0)
        lanes = width // _TILE_VECTORS
        squares = code.let("squares", shift_down(depth, lanes))
        with code.loop("half", _TILE_VECTORS) as half, code.loop("square", squares) as square:
            keep_rolled(code)
            staged = code.array("staged", lanes * lanes, tir.dtype_of(packed))
            with code.unrolled("line", lanes) as line, code.lanes(lanes) as lane:
                here = {
                    column: corner[column] + tirx.min(half * lanes + line, columns - 1),
                    inner: corner[inner] + square * lanes + lane,
                }
                code.store(staged, line * lanes + lane, tir.substitute(self.right, corner | here))
            lines = [staged[tirx.Ramp(i64(k * lanes), i64(1), lanes)] for k in range(lanes)]
            for k, row in enumerate(_transposed(code, lines)):
                start = (square * lanes + k) * width + half * lanes
                code.store(packed, [tirx.Ramp(start, i64(1), lanes)], row)
        return squares * lanes


def _transposed(code: Code, vectors: Sequence[Expr]) -> Sequence[Expr]:
    """Transposes a square of vectors. Each round interleaves their first half with the second."""
    count, half = len(vectors), len(vectors) // 2
    orders = [[k + x for k in range(at, at + half) for x in (0, count)] for at in (0, half)]
    for _ in range(half.bit_length()):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [code.let("mixed", tirx.Shuffle(list(x), y)) for x in pairs for y in orders]
    return vectors


@contextmanager
def _slots(code: Code, vectors: int, lanes: int) -> Iterator[Expr]:
    with code.unrolled("vector", vectors) as vector, code.lanes(lanes) as lane:
        yield vector * lanes + lane
