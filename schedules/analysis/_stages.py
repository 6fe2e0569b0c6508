"""A PrimFunc as a list of stages: the few kinds of loop nest that the rules know how to run."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

import tvm
from tvm import tirx

from topi import tir
from topi.spec import is_float
from topi.tir import Accumulation, Binary, Buffer, Code, Expr, Load, Stmt, Var, i64

DIVISIONS = (tirx.FloorDiv, tirx.FloorMod)
_DEEPEST_NEST = 3  # LLVM takes far more than linear time in the depth, so deeper loops become one
S = TypeVar("S", bound="Stage")


@dataclass(frozen=True, eq=False)
class Axis:
    var: Var
    extent: Expr


Axes = tuple[Axis, ...]
Values = dict[Var, Expr]  # a value for each axis


def values_at(axes: Axes, flat: Expr) -> Values:
    coords = tir.unravel_index(flat, [axis.extent for axis in axes])
    exact = tir.rewrite(coords, DIVISIONS, truncating)
    return {axis.var: coord for axis, coord in zip(axes, exact, strict=True)}


def bind_values(code: Code, axes: Axes, flat: Expr) -> Values:
    """As `values_at`, with each coordinate in a variable."""
    values: Values = {}
    for axis in reversed(axes[1:]):
        extent = tirx.max(axis.extent, 1)  # TVM refuses to fold a division by zero
        values[axis.var] = code.let(axis.var.name, tirx.truncmod(flat, extent))
        flat = code.let("rest", tirx.truncdiv(flat, extent))
    return values | {axis.var: code.let(axis.var.name, flat) for axis in axes[:1]}


def truncating(division: Binary) -> Expr:
    """Converts a floor division or modulo to the truncating kind, for a non-negative dividend.

    Nested floor divisions lower to exponentially large code.
    """
    return (tirx.Div if isinstance(division, tirx.FloorDiv) else tirx.Mod)(division.a, division.b)


@contextmanager
def every(code: Code, axes: Axes, given: Values | None = None) -> Iterator[Values]:
    """Plain nested loops. An extent may depend on the axes before it, and on those `given`."""
    if not axes:
        yield {}
        return
    extents, known = [axis.extent for axis in axes], [*(given or {}), *(x.var for x in axes)]
    if len(axes) > _DEEPEST_NEST and not any(tir.uses(extents, var) for var in known):
        with code.loop("point", size(axes)) as point:
            yield bind_values(code, axes, point)
        return
    with every(code, axes[:-1], given) as outer:
        axis = axes[-1]
        with code.loop(axis.var.name, tir.substitute(axis.extent, (given or {}) | outer)) as var:
            yield outer | {axis.var: var}


def size(axes: Axes) -> Expr:
    return i64(tir.product(axis.extent for axis in axes))


def loads(root: object) -> list[Load]:
    return tir.collect(root, tvm.ir.TensorLoad)


@dataclass(frozen=True, eq=False)
class Stage:
    axes: Axes
    only_if: Expr = field(default_factory=lambda: tir.TRUE, kw_only=True)  # a condition on lengths

    @property
    def has_work(self) -> Expr:
        return tirx.all(self.only_if, size(self.axes) > 0)

    def all_axes(self) -> Axes:
        return self.axes

    def parts(self) -> list[Any]:
        """Every expression and statement of the stage."""
        own = (getattr(self, f.name) for f in fields(self))
        extents = [axis.extent for axis in self.all_axes()]
        return [part for part in own if isinstance(part, tvm.Object)] + extents

    def map(self: S, change: Callable[[Any], Any]) -> S:
        def changed(part: Any) -> Any:
            if isinstance(part, tuple):
                return tuple(Axis(axis.var, change(axis.extent)) for axis in part)
            return change(part) if isinstance(part, tvm.Object) else part

        return replace(self, **{f.name: changed(getattr(self, f.name)) for f in fields(self)})

    def written(self) -> list[Buffer]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Loops(Stage):
    """Any `body`, at points that are independent of each other."""

    body: Stmt

    def written(self) -> list[Buffer]:
        return [store.buffer for store in tir.collect(self.body, tirx.BufferStore)]


@dataclass(frozen=True, eq=False)
class Store(Stage):
    target: Load
    value: Expr

    def written(self) -> list[Buffer]:
        return [self.target.source]


@dataclass(frozen=True, eq=False)
class Map(Store):
    """`target = value`, once for each element: a gather, or elementwise work."""


@dataclass(frozen=True, eq=False)
class Scatter(Store):
    """In order, `if guard: target = combine(combiner, target, value)`."""

    guard: Expr
    combiner: str
    is_total: bool = field(default=False, kw_only=True)  # if true, any fixed order is valid

    @property
    def rounds_in_order(self) -> bool:
        """Whether its floats must round as in the plain loop."""
        return is_float(tir.dtype_of(self.target)) and not self.is_total


@dataclass(frozen=True, eq=False)
class Accumulate(Scatter):
    """A scatter that combines a destination's updates in a wide total, and then stores it once.

    `value` has the total's type. A destination with no updates keeps its bits.
    """

    averages: bool
    include_self: bool

    def initial(self, old: Expr) -> Expr:
        return self._accumulation.initial(old)

    def finish(self, total: Expr, updates: Expr) -> Expr:
        return self._accumulation.finish(total, updates)

    @property
    def _accumulation(self) -> Accumulation:
        reduction = "mean" if self.averages else self.combiner
        return Accumulation(reduction, self.include_self, tir.dtype_of(self.target))


@dataclass(frozen=True, eq=False)
class Winners(Scatter):
    """Each target gets the first point of the axis whose `value` is its min or max, or a NaN."""


@dataclass(frozen=True, eq=False)
class RowStep(Scatter):
    """An optimiser's step: `target -= rate * total`, where `total` sums a row's updates.

    Its axes are the members and the columns.
    """

    rate: Expr
    eps: Expr
    accumulator: Load | None  # of the target's row, for row-wise Adagrad

    @property
    def member(self) -> Axis:
        return self.axes[0]

    @property
    def column(self) -> Axis:
        return self.axes[1]

    @property
    def width(self) -> int:
        return int(self.column.extent)

    def written(self) -> list[Buffer]:
        return [x.source for x in (self.target, self.accumulator) if x is not None]

    def accumulator_of(self, row: Expr) -> Load:
        assert self.accumulator is not None
        return tir.rewrite_calls(self.accumulator, tir.POSITION, lambda _: row)

    def rate_for(self, code: Code, row: Expr, squares: Expr | None) -> Expr:
        """A row's rate. With an accumulator, this adds the `squares` of the row's total to it."""
        if squares is None:
            return self.rate
        return tir.adagrad_rate(
            code, self.accumulator_of(row), squares, self.width, self.rate, self.eps
        )


@dataclass(frozen=True, eq=False)
class Group(Stage):
    """A stable sort of the points by `key`, which is at most `count`.

    It writes the points' `order`, and the `count + 1` `offsets` at which each key starts, which an
    earlier stage has zeroed.
    """

    key: Expr
    count: Expr
    order: Load  # the first element
    offsets: Load | None  # None where nothing reads them, so `count` may be huge

    def written(self) -> list[Buffer]:
        return [x.source for x in (self.order, self.offsets) if x is not None]


@dataclass(frozen=True, eq=False)
class Reduce(Store):
    """`total = initial`; along `over`, `total = value`; then `target = finish`."""

    over: Axes
    total: Var
    initial: Expr
    finish: Expr

    def all_axes(self) -> Axes:
        return self.axes + self.over


def keep_axes(stage: S, keep: Callable[[Axis], bool]) -> S:
    return change_axes(stage, lambda axes: tuple(filter(keep, axes)))


def change_axes(stage: S, change: Callable[[Axes], Axes]) -> S:
    names = [name for name in ("axes", "over") if hasattr(stage, name)]
    changed: dict[str, Any] = {name: change(getattr(stage, name)) for name in names}
    return replace(stage, **changed)


def split_rows(axes: Axes, choosers: Sequence[Expr]) -> tuple[Axes, Axes]:
    """The axes up to the last one that `choosers` use, and the rest, which run along a row."""
    cut = max((k + 1 for k, axis in enumerate(axes) if tir.uses(choosers, axis.var)), default=0)
    return axes[:cut], axes[cut:]


def start_of_ragged(stage: Reduce) -> Expr | None:
    """Returns the rank of a group's first member if each group ends where the next starts."""
    extent, group = stage.over[0].extent, stage.axes[0].var
    if len(stage.over) != 1 or not isinstance(extent, tirx.Sub) or not loads(extent.b):
        return None
    # The last group may end elsewhere, in the other branch of an `if_then_else`.
    end = extent.a.args[1] if tir.is_call(extent.a, tir.IF_THEN_ELSE) else extent.a
    return extent.b if tir.equal(end, tir.substitute(extent.b, {group: group + 1})) else None
