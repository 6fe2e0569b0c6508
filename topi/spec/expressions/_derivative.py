"""Derivatives of an expression, as calls of further expressions."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from typing import Any

from .._algebra import T
from .._checks import Checks
from .._operator import Call
from .._tensors import Tensor, accumulator, is_float, product
from .._writes import scatter
from ..derivatives import Derivative, derivative
from ._linear import Edge, Linearised
from ._plan import Loops, expression
from ._program import GROUPING_SUFFIXES, Program
from ._terms import ONE, TRUE, ZERO, Element, Line, Name, apply, both
from ._types import Types


class Changes:
    """Definitions of the changes that flow along the edges: back from the result, or forwards."""

    def __init__(
        self, program: Program, types: Types, mode: str, tangents: frozenset[str] | None
    ) -> None:
        self.linear = linear = Linearised(program, types, mode)
        self._operands, self.step = program.operands, cache(self._step)
        is_reverse = tangents is None
        seeds = [linear.result] if tangents is None else sorted(tangents)
        self.names = {x: linear.fresh(f"d_{x}") for x in seeds}  # of each array's change
        self.given = {*program.operands, *self.names.values()}
        for edge in reversed(linear.edges) if is_reverse else linear.edges:
            cause, effect = (edge.line.target, edge.source)[:: 1 if is_reverse else -1]
            if cause.name in self.names:
                self._add(edge, cause, effect, is_reverse)

    def steps_to(self, name: str, known: set[str]) -> Iterator[str]:
        """The arrays to compute for `name`, in order. They are added to `known`."""
        if name not in known and name not in self.given:
            known.add(name)
            definition = self.linear.definitions[name]
            needed = (
                self.step(name)[1] if definition.lines else (definition.other_factors or ())[:2]
            )
            for word in needed:
                yield from () if "." in word else self.steps_to(word, known)
            yield name

    def _add(
        self, edge: Edge, cause: Element | Name, effect: Element | Name, is_reverse: bool
    ) -> None:
        linear = self.linear
        if effect.name not in self.names:
            dtype = linear.types.dtypes[effect.name]
            is_final = effect.name in self._operands if is_reverse else effect.name == linear.result
            self.names[effect.name] = linear.fresh(f"d_{effect.name}")
            shape = linear.shape_of(effect.name)
            linear.define(self.names[effect.name], shape, dtype if is_final else accumulator(dtype))
        change = replace(cause, name=self.names[cause.name])
        value = change if edge.factor == ONE else apply("multiply", change, edge.factor)
        if edge.condition != TRUE:
            value = apply("where", edge.condition, value, ZERO)
        is_filled = linear.mode == "fill" and edge.line.looks_up(change)
        guard = both(edge.line.guard, apply("exists", change) if is_filled else TRUE)
        target = Element(self.names[effect.name], getattr(effect, "subscripts", ()))
        linear.definitions[target.name].lines.append(
            Line(target, "add", value, guard, edge.line.loops)
        )

    def _step(self, name: str) -> tuple[str, tuple[str, ...]]:
        """The text that computes an array, and its operands.

        It takes in the pointwise lines that it needs, so that their arrays are never written out.
        """
        definitions, lines, read = self.linear.definitions, list[Line](), dict[str, None]()
        targets: dict[str, None] = {}

        def include(target: str) -> None:
            targets[target] = None
            for line in definitions[target].lines:
                for source in (x.name for x in line.reads):
                    own = definitions[source].lines if source in definitions else []
                    if not own or not all(x.is_pointwise for x in own):
                        read[source] = None
                    elif source not in targets:
                        include(source)
            lines.extend(definitions[target].lines)

        include(name)
        ranges = (x.loops[k].name for x in lines for k in x.loops.keys() - x.own_loops().keys())
        shaped = sorted({x for x in ranges if x not in read and x not in targets})
        groupings = (f"{x}.{suffix}" for x in read for suffix in GROUPING_SUFFIXES)
        return "\n".join(map(str, lines)), (
            *(f"{x}.like" for x in targets),
            *read,
            *(f"{x}.shape" for x in shaped),
            *(x for x in groupings if x in self._operands),
        )


@lru_cache(256)
def changes_of(
    program: Program, types: Types, mode: str, tangents: frozenset[str] | None = None
) -> Changes:
    """Forward from the operands that have `tangents`, or without them in reverse."""
    return Changes(program, types, mode, tangents)


class OfExpression(Derivative[T], plans=(Loops,)):
    plan: Loops

    @classmethod
    def reads(cls, call: Call) -> tuple[list[bool], bool]:
        plan = call.plan
        assert isinstance(plan, Loops)
        changes = changes_of(plan.program, plan.types, plan.mode)
        wanted = [changes.names[x] for x in plan.operands if x in changes.names]
        known = {changes.linear.result}
        steps = [x for name in wanted for x in changes.steps_to(name, known)]
        texts = (changes.step(x) for x in steps if changes.linear.definitions[x].lines)
        read = {word for _, words in texts for word in words}
        return [x in read for x in plan.operands], changes.linear.result in read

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
        values = dict(zip(self.plan.operands, self.call.with_operands({}), strict=True))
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
        """The gradient of a scattered product, which knows how to treat zeros."""
        ops, count = self.ops, product(shape)
        ones = ops.full((size,), 1, dtype)
        places = ops.apply("subtract", ops.reshape(places, (count,)), ops.full((), 1, "int64"))
        updates = Tensor((count,), dtype, ops.reshape(factors, (count,)))
        operands = Tensor((size,), dtype, ones), updates, Tensor((count,), "int64", places)
        check: Checks = type(self.call.check)(expression.name)
        call = scatter.check(check, operands, ("along 0 0", "skip", "mul", True, False))
        return ops.reshape(derivative(ops, call).gradients(ones, [updates])[updates], shape)
