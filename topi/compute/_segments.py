"""Segment operators: a scatter by the ids, or with their grouping, a gather-reduce."""

from collections.abc import Callable
from dataclasses import replace

from tvm import te, tirx

from .. import spec, tir
from ..spec import Access, Dim, GatherReduce, Grouping, SegmentReduce, Softmax, Stride, Tensor
from ..tir import Buffer, Code, Coords, Expr, i64
from ._gather_reduce import Groups, Term
from ._reader import Reader, defines, helper
from ._scatter import winners_of_vector, write
from ._symbolic import described
from ._tensors import compute, extern

Element = Callable[[Coords, Coords], Expr]  # of a member's coordinates, and its place in the result


@defines
def segment_reduce(reader: Reader, plan: SegmentReduce) -> list[te.Tensor]:
    if plan.grouping.offsets is None:
        return write(reader, plan)
    groups, dtype = SegmentGroups(reader, plan.grouping, plan.segments, plan.axis), plan.data.dtype

    def of_member(access: Access) -> Term:
        return lambda rank, at: reader.element(access, groups.place(rank, at), dtype)

    how = plan.data.shape, dtype, plan.reduction
    weight = of_member(plan.scale) if plan.scale else None
    if not isinstance(plan, GatherReduce):
        return [groups.gather_reduce(*how, of_member(plan.values), weight)]
    source = groups.lookup(plan.sources, plan.table, plan.selection.mode)
    value: Term = lambda rank, at: plan.table.value(source(rank), *at[1:])  # noqa: E731
    drops = plan.selection.mode in spec.DROPPING_MODES
    counts = (lambda rank, _: tir.none_dropped([source(rank)])) if drops else None
    return [groups.gather_reduce(*how, value, weight, counts)]


def reduce_elements(
    reader: Reader, plan: SegmentReduce, reduction: str, dtype: str, element: Element
) -> te.Tensor:
    """The add, max or min of each member's `element`, over the segments of the sum `plan`."""
    if plan.grouping.offsets is None:
        elements = _each_member(reader, plan, tir.constant(0, dtype), element)
        return write(reader, _reducing(plan, elements, reduction))[0]
    groups = SegmentGroups(reader, plan.grouping, plan.segments, plan.axis)
    value: Term = lambda rank, at: element(groups.place(rank, at), at)  # noqa: E731
    return groups.gather_reduce(plan.data.shape, dtype, reduction, value)


def segment_sizes(reader: Reader, ones: SegmentReduce) -> Callable[[Expr], Expr]:
    """Returns a function from a segment to its size. `ones` is the plan that sums ones."""
    if ones.grouping.offsets is None:
        return write(reader, ones)[0]
    return SegmentGroups(reader, ones.grouping, ones.segments).size


@helper
def segment_ids(reader: Reader, offsets: Tensor, count: Dim) -> list[te.Tensor]:
    def fill(code: Code, ids: Buffer) -> None:
        with code.loop("member", count) as member:
            code.store(ids, member, i64(-1))
        segments = tirx.max(i64(offsets.shape[0]) - 1, 0)
        with code.loop("segment", segments, tirx.ForKind.PARALLEL) as segment:
            bounds = (i64(offsets.value(x)) for x in (segment, segment + 1))
            start, end = (tirx.max(tirx.min(bound, i64(count)), 0) for bound in bounds)
            with code.between("member", start, end) as member:
                code.store(ids, member, segment)

    return extern(reader.name, [((count,), "int64")], fill)


@helper
def first_winners(reader: Reader, plan: SegmentReduce) -> list[te.Tensor]:
    if plan.grouping.offsets is None and len(plan.data.shape) == 1:
        return winners_of_vector(reader, plan)
    (peaks,), nobody = segment_reduce(reader, plan), tirx.max_value("int64")

    def candidate(value: Expr, peak: Expr, member: Expr) -> Expr:
        own = tirx.Select(value.equal(peak), member, nobody)
        return (
            tirx.Select(tir.is_nan(value), member, own) if spec.is_float(plan.data.dtype) else own
        )

    values, shape = plan.values.operand, plan.data.shape
    assert isinstance(values, Tensor)
    if plan.grouping.offsets is None:
        members = _by_member(
            reader,
            plan,
            peaks,
            nobody,
            lambda at, peak: candidate(values.value(*at), peak, at[plan.axis]),
        )
        return write(reader, replace(_reducing(plan, members, "min"), initial=-1))
    groups = SegmentGroups(reader, plan.grouping, plan.segments, plan.axis)

    def term(rank: Expr, coords: Coords) -> Expr:
        member = groups.member(rank)
        return candidate(values.value(*_moved(coords, plan.axis, member)), peaks(*coords), member)

    firsts = groups.reduced(shape, "min", term)
    finish = lambda at: tirx.Select(groups.size(at[plan.axis]) > 0, firsts(*at), i64(-1))  # noqa: E731
    return [compute(shape, finish, reader.name)]


@defines
def softmax(reader: Reader, plan: Softmax) -> list[te.Tensor]:
    values, dtype, segmented = plan.values.value, plan.values.dtype, plan.peaks
    wide, (peaks,) = spec.accumulator(dtype), segment_reduce(reader, segmented)

    def power(at: Coords, peak: Expr) -> Expr:
        # Subtracting a peak of -inf from itself would give NaN.
        shift = tirx.max(peak.astype(wide), tirx.min_value(wide))
        return tirx.exp(values(*at).astype(wide) - shift)

    # Both readers of `powers` recompute it: storing it between them is no faster.
    powers = _by_member(reader, segmented, peaks, tir.constant(0, wide), power)
    (totals,) = segment_reduce(reader, _reducing(segmented, powers, "add"))

    def share(at: Coords, total: Expr) -> Expr:
        one = tir.constant(1, wide)  # the peak's own term, unless there is only -inf
        return (powers(*at) / tirx.Select(total < one, one, total)).astype(dtype)

    return [_by_member(reader, segmented, totals, tir.constant(0, dtype), share)]


class SegmentGroups(Groups):
    """The members of all segments. A member's rank is its place in the grouping's order."""

    def __init__(
        self,
        reader: Reader,
        grouping: Grouping,
        ids: Tensor,
        axis: int = 0,
        is_trusted: bool = False,
    ) -> None:
        """`is_trusted` promises that the grouping holds every member exactly once."""
        super().__init__(reader, ids.shape[0], self._ends, axis)
        self._grouping, self._is_trusted = grouping, is_trusted

    def member(self, rank: Expr) -> Expr:
        if (order := self._grouping.order) is None:
            return rank
        mode, axis = ("fast", tir.EVERY_MEMBER) if self._is_trusted else ("strict", "the members")
        return tir.position(order.value(rank), self._count, mode, self._reader.name, axis)

    def place(self, rank: Expr, coords: Coords) -> Coords:
        """The coordinates of a member's element, for those of an element of the result."""
        return _moved(coords, self._axis, self.member(rank))

    def in_order(self, indices: Tensor) -> te.Tensor:
        """Returns `indices` in the grouping's order, so that a kernel can prefetch later rows."""
        if self._grouping.order is None:
            return indices.value
        holds, zero = self._reader.holds, tir.constant(0, indices.dtype)
        index = lambda at: tir.guarded(holds, indices.value(self.member(at[0])), zero)  # noqa: E731
        return compute((self._count,), index, "sorted")

    def lookup(self, indices: Tensor, table: Tensor, mode: str) -> Callable[[Expr], Expr]:
        """Returns a function from a member's rank to the row of `table` that `indices` give it."""
        rows, name = self.in_order(indices), self._reader.name
        return lambda rank: tir.position(rows(rank), table.shape[0], mode, name, "axis 0")

    def _ends(self, segment: Expr) -> tuple[Expr, Expr]:
        offsets = self._grouping.offsets
        assert offsets is not None
        return i64(offsets.value(segment)), i64(offsets.value(segment + 1))


def _by_member(
    reader: Reader,
    plan: SegmentReduce,
    by_segment: te.Tensor,
    dropped: Expr,
    value: Callable[[Coords, Expr], Expr],
) -> te.Tensor:
    """Computes `value(coords, x)` for each element, where `x` is its segment's in `by_segment`."""
    return _each_member(reader, plan, dropped, lambda at, place: value(at, by_segment(*place)))


def _each_member(reader: Reader, plan: SegmentReduce, dropped: Expr, element: Element) -> te.Tensor:
    selection = plan.selection

    def value(coords: Coords) -> Expr:
        exists = tirx.all(reader.holds, reader.reaches(selection, coords))
        return tir.guarded(
            exists, element(coords, reader.locate(selection.access, coords)), dropped
        )

    return compute(selection.shape, value, reader.name)


def _reducing(plan: SegmentReduce, values: te.Tensor, reduction: str) -> SegmentReduce:
    """Returns a plan that reduces `values` over the same segments as `plan`."""
    data = Tensor(plan.data.shape, str(values.dtype))
    return replace(
        plan, data=data, values=_whole(values), reduction=reduction, include_self=reduction == "add"
    )


def _whole(tensor: te.Tensor) -> Access:
    return Access(described(tensor), tuple(map(Stride, range(len(tensor.shape)))))


def _moved(coords: Coords, axis: int, place: Expr) -> list[Expr]:
    return [*coords[:axis], place, *coords[axis + 1 :]]
