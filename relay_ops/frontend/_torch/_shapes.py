"""Operators that make tensors, or only move their elements."""

from collections.abc import Sequence
from typing import Any

from tvm import tirx

from topi.spec import Dim, is_float, is_one
from topi.tir import Coords, i64, is_constant

from ... import _operators as ours
from ..._kernels import Pattern
from ..._nodes import Node, shape_of
from .. import _tensors as tensors
from ._context import TorchGraph
from ._private import is_contiguous_or_false
from ._registry import converts
from ._symbols import expression_of


@converts("alias clone detach lift_fresh lift_fresh_copy _to_copy")
def _same(context: TorchGraph, a: Node) -> Node:
    return tensors.cast(context, a, context.dtype)


@converts("copy")
def _copy(context: TorchGraph, a: Node, source: Any) -> Node:
    values = context.operand(source, context.dtype)
    if (extra := values.ty.ndim - a.ty.ndim) > 0:
        values = tensors.reshape(context, values, shape_of(values)[extra:])
    return tensors.broadcast_to(context, values, shape_of(a))


@converts("full")
def _full(context: TorchGraph, shape: Sequence[Dim], number: Any) -> Node:
    return tensors.full(context, shape, number, context.dtype)


@converts("full_like fill.Scalar")
def _full_like(context: TorchGraph, a: Node, number: Any) -> Node:
    return _full(context, shape_of(a), number)


@converts("empty.memory_format empty_strided empty_permuted")
def _empty(context: TorchGraph, shape: Sequence[Dim], order: Any = None) -> Node:
    return _full(context, shape, 0)


@converts("scalar_tensor")
def _scalar_tensor(context: TorchGraph, number: Any) -> Node:
    return context.operand(number, context.dtype)


@converts("arange.start_step")
def _arange(context: TorchGraph, start: Any, end: Any, step: Any) -> Node:
    """Ignores `end`, and takes the length from PyTorch's record of the result."""
    if not isinstance(count := context.shape[0], int):
        context.require(i64(count) >= 0, "the range has {} elements", count)
    result = tensors.arange(context, [count])
    wide = "float64" if is_float(context.dtype) else "int64"
    for name, number, neutral in ("multiply", step, 1), ("add", start, 0):
        if not isinstance(number, int | float) or number != neutral:
            operands = (context.operand(x, wide) for x in (result, number))
            result = tensors.apply(context, name, *operands)
    return tensors.cast(context, result, context.dtype)


def _with_inferred(context: TorchGraph, shape: Sequence[Dim]) -> list[Dim]:
    """Returns `shape`, with each -1 replaced by the length that PyTorch recorded."""
    pairs = zip(shape, context.recorded.shape, strict=True)
    return [context.length(expression_of(y)) if is_constant(x, -1) else x for x, y in pairs]


@converts("view")
def _view(context: TorchGraph, a: Node, shape: Sequence[Dim]) -> Node:
    return tensors.reshape(context, a, _with_inferred(context, shape))


@converts("expand")
def _expand(context: TorchGraph, a: Node, shape: Sequence[Dim]) -> Node:
    return tensors.broadcast_to(context, a, _with_inferred(context, shape))


@converts("unsqueeze")
def _unsqueeze(context: TorchGraph, a: Node, axis: int) -> Node:
    shape, at = shape_of(a), axis % (a.ty.ndim + 1)
    return tensors.reshape(context, a, [*shape[:at], 1, *shape[at:]])


@converts("squeeze.dims")
def _squeeze(context: TorchGraph, a: Node, axes: Sequence[int]) -> Node:
    shape = shape_of(a)
    listed = {axis % len(shape) for axis in axes} if shape else set()
    for axis in listed:
        if not isinstance(shape[axis], int):
            problem = f"axis {axis} has length 1, so the result would have another rank"
            context.require(i64(shape[axis]) != 1, problem)
    kept = [dim for axis, dim in enumerate(shape) if axis not in listed or not is_one(dim)]
    return tensors.reshape(context, a, kept)


converts("permute")(tensors.permute)


@converts("cat")
def _concatenate(context: TorchGraph, parts: Sequence[Node], axis: int) -> Node:
    rank = context.recorded.ndim  # an empty vector may stand beside tensors of any rank
    typed = [tensors.cast(context, x, context.dtype) for x in parts if x.ty.ndim == rank]
    return tensors.concat(context, typed, axis % rank)


@converts("repeat")
def _repeat(context: TorchGraph, a: Node, counts: Sequence[Dim]) -> Node:
    own = (1,) * (len(counts) - a.ty.ndim) + shape_of(a)
    lined = tensors.reshape(context, a, [x for dim in own for x in (1, dim)])
    pairs = list(zip(counts, own, strict=True))
    tiled = tensors.broadcast_to(context, lined, [dim for pair in pairs for dim in pair])
    return tensors.reshape(context, tiled, context.shape)


@converts("flip")
def _flip(context: TorchGraph, a: Node, axes: Sequence[int]) -> Node:
    flipped = {axis % max(a.ty.ndim, 1) for axis in axes}
    key = tuple(slice(None, None, -1 if axis in flipped else None) for axis in range(a.ty.ndim))
    return context.emit(ours.index(a, key)) if key else a


@converts("constant_pad_nd")
def _pad(context: TorchGraph, a: Node, widths: Sequence[Dim], number: Any) -> Node:
    pairs = list(zip(widths[::2], widths[1::2], strict=True))
    return tensors.pad(context, a, [(0, 0)] * (a.ty.ndim - len(pairs)) + pairs[::-1], number)


@converts("unfold")
def _unfold(context: TorchGraph, a: Node, axis: int, size: Dim, step: Dim) -> Node:
    if not a.ty.ndim:
        return tensors.reshape(context, a, [size])
    return tensors.windows(context, a, axis % a.ty.ndim, size, step)


@converts("diagonal")
def _diagonal(context: TorchGraph, a: Node, offset: int, first: int, second: int) -> Node:
    shape = shape_of(a)
    starts = {first % len(shape): max(-offset, 0), second % len(shape): max(offset, 0)}
    room = [i64(shape[axis]) - start for axis, start in starts.items()]
    count = context.simplify(tirx.max(tirx.min(*room), 0))

    def source(coords: Coords) -> Coords:
        rest = iter(coords)
        return [coords[-1] + starts[k] if k in starts else next(rest) for k in range(len(shape))]

    kept = [dim for axis, dim in enumerate(shape) if axis not in starts]
    return tensors.remap(context, "diagonal", a, [*kept, count], source)


@converts("as_strided")
def _as_strided(
    context: TorchGraph, a: Node, shape: Sequence[Dim], strides: Sequence[Dim], offset: Dim | None
) -> Node:
    """Gathers from `a`, which must be contiguous at offset 0, since the graph has no storages."""
    stored = context.node.args[0].meta["val"]
    is_offset = expression_of(stored.storage_offset()) != 0
    if is_offset or not is_contiguous_or_false(stored):
        raise NotImplementedError("the tensor is a view of other storage")

    start = 0 if offset is None else offset

    def flat(coords: Coords) -> Any:
        return sum((x * i64(step) for x, step in zip(coords, strides, strict=True)), i64(start))

    positions = context.compute(shape, flat, "strided", Pattern.BROADCAST)
    return context.emit(ours.take(a, positions, None, "strict"))
