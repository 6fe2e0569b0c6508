"""An expression's derivatives, as calls of further expressions."""

from collections.abc import Collection, Mapping
from typing import Any

from .._algebra import T
from .._checks import Checks
from .._operator import Call
from .._tensors import Tensor, is_float, product
from .._writes import scatter
from ..expressions import Changes, Nests, changes_of, expression
from ._base import Derivative, derivative


class OfExpression(Derivative[T], plans=(Nests,)):
    plan: Nests

    @classmethod
    def reads(cls, call: Call) -> tuple[list[bool], bool]:
        plan = call.plan
        assert isinstance(plan, Nests)
        changes = changes_of(plan.program, plan.types, plan.mode)
        wanted = [changes.names[x] for x in plan.operands if x in changes.names]
        known = {changes.linear.result}
        steps = [x for name in wanted for x in changes.steps_to(name, known)]
        texts = (changes.step(x) for x in steps if changes.linear.definitions[x].lines)
        read = {word for _, words in texts for word in words}
        operands = [x for word, x in plan.operands.items() if word in read]
        return [any(x is y for y in operands) for x in call.operands], changes.linear.result in read

    def gradients(self, incoming: T, wanted: Collection[Tensor]) -> dict[Tensor, T]:
        plan = self.plan
        changes = changes_of(plan.program, plan.types, plan.mode)
        values = self._known(changes) | {changes.names[changes.linear.result]: incoming}
        return {
            x: self._value(changes, changes.names[name], values)
            if name in changes.names
            else self.ops.full(x.shape, 0, x.dtype)
            for name, x in plan.operands.items()
            if isinstance(x, Tensor) and x in wanted and is_float(x.dtype) and "." not in name
        }

    def tangent(self, tangents: Mapping[Tensor, T]) -> T:
        plan = self.plan
        tensors = ((name, x) for name, x in plan.operands.items() if isinstance(x, Tensor))
        given = {name: tangents[x] for name, x in tensors if x in tangents and "." not in name}
        changes = changes_of(plan.program, plan.types, plan.mode, frozenset(given))
        if changes.linear.result not in changes.names:
            return self._zeros(plan.results[0].shape)
        values = self._known(changes) | {changes.names[x]: y for x, y in given.items()}
        return self._value(changes, changes.names[changes.linear.result], values)

    def _known(self, changes: Changes) -> dict[str, Any]:
        values = {
            word: x.value if isinstance(x, Tensor) else x for word, x in self.plan.operands.items()
        }
        return values if self.result is None else values | {changes.linear.result: self.result}

    def _value(self, changes: Changes, wanted: str, values: dict[str, Any]) -> T:
        ops, linear = self.ops, changes.linear

        def shape_of(name: str) -> list[Any]:
            if name not in linear.definitions:
                return list(self.plan.shapes[name])
            return list(map(self.plan.length, linear.shape_of(name)))

        def operand(word: str) -> Any:
            name, _, suffix = word.partition(".")
            if suffix not in ("like", "shape"):
                return values[word]
            dtype = linear.types.dtypes[name] if suffix == "like" else "int8"
            return ops.full([*shape_of(name), 0], 0, dtype)

        for name in changes.steps_to(wanted, set(values)):
            definition, shape = linear.definitions[name], shape_of(name)
            if definition.lines:
                text, words = changes.step(name)
                attributes = text, " ".join(words), linear.mode
                values[name] = ops.run(expression, list(map(operand, words)), attributes)
            elif definition.other_factors:
                factors, places, target = definition.other_factors
                size = product(shape_of(target))
                values[name] = self._other_factors(
                    values[factors], values[places], shape, size, definition.dtype
                )
            else:
                values[name] = ops.reshape(ops.arange(product(shape)), shape)
        return values[wanted]

    def _other_factors(self, factors: T, places: T, shape: list[Any], size: Any, dtype: str) -> T:
        """Returns each factor's product of the others, by the zero-safe gradient of `scatter`."""
        ops, count = self.ops, product(shape)
        ones = ops.full((size,), 1, dtype)
        places = ops.apply("subtract", ops.reshape(places, (count,)), ops.full((), 1, "int64"))
        updates = Tensor((count,), dtype, ops.reshape(factors, (count,)))
        operands = Tensor((size,), dtype, ones), updates, Tensor((count,), "int64", places)
        check: Checks = type(self.call.check)(expression.name)
        call = scatter.check(check, operands, ("along 0 0", "skip", "mul", True, False))
        return ops.reshape(derivative(ops, call).gradients(ones, [updates])[updates], shape)
