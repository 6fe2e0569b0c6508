"""Grouping by id: a stable counting sort, or only the offsets where the ids come sorted."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import te, tirx

from .. import tir
from ..spec import Dim, Tensor
from ..tir import Buffer, Code, Expr, i64
from ._reader import Reader, helper
from ._tensors import extern

_BLOCK = 512


@helper
def group(reader: Reader, ids: Tensor, segments: Dim, mode: str) -> list[te.Tensor]:
    count = i64(ids.shape[0])

    def key(at: Expr) -> Expr:
        """An id's segment, or the one after the last for an id that is dropped."""
        segment = tir.position(ids.value(at), segments, mode, reader.name, "the segments")
        return tir.guarded(
            tirx.all(reader.holds, tir.none_dropped([segment])), segment, i64(segments)
        )

    def write(code: Code, order: Buffer, offsets: Buffer) -> None:
        with code.loop("segment", segments + 1) as segment:
            code.store(offsets, segment, i64(0))
        with code.loop("id", count) as at, code.attribute(tir.GROUP, tir.TRUE):
            code.evaluate(order[0])  # shows a schedule the other result
            code.store(offsets, key(at), offsets[key(at)] + 1)
        with code.attribute(tir.UNSCHEDULED, tir.TRUE):
            with code.loop("segment", segments) as segment:
                code.store(offsets, segment + 1, offsets[segment + 1] + offsets[segment])
            with code.loop("back", count) as back:
                at = count - 1 - back
                slot = code.let("slot", offsets[key(at)] - 1)
                code.store(order, slot, at)
                code.store(offsets, key(at), slot)

    return extern(reader.name, [((count,), "int64"), ((segments + 1,), "int64")], write)


@helper
def sorted_offsets(reader: Reader, ids: Tensor, segments: Dim) -> list[te.Tensor]:
    count, last = i64(ids.shape[0]), i64(segments)

    @contextmanager
    def each_block(code: Code, blocks: Expr) -> Iterator[tuple[Expr, Expr]]:
        """Loops in parallel over blocks of all ids but the last, and yields each one's bounds."""
        with code.loop("block", blocks, tirx.ForKind.PARALLEL) as block:
            yield block * _BLOCK, tirx.min((block + 1) * _BLOCK, count - 1)

    def id_at(place: Expr) -> Expr:
        return i64(ids.value(place))

    def fill(code: Code, offsets: Buffer, below: Expr, top: Expr, start: Expr) -> None:
        """Sets the offsets of the segments in `(below, top]` to `start`.

        The range is clamped, in case another thread changes the ids meanwhile.
        """
        first, end = tirx.max(below, -1) + 1, tirx.min(top, last - 1) + 1
        with code.between("segment", code.let("first", tirx.min(first, end)), end) as segment:
            code.store(offsets, segment, start)

    def write(code: Code, offsets: Buffer) -> None:
        blocks = (count + (_BLOCK - 1)) // _BLOCK
        with code.loop("once", 1, tirx.ForKind.PARALLEL):
            low = code.let("low", tir.guarded(count > 0, id_at(i64(0)), i64(0)))
            high = code.let("high", tir.guarded(count > 0, id_at(count - 1), i64(-1)))
            in_range = tirx.all(tir.unsigned(low) <= tir.unsigned(last), high >= -1, high < last)
            code.store(offsets, last, tirx.Select(in_range, count, i64(-1)))
            with code.when(in_range):
                fill(code, offsets, i64(-1), low, i64(0))
                fill(code, offsets, high, last, count)
        with each_block(code, blocks) as (begin, end), code.when(offsets[last] >= 0):
            falls = code.cell("falls", i64(0))
            with code.between("place", begin, end) as place:
                code.store(falls, 0, falls[0] | i64(id_at(place + 1) < id_at(place)))
            with code.when(falls[0] != 0):
                code.store(offsets, last, i64(-1))
        with (
            each_block(code, blocks) as (begin, end),
            code.when(offsets[last] >= 0),
            code.between("place", begin, end) as place,
        ):
            here, following = (code.let("id", id_at(x)) for x in (place, place + 1))
            with code.when(here < following):
                fill(code, offsets, here, following, place + 1)

    return extern(reader.name, [((segments + 1,), "int64")], write)
