"""The CPU's one loop for gather-reduce: bags, segments, sorted scatters and a model's columns.

A tile of a group's row stays in registers while its members stream past. Threads divide the
members, not the groups. A long group, such as a graph's hub, is cut into parts that follow from its
length, and a part that spans several shares is divided by its columns.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import NamedTuple, TypeVar

from tvm import tirx

from topi.tir import (
    FALSE,
    IF_THEN_ELSE,
    TRUE,
    Buffer,
    Expr,
    Load,
    Var,
    all_of,
    distinct,
    dtype_of,
    equal,
    guarded,
    i64,
    is_call,
    is_constant,
    positions,
    substitute,
    unsigned,
    uses,
    variable,
)

from ..analysis import (
    Axes,
    Axis,
    Fold,
    Reduce,
    Values,
    bind_values,
    item_bytes,
    loads,
    size,
    stride,
    values_at,
)
from ._intrinsics import finish_streaming, keep_rolled, likely, shift_down, unfused
from ._lanes import add_along, wide_type
from ._lookahead import later_members, unclamped_members
from ._loops import store_at
from ._machine import LINE_BYTES, Context
from ._positions import bind_likely_positions
from ._prefetch import Upcoming, from_memory, indexed_loads, members_ahead
from ._rows import has_rows_of, streams_to
from ._threads import SHARES, WHOLE, Share, in_chunks, share_out
from ._tiles import WIDEST_TILE, Tile, each_tile, widest_tile
from ._work import ELEMENT_WORK, MISS_WORK, beyond_cache, element_work, reduction_work

T = TypeVar("T", bound="Totals")
_SPLIT_BYTES = 128  # the least part of a row that is worth reading on its own
_GROUP_MEMBERS = 2  # starting and storing a group costs as much as this many members


class _Cut(NamedTuple):
    """Where one thread's work ends and the next one's starts."""

    group: Expr
    part: Expr
    piece: Expr  # a row is a number of pieces, each some columns of one head


@dataclass
class Totals:
    context: Context
    fold: Fold
    groups: Axes  # these choose the members
    heads: Axes  # these lie between the groups and the column
    column: Axis
    start: Expr | None  # where offsets bound the groups, the rank of a group's first member

    @classmethod
    def of(
        cls: type[T], context: Context, fold: Fold | None, column: Var | None = None
    ) -> T | None:
        """None unless its groups are ragged, or neighbouring columns read neighbouring elements.

        `column` is one that the caller knows to be so.
        """
        if not fold or not (stage := fold.stage).axes or not stage.over:
            return None
        choosers = [size(stage.over), *(index.raw for index in positions(stage.value))]
        start, (*lead, last) = _start_of_ragged(stage), stage.axes
        steps = [stride(x, last.var) for x in loads(stage.value)]
        has_columns = column is not None or (
            not uses(choosers, last.var)
            and all(is_constant(x, 0) or is_constant(x, 1) for x in steps)
        )
        if start is not None and not any(uses(choosers, axis.var) for axis in stage.axes[1:]):
            row = stage.axes[1:]
            if has_columns:
                return cls(context, fold, stage.axes[:1], row[:-1], last, start)
            return cls(context, fold, stage.axes[:1], row, Axis(variable("column"), i64(1)), start)
        return cls(context, fold, tuple(lead), (), last, None) if has_columns else None

    @property
    def stage(self) -> Reduce:
        return self.fold.stage

    @property
    def unit(self) -> int:
        """The columns of a piece."""
        return _SPLIT_BYTES // item_bytes(self.stage.target)

    def run(self, has_threads: bool = False) -> None:
        """`has_threads` is for a caller that has already found the work large."""
        code, row = self.context.code, size((*self.heads, self.column))
        slots = code.once("slots", self._slots)
        parts = code.array("parts", slots * row, _stored_as(self.stage.total), "global")
        # A long group's first slot names it. Its other parts follow.
        owners = code.array("owners", slots, "int64", "global")
        with code.loop("slot", slots) as slot:
            keep_rolled(code)
            code.store(owners, slot, i64(-1))
        reduce = partial(self._reduce, slots, parts, owners)
        if has_threads:
            in_chunks(code, reduce)
        else:
            share_out(self.context, self._work, reduce)
        with code.loop("slot", slots) as slot, code.when(owners[slot] >= 0):
            self._join(code.let("group", owners[slot]), slot, parts)

    def each_tile(self, columns: tuple[Expr, Expr], body: Callable[[Tile], None]) -> None:
        widest = widest_tile(self.context.machine, self.stage.total)
        each_tile(self.context.code, self.column.var, self.stage.total, columns, widest, body)

    @contextmanager
    def each_member(self, at: Values, first: Expr, last: Expr) -> Iterator[Values]:
        code, over = self.context.code, self.stage.map(lambda x: substitute(x, at)).over
        with code.between("member", first, last) as member:
            keep_rolled(code)
            yield at | bind_values(code, over, member)

    def add_members(self, tile: Tile, at: Values, first: Expr, last: Expr, share: Share) -> None:
        context, code, stage = self.context, self.context.code, self.stage
        tables, element_bytes = indexed_loads([stage.value]), item_bytes(stage.target)
        tile_bytes = i64(max(tile.width, 2) * element_bytes)
        near_by, far_by = (members_ahead(context.machine, tile_bytes, x) for x in (FALSE, TRUE))

        def prefetch(upcoming: Upcoming, far: Expr) -> None:
            in_rows = [x for x in upcoming.accesses if uses(x, self.column.var)]
            tile.prefetch(replace(upcoming, accesses=in_rows), element_bytes, far)
            others = [x for x in upcoming.accesses if not uses(x, self.column.var)]
            replace(upcoming, accesses=others).prefetch({})

        def loop(look_ahead: Callable[[Values], None]) -> None:
            with self.each_member(at, first, last) as here:
                look_ahead(here)
                prefetch(Upcoming(code, self._later_in_order(here, far_by)), TRUE)
                value = bind_likely_positions(code, substitute(stage.value, here), context.flag)
                if isinstance(value, tirx.Add) and (self.fold.in_order or tables):
                    value = tirx.Add(value.a, unfused(value.b))  # as the plain loop rounds
                tile.store(value)

        def clamped(ahead: Expr, far: Expr, here: Values) -> None:
            with code.when(beyond_cache(context, tables)):
                prefetch(later_members(context, stage, here, ahead), far)

        unclamped = unclamped_members(context, stage, far_by)
        if share is WHOLE:
            loop(partial(clamped, near_by, FALSE))
        elif unclamped is None:
            loop(partial(clamped, far_by, TRUE))
        else:  # two loops: a branch for each member would cost cached rows 7%
            has_room, upcoming = unclamped
            code.branch(
                tirx.all(from_memory(context, tables), substitute(has_room, at)),
                partial(loop, lambda here: prefetch(upcoming(here), TRUE)),
                partial(loop, partial(clamped, near_by, FALSE)),
            )

    def _reduce(self, slots: Expr, parts: Buffer, owners: Buffer, share: Share) -> None:
        code, stage, width = self.context.code, self.stage, self.column.extent
        units = code.once("units", shift_down(width + (self.unit - 1), self.unit))
        pieces = code.once("pieces", size(self.heads) * units)
        begin, end = _Cut(i64(0), i64(0), i64(0)), _Cut(self._count - 1, i64(0), i64(0))
        if share is not WHOLE:
            begin, end = (self._cut(x, slots, pieces) for x in (share.first, share.last))
        streams = FALSE if share is WHOLE else code.let("streams", self._streams)
        joined = code.array("joined", WIDEST_TILE, self.fold.joined_type)
        with code.between("group", begin.group, end.group + 1) as group:
            at = bind_values(code, self.groups, group)
            length = code.once("length", substitute(size(stage.over), at))
            count = code.once("count", self._part_count(group, length, slots))
            is_first, is_last = group.equal(begin.group), group.equal(end.group)
            if share is WHOLE:
                is_first = is_last = FALSE
            first_part = code.once("first_part", tirx.Select(is_first, begin.part, i64(0)))
            last_part = code.once(
                "last_part", tirx.Select(is_last, tirx.min(end.part + 1, count), count)
            )
            with (
                code.between("part", first_part, last_part) as part,
                code.loop("head", size(self.heads)) as head,
            ):
                keep_rolled(code)
                low = tirx.Select(tirx.all(is_first, part.equal(begin.part)), begin.piece, i64(0))
                high = tirx.Select(tirx.all(is_last, part.equal(end.part)), end.piece, pieces)
                left, right = (
                    code.once("edge", tirx.min(tirx.max(x - head * units, 0) * self.unit, width))
                    for x in (low, high)
                )
                here, terms = at | values_at(self.heads, head), self.context.thresholds.part_terms
                first = code.once("first", part * terms)
                last = code.once("last", tirx.Select(part + 1 < count, first + terms, length))
                slot = code.once("slot", self._first_slot(group) + part)
                kept = parts[(slot * size(self.heads) + head) * width + self.column.var]
                is_whole = TRUE if is_constant(slots, 0) else count.equal(1)
                initial = guarded(is_whole, substitute(stage.initial, here), self.fold.identity)
                finish, target = substitute((stage.finish, stage.target), here)

                def store(whole: Callable[[], None], in_part: Callable[[], None]) -> None:
                    def keep() -> None:
                        code.store(owners, slot - part, group)
                        in_part()

                    code.branch(is_constant(slots, 0) or likely(is_whole), whole, keep)

                def reduce(tile: Tile) -> None:
                    self._prefetch_old_row(tile, here, group, share)
                    tile.store(initial)
                    blocks = nullcontext((first, last))
                    with (
                        tile.in_blocks(first, last, joined) if self.fold.has_blocks else blocks
                    ) as block:
                        self.add_members(tile, here, *block, share)
                    store(
                        partial(tile.finish, finish, target, streams),
                        partial(tile.store, stage.total.astype(dtype_of(parts)), kept),
                    )

                def reduce_element() -> None:
                    total, zero = (
                        self._total_along(here, initial, first, last),
                        {self.column.var: i64(0)},
                    )
                    store(
                        partial(store_at, code, target, finish, zero | {stage.total: total}),
                        partial(store_at, code, kept, total.astype(dtype_of(parts)), zero),
                    )

                if is_constant(width, 1):
                    with code.when(left < right):
                        reduce_element()
                else:
                    self.each_tile((left, right), reduce)
        with code.when(streams):
            finish_streaming(code)

    def _total_along(self, at: Values, initial: Expr, first: Expr, last: Expr) -> Expr:
        """Of a row of one element."""
        code, fold, (member,) = self.context.code, self.fold, self.stage.over
        total = code.cell("total", initial.astype(wide_type(fold)))
        term = substitute(fold.term, at | {self.column.var: i64(0)})
        term = unfused(term) if fold.in_order and fold.combiner == "add" else term
        add_along(self.context, fold, total, term, member.var, first, last)
        return total[0].astype(dtype_of(self.stage.total))

    def _join(self, group: Expr, slot: Expr, parts: Buffer) -> None:
        """Merge the parts of a long group, in order."""
        code, stage, fold = self.context.code, self.stage, self.fold
        row, at = (*self.heads, self.column), bind_values(code, self.groups, group)
        count = shift_down(substitute(size(stage.over), at), self.context.thresholds.part_terms)
        with code.loop("element", size(row)) as element:
            keep_rolled(code)
            here = at | bind_values(code, row, element)
            total = code.cell("total", substitute(stage.initial, here).astype(wide_type(fold)))
            with code.loop("part", count) as part:
                keep_rolled(code)
                found = parts[(slot + part) * size(row) + element].astype(dtype_of(total))
                code.store(total, 0, fold.merge(total[0], found))
            store_at(code, stage.target, fold.finished(stage.finish, total[0]), here)

    def _later_in_order(self, at: Values, ahead: Expr) -> list[Load]:
        """A later member's row, where rows lie in order. The hardware follows those poorly."""
        if self.start is None:
            return []
        (member,), start = self.stage.over, substitute(self.start, at)
        rows = (x for x in loads(self.stage.value) if uses(x, member.var) and not positions(x))
        later = tirx.min(at[member.var] + ahead, self._end - 1 - start)
        in_rows = distinct(x for x in rows if uses(x, self.column.var))
        return list(substitute(in_rows, at | {member.var: later}))

    def _prefetch_old_row(self, tile: Tile, at: Values, group: Expr, share: Share) -> None:
        """A sorted scatter starts each total from a destination that it has not yet met."""
        if share is not WHOLE and loads(self.stage.initial) and self.start is not None:
            size = item_bytes(self.stage.target)
            ahead = members_ahead(self.context.machine, i64(tile.width * size))
            later = {self.groups[0].var: tirx.min(group + ahead, self._count - 1)}
            row = substitute(self.stage.target, at | later)
            tile.prefetch(Upcoming(self.context.code, [row]), size, TRUE)

    @cached_property
    def _count(self) -> Expr:
        return size(self.groups)

    @cached_property
    def _is_dense(self) -> bool:
        length = size(self.stage.over)
        return not loads(length) and not any(uses(length, axis.var) for axis in self.groups)

    @cached_property
    def _end(self) -> Expr:
        """The rank after the last member's."""
        assert self.start is not None
        end = self.start + size(self.stage.over)
        return substitute(end, {self.groups[0].var: self._count - 1})

    def _members_before(self, group: Expr) -> Expr:
        """0 where nothing tells."""
        if self.start is None:
            return group * size(self.stage.over) if self._is_dense else i64(0)
        start, origin = (substitute(self.start, {self.groups[0].var: x}) for x in (group, i64(0)))
        return start - origin

    @cached_property
    def _members(self) -> Expr:
        if self.start is None:
            return self._members_before(self._count)
        return self._end - substitute(self.start, {self.groups[0].var: i64(0)})

    @property
    def _slots(self) -> Expr:
        """One for each part's worth of members, as no part has fewer."""
        terms = self.context.thresholds.part_terms
        longest = size(self.stage.over) if self._is_dense else self._members
        if self.fold.in_order or is_constant(longest >= 2 * terms, 0):
            return i64(0)
        return guarded(longest >= 2 * terms, shift_down(self._members, terms), i64(0))

    def _first_slot(self, group: Expr) -> Expr:
        return shift_down(self._members_before(group), self.context.thresholds.part_terms)

    def _part_count(self, group: Expr, length: Expr, slots: Expr) -> Expr:
        if is_constant(slots, 0):
            return i64(1)
        count = shift_down(length, self.context.thresholds.part_terms)
        # Offsets that decrease, in a function that does not check them, may point anywhere.
        first = self._first_slot(group)
        has_slots = tirx.all(unsigned(first) < unsigned(slots), first + count <= slots)
        return tirx.if_then_else(count > 1, tirx.Select(has_slots, count, i64(1)), i64(1))

    def _cut(self, share: Expr, slots: Expr, pieces: Expr) -> _Cut:
        code = self.context.code

        def cost_before(group: Expr) -> Expr:
            return self._members_before(group) + group * _GROUP_MEMBERS

        total = self._members + self._count * _GROUP_MEMBERS
        cost = code.once("cost", shift_down(total * share, SHARES))
        group = code.bisect(0, self._count - 1, lambda x: cost_before(x + 1) <= cost)
        length = code.let(
            "length", substitute(size(self.stage.over), values_at(self.groups, group))
        )
        own = _GROUP_MEMBERS + (length if self.start is not None or self._is_dense else i64(0))
        steps = self._part_count(group, length, slots) * pieces
        step = code.let(
            "step", tirx.truncdiv(steps * (cost - cost_before(group)), tirx.max(own, 1))
        )
        part = code.once("part", tirx.truncdiv(step, tirx.max(pieces, 1)))
        return _Cut(group, part, code.once("piece", step - part * pieces))

    @property
    def _work(self) -> Expr:
        if self.start is None:
            return reduction_work(self.stage)
        each = size((*self.heads, self.column)) * element_work(self.stage.value, self.stage.total)
        access = MISS_WORK if positions(self.stage.value) else ELEMENT_WORK
        return (self._members + self._count * _GROUP_MEMBERS) * (each + access)

    @property
    def _streams(self) -> Expr:
        """A large result would push the gathered rows out of the shared cache."""
        target = self.stage.target
        is_in_rows = is_constant(stride(target, self.column.var), 1) and not loads(target.indices)
        if self.start is None or not is_in_rows:
            return FALSE
        whole_lines = has_rows_of(LINE_BYTES, target, self.column.extent)
        return all_of([streams_to(self.context, target), whole_lines])


def _start_of_ragged(stage: Reduce) -> Expr | None:
    """The rank of a group's first member, if each group of the first axis ends at the next's."""
    extent, group = stage.over[0].extent, stage.axes[0].var
    if len(stage.over) != 1 or not isinstance(extent, tirx.Sub) or not loads(extent.b):
        return None
    end = extent.a.args[1] if is_call(extent.a, IF_THEN_ELSE) else extent.a  # but for the last
    return extent.b if equal(end, substitute(extent.b, {group: group + 1})) else None


def _stored_as(total: Expr) -> str:
    """TVM would widen a scratch array of bfloat16 under our addresses."""
    return "float32" if dtype_of(total) == "bfloat16" else dtype_of(total)
