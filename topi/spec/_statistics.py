"""The reductions that are made of several others: counts, variances, and those that skip NaN.

Each formula is written once, on `Segmented`. A kernel, vmap, ONNX export and the derivatives all
implement that interface.
"""

import math
from abc import ABC, abstractmethod
from typing import Generic

from ._algebra import T
from ._segments import SKIPPING_NAN, Statistic
from ._tensors import Operand, accumulator


class Segmented(ABC, Generic[T]):
    """Arithmetic on tensors that have a slice for each member, or one for each segment."""

    plan: Statistic
    values: T
    sizes: T  # how many members each segment has

    @abstractmethod
    def apply(self, function: str, *operands: T) -> T:
        """Applies the elementwise function that has this name in NumPy."""

    @abstractmethod
    def number(self, number: Operand, dtype: str) -> T: ...

    @abstractmethod
    def astype(self, tensor: T, dtype: str) -> T: ...

    @abstractmethod
    def reduce(self, by_member: T, reduction: str, dtype: str) -> T:
        """Each segment's add, max or min of a tensor of type `dtype`."""

    @abstractmethod
    def spread(self, by_segment: T) -> T:
        """Returns, for each member, the slice of `by_segment` that belongs to its segment."""

    @abstractmethod
    def plain(self) -> T:
        """The result of `plan.plain`."""

    def result(self) -> T:
        plan = self.plan
        if plan.reduce == "count":
            found = self.sizes
        elif plan.reduce in ("var", "std"):
            found = self.astype(self.dispersion(self.deviations()), plan.dtype)
        elif plan.reduce in SKIPPING_NAN:
            found = self.astype(self.skipping_nan(), plan.dtype)
        else:
            found = self.plain()
        if plan.fill_value is None and plan.reduce in ("count", "nansum"):
            return found
        fill = self.number(0 if plan.fill_value is None else plan.fill_value, plan.dtype)
        return self.apply("where", self.is_zero(self.sizes, "int64"), fill, found)

    def deviations(self) -> T:
        """Returns each value minus its segment's mean, in float64 to limit cancellation."""
        values = self.astype(self.values, "float64")
        means = self.per(self.reduce(values, "add", "float64"), self.sizes, "float64")
        return self.apply("subtract", values, self.spread(means))

    def freedom(self) -> T:
        """The divisor of a variance, or 0 where there are too few members."""
        excess = self.apply("subtract", self.sizes, self.number(self.plan.ddof, "int64"))
        return self.apply("maximum", excess, self.number(0, "int64"))

    def dispersion(self, deviations: T) -> T:
        """The variance or the standard deviation, in float64."""
        squares = self.reduce(self.apply("multiply", deviations, deviations), "add", "float64")
        found = self.per(squares, self.freedom(), "float64")
        if self.plan.reduce == "std":  # kept away from 0, where a root has no finite derivative
            is_flat = self.is_zero(found, "float64")
            root = self.apply("sqrt", self.replaced(is_flat, 1, found, "float64"))
            found = self.replaced(is_flat, 0, root, "float64")
        return self.replaced(self.is_zero(self.freedom(), "int64"), math.nan, found, "float64")

    def skipping_nan(self) -> T:
        """Reduces the values that are not NaN, and returns the result in the accumulator type."""
        reduction, wide = SKIPPING_NAN[self.plan.reduce], accumulator(self.plan.dtype)
        neutral = {"max": -math.inf, "min": math.inf}.get(reduction, 0)
        values = self.astype(self.values, wide)
        numbers = self.replaced(self.apply("isnan", values), neutral, values, wide)
        found = self.reduce(numbers, "add" if reduction == "mean" else reduction, wide)
        if reduction == "add":
            return found
        count = self.count(self.is_number())
        found = self.per(found, count, wide) if reduction == "mean" else found
        return self.replaced(self.is_zero(count, "int64"), math.nan, found, wide)

    def is_number(self) -> T:
        values = self.astype(self.values, accumulator(self.plan.dtype))
        return self.apply("logical_not", self.apply("isnan", values))

    def count(self, is_counted: T) -> T:
        return self.reduce(self.astype(is_counted, "int64"), "add", "int64")

    def per(self, total: T, count: T, dtype: str) -> T:
        """`total / count`, where a count of 0 divides by 1."""
        divisor = self.apply("maximum", count, self.number(1, "int64"))
        return self.apply("divide", total, self.astype(divisor, dtype))

    def is_zero(self, tensor: T, dtype: str) -> T:
        return self.apply("equal", tensor, self.number(0, dtype))

    def replaced(self, condition: T, number: float, tensor: T, dtype: str) -> T:
        """`tensor`, with `number` where `condition` holds."""
        return self.apply("where", condition, self.number(number, dtype), tensor)
