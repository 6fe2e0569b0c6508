"""Splits a joint graph so that the backward pass gathers again, and no row for an edge is saved."""

from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from functorch.compile import default_partition
from torch.fx import Graph, GraphModule, Node

from ..private import tree_leaves
from ._indexing import read_graph
from ._ops import RESHAPES, Kind, is_view, packet_of
from ._plan import MOST_NODES
from ._prepare import is_on_edges
from ._shapes import elements, example, is_wide, tensor_of

aten = torch.ops.aten
_WHOLE_VIEWS = *RESHAPES, aten.expand  # these show every element of their source
_VIEWS = *_WHOLE_VIEWS, aten.select, aten.slice


def partition(
    joint: GraphModule, inputs: Any, result_count: int, **others: Any
) -> tuple[GraphModule, GraphModule]:
    """Returns the forward and backward graphs.

    The first `result_count` results of `joint` are those of the forward graph.
    """
    snapshots = _recompute_in_backward(joint.graph, result_count)
    # Older releases of PyTorch keep in the forward pass only what its results need.
    _splice_results(joint, result_count, 0, snapshots)
    count = result_count + len(snapshots)
    forward, backward = default_partition(joint, inputs, num_fwd_outputs=count, **others)
    _splice_results(forward, result_count, len(snapshots), [])
    return forward, backward


def _splice_results(module: GraphModule, start: int, removed: int, added: list[Node]) -> None:
    output = module.graph.output_node()
    results, descriptions = list(output.args[0]), list(output.meta["desc"])
    results[start : start + removed] = added
    descriptions[start : start + removed] = [None] * len(added)
    output.args, output.meta["desc"] = (results,), descriptions
    module.recompile()


def repeatable(graph: Graph) -> Callable[[Node], tuple[frozenset[Node], frozenset[Node]]]:
    """Returns a function that says whether a later pass recomputes a node, and from what."""
    ops = read_graph(graph)[0]

    @cache
    def needs(node: Node) -> tuple[frozenset[Node], frozenset[Node]]:
        """Returns the nodes to recompute for `node`, and the saved rows that they read.

        If `node` itself is saved, the first set is empty.
        """
        op, saved = ops.get(node), (frozenset[Node](), frozenset([node]))
        is_free = packet_of(node) in _VIEWS or (op is not None and op.kind is Kind.FREE)
        is_cheap = op is not None and is_on_edges(node) and op.kind is not Kind.REDUCE
        if not (is_free or is_cheap):
            return saved
        if op is not None and op.kind is Kind.GATHER and _table_is_larger(op.whole[0], node):
            return saved
        parts = [needs(x) for x in op.rows] if op else []
        nodes = frozenset([node]).union(*(x for x, _ in parts))
        reads = frozenset[Node]().union(*(x for _, x in parts))
        is_worth_it = len(nodes) <= MOST_NODES and sum(map(is_wide, reads)) <= 1
        return (nodes, reads) if is_free or is_worth_it else saved

    return needs


def _recompute_in_backward(graph: Graph, result_count: int) -> list[Node]:
    """Repeats cheap work on edges in the backward pass. Returns the snapshots that it reads.

    The caller can write to an input or a result between the passes, and PyTorch does not notice a
    write through `.data` or NumPy. So repeated work reads a copy, taken in the forward pass.
    """
    results = set(tree_leaves(graph.output_node().args)[:result_count])
    needs, forward = repeatable(graph), _forward_nodes(graph, results)
    backward = [x for x in graph.nodes if x not in forward and x.op == "call_function"]
    exposed = {_base(x) for x in (*graph.find_nodes(op="placeholder"), *results) if x}
    saved_by_eager = {_whole(x) for node in backward for x in node.all_input_nodes}

    def needs_snapshot(node: Node) -> bool:
        if tensor_of(node) is None or _base(node) not in exposed or needs(_base(node))[0]:
            return False
        # Eager also relies on the ids that it saves, and with a copy they would be grouped twice.
        is_ids = tensor_of(node).dtype in (torch.int32, torch.int64)
        return not (is_ids and _whole(node) in saved_by_eager)

    copies: dict[tuple[Node, bool], Node] = {}
    snapshot = cache(_snapshot)
    snapshots: dict[Node, None] = {}

    def again(node: Node, user: Node, is_for_repeated_work: bool) -> Node:
        if node not in forward:
            return node
        from_snapshot = is_for_repeated_work and needs_snapshot(node)
        if from_snapshot and _whole(node) is node:
            snapshots[snapshot(node)] = None
            return snapshot(node)
        if not needs(node)[0]:
            return node
        if (key := (node, from_snapshot)) not in copies:
            passed_on = from_snapshot or not is_view(node)
            arguments = {x: again(x, user, passed_on) for x in node.all_input_nodes}
            with graph.inserting_before(user):
                copies[key] = copy = graph.node_copy(node, arguments.__getitem__)
            copy.meta.pop("recompute", None)
            copy.meta["partitioner_tag"] = "is_backward"
        return copies[key]

    for node in backward:
        for operand in node.all_input_nodes:
            node.replace_input_with(operand, again(operand, node, False))
    graph.eliminate_dead_code()
    return list(snapshots)


def _snapshot(node: Node) -> Node:
    graph, value = node.graph, tensor_of(node)
    last = graph.find_nodes(op="placeholder")[-1] if node.op == "placeholder" else node
    with graph.inserting_after(last), value.fake_mode:
        copy = graph.call_function(aten.clone.default, (node,))
        copy.meta = {"val": value.detach().clone(), "partitioner_tag": "is_forward"}
    copy.meta["tensor_meta"] = None  # its presence tells older releases that this is a tensor
    return copy


def _base(node: Node) -> Node:
    """Returns the node that owns the memory of `node`, looking through views."""
    return _base(node.args[0]) if is_view(node) else node


def _whole(node: Node) -> Node:
    """Returns the earliest node with the same elements, looking through reshapes and expands."""
    return _whole(node.args[0]) if packet_of(node) in _WHOLE_VIEWS else node


def _forward_nodes(graph: Graph, results: set[Node]) -> set[Node]:
    nodes = list(graph.nodes)
    is_forward = lambda x: x in results or x.meta.get("partitioner_tag") == "is_forward"  # noqa: E731
    last = max((k for k, node in enumerate(nodes[:-1]) if is_forward(node)), default=0)
    return set(nodes[: last + 1])


def _table_is_larger(table: Node, rows: Node) -> bool:
    """Whether keeping the table, or a copy of it, would cost more than saving the rows."""
    is_known = None not in map(example, (*tensor_of(table).shape, *tensor_of(rows).shape))
    return is_known and elements(table) > elements(rows)
