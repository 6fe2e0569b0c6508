"""A scatter's updates, each of a row or of one element, and the way to apply one."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from tvm import tirx

from topi import tir
from topi.tir import Expr, Load, i64

from .. import analysis
from ..analysis import Accumulate, Axes, Scatter, Step, Values
from ._intrinsics import likely, unfused, wrapping_sum
from ._machine import Context
from ._positions import bind_likely_positions
from ._prefetch import Upcoming, indexed_loads
from ._rows import Row
from ._work import MISS_WORK

_SCALAR_FLOATS = "float32", "float64"


@dataclass(frozen=True)
class Updates:
    context: Context
    stage: Scatter
    outer: Axes  # these choose an update
    tail: Axes  # these run along its row
    private: Axes  # updates that differ on one of these never write the same element
    row_number: Expr  # the row that an update writes to
    row_count: Expr
    target_in_row: Callable[[Expr], Load]
    after: Callable[[Load], None] | None = None  # called with each target after its update
    # If set, `instead` is called with each element's target and value, in place of combining them.
    # `streams` lists what else it reads, for prefetching.
    instead: Callable[[Load, Expr], None] | None = None
    streams: tuple[Expr, ...] = ()

    @staticmethod
    def of(context: Context, step: Step) -> "Updates":
        assert isinstance(step.stage, Scatter) and step.rows and step.target_in_row
        return Updates(
            context,
            step.stage,
            *analysis.scatter_rows(step),
            step.private,
            *step.rows,
            step.target_in_row,
        )

    @property
    def row_bytes(self) -> Expr:
        return analysis.size(self.tail) * analysis.item_bytes(self.stage.target)

    @property
    def work(self) -> Expr:
        return analysis.size(self.outer) * (self.row_bytes + MISS_WORK)

    @property
    def combines_listed_rows(self) -> bool:
        """Whether one axis lists the updates, of which several may combine into the same row."""
        once_a_row = self.stage.combiner in ("update", "divide")
        return len(self.outer) == 1 and bool(self.tail) and not once_a_row

    @property
    def sources(self) -> list[Load]:
        """The loads to prefetch for a thread that skips updates: indexed ones, and whole rows."""
        gathered = indexed_loads([self.stage.value])
        if not self.tail:
            return gathered
        run, column = self.outer[-1].var, self.tail[-1].var
        moving = (load for load in analysis.loads(self.stage.value) if tir.uses(load, run))
        return tir.distinct(
            gathered + [x for x in moving if tir.is_constant(analysis.stride(x, column), 1)]
        )

    @property
    def scalars(self) -> list[Load]:
        """The loads that an update makes once: a weight, or the index of a row that it gathers."""
        own = (
            load for load in analysis.loads(self.stage.value) if tir.uses(load, self.outer[-1].var)
        )
        once = (load for load in own if not any(tir.uses(load, axis.var) for axis in self.tail))
        return tir.distinct(load for load in once if not tir.positions(load))

    @property
    def parts(self) -> tuple[Load, Expr, Expr]:
        return self.stage.target, self.stage.value, self.stage.guard

    def bound(self, at: Values) -> tuple[Load, Expr, Expr]:
        """Returns the target, value and guard of one update. An invalid index sets the flag."""
        here = tir.substitute(self.parts, at)
        target, value, guard = bind_likely_positions(self.context.code, here, self.context.flag)
        return target, value, guard

    def row_start(self, target: Load) -> Expr:
        return tir.substitute(analysis.offset_of(target), {axis.var: i64(0) for axis in self.tail})

    def initial(self, old: Expr) -> Expr:
        return self.stage.initial(old) if isinstance(self.stage, Accumulate) else old

    def added(self, total: Expr, new: Expr) -> Expr:
        combiner = self.stage.combiner
        if combiner == "add" and not self.tail and tir.dtype_of(total).endswith("int64"):
            return wrapping_sum(total, new)
        if combiner in ("min", "max") and not self.tail and tir.dtype_of(total) in _SCALAR_FLOATS:
            # One instruction, behind a branch that only a NaN takes.
            better = tirx.Select(new > total if combiner == "max" else new < total, new, total)
            return tirx.if_then_else(likely(tirx.Not(tirx.isnan(new))), better, new)
        return tir.combine(combiner, total, unfused(new) if combiner == "add" else new)

    def finish(self, total: Expr, count: Expr) -> Expr:
        return self.stage.finish(total, count) if isinstance(self.stage, Accumulate) else total

    def combined(self, old: Expr, new: Expr) -> Expr:
        """Returns a destination after one update, its only one if the stage accumulates."""
        return self.finish(self.added(self.initial(old), new), i64(1))

    def apply(
        self, target: Load, value: Expr, guard: Expr, upcoming: Upcoming | None = None
    ) -> None:
        code = self.context.code
        upcoming = upcoming or Upcoming(code, [])
        with code.when(guard):
            if self.tail:
                replaces = self.stage.combiner == "update"
                write = partial(Row.write, combine=None if replaces else self.combined)
                self.each_row(target, value, upcoming, write)
            elif self.instead:
                self.instead(target, value)
            else:
                upcoming.prefetch({})
                code.store(target.source, analysis.offset_of(target), self.combined(target, value))
            if self.after:
                self.after(target)

    def each_row(
        self, target: Load, value: Expr, upcoming: Upcoming, write: Callable[[Row], None]
    ) -> None:
        with analysis.every(self.context.code, self.tail[:-1]) as middle:
            write(Row(self.context, self.tail[-1], target, value, upcoming).within(middle))
