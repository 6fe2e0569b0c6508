"""The derivatives of bags, which treat the members as the edges of a `gather_reduce`."""

from collections.abc import Collection, Mapping
from typing import Any

from .._algebra import T
from .._bags import bag_members, bag_winners
from .._plans import Bags
from .._reads import gather_elements
from .._tensors import Tensor, product
from .._writes import scatter
from ._base import Derivative
from ._edges import Edges, End


class OfBags(Derivative[T], plans=(Bags,)):
    plan: Bags

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        ops, plan, weights = self.ops, self.plan, self.plan.weights
        if plan.reduce == "max":
            zeros, rows = self._zeros(plan.table.shape), self._helper(bag_winners)
            how = "elements 0 0", "skip", "add"
            return {plan.table: ops.call(scatter, zeros, incoming, [rows], *how, is_total=True)}
        rows, bags, sizes = self._helper(bag_members)
        if plan.reduce == "mean":
            incoming = self._divided(incoming, ops.reshape(sizes, (plan.shape[0], 1)))
        edges = Edges(ops, End(rows), End(bags), "skip")
        if weights is None:
            return edges.gradients(incoming, plan.shape, plan.table, None, wanted)
        count = (product(weights.shape),)
        flat = Tensor(count, weights.dtype, ops.reshape(weights.value, count))
        found = edges.gradients(
            incoming, plan.shape, plan.table, flat, [flat if x is weights else x for x in wanted]
        )
        if flat in found:
            found[weights] = ops.reshape(found.pop(flat), weights.shape)
        return found

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        if self.plan.reduce == "max":
            table, rows = tangents[self.plan.table], self._helper(bag_winners)
            return self.ops.call(gather_elements, table, rows, 0, "skip")
        return self._total(*(self._again({x: tangent}) for x, tangent in tangents.items()))

    def _helper(self, operator: Any) -> Any:
        plan = self.plan
        offsets = plan.offsets and plan.offsets.value
        attributes = plan.mode, plan.padding_idx, plan.include_last_offset
        return self.ops.run(operator, (plan.table.value, plan.indices.value, offsets), attributes)
