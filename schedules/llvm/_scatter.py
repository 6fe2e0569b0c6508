"""CPU rules for scatters.

Each destination is written by one thread, which applies its updates in their order. So the result
is the sequential loop's, bit for bit, at any thread count.
"""

from dataclasses import dataclass

from tvm import tirx

from topi._expr import (
    FALSE,
    TRUE,
    Expr,
    all_of,
    any_of,
    collect,
    distinct,
    dtype_of,
    i64,
    is_constant,
    substitute,
    unsigned,
    uses,
)
from topi._scatter import combine

from .._checks import all_inside, bind_positions, unchecked
from .._memory import address, item_bytes, offset_of, stride, total_bytes
from .._program import Step, scatter_rows
from .._stages import Axes, Axis, Scatter, Values, every, loads, size
from ._loops import (
    MISS_WORK,
    PARALLEL_WORK,
    SHARES,
    WHOLE,
    Share,
    lane_count,
    runs,
    threads,
    threads_if,
    vectors,
)
from ._machine import (
    STREAM_BYTES,
    STREAM_UNIT_BYTES,
    Kernel,
    finish_streaming,
    rows_ahead,
    shift_down,
)
from ._rows import beyond_cache, indexed_loads, prefetch_rows, prefetch_streams, stream_row

_BATCH = 128  # indices sifted at a time: few enough to fit within the misses under way
_RING = 256  # room for a batch and for the updates that trail it
_ELEMENTS_AHEAD = 32
_GRANULE_BYTES = 1024  # destinations are dealt in pieces this large, so threads share few lines
_GOLDEN_RATIO = 0x9E3779B97F4A7C15  # a multiplier that spreads neighbouring pieces evenly
_OWNED_ROW_BYTES = 32  # in cache, a narrower row costs less to update than to sift
_MIN_PRIVATE_EXTENT = 16  # fewer independent slices than this would balance poorly
_STREAMED_ROW_BYTES = 128  # a narrower row is mostly partial lines, which stream poorly
_UNROLL = 8


def schedule(kernel: Kernel, step: Step) -> str:
    assert isinstance(step.stage, Scatter)
    nest = _Nest(kernel, step.stage, *scatter_rows(step))
    if not nest.outer:
        nest.update({})
        return "scatter elements"
    code, first = kernel.code, nest.outer[0]
    work = size(nest.outer) * (nest.row_bytes + MISS_WORK)
    by_slices = first in step.private and first.extent >= _MIN_PRIVATE_EXTENT
    by_owner = any_of([nest.row_bytes >= _OWNED_ROW_BYTES, beyond_cache(nest.tables)])

    def parallel() -> None:
        with threads(code) as share:
            code.branch(by_slices, lambda: nest.slices(share), lambda: nest.owned(share))

    worthwhile = all_of([work >= PARALLEL_WORK, any_of([by_slices, by_owner])])
    threads_if(code, worthwhile, parallel, lambda: nest.in_order(nest.outer, {}))
    return "scatter rows" if nest.tail else "scatter elements"


@dataclass(frozen=True)
class _Nest:
    kernel: Kernel
    stage: Scatter
    outer: Axes
    tail: Axes

    @property
    def row_bytes(self) -> Expr:
        return size(self.tail) * item_bytes(self.stage.target)

    @property
    def tables(self) -> list[Expr]:
        return indexed_loads([self.stage.target, self.stage.value])

    def slices(self, share: Share) -> None:
        """Split the first axis, whose slices have no destination in common."""
        code, (first, *rest) = self.kernel.code, self.outer
        with code.between("slice", *share.of(code, first.extent)) as step:
            self.in_order(tuple(rest), {first.var: step})

    def in_order(self, axes: Axes, given: Values) -> None:
        code = self.kernel.code
        if not axes:
            self.update(given)
            return
        run = axes[-1]
        with every(code, axes[:-1]) as lead:
            at = given | lead
            done = i64(0) if self.tail else self._quick_elements(run, at)
            with code.between("update", done, run.extent) as step:
                self.update(at | {run.var: step})

    def _quick_elements(self, run: Axis, at: Values) -> Expr:
        """Unrolled, for as long as the indices need nothing of their mode. Returns how far."""
        code, stage = self.kernel.code, self.stage
        parts = substitute([stage.target, stage.value, stage.guard], at)
        done, going = code.cell("done", i64(0)), code.cell("going", TRUE)

        def from_lane(start: Expr, lane: int) -> None:
            here = substitute(parts, {run.var: start + lane})

            def go_on() -> None:
                self._apply(*unchecked(here))
                code.store(done, 0, start + (lane + 1))
                if lane + 1 < _UNROLL:
                    from_lane(start, lane + 1)

            code.branch(all_inside(here), go_on, lambda: code.store(going, 0, FALSE))

        with code.repeat_while(tirx.all(going[0], done[0] + _UNROLL <= run.extent)):
            start = code.let("start", done[0])
            prefetch_streams(self.kernel, parts, run.var, start)
            from_lane(start, 0)
        return code.let("done", done[0])

    def owned(self, share: Share) -> None:
        """Every thread reads all the indices, and keeps those whose destination is its own."""
        code, run = self.kernel.code, self.outer[-1]
        ahead = code.let("ahead", rows_ahead(self.row_bytes) if self.tail else i64(_ELEMENTS_AHEAD))
        streams = code.let("streams", self._streams())
        read = distinct(indexed_loads([self.stage.value]) + self._skipped_rows())
        with runs(code, self.outer, WHOLE) as (at, _, length):
            queue, queued = code.array("queue", _RING, "int64"), code.cell("queued", i64(0))
            with code.loop("batch", shift_down(length + (_BATCH - 1), _BATCH)) as batch:
                seen, end = code.let("seen", queued[0]), tirx.min((batch + 1) * _BATCH, length)
                with code.between("sift", batch * _BATCH, end) as step:
                    mine = self._is_mine(share, at | {run.var: step})
                    code.store(queue, queued[0] & (_RING - 1), step)
                    code.store(queued, 0, queued[0] + i64(mine))
                # Updates trail their prefetches, across batches, until the last batch drains them.
                total = code.let("total", queued[0])
                with code.between("turn", seen, total + ahead * i64(end.equal(length))) as turn:
                    with code.when(turn < total):
                        coming = code.let("coming", queue[turn & (_RING - 1)])
                        prefetch_rows(code, read, self.tail, at | {run.var: coming})
                        with code.when(tirx.Not(streams)):
                            prefetch_rows(
                                code,
                                indexed_loads([self.stage.target]),
                                self.tail,
                                at | {run.var: coming},
                            )
                    with code.when(turn >= ahead):
                        due = code.let("due", queue[(turn - ahead) & (_RING - 1)])
                        self.update(at | {run.var: due}, streams)
        with code.when(streams):
            finish_streaming(code)

    def _streams(self) -> Expr:
        """Whether rows are replaced whole, in bulk and seldom twice, and so need never be read."""
        target, kernel = self.stage.target, self.kernel
        if self.stage.combiner != "update" or len(self.tail) != 1 or dtype_of(target) == "bool":
            return FALSE
        if not kernel.machine.can_stream or not is_constant(stride(target, self.tail[0].var), 1):
            return FALSE
        written, whole = (
            size(self.outer) * self.row_bytes,
            (self.row_bytes & (STREAM_UNIT_BYTES - 1)).equal(0),
        )
        bulk = tirx.all(written >= STREAM_BYTES, written <= total_bytes(target.source))
        return all_of([bulk, whole, self.row_bytes >= _STREAMED_ROW_BYTES])

    def _skipped_rows(self) -> list[Expr]:
        """Rows of updates: a thread skips through them, which the hardware does not foresee."""
        if not self.tail:
            return []
        run, column = self.outer[-1].var, self.tail[-1].var
        moving = (load for load in loads(self.stage.value) if uses(load, run))
        return [load for load in moving if is_constant(stride(load, column), 1)]

    def _is_mine(self, share: Share, at: Values) -> Expr:
        """Ownership by a hash of the row's address balances sorted and skewed indices too."""
        stage = self.stage
        start = substitute(offset_of(stage.target), at | {axis.var: i64(0) for axis in self.tail})
        # An index that `fill` drops has no address, and any one thread may drop it.
        start = bind_positions(self.kernel.code, start)
        piece = unsigned(shift_down(start, _GRANULE_BYTES // item_bytes(stage.target)))
        mixed = piece * tirx.const(_GOLDEN_RATIO, "uint64")
        owner = mixed >> tirx.const(65 - SHARES.bit_length(), "uint64")
        return owner - unsigned(share.first) < unsigned(share.last - share.first)

    def update(self, at: Values, streams: Expr = FALSE) -> None:
        kernel, stage = self.kernel, self.stage
        here = substitute([stage.target, stage.value, stage.guard], at)
        target, value, guard = bind_positions(kernel.code, here, kernel.flag)
        if not is_constant(streams, 0):
            start = address(substitute(target, {self.tail[0].var: i64(0)}))
            aligned = (start & (STREAM_UNIT_BYTES - 1)).equal(0)
            streams = tirx.if_then_else(tirx.all(streams, guard), aligned, False)
        kernel.code.branch(
            streams,
            lambda: stream_row(kernel.code, target, value, self.tail[0]),
            lambda: self._apply(target, value, guard),
        )

    def _apply(self, target: Expr, value: Expr, guard: Expr) -> None:
        code, combiner = self.kernel.code, self.stage.combiner

        def write(at: Values) -> None:
            old, new = substitute([target, value], at)
            new = _rounded(new) if combiner == "add" else new
            code.store(old.source, offset_of(old), combine(combiner, old, new))

        with code.when(guard), every(code, self.tail[:-1]) as middle:
            if not self.tail:
                write({})
                return
            column = self.tail[-1]
            lanes = lane_count(self.kernel.machine, [target, value], column.var)
            along = lambda x: write(middle | {column.var: x})  # noqa: E731
            vectors(code, i64(0), column.extent, lanes, along, overlap=combiner == "update")


def _rounded(value: Expr) -> Expr:
    """Keeps LLVM from fusing a product into the sum, which would round unlike NumPy."""
    dtype = dtype_of(value)
    if not dtype.startswith("float") or dtype not in map(dtype_of, collect(value, tirx.Mul)):
        return value
    return tirx.call_llvm_pure_intrin(dtype, "llvm.arithmetic.fence", value)
