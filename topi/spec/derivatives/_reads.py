"""A gather's gradient is a scatter over the same selection."""

from collections.abc import Collection, Mapping

from .._algebra import T
from .._plans import Read
from .._primitives import gathered, scattered
from .._tensors import Tensor
from ._base import Derivative


class OfRead(Derivative[T], plans=(Read,)):
    plan: Read

    @staticmethod
    def suits(plan: Read) -> bool:
        return not plan.refusal

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        ops, plan, found = self.ops, self.plan, {}
        if plan.source in wanted:
            zeros = self._zeros(plan.source.shape)
            found[plan.source] = scattered(
                ops, zeros, plan.selection, incoming, "add", is_total=True
            )
        if isinstance(plan.fill_value, Tensor) and plan.fill_value in wanted:
            rows, _ = plan.selection.row_shapes()
            filled = gathered(ops, ops.full(rows, False, "bool"), plan.selection, True)
            share = ops.where(filled, incoming, self.dtype)
            found[plan.fill_value] = ops.sum_to(share, plan.selection.shape, ())
        return found

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        return self._with_tangents(tangents, self.plan.source, self.plan.fill_value)
