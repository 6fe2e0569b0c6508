"""The derivative of a product by one of its factors is the product of the others."""

from collections.abc import Collection, Mapping
from functools import partial

from .._algebra import T
from .._plans import Read, Write
from .._primitives import gathered, only_kept, scattered, updates_of
from .._reads import product_remainder
from .._tensors import Tensor, accumulator
from ._base import Derivative
from ._writes import OfWrite

_UNREACHABLE_ORDER = 2**62  # a derivative order too high ever to be requested


class OfProduct(OfWrite[T], plans=(Write,)):
    @staticmethod
    def suits(plan: Write) -> bool:
        return plan.reduction == "mul"

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        ops, plan = self.ops, self.plan
        terms = ops.apply("multiply", self._other_factors(), self._update_tangents(tangents))
        total = scattered(
            ops, self._zeros(plan.data.shape), plan.selection, terms, "add", is_total=True
        )
        if plan.data not in tangents:
            return total
        return self._total(total, self._through_data(tangents[plan.data]))

    def _shares(self, incoming: T, wanted: Collection[Tensor]) -> tuple[T | None, T | None]:
        ops, plan = self.ops, self.plan
        to_data = self._through_data(incoming) if plan.data in wanted else None
        if all(x is plan.data for x in wanted):
            return to_data, None
        own = gathered(ops, incoming, plan.selection)
        return to_data, ops.apply("multiply", own, self._other_factors())

    def _through_data(self, change: T) -> T:
        ops, plan = self.ops, self.plan
        if not plan.include_self:
            return scattered(ops, change, plan.selection, 0, "update")
        return scattered(ops, change, plan.selection, updates_of(ops, plan), "mul")

    def _other_factors(self) -> T:
        """For each update, the product of all the other factors of its destination.

        Only nonzero factors can be divided out. The zeros are kept as a polynomial, whose value is
        0 but whose derivatives are not. It is exact for up to three other zeros. With more, its
        derivatives are 0 too, up to the order that `product_remainder` refuses.
        """
        ops, plan, wide = self.ops, self.plan, accumulator(self.dtype)
        updates = only_kept(ops, ops.astype(updates_of(ops, plan), wide), plan.selection, wide, 1)

        def number(value: int, dtype: str = wide) -> T:
            return ops.full((), value, dtype)

        def others(values: T, reduction: str, dtype: str = wide) -> T:
            start = ops.full(plan.data.shape, int(reduction == "mul"), dtype)
            total = scattered(ops, start, plan.selection, values, reduction)
            undo = "divide" if reduction == "mul" else "subtract"
            return ops.apply(undo, gathered(ops, total, plan.selection), values)

        is_zero = ops.apply("equal", updates, number(0))
        zeros = ops.where(is_zero, updates, wide)
        count = others(ops.astype(is_zero, "int64"), "add", "int64")
        times, less = (partial(ops.apply, name) for name in ("multiply", "subtract"))
        # Newton's identities give the product of one, two or three numbers from their power sums.
        squares = times(zeros, zeros)
        first, second, third = (others(x, "add") for x in (zeros, squares, times(squares, zeros)))
        of_two = ops.apply("divide", less(times(first, first), second), number(2))
        thrice = ops.apply("add", times(first, less(of_two, second)), third)
        products = number(1), first, of_two, ops.apply("divide", thrice, number(3))
        is_whole = ops.apply("less", count, number(len(products), "int64"))
        order = ops.apply("where", is_whole, number(_UNREACHABLE_ORDER, "int64"), count)
        factor = ops.call(product_remainder, first, ops.apply("negative", order))
        for how_many, term in enumerate(products):
            applies = ops.apply("equal", count, number(how_many, "int64"))
            factor = ops.apply("where", applies, term, factor)
        nonzero = others(ops.apply("where", is_zero, number(1), updates), "mul")
        result = ops.apply("multiply", nonzero, factor)
        if plan.include_self:
            own = ops.astype(gathered(ops, self._data(), plan.selection), wide)
            result = ops.apply("multiply", result, own)
        return ops.astype(result, self.dtype)


class OfRemainder(Derivative[T], plans=(Read,)):
    """The derivative of `product_remainder`: the same zeros, with the countdown one step on."""

    @staticmethod
    def suits(plan: Read) -> bool:
        return bool(plan.refusal)

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        source = self.call.operands[0]
        return {source: self.tangent({source: incoming})}

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        ops, (source, countdown) = self.ops, self.call.operands
        later = ops.apply("add", countdown.value, ops.full((), 1, countdown.dtype))
        return ops.apply("multiply", tangents[source], self._again({countdown: later}))
