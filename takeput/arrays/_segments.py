"""The segment operators on arrays, and `Segments`, which groups ids once for all of them."""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from topi import spec

from ._dispatch import run
from ._holders import A, Operand, holder_of
from ._operands import as_data, as_indices
from ._pytorch import dynamo_is_tracing, is_tensor, length_from_data, wants_gradient

_EXTREMES = "max", "min", "amax", "amin"
_MANY_IDS = 1 << 15  # with fewer ids, an extra call to group them costs more than it saves


class Grouped(NamedTuple):
    """The parts of a `Segments`, in a form that `torch.compile` can pass on."""

    ids: Any
    order: Any
    offsets: Any
    mode: str


class Segments:
    """Segment ids, checked and grouped once. It keeps its own copy of them.

    Pass it wherever an operator takes `segments`. As the `sources` of `gather_reduce`, or the
    `rows` and `columns` of `gather_dot`, it serves their backward passes too.
    """

    __slots__ = ("_ids", "_mode", "_offsets", "_order")

    def __init__(self, ids: Operand, num_segments: int | None = None, mode: str = "strict") -> None:
        self._ids, self._mode = _own_vector("ids", ids), mode
        count = _count(self._ids, num_segments)
        if (offsets := _offsets_if_sorted(self._ids, count)) is None:
            self._order, self._offsets = run(spec.group, (self._ids, count), (mode,))
        else:
            self._order, self._offsets = None, offsets

    @classmethod
    def from_offsets(cls, offsets: Any) -> "Segments":
        """Segment `s` has the members from `offsets[s]` up to `offsets[s + 1]`, as in CSR."""
        offsets = _own_vector("offsets", offsets)
        if not len(offsets) or offsets[0] != 0 or (offsets[1:] < offsets[:-1]).any():
            raise ValueError("Segments: offsets must start at 0, and never decrease")
        segments = cls.__new__(cls)
        segments._order, segments._offsets, segments._mode = None, offsets, "strict"
        length = length_from_data(offsets[-1], "use Segments(ids, num_segments)")
        segments._ids = run(spec.segment_ids, (offsets, length), ())
        return segments

    @property
    def num_segments(self) -> int:
        """The number of segments, including empty ones."""
        return len(self._offsets) - 1

    @property
    def ids(self) -> Any:
        """A copy of each member's id."""
        return _copy(self._ids)

    @property
    def counts(self) -> Any:
        """How many members each segment has."""
        return self._offsets[1:] - self._offsets[:-1]

    @property
    def _grouped(self) -> Grouped:
        return Grouped(self._ids, self._order, self._offsets, self._mode)

    def __len__(self) -> int:
        return len(self._ids)

    def __repr__(self) -> str:
        return f"Segments({len(self)} ids, num_segments={self.num_segments})"


class _GroupedIds(NamedTuple):
    ids: Any
    num_segments: Any
    order: Any = None
    offsets: Any = None

    def to_reduce(self, values: Any) -> "_GroupedIds":
        """Drops the grouping for a vector on a CPU, where a scatter beats an ordered gather."""
        is_vector = self.order is not None and getattr(values, "ndim", None) == 1
        return _GroupedIds(*self[:2]) if is_vector and getattr(values, "is_cpu", True) else self

    def for_gradient(self, reduce: str, mode: str, *operands: Any) -> "_GroupedIds":
        """Adds the grouping that a max's or min's gradient needs, so that both passes share it."""
        if self.offsets is not None or not (isinstance(reduce, str) and reduce in _EXTREMES):
            return self
        if not any(map(wants_gradient, operands)):
            return self
        if not _is_worth_grouping(self.ids, self.num_segments) or np.ndim(operands[0]) < 2:
            return self
        return _GroupedIds(*self[:2], *run(spec.group, self[:2], (mode,)))


SegmentIds: TypeAlias = Operand | Segments


def segment_reduce(
    values: A,
    segments: SegmentIds,
    num_segments: int | None = None,
    reduce: str = "sum",
    axis: int = 0,
    mode: str = "strict",
    *,
    fill_value: Operand | None = None,
    ddof: int = 0,
    keep_dtype: bool = False,
    out: A | None = None,
    deterministic: bool = True,
) -> A:
    """Each segment's sum, mean, max, min, prod, count, var or std, or a nansum and the like.

    An empty segment gives `fill_value`: by default 0, or 1 for prod. A variance divides by the
    count less `ddof`. The result has NumPy's type for the reduction. With `keep_dtype`, a sum,
    product or mean has the type of `values`.
    """
    attributes = reduce, axis, mode, ddof, keep_dtype
    end: tuple[Any, ...]
    if type(segments) is type(values) is np.ndarray and segments.size < _MANY_IDS:
        end = segments, _count(segments, None) if num_segments is None else num_segments, None, None
    else:
        end = _segments("segment_reduce", values, segments, num_segments, mode, axis)
        end = end.for_gradient(reduce, mode, values).to_reduce(values)
    return run(spec.segment_reduce, (values, *end, fill_value), attributes, out, deterministic)


def segment_argmax(
    values: A,
    segments: SegmentIds,
    num_segments: int | None = None,
    axis: int = 0,
    mode: str = "strict",
) -> A:
    """The position along `axis` of each segment's first maximum or NaN; -1 for an empty one."""
    end = _segments("segment_argmax", values, segments, num_segments, mode, axis)
    return run(spec.segment_argmax, (values, *end), (axis, mode))


def segment_argmin(
    values: A,
    segments: SegmentIds,
    num_segments: int | None = None,
    axis: int = 0,
    mode: str = "strict",
) -> A:
    """The position along `axis` of each segment's first minimum or NaN; -1 for an empty one."""
    end = _segments("segment_argmin", values, segments, num_segments, mode, axis)
    return run(spec.segment_argmin, (values, *end), (axis, mode))


def segment_softmax(
    values: A,
    segments: SegmentIds,
    num_segments: int | None = None,
    axis: int = 0,
    mode: str = "strict",
    *,
    out: A | None = None,
    deterministic: bool = True,
) -> A:
    """A softmax within each segment. `-inf` gives 0, even in a segment of nothing else."""
    end = _segments("segment_softmax", values, segments, num_segments, mode, axis)
    return run(spec.segment_softmax, (values, *end), (axis, mode), out, deterministic)


def gather_reduce(
    table: A,
    sources: SegmentIds,
    segments: SegmentIds,
    num_segments: int | None = None,
    reduce: str = "sum",
    weights: Operand | None = None,
    mode: str = "strict",
    *,
    keep_dtype: bool = False,
    out: A | None = None,
    deterministic: bool = True,
) -> A:
    """`segment_reduce(table[sources] * weights, segments)`, without storing the gathered rows.

    `weights` have the shape `(E,)`, or `(E, H)` against a table `(N, H, C)`.
    """
    end = _segments("gather_reduce", table, segments, num_segments, mode)
    ids, count, *grouping = end.for_gradient(reduce, mode, table, weights).to_reduce(table)
    rows, _, *transposed = _rows("gather_reduce", table, sources, mode).to_reduce(table)
    operands = table, rows, ids, count, weights, *grouping, *transposed
    return run(spec.gather_reduce, operands, (reduce, mode, keep_dtype), out, deterministic)


def gather_dot(
    a: A,
    rows: SegmentIds,
    b: Operand,
    columns: SegmentIds,
    mode: str = "strict",
    *,
    out: A | None = None,
    deterministic: bool = True,
) -> A:
    """`(a[rows] * b[columns]).sum(-1)`, without storing the gathered rows."""
    rows, _, *grouping = _rows("gather_dot", a, rows, mode)
    columns, _, *transposed = _rows("gather_dot", b, columns, mode)
    operands = a, rows, b, columns, *grouping, *transposed
    return run(spec.gather_dot, operands, (mode,), out, deterministic)


def _segments(
    name: str, data: Any, segments: Any, num_segments: Any, mode: str, axis: int = 0
) -> _GroupedIds:
    if not isinstance(segments, Segments):
        if num_segments is None and not _is_traced_tensor(segments):
            segments = as_indices(name, segments, holder_of(data), as_data(name, data))
        count = _count(segments, num_segments)
        has_rows = getattr(data, "ndim", 0) > 1 and not getattr(axis, "ndim", 0) and axis == 0
        offsets = _offsets_if_sorted(segments, count) if has_rows else None
        return _GroupedIds(segments, count, None, offsets)
    # Ids that passed the strict check mean the same in every mode.
    if isinstance(mode, str) and segments._mode not in ("strict", mode):
        raise ValueError(f"{name}: {mode=} differs from that of its Segments, {segments._mode!r}")
    if getattr(num_segments, "ndim", 0):  # the operator refuses it
        return _GroupedIds(segments._ids, num_segments)
    if num_segments is not None and num_segments != segments.num_segments:
        raise ValueError(f"{name}: {num_segments} segments or rows are needed, but got {segments}")
    return _GroupedIds(segments._ids, segments.num_segments, segments._order, segments._offsets)


def _offsets_if_sorted(ids: Any, count: Any) -> Any:
    """Returns the segments' offsets if the ids are many and already sorted, or else None."""
    if not _is_worth_grouping(ids, count):
        return None
    offsets = run(spec.sorted_offsets, (ids, count), ())
    return offsets if offsets[-1] >= 0 else None


def _is_worth_grouping(ids: Any, count: Any) -> bool:
    """Whether there are enough ids to repay an extra call that inspects or groups them.

    Returns False for invalid arguments, which the operator itself then refuses.
    """
    if dynamo_is_tracing():  # tested first, as Dynamo warns about the cache inside `holder_of`
        return False
    holder = holder_of(ids)
    if not isinstance(ids, holder.type) or holder.is_traced((ids,)):
        return False
    if ids.ndim != 1 or len(ids) < _MANY_IDS or holder.device(ids) != "cpu":
        return False
    is_count = isinstance(count, int | np.integer) and not isinstance(count, bool)
    return is_count and 0 < count <= len(ids) and spec.is_integer(holder.dtype_name(ids))


def _rows(name: str, table: Any, indices: Any, mode: str) -> _GroupedIds:
    if not isinstance(indices, Segments):
        return _GroupedIds(indices, None)
    return _segments(name, table, indices, next(iter(np.shape(table)), None), mode)


def _count(ids: Any, num_segments: Any) -> Any:
    if num_segments is not None:
        return num_segments
    if type(ids) is np.ndarray and 0 < ids.size < _MANY_IDS and ids.dtype.kind in "iu":
        return max(ids.item(ids.argmax()) + 1, 0)  # `max` takes five times as long to start
    # The operator refuses other types, with its own message.
    has_largest = all(ids.shape) and spec.is_integer(_dtype_name(ids))
    return max(length_from_data(ids.max(), "pass num_segments") + 1, 0) if has_largest else 0


def _is_traced_tensor(value: Any) -> bool:
    """Whether `value` is a tensor under Dynamo, which cannot trace our conversions."""
    return dynamo_is_tracing() and is_tensor(value)


def _dtype_name(array: Any) -> str:
    if _is_traced_tensor(array):
        return str(array.dtype).removeprefix("torch.")
    return holder_of(array).dtype_name(array)


def _own_vector(name: str, values: Any) -> Any:
    vector, beside = values, values if is_tensor(values) else np.empty(0)
    if not _is_traced_tensor(values):
        vector = as_indices("Segments", values, holder_of(values), beside)
    if not spec.is_integer(dtype := _dtype_name(vector)):
        raise TypeError(f"Segments: {name} must have an integer type, not {dtype}")
    if vector.ndim != 1:
        raise ValueError(f"Segments: {name} must be a vector, not of shape {tuple(vector.shape)}")
    return _copy(vector)


def _copy(array: Any) -> Any:
    return array.clone() if is_tensor(array) else array.copy()
