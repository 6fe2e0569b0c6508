"""Follows a state through a function: the views of it, and the writes that make its versions.

A functional graph spells a write through views as the views, the write, and then the inverse of
each view, which puts the changed part back. Only the write itself has anything to do.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import tvm
from tvm import relax

from topi import spec
from topi.tir import Coords, Expr, equal, i64, is_call, simplify, variable

from .._calls import checked, operator_of
from .._nodes import Builder, CallNode, Node, described, has_shape, shape_of
from .._views import VIEW, reshape_call
from ._graph import CALL_TIR
from ._legalize import RESHAPES
from ._moves import Move

_COPY_ABOVE_FRACTION = 1 / 4  # of the state; a copy then moves fewer bytes than the journal


@dataclass(frozen=True, eq=False)
class ViewStep:
    """One view of a chain."""

    call: CallNode  # as the graph spells it
    kernel_call: Any
    move: Move
    is_reshape: bool


@dataclass(frozen=True, eq=False)
class Version:
    """One value of the state: the initial one, or that after a write to a view of the previous."""

    result: Node | None = None  # of the write
    target: "View | None" = None

    def history(self) -> list["Version"]:
        return [*self.target.version.history(), self] if self.target else [self]


@dataclass(frozen=True, eq=False)
class View:
    version: Version
    steps: tuple[ViewStep, ...] = ()

    def place(self, coords: Coords) -> list[Expr]:
        for step in reversed(self.steps):
            coords = step.move.place(coords)
        return list(coords)

    @property
    def is_part(self) -> bool:
        """Whether a step indexes the state, so that a kernel copies out some of its elements."""
        return any(operator_of(step.call) for step in self.steps)


def views_of(builder: Builder, bindings: Sequence[Any], old: Node, new: Node) -> dict[Node, View]:
    """Returns the variables that are views of the state, or none if `new` needs a copy."""
    last = _Tracer(builder, old, None).run(bindings).get(new)
    if last is None or last.steps or not last.version.target:
        return {}
    writes = {version.result for version in last.version.history()}
    views = _Tracer(builder, old, writes).run(bindings)
    return views if new in views and not views[new].steps else {}


def checked_write(call: CallNode) -> spec.Call:
    operator = operator_of(call)
    assert operator is not None
    return checked(operator, [described(operator.name, x) for x in call.args], call.attrs)


class _Tracer:
    def __init__(self, builder: Builder, state: Node, writes: Collection[Any] | None) -> None:
        """Counts only `writes` as changes of the state, or every small write if that is None."""
        self._builder, self._state, self._writes = builder, state, writes
        self._views = {state: View(Version())}

    def run(self, bindings: Sequence[Any]) -> dict[Node, View]:
        for binding in bindings:
            var, call = binding.var, binding.value
            if not isinstance(binding, relax.VarBinding) or not isinstance(call, relax.Call):
                continue
            operands = call.args[1].fields if is_call(call, CALL_TIR) else call.args
            source = self._views.get(operands[0]) if operands and has_shape(var) else None
            view = source and (
                self._put_back(source, call)
                or self._written(source, var, call)
                or self._viewed(source, call)
            )
            if view:
                self._views[var] = view
        return self._views

    def _viewed(self, source: View, call: Any) -> View | None:
        builder = self._builder
        if any(is_call(call, name) for name in RESHAPES):
            kernel_call = reshape_call(builder, call.args[0], shape_of(call))
        elif is_call(call, "relax.permute_dims") or _is_basic(call, spec.index, call.args[1:]):
            kernel_call = call.op.get_attr("FLegalize")(builder, call)
        elif is_call(call, CALL_TIR) and VIEW in builder.get()[call.args[0]].attrs:
            kernel_call = call
        else:
            return None
        kernel_call, kernels = builder.normalize(kernel_call), builder.get()
        if not (move := Move.of(kernel_call, kernels.__getitem__)) or not move.is_exact:
            return None
        step = ViewStep(call, kernel_call, move, VIEW in kernels[kernel_call.args[0]].attrs)
        return View(source.version, _without_round_trip((*source.steps, step)))

    def _written(self, source: View, var: Node, call: CallNode) -> View | None:
        if operator_of(call) is None or (self._writes is not None and var not in self._writes):
            return None
        if not isinstance(plan := checked_write(call).plan, spec.Write):
            return None
        count, size = spec.product(plan.selection.shape), spec.product(shape_of(self._state))
        if isinstance(count, int) and isinstance(size, int) and count > size * _COPY_ABOVE_FRACTION:
            return None
        if plan.initial is not None or not plan.data.value.same_as(call.args[0]):
            return None
        return View(Version(var, source), source.steps)

    def _put_back(self, source: View, call: CallNode) -> View | None:
        """Matches `a[key] = part`, where `part` is `a[key]` after writes that stayed inside it."""
        if not _is_basic(call, spec.index_put, call.args[1:-1]) or call.args[-1] not in self._views:
            return None
        part, depth = self._views[call.args[-1]], len(source.steps)
        if len(part.steps) <= depth or not all(map(_is_same, source.steps, part.steps)):
            return None
        taken, *renames = part.steps[depth:]
        if operator_of(taken.call) is not spec.index or not all(map(_is_rename, renames)):
            return None
        is_same_key = taken.call.attrs.form == call.attrs.form and equal(
            list(taken.call.args[1:]), list(call.args[1:-1])
        )
        history = part.version.history()
        if not is_same_key or call.attrs.accumulate or source.version not in history:
            return None
        for later in history[history.index(source.version) + 1 :]:
            steps = later.target.steps if later.target else ()
            if len(steps) <= depth or not all(map(_is_same, part.steps[: depth + 1], steps)):
                return None
        return View(part.version, source.steps)


def _is_basic(call: Any, operator: spec.Operator, key: Sequence[Any]) -> bool:
    """Whether `call` is a call of `operator` with a key of integers and slices."""
    return operator_of(call) is operator and all(map(tvm.ir.is_prim_expr, key))


def _is_rename(step: ViewStep) -> bool:
    return step.is_reshape and equal(step.move.place(step.move.axes), step.move.axes)


def _is_same(first: ViewStep, second: ViewStep) -> bool:
    axes = first.move.axes
    is_same_shape = equal(first.call.ty, second.call.ty)
    return is_same_shape and equal(first.move.place(axes), second.move.place(axes))


def _without_round_trip(steps: tuple[ViewStep, ...]) -> tuple[ViewStep, ...]:
    """Drops the last steps if they lead back to the tensor that they started from."""
    ty = steps[-1].call.ty
    coords: list[Expr] = [variable("at") for _ in range(ty.ndim)]
    place, only_reshapes = coords, True
    for depth, step in reversed(list(enumerate(steps))):
        place, only_reshapes = step.move.place(place), only_reshapes and step.is_reshape
        if equal(step.move.source.ty, ty) and (only_reshapes or _are_equal(place, coords, ty)):
            return steps[:depth]
    return steps


def _are_equal(first: Coords, second: Coords, ty: Any) -> bool:
    triples = zip(first, second, ty.shape.values, strict=True)
    return all(equal(n, i64(1)) or equal(simplify(x), y) for x, y, n in triples)
