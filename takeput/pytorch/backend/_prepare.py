"""Prepares a traced graph for planning: simplifies it, and marks the nodes that are on edges.

It also rewrites nodes that depend on a tensor only for its shape, so that tensor can be fused.
"""

from collections.abc import Container, Iterable
from typing import Any

import torch
from torch.fx import Graph, Node

from ._decompose import decompose
from ._indexing import read_graph
from ._ops import Kind, Op, is_view, packet_of
from ._shapes import Size, as_size, is_contiguous, is_dense, shape_of, tensor_of

aten = torch.ops.aten
_ON_EDGES, _GATHERED = "takeput_on_edges", "takeput_gathered"
_FILLS = {aten.new_zeros: 0, aten.zeros_like: 0, aten.new_ones: 1, aten.ones_like: 1}
Source = tuple[Node, int | None]  # a tensor and its axis, or an integer


def is_on_edges(node: Node) -> bool:
    """Whether a node has a row for each id of an index. Such a node may be recomputed."""
    return _ON_EDGES in node.meta


def is_gathered(node: Node) -> bool:
    """Whether a node is a gather, or is computed row for row from one."""
    return _GATHERED in node.meta


def is_incoming_gradient(node: Node) -> bool:
    return node.op == "placeholder" and bool(node.name.startswith("tangents"))


def size_sources(nodes: Iterable[Node], fused: Container[Node]) -> dict[Size, Source]:
    """Maps each size to where it first appears, unless that is in one of the `fused` nodes."""
    first: dict[Size, Source] = {}
    for node in nodes:
        if isinstance(value := node.meta.get("val"), torch.SymInt):
            first.setdefault(as_size(value), (node, None))
        for axis, length in enumerate(() if tensor_of(node) is None else value.shape):
            first.setdefault(as_size(length), (node, axis))
    return {size: source for size, source in first.items() if source[0] not in fused}


def prepare(graph: Graph) -> None:
    decompose(graph, _edge_counts(read_graph(graph)[0]))
    ops, slices = read_graph(graph)[0], dict[Any, Node]()
    # A joint graph lists the incoming gradients first, but its forward pass cannot use them.
    sources = size_sources((x for x in graph.nodes if not is_incoming_gradient(x)), ops)

    def size_node(length: Any, user: Node) -> Any:
        if as_size(length).is_number:
            return int(as_size(length))
        source, axis = sources[as_size(length)]
        return source if axis is None else _add(user, length, aten.sym_size.int, source, axis)

    for node in list(graph.nodes):
        packet, value = packet_of(node), node.meta.get("val")
        if packet is aten._assert_tensor_metadata:  # tracing has checked it
            graph.erase_node(node)
        elif packet is aten.sym_size and node.args[0] in ops and as_size(value) in sources:
            if isinstance(earlier := size_node(value, node), Node):
                node.replace_all_uses_with(earlier)
        elif packet in _FILLS and is_dense(node) and is_contiguous(node):
            known = all(x.is_number or x in sources for x in map(as_size, value.shape))
            if (len(node.args) > 1 or known) and not node.kwargs.get("pin_memory"):
                shape = (
                    node.args[1]
                    if len(node.args) > 1
                    else [size_node(n, node) for n in value.shape]
                )
                node.target, node.args = aten.full.default, (shape, _FILLS[packet])
                node.kwargs = {"dtype": value.dtype, "device": value.device}
        elif packet is aten.clone and node in ops and not _is_exposed(node):
            # A dropout that is switched off leaves a clone behind.
            if (source := node.args[0]) in ops and ops[source].kind is not Kind.FREE:
                node.replace_all_uses_with(source, lambda _: not _is_exposed(source))
        elif packet is aten.select and not value.is_floating_point():
            # Each layer selects `edge_index[0]` again. Use one node, so they share the index.
            first = slices.setdefault(node.args, node)
            for user in [x for x in node.users if x.op != "output"]:
                user.replace_input_with(node, first)
    graph.eliminate_dead_code()
    ops = read_graph(graph)[0]
    counts = _edge_counts(ops)
    for node, op in ops.items():
        is_by_row = op.kind not in (Kind.SCATTER, Kind.TOTAL)
        if op.kind is Kind.GATHER or (is_by_row and any(map(is_gathered, op.rows))):
            node.meta[_GATHERED] = True
        if is_gathered(node) or (is_by_row and op.length in counts):
            node.meta[_ON_EDGES] = True


def _edge_counts(ops: dict[Node, Op]) -> set[Size]:
    """Returns the lengths of the index vectors, except any that is also an indexed axis's."""
    indices = [x for op in ops.values() for x in op.indices]
    counts = {shape[0] for x in indices if len(shape := shape_of(x.ids)) == 1}
    return counts - {x.limit for x in indices}


def _is_exposed(node: Node) -> bool:
    """Whether the graph returns a node, or a view of it."""
    return any(x.op == "output" or (is_view(x) and _is_exposed(x)) for x in node.users)


def _add(before: Node, value: Any, target: Any, *arguments: Any) -> Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, arguments)
    node.meta = {key: x for key, x in before.meta.items() if key == "partitioner_tag"} | {
        "val": value
    }
    return node
