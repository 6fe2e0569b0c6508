"""Merges neighbouring axes into one."""

from itertools import pairwise

from tvm import tirx

from topi.tir import collect, i64, is_constant, product, substitute

from ._fuse import SameLength
from ._stages import Axis, Loops, S, Stage, change_axes, keep_axes, loads


def merge_axes(stage: S, same: SameLength) -> S:
    """Merge neighbouring axes that are contiguous in every access, to lengthen inner loops."""
    if isinstance(stage, Loops):
        return stage
    for name in ("axes", "over"):
        for outer, inner in reversed(list(pairwise(getattr(stage, name, ())))):
            inner = next(axis for axis in stage.all_axes() if axis.var.same_as(inner.var))
            if _are_contiguous(stage, outer, inner, same):
                # The inner coordinate runs past its axis, which is harmless in a flat offset.
                zero, joined = {outer.var: i64(0)}, {inner.var: outer.var}
                stage = stage.map(lambda part: substitute(part, zero | joined))  # noqa: B023
                stage = _lengthen(stage, outer, inner)
    return stage


def _lengthen(stage: S, outer: Axis, inner: Axis) -> S:
    longer = Axis(outer.var, outer.extent * inner.extent)
    stage = change_axes(
        stage, lambda axes: tuple(longer if a.var.same_as(outer.var) else a for a in axes)
    )
    return keep_axes(stage, lambda axis: not axis.var.same_as(inner.var))


def _are_contiguous(stage: Stage, outer: Axis, inner: Axis, same: SameLength) -> bool:
    parts, together = stage.parts(), 0
    for load in loads(parts):
        shape = load.source.ty.shape
        moving = [k for k, index in enumerate(load.indices) if not is_constant(index, 0)]
        for first, second in pairwise(moving):
            if load.indices[first].same_as(outer.var) and load.indices[second].same_as(inner.var):
                # An earlier merge left zeros in the axes that the inner one now spans.
                spanned = i64(product(shape[first + 1 : second + 1]))
                together += not load.source.ty.strides and same(spanned, inner.extent)
    variables = collect(parts, tirx.Var)
    return all(sum(var.same_as(a.var) for var in variables) == together for a in (outer, inner))
