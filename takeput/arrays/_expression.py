"""Expressions on arrays and tensors."""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from topi import spec
from topi.spec import Checks
from topi.spec.expressions import Listing, bind, derivatives_as_text, ranges_as_text

from .. import runtime
from ._dispatch import checked, run
from ._holders import holder_of
from ._launch import Launch
from ._operands import as_operands
from ._overlap import check_out, is_same_view
from ._pytorch import dynamo_is_tracing, is_tensor, under_dynamo
from ._segments import Grouped, Segments


class _Form(NamedTuple):
    """The part of a call's setup that depends only on its keywords and their values' classes."""

    names: tuple[str, ...]  # in the order of the operands
    shapes: tuple[int, ...]  # the positions in `names` of the targets that are passed as shapes
    attributes: tuple[str, str, str]
    check: Checks
    beside: str  # the operand that new arrays take their class from: a tensor if there is one


class ArrayExpression(spec.Expression):
    """An expression that runs as one kernel. Call it with its operands by keyword."""

    def __init__(self, text: str, mode: str = "raise") -> None:
        self._forms: dict[tuple[object, ...], _Form] = {}
        # Dynamo cannot trace the parser, so the traced call parses the text.
        if dynamo_is_tracing():
            self.text, self.mode = text, mode
        else:
            super().__init__(text, mode)

    def __call__(self, /, **given: Any) -> Any:
        if dynamo_is_tracing():
            parts = {k: x._grouped if isinstance(x, Segments) else x for k, x in given.items()}
            return under_dynamo().traced_expression(self.text, self.mode, parts)
        if "out" in given:
            return self._into_out(given)
        if (form := self._forms.get((*given, *map(type, given.values())))) is None:
            return run(spec.expression, *self._call(given))
        operands = [given[name] for name in form.names]
        for k in form.shapes:
            shape = self._empty_shape(form.check, form.names[k], operands[k])
            operands[k] = _empty(given[form.beside], shape)
        return run(spec.expression, tuple(operands), form.attributes)

    def explain(self, /, **given: Any) -> str:
        """Returns the call's loop ranges, rules and derivatives as text. Runs no kernel."""
        operands, attributes = self._call(given)
        holder = holder_of(operands[0])
        call = checked(spec.expression, as_operands(spec.expression, operands, holder), attributes)
        assert isinstance(call.plan, spec.Nests)
        rules = runtime.kernels.rules(Launch(holder, call, None, False, False).key())
        sections = {
            "Loops": ranges_as_text(call.plan),
            "Rules": "\n".join(rules),
            "Derivatives": derivatives_as_text(call.plan),
        }
        return "\n".join(
            f"{k}\n" + "\n".join(f"    {row}" for row in x.split("\n")) for k, x in sections.items()
        )

    def _into_out(self, given: dict[str, Any]) -> Any:
        out = given["out"]
        if "out" not in self._first_uses:
            del given["out"]
        # `out` is an ordinary operand of the expression.
        elif self._result != "out" or not hasattr(out, "shape"):
            return run(spec.expression, *self._call(given))
        if out is None:
            return self(**given)
        first = given.get(self._result)
        holder = holder_of(out)
        is_traced = holder.is_traced((out,))
        in_place = first is out or (
            isinstance(first, holder.type)
            and isinstance(out, holder.type)
            and not is_traced
            and is_same_view(holder, first, out)
        )
        operands, attributes = self._call(given, in_place)
        if not in_place or bind(*attributes[:2]).can_update:
            return run(spec.expression, operands, attributes, out)
        if not is_traced:
            check_out("expression", holder, out, out.shape, holder.dtype_name(out))
        # Autograd may save the target's initial values, which are about to be overwritten.
        before = out.clone() if is_tensor(out) and holder.must_record(operands) else out
        out[...] = run(spec.expression, (before, *operands[1:]), attributes)
        return out

    def _call(self, given: Mapping[str, Any], in_place: bool = False) -> tuple[Any, Any]:
        """Returns the operands and attributes. Caches a `_Form` if classes alone decide it."""
        parts = {k: x._grouped if isinstance(x, Segments) else x for k, x in given.items()}
        groups = {k: x for k, x in parts.items() if isinstance(x, Grouped)}
        words = parts | {k: x.ids for k, x in groups.items()}
        words = dict(sorted(words.items(), key=lambda item: not is_tensor(item[1])))
        beside = next(iter(words.values()), None)
        check, empty = holder_of(beside).checks("expression"), partial(_empty, beside)
        # With any tensor among the operands, a new result is a tensor.
        leads = (lambda _: True) if in_place else is_tensor
        if not self._targets <= given.keys():
            words |= {f"{k}.count": empty((len(x.offsets) - 1, 0)) for k, x in groups.items()}
        operands, attributes = self._operands(check, words, empty, leads)
        if in_place:  # only a scatter can write in place, so groupings are of no use
            return operands, attributes
        if not groups:
            order = [x.partition(".") for x in attributes[1].split()]
            shapes = tuple(k for k, (_, _, suffix) in enumerate(order) if suffix)
            form = _Form(tuple(x[0] for x in order), shapes, attributes, check, next(iter(words)))
            self._forms[(*given, *map(type, given.values()))] = form
            return operands, attributes
        program = bind(*attributes[:2])
        for name, group in groups.items():
            if self._grouping_pays(
                program, dict(zip(program.operands, operands, strict=True)), name, group
            ):
                grouping = {f"{name}.offsets": group.offsets, f"{name}.order": group.order}
                words |= {word: x for word, x in grouping.items() if x is not None}
        return self._operands(check, words, empty, leads)

    def _grouping_pays(
        self, program: Listing, words: Mapping[str, Any], name: str, group: Grouped
    ) -> bool:
        """Whether the ids' grouping matches every axis that they index, and speeds up the call."""
        axes = program.indexed_by(name)

        def length(array: str, axis: int) -> Any:
            if array in program.left_out:
                return length(*program.left_out[array][axis])
            shape = np.shape(words.get(array, words.get(f"{array}.shape")))
            return shape[axis] if axis < len(shape) else None

        if group.mode not in ("strict", self.mode) or any(
            length(*x) != len(group.offsets) - 1 for x in axes
        ):
            return False
        # On a CPU, scattering single elements is faster than gathering them in order.
        has_rows = any(len(x.subscripts) > 1 for x in program.elements if x.name in dict(axes))
        return bool(axes) and (
            has_rows or group.order is None or not getattr(group.ids, "is_cpu", True)
        )


def _empty(beside: Any, shape: Any) -> Any:
    return beside.new_empty(shape) if is_tensor(beside) else np.empty(shape, np.int8)


def expression(text: str, mode: str = "raise") -> ArrayExpression:
    """A function that runs the loops whose body is `text`, such as `y[dst[e], k] += x[src[e], k]`.

    It takes its operands by keyword. A target may be passed as its first values or as a shape.
    """
    return ArrayExpression(text, mode)
