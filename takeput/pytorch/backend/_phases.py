"""Cuts one graph into phases that run at different times, and fuses each."""

from collections.abc import Callable, Mapping, Sequence
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ..private import below_autocast
from ._recompute import repeatable
from ._region import Cutoffs
from ._rewrite import fuse

Values = dict[Node, Any]


class Phase:
    """A part of a graph that runs at one time.

    It takes the values of `reads` from the inputs and earlier phases, and passes those of `leaves`
    on to later phases.
    """

    def __init__(
        self, run: Callable[..., Any], reads: list[Node], results: Sequence[Any], leaves: list[Node]
    ) -> None:
        self._run, self._reads, self._results, self._leaves = run, reads, results, leaves

    def __call__(self, values: Values, is_last: bool = False) -> list[Any]:
        """Returns the phase's results and adds to `values`, or empties `values` if `is_last`.

        That lets the last phase free each value after its last use.
        """
        arguments = [values[node] for node in self._reads]
        if is_last:
            values.clear()
        with torch.no_grad(), below_autocast():
            found = self._run(arguments)
        count = len(self._results)
        values.update(() if is_last else zip(self._leaves, found[count:], strict=True))
        return list(found[:count])


def in_phases(
    module: GraphModule, results: Mapping[str, Sequence[Any]], limits: Cutoffs
) -> list[Phase]:
    """Returns a fused phase for each entry of `results`.

    A node runs in the first phase whose results need it. Cheap work on edges is repeated.
    """
    graph, needs = module.graph, repeatable(module.graph)
    inputs = graph.find_nodes(op="placeholder")
    homes = dict.fromkeys(inputs, -1)
    is_random = lambda x: torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ())  # noqa: E731
    has_effect = lambda x: x.op == "call_function" and x.is_impure()  # noqa: E731
    firsts = [x for x in graph.nodes if is_random(x) or has_effect(x)]
    contents: list[set[Node]] = []
    for number, own in enumerate(results.values()):
        pending, content = [x for x in own if isinstance(x, Node)] + firsts * (not number), set()
        while pending:
            node = pending.pop()
            is_own = homes.setdefault(node, number) == number
            if node not in content and (is_own or (homes[node] >= 0 and needs(node)[0])):
                content.add(node)
                pending += node.all_input_nodes
                pending += [x for x in node.users if x.target is getitem and is_own]
        contents.append(content)
    sizes = [x for x in inputs if isinstance(x.meta.get("val"), torch.SymInt)]
    reads = [
        [
            x
            for x in graph.nodes
            if x not in content and (x in sizes or x in own or x.users.keys() & content)
        ]
        for content, own in zip(contents, results.values(), strict=True)
    ]
    phases = []
    for number, (title, own) in enumerate(results.items()):
        later = dict.fromkeys(x for found in reads[number + 1 :] for x in found)
        leaves, part = [x for x in later if homes[x] == number], Graph()
        copies = {node: part.placeholder(node.name) for node in reads[number]}
        for node, copy in copies.items():
            copy.meta = dict(node.meta)
        for node in filter(contents[number].__contains__, graph.nodes):
            copies[node] = part.node_copy(node, copies.__getitem__)
        part.output(torch.fx.map_arg([*own, *leaves], copies.__getitem__))
        fused = fuse(GraphModule(module, part), limits, title)[0]
        phases.append(Phase(fused.forward, reads[number], own, leaves))
    return phases
