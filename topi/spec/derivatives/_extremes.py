"""The derivative of a segment's max or min, which is shared equally among the members that tie."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Generic

from .._algebra import T
from .._as_expressions import winner_sums
from .._segments import GatherReduce, SegmentReduce
from .._tensors import Dim, Tensor, accumulator
from ._base import Derivative
from ._edges import Edges, End

_FACTORS = ("segments", "sources", "edges")


@dataclass(frozen=True)
class _ExtremeEdges(Generic[T]):
    edges: Edges[T]
    table: T
    weights: T | None
    peaks: T
    counts: Mapping[str, Dim]  # of the segments and of the sources

    def sums(self, keep: str, factors: Mapping[str, T | None]) -> T:
        edges, grouping = self.edges, (None, None)
        ops, sources, segments = edges.ops, edges.sources, edges.segments
        if keep != "edges":
            end = segments if keep == "segments" else sources
            grouping = end.grouped(ops, self.counts[keep], edges.mode).grouping  # type: ignore[assignment]
        given = self.table, sources.ids, segments.ids, self.weights, self.peaks
        return ops.call(
            winner_sums, *given, *map(factors.get, _FACTORS), *grouping, keep, edges.mode
        )


class OfExtreme(Derivative[T], plans=(SegmentReduce,)):
    """The derivative of a max or min. It uses at least float32, to count ties exactly."""

    plan: SegmentReduce

    reads_result = True

    @staticmethod
    def suits(plan: SegmentReduce) -> bool:
        return plan.reduction in ("min", "max") and not plan.axis

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        (table, weights), winners, found = self._operands(), self._winners(), {}
        shares = self._per_tie(self._wide(incoming), winners)
        if table and table in wanted:
            found[table] = winners.sums("sources", {"segments": shares, "edges": winners.weights})
        if weights and weights in wanted:
            factors = {"segments": shares, "sources": winners.table if table else None}
            found[weights] = winners.sums("edges", factors)
        return {x: self.ops.astype(gradient, self.dtype) for x, gradient in found.items()}

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        (table, _), winners = self._operands(), self._winners()
        factors = {"sources": winners.table, "edges": winners.weights}
        terms = (
            winners.sums(
                "segments", factors | {"sources" if x is table else "edges": self._wide(t)}
            )
            for x, t in tangents.items()
        )
        return self.ops.astype(self._per_tie(self._total(*terms), winners), self.dtype)

    def _operands(self) -> tuple[Tensor | None, Tensor | None]:
        """Returns the table and weights. Without a table, the values weight a row of ones."""
        plan = self.plan
        if isinstance(plan, GatherReduce):
            return plan.table, plan.weights
        return None, self.call.operands[0]

    def _winners(self) -> _ExtremeEdges[T]:
        ops, plan, wide = self.ops, self.plan, accumulator(self.dtype)
        (count, *row), mode, (_, weights) = plan.data.shape, plan.selection.mode, self._operands()
        if isinstance(plan, GatherReduce):
            edges, rows = Edges.of(ops, plan), plan.table.shape[0]
            table = self._wide(plan.table.value)
        else:
            first = End(ops.full(plan.segments.shape, 0, "int64"))
            edges, rows = Edges(ops, first, End.of(plan.segments, plan.grouping), mode), 1
            table = ops.full((rows, *row), 1, wide)
        edges = replace(edges, segments=edges.segments.grouped(ops, count, mode))
        scale = None if weights is None else self._wide(weights.value)
        peaks = self.result if wide == self.dtype else None
        if peaks is None:
            peaks = edges.reduce(table, count, scale, plan.reduction)
        return _ExtremeEdges(edges, table, scale, peaks, {"segments": count, "sources": rows})

    def _per_tie(self, tensor: T, winners: _ExtremeEdges[T]) -> T:
        ops, one = self.ops, self.ops.full((), 1, accumulator(self.dtype))
        return ops.apply("divide", tensor, ops.apply("maximum", winners.sums("segments", {}), one))

    def _wide(self, tensor: T) -> T:
        return self.ops.astype(tensor, accumulator(self.dtype))
