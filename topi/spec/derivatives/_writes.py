"""A scatter's gradient is a gather over the same selection, for the updates that count."""

from collections.abc import Collection, Mapping

from .._access import Access
from .._algebra import T
from .._plans import Write
from .._primitives import collect, gathered, only_kept, scattered, spread, updates_of
from .._tensors import Tensor, product
from ._base import Derivative


class OfWrite(Derivative[T], plans=(Write,)):
    plan: Write

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        ops, plan, found = self.ops, self.plan, {}
        to_data, to_updates = self._shares(incoming, wanted)
        if to_data is not None:
            found[plan.data] = to_data
        if to_updates is None:
            return found
        for access, other in ((plan.values, plan.scale), (plan.scale, plan.values)):
            if access and isinstance(access.operand, Tensor) and access.operand in wanted:
                share = to_updates
                if other:
                    share = ops.apply("multiply", share, ops.apply("conj", self._factor(other)))
                found[access.operand] = collect(ops, share, access, plan.selection.shape)
        return found

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        ops, plan = self.ops, self.plan
        data = tangents.get(plan.data, self._zeros(plan.data.shape))
        updates = self._update_tangents(tangents)
        if plan.reduction not in ("min", "max"):
            how = plan.reduction, plan.include_self, plan.is_total
            return scattered(ops, data, plan.selection, updates, *how)
        data_won, updates_won, winners = self._winners()
        data, updates = (
            ops.where(data_won, data, self.dtype),
            ops.where(updates_won, updates, self.dtype),
        )
        total = scattered(
            ops, data, plan.selection, updates, "add", plan.include_self, is_total=True
        )
        return self._divided(total, winners)

    def _shares(self, incoming: T, wanted: Collection[Tensor]) -> tuple[T | None, T | None]:
        """The gradients of the data and of each update, where they are wanted."""
        ops, plan, selection = self.ops, self.plan, self.plan.selection
        data_counts = update_counts = None
        if plan.reduction == "mean":
            incoming = self._divided(incoming, self._counts())
        elif plan.reduction in ("min", "max"):
            data_counts, update_counts, winners = self._winners()
            incoming = self._divided(incoming, winners)
        to_data = to_updates = None
        if plan.data in wanted:
            to_data = incoming
            if data_counts is not None:
                to_data = ops.where(data_counts, to_data, self.dtype)
            if plan.reduction == "update" or not plan.include_self:
                to_data = scattered(ops, to_data, selection, 0, "update")
        if any(x is not plan.data for x in wanted):
            to_updates = gathered(ops, incoming, selection)
            if plan.reduction == "update" and selection.access.lookups():
                update_counts = self._is_last()
            if update_counts is not None:
                to_updates = ops.where(update_counts, to_updates, self.dtype)
        return to_data, to_updates

    def _counts(self) -> T:
        """How many values each row's mean has."""
        plan, (rows, _) = self.plan, self.plan.selection.row_shapes()
        own = self.ops.full(rows, plan.include_self, "int64")
        return scattered(self.ops, own, plan.selection, 1, "add")

    def _is_last(self) -> T:
        """Whether each update is the last one of its row."""
        ops, selection = self.ops, self.plan.selection
        rows, selected = selection.row_shapes()
        turns = ops.reshape(ops.arange(product(selected)), selected)
        last = scattered(ops, ops.full(rows, -1, "int64"), selection, turns, "update")
        return ops.apply("equal", gathered(ops, last, selection), turns)

    def _winners(self) -> tuple[T, T, T]:
        """Where the data and the updates equal a min or max, and how many values tie for each."""
        ops, plan, result = self.ops, self.plan, self._again({})
        nothing = ops.full(plan.selection.row_shapes()[0], 0, "int64")
        unnamed = ops.apply("equal", scattered(ops, nothing, plan.selection, 1, "update"), nothing)
        # An element that no index names is copied, even a NaN.
        data_won = ops.apply("logical_or", unnamed, ops.apply("equal", self._data(), result))
        updates_won = ops.apply(
            "equal", updates_of(ops, plan), gathered(ops, result, plan.selection)
        )
        own, given = (ops.astype(won, "int64") for won in (data_won, updates_won))
        ties = scattered(ops, own, plan.selection, given, "add", plan.include_self)
        return data_won, updates_won, ties

    def _data(self) -> T:
        data, initial = self.plan.data, self.plan.initial
        return data.value if initial is None else self.ops.full(data.shape, initial, data.dtype)

    def _update_tangents(self, tangents: Mapping[Tensor, T]) -> T:
        terms = []
        for access, other in (
            (self.plan.values, self.plan.scale),
            (self.plan.scale, self.plan.values),
        ):
            if access and isinstance(access.operand, Tensor) and access.operand in tangents:
                tangent = tangents[access.operand]
                terms.append(
                    self.ops.apply("multiply", self._factor(access, tangent), self._factor(other))
                    if other
                    else self._spread(access, tangent)
                )
        return self._total(*terms) if terms else self._zeros(())

    def _factor(self, access: Access, tensor: T | None = None) -> T:
        return only_kept(self.ops, self._spread(access, tensor), self.plan.selection, self.dtype)

    def _spread(self, access: Access, tensor: T | None = None) -> T:
        return spread(self.ops, access, self.plan.selection.shape, self.dtype, tensor)
