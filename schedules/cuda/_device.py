"""What the GPU rules share: grids, 16-byte accesses and 32-bit offsets."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

import tvm
import tvm_ffi
from tvm import te, tirx

from topi import tir
from topi.tir import Buffer, CallExpr, Code, Expr, Load, Root, i64

from .. import analysis
from ..analysis import Axes, Axis, Check, Memory, Stage, Values
from ..thresholds import Thresholds

if TYPE_CHECKING:
    from ._grouped import Sorts

WIDE_BYTES = 16  # the widest access of one thread
WARP = 32
RESIDENT_THREADS = 1 << 18  # about as many as a large GPU runs at once
_THREADS_AT_64_REGISTERS, _MOST_RESIDENT_BLOCKS = 1024, 16  # on one multiprocessor


@dataclass(frozen=True)
class Device:
    """What every rule needs while it writes one function."""

    code: Code
    thresholds: Thresholds
    memory: Memory
    deterministic: bool
    sorts: "Sorts"
    is_live: Expr  # on the host: no check there has failed
    flag: Buffer | None = None  # set by any thread that meets an invalid index
    proceed: Expr = field(default_factory=lambda: tir.TRUE)  # where false, a thread does nothing
    row_checks: tuple[Check, ...] = ()  # a reduction makes these before it reads a row's terms

    def if_it_has_work(self, stage: Stage) -> AbstractContextManager[None]:
        return self.code.when(tirx.all(self.is_live, stage.has_work))

    def with_thresholds(self, **changes: int) -> "Device":
        return replace(self, thresholds=self.thresholds._replace(**changes))

    def bind(self, root: Root, at: Values, variant: "Variant | None" = None) -> Root:
        """Returns `root` with its positions computed at `at`, each once."""
        addressed = variant.addressed if variant else lambda raw: raw
        return analysis.bind_positions(
            self.code, root, self.flag, lambda x: addressed(tir.substitute(x, at))
        )


@contextmanager
def grid(device: Device, total: Expr, each: int = 1) -> Iterator[list[Expr]]:
    """Launches a kernel over `total` items. Yields `each` at a time, which may lie past the end.

    Neighbouring threads get neighbouring items, so that their accesses coalesce.
    """
    code, threads, most = device.code, device.thresholds.gpu_threads, device.thresholds.gpu_blocks
    total, per_block = code.let("total", total), threads * each
    with code.when(total > 0):  # TVM would launch one block
        blocks = code.let("blocks", tirx.min(ceiling(total, per_block), most))
        turns = code.let("turns", ceiling(total, tirx.max(blocks, 1) * per_block))
        with (
            launch(code, blocks, threads) as (block, thread),
            code.when(device.proceed),
            code.loop("turn", turns) as turn,
        ):
            first = code.once("first", (turn * blocks + block) * per_block + thread)
            yield [first + step * threads for step in range(each)]


@contextmanager
def each_item(device: Device, total: Expr) -> Iterator[Expr]:
    with grid(device, total) as (item,), device.code.when(item < total):
        yield item


@contextmanager
def in_whole_warps(device: Device, count: Expr) -> Iterator[Expr]:
    """As `each_item`, with `count` rounded up to whole warps, as a shuffle needs a whole warp."""
    threads = ceiling(count, WARP) * WARP
    device = device.with_thresholds(gpu_threads=max(device.thresholds.gpu_threads, WARP))
    with grid(device, threads) as (item,), device.code.when(item < threads):
        yield item


@contextmanager
def launch(code: Code, blocks: Expr, threads: int) -> Iterator[tuple[Expr, Expr]]:
    """Launches a kernel, and yields the block and thread numbers.

    Threads get at most 64 registers, so that enough of them run to hide latency.
    """
    resident = min(_THREADS_AT_64_REGISTERS // threads, _MOST_RESIDENT_BLOCKS)
    with (
        _thread_loop(code, "blockIdx.x", blocks) as block,
        _thread_loop(code, "threadIdx.x", i64(threads)) as thread,
        code.attribute("tirx.launch_bounds_min_blocks_per_sm", i64(resident)),
    ):
        yield block, thread


def ceiling(dividend: Expr, divisor: Expr | int) -> Expr:
    """Returns the quotient, rounded up. The dividend must be above `-divisor`."""
    return tirx.truncdiv(dividend + divisor - 1, divisor)


def _thread_loop(code: Code, name: str, extent: Expr) -> AbstractContextManager[Expr]:
    axis = te.thread_axis(name)
    return code.loop(name.replace(".", "_"), extent, tirx.ForKind.THREAD_BINDING, axis)


@dataclass(frozen=True)
class Variant:
    """One of a stage's kernels. The host picks among them from the sizes and addresses."""

    axes: Axes
    lanes: int = 1  # elements of the last axis that one thread handles
    narrow: bool = False  # whether offsets fit 32 bits

    @property
    def total(self) -> Expr:
        return analysis.size(self._thread_axes)

    def values_at(self, code: Code, item: Expr) -> Values:
        """Returns the axes' values for one thread. With lanes, the last is its first lane's."""
        values, rest = {}, self._cast(item)
        for axis in reversed(self._thread_axes[1:]):
            # TVM refuses to divide by what it can show to be 0, even in code that never runs.
            extent = self._cast(tirx.max(axis.extent, 1))
            values[axis.var] = i64(code.let(axis.var.name, tirx.truncmod(rest, extent)))
            rest = code.let("rest", tirx.truncdiv(rest, extent))
        if self.axes:
            values[self.axes[0].var] = i64(rest)
            values[self.axes[-1].var] *= self.lanes
        return values

    def addressed(self, root: Root) -> Root:
        """Returns `root` with 32-bit offsets in its loads, if this variant is narrow."""
        if not self.narrow:
            return root
        return tir.rewrite(
            root, tvm.ir.TensorLoad, lambda x: x.source[_as_int32(analysis.offset_of(x))]
        )

    def store(self, code: Code, target: Load, value: Expr) -> None:
        code.store(
            target.source, [analysis.offset_of(self.addressed(target))], self.addressed(value)
        )

    def move(self, code: Code, wide: Load, registers: Buffer, start: int, reading: bool) -> None:
        """Copies 16 bytes from `wide` to `registers[start:]` if `reading`, or else back."""
        bits = self.lanes.bit_length() - 1
        # Rounding down changes nothing, but shows TVM that the offset is aligned.
        base = (analysis.offset_of(self.addressed(wide)) >> bits) * self.lanes
        with code.loop(
            "lane", self.lanes, tirx.ForKind.VECTORIZED, dtype=tir.dtype_of(base)
        ) as lane:
            if reading:
                code.store(registers, [lane + start], wide.source[base + lane])
            else:
                code.store(wide.source, [base + lane], registers[lane + start])

    def lane_values(
        self, code: Code, value: Expr, at: Values, total: Expr | None = None
    ) -> list[Expr]:
        """Returns `value` for each lane, using 16-byte loads where it can.

        `total` is a variable that the caller will replace in each lane.
        """
        if self.lanes == 1:
            return [self.addressed(tir.substitute(value, at))]
        column, staged = self.axes[-1].var, []
        value = read_once(
            code,
            value,
            lambda x: not tir.uses(x, column),
            lambda x: self.addressed(tir.substitute(x, at)),
        )
        for load, is_read in _wide_loads(value, column, self.lanes):
            if total is not None and tir.uses(is_read, total):
                continue
            registers = code.array("loaded", self.lanes, tir.dtype_of(load))
            with code.when(self.addressed(tir.substitute(is_read, at))):
                self.move(code, tir.substitute(load, at), registers, 0, reading=True)
            staged.append((load, registers))

        def lane_value(lane: int) -> Expr:
            def read(load: Expr) -> Expr:
                return next((held[lane] for wide, held in staged if tir.equal(load, wide)), load)

            here = at | {column: at[column] + lane}
            return self.addressed(tir.substitute(tir.rewrite(value, tvm.ir.TensorLoad, read), here))

        return [lane_value(lane) for lane in range(self.lanes)]

    @property
    def _thread_axes(self) -> Axes:
        if self.lanes == 1:
            return self.axes
        *lead, last = self.axes
        return (*lead, Axis(last.var, last.extent >> (self.lanes.bit_length() - 1)))

    def _cast(self, value: Expr) -> Expr:
        return _as_int32(value) if self.narrow else value


def each_variant(
    device: Device,
    stage: Stage,
    wide: Sequence[Load],
    write: Callable[[Variant], None],
    try_narrow: bool = True,
) -> None:
    """Write `stage` for each offset width, with and without 16-byte accesses to `wide`."""
    code, axes = device.code, stage.axes
    lanes = WIDE_BYTES // analysis.item_bytes(wide[0]) if wide else 1
    aligned = is_aligned(stage, axes[-1], wide, lanes) if wide else tir.FALSE

    def with_width(narrow: bool) -> None:
        variants = Variant(axes, lanes, narrow), Variant(axes, 1, narrow)
        code.branch(aligned, lambda: write(variants[0]), lambda: write(variants[1]))

    buffers = tir.distinct(load.source for load in analysis.loads(stage.parts()))
    reaches = analysis.size(axes), *map(device.memory.reach, buffers if try_narrow else ())
    fits = try_narrow and tir.all_of(reach < 2**31 for reach in reaches)
    code.branch(fits, lambda: with_width(True), lambda: with_width(False))


def read_once(
    code: Code, value: Expr, is_shared: Callable[[Load], bool], placed: Callable[[Load], Expr]
) -> Expr:
    """Returns `value` with a variable in place of each unconditional load that `is_shared`."""
    shared = [x for x in tir.distinct(analysis.loads(value)) if is_shared(x)]
    inner = analysis.loads([analysis.offset_of(x) for x in shared])
    always = [
        x
        for x in shared
        if tir.is_constant(_is_read(x, value), 1) and not any(tir.equal(x, y) for y in inner)
    ]
    held = [(load, code.let("shared", placed(load))) for load in always]

    def variable_for(load: Load) -> Expr:
        return next((variable for other, variable in held if tir.equal(load, other)), load)

    return tvm_ffi.structural_map(value, (tvm.ir.TensorLoad, variable_for), order="pre")


def wide_loads(value: Expr, column: Expr, lanes: int) -> list[Load]:
    """Returns the loads of `value` that can be 16 bytes wide along `column`."""
    return [load for load, _ in _wide_loads(value, column, lanes)]


def _wide_loads(value: Expr, column: Expr, lanes: int) -> list[tuple[Load, Expr]]:
    """Pairs each wide load with the condition under which it is read, the same for all lanes."""
    found = []
    for load in tir.distinct(analysis.loads(value)):
        is_wide = analysis.item_bytes(load) * lanes == WIDE_BYTES and tir.dtype_of(load) != "bool"
        if is_wide and tir.is_constant(analysis.stride(load, column), 1):
            found.append((load, _is_read(load, value)))
    return [(load, is_read) for load, is_read in found if not tir.uses(is_read, column)]


def _is_read(load: Load, value: Expr) -> Expr:
    """Returns the condition under which evaluating `value` performs `load`."""
    choices: list[CallExpr] = []

    def set_aside(call: CallExpr) -> Expr:
        if not tir.is_call(call, tir.IF_THEN_ELSE):
            return call
        choices.append(call)
        return tirx.Var("choice", call.ty)

    def is_made(root: Expr) -> Expr:
        outside = tvm_ffi.structural_map(root, (tvm.ir.Call, set_aside), order="pre")
        found, choices[:] = list(choices), []
        if any(tir.equal(load, other) for other in analysis.loads(outside)):
            return tir.TRUE
        return tir.any_of(map(in_choice, found))

    def in_choice(choice: CallExpr) -> Expr:
        in_condition, then, otherwise = map(is_made, choice.args)
        in_sides = (
            then if tir.equal(then, otherwise) else tir.guarded(choice.args[0], then, otherwise)
        )
        return tir.any_of([in_condition, in_sides])

    return is_made(value)


def is_aligned(stage: Stage, column: Axis, wide: Sequence[Load], lanes: int) -> Expr:
    """Whether `column` divides into `lanes`, and each of `wide` starts its rows on 16 bytes."""
    moving = [axis.var for axis in stage.all_axes()]

    def multiple(expr: Expr) -> Expr:
        if not analysis.loads(expr) and not any(tir.uses(expr, var) for var in moving):
            return (expr & (lanes - 1)).equal(0)
        if isinstance(expr, tirx.Add | tirx.Sub):
            return tir.all_of([multiple(expr.a), multiple(expr.b)])
        return (
            tir.any_of([multiple(expr.a), multiple(expr.b)])
            if isinstance(expr, tirx.Mul)
            else tir.FALSE
        )

    rows = (
        multiple(tir.substitute(analysis.offset_of(load), {column.var: i64(0)})) for load in wide
    )
    pointers = ((analysis.address(load.source[0]) & (WIDE_BYTES - 1)).equal(0) for load in wide)
    return tir.all_of([multiple(column.extent), *rows, *pointers])


def _as_int32(expr: Expr) -> Expr:
    if isinstance(expr, tirx.IntImm):
        return tirx.const((int(expr) + 2**31) % 2**32 - 2**31, "int32")
    if isinstance(expr, tirx.Add | tirx.Sub | tirx.Mul):
        return type(expr)(_as_int32(expr.a), _as_int32(expr.b))
    if isinstance(expr, tirx.Cast) and tir.dtype_of(expr.value) == "int32":
        return expr.value
    return expr.astype("int32")
