"""A stable, parallel sort of a loop nest's points by an integer key.

It is a least-significant-digit radix sort. The digits' width and number follow from the lengths,
so neither its time nor its scratch (16 bytes a point) grows with the range of the keys.
"""

from collections.abc import Callable
from dataclasses import dataclass

from tvm import tirx

from topi.tir import FALSE, Buffer, Code, Expr, guarded, i64, ravel_index

from ..analysis import Axes, Values, size
from ._intrinsics import bit_length, keep_rolled
from ._loops import runs
from ._machine import Context
from ._threads import Share, share_out, threads_if

ENTRY_BITS = 63  # a non-negative entry: a key in the high bits, a point's number in the low
_DIGIT_BITS = 3, 11  # a wider digit writes to more cache lines than a core keeps
_MOST_BLOCKS = 32  # each block of entries is counted and placed by one thread
_ENTRY_WORK = 16
_PADDING = 8  # keeps the blocks' counters in different cache lines and sets


@dataclass(frozen=True)
class Sorted:
    """Entries in ascending order of key, and for one key, of point."""

    code: Code
    entries: Buffer
    base: Expr
    count: Expr
    point_bits: Expr

    def key(self, rank: Expr) -> Expr:
        return self.entries[self.base + rank] >> self.point_bits

    def point(self, rank: Expr) -> Expr:
        return self.entries[self.base + rank] & ((i64(1) << self.point_bits) - 1)

    def lower_bound(self, key: Expr) -> Expr:
        """Returns how many entries have a smaller key."""
        return self.code.bisect(0, self.count, lambda rank: self.key(rank) < key)


def largest_key(count: Expr) -> Expr:
    """Returns the largest key that fits in an entry when there are `count` points."""
    return i64((1 << ENTRY_BITS) - 1) >> bit_length(count)


def sort_by_key(
    context: Context, axes: Axes, key_at: Callable[[Values], Expr], largest: Expr
) -> Sorted:
    """Sort the points of `axes`, which are not empty, by keys from 0 to `largest`.

    Each key is computed once, so indices that change meanwhile cannot corrupt the sort.
    """
    code = context.code
    count = code.let("count", size(axes))
    point_bits = code.let("point_bits", bit_length(count))
    entries = code.array("entries", 2 * count, "int64", "global")

    def fill(share: Share) -> None:
        with (
            runs(code, axes, share) as (at, first, last),
            code.between("step", first, last) as step,
        ):
            keep_rolled(code)
            here = at | {axes[-1].var: step}
            point = ravel_index([here[axis.var] for axis in axes], [axis.extent for axis in axes])
            code.store(entries, point, key_at(here) << point_bits | point)

    share_out(context, count * _ENTRY_WORK, fill)
    base = code.cell("base", i64(0))
    with code.when(tirx.Not(_is_ascending(code, entries, count))):
        _radix_passes(context, Sorted(code, entries, base[0], count, point_bits), base, largest)
    return Sorted(code, entries, code.let("base", base[0]), count, point_bits)


def _is_ascending(code: Code, entries: Buffer, count: Expr) -> Expr:
    rank = code.cell("rank", i64(1))
    with code.repeat_while(
        guarded(rank[0] < count, entries[rank[0] - 1] < entries[rank[0]], FALSE)
    ):
        code.store(rank, 0, rank[0] + 1)
    return rank[0] >= count


def _radix_passes(context: Context, items: Sorted, base: Buffer, largest: Expr) -> None:
    """Sorts by digits. Each pass moves the entries to the array's other half, updating `base`."""
    code, entries, count = context.code, items.entries, items.count
    least = max(context.thresholds.parallel_work // _ENTRY_WORK, 2)  # entries in a block
    block_bits = bit_length(tirx.min(tirx.truncdiv(count, least), _MOST_BLOCKS) >> 1)
    block_bits = code.let("block_bits", block_bits)
    blocks, key_bits = i64(1) << block_bits, code.let("key_bits", bit_length(largest | 1))
    narrowest, widest = _DIGIT_BITS
    # A block needs a few entries per digit value, or its counters cost more than its entries.
    widest_here = tirx.max(tirx.min(bit_length(count >> block_bits) - 2, widest), narrowest)
    passes = code.let("passes", tirx.truncdiv(key_bits - 1, widest_here) + 1)
    digit_bits = code.let("digit_bits", tirx.truncdiv(key_bits - 1, passes) + 1)
    digits = code.let("digits", i64(1) << digit_bits)
    # Sized by the count alone: TVM's own pipeline hoists the array out of any loop around the sort.
    most_digits = i64(1) << widest_here
    cursors = code.array("cursors", blocks * (most_digits + _PADDING), "int64", "global")

    def each_block(body: Callable[[Expr], None]) -> None:
        def parallel() -> None:
            with code.loop("block", blocks, tirx.ForKind.PARALLEL) as block:
                body(block)

        threads_if(code, blocks > 1, parallel, lambda: body(i64(0)))

    with code.loop("pass", passes) as number:
        source = code.let("source", base[0])
        shift = code.let("shift", items.point_bits + number * digit_bits)

        def cursor(block: Expr, digit: Expr) -> Expr:
            return block * (digits + _PADDING) + digit

        def advance(block: Expr, places: bool) -> None:
            first, last = (source + (count * edge >> block_bits) for edge in (block, block + 1))
            with code.between("rank", first, last) as rank:
                entry = code.let("entry", entries[rank])
                own = code.let("cursor", cursor(block, entry >> shift & (digits - 1)))
                slot = code.let("slot", cursors[own])
                code.store(cursors, own, slot + 1)
                if places:
                    code.store(entries, slot, entry)

        def tally(block: Expr) -> None:
            with code.loop("digit", digits) as digit:
                code.store(cursors, cursor(block, digit), i64(0))
            advance(block, places=False)

        each_block(tally)
        total = code.cell("total", count - source)
        with code.loop("digit", digits) as digit, code.loop("block", blocks) as block:
            keep_rolled(code)
            counted = code.let("counted", cursors[cursor(block, digit)])
            code.store(cursors, cursor(block, digit), total[0])
            code.store(total, 0, total[0] + counted)
        each_block(lambda block: advance(block, places=True))
        code.store(base, 0, count - source)
