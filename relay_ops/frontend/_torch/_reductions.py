"""Reductions, scans and sorts."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import relax

from topi.spec import Dim, product

from ..._nodes import Node, shape_of
from ..._scans import kth, top
from .. import _tensors as tensors
from ._context import TorchGraph
from ._registry import converts

Axes = Sequence[int] | int | None


def _axes(a: Node, dims: Axes) -> list[int]:
    """Returns the sorted axes: all for None or an empty list, and none for a 0-d tensor."""
    listed = [dims] if isinstance(dims, int) else dims or range(a.ty.ndim)
    return sorted(axis % a.ty.ndim for axis in listed) if a.ty.ndim else []


def _kept(context: TorchGraph, result: Node, a: Node, axes: Sequence[int], keepdim: bool) -> Node:
    shape = [1 if axis in axes else dim for axis, dim in enumerate(shape_of(a))]
    return tensors.reshape(context, result, shape) if keepdim else result


def _total(
    kind: str, context: TorchGraph, a: Node, dims: Axes = None, keepdim: bool = False
) -> Node:
    axes, typed = _axes(a, dims), tensors.cast(context, a, context.dtype)
    if kind == "mean":
        return _kept(context, tensors.mean(context, typed, axes), a, axes, keepdim)
    return _kept(context, tensors.reduce(context, kind, typed, axes), a, axes, keepdim)


def _extreme(
    kind: str, context: TorchGraph, a: Node, dims: Axes = None, keep: bool = False
) -> Node:
    tensors.require_members(context, a, axes := _axes(a, dims))
    return _kept(context, tensors.folded(context, kind, a, axes), a, axes, keep)


def _position(kind: str, context: TorchGraph, a: Node, axis: int | None, keepdim: bool) -> Node:
    tensors.require_members(context, a, axes := _axes(a, axis))
    if axis is None or not axes:
        found = tensors.arg_extreme(context, kind, _flat(context, a), 0)
    else:
        found = tensors.arg_extreme(context, kind, a, axes[0])
    return _kept(context, found, a, axes, keepdim)


def _with_position(kind: str, context: TorchGraph, a: Node, axis: int, keepdim: bool) -> list[Node]:
    return [find(kind, context, a, axis, keepdim) for find in (_extreme, _position)]


converts("sum.dim_IntList")(partial(_total, "sum"))
converts("mean mean.dim")(partial(_total, "mean"))
converts("prod prod.dim_int")(partial(_total, "prod"))
for _kind in ("max", "min"):
    converts(f"{_kind} a{_kind}")(partial(_extreme, _kind))
    converts(f"arg{_kind}")(partial(_position, _kind))
    converts(f"{_kind}.dim")(partial(_with_position, _kind))


def _flat(context: TorchGraph, a: Node) -> Node:
    return tensors.reshape(context, a, [context.simplify(product(shape_of(a)))])


@converts("any any.dim any.dims")
def _any(context: TorchGraph, a: Node, dims: Axes = None, keepdim: bool = False) -> Node:
    axes = [] if isinstance(dims, Sequence) and not dims else _axes(a, dims)
    found = tensors.folded(context, "max", tensors.cast(context, a, "bool"), axes)
    return tensors.cast(context, _kept(context, found, a, axes, keepdim), context.dtype)


def _along(function: Any, context: TorchGraph, a: Node, axis: int) -> Node:
    """Applies a shape-preserving Relax operator along one axis, in a wide type."""
    typed = tensors.cast(context, a, context.dtype)
    wide = tensors.cast(context, typed, tensors.wide_type(context.dtype))
    lined = wide if a.ty.ndim else _flat(context, wide)
    result = tensors.reshape(context, context.emit(function(lined, axis)), shape_of(a))
    return tensors.cast(context, result, context.dtype)


converts("cumsum")(partial(_along, relax.op.cumsum))
converts("cumprod")(partial(_along, relax.op.cumprod))
converts("_softmax")(partial(_along, relax.op.nn.softmax))
converts("_log_softmax")(partial(_along, relax.op.nn.log_softmax))


def _ordered(context: TorchGraph, a: Node, axis: int, down: bool, count: Dim | None) -> list[Node]:
    if not a.ty.ndim:
        return [a, tensors.scalar(context, 0, "int64")]
    if tensors.is_empty(shape := context.shape):
        return [tensors.full(context, shape, 0, x) for x in (context.dtype, "int64")]
    return list(top(context.builder, a, axis, down, shape_of(a)[axis] if count is None else count))


@converts("sort sort.stable")
def _sort(context: TorchGraph, a: Node, *, dim: int, descending: bool, stable: Any = None) -> Any:
    """Sorts stably, whatever `stable` is."""
    return _ordered(context, a, dim, descending, None)


@converts("topk")
def _topk(context: TorchGraph, a: Node, k: Dim, axis: int, largest: bool, in_order: bool) -> Any:
    """Returns sorted results, whatever `in_order` is."""
    return _ordered(context, a, axis, largest, k)


@converts("kthvalue")
def _kthvalue(context: TorchGraph, a: Node, k: Dim, axis: int, keepdim: bool) -> list[Node]:
    """Returns the k-th smallest value and its position. Ties are broken as in a stable sort."""
    found = kth(context.builder, a if a.ty.ndim else _flat(context, a), axis, k)
    return [tensors.reshape(context, x, context.shape) for x in found]


@converts("searchsorted.Tensor")
def _search(context: TorchGraph, ordered: Node, a: Node, *, right: bool, side: str | None) -> Node:
    found = tensors.search_sorted(context, ordered, a, right or side == "right")
    return tensors.cast(context, found, context.dtype)
