"""Puts a call to a region in place of each job that is worth a kernel."""

from collections.abc import Iterable, Iterator
from operator import getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from ._choose import choose, least_rows
from ._ids import CheckedIds
from ._in_place import overwrite_products
from ._indexing import is_indexing
from ._log import log
from ._ops import Index, Kind, name_of
from ._plan import Job, JobList
from ._prepare import size_sources
from ._region import Cutoffs, RegionRunner, Signature
from ._shapes import Shape, Size, shape_of, tensor_of


def fuse(module: GraphModule, limits: Cutoffs, title: str) -> tuple[GraphModule, int]:
    """Returns the fused module, which takes its arguments in a list, and its number of regions."""
    plan = JobList(module.graph)
    writer = _Writer(module.graph, plan, limits)
    for job, objection in choose(plan, limits):
        work = [node for node, op in job.ops.items() if op.kind is not Kind.FREE]
        work.sort(key=plan.places.__getitem__)
        if not (objection := objection or writer.accept(job)):
            log.info("%s: fused %s, up to %s", title, _names(work), _reader_names(plan, job))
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
    return ", ".join(map(name_of, nodes))


def _reader_names(plan: JobList, job: Job) -> str:
    """Returns the names of the operators that read a job's results, for the log."""

    def readers(node: Node) -> Iterator[Node]:
        for user in node.users:
            is_view = user in plan.ops and plan.ops[user].kind is Kind.FREE
            yield from readers(user) if is_view else [user] * (user not in job.ops)

    names = (name_of(x) for node in job.results for x in readers(node))
    return ", ".join(dict.fromkeys(names))


class _Writer:
    """Copies nodes to a new graph, each when it is first needed."""

    def __init__(self, old: Graph, plan: JobList, limits: Cutoffs) -> None:
        self.graph, self.plan, self.limits = Graph(), plan, limits
        self.regions: dict[Node, RegionRunner] = {}  # by the last result
        self.absorbed: set[Node] = set()
        self._sources = size_sources(old.nodes, plan.ops)
        self._last_results: dict[Node, Node] = {}
        # Each argument is popped from the list, so that it is freed after its last use.
        given = self.graph.placeholder("arguments")
        self._copies = {
            node: self.graph.call_method("pop", (given, 0))
            for node in old.find_nodes(op="placeholder")
        }
        self._lookups: dict[Node, Node] = {}

    def accept(self, job: Job) -> str | None:
        """Makes a region of the job, or returns the reason if it cannot become one."""
        unfused, inputs = self._unfused(job)
        indices = list(job.indices.values())
        tensors = [x for x in (*job.ops, *inputs) if tensor_of(x) is not None]
        shapes = {x: shape_of(x) for x in tensors}
        lengths, widths = self._lengths_and_widths(shapes, indices)
        if not all(x.is_number or x in self._sources for x in (*lengths, *widths)):
            return "its sizes are not known before it runs"
        signature = Signature(shapes, lengths, widths, indices, inputs)
        last = max(job.results, key=self.plan.places.__getitem__)
        self.regions[last] = RegionRunner(
            job, signature, least_rows(job, self.limits), self.limits, unfused
        )
        self._last_results |= dict.fromkeys(job.results, last)
        self.absorbed |= job.ops.keys()
        return None

    def emit(self, node: Node) -> Node:
        if node not in self._copies:
            if node in self._last_results:
                self._emit_region(self.regions[self._last_results[node]])
            else:
                self._copies[node] = self.graph.node_copy(node, self.emit)
        return self._copies[node]

    def _lengths_and_widths(
        self, shapes: dict[Node, Shape], indices: list[Index]
    ) -> tuple[list[Size], list[Size]]:
        """Returns the sizes that a kernel takes at run time, and those it is compiled for.

        The first are the lengths of first axes, indexed axes and indices. They include a length
        that is constant in the graph, unless it could also be a row's width.
        """
        indexed = [x.limit for x in indices] + [n for x in indices for n in shapes[x.ids]]
        changing = [*(n for x in shapes.values() for n in x[:1]), *indexed]
        inner = [n for x in shapes.values() for n in x[1:-1] if n not in indexed]
        inner += [x[-1] for x in shapes.values() if len(x) > 1]
        fixed = [n for n in changing if n.is_number and n != 1 and n not in inner]
        lengths = dict.fromkeys([*fixed, *(x for size in changing for x in self._parts(size))])
        widths = dict.fromkeys(x for size in inner for x in self._parts(size) if x not in lengths)
        return list(lengths), list(widths)

    def _parts(self, size: Size) -> list[Size]:
        """Returns the symbolic factors of a size, and a sum's terms if no node gives that sum."""
        if size.is_Mul or (size.is_Add and size not in self._sources):
            return [part for x in size.args for part in self._parts(x)]
        return [] if size.is_number else [size]

    def _emit_region(self, region: RegionRunner) -> None:
        signature = region.signature
        arguments = (
            tuple(map(self._size, signature.lengths)),
            tuple(map(self._size, signature.widths)),
            tuple(self._lookup(index.ids) for index in signature.indices),
            tuple(map(self.emit, signature.inputs)),
        )
        call = self.graph.call_function(region, arguments)
        for place, node in enumerate(region.job.results):
            self._copies[node] = self.graph.call_function(getitem, (call, place))

    def _size(self, size: Size) -> Any:
        if size.is_number:
            return int(size)
        node, axis = self._sources[size]
        source = self.emit(node)
        return source if axis is None else self.graph.call_method("size", (source, axis))

    def _lookup(self, ids: Node) -> Node:
        if ids not in self._lookups:
            self._lookups[ids] = self.graph.call_function(CheckedIds, (self.emit(ids),))
        return self._lookups[ids]

    def _unfused(self, job: Job) -> tuple[Any, list[Node]]:
        """Returns a function that runs the job's nodes in PyTorch, and the nodes that it takes."""
        nodes = {x for node, op in job.ops.items() for x in (node, *op.index_views)}
        ordered, graph = sorted(nodes, key=self.plan.places.__getitem__), Graph()
        tables = [job.ops[x].whole[0] for x in job.of_kind(Kind.GATHER)]
        outside = [x for node in ordered for x in node.all_input_nodes if x not in nodes]
        inputs = list(dict.fromkeys([*outside, *tables]))
        copies = {node: graph.placeholder(node.name) for node in inputs}
        for node in ordered:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output([copies[node] for node in job.results])
        return GraphModule(torch.nn.Module(), graph).forward, inputs
