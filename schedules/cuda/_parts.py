"""Spreads long reductions over the whole GPU, in an order that their lengths alone decide.

A row is the outputs that share their count of terms, as a bag's columns do. A long row is cut into
parts, and each part gets a slot of scratch. The slots merge up a tree: in each group of them, the
thread that arrives last merges the group and goes on. The last of all finishes the row.
"""

from collections.abc import Callable

from tvm import tirx

from topi import tir
from topi.tir import Buffer, Expr, i64

from ..analysis import Axes, Fold, Values, loads, size
from . import _atomics, _runtime
from ._device import RESIDENT_THREADS, Device, Variant, ceiling, each_item
from ._walk import walk

Finish = Callable[[Variant, Values, list[Expr]], None]  # stores a thread's outputs from its totals
# The low bits of the claim counter count slots. The bits above count the rows that claimed them.
_SLOT_BITS = 35
_SLOT_MASK = i64((1 << _SLOT_BITS) - 1)  # TVM would cut a Python int to 32 bits
_FAN_IN = 32


class Parts:
    """Scratch for the long rows of one stage.

    Only the device knows which rows of a ragged stage are long, so those claim their slots there.
    """

    def __init__(self, device: Device, fold: Fold, terms: Expr | None) -> None:
        self._device, self._code, self._fold = device, device.code, fold
        code, stage, thresholds = device.code, fold.stage, device.thresholds
        self._length, self._longest = size(stage.over), thresholds.gpu_serial_terms
        self._part_terms, self._fan_in = self._longest // 4, min(_FAN_IN, self._longest // 2)
        self._rows = tuple(axis for axis in stage.axes if tir.uses(self._length, axis.var))
        self._columns = tuple(axis for axis in stage.axes if axis not in self._rows)
        self.is_ragged = bool(self._rows or loads(self._length))
        if self.is_ragged:
            terms = fold.most_terms(self._columns) if terms is None else terms
            # Each long row may round up by one part.
            slots = ceiling(terms, self._part_terms) + tirx.truncdiv(terms, self._longest)
            self.are_needed = terms > self._longest
        else:
            slots = ceiling(self._length, self._part_terms)
            is_idle = size(stage.axes) < thresholds.gpu_busy_threads
            self.are_needed = tirx.all(self._length > self._longest, is_idle)
        self._slots = code.let("slots", tir.guarded(self.are_needed, slots, i64(0)))

    def allocate(self, variant: Variant) -> None:
        code, cells = self._code, self._slots * size(self._columns)
        self._values = code.array("parts", cells, _stored_as(self._fold.joined_type), "global")
        # `_arrivals` counts the threads at each merge. Its last word is the claim counter.
        self._claims = code.let("claims", tirx.truncdiv(cells, variant.lanes))
        words = self._claims + tirx.min(self._slots, 1)
        self._arrivals = code.array("arrivals", words, "int64", "global")
        if self.is_ragged:  # each long row's number and first slot
            words = tir.guarded(self.are_needed, 2 * size(self._rows), i64(0))
            self._long_rows = code.array("long_rows", words, "int64", "global")
        with code.when(self.are_needed):
            _runtime.fill_bytes(code, self._arrivals, 0)

    def is_long(self, length: Expr) -> Expr:
        return tirx.all(self._slots > 0, length > self._longest)

    def claim(self, at: Values, length: Expr) -> None:
        """Claims a long row's slots, in its first thread. Rows are listed in slot order."""
        code = self._code
        with code.when(_number(self._columns, at).equal(0)):
            claim = ceiling(length, self._part_terms) + i64(1 << _SLOT_BITS)
            before = code.let("before", _atomics.fetch_add(self._arrivals[self._claims], claim))
            entry = code.let("entry", 2 * (before >> _SLOT_BITS))
            code.store(self._long_rows, entry, _number(self._rows, at))
            code.store(self._long_rows, entry + 1, before & _SLOT_MASK)

    def reduce(self, variant: Variant, finish: Finish) -> None:
        """Writes the kernel that totals the long rows."""
        code, columns = self._code, Variant(self._columns, variant.lanes)
        width = code.let("width", tirx.max(columns.total, 1))
        threads = code.let("threads", tirx.min(self._slots * width, 4 * RESIDENT_THREADS))
        with each_item(self._device, threads) as thread:
            used, entries, is_split = self._slots, i64(0), tirx.const(True)
            if self.is_ragged:
                claims = code.let("claims", self._arrivals[self._claims])
                used, entries = claims & _SLOT_MASK, claims >> _SLOT_BITS
                # Rows that overlap may claim more slots than there are. Then each is one part.
                is_split = code.let("is_split", used <= self._slots)
                used = tirx.Select(is_split, used, entries)
            with code.loop("turn", ceiling(used * width - thread, threads)) as turn:
                item = code.once("item", turn * threads + thread)
                slot = code.let("slot", tirx.truncdiv(item, width))
                column = code.let("column", item - slot * width)
                at, first = self._row_of(slot, entries, is_split)
                at |= columns.values_at(code, column)
                length = code.let("length", tir.substitute(self._length, at))
                parts = tirx.Select(is_split, ceiling(length, self._part_terms), i64(1))
                part, parts = code.let("part", slot - first), code.once("parts", parts)
                # Parts interleave, so that neighbouring threads read neighbouring terms.
                steps = code.once("steps", ceiling(length - part, parts))
                initial = [self._fold.identity] * variant.lanes
                totals = walk(
                    self._device,
                    self._fold,
                    variant,
                    at,
                    initial,
                    steps,
                    lambda step: step * parts + part,
                )
                lanes = range(variant.lanes)
                place = lambda part: (first + part) * width + column  # noqa: E731
                with code.when(self._merge_up(totals, lanes, place, part, parts)):
                    finish(variant, at, [totals[lane] for lane in lanes])

    def _row_of(self, slot: Expr, entries: Expr, is_split: Expr) -> tuple[Values, Expr]:
        """Returns the row that a slot belongs to, and that row's first slot."""
        if not self.is_ragged:
            return {}, i64(0)
        code, listed = self._code, self._long_rows
        following = code.bisect(0, entries, lambda entry: listed[2 * entry + 1] <= slot)
        entry = code.let("entry", tirx.Select(is_split, following - 1, slot))
        at = Variant(self._rows).values_at(code, code.let("row", listed[2 * entry]))
        return at, code.let("first_slot", tirx.Select(is_split, listed[2 * entry + 1], slot))

    def _merge_up(
        self, totals: Buffer, lanes: range, place: Callable[[Expr], Expr], part: Expr, parts: Expr
    ) -> Expr:
        """Merges parts up the tree. Returns whether this thread ends up with the row's total."""
        code, values, fold = self._code, self._values, self._fold
        own, span = code.cell("own", part), code.cell("span", i64(1))
        is_last, dtype = code.cell("is_last", i64(1)), tir.dtype_of(totals)

        def stored(part: Expr, lane: int) -> Expr:
            return _atomics.fresh(values[place(part) * len(lanes) + lane]).astype(dtype)

        with code.repeat_while(tirx.all(is_last[0] != 0, span[0] < parts)):
            reach = code.let("reach", span[0] * self._fan_in)
            leader = code.let("leader", own[0] - tirx.truncmod(own[0], reach))
            group = code.let("group", ceiling(tirx.min(parts - leader, reach), span[0]))
            with code.when(group > 1):
                for lane in lanes:
                    total = totals[lane].astype(tir.dtype_of(values))
                    code.store(values, place(own[0]) * len(lanes) + lane, total)
                # No other merge of this row has the same second slot.
                earlier = _atomics.arrive(self._arrivals[place(leader + span[0])])
                code.store(is_last, 0, i64(code.let("earlier", earlier).equal(group - 1)))
                with code.when(is_last[0] != 0):
                    for lane in lanes:
                        code.store(totals, lane, stored(leader, lane))
                    with code.between("other", 1, group) as other:
                        for lane in lanes:
                            found = code.cell("found", stored(leader + other * span[0], lane))
                            code.store(totals, lane, fold.merge(totals[lane], found[0]))
            code.store(own, 0, leader)
            code.store(span, 0, reach)
        return is_last[0] != 0


def _stored_as(dtype: str) -> str:
    """Returns a type that holds the values of `dtype`, and that CUDA can read as volatile."""
    return {"float16": "float32", "bfloat16": "float32", "bool": "int32"}.get(dtype, dtype)


def _number(axes: Axes, at: Values) -> Expr:
    return tir.ravel_index([at[axis.var] for axis in axes], [axis.extent for axis in axes])
