"""Decomposes some of ATen's operators into simpler ones, which a region can fuse."""

from collections.abc import Callable, Container, Sequence
from itertools import accumulate, pairwise
from operator import getitem
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.fx.experimental.proxy_tensor import make_fx

from ._ops import is_view, packet_of
from ._shapes import (
    FLOATS,
    Size,
    as_size,
    computed_in,
    dtype_of,
    is_contiguous,
    is_dense,
    shape_of,
    tensor_of,
)

aten = torch.ops.aten


def decompose(graph: Graph, edge_counts: Container[Size]) -> None:
    """Decomposes splits, and the other operators in `_SIMPLER` if they have a row for each edge.

    Elsewhere PyTorch's own kernel is as good.
    """
    for node in list(graph.nodes):
        if (simpler := _SIMPLER.get(packet_of(node))) is None:
            continue
        source = node.all_input_nodes[0]
        is_plain = is_dense(source) and dtype_of(source) in FLOATS and len(shape_of(source)) > 0
        if is_plain and (shape_of(source)[0] in edge_counts or simpler is _split):
            _replace(node, simpler)


def _replace(node: Node, simpler: Callable[..., Any]) -> None:
    """Replaces a node by the trace of `simpler`.

    The node stays if `simpler` returns None, or results of another shape, type or layout.
    """
    inputs, graph = node.all_input_nodes, node.graph
    if any(tensor_of(x) is None for x in inputs):
        return

    def call(*values: Tensor) -> Any:
        given = dict(zip(inputs, values, strict=True))
        arguments, named = torch.fx.map_arg((node.args, node.kwargs), given.__getitem__)
        return simpler(*arguments, **named)

    with torch.no_grad(), tensor_of(inputs[0]).fake_mode:
        traced = make_fx(call)(*(tensor_of(x).detach() for x in inputs)).graph
    results = traced.output_node().args[0]
    if results is None:
        return
    is_list = isinstance(results, Sequence)
    if is_list and any(x.target is not getitem for x in node.users):
        return
    olds = {x: results[x.args[1]] for x in node.users} if is_list else {node: results}
    if not all(_is_alike(old, new) for old, new in olds.items() if old.users):
        return
    copies = dict(zip(traced.find_nodes(op="placeholder"), inputs, strict=True))
    with graph.inserting_before(node):
        graph.graph_copy(traced, copies)
    for copy in set(copies.values()) - set(inputs):
        copy.meta |= {key: x for key, x in node.meta.items() if key == "partitioner_tag"}
    for old, new in olds.items():
        if old.users:
            old.replace_all_uses_with(copies[new])


def _is_alike(old: Node, new: Node | None) -> bool:
    if new is None or (shape_of(old), dtype_of(old)) != (shape_of(new), dtype_of(new)):
        return False
    # Autograd treats a view from a multi-output operator differently from a single view.
    is_returned_view = is_view(new) and any(x.op == "output" for x in old.users)
    return is_contiguous(old) == is_contiguous(new) and not is_returned_view


def _fixed_length(length: int) -> int:
    """Returns a length as an int, or 0 if it is symbolic."""
    return int(size) if (size := as_size(length)).is_number else 0


def _split(x: Tensor, sizes: int | list[int], axis: int = 0) -> list[Tensor] | None:
    if axis % x.ndim == 0 or not (length := _fixed_length(x.shape[axis])):
        return None
    ends = range(sizes, length + sizes, sizes) if isinstance(sizes, int) else accumulate(sizes)
    return [aten.slice(x, axis, *bounds) for bounds in pairwise([0, *ends])]


def _stack(parts: list[Tensor], axis: int = 0) -> Tensor:
    return torch.cat([x.unsqueeze(axis) for x in parts], axis)


def _slice_backward(
    x: Tensor, shape: list[int], axis: int, start: int, end: int, step: int = 1
) -> Tensor | None:
    if axis % x.ndim == 0 or step != 1 or not (length := _fixed_length(shape[axis])):
        return None
    first, last, _ = slice(start, end).indices(length)
    before, after = (
        [x.new_zeros(*shape[: axis % x.ndim], n, *shape[axis % x.ndim + 1 :])] if n else []
        for n in (first, length - last)
    )
    return torch.cat([*before, x, *after], axis)


def _select_backward(x: Tensor, shape: list[int], axis: int, place: int) -> Tensor | None:
    return _slice_backward(x.unsqueeze(axis), shape, axis, place, place + 1 or None)  # type: ignore[arg-type]


def _widened(*tensors: Tensor | None) -> list[Any]:
    return [None if x is None else x.to(computed_in(x.dtype)) for x in tensors]


def _softmax(x: Tensor, axis: int, _: bool) -> Tensor | None:
    (wide,) = _widened(x)
    powers = (wide - wide.amax(axis, True)).exp()
    return (powers / powers.sum(axis, True)).to(x.dtype) if axis % x.ndim else None


def _softmax_backward(grad: Tensor, y: Tensor, axis: int, dtype: torch.dtype) -> Tensor | None:
    grad, y = _widened(grad, y)
    return ((grad - (grad * y).sum(axis, True)) * y).to(dtype) if axis % y.ndim else None


def _layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Sequence[Tensor]:
    axes, (wide, weight, bias) = list(range(-len(shape), 0)), _widened(x, weight, bias)
    mean = wide.mean(axes, True)
    centred = wide - mean
    scale = (centred.square().mean(axes, True) + eps).rsqrt()
    y = centred * scale if weight is None else centred * scale * weight
    return (y if bias is None else y + bias).to(x.dtype), mean, scale


def _layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    _: list[bool],
) -> Sequence[Tensor] | None:
    axes, rows = list(range(-len(shape), 0)), list(range(x.ndim - len(shape)))
    if not rows:
        return None
    wide, normal, mean, scale, factor = _widened(grad, x, mean, scale, weight)
    normal, scaled = (normal - mean) * scale, wide if factor is None else wide * factor
    of_x = (scaled - scaled.mean(axes, True) - normal * (scaled * normal).mean(axes, True)) * scale
    totals = ((wide * normal).sum(rows), weight), (wide.sum(rows), bias)
    return of_x.to(x.dtype), *(
        total.to((x if like is None else like).dtype) for total, like in totals
    )


_SIMPLER: dict[Any, Callable[..., Any]] = {
    aten.split: _split,
    aten.split_with_sizes: _split,
    aten.unbind: lambda x, axis=0: (
        [x.select(axis, k) for k in range(_fixed_length(x.shape[axis]))]
        if axis % x.ndim and _fixed_length(x.shape[axis])
        else None
    ),
    aten.stack: _stack,
    aten.slice_backward: _slice_backward,
    aten.select_backward: _select_backward,
    aten._softmax: _softmax,
    aten._softmax_backward_data: _softmax_backward,
    aten.native_layer_norm: _layer_norm,
    aten.native_layer_norm_backward: _layer_norm_backward,
}
