"""A min or max that ignores old values is two scatters, of which the first only fills."""

from dataclasses import replace

from topi.spec import accumulator
from topi.tir import Expr, Var, dtype_of, equal, identity, substitute, variable

from ._program import Step
from ._stages import Accumulate, Axes, Scatter

_POINTS = [variable("axis") for _ in range(64)]


def without_fill(first: Step, second: Step) -> Step | None:
    """Both as one step, if they are such a pair. It suits rules that see a whole total at once."""
    fill, stage = first.stage, second.stage
    if type(fill) is not Scatter or type(stage) is not Scatter:
        return None
    if fill.combiner != "update" or stage.combiner not in ("min", "max"):
        return None
    filled, written = (comparable(x.axes, [x.target, x.guard, x.only_if]) for x in (fill, stage))
    if not equal([fill.value, *filled], [identity(stage.combiner, dtype_of(fill.value)), *written]):
        return None
    value = stage.value.astype(accumulator(dtype_of(stage.target)))
    parts = stage.axes, stage.target, value, stage.guard, stage.combiner
    both = Accumulate(*parts, False, False, only_if=stage.only_if, is_total=stage.is_total)
    return replace(second, stage=both, checks=first.checks + second.checks)


def comparable(axes: Axes, parts: list[Expr]) -> list[Expr]:
    """`parts` and the extents, in variables that two stages can be compared in."""
    names: dict[Var, Expr] = {axis.var: _POINTS[k] for k, axis in enumerate(axes)}
    return list(substitute([*parts, *(axis.extent for axis in axes)], names))
