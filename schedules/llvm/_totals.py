"""The CPU's one loop for gather-reduce: bags, segments, sorted scatters and a model's columns.

A tile of a group's row stays in registers while its members stream past. Short groups come first,
in a loop that has nothing else to do. A long group is summed in blocks. A very long one is also cut
into parts, and a part that spans several threads' shares is divided by its columns.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple, TypeVar

from tvm import tirx

from topi import tir
from topi.tir import Buffer, Expr, Load, i64

from .. import analysis
from ..analysis import Axes, Axis, Fold, Reduce, Values, size
from ._groups import Cut, GroupShares
from ._intrinsics import finish_streaming, keep_in_memory, keep_rolled, shift_down, unfused
from ._lanes import add_along, wide_type
from ._lookahead import later_members, unclamped_members
from ._loops import store_at
from ._machine import LINE_BYTES, Context
from ._positions import bind_likely_positions
from ._prefetch import Upcoming, from_memory, indexed_loads, members_ahead
from ._rows import has_rows_of, streams_to
from ._threads import WHOLE, Share, in_chunks, share_out
from ._tiles import NARROW_TILE, WIDEST_TILE, Tile, each_tile, widest_tile
from ._work import ELEMENT_WORK, MISS_WORK, beyond_cache, element_work, reduction_work

T = TypeVar("T", bound="Totals")
_SPLIT_BYTES = 128  # the least part of a row that is worth reading on its own
_FEW_GROUPS = 32  # this few groups would balance poorly, so they are all divided as long ones


class _GroupPart(NamedTuple):
    """Some members and columns of a long group."""

    at: Values
    members: tuple[Expr, Expr]
    columns: tuple[Expr, Expr]
    is_whole: Expr  # whether `members` covers the whole group
    kept: Load  # where the totals go if it does not


@dataclass
class Totals:
    context: Context
    fold: Fold
    groups: GroupShares
    heads: Axes  # these lie between the groups and the column
    column: Axis

    @classmethod
    def of(cls: type[T], context: Context, fold: Fold | None) -> T | None:
        """Returns the loop for `fold`, or None if it does not apply.

        It needs members that offsets or indices select, or else columns that are contiguous.
        """
        if not fold or not (stage := fold.stage).axes or not stage.over:
            return None
        choosers = [size(stage.over), *(index.raw for index in tir.positions(stage.value))]
        start, (*lead, last) = analysis.start_of_ragged(stage), stage.axes
        # Members are summed in the same way in any layout, so that strides change no bit.
        has_members = start is not None or tir.uses(choosers[1:], stage.over[-1].var)
        has_columns = not tir.uses(choosers, last.var) and (
            has_members or _is_dense_along(stage, last)
        )
        if start is not None and not any(tir.uses(choosers, axis.var) for axis in stage.axes[1:]):
            groups, row = GroupShares(context, fold, stage.axes[:1], start), stage.axes[1:]
            if has_columns:
                return cls(context, fold, groups, row[:-1], last)
            return cls(context, fold, groups, row, Axis(tir.variable("column"), i64(1)))
        groups = GroupShares(context, fold, tuple(lead), None)
        return cls(context, fold, groups, (), last) if has_columns else None

    @property
    def stage(self) -> Reduce:
        return self.fold.stage

    @property
    def unit(self) -> int:
        """The number of columns in a piece, the unit by which threads divide a row."""
        return _SPLIT_BYTES // analysis.item_bytes(self.stage.target)

    def run(self, has_threads: bool = False) -> None:
        """Writes the loops. `has_threads` skips the test of whether the work pays for threads."""
        context, code, row = self.context, self.context.code, (*self.heads, self.column)
        divide = (
            partial(in_chunks, code) if has_threads else partial(share_out, context, self._work)
        )
        slots = self.groups.slots(row)
        has_long = code.cell("has_long", i64(0))
        divide(partial(self._short_groups, has_long))
        with code.when(has_long[0] != 0):
            parts = code.array("parts", slots * size(row), _stored_as(self.stage.total), "global")
            # A group that is cut into parts has consecutive slots. The first holds its number.
            owners = code.array("owners", slots, "int64", "global")
            slots = code.once("slots", slots)
            with code.loop("slot", slots) as slot:
                keep_rolled(code)
                code.store(owners, slot, i64(-1))
            divide(partial(self._long_groups, slots, parts, owners))
            if tir.is_constant(slots, 0):  # TVM's own pipeline would give `parts` a negative length
                return
            with code.loop("slot", slots) as slot, code.when(owners[slot] >= 0):
                self._join(code.let("group", owners[slot]), slot, parts)

    def each_tile(
        self, columns: tuple[Expr, Expr], widest: int, body: Callable[[Tile], None]
    ) -> None:
        each_tile(self.context.code, self.column.var, self.stage.total, columns, widest, body)

    @contextmanager
    def each_member(self, at: Values, first: Expr, last: Expr) -> Iterator[Values]:
        code, over = self.context.code, self.stage.map(lambda x: tir.substitute(x, at)).over
        with self.groups.start_read_once(at), code.between("member", first, last) as member:
            keep_rolled(code)
            yield at | analysis.bind_values(code, over, member)

    def add_members(self, tile: Tile, at: Values, first: Expr, last: Expr, share: Share) -> None:
        context, code, stage = self.context, self.context.code, self.stage
        tables, element_bytes = indexed_loads([stage.value]), analysis.item_bytes(stage.target)
        tile_bytes = i64(max(tile.width, 2) * element_bytes)
        near_by, far_by = (
            members_ahead(context.machine, tile_bytes, x) for x in (tir.FALSE, tir.TRUE)
        )

        def prefetch(upcoming: Upcoming, far: Expr) -> None:
            in_rows = [x for x in upcoming.accesses if tir.uses(x, self.column.var)]
            tile.prefetch(replace(upcoming, accesses=in_rows), element_bytes, far)
            others = [x for x in upcoming.accesses if not tir.uses(x, self.column.var)]
            replace(upcoming, accesses=others).prefetch({})

        def loop(look_ahead: Callable[[Values], None]) -> None:
            with self.each_member(at, first, last) as here:
                look_ahead(here)
                prefetch(Upcoming(code, self._later_in_order(here, far_by)), tir.TRUE)
                value = bind_likely_positions(code, tir.substitute(stage.value, here), context.flag)
                if isinstance(value, tirx.Add):
                    value = tirx.Add(value.a, unfused(value.b))  # as the plain loop rounds
                tile.store(value)

        def clamped(ahead: Expr, far: Expr, here: Values) -> None:
            with code.when(beyond_cache(context, tables)):
                prefetch(later_members(context, stage, here, ahead), far)

        unclamped = unclamped_members(context, stage, last, far_by)
        if share is WHOLE:
            loop(partial(clamped, near_by, tir.FALSE))
        elif unclamped is None:
            loop(partial(clamped, far_by, tir.TRUE))
        else:  # two loops: a branch for each member would cost cached rows 7%
            has_room, upcoming = unclamped
            is_far = from_memory(context, tables)
            ahead = code.let("ahead", tirx.Select(is_far, far_by, near_by))
            level = is_far if context.machine.has_two_prefetch_levels else tir.FALSE
            code.branch(
                tirx.all(beyond_cache(context, tables), tir.substitute(has_room, at)),
                partial(loop, lambda here: prefetch(upcoming(here, ahead), level)),
                partial(loop, lambda here: None),
            )

    def _short_groups(self, has_long: Buffer, share: Share) -> None:
        code, stage, groups = self.context.code, self.stage, self.groups
        first, last = i64(0), groups.count
        if share is not WHOLE:
            first, last = groups.first_from(share.first), groups.first_from(share.last)
        streams = tir.FALSE if share is WHOLE else code.let("streams", self._streams)
        longest, met_long = self._longest_short(share), code.cell("met_long", i64(0))

        def reduce(group: Expr, at: Values, length: Expr) -> None:
            with analysis.every(code, self.heads) as head:
                here, zero = at | head, {self.column.var: i64(0)}
                initial, finish, target = tir.substitute(
                    (stage.initial, stage.finish, stage.target), here
                )

                def reduce_tile(tile: Tile) -> None:
                    self._prefetch_old_row(tile, here, group, share)
                    tile.store(initial)
                    self.add_members(tile, here, i64(0), length, share)
                    tile.finish(finish, target, streams)

                if tir.is_constant(self.column.extent, 1):
                    total = self._total_along(here, initial, i64(0), length)
                    store_at(code, target, finish, zero | {stage.total: total})
                else:
                    self.each_tile((i64(0), self.column.extent), self._widest, reduce_tile)

        with code.between("group", first, last) as group:
            at = analysis.bind_values(code, groups.axes, group)
            length = code.once("length", tir.substitute(groups.length, at))
            code.branch(
                length <= longest,
                partial(reduce, group, at, length),
                partial(code.store, met_long, 0, i64(1)),
            )
        with code.when(met_long[0] != 0):
            code.store(has_long, 0, i64(1))
        with code.when(streams):
            finish_streaming(code)

    def _long_groups(self, slots: Expr, parts: Buffer, owners: Buffer, share: Share) -> None:
        code, groups, width = self.context.code, self.groups, self.column.extent
        units = code.once("units", shift_down(width + (self.unit - 1), self.unit))
        pieces = code.once("pieces", size(self.heads) * units)
        begin, end = Cut(i64(0), i64(0), i64(0)), Cut(groups.count - 1, i64(0), i64(0))
        if share is not WHOLE:
            begin, end = (groups.cut(x, slots, pieces) for x in (share.first, share.last))
        joined = code.array("joined", WIDEST_TILE, self.fold.joined_type)
        keep_in_memory(code, joined)
        longest, terms = self._longest_short(share), self.context.thresholds.part_terms
        with code.between("group", begin.group, end.group + 1) as group:
            at = analysis.bind_values(code, groups.axes, group)
            length = code.once("length", tir.substitute(groups.length, at))
            with code.when(length > longest):
                count = code.once("count", groups.part_count(group, length, slots))
                is_first = group.equal(begin.group)
                is_last = tir.FALSE if share is WHOLE else group.equal(end.group)
                first_part = code.once("part", tirx.Select(is_first, begin.part, i64(0)))
                last_part = tirx.Select(is_last, tirx.min(end.part + 1, count), count)
                with (
                    code.between("part", first_part, code.once("part", last_part)) as part,
                    code.loop("head", size(self.heads)) as head,
                ):
                    keep_rolled(code)
                    low = tirx.Select(
                        tirx.all(is_first, part.equal(begin.part)), begin.piece, i64(0)
                    )
                    high = tirx.Select(tirx.all(is_last, part.equal(end.part)), end.piece, pieces)
                    left, right = (
                        code.once(
                            "edge", tirx.min(tirx.max(x - head * units, 0) * self.unit, width)
                        )
                        for x in (low, high)
                    )
                    first = code.once("first", part * terms)
                    last = code.once("last", tirx.Select(part + 1 < count, first + terms, length))
                    slot = code.once("slot", groups.first_slot(group) + part)
                    with code.when(count > 1):
                        code.store(owners, slot - part, group)
                    kept = parts[(slot * size(self.heads) + head) * width + self.column.var]
                    here = at | analysis.values_at(self.heads, head)
                    work = _GroupPart(here, (first, last), (left, right), count.equal(1), kept)
                    self._reduce_part(work, joined, share)

    def _reduce_part(self, part: _GroupPart, joined: Buffer, share: Share) -> None:
        code, stage, at, kept = self.context.code, self.stage, part.at, part.kept
        initial = tir.guarded(part.is_whole, tir.substitute(stage.initial, at), self.fold.identity)
        finish, target = tir.substitute((stage.finish, stage.target), at)

        def reduce(tile: Tile) -> None:
            tile.store(initial)
            in_blocks = tile.in_blocks(*part.members, joined)
            with in_blocks if self.fold.has_blocks else nullcontext(part.members) as block:
                self.add_members(tile, at, *block, share)
            code.branch(
                part.is_whole,
                partial(tile.store, finish, target),
                partial(tile.store, stage.total.astype(tir.dtype_of(kept)), kept),
            )

        if not tir.is_constant(self.column.extent, 1):
            self.each_tile(part.columns, NARROW_TILE if share is WHOLE else self._widest, reduce)
            return
        with code.when(part.columns[0] < part.columns[1]):
            total, zero = self._total_along(at, initial, *part.members), {self.column.var: i64(0)}
            code.branch(
                part.is_whole,
                partial(store_at, code, target, finish, zero | {stage.total: total}),
                partial(store_at, code, kept, total.astype(tir.dtype_of(kept)), zero),
            )

    def _longest_short(self, share: Share) -> Expr:
        """The most members that a short group has."""
        in_blocks = self.fold.has_blocks and not tir.is_constant(self.column.extent, 1)
        unparted = 2 * self.context.thresholds.part_terms - 1
        longest = i64(min(tir.BLOCK_TERMS, unparted) if in_blocks else unparted)
        if share is WHOLE:
            return longest
        return self.context.code.once(
            "longest", tirx.Select(self.groups.count > _FEW_GROUPS, longest, i64(-1))
        )

    @property
    def _widest(self) -> int:
        is_dense = _is_dense_along(self.stage, self.column)
        return widest_tile(self.context.machine, self.stage.total) if is_dense else NARROW_TILE

    def _total_along(self, at: Values, initial: Expr, first: Expr, last: Expr) -> Expr:
        """Returns the total of members `first` to `last`, for a row of one element."""
        code, fold, (member,) = self.context.code, self.fold, self.stage.over
        total = code.cell("total", initial.astype(wide_type(fold)))
        term = tir.substitute(fold.term, at | {self.column.var: i64(0)})
        term = unfused(term) if fold.in_order and fold.combiner == "add" else term
        with self.groups.start_read_once(at):
            add_along(self.context, fold, total, term, member.var, first, last)
        return total[0].astype(tir.dtype_of(self.stage.total))

    def _join(self, group: Expr, slot: Expr, parts: Buffer) -> None:
        """Merge the parts of a long group, in order."""
        code, stage, fold = self.context.code, self.stage, self.fold
        row, at = (*self.heads, self.column), analysis.bind_values(code, self.groups.axes, group)
        count = shift_down(tir.substitute(size(stage.over), at), self.context.thresholds.part_terms)
        with code.loop("element", size(row)) as element:
            keep_rolled(code)
            here = at | analysis.bind_values(code, row, element)
            total = code.cell("total", tir.substitute(stage.initial, here).astype(wide_type(fold)))
            with code.loop("part", count) as part:
                keep_rolled(code)
                found = parts[(slot + part) * size(row) + element].astype(tir.dtype_of(total))
                code.store(total, 0, fold.merge(total[0], found))
            store_at(code, stage.target, fold.finished(stage.finish, total[0]), here)

    def _later_in_order(self, at: Values, ahead: Expr) -> list[Load]:
        """Returns a later member's contiguous rows, which hardware prefetch follows poorly."""
        if self.groups.start is None:
            return []
        (member,), start = self.stage.over, tir.substitute(self.groups.start, at)
        rows = (
            x
            for x in analysis.loads(self.stage.value)
            if tir.uses(x, member.var) and not tir.positions(x)
        )
        later = tirx.min(at[member.var] + ahead, self.groups.end - 1 - start)
        in_rows = tir.distinct(x for x in rows if tir.uses(x, self.column.var))
        return list(tir.substitute(in_rows, at | {member.var: later}))

    def _prefetch_old_row(self, tile: Tile, at: Values, group: Expr, share: Share) -> None:
        """Prefetches a later group's destination, from which a sorted scatter starts its total."""
        if (
            share is not WHOLE
            and analysis.loads(self.stage.initial)
            and self.groups.start is not None
        ):
            size = analysis.item_bytes(self.stage.target)
            ahead = members_ahead(self.context.machine, i64(tile.width * size))
            later = {self.groups.axes[0].var: tirx.min(group + ahead, self.groups.count - 1)}
            row = tir.substitute(self.stage.target, at | later)
            tile.prefetch(Upcoming(self.context.code, [row]), size, tir.TRUE)

    @property
    def _work(self) -> Expr:
        if self.groups.start is None:
            return reduction_work(self.stage)
        each = size((*self.heads, self.column)) * element_work(self.stage.value, self.stage.total)
        access = MISS_WORK if tir.positions(self.stage.value) else ELEMENT_WORK
        return self.groups.cost * (each + access)

    @property
    def _streams(self) -> Expr:
        """Whether to use non-temporal stores, so that a large result evicts no gathered rows."""
        target = self.stage.target
        is_in_rows = tir.is_constant(
            analysis.stride(target, self.column.var), 1
        ) and not analysis.loads(target.indices)
        if self.groups.start is None or not is_in_rows:
            return tir.FALSE
        whole_lines = has_rows_of(LINE_BYTES, target, self.column.extent)
        return tir.all_of([streams_to(self.context, target), whole_lines])


def _is_dense_along(stage: Reduce, column: Axis) -> bool:
    steps = (analysis.stride(load, column.var) for load in analysis.loads(stage.value))
    return all(tir.is_constant(step, 0) or tir.is_constant(step, 1) for step in steps)


def _stored_as(total: Expr) -> str:
    """Returns the type of scratch for `total`. TVM would widen bfloat16, breaking our addresses."""
    return "float32" if tir.dtype_of(total) == "bfloat16" else tir.dtype_of(total)
