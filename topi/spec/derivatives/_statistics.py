"""The derivatives of statistics. Each tangent is a weighted sum of the members' tangents."""

from collections.abc import Collection, Mapping
from functools import cached_property

from .._algebra import Algebra, T
from .._operator import Call
from .._primitives import gathered, only_kept
from .._segments import Statistic, segment_reduce
from .._statistics import Segmented
from .._tensors import Operand, Tensor, accumulator, is_float
from ._base import Derivative, derivative
from ._edges import End


class OnTensors(Segmented[T]):
    """The steps of a statistic, each as a call on whole tensors."""

    def __init__(self, ops: Algebra[T], plan: Statistic) -> None:
        self._ops, self.plan, plain = ops, plan, plan.plain
        self._count = plain.data.shape[plain.axis]

    @cached_property
    def values(self) -> T:  # type: ignore[override]
        values = self.plan.values
        if not is_float(values.dtype):
            return values.value
        return only_kept(self._ops, values.value, self.plan.plain.selection, values.dtype)

    @cached_property
    def sizes(self) -> T:  # type: ignore[override]
        ops, plain = self._ops, self.plan.plain
        ones, how = ops.full(plain.segments.shape, 1, "int64"), ("add", 0, plain.selection.mode)
        sizes = ops.call(segment_reduce, ones, plain.segments.value, self._count, *how)
        return ops.reshape(sizes, (self._count, *(1 for _ in plain.data.shape[plain.axis + 1 :])))

    def apply(self, function: str, *operands: T) -> T:
        return self._ops.apply(function, *operands)

    def number(self, number: Operand, dtype: str) -> T:
        return number.value if isinstance(number, Tensor) else self._ops.full((), number, dtype)

    def astype(self, tensor: T, dtype: str) -> T:
        return self._ops.astype(tensor, dtype)

    def reduce(self, by_member: T, reduction: str, dtype: str) -> T:
        plain = self.plan.plain
        grouping = End.of(plain.segments, plain.grouping).grouping
        how = self._count, reduction, plain.axis, plain.selection.mode, *grouping
        keep_dtype = dtype == self.plan.values.dtype  # it only matters to `plain`
        return self._ops.call(
            segment_reduce, by_member, plain.segments.value, *how, keep_dtype=keep_dtype
        )

    def spread(self, by_segment: T) -> T:
        plain = self.plan.plain
        whole = self._ops.broadcast_to(by_segment, plain.data.shape)
        return gathered(self._ops, whole, plain.selection)

    def plain(self) -> T:
        return self.reduce(self.plan.values.value, self.plan.reduce, self.plan.dtype)


class OfStatistic(Derivative[T], plans=(Statistic,)):
    """The derivative of a statistic.

    It is 0 where the result is NaN for lack of members, and where a standard deviation is 0.
    """

    plan: Statistic

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        if self.plan.values not in wanted or not is_float(self.dtype):
            return {}
        shares = self._steps.spread(self._scaled(self.ops.astype(incoming, self._wide)))
        return {self.plan.values: self.ops.astype(self._weighted(shares), self.dtype)}

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        terms = self._weighted(self.ops.astype(tangents[self.plan.values], self._wide))
        total = self._steps.reduce(terms, "add", self._wide)
        return self.ops.astype(self._scaled(total), self.dtype)

    @property
    def _wide(self) -> str:
        return accumulator(self.dtype)

    @cached_property
    def _steps(self) -> OnTensors[T]:
        return OnTensors(self.ops, self.plan)

    @cached_property
    def _weights(self) -> T:
        """Each member's weight: its deviation for var and std, and otherwise whether it counts."""
        steps, reduce = self._steps, self.plan.reduce
        if reduce in ("var", "std"):
            return steps.deviations()
        if reduce in ("nansum", "nanmean"):
            return steps.is_number()
        return steps.apply("equal", steps.values, steps.spread(self._again({})))

    def _weighted(self, by_member: T) -> T:
        ops, plain = self.ops, self.plan.plain
        if self.plan.reduce not in ("var", "std"):
            return ops.where(self._weights, by_member, self._wide)
        by_member = only_kept(ops, by_member, plain.selection, self._wide)
        return ops.apply("multiply", by_member, ops.astype(self._weights, self._wide))

    def _scaled(self, by_segment: T) -> T:
        """Multiplies `by_segment` by the factor that all the members of a segment share."""
        steps, reduce, wide = self._steps, self.plan.reduce, self._wide
        if reduce == "nansum":
            return by_segment
        if reduce not in ("var", "std"):
            return steps.per(by_segment, steps.count(self._weights), wide)
        is_constant = steps.is_zero(steps.freedom(), "int64")
        divisor = steps.number(0.5, wide)
        if reduce == "std":
            divisor = steps.astype(steps.dispersion(self._weights), wide)
            is_constant = steps.apply("logical_or", is_constant, steps.is_zero(divisor, wide))
        shares = steps.per(steps.replaced(is_constant, 0, by_segment, wide), steps.freedom(), wide)
        return steps.apply("divide", shares, steps.replaced(is_constant, 1, divisor, wide))


class OfFilled(Derivative[T], plans=(Statistic,)):
    """The derivative of a reduction with a `fill_value`."""

    plan: Statistic

    @staticmethod
    def suits(plan: Statistic) -> bool:
        return plan.fill_value is not None

    def __init__(self, ops: Algebra[T], call: Call, result: T | None = None) -> None:
        super().__init__(ops, call)
        operands, attributes = (*call.operands[:-1], None), tuple(call.attributes.values())
        self._unfilled = derivative(ops, call.operator.check(call.check, operands, attributes))

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        values, fill = self.plan.values, self.plan.fill_value
        found = self._unfilled.gradients(incoming, [values]) if values in wanted else {}
        if isinstance(fill, Tensor) and fill in wanted:
            found[fill] = self.ops.sum_to(self._if_empty(incoming), self.plan.results[0].shape, ())
        return found

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        shape = self.plan.results[0].shape
        terms = (
            self._unfilled.tangent({x: tangent})
            if x is self.plan.values
            else self._if_empty(self.ops.broadcast_to(tangent, shape))
            for x, tangent in tangents.items()
        )
        return self._total(*terms)

    def _if_empty(self, by_segment: T) -> T:
        steps = OnTensors(self.ops, self.plan)
        return self.ops.where(steps.is_zero(steps.sizes, "int64"), by_segment, self.dtype)
