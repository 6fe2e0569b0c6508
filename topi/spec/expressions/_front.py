"""An expression as its users call it, with operands by keyword. Each package has a subclass."""

from collections.abc import Callable, Mapping
from functools import cached_property
from numbers import Real
from typing import Any

from .._checks import Checks
from .._tensors import Shape, Tensor, is_float
from ._derivative import changes_of
from ._parse import parse
from ._plan import Nests
from ._program import bind
from ._terms import Element, Name, walk


class Expression:
    def __init__(self, text: str, mode: str = "raise") -> None:
        check = Checks("expression")
        if not isinstance(text, str):
            raise check.error(TypeError, f"the text must be a str, not {type(text).__name__}")
        self.text, self.mode = str(text), check.mode(mode)
        parse(self.text)

    @cached_property
    def _first_uses(self) -> dict[str, Name | Element]:
        terms = [x for line in parse(self.text) for x in walk(*line.terms)]
        return {x.name: x for x in reversed(terms) if isinstance(x, Name | Element)}

    @cached_property
    def _targets(self) -> set[str]:
        return {line.target.name for line in parse(self.text)}

    @cached_property
    def _last(self) -> Element:
        return parse(self.text)[-1].target

    @property
    def _result(self) -> str:
        return self._last.name

    def __repr__(self) -> str:
        return f"expression({self.text!r}, mode={self.mode!r})"

    def _is_shape(self, check: Checks, name: str, value: object) -> bool:
        """Whether a value is meant as a target's shape. Raises for a name that the text lacks."""
        if name not in self._first_uses:
            known = ", ".join(sorted(self._first_uses))
            raise self._last.place.error(f"the text does not use {name}; its names are {known}")
        is_shape = isinstance(value, tuple | list) or check.as_length(value) is not None
        if name in self._targets and not is_shape and isinstance(value, Real | None):
            message = f"{name} is a target, so it must be an array or a shape"
            raise self._first_uses[name].place.error(message)
        return name in self._targets and is_shape

    def _empty_shape(self, check: Checks, name: str, value: Any) -> Shape:
        """Returns the shape of the empty array that carries a target's shape: `(*value, 0)`."""
        lengths = value if isinstance(value, tuple | list) else (value,)
        return *(check.length(f"a length of {name}", x) for x in lengths), 0

    def _operands(
        self,
        check: Checks,
        given: Mapping[str, Any],
        empty: Callable[[Shape], Any],
        leads: Callable[[Any], bool] = lambda operand: True,
    ) -> tuple[tuple[Any, ...], tuple[str, str, str]]:
        """Returns the operands and attributes for the `expression` operator.

        `empty` makes an array with no elements. A keyword with a suffix passes through. The first
        operand is one that `leads` accepts: the result's array, or else any array.
        """
        words = {}
        for name, value in given.items():
            if "." not in name and self._is_shape(check, name, value):
                words[f"{name}.shape"] = empty(self._empty_shape(check, name, value))
            else:
                words[name] = value
        ranked = {x for x in words if isinstance(self._first_uses.get(x), Element)}
        order = sorted(
            words,
            key=lambda x: (not leads(words[x]), x != self._result, x not in ranked, "." not in x),
        )
        program = bind(self.text, " ".join(order), False)
        for name in ranked:
            if isinstance(words[name], Real | None):
                message = f"{name} has subscripts, so it must be an array"
                raise self._first_uses[name].place.error(message)
        if not ranked and not any("." in x for x in words):
            raise self._last.place.error("nothing here is an array; pass the target or its shape")
        return tuple(map(words.__getitem__, order)), (
            self.text,
            " ".join(program.operands),
            self.mode,
        )


def ranges_as_text(plan: Nests) -> str:
    rows = []
    for line in plan.program.lines:
        ranges = (
            f"{name} in range({plan.length(x)}), axis {x.axis} of {x.name}"
            for name, x in line.loops.items()
        )
        name = line.target.name
        shape = ", ".join(map(str, plan.shapes[name]))
        rows += [str(line).split("\n")[-1].strip(), *(f"    for {x}" for x in ranges)]
        rows.append(f"    {name} is {plan.types.dtypes[name]}[{shape}]")
    return "\n".join(rows)


def derivatives_as_text(plan: Nests) -> str:
    changes, rows = changes_of(plan.program, plan.types, plan.mode), []
    linear, known = changes.linear, {changes.linear.result}
    for name, operand in plan.operands.items():
        if isinstance(operand, Tensor) and is_float(operand.dtype) and name in changes.names:
            for step in changes.steps_to(changes.names[name], known):
                definition = linear.definitions[step]
                if definition.other_factors:
                    rows.append(
                        f"{step} = other_factors({', '.join(definition.other_factors[:2])})"
                    )
                else:
                    rows.append(
                        changes.step(step)[0] if definition.lines else f"{step} = flat_positions()"
                    )
    return "\n".join(rows) or "none"
