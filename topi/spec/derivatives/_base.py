"""What the derivatives of all plans share."""

from collections.abc import Collection, Mapping
from typing import Any, Generic

from .._algebra import Algebra, T
from .._operator import Call
from .._plans import Plan
from .._tensors import Operand, Shape, Tensor, accumulator

_BY_PLAN: dict[type, list[type["Derivative[Any]"]]] = {}


class Derivative(Generic[T]):
    """The derivative of one call, whose operands' `value`s are tensors of `ops`.

    A subclass names the `plans` that it handles. The last one registered whose `suits` holds is
    used.
    """

    reads_result = False

    def __init_subclass__(cls, plans: tuple[type[Plan], ...] = ()) -> None:
        super().__init_subclass__()
        for plan in plans:
            _BY_PLAN.setdefault(plan, []).append(cls)

    @staticmethod
    def suits(plan: Any) -> bool:
        return True

    @classmethod
    def reads(cls, call: Call) -> tuple[list[bool], bool]:
        """Whether it needs the values of each operand, and those of the result."""
        roles = call.operator.roles_of(len(call.operands))
        return [not (call.plan.is_linear and x.has_data_type) for x in roles], cls.reads_result

    def __init__(self, ops: Algebra[T], call: Call, result: T | None = None) -> None:
        self.result = result  # the call's own, where the caller has kept it
        self.ops, self.call, self.plan = ops, call, call.plan
        self.dtype = call.plan.results[0].dtype

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        """Returns the `wanted` operands' gradients. One that is left out has no gradient."""
        raise self.call.check.error(NotImplementedError, "there is no gradient")

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        """Returns the result's tangent. An operand that is missing from `tangents` is constant."""
        raise self.call.check.error(NotImplementedError, "there is no forward derivative")

    def _again(self, changed: Mapping[Tensor, T]) -> T:
        call = self.call
        attributes = tuple(call.attributes.values())
        return self.ops.run(call.operator, call.with_operands(changed), attributes)

    def _zeros(self, shape: Shape) -> T:
        return self.ops.full(shape, 0, self.dtype)

    def _with_tangents(self, tangents: Mapping[Tensor, T], *linear: Operand) -> T:
        """Repeats the call on the tangents of `linear`, the operands it is jointly linear in."""
        tensors = [x for x in linear if isinstance(x, Tensor)]
        return self._again({x: tangents.get(x, self._zeros(x.shape)) for x in tensors})

    def _total(self, *terms: T) -> T:
        first, *rest = terms
        return self.ops.apply("add", first, self._total(*rest)) if rest else first

    def _divided(self, tensor: T, counts: T) -> T:
        """Returns `tensor / max(counts, 1)`. Half types divide in float32, to hold large counts."""
        ops, wide = self.ops, accumulator(self.dtype)
        divisor = ops.astype(ops.apply("maximum", counts, ops.full((), 1, "int64")), wide)
        return ops.astype(ops.apply("divide", ops.astype(tensor, wide), divisor), self.dtype)


def derivative_class(plan: Plan) -> type[Derivative[Any]]:
    kinds = (x for base in type(plan).__mro__ for x in reversed(_BY_PLAN.get(base, ())))
    return next((x for x in kinds if x.suits(plan)), Derivative)


def derivative(ops: Algebra[T], call: Call, result: T | None = None) -> Derivative[T]:
    """Returns the derivative of `call`. Passing its `result` saves recomputing that."""
    return derivative_class(call.plan)(ops, call, result)
