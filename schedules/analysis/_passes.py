"""Gathers the stages that walk the same rows into one pass.

An array that only the pass reads then shrinks to the current row.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Buffer, Expr, Load, Var, i64

from ._checks import without_requirements
from ._folds import Fold
from ._fuse import SameLength
from ._stages import Axes, Axis, Map, Reduce, Stage, Store, loads, start_of_ragged

_WIDEST_ROW = 1 << 14  # a pass keeps a few rows on its stack
_MAX_STACK_ELEMENTS = 1 << 17  # in all the rows on the stack together
_MAX_SUM_TERMS = 1024  # for a sum within a row, which is not summed in blocks


@dataclass(frozen=True, eq=False)
class MemberRanks:
    """A group's `length` members, from rank `start` on. The member at `rank` is in `row`."""

    start: Expr
    length: Expr
    rank: Var
    row: Expr


@dataclass(frozen=True, eq=False)
class Pass(Stage):
    """Stages that run together, one row at a time.

    Its one axis runs along the rows or their groups, and is removed from its stages. For each row
    it runs `on_rows`, and then one step of `totals` and of `sums`. For each group it then runs
    `on_groups`.
    """

    row: Var
    row_count: Expr
    grouping: MemberRanks | None
    on_rows: tuple[Store, ...]
    totals: tuple[Reduce, ...]  # over a group's rows
    on_groups: tuple[Store, ...]
    sums: tuple[Reduce, ...]  # over all rows
    kept: tuple[Load, ...]  # the last element of the first row of each array that shrinks
    scattered: tuple[tuple[Load, int], ...]  # rows that come in no order, and their lengths

    @property
    def stages(self) -> tuple[Store, ...]:
        return *self.on_rows, *self.totals, *self.on_groups, *self.sums

    @property
    def has_work(self) -> Expr:
        return self.only_if  # a sum of no rows is still stored

    def written(self) -> list[Buffer]:
        return [stage.target.source for stage in self.stages]


@dataclass
class Shared:
    """A `Pass` under construction. Its stages still have their row axis."""

    same: SameLength
    stages: list[Store] = field(default_factory=list)
    roles: dict[Store, str] = field(default_factory=dict)  # the field of `Pass` that each goes to
    row_count: Expr | None = None
    first_total: Reduce | None = None
    shrunk: list[Buffer] = field(default_factory=list)
    copies: Sequence[Sequence[Any]] = ()  # the buffers that `IN_ORDER` names

    def join(self, stage: Stage) -> bool:
        """Adds `stage` if it fits, and returns whether it did. A fill stays with its scatter."""
        if not isinstance(stage, Map | Reduce) or not tir.is_constant(stage.only_if, 1):
            return False
        own, others = _read(stage), [x for member in self.stages for x in _touched(member)]
        if _share_a_buffer(stage.written(), [*own, *others]) or not own:
            return False
        if isinstance(stage, Reduce) and not Fold.of(stage):
            return False
        written = [x.target.source for x in self.stages]
        chosen = [x.marker() for x in tir.positions(stage.parts())]
        if _share_a_buffer(_sources([chosen, [x.extent for x in stage.all_axes()]]), written):
            return False  # all checks are made ahead of the pass
        if role := self._as_total(stage) or self._as_rows(stage) or self._as_sum(stage):
            self.stages.append(stage)
            self.roles[stage] = role
        return bool(role)

    @property
    def is_worthwhile(self) -> bool:
        stages = self.stages
        has_pieces = any(cuts(x.value, axis.var) for x in stages for axis in x.all_axes()[1:])
        kept = sum(prod(map(int, x.ty.shape[1:])) for x in self.shrunk)
        return (
            bool(len(stages) > 1 or has_pieces or self.first_total) and kept <= _MAX_STACK_ELEMENTS
        )

    def finished(self, lowered: Callable[[Any], Any]) -> Pass:
        """Builds the `Pass`. `lowered` flattens a stage or a term."""
        assert self.row_count is not None
        row, group, rank = map(tir.variable, ("row", "group", "rank"))
        parts: dict[str, list[Any]] = {x: [] for x in ("on_rows", "totals", "on_groups", "sums")}
        outer, grouping = Axis(row, self.row_count), None
        for stage, role in self.roles.items():
            stage = stage.map(without_requirements)
            if role == "totals":
                assert isinstance(stage, Reduce)
                start, marker = _start(stage, group), _member_of(stage)
                outer, order = Axis(group, stage.axes[0].extent), loads(marker.args[0])[-1].source
                length = tir.substitute(stage.over[0].extent, {stage.axes[0].var: group})
                grouping = MemberRanks(*lowered([start, length, rank, i64(order[rank])]))
                stage = _at(stage.map(_replacing(marker, row)), stage.axes[0].var, group)
                stage = replace(stage, axes=stage.axes[1:], over=())
            elif role == "sums":
                assert isinstance(stage, Reduce)
                stage = replace(_at(stage, stage.over[0].var, row), over=stage.over[1:])
            else:
                stage = _at(stage, stage.axes[0].var, row if role == "on_rows" else group)
                stage = replace(stage, axes=stage.axes[1:])
            parts[role].append(stage)
        for own, ids, copy in self.copies if grouping else ():
            if own.same_as(order):
                change = _reading(ids[row], group if copy is None else copy[rank])
                parts = {role: [x.map(change) for x in found] for role, found in parts.items()}
        by_row = [
            [x.value, x.target] for x in (*parts["on_rows"], *parts["totals"], *parts["sums"])
        ]
        varying = [group, *(x.var for stage in self.stages for x in stage.all_axes())]
        scattered = _scattered_rows(by_row, row if grouping else None, varying, self.shrunk)
        stages: dict[str, Any] = {
            role: tuple(lowered(x.map(self._in_first_row)) for x in found)
            for role, found in parts.items()
        }
        return Pass(
            (outer,),
            row,
            self.row_count,
            grouping,
            **stages,
            kept=tuple(lowered(x[(i64(0), *(n - 1 for n in x.ty.shape[1:]))]) for x in self.shrunk),
            scattered=tuple((lowered(x), length) for x, length in scattered),
        )

    def _in_first_row(self, part: Any) -> Any:
        """Moves each access to a shrunk array to row 0. Its column may still depend on the row."""

        def moved(load: Load) -> Expr:
            is_shrunk = tir.uses(self.shrunk, load.source)
            return load.source[(i64(0), *list(load.indices)[1:])] if is_shrunk else load

        return tir.rewrite(part, tvm.ir.TensorLoad, moved)

    def _as_total(self, stage: Store) -> str | None:
        if not isinstance(stage, Reduce) or not _has_rows(stage) or len(stage.over) != 1:
            return None
        group, first = stage.axes[0], self.first_total
        if (marker := _member_of(stage)) is None or _start(stage, group.var) is None:
            return None
        if first and not (
            self.same(group.extent, first.axes[0].extent)
            and tir.equal(_rows_of(stage, group.var), _rows_of(first, group.var))
        ):
            return None
        if tir.uses(_replacing(marker, i64(0))(stage.value), stage.over[0].var):
            return None
        count, own = marker.args[1], [stage.initial, stage.finish]
        is_aligned = self._reads(stage.value, "on_rows", marker) and not self._reads_any(own)
        if not (is_aligned and self._has_count(count) and _is_narrow(stage, stage.axes[1:])):
            return None
        self.row_count, self.first_total = count, first or stage
        return "totals"

    def _as_rows(self, stage: Store) -> str | None:
        inner = stage.all_axes()[1:]
        if not _has_rows(stage) or not _is_narrow(stage, inner) or _is_product(stage, inner):
            return None
        outer, first, terms = stage.axes[0], self.first_total, _terms(stage)
        if self._has_count(outer.extent) and self._reads(terms, "on_rows", outer.var):
            self.row_count = outer.extent
            return "on_rows"
        is_on_groups = first is not None and self.same(outer.extent, first.axes[0].extent)
        return "on_groups" if is_on_groups and self._reads(terms, "groups", outer.var) else None

    def _as_sum(self, stage: Store) -> str | None:
        if not isinstance(stage, Reduce) or not stage.over or self.row_count is None:
            return None
        outer, inner = stage.over[0], (*stage.axes, *stage.over[1:])
        fits = self.same(outer.extent, self.row_count) and _is_narrow(stage, inner)
        is_aligned = self._reads(stage.value, "on_rows", outer.var)
        is_plain = not self._reads_any([stage.initial, stage.finish])
        return (
            "sums" if fits and is_aligned and is_plain and not _is_product(stage, inner) else None
        )

    def _has_count(self, count: Expr) -> bool:
        return self.row_count is None or self.same(count, self.row_count)

    def _reads(self, root: object, level: str, row: Expr) -> bool:
        """Whether `root` reads the pass's arrays only in `row`, and only those of `level`."""
        roles = ("totals", "on_groups") if level == "groups" else (level,)
        return all(
            self.roles[stage] in roles and tir.equal(load.indices[0], row)
            for load in loads(root)
            for stage in self.stages
            if load.source.same_as(stage.target.source)
        )

    def _reads_any(self, root: object) -> bool:
        return _share_a_buffer(_sources(root), [x.target.source for x in self.stages])


def share_passes(
    stages: Sequence[Stage], scratch: Sequence[Buffer], same: SameLength
) -> Iterator[Stage | Shared]:
    """The stages in an order that gives the same results, with those of each pass as one."""
    pending = list(stages)
    while pending:
        shared, before, after = _grown(pending, same)
        others = [x for stage in stages if stage not in shared.roles for x in _touched(stage)]
        shared.shrunk = [
            x
            for stage, role in shared.roles.items()
            if role != "sums"
            and tir.uses(scratch, x := stage.target.source)
            and not tir.uses(others, x)
            if all(isinstance(n, tirx.IntImm) for n in x.ty.shape[1:])
        ]
        if shared.is_worthwhile:
            yield from share_passes(before, _scratch_private_to(scratch, before, stages), same)
            yield shared
            pending = after
        else:
            yield pending.pop(0)


def _scratch_private_to(
    scratch: Sequence[Buffer], some: list[Stage], stages: Sequence[Stage]
) -> list[Buffer]:
    """The scratch that only `some` of the stages touch."""
    others = [x for stage in stages if stage not in some for x in _touched(stage)]
    return [x for x in scratch if not tir.uses(others, x)]


def _grown(stages: list[Stage], same: SameLength) -> tuple[Shared, list[Stage], list[Stage]]:
    """The pass that starts with the first stage, the stages that it needs, and the rest."""
    shared, waiting = Shared(same), list[Stage]()
    for stage in stages if shared.join(stages[0]) else ():
        if stage is not stages[0] and (_depends([stage], waiting) or not shared.join(stage)):
            waiting += [stage] * _depends([stage], [*shared.stages, *waiting])
    needed: list[Stage] = []
    for at in reversed(range(len(stages))):
        later = [x for x in stages[at + 1 :] if x in shared.roles or x in needed]
        if stages[at] not in shared.roles and _depends(later, [stages[at]]):
            needed.insert(0, stages[at])
    return shared, needed, [x for x in stages if x not in shared.roles and x not in needed]


def cuts(root: object, var: Var) -> list[int]:
    """Returns each constant `c` of a test `var < c` in `root`, as a concatenation has."""
    return sorted({int(x.b) for x in tir.collect(root, tirx.LT) if is_cut(x, var)})


def is_cut(test: Any, var: Var) -> bool:
    return bool(test.a.same_as(var)) and isinstance(test.b, tirx.IntImm)


def _has_rows(stage: Store) -> bool:
    indices = stage.target.indices
    return bool(stage.axes and len(indices) and indices[0].same_as(stage.axes[0].var))


def _is_narrow(stage: Store, inner: Axes) -> bool:
    """Whether the `inner` axes are small and constant, and no position depends on them."""
    if not all(isinstance(axis.extent, tirx.IntImm) and int(axis.extent) for axis in inner):
        return False
    summed = prod(int(x.extent) for x in inner if x not in stage.axes)
    chosen = [x.marker() for x in tir.positions(stage.parts())]
    fits = prod(int(x.extent) for x in inner) <= _WIDEST_ROW and summed <= _MAX_SUM_TERMS
    return fits and not any(tir.uses(chosen, axis.var) for axis in inner)


def _is_product(stage: Store, inner: Axes) -> bool:
    """Whether `stage` is a matrix product, which the matmul rule runs faster than a pass."""
    if not isinstance(stage, Reduce) or len(found := loads(stage.value)) != 2:
        return False
    outer = next(axis for axis in stage.all_axes() if axis not in inner)
    return not any(all(tir.uses(load, x.var) for x in (outer, *inner)) for load in found)


def _member_of(stage: Reduce) -> Any:
    """The position of a group's member among the rows, if each row is in one group."""
    found = [x.marker() for x in tir.positions(stage.value) if x.axis == tir.EVERY_MEMBER]
    return found[0] if len(found) == 1 else None


def _start(stage: Reduce, group: Var) -> Any:
    start = start_of_ragged(stage.map(without_requirements))
    return None if start is None else tir.substitute(start, {stage.axes[0].var: group})


def _rows_of(stage: Reduce, group: Var) -> Expr:
    return tir.substitute(_member_of(stage), {stage.axes[0].var: group, stage.over[0].var: i64(0)})


def _scattered_rows(
    root: object, row: Var | None, varying: Sequence[Var], shrunk: Sequence[Buffer]
) -> list[tuple[Load, int]]:
    """Returns the start and length of each row that is accessed out of order, for prefetching.

    A row whose index uses a variable in `varying` is left out, as it cannot be predicted.
    """

    def is_scattered(load: Load) -> bool:
        shape, (first, *_) = load.source.ty.shape, load.indices
        has_rows = all(isinstance(n, tirx.IntImm) for n in shape[1:])
        has_no_order = bool(tir.positions(first)) or (row is not None and tir.uses(first, row))
        is_known = not any(tir.uses(first, var) for var in varying)
        return has_rows and has_no_order and is_known and not tir.uses(shrunk, load.source)

    found = (x for x in loads(root) if len(x.indices) and is_scattered(x))
    starts = tir.distinct(x.source[(x.indices[0], *(i64(0) for _ in x.indices[1:]))] for x in found)
    return [(x, prod(map(int, x.source.ty.shape[1:]))) for x in starts]


def _at(stage: Any, var: Var, value: Var) -> Any:
    return stage.map(lambda part: tir.substitute(part, {var: value}))


def _replacing(marker: Expr, row: Expr) -> Callable[[Any], Any]:
    return lambda part: tir.rewrite_calls(
        part, tir.POSITION, lambda x: row if tir.equal(x, marker) else x
    )


def _reading(load: Load, value: Expr) -> Callable[[Any], Any]:
    known = value.astype(tir.dtype_of(load))
    return lambda part: tir.rewrite(
        part, tvm.ir.TensorLoad, lambda x: known if tir.equal(x, load) else x
    )


def _terms(stage: Store) -> list[Any]:
    return [x for x in stage.parts() if x is not stage.target]


def _sources(root: object) -> list[Buffer]:
    return [load.source for load in loads(root)]


def _read(stage: Stage) -> list[Buffer]:
    return _sources(_terms(stage) if isinstance(stage, Map | Reduce) else stage.parts())


def _touched(stage: Stage) -> list[Buffer]:
    return [*_read(stage), *stage.written()]


def _share_a_buffer(first: Iterable[Buffer], second: Sequence[Buffer]) -> bool:
    return any(x.same_as(y) for x in first for y in second)


def _depends(later: Sequence[Stage], earlier: Sequence[Stage]) -> bool:
    return any(
        _share_a_buffer(x.written(), _touched(y)) or _share_a_buffer(y.written(), _touched(x))
        for x in later
        for y in earlier
    )
