"""Decides which nodes are stored in memory, and which kernel computes each."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

from torch.fx import Graph, Node

from ._dense import is_costly
from ._indexing import read_graph
from ._ops import Index, Kind, Op
from ._prepare import is_gathered, is_on_edges
from ._shapes import Size, count_of, elements, is_wide, shape_of

MOST_NODES = 64  # in one expression, which bounds the time to compile it
# How a kernel reads or writes a node. It reads the rows that a scatter starts from as "initial".
Level = Literal["row", "initial", "segment", "whole"]


@dataclass(frozen=True)
class Job:
    """The work of one kernel."""

    ops: dict[Node, Op]  # every node that the kernel computes
    results: dict[Node, Level]
    reads: frozenset[tuple[Node, Level]]  # from memory
    length: Size
    grouping: Index | None  # the index that its scatters are grouped by, if they can be

    def of_kind(self, *kinds: Kind) -> list[Node]:
        return [node for node, op in self.ops.items() if op.kind in kinds]

    def groups(self, scatter: Node) -> bool:
        return self.ops[scatter].can_group

    @cached_property
    def is_on_edges(self) -> bool:
        return bool(self.indices) or any(map(is_on_edges, self.ops))

    @cached_property
    def edges(self) -> Size:
        """The number of ids of its longest index, or else of its rows."""
        ids = max((x.ids for x in self.indices.values()), key=elements, default=None)
        return self.length if ids is None else count_of(ids)

    @cached_property
    def indices(self) -> dict[tuple[Node, Size], Index]:
        """The job's indices, by ids and limit. Negative ids are valid only if all uses wrap."""
        found = [index for op in self.ops.values() for index in op.indices]
        return {x[:2]: x for x in sorted(found, key=lambda x: not x.wraps)}

    @cached_property
    def reused(self) -> set[Node]:
        """The nodes of the job that it reads in several places or through a broadcast."""

        def reads(node: Node) -> int:
            users = [(x, self.ops[x]) for x in node.users if x in self.ops]
            return sum(
                reads(x) + (count_of(x) != count_of(node)) if op.kind is Kind.FREE else 1
                for x, op in users
            )

        return {node for node in self.ops if reads(node) > 1}

    @cached_property
    def is_wide(self) -> bool:
        return any(op.kind is not Kind.TOTAL and is_wide(x) for x, op in self.ops.items())


class JobList:
    def __init__(self, graph: Graph) -> None:
        self.ops, self.declined = read_graph(graph)
        self.places = {node: place for place, node in enumerate(graph.nodes)}
        self.stored: set[Node] = set()
        for node, op in self.ops.items():
            if op.kind is not Kind.FREE:
                self._separate_operands(node, op)
                if self._must_store(node, op):
                    self.stored.add(node)
        jobs: list[Job] = []
        for node in filter(self.stored.__contains__, self.ops):
            jobs = self._add_job(jobs, self._job(node))
        self.jobs = [self._without_unread_results(job) for job in jobs]

    def is_inlined(self, node: Node) -> bool:
        return node in self.ops and node not in self.stored

    def _base(self, node: Node) -> Node:
        while (op := self.ops.get(node)) and op.kind is Kind.FREE and (op.rows or op.whole):
            (node,) = op.rows + op.whole
        return node

    def _walk(self, roots: Iterable[Node], level: Level) -> dict[tuple[Node, Level], bool]:
        """Maps each node that `roots` are computed from to True if inlined, False if loaded."""
        found: dict[tuple[Node, Level], bool] = {}
        pending = [(root, level) for root in roots]
        while pending:
            node, at = item = pending.pop()
            if item not in found:
                found[item] = at != "whole" and self.is_inlined(node)
                pending += _operands(self.ops[node], at) if found[item] else []
        return found

    def _inlined(self, *roots: Node) -> dict[Node, Op]:
        return {x: self.ops[x] for (x, _), inlined in self._walk(roots, "row").items() if inlined}

    def _scattered_by(self, node: Node) -> tuple[Index, ...] | None:
        scatters = (x for x in self._inlined(node).values() if x.kind is Kind.SCATTER)
        return next((x.indices for x in scatters), None)

    def _separate_operands(self, node: Node, op: Op) -> None:
        """Marks as stored the operands of `node` that cannot be computed in its kernel.

        Work that follows a scatter in one kernel must have a row for each segment, and must not
        gather.
        """
        ends_kernel = op.kind in (Kind.SCATTER, Kind.TOTAL) or is_gathered(node)
        groupings = {x: self._scattered_by(x) for x in op.rows + op.updates}
        kept = next(filter(None, reversed(groupings.values())), None)
        for operand, grouping in groupings.items():
            is_gathered_base = (
                op.kind is Kind.SCATTER and operand in op.rows and is_gathered(operand)
            )
            if is_gathered_base or (grouping and (ends_kernel or grouping != kept)):
                self.stored |= {self._base(operand)} & self.ops.keys()

    def _consumers(self, node: Node) -> Iterator[Node | None]:
        """Yields a node's users, looking through views, and None for each that needs it stored."""
        for user in node.users:
            op = self.ops.get(user)
            if op is None or node in op.whole:
                yield None
            else:
                yield from self._consumers(user) if op.kind is Kind.FREE else [user]

    def _must_store(self, node: Node, op: Op) -> bool:
        consumers, inlined = set(self._consumers(node)), self._inlined(node)
        if None in consumers or op.kind is Kind.TOTAL or len(inlined) > MOST_NODES:
            return True
        if len(consumers) < 2:
            return False
        if not is_on_edges(node) or any(x.kind is Kind.REDUCE for x in inlined.values()):
            return True
        reads = [
            x for (x, at), inline in self._walk([node], "row").items() if at == "row" and not inline
        ]
        return sum(map(is_wide, reads)) + any(is_wide(x) and is_costly(x) for x in inlined) > 1

    def _job(self, node: Node) -> Job:
        op = self.ops[node]
        scatters = [x for x in (op, *self._inlined(*op.rows).values()) if x.kind is Kind.SCATTER]
        level: Level = "segment" if scatters else "row"
        found: dict[tuple[Node, Level], bool] = {}
        for operand, at in _operands(op, level):
            found |= self._walk([operand], at)
        return Job(
            {x: self.ops[x] for (x, _), inlined in found.items() if inlined} | {node: op},
            {node: "whole" if op.kind is Kind.TOTAL else level},
            frozenset(item for item, inlined in found.items() if not inlined),
            (scatters or [op])[0].length,
            next((x.indices[0] for x in scatters if x.can_group), None),
        )

    def _add_job(self, jobs: list[Job], last: Job) -> list[Job]:
        """Returns `jobs` with `last` appended.

        Earlier jobs are merged into `last` if they read the same rows and can be delayed until it
        runs.
        """
        kept: list[Job] = []
        for job in reversed(jobs):
            if self._can_merge(job, last, kept):
                results = job.results | last.results
                reads = frozenset(x for x in job.reads | last.reads if x[0] not in results)
                last = Job(
                    job.ops | last.ops, results, reads, job.length, job.grouping or last.grouping
                )
            else:
                kept.insert(0, job)
        return [*kept, last]

    def _can_merge(self, first: Job, second: Job, between: list[Job]) -> bool:
        if first.length != second.length or len(first.ops | second.ops) > 2 * MOST_NODES:
            return False
        if first.grouping and second.grouping and first.grouping != second.grouping:
            return False
        if first.is_on_edges != second.is_on_edges:
            return False
        passed = [(self._base(x), at) for x, at in second.reads if self._base(x) in first.results]
        if any(at == "whole" or at != first.results[x] for x, at in passed):
            return False
        shared = [x for x, _ in [*passed, *first.reads & second.reads] if len(shape_of(x))]
        if not any(is_wide(x) or not (first.is_wide or second.is_wide) for x in shared):
            return False
        if any(self._base(x) in first.results for job in between for x, _ in job.reads):
            return False
        place = max(map(self.places.__getitem__, second.results))
        return all(
            self.places[x] > place for node in first.results for x in self._outside_users(node)
        )

    def _outside_users(self, node: Node) -> Iterator[Node]:
        """Yields the users of a node that no kernel computes, looking through views."""
        for user in node.users:
            if user not in self.ops:
                yield user
            elif self.ops[user].kind is Kind.FREE:
                yield from self._outside_users(user)

    def _without_unread_results(self, job: Job) -> Job:
        """Returns the job without the results that only its own kernel reads."""

        def is_read(node: Node) -> bool:
            return any(
                user not in job.ops or (user not in self.stored and is_read(user))
                for user in node.users
            )

        return replace(job, results={x: at for x, at in job.results.items() if is_read(x)})


def _operands(op: Op, level: Level) -> list[tuple[Node, Level]]:
    levels: list[tuple[tuple[Node, ...], Level]]
    levels = [
        (op.rows, "initial" if op.kind is Kind.SCATTER else level),
        (op.updates, "row"),
        (op.whole, "whole"),
    ]
    return [(node, at) for nodes, at in levels for node in nodes]
