"""Reads ATen's gathers and scatters of whole rows, however they are spelt."""

from collections.abc import Callable
from math import inf, prod
from typing import Any

import torch
from torch.fx import Node

from .._private import is_mutating
from ._row_ops import (
    RESHAPES,
    DeclinedError,
    Index,
    Kind,
    Reader,
    RowOp,
    broadcast,
    dense_op,
    is_aligned,
    packet_of,
    require,
    require_broadcast,
    require_plain,
)
from ._shapes import FLOATS, Size, dtype_of, is_contiguous, shape_of, tensor_of
from ._terms import Row, computed_in

aten = torch.ops.aten
_COMBINERS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}
_IDENTITIES = {"add": 0, "mul": 1, "max": -inf, "min": inf}
_INDEXING_WORDS = "index", "gather", "scatter", "embedding", "take", "put", "segment"


def is_indexing(node: Node) -> bool:
    name = getattr(packet_of(node), "__name__", "")
    return any(word in name.split("_") for word in _INDEXING_WORDS)


def read_graph(graph: torch.fx.Graph) -> tuple[dict[Node, RowOp], dict[Node, str]]:
    """The nodes that a kernel can compute, and why it cannot compute the others."""
    ops, declined = {}, {}
    writes = any(packet_of(node) and is_mutating(node.target) for node in graph.nodes)
    for node in graph.nodes:
        try:
            require(not writes, "the graph has an operator that writes in place")
            ops[node] = _indexing_op(node) if packet_of(node) in _READERS else dense_op(node)
        except DeclinedError as reason:
            declined[node] = str(reason)
    return ops, declined


def _indexing_op(node: Node) -> RowOp:
    require_plain(node)
    require(dtype_of(node) in FLOATS and shape_of(node), "it gives no rows of floats")
    require(is_contiguous(node), "its result is not contiguous")
    return _READERS[packet_of(node)](node, *node.args, **node.kwargs)


def _require_first_axis(node: Node, axis: int) -> None:
    require(axis % len(shape_of(node)) == 0, f"it indexes axis {axis}, not the first")


def _vector(index: Node) -> Node:
    require(len(shape_of(index)) == 1, "its index is not a vector")
    require(dtype_of(index) in (torch.int32, torch.int64), "its index is a mask")
    return index


def _only_vector(key: list[Node | None]) -> Node:
    require(key[0] is not None and not any(key[1:]), "it indexes another axis than the first")
    return _vector(key[0])


def _along_rows(index: Node, table: Node) -> list[Node]:
    """The views that repeat a vector along each row to make `index`, and then that vector."""
    shape = shape_of(index)
    require(shape[1:] == shape_of(table)[1:], "it indexes parts of rows")
    chain = [index]
    while packet_of(chain[-1]) in (*RESHAPES, aten.expand):
        source = chain[-1].all_input_nodes[0]
        changes_rank = len(shape_of(source)) != len(shape_of(chain[-1]))
        if shape_of(source)[:1] != shape[:1] or dtype_of(source) != dtype_of(index):
            break
        if changes_rank and packet_of(chain[-1]) is aten.expand:
            break
        chain.append(source)
    require(prod(shape_of(chain[-1])[1:]) == 1, "each element has an index of its own")
    return chain


def _gather(table: Node, *chain: Node, wraps: bool = False) -> RowOp:
    index = Index(chain[-1], shape_of(table)[0], wraps)
    return RowOp(
        Kind.GATHER,
        shape_of(index.vector)[0],
        lambda reader: reader.gathered(table, index),
        whole=(table,),
        index=index,
        index_views=chain[:-1],
    )


def _scatter(
    node: Node,
    base: Node | None,
    values: Node,
    *chain: Node,
    reduce: str = "sum",
    include_self: bool = True,
    alpha: float = 1,
    wraps: bool = False,
) -> RowOp:
    (limit, *row), dtype, combiner = shape_of(node), dtype_of(node), _COMBINERS[reduce]
    shape: tuple[Size, ...] = (shape_of(chain[-1])[0], *row)
    require(tensor_of(values) is not None and not isinstance(alpha, Node), "it takes a number")
    require(dtype_of(values) == dtype, "its values have another type")
    # Only index_put, the one that wraps, broadcasts its values.
    fits = len(shape_of(values)) <= len(shape) if wraps else shape_of(values) == shape
    require(fits, "its values are not known to match its index")
    require_broadcast(values, shape)

    def build(reader: Reader) -> Row:
        update = broadcast(reader.updates(), values, shape).widened()
        if alpha != 1:
            update *= reader.terms.constant(alpha, dtype, shape[1:]).widened()
        before = reader.row(base).widened() if base else update.like(0)
        initial = before if include_self else update.like(_IDENTITIES[combiner])
        total = reader.terms.add("scatter", update.dtype, shape[1:], [initial, update], combiner)
        if reduce == "mean" or not include_self:
            count = reader.terms.add("count", computed_in(dtype), shape[1:])
            total = total / (count + include_self) if reduce == "mean" else total
            total = total.where(count < 1, before)
        return total.to(dtype)

    return RowOp(
        Kind.SCATTER,
        shape[0],
        build,
        rows=(base,) if base else (),
        whole=() if is_aligned(values, shape) else (values,),
        updates=(values,) if is_aligned(values, shape) else (),
        index=Index(chain[-1], limit, wraps),
        index_views=chain[:-1],
    )


def _index_select(node: Node, table: Node, axis: int, index: Node) -> RowOp:
    _require_first_axis(node, axis)
    require(shape_of(table), "it indexes a scalar")
    return _gather(table, _vector(index))


def _gather_elements(node: Node, table: Node, axis: int, index: Node, **_: bool) -> RowOp:
    _require_first_axis(node, axis)
    require(shape_of(table), "it indexes a scalar")
    return _gather(table, *_along_rows(index, table))


def _index_add(
    node: Node, base: Node, axis: int, index: Node, values: Node, **options: Any
) -> RowOp:
    _require_first_axis(node, axis)
    return _scatter(node, base, values, _vector(index), **options)


def _scatter_add(
    node: Node, base: Node, axis: int, index: Node, values: Node, **options: Any
) -> RowOp:
    _require_first_axis(node, axis)
    require(shape_of(index), "its index is a scalar")
    return _scatter(node, base, values, *_along_rows(index, base), **options)


def _with_reduce(reader: Callable[..., RowOp]) -> Callable[..., RowOp]:
    def read(node: Node, *arguments: Any, **options: Any) -> RowOp:
        require(arguments[-1] in _COMBINERS, "of its reduction")
        return reader(node, *arguments[:-1], reduce=arguments[-1], **options)

    return read


def _index_put(
    node: Node, base: Node, key: list[Any], values: Node, accumulate: bool = False
) -> RowOp:
    require(accumulate, "it replaces rows")
    return _scatter(node, base, values, _only_vector(key), wraps=True)


def _embedding_backward(
    node: Node, grad: Node, index: Node, _: object, padding: object, by_frequency: bool
) -> RowOp:
    require(padding == -1 and not by_frequency, "it has a padding row, or scales by frequency")
    return _scatter(node, None, grad, _vector(index))


_READERS: dict[Any, Callable[..., RowOp]] = {
    aten.index_select: _index_select,
    aten.gather: _gather_elements,
    aten.index: lambda node, table, key: _gather(table, _only_vector(key), wraps=True),
    aten.embedding: lambda node, table, index, *_: _gather(table, _vector(index)),
    aten.index_add: _index_add,
    aten.index_reduce: _with_reduce(_index_add),
    aten.scatter_add: _scatter_add,
    aten.scatter_reduce: _with_reduce(_scatter_add),
    aten.index_put: _index_put,
    aten.embedding_dense_backward: _embedding_backward,
}
