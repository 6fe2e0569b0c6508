"""Operators written as expressions, which supply their definitions, derivatives and vmap rules."""

from collections.abc import Iterable, Mapping
from typing import Any

from ._checks import Checks
from ._operator import Data, Indices, Length, Operator, OptionalIndices, OptionalValues, Values
from ._segments import GatherDot, GatherReduce, Softmax, gather_reduce, segment_softmax
from ._tensors import Shape, Tensor, accumulator
from .expressions import Nests, expression


@Operator
def softmax_change(
    check: Checks,
    shares: Data,
    change: Values,
    segments: Indices,
    num_segments: Length,
    axis: int = 0,
    mode: str = "strict",
    order: OptionalIndices = None,
    offsets: OptionalIndices = None,
) -> Nests:
    """The derivative of a softmax whose result is `shares`, in forward and reverse mode alike.

    It is `shares * (change - segment_reduce(shares * change)[segments])`.
    """
    plan = segment_softmax.describe(
        check, shares, segments, num_segments, axis, mode, order, offsets
    )
    shape = check.values("change", change, shares.dtype)
    check.same_shapes(shape, shares.shape, f"change {shape} must match shares {shares.shape}")
    assert isinstance(plan, Softmax)
    peaks, wide = plan.peaks, accumulator(shares.dtype)
    member = [f"i{k}" for k in range(len(shares.shape))]
    segment = [f"ids[{x}]" if k == peaks.axis else x for k, x in enumerate(member)]
    at, mean = f"[{', '.join(member)}]", f"mean[{', '.join(segment)}]"
    operands: dict[str, Any] = {"share": shares, "change": change, "ids": segments}
    operands |= {"mean.like": _like(peaks.data.shape, wide), "y.like": _like(shape, shares.dtype)}
    lines = (
        f"{mean} += share{at} * change{at}",
        _if_kept(mode, f"y{at} = share{at} * (change{at} - {mean})", mean),
    )
    return _loops(check, lines, mode, operands | {"ids.order": order, "ids.offsets": offsets})


@Operator
def winner_sums(
    check: Checks,
    table: Data,
    sources: Indices,
    segments: Indices,
    weights: OptionalValues,
    peaks: Values,
    by_segment: OptionalValues = None,
    by_source: OptionalValues = None,
    by_edge: OptionalValues = None,
    order: OptionalIndices = None,
    offsets: OptionalIndices = None,
    keep: str = "segments",
    mode: str = "strict",
) -> Nests:
    """The derivatives of a max or min `gather_reduce` whose result is `peaks`.

    Sums `by_segment[segments] * by_source[sources] * by_edge` where `table[sources] * weights`
    equals `peaks[segments]`, into one row for each of `keep`: the segments or the sources, which
    `order` and `offsets` must group, or the edges. A factor that is left out is 1.
    """
    assert isinstance(peaks, Tensor)
    count = peaks.shape[0]
    edges = gather_reduce.describe(check, table, sources, segments, count, "max", weights, mode)
    assert isinstance(edges, GatherReduce)
    likes = {"segments": edges.data, "sources": table} | ({"edges": weights} if weights else {})
    given = {"segments": by_segment, "sources": by_source, "edges": by_edge}
    factors = {name: factor for name, factor in given.items() if factor is not None}
    for name, factor in (("segments", peaks), *factors.items()):
        if name not in likes:
            raise check.error(ValueError, "by_edge needs weights, whose shape it has")
        shape, wanted = check.values(name, factor, table.dtype), likes[name].shape
        check.same_shapes(shape, wanted, f"{shape} is not the shape of the {name}, {wanted}")
    keep = check.choice("keep", keep, list(likes))
    if keep != "edges" and offsets is None:
        raise check.error(ValueError, f"offsets must group the {keep}")
    rows = {"segments": "segments[e]", "sources": "sources[e]", "edges": "e"}

    def element(name: str, end: str) -> str:
        columns = (f"i{k}" for k in range(1, len(likes[end].shape)))
        return f"{name}[{', '.join([rows[end], *columns])}]"

    row, peak = element("table", "sources"), element("peaks", "segments")
    message = f"{row} * {element('weights', 'edges')}" if weights else row
    product = " * ".join(element(f"by_{end}", end) for end in factors) or "1"
    line = f"{element('y', keep)} += where({message} == {peak}, {product}, 0)"
    operands: dict[str, Any] = {
        "table": table,
        "sources": sources,
        "segments": segments,
        "weights": weights,
    }
    operands |= {"peaks": peaks, "y.like": _like(likes[keep].shape, table.dtype)}
    operands |= {f"by_{end}": factor for end, factor in factors.items()}
    operands |= {f"{keep}.order": order, f"{keep}.offsets": offsets} if keep != "edges" else {}
    return _loops(check, [_if_kept(mode, line, row, peak)], mode, operands)


def dot_as_loops(check: Checks, plan: GatherDot) -> Nests:
    *heads, column = (f"i{k}" for k in range(1, len(plan.a.shape)))
    left, right = (
        f"{x}[{', '.join([f'{ids}[e]', *heads, column])}]"
        for x, ids in (("a", "rows"), ("b", "columns"))
    )
    line = _if_kept(plan.mode, f"y[{', '.join(['e', *heads])}] += {left} * {right}", left, right)
    operands = {"a": plan.a, "rows": plan.rows, "b": plan.b, "columns": plan.columns}
    return _loops(
        check, [line], plan.mode, operands | {"y.like": _like(plan.shape[:-1], plan.dtype)}
    )


def _loops(check: Checks, lines: Iterable[str], mode: str, operands: Mapping[str, Any]) -> Nests:
    given = {name: x for name, x in operands.items() if x is not None}
    first, *others = given.values()
    plan = expression.describe(check, first, others, "\n".join(lines), " ".join(given), mode)
    assert isinstance(plan, Nests)
    return plan


def _like(shape: Shape, dtype: str) -> Tensor:
    return Tensor((*shape, 0), dtype)


def _if_kept(mode: str, line: str, *elements: str) -> str:
    """Under `fill`, guards `line` so that it runs only where all `elements` are in range.

    These operators drop such a member, whereas a plain expression would read 0.
    """
    guard = " and ".join(f"exists({x})" for x in elements)
    return f"if {guard}: {line}" if mode == "fill" else line
