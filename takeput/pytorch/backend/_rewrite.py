"""Puts a call to a region in place of each job that is worth a kernel."""

from collections.abc import Iterable
from operator import getitem
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node

from .._private import tree_leaves
from ._choose import choose, least_rows
from ._ids import Lookup
from ._in_place import overwrite_products
from ._indexing import is_indexing
from ._log import log
from ._plan import Job, Plan
from ._prepare import size_sources
from ._region import Limits, Region
from ._row_ops import Kind, packet_of
from ._shapes import Size
from ._translate import Translation


def fuse(module: GraphModule, limits: Limits, title: str) -> tuple[GraphModule, int]:
    """A module that takes its arguments in a list, and the number of its regions."""
    plan = Plan(module.graph)
    writer = _Writer(module.graph, plan, limits)
    for job, objection in choose(plan, limits):
        work = [node for node, op in job.ops.items() if op.kind is not Kind.FREE]
        work.sort(key=plan.places.__getitem__)
        if not (objection := objection or writer.accept(job)):
            log.info("%s: fused %s", title, _names(work))
        elif any(map(is_indexing, work)):
            log.info("%s: left %s, because %s", title, _names(work), objection)
    for node, reason in plan.declined.items():
        if is_indexing(node):
            log.info("%s: left %s, because %s", title, _names([node]), reason)
    for node in module.graph.nodes:
        if node not in plan.ops or node in writer.regions or node in plan.stored - writer.absorbed:
            writer.emit(node)
    overwrite_products(writer.graph)
    return GraphModule(module, writer.graph), len(writer.regions)


def _names(nodes: Iterable[Node]) -> str:
    return ", ".join(packet_of(node).__name__ for node in nodes)


class _Writer:
    """Copies nodes to a new graph, each when it is first needed."""

    def __init__(self, old: Graph, plan: Plan, limits: Limits) -> None:
        self.graph, self.plan, self.limits = Graph(), plan, limits
        self.regions: dict[Node, tuple[Job, Translation, list[Size]]] = {}  # by the last result
        self.absorbed: set[Node] = set()
        self._sources = size_sources(old.nodes, plan.ops)
        self._last_results: dict[Node, Node] = {}
        # Taken out of the list, each argument is freed after its last use.
        given = self.graph.placeholder("arguments")
        self._copies = {
            node: self.graph.call_method("pop", (given, 0))
            for node in old.find_nodes(op="placeholder")
        }
        self._lookups: dict[Node, Node] = {}

    def accept(self, job: Job) -> str | None:
        """Returns the reason if the job cannot become a region."""
        translation = Translation(job)
        sizes = [x for x in tree_leaves(translation.layout) if isinstance(x, sympy.Expr)]
        parts = [{x} if x in self._sources else x.free_symbols for x in sizes if not x.is_number]
        symbols = sorted(set().union(*parts), key=str)
        if not all(x.is_number or x in self._sources for x in (*translation.lengths, *symbols)):
            return "its sizes are not known before it runs"
        last = max(job.results, key=self.plan.places.__getitem__)
        self.regions[last] = job, translation, symbols
        self._last_results |= dict.fromkeys(job.results, last)
        self.absorbed |= job.ops.keys()
        return None

    def emit(self, node: Node) -> Node:
        if node not in self._copies:
            if node in self._last_results:
                self._emit_region(*self.regions[self._last_results[node]])
            else:
                self._copies[node] = self.graph.node_copy(node, self.emit)
        return self._copies[node]

    def _emit_region(self, job: Job, translation: Translation, symbols: list[Size]) -> None:
        unfused, inputs = self._unfused(job)
        region = Region(
            translation.layout,
            translation.checks,
            translation.indices,
            symbols,
            least_rows(job, self.limits),
            self.limits,
            unfused,
        )
        arguments = (
            tuple(map(self._size, translation.lengths)),
            tuple(map(self._size, symbols)),
            tuple(self._lookup(index.vector) for index in translation.lookups),
            tuple(self.emit(node) for node, _ in translation.operands),
            tuple(map(self.emit, inputs)),
        )
        call = self.graph.call_function(region, arguments)
        for place, node in enumerate(job.results):
            self._copies[node] = self.graph.call_function(getitem, (call, place))

    def _size(self, size: Size) -> Any:
        if size.is_number:
            return int(size)
        node, axis = self._sources[size]
        source = self.emit(node)
        return source if axis is None else self.graph.call_method("size", (source, axis))

    def _lookup(self, vector: Node) -> Node:
        if vector not in self._lookups:
            self._lookups[vector] = self.graph.call_function(Lookup, (self.emit(vector),))
        return self._lookups[vector]

    def _unfused(self, job: Job) -> tuple[Any, list[Node]]:
        """A function that runs the job's own nodes, and what it takes."""
        nodes = {x for node, op in job.ops.items() for x in (node, *op.index_views)}
        ordered, graph = sorted(nodes, key=self.plan.places.__getitem__), Graph()
        inputs = list(
            dict.fromkeys(x for node in ordered for x in node.all_input_nodes if x not in nodes)
        )
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node in ordered:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in job.results])
        return GraphModule(torch.nn.Module(), graph).forward, inputs
