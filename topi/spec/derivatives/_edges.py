"""`gather_reduce` and `gather_dot` are each other's derivative."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any, Generic

from .._algebra import Algebra, T
from .._segments import GatherDot, GatherReduce, Grouping, gather_dot, gather_reduce, group
from .._tensors import Dim, Shape, Tensor, product
from ._base import Derivative


@dataclass(frozen=True)
class End(Generic[T]):
    """The row at one end of each edge, and the grouping of those rows where it is known."""

    ids: T
    grouping: tuple[T | None, T | None] = (None, None)

    @staticmethod
    def of(ids: Tensor, grouping: Grouping) -> "End[Any]":
        return End(ids.value, (value_of(grouping.order), value_of(grouping.offsets)))

    def grouped(self, ops: Algebra[T], count: Dim, mode: str) -> "End[T]":
        if self.grouping[1] is not None:
            return self
        return End(self.ids, ops.call(group, self.ids, count, mode))


@dataclass(frozen=True)
class Edges(Generic[T]):
    """Weighted sums of rows, from `sources` into `segments`."""

    ops: Algebra[T]
    sources: End[T]
    segments: End[T]
    mode: str

    @staticmethod
    def of(ops: Algebra[T], plan: GatherReduce) -> "Edges[T]":
        ends = End.of(plan.sources, plan.transposed), End.of(plan.segments, plan.grouping)
        return Edges(ops, *ends, plan.selection.mode)

    @property
    def transposed(self) -> "Edges[T]":
        return replace(self, sources=self.segments, segments=self.sources)

    def reduce(self, table: T, count: Dim, weights: T | None = None, reduce: str = "sum") -> T:
        sources, segments = self.sources, self.segments
        arguments = table, sources.ids, segments.ids, count, reduce, weights, self.mode
        return self.ops.call(gather_reduce, *arguments, *segments.grouping, *sources.grouping)

    def gradients(
        self,
        incoming: T,
        shape: Shape,
        table: Tensor,
        weights: Tensor | None,
        wanted: Collection[Tensor],
    ) -> dict[Tensor, T]:
        ops, sources, segments, found = self.ops, self.sources, self.segments, {}
        if table in wanted:
            found[table] = self.transposed.reduce(incoming, table.shape[0], value_of(weights))
        if weights and weights in wanted:
            kept = len(weights.shape)
            left, right = (
                ops.reshape(tensor, (*own[:kept], product(own[kept:])))
                for tensor, own in ((incoming, shape), (table.value, table.shape))
            )
            arguments = left, segments.ids, right, sources.ids, self.mode
            found[weights] = ops.call(gather_dot, *arguments, *segments.grouping, *sources.grouping)
        return found


class OfGatherReduce(Derivative[T], plans=(GatherReduce,)):
    """The derivative of a `gather_reduce` that is a sum or a mean."""

    plan: GatherReduce

    @staticmethod
    def suits(plan: GatherReduce) -> bool:
        return plan.reduction in ("add", "mean")

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        plan, edges = self.plan, Edges.of(self.ops, self.plan)
        if plan.reduction == "mean":
            incoming = self._divided(incoming, self._sizes(edges))
        return edges.gradients(incoming, plan.data.shape, plan.table, plan.weights, wanted)

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        return self._total(*(self._again({x: tangent}) for x, tangent in tangents.items()))

    def _sizes(self, edges: Edges[T]) -> T:
        ops, (count, *row) = self.ops, self.plan.data.shape
        # Counting by the ids is faster than following their order.
        edges = replace(edges, sources=End(edges.sources.ids), segments=End(edges.segments.ids))
        sizes = edges.reduce(ops.full(self.plan.table.shape[:1], 1, "int64"), count)
        return ops.reshape(sizes, (count, *(1 for _ in row)))


class OfDot(Derivative[T], plans=(GatherDot,)):
    plan: GatherDot

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        plan = self.plan
        ends = End.of(plan.columns, plan.transposed), End.of(plan.rows, plan.grouping)
        to_a = Edges(self.ops, *ends, plan.mode)
        return {
            own: edges.reduce(other.value, own.shape[0], incoming)
            for own, other, edges in ((plan.a, plan.b, to_a), (plan.b, plan.a, to_a.transposed))
            if own in wanted
        }

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        return self._total(*(self._again({x: tangent}) for x, tangent in tangents.items()))


def value_of(tensor: Tensor | None) -> Any:
    return None if tensor is None else tensor.value
