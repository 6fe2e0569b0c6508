"""The derivatives of a softmax within segments, and of a product of gathered rows."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import cached_property

from .._access import Access, Stride
from .._algebra import T
from .._as_expressions import softmax_change
from .._primitives import collect, kept_by, spread
from .._reads import take
from .._segments import GatherReduce, Softmax, segment_reduce
from .._tensors import Tensor
from ._base import Derivative
from ._edges import End
from ._products import OfProduct


class OfSoftmax(Derivative[T], plans=(Softmax,)):
    """The derivative of a softmax. The Jacobian is symmetric, so both modes use one product."""

    plan: Softmax

    reads_result = True

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        return {self.plan.values: self.tangent({self.plan.values: incoming})}

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        shares = self._again({}) if self.result is None else self.result
        plan = self.plan.peaks
        members = plan.segments.value, plan.data.shape[plan.axis], plan.axis, plan.selection.mode
        grouping = End.of(plan.segments, plan.grouping).grouping
        return self.ops.call(
            softmax_change, shares, tangents[self.plan.values], *members, *grouping
        )


class OfGatheredProduct(Derivative[T], plans=(GatherReduce,)):
    """The derivative of a `gather_reduce` that multiplies.

    It stores a row for each edge, as each factor's derivative is the product of the others.
    """

    plan: GatherReduce

    @staticmethod
    def suits(plan: GatherReduce) -> bool:
        return plan.reduction == "mul"

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        ops, plan, found = self.ops, self.plan, {}
        rows, (product, factors) = self._rows(plan.table.value), self._product()
        shares = ops.where(self._kept, product.gradients(incoming, [factors])[factors], self.dtype)
        if plan.table in wanted:
            how = plan.table.shape[0], "sum", 0, plan.selection.mode
            found[plan.table] = ops.call(
                segment_reduce, self._scaled(shares), plan.sources.value, *how
            )
        if plan.scale and plan.weights and plan.weights in wanted:
            each = ops.apply("multiply", shares, rows)
            found[plan.weights] = collect(ops, each, plan.scale, plan.selection.shape)
        return found

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        plan, (product, factors) = self.plan, self._product()
        terms = (
            self._scaled(self._rows(tangent))
            if x is plan.table
            else self._scaled(self._rows(plan.table.value), tangent)
            for x, tangent in tangents.items()
        )
        return product.tangent({factors: self._total(*terms)})

    def _product(self) -> tuple[OfProduct[T], Tensor]:
        """The derivative of the same product, with its factors written out."""
        ops, plan, shape = self.ops, self.plan, self.plan.selection.shape
        factors = self._scaled(self._rows(plan.table.value))
        factors = ops.apply("where", self._kept, factors, ops.full((), 1, self.dtype))
        written = Tensor(shape, self.dtype, factors)
        values = Access(written, tuple(map(Stride, range(len(shape)))))
        return OfProduct(
            ops, replace(self.call, plan=replace(plan, values=values, scale=None))
        ), written

    def _rows(self, table: T) -> T:
        return self.ops.where(self._kept, self._at_sources(table), self.dtype)

    def _at_sources(self, table: T) -> T:
        return self.ops.call(take, table, self.plan.sources.value, 0, self.plan.selection.mode)

    @cached_property
    def _kept(self) -> T:
        """Whether both ends of each edge exist. The other edges' factors may be NaN."""
        ops, (rows, *row) = self.ops, self.plan.table.shape
        has_source = self._at_sources(ops.full((rows, *(1 for _ in row)), True, "bool"))
        return ops.apply("logical_and", has_source, kept_by(ops, self.plan.selection))

    def _scaled(self, rows: T, weights: T | None = None) -> T:
        ops, plan = self.ops, self.plan
        if plan.scale is None:
            return rows
        scale = spread(ops, plan.scale, plan.selection.shape, self.dtype, weights)
        return ops.apply("multiply", rows, ops.where(self._kept, scale, self.dtype))
