"""The graph that Dynamo has captured: what it writes to, and how to run it as eager would."""

from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.fx import GraphModule, Node

from .. import private


def all_nodes(module: GraphModule) -> list[Node]:
    """Returns the nodes of a module's graph and of its subgraphs."""
    return [node for x in _graph_modules(module) for node in x.graph.nodes]


def written_inputs(module: GraphModule) -> set[int]:
    inputs = module.graph.find_nodes(op="placeholder")
    return {place for place, node in enumerate(inputs) if is_written(node)}


def non_parameter_inputs(module: GraphModule) -> list[int]:
    """Returns the positions of the tensor inputs that are not trainable parameters.

    These may have an autograd history, or may be freed before the backward pass.
    """
    values = (x.meta.get("example_value") for x in module.graph.find_nodes(op="placeholder"))
    return [
        place
        for place, x in enumerate(values)
        if isinstance(x, torch.Tensor)
        and not (isinstance(x, torch.nn.Parameter) and x.requires_grad)
    ]


def writes_through_data(module: GraphModule) -> bool:
    return any(
        private.is_data_assignment(x) or (private.is_data_attribute(x) and is_written(x))
        for x in all_nodes(module)
    )


def unfused(module: GraphModule) -> Callable[..., Any]:
    """Returns a function that runs the graph as eager would.

    The graph is first corrected, in place, wherever running it would lose a derivative.
    """
    backward_graphs = set()
    for owner in _graph_modules(module):
        for node in list(owner.graph.nodes):
            if private.lowers_version(node):  # `set_` would cut a leaf off from its gradient
                node.args[0].target = _assign_data
                owner.graph.erase_node(node)
                owner.recompile()
            elif private.is_autograd_function(node):
                backward_graphs.add(attrgetter(node.args[1].target)(owner))
    for backward in backward_graphs:
        _refuse_second_derivative(backward)
    return module.forward


def _graph_modules(module: GraphModule) -> Iterator[GraphModule]:
    return (x for x in module.modules() if isinstance(x, GraphModule))


def is_written(node: Node) -> bool:
    value = node.meta.get("example_value")
    is_versioned = isinstance(value, torch.Tensor) and not value.is_inference()
    return is_versioned and private.version_of(value) > 0


def _assign_data(tensor: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    tensor.data = value
    return tensor


def _refuse_second_derivative(backward: GraphModule) -> None:
    """Makes the gradients from `backward` raise an error if they are differentiated.

    Dynamo captures an autograd function's backward under `no_grad`, so a second derivative would
    silently lose its terms.
    """
    graph = backward.graph
    inputs, output = graph.find_nodes(op="placeholder"), graph.output_node()
    with graph.inserting_after(inputs[-1]):
        builds_graph = graph.call_function(torch.is_grad_enabled)
    with graph.inserting_before(output):
        output.args = (graph.call_function(_sealed, (output.args[0], builds_graph, *inputs)),)
    backward.recompile()


def _sealed(gradients: Any, builds_graph: bool, *inputs: Any) -> Any:
    def seal(x: Any) -> Any:
        return _NoDerivative.apply(x, *inputs) if isinstance(x, torch.Tensor) else x

    with torch.set_grad_enabled(builds_graph):
        if not builds_graph:
            return gradients
        return tuple(map(seal, gradients)) if isinstance(gradients, Sequence) else seal(gradients)


class _NoDerivative(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *inputs: Any) -> torch.Tensor:
        return gradient.clone()

    @staticmethod
    def backward(ctx: Any, _: torch.Tensor) -> None:
        raise RuntimeError(
            "torch.compile cannot differentiate a custom autograd.Function twice. "
            "Call it from a function that has @torch.compiler.disable"
        )
