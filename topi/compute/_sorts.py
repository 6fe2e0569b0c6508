"""Stable sorts and selections along an axis. NaN is the largest value, and both zeros are equal.

They work on integer keys, of which the least comes first in either direction.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import te, tirx

from .. import tir
from ..spec import Dim, accumulator, is_float
from ..tir import Buffer, Code, Expr, i64
from ._rows import MOST_PARTS, Part, Rows
from ._symbolic import SymbolicChecks
from ._tensors import extern

Range = tuple[Expr, Expr]
_BLOCK = 64  # a top-k tests this many elements at once, and skips them if none can qualify
_PART_PER_KEPT = 2048  # in a part this many times longer than k, most blocks are skipped
_ROW_PER_KEPT = 4  # a row under this many times k is mostly sorted, so it gets short parts
_MIN_DROPPED_KEYS = 8  # dropping fewer keys would not repay finding a new cutoff
_LEVELS = MOST_PARTS.bit_length() - 1


def sort(a: te.Tensor, axis: int, descending: int, count: Dim) -> list[te.Tensor]:
    """The first `count` values in order, and their positions.

    Each part of a row selects its own first `count` in linear time, and sorts only those. Pairs of
    runs are then merged, with each part's thread making a piece of the merged run.
    """
    length, count = i64(a.shape[axis]), i64(count)
    shape = [count if k == axis else dim for k, dim in enumerate(a.shape)]
    check = SymbolicChecks("topk")
    check.at_most(tir.static(count), tir.static(length), "k is more than the axis holds")
    selects = not tir.is_constant(tir.simplify(length - count), 0)
    is_few = count * _ROW_PER_KEPT <= length
    rows = Rows(a, axis, tir.guarded(is_few, count * _PART_PER_KEPT, i64(0)) if selects else 0)
    room = (
        tirx.min(rows.part_size, 2 * count + _BLOCK + _MIN_DROPPED_KEYS)
        if selects
        else rows.part_size
    )
    merges = [tir.simplify(rows.parts > 2**level) for level in range(_LEVELS)]

    def write(code: Code, values: Buffer, positions: Buffer, keys: Buffer, places: Buffer) -> None:
        with rows.each_part(code) as part:
            runs = _MergeBuffers(code, keys, places, part.row)
            first = code.once("first", part.number * room)
            if selects:
                runs.select(a, part, descending, first, count, room)
            else:
                with code.loop("k", part.size) as k:
                    key = sort_key(a(*part.at(part.start + k)), descending)
                    runs.put(0, first + k, key, part.start + k)
            runs.sort(first, code.once("kept", tirx.min(part.size, count)))
        for level, is_needed in enumerate(merges):
            if not tir.is_constant(is_needed, 0):
                with rows.each_part(code, tir.guarded(is_needed, rows.parts, i64(0))) as part:
                    _MergeBuffers(code, keys, places, part.row).join(rows, part, level, count, room)
        with rows.each_part(code, tirx.max(rows.parts, 1)) as part, code.when(check.holds()):
            side = code.once("side", sum(map(i64, merges), i64(0)) & 1)
            end = code.once("end", tirx.min(part.start + part.size, count))
            with code.between("k", part.start, end) as k:
                source = code.let("source", places[part.row, side, k])
                code.store(values, part.at(k), a(*part.at(source)))
                code.store(positions, part.at(k), source)

    scratch = (rows.count, 2, rows.parts * room)
    outputs = [(shape, str(a.dtype)), (shape, "int64")]
    return extern("sort", [*outputs, (scratch, _key_type(a)), (scratch, "int64")], write)[:2]


def kth(a: te.Tensor, axis: int, rank: Dim) -> list[te.Tensor]:
    """The value that an ascending sort puts at `rank`, counted from 1, and its position."""
    length, rank = i64(a.shape[axis]), i64(rank)
    shape = [1 if k == axis else dim for k, dim in enumerate(a.shape)]
    check, rows = SymbolicChecks("kthvalue"), Rows(a, axis, length)
    check.require(tir.static(rank), 1, tir.static(length), "k is outside the axis", ValueError)

    def write(code: Code, values: Buffer, positions: Buffer, keys: Buffer) -> None:
        with rows.each_part(code, i64(1)) as part, code.when(check.holds()):
            with code.loop("k", length) as k:
                code.store(keys, [part.row, k], sort_key(a(*part.at(k)), False))
            bar, ties = _key_at(code, lambda k: keys[part.row, k], length, rank)
            left, place = code.cell("left", ties), code.cell("place", i64(-1))
            with code.repeat_while(left[0] > 0):
                code.store(place, 0, place[0] + 1)
                code.store(left, 0, left[0] - i64(keys[part.row, place[0]].equal(bar)))
            code.store(values, part.at(i64(0)), a(*part.at(place[0])))
            code.store(positions, part.at(i64(0)), place[0])

    outputs = [(shape, str(a.dtype)), (shape, "int64"), ((rows.count, length), _key_type(a))]
    return extern("kth", outputs, write)[:2]


def _key_type(a: te.Tensor) -> str:
    return tir.dtype_of(sort_key(a(*[i64(0)] * len(a.shape)), False))


def sort_key(value: Expr, descending: int = False) -> Expr:
    """Returns an integer key for `value`. Values that sort earlier have smaller keys."""
    dtype = tir.dtype_of(value)
    if is_float(dtype):
        signed = accumulator(dtype).replace("float", "int")
        bits, most = (
            tirx.reinterpret(signed, value.astype(accumulator(dtype))),
            tirx.max_value(signed),
        )
        infinity = tir.constant(0xFF << 23 if signed == "int32" else 0x7FF << 52, signed)
        size = bits & most
        key = tirx.Select(size > infinity, most, tirx.Select(bits < 0, -size, size))
    elif dtype == "uint64":
        key = tirx.reinterpret("int64", value) ^ tirx.min_value("int64")
    else:
        key = value.astype("int64" if dtype in ("int64", "uint32") else "int32")
    return ~key if descending else key


def _key_at(code: Code, key: Callable[[Expr], Expr], size: Expr, rank: Expr) -> tuple[Expr, Expr]:
    """The key at `rank`, counted from 1, and how many of those up to that rank are equal to it.

    It is found a bit at a time by counting in vectors, which takes the same time for any order.
    """
    dtype = tir.dtype_of(key(i64(0)))
    bits = int(dtype.removeprefix("int"))
    found, below = code.cell("found", tirx.min_value(dtype)), code.cell("below", i64(0))
    with code.loop("bit", bits) as bit:
        trial = code.once("trial", found[0] ^ (i64(1) << (bits - 1 - bit)).astype(dtype))
        lesser = code.cell("lesser", i64(0))
        with code.loop("k", size) as k:
            code.store(lesser, 0, lesser[0] + i64(key(k) < trial))
        code.store(found, 0, tirx.Select(lesser[0] < rank, trial, found[0]))
        code.store(below, 0, tirx.Select(lesser[0] < rank, lesser[0], below[0]))
    return code.let("bar", found[0]), code.let("ties", rank - below[0])


@dataclass(frozen=True)
class _MergeBuffers:
    """A row's keys and their positions, in two buffers (sides) that merges alternate between."""

    code: Code
    keys: Buffer
    places: Buffer
    row: Expr

    def key(self, side: Dim, k: Expr) -> Expr:
        return self.keys[self.row, i64(side), k]

    def place(self, side: Dim, k: Expr) -> Expr:
        return self.places[self.row, i64(side), k]

    def put(self, side: Dim, k: Expr, key: Expr, place: Expr) -> None:
        self.code.store(self.keys, [self.row, i64(side), k], key)
        self.code.store(self.places, [self.row, i64(side), k], place)

    def select(
        self, a: te.Tensor, part: Part, descending: int, first: Expr, count: Expr, room: Expr
    ) -> None:
        """Stores the part's `count` smallest keys from slot `first` on, in order of position."""
        code, end = self.code, self.code.once("end", part.start + part.size)
        held, done = code.cell("held", i64(0)), code.cell("done", part.start)
        # A later element needs a key of at most this to displace one that is held.
        bar = code.cell("bar", tirx.max_value(tir.dtype_of(self.keys)))
        with code.repeat_while(done[0] < end):
            start = code.let("start", done[0])
            size, limit = (
                code.once("size", tirx.min(end - start, _BLOCK)),
                code.let("limit", bar[0]),
            )
            hits = code.cell("hits", (size < _BLOCK).astype("int32"))
            with code.when(size.equal(_BLOCK)), code.loop("k", _BLOCK) as k:
                is_hit = sort_key(a(*part.at(start + k)), descending) <= limit
                code.store(hits, 0, hits[0] + is_hit.astype("int32"))
            with code.when(hits[0] > 0), code.loop("k", size) as k:
                key = code.let("key", sort_key(a(*part.at(start + k)), descending))
                with code.when(key <= limit):
                    self.put(0, first + held[0], key, start + k)
                    code.store(held, 0, held[0] + 1)
            code.store(done, 0, start + size)
            is_full = held[0] + tirx.min(end - done[0], _BLOCK) > room
            with code.when(tirx.all(held[0] > count, tirx.any(is_full, done[0] >= end))):
                code.store(bar, 0, self._keep_first(first, code.let("size", held[0]), count))
                code.store(held, 0, count)

    def _keep_first(self, first: Expr, size: Expr, count: Expr) -> Expr:
        """Keeps the `count` smallest keys, and returns the cutoff (`bar`) for later ones."""
        code = self.code
        bar, ties = _key_at(code, lambda k: self.key(0, first + k), size, count)
        kept, left = code.cell("kept", first), code.cell("left", ties)
        with code.between("k", first, first + size) as k:
            key, place = code.let("key", self.key(0, k)), code.let("place", self.place(0, k))
            self.put(0, kept[0], key, place)
            is_tie = code.let("is_tie", i64(tirx.all(key.equal(bar), left[0] > 0)))
            code.store(kept, 0, kept[0] + i64(key < bar) + is_tie)
            code.store(left, 0, left[0] - is_tie)
        return tirx.max(bar, tirx.min_value(tir.dtype_of(bar)) + 1) - 1

    def sort(self, first: Expr, size: Expr) -> None:
        """A merge sort that starts and ends in side 0."""
        code, end = self.code, self.code.once("end", first + size)
        width, side = code.cell("width", i64(1)), code.cell("side", i64(0))
        with code.repeat_while(tirx.any(width[0] < size, side[0] > 0)):
            start = code.cell("start", first)
            with code.repeat_while(start[0] < end):
                left = code.let("left", start[0])
                middle = code.once("middle", tirx.min(left + width[0], end))
                last = code.once("last", tirx.min(middle + width[0], end))
                self._merge(side[0], (left, middle), (middle, last), (left, last))
                code.store(start, 0, last)
            code.store(width, 0, width[0] * 2)
            code.store(side, 0, 1 - side[0])

    def join(self, rows: Rows, part: Part, level: int, count: Expr, room: Expr) -> None:
        """Writes this part's piece of the merge of two runs, each covering `2**level` parts."""
        code, side, span = self.code, level % 2, 2**level
        lead = code.once("lead", part.number >> (level + 1) << (level + 1))
        left, right = (code.once("run", (lead + k) * room) for k in (0, span))
        most = tirx.min(span * rows.part_size, count)
        left_size, right_size = (
            code.once(
                "size", tirx.max(tirx.min(rows.length - (lead + k) * rows.part_size, most), 0)
            )
            for k in (0, span)
        )
        begin = code.once("begin", (part.number - lead) * room)
        end = code.once("end", tirx.min(begin + room, tirx.min(left_size + right_size, count)))
        with code.when(begin < end):
            taken = code.bisect(
                tirx.max(begin - right_size, 0),
                tirx.min(begin, left_size),
                lambda k: self.key(side, left + k) <= self.key(side, right + begin - k - 1),
            )
            sources = (left + taken, left + left_size), (right + begin - taken, right + right_size)
            self._merge(side, *sources, (left + begin, left + end))

    def _merge(self, side: Dim, first: Range, second: Range, target: Range) -> None:
        code = self.code
        left, right = code.cell("left", first[0]), code.cell("right", second[0])
        with code.between("k", *target) as k:
            # An exhausted run is read at the other's place, which is always valid.
            has_left = code.let("has_left", left[0] < first[1])
            one = code.let("one", tirx.Select(has_left, left[0], right[0]))
            other = code.let("other", tirx.Select(right[0] < second[1], right[0], left[0]))
            overtakes = self.key(side, other) < self.key(side, one)
            step = code.let("step", i64(overtakes) | i64(tirx.Not(has_left)))
            winner = code.let("winner", one + (other - one) * step)
            self.put(1 - i64(side), k, self.key(side, winner), self.place(side, winner))
            code.store(right, 0, right[0] + step)
            code.store(left, 0, left[0] + 1 - step)
