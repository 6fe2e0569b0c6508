"""The backward pass for incoming gradients that are batched or dual, which no kernel can read."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Interpreter, Node

from .. import private
from ._prepare import is_incoming_gradient
from ._region import Cutoffs
from ._rewrite import fuse


class TransformedBackward:
    """A backward pass in which PyTorch runs every node that depends on the incoming gradients.

    Work that is repeated from the forward pass stays fused. The gradient of a maximum finds its
    winner by exact comparison, and PyTorch's `exp` or `tanh` may round differently from ours.
    """

    def __init__(self, module: GraphModule, limits: Cutoffs) -> None:
        self._module, self._limits = module, limits
        self._inputs = module.graph.find_nodes(op="placeholder")
        self._places = [k for k, x in enumerate(self._inputs) if is_incoming_gradient(x)]

    def is_needed(self, arguments: Sequence[Any]) -> bool:
        if private.is_in_dual_level():
            return True
        gradients = (arguments[k] for k in self._places)
        return any(isinstance(x, torch.Tensor) and private.is_legacy_batched(x) for x in gradients)

    def __call__(self, arguments: list[Any]) -> Any:
        fused, passed_on, skipped = self._fixed_part
        known = dict.fromkeys(skipped) | dict(zip(self._inputs, arguments, strict=True))
        known |= zip(passed_on, fused.forward(arguments), strict=True)
        interpreter = Interpreter(self._module)
        interpreter.extra_traceback = False
        return interpreter.run(initial_env=known)

    @cached_property
    def _fixed_part(self) -> tuple[GraphModule, list[Node], list[Node]]:
        """The part that no incoming gradient reaches: its fused module, results and nodes."""
        graph, copies = Graph(), dict[Node, Node]()
        reached = {self._module.graph.output_node(), *(self._inputs[k] for k in self._places)}
        for node in self._module.graph.nodes:
            if not reached.isdisjoint(node.all_input_nodes):
                reached.add(node)
            if node not in reached or node.op == "placeholder":
                copies[node] = graph.node_copy(node, copies.__getitem__)
        fixed = [x for x in copies if x.op != "placeholder"]
        passed_on = [x for x in fixed if not reached.isdisjoint(x.users)]
        graph.output([copies[x] for x in passed_on])
        module = GraphModule(self._module, graph)
        return fuse(module, self._limits, "batched or dual backward")[0], passed_on, fixed
