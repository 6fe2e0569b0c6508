"""Converts ATen's indexing operators to takeput's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from tvm import relax, tirx

from topi import spec
from topi.spec import Dim, product
from topi.tir import i64, is_constant

from ... import _operators as ours
from ..._nodes import Node, shape_of
from .. import _tensors as tensors
from ._context import TorchGraph
from ._registry import converts

_BAG_MODES = ("sum", "mean", "max")
_TO_THE_END = 2**63 - 1


def _values(context: TorchGraph, value: Any) -> Any:
    """Casts a written value to the type of the destination, as PyTorch does."""
    return context.operand(value, context.dtype)


def _vector(context: TorchGraph, a: Node) -> Node:
    """Reshapes a 0-d tensor to a vector of one element, as PyTorch accepts either."""
    return a if a.ty.ndim else tensors.reshape(context, a, [1])


def _on_axis(a: Node, axis: int, part: Any) -> tuple[Any, ...]:
    return (*[slice(None)] * (axis % a.ty.ndim), part)


def _is_mask(part: Node | None) -> bool:
    return part is not None and tensors.dtype_of(part) in ("bool", "uint8")


def _key(context: TorchGraph, indices: Sequence[Node | None]) -> tuple[Any, ...]:
    def part(given: Node | None) -> Any:
        if given is None or not _is_mask(given):
            return slice(None) if given is None else given
        mask = tensors.cast(context, given, "bool")
        return spec.Listed(mask, context.positions(mask))

    return tuple(map(part, indices))


def _bounds(context: TorchGraph, length: Dim, start: Any, end: Any, step: Dim) -> slice | None:
    """Returns the slice, or None if it takes the whole axis."""
    if not isinstance(step, int):
        raise NotImplementedError("a slice's step must be static")
    start = None if start is None or is_constant(start, 0) else start
    if end is not None and (is_constant(end, _TO_THE_END) or context.same(end, length)):
        end = None
    return None if start is end is None and step == 1 else slice(start, end, step)


@converts("slice.Tensor")
def _slice(context: TorchGraph, a: Node, axis: int, start: Any, end: Any, step: Dim = 1) -> Node:
    part = _bounds(context, shape_of(a)[axis], start, end, step)
    return a if part is None else context.emit(ours.index(a, _on_axis(a, axis, part)))


@converts("slice_scatter")
def _assign_slice(context: TorchGraph, a: Node, source: Node, axis: int, *bounds: Any) -> Node:
    part, values = _bounds(context, shape_of(a)[axis], *bounds), _values(context, source)
    if part is None:
        return values
    return context.emit(ours.index_put(a, _on_axis(a, axis, part), values))


@converts("split_with_sizes")
def _split(context: TorchGraph, a: Node, sizes: Sequence[Dim], axis: int) -> list[Node]:
    ends = [context.simplify(sum(sizes[:k])) for k in range(len(sizes) + 1)]
    context.require_equal(ends[-1], shape_of(a)[axis], "the parts add up to {}, not {}")
    return [_slice(context, a, axis, *ends[k : k + 2]) for k in range(len(sizes))]


@converts("select.int")
def _select(context: TorchGraph, a: Node, axis: int, at: Dim) -> Node:
    return context.emit(ours.index(a, _on_axis(a, axis, at)))


@converts("select_scatter")
def _assign_selected(context: TorchGraph, a: Node, source: Node, axis: int, at: Dim) -> Node:
    return context.emit(ours.index_put(a, _on_axis(a, axis, at), _values(context, source)))


@converts("index.Tensor")
def _index(context: TorchGraph, a: Node, indices: Sequence[Node | None]) -> Node:
    return context.emit(ours.index(a, _key(context, indices)))


@converts("index_put")
def _index_put(
    context: TorchGraph, a: Node, indices: Sequence[Node | None], values: Node, accumulate: bool
) -> Node:
    given = [part for part in indices if part is not None]
    is_one_value = spec.is_one(product(shape_of(values)))
    if is_one_value and len(given) == 1 and tensors.dtype_of(given[0]) == "bool":
        key = tuple(slice(None) if x is None else x for x in indices)  # no need to count the mask
    else:
        key = _key(context, indices)
    return context.emit(ours.index_put(a, key, _values(context, values), accumulate))


@converts("take")
def _take(context: TorchGraph, a: Node, indices: Node) -> Node:
    return context.emit(ours.take(a, indices, None, "raise"))


@converts("put")
def _put(context: TorchGraph, a: Node, indices: Node, values: Node, accumulate: bool) -> Node:
    return context.emit(ours.put(a, indices, values, accumulate))


@converts("embedding")
def _embedding(context: TorchGraph, table: Node, indices: Node, padding: int) -> Node:
    """Ignores `padding`, which affects only the gradient."""
    if table in context.quantized:
        return context.emit(context.quantized[table].take(indices, context.mode))
    return context.emit(ours.take(table, indices, 0, context.mode))


@converts("index_select")
def _index_select(context: TorchGraph, a: Node, axis: int, indices: Node) -> Node:
    lined = tensors.reshape(context, indices, [product(shape_of(indices))] if a.ty.ndim else [])
    return context.emit(ours.take(a, lined, axis, context.mode))


@converts("gather")
def _gather(context: TorchGraph, a: Node, axis: int, indices: Node) -> Node:
    call = ours.gather_elements(_vector(context, a), _vector(context, indices), axis, context.mode)
    return tensors.reshape(context, context.emit(call), shape_of(indices))


@converts("take_along_dim")
def _take_along_dim(context: TorchGraph, a: Node, indices: Node, axis: int | None) -> Node:
    """PyTorch counts a negative index from the end only if it is given an axis."""
    if axis is not None:
        return context.emit(ours.take_along_axis(a, indices, axis))
    lined = tensors.reshape(context, indices, [product(shape_of(indices))])
    return context.emit(ours.take(a, lined, None, context.mode))


@converts("scatter.src scatter.value scatter.reduce scatter.value_reduce scatter_reduce.two")
def _scatter(
    context: TorchGraph,
    a: Node,
    axis: int,
    indices: Node,
    source: Any,
    *,
    reduce: str = "update",
    include_self: bool = True,
) -> Node:
    if tensors.is_empty(shape_of(indices)):
        return a
    call = ours.scatter_elements(
        _vector(context, a),
        _vector(context, indices),
        _values(context, source),
        axis,
        "mul" if reduce == "multiply" else reduce,
        context.mode,
        include_self=include_self,
    )
    return tensors.reshape(context, context.emit(call), shape_of(a))


converts("scatter_add")(partial(_scatter, reduce="add"))


@converts("index_add")
def _index_add(context: TorchGraph, a: Node, *selection: Any, alpha: Any) -> Node:
    factor = 1 if isinstance(alpha, int | float) and alpha == 1 else _values(context, alpha)
    return context.emit(ours.index_add(a, *selection, factor, context.mode))


@converts("index_copy")
def _index_copy(context: TorchGraph, a: Node, axis: int, index: Node, source: Node) -> Node:
    return context.emit(ours.index_copy(a, axis, index, source, context.mode))


@converts("index_reduce")
def _index_reduce(context: TorchGraph, *arguments: Any, include_self: bool) -> Node:
    return context.emit(ours.index_reduce(*arguments, include_self, context.mode))


@converts("index_fill.int_Scalar index_fill.int_Tensor")
def _index_fill(context: TorchGraph, a: Node, axis: int, index: Node, value: Any) -> Node:
    return context.emit(ours.index_fill(a, axis, index, _values(context, value)))


@converts("nonzero")
def _nonzero(context: TorchGraph, a: Node) -> Node:
    return tensors.nonzero(context, tensors.cast(context, a, "bool"), 1)


def _masked(context: TorchGraph, a: Node, mask: Node) -> tuple[Node, Node]:
    """Returns `a` broadcast with `mask`, and the flat positions that the mask selects."""
    _, shape = context.aligned([a, mask])
    positions = context.positions(tensors.broadcast_to(context, mask, shape))
    return tensors.broadcast_to(context, a, shape), positions


@converts("masked_select")
def _masked_select(context: TorchGraph, a: Node, mask: Node) -> Node:
    return context.emit(ours.take(*_masked(context, a, mask), None, "clip"))


@converts("masked_scatter")
def _masked_scatter(context: TorchGraph, a: Node, mask: Node, source: Node) -> Node:
    whole, positions = _masked(context, a, mask)
    (count,), supply = shape_of(positions), product(shape_of(source))
    problem = "the mask selects {} elements, but the source has {}"
    context.require(i64(count) <= i64(supply), problem, count, supply)
    values = context.emit(ours.take(source, tensors.arange(context, [count]), None, "clip"))
    return context.emit(ours.put(whole, positions, values, False, "clip"))


@converts("repeat_interleave.Tensor")
def _repeat_interleave(context: TorchGraph, counts: Node, *, output_size: Dim | None) -> Node:
    """Returns each position in `counts`, repeated as many times as its count."""
    wide = tensors.cast(context, counts, "int64")
    is_negative = tensors.apply(context, "signbit", wide)
    has_negative = tensors.item(context, tensors.folded(context, "max", is_negative, [0]))
    context.require(tirx.Not(has_negative), "a count is negative")
    total = tensors.item(context, tensors.reduce(context, "sum", wide, [0]), is_length=True)
    if output_size is not None:
        context.require_equal(total, output_size, "the counts add up to {}, not {}")
    steps = tensors.arange(context, [total if output_size is None else output_size])
    found = tensors.search_sorted(context, context.emit(relax.op.cumsum(wide, 0)), steps, True)
    return tensors.cast(context, found, context.dtype)


@converts("embedding_bag.padding_idx _embedding_bag _embedding_bag_forward_only")
def _embedding_bag(
    context: TorchGraph, table: Node, indices: Node, offsets: Node, *options: Any
) -> list[Node | None]:
    """Returns the bags, and None for the three results that only the gradient needs."""
    _, mode, _, weights, include_last_offset, padding = options
    if padding is not None and padding < 0 and "padding_idx" not in str(context.node.target):
        padding = None  # only the public operator counts from the end
    stored = context.quantized.get(table)
    bags = stored.bags if stored else partial(ours.embedding_bag, table)
    named = {"padding_idx": padding, "include_last_offset": include_last_offset}
    call = bags(indices, offsets, _BAG_MODES[mode], weights, context.mode, **named)
    return [context.emit(call), None, None, None]
