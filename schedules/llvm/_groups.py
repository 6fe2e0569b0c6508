"""The groups of a reduction, and how threads divide them: by their members, not by their number."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Expr, i64

from ..analysis import Axes, Fold, Values, loads, size, values_at
from ._intrinsics import shift_down
from ._machine import Context
from ._threads import SHARES

_GROUP_OVERHEAD = 2  # starting and storing a group costs as much as this many members


class Cut(NamedTuple):
    """Where one thread's work ends and the next one's starts."""

    group: Expr
    part: Expr
    piece: Expr  # a row is a number of pieces, each some columns of one head


@dataclass(frozen=True)
class GroupShares:
    """Divides the groups of a reduction among threads.

    A long group is cut into parts that depend only on its length. Each part has a slot of scratch.
    """

    context: Context
    fold: Fold
    axes: Axes
    start: Expr | None  # where offsets bound the groups, the rank of a group's first member

    @cached_property
    def count(self) -> Expr:
        return size(self.axes)

    @cached_property
    def length(self) -> Expr:
        return size(self.fold.stage.over)

    @cached_property
    def end(self) -> Expr:
        """The rank after the last member's."""
        assert self.start is not None
        return tir.substitute(self.start + self.length, {self.axes[0].var: self.count - 1})

    @property
    def cost(self) -> Expr:
        """The cost of all groups, in units of one member."""
        origin = self._start_of(i64(0))
        members = self._members_before(self.count) if self.start is None else self.end - origin
        return members + self.count * _GROUP_OVERHEAD

    def start_read_once(self, at: Values) -> AbstractContextManager[None]:
        """Returns a scope that loads a group's offset once. LLVM would reload it per member."""
        code = self.context.code
        if self.start is None or len(found := loads(tir.substitute(self.start, at))) != 1:
            return nullcontext()
        offset = code.let("offset", found[0])
        known = lambda load: offset if tir.equal(load, found[0]) else load  # noqa: E731
        return code.scope(lambda body: tir.rewrite(body, tvm.ir.TensorLoad, known))

    def slots(self, row: Axes) -> Expr:
        """Returns the number of scratch slots: one per `part_terms` members, the smallest part.

        The number depends on lengths alone, since TVM's own pipeline hoists scratch.
        """
        if self.fold.in_order or not self._has_bounds:
            return i64(0)
        terms, longest = self.context.thresholds.part_terms, self.length
        members = self._members_before(self.count)
        if self.start is not None:
            longest = members = self.fold.most_terms(row)
        return shift_down(members, terms) * i64(longest >= 2 * terms)

    def first_slot(self, group: Expr) -> Expr:
        return shift_down(self._members_before(group), self.context.thresholds.part_terms)

    def part_count(self, group: Expr, length: Expr, slots: Expr) -> Expr:
        if tir.is_constant(slots, 0):
            return i64(1)
        count = shift_down(length, self.context.thresholds.part_terms)
        # Offsets that decrease, in a function that does not check them, may point anywhere.
        first = self.first_slot(group)
        has_slots = tirx.all(tir.unsigned(first) < tir.unsigned(slots), first + count <= slots)
        return tirx.if_then_else(count > 1, tirx.Select(has_slots, count, i64(1)), i64(1))

    def first_from(self, share: Expr) -> Expr:
        """Returns the first group that starts in or after a share."""
        cost = self._cost_at(share)
        return self.context.code.bisect(0, self.count, lambda x: self._cost_before(x) < cost)

    def cut(self, share: Expr, slots: Expr, pieces: Expr) -> Cut:
        code, cost = self.context.code, self._cost_at(share)
        group = code.bisect(0, self.count - 1, lambda x: self._cost_before(x + 1) <= cost)
        length = code.once("length", tir.substitute(self.length, values_at(self.axes, group)))
        own = tirx.max(_GROUP_OVERHEAD + (length if self._has_bounds else i64(0)), 1)
        steps = self.part_count(group, length, slots) * pieces
        step = code.once("step", tirx.truncdiv(steps * (cost - self._cost_before(group)), own))
        part = code.once("part", tirx.truncdiv(step, tirx.max(pieces, 1)))
        return Cut(group, part, code.once("piece", step - part * pieces))

    @cached_property
    def _has_bounds(self) -> bool:
        varies = loads(self.length) or any(tir.uses(self.length, axis.var) for axis in self.axes)
        return self.start is not None or not varies

    def _start_of(self, group: Expr) -> Expr:
        if self.start is not None:
            return tir.substitute(self.start, {self.axes[0].var: group})
        return group * self.length if self._has_bounds else i64(0)

    def _members_before(self, group: Expr) -> Expr:
        """Returns how many members precede `group`, or 0 if lengths vary and have no offsets."""
        return self._start_of(group) - self._start_of(i64(0))

    def _cost_before(self, group: Expr) -> Expr:
        return self._members_before(group) + group * _GROUP_OVERHEAD

    def _cost_at(self, share: Expr) -> Expr:
        return self.context.code.once("cost", shift_down(self.cost * share, SHARES))
