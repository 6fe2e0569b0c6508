"""The texts of an expression's derivatives."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, lru_cache

from .._tensors import accumulator
from ._linear import Edge, Linearised
from ._program import GROUPING_SUFFIXES, Listing
from ._terms import ONE, TRUE, ZERO, Element, Line, Name, apply, both
from ._types import Types


class Changes:
    """Defines the gradients (reverse mode) or tangents (forward mode) that flow along the edges."""

    def __init__(
        self, program: Listing, types: Types, mode: str, tangents: frozenset[str] | None
    ) -> None:
        self.linear = linear = Linearised(program, types, mode)
        self._operands, self.step = program.operands, cache(self._step)
        is_reverse = tangents is None
        seeds = [linear.result] if tangents is None else sorted(tangents)
        self.names = {x: linear.fresh(f"d_{x}") for x in seeds}  # array -> its gradient or tangent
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

        It includes the pointwise lines that it needs, so that their arrays are never written out.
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
    program: Listing, types: Types, mode: str, tangents: frozenset[str] | None = None
) -> Changes:
    """Returns forward-mode `Changes` for the operands in `tangents`, or reverse-mode if None."""
    return Changes(program, types, mode, tangents)
