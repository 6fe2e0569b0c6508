"""The operators on segments and on the edges of a graph. They store no per-edge rows.

`order` and `offsets` are the results of `group` for the segments, and save grouping them again.
Without `order`, the segments are sorted already. A wrong grouping is still memory-safe.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

from . import _selections
from ._access import Access, Lookup, Stride, aligned, whole
from ._checks import Checks
from ._operator import (
    Data,
    Indices,
    Length,
    Operator,
    OptionalFill,
    OptionalIndices,
    OptionalValues,
    Values,
)
from ._plans import Dot, Fusion, Helper, Plan, Result, Write
from ._tensors import Dim, Operand, Shape, Tensor, is_float
from ._writes import REDUCTIONS

_MAX_GROUPED = 2**31 - 1  # an id and its position are sorted as one 64-bit number
# Maps each reduction that skips NaN to the plain one that it equals when there is no NaN.
SKIPPING_NAN = {"nansum": "add", "nanmean": "mean", "nanmax": "max", "nanmin": "min"}
STATISTICS = ("count", "var", "std", *SKIPPING_NAN)


class Grouping(NamedTuple):
    order: Tensor | None = None
    offsets: Tensor | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class SegmentReduce(Write):
    """A scatter into a new array. With a grouping, it is a gather-reduce."""

    segments: Tensor
    axis: int
    grouping: Grouping
    is_total: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class GatherReduce(SegmentReduce):
    """A segment reduction whose values are rows gathered from `table`."""

    table: Tensor
    sources: Tensor
    weights: Tensor | None
    transposed: Grouping  # of the sources, for the derivative


@dataclass(frozen=True, eq=False)
class Statistic(Plan):
    """One of `STATISTICS`, or any reduction with a `fill_value` for its empty segments."""

    values: Tensor
    reduce: str
    dtype: str
    plain: SegmentReduce  # the reduction itself if it is no statistic, and otherwise the sum
    sizes: SegmentReduce  # a sum of ones, into a vector
    ddof: int
    fill_value: Operand | None

    fusion = Fusion.NONE

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result(self.plain.data.shape, self.dtype),)


@dataclass(frozen=True, eq=False)
class GatherDot(Dot):
    a: Tensor
    rows: Tensor
    b: Tensor
    columns: Tensor
    mode: str
    grouping: Grouping  # of the rows
    transposed: Grouping  # of the columns


@dataclass(frozen=True, eq=False)
class Softmax(Plan):
    values: Tensor
    peaks: SegmentReduce

    fusion = Fusion.NONE

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result(self.values.shape, self.values.dtype),)


@Operator
def group(check: Checks, ids: Data, num_segments: Length, mode: str = "strict") -> Helper:
    """The stable order that sorts `ids`, and where each segment starts in it.

    Segment `s` is `order[offsets[s] : offsets[s + 1]]`. Ids that the mode drops come last.
    """
    mode, count = check.mode(mode), _edge_count(check, ids=ids)
    segments = check.length("num_segments", num_segments)
    check.at_most(count, _MAX_GROUPED, "there are too many ids")
    check.at_most(segments, _MAX_GROUPED, "there are too many segments")
    return Helper("group", (ids, segments, mode), ((count,), (segments + 1,)))


@Operator
def sorted_offsets(check: Checks, ids: Data, num_segments: Length) -> Helper:
    """Where each segment starts in `ids`. The last offset is -1 for unsorted or invalid ids."""
    _edge_count(check, ids=ids)
    segments = check.length("num_segments", num_segments)
    return Helper("sorted_offsets", (ids, segments), ((segments + 1,),))


@Operator
def segment_ids(check: Checks, offsets: Data, count: Length) -> Helper:
    """The segment of each of `count` members, given ascending `offsets`; -1 for one in none."""
    _edge_count(check, offsets=offsets)
    count = check.length("count", count)
    return Helper("segment_ids", (offsets, count), ((count,),))


@Operator
def segment_reduce(
    check: Checks,
    values: Data,
    segments: Indices,
    num_segments: Length,
    reduce: str = "sum",
    axis: int = 0,
    mode: str = "strict",
    order: OptionalIndices = None,
    offsets: OptionalIndices = None,
    *,
    fill_value: OptionalFill = None,
    ddof: int = 0,
    keep_dtype: bool = False,
) -> SegmentReduce | Statistic:
    """Each segment's sum, mean, max, min, prod, count, var or std, or a nansum and the like.

    An empty segment gives `fill_value`: by default 0, or 1 for prod. A variance divides by the
    count less `ddof`. The result has NumPy's type for the reduction. With `keep_dtype`, a sum,
    product or mean has the type of `values`.
    """
    reduce = check.choice("reduce", reduce, REDUCTIONS | {x: x for x in STATISTICS})
    check.shape("values", values)
    if not is_float(values.dtype):  # so there is no NaN to skip
        reduce = SKIPPING_NAN.get(reduce, reduce)
    dtype = check.result_type(values.dtype, reduce, keep_dtype)
    ddof = check.attributes["ddof"] = check.integer("ddof", ddof)
    if ddof and reduce not in ("var", "std"):
        raise check.error(ValueError, "ddof goes with reduce='var' or 'std'")
    check.length("ddof", ddof)
    how = "add" if reduce in STATISTICS else reduce, axis, mode, order, offsets
    plain = _segmented(check, values, segments, num_segments, *how, dtype)
    if fill_value is not None:
        check.scalar("fill_value", fill_value, dtype)
    elif reduce not in STATISTICS:
        return plain
    ones = Tensor(segments.shape, "int64")
    sizes = _segmented(check, ones, segments, num_segments, "add", 0, mode, order, offsets)
    check.attributes["axis"] = plain.axis  # not that of `sizes`
    sizes = replace(sizes, values=Access(1, ()))
    return Statistic(values, reduce, dtype, plain, sizes, ddof, fill_value)


@Operator
def segment_argmax(
    check: Checks,
    values: Data,
    segments: Indices,
    num_segments: Length,
    axis: int = 0,
    mode: str = "strict",
    order: OptionalIndices = None,
    offsets: OptionalIndices = None,
) -> Helper:
    """The position along `axis` of each segment's first maximum or NaN; -1 for an empty one."""
    peaks = _segmented(check, values, segments, num_segments, "max", axis, mode, order, offsets)
    return Helper("first_winners", (peaks,), (peaks.data.shape,))


@Operator
def segment_argmin(
    check: Checks,
    values: Data,
    segments: Indices,
    num_segments: Length,
    axis: int = 0,
    mode: str = "strict",
    order: OptionalIndices = None,
    offsets: OptionalIndices = None,
) -> Helper:
    """The position along `axis` of each segment's first minimum or NaN; -1 for an empty one."""
    peaks = _segmented(check, values, segments, num_segments, "min", axis, mode, order, offsets)
    return Helper("first_winners", (peaks,), (peaks.data.shape,))


@Operator
def segment_softmax(
    check: Checks,
    values: Data,
    segments: Indices,
    num_segments: Length,
    axis: int = 0,
    mode: str = "strict",
    order: OptionalIndices = None,
    offsets: OptionalIndices = None,
) -> Softmax:
    """A softmax within each segment. `-inf` gives 0, even in a segment of nothing else."""
    peaks = _segmented(check, values, segments, num_segments, "max", axis, mode, order, offsets)
    if not is_float(values.dtype):
        raise check.error(TypeError, f"values must have a floating type, not {values.dtype}")
    return Softmax(values, peaks)


@Operator
def gather_reduce(
    check: Checks,
    table: Data,
    sources: Indices,
    segments: Indices,
    num_segments: Length,
    reduce: str = "sum",
    weights: OptionalValues = None,
    mode: str = "strict",
    order: OptionalIndices = None,
    offsets: OptionalIndices = None,
    source_order: OptionalIndices = None,
    source_offsets: OptionalIndices = None,
    *,
    keep_dtype: bool = False,
) -> GatherReduce:
    """`segment_reduce(table[sources] * weights, segments)`. `weights` span the leading axes."""
    mode, edges = check.mode(mode), _edge_count(check, sources=sources, segments=segments)
    row, reduction = _row_shape(check, "table", table), check.choice("reduce", reduce, REDUCTIONS)
    dtype = check.result_type(table.dtype, reduction, keep_dtype)
    result = Tensor((check.length("num_segments", num_segments), *row), dtype)
    scale = None
    if weights is not None:
        check.shape("weights", weights)
        shape = check.values("weights", weights, table.dtype)
        message = f"weights {shape} must match the leading axes of {(edges, *row)}"
        check.same_shapes(shape, (edges, *row)[: len(shape) or 1], message)
        scale = Access(weights, tuple(map(Stride, range(len(shape)))))
    return GatherReduce(
        result,
        _selections.along(check, result, mode, segments, 0),
        _rows(table, sources, mode),
        reduction,
        include_self=reduction in ("add", "mul"),
        scale=scale,
        initial=int(reduction == "mul"),
        segments=segments,
        axis=0,
        grouping=_grouping(check, order, offsets, edges, result.shape[0]),
        table=table,
        sources=sources,
        weights=weights,
        transposed=_grouping(check, source_order, source_offsets, edges, table.shape[0]),
    )


@Operator
def gather_dot(
    check: Checks,
    a: Data,
    rows: Indices,
    b: Values,
    columns: Indices,
    mode: str = "strict",
    order: OptionalIndices = None,
    offsets: OptionalIndices = None,
    column_order: OptionalIndices = None,
    column_offsets: OptionalIndices = None,
) -> GatherDot:
    """`(a[rows] * b[columns]).sum(-1)`. The groupings serve only its derivatives."""
    mode, edges = check.mode(mode), _edge_count(check, rows=rows, columns=columns)
    row, other = _row_shape(check, "a", a), _row_shape(check, "b", b)  # type: ignore[arg-type]
    check.values("b", b, a.dtype)
    assert isinstance(b, Tensor)
    if not row:
        raise check.error(ValueError, f"a must have rank 2 or more, not shape {a.shape}")
    check.same_shapes(other, row, f"a {a.shape} and b {b.shape} differ off axis 0")
    return GatherDot(
        _rows(a, rows, mode),
        _rows(b, columns, mode),
        (edges, *row),
        a.dtype,
        a,
        rows,
        b,
        columns,
        mode,
        _grouping(check, order, offsets, edges, a.shape[0]),
        _grouping(check, column_order, column_offsets, edges, b.shape[0]),
    )


def _segmented(
    check: Checks,
    values: Tensor,
    segments: Tensor,
    num_segments: Dim,
    reduction: str,
    axis: int,
    mode: str,
    order: Tensor | None,
    offsets: Tensor | None,
    dtype: str | None = None,
) -> SegmentReduce:
    shape, count = check.shape("values", values), check.length("num_segments", num_segments)
    axis, members = check.axis(axis, len(shape)), _edge_count(check, segments=segments)
    message = f"there are {members} segment ids, but values {shape} has another length on {axis=}"
    check.same(shape[axis], members, message)
    result = Tensor((*shape[:axis], count, *shape[axis + 1 :]), dtype or values.dtype)
    return SegmentReduce(
        result,
        _selections.along(check, result, check.mode(mode), segments, axis),
        Access(values, tuple(map(Stride, range(len(shape))))),
        reduction,
        include_self=reduction in ("add", "mul"),
        initial=int(reduction == "mul"),
        segments=segments,
        axis=axis,
        grouping=_grouping(check, order, offsets, members, count),
    )


def _grouping(
    check: Checks, order: Tensor | None, offsets: Tensor | None, members: Dim, count: Dim
) -> Grouping:
    if order is not None:
        if offsets is None:
            raise check.error(ValueError, "an order needs its offsets")
        shape = check.indices("order", order)
        check.same_shapes(shape, (members,), f"an order {shape} must list {members} members")
    if offsets is not None:
        shape = check.indices("offsets", offsets)
        message = f"offsets {shape} must be one more than the {count} segments that they bound"
        check.same_shapes(shape, (count + 1,), message)
    return Grouping(order, offsets)


def _rows(table: Tensor, indices: Tensor, mode: str) -> Access:
    lookup = Lookup(aligned(indices, [0]), mode, "axis 0")
    return Access(table, (lookup, *whole(range(1, len(table.shape)))))


def _row_shape(check: Checks, name: str, table: Tensor) -> Shape:
    if not check.shape(name, table):
        raise check.error(ValueError, f"{name} must have at least one axis")
    return table.shape[1:]


def _edge_count(check: Checks, **vectors: Tensor) -> Dim:
    shapes = {name: check.indices(name, vector) for name, vector in vectors.items()}
    listed = " and ".join(f"{name} {shape}" for name, shape in shapes.items())
    *others, last = shapes.values()
    wanted = "vectors of one length" if others else "a vector"
    for shape in (*others, last):
        check.same_shapes(shape, last[:1] or (1,), f"{listed} must be {wanted}")
    return last[0]
