"""The checks in a stage, taken out of it so that a rule can choose when to make them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Buffer, Code, Expr, Failure, Position, Requirement, Root, i64

from ._stages import Axes, Axis, Stage, every, loads, size

_CANONICAL = [tir.variable("axis") for _ in range(64)]


@dataclass(frozen=True, eq=False)
class Check:
    """`valid` must hold at every point of `axes`."""

    axes: Axes
    valid: Expr
    failure: Failure
    # Where this holds, the check must run before the stage, which cannot catch the failure itself.
    make_first: Expr
    can_fail_midway: bool = False  # if true, the stage sets a flag when it meets a failure

    @staticmethod
    def of(requirement: Requirement, axes: Axes) -> "Check":
        return Check(axes, requirement.valid(), requirement.failure(), tir.TRUE)

    def map(self, change: Callable[[Any], Any]) -> "Check":
        axes = tuple(Axis(axis.var, change(axis.extent)) for axis in self.axes)
        failure = replace(self.failure, numbers=tuple(map(change, self.failure.numbers)))
        return replace(self, axes=axes, valid=change(self.valid), failure=failure)

    def is_same(self, other: "Check") -> bool:
        return self.failure.template == other.failure.template and tir.equal(
            self._form(), other._form()
        )

    def _form(self) -> list[Expr]:
        names = dict(zip((axis.var for axis in self.axes), _CANONICAL, strict=False))
        return list(tir.substitute([self.valid, *(axis.extent for axis in self.axes)], names))


def requirement_checks(stage: Stage) -> list[Check]:
    requirements = map(Requirement.of, tir.calls(stage.parts(), tir.REQUIRE))
    return [Check.of(each, _axes_of(stage, each.valid())) for each in requirements]


def position_checks(stage: Stage) -> list[Check]:
    return list(filter(None, (position_check(stage, x) for x in tir.positions(stage.parts()))))


def position_check(stage: Stage, index: Position) -> Check | None:
    if tir.is_constant(index.valid(), 1):
        return None
    axes = _axes_of(stage, [index.raw, index.valid()])
    others = tuple(a for a in stage.all_axes() if a not in axes and not loads(a.extent))
    idle, no_room = size(others).equal(0), index.length.equal(0)
    if index.raises:
        return Check(axes, index.valid(), index.failure(), tir.any_of([idle, no_room]), True)
    return Check(axes, tir.any_of([idle, index.valid()]), index.failure(), no_room)


def without_requirements(root: Root, only: Sequence[Expr] | None = None) -> Root:
    """Replaces the requirement markers in `root`, or `only` those given, with true."""

    def fold(node: Expr) -> Expr:
        if isinstance(node, tirx.And):
            return tirx.all(node.a, node.b)
        if tir.is_call(node, tir.REQUIRE) and (
            only is None or any(tir.equal(node, call) for call in only)
        ):
            return tir.TRUE
        if tir.is_call(node, tir.IF_THEN_ELSE):
            condition, then, _ = node.args
            return then if tir.is_constant(condition, 1) else node
        return node

    return tir.rewrite(root, (tirx.And, tvm.ir.Call), fold)


def _axes_of(stage: Stage, expr: object) -> Axes:
    """The axes that `expr` depends on, with those that their extents depend on."""
    needed: list[Any] = [expr]
    axes: Axes = ()
    for axis in reversed(stage.all_axes()):
        if tir.uses(needed, axis.var):
            needed.append(axis.extent)
            axes = (axis, *axes)
    return axes


def report(code: Code, failed: Buffer, check: Check) -> None:
    """Emits code that records the first failure of `check`, unless `failed` is already set."""
    with (
        code.when(failed[0].equal(0)),
        every(code, check.axes) as at,
        code.when(tirx.all(failed[0].equal(0), tirx.Not(tir.substitute(check.valid, at)))),
    ):
        check.failure.record(code, tir.substitute(list(check.failure.numbers), at))
        code.store(failed, 0, i64(1))
