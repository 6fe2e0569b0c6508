"""Joins the two scatters of a min or max without `include_self`: the fill and the reduction."""

from dataclasses import replace

from topi.spec import accumulator
from topi.tir import Expr, Var, dtype_of, equal, identity, substitute, variable

from ._program import Step
from ._stages import Accumulate, Axes, Scatter

_CANONICAL_AXES = [variable("axis") for _ in range(64)]


def without_fill(first: Step, second: Step) -> Step | None:
    """Returns a fill and the min or max that follows it as one step, or None for other steps.

    The joined step is for rules that compute each destination's whole total at once.
    """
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
    """Returns `parts` and the extents in canonical loop variables, for comparing two stages."""
    names: dict[Var, Expr] = {axis.var: _CANONICAL_AXES[k] for k, axis in enumerate(axes)}
    return list(substitute([*parts, *(axis.extent for axis in axes)], names))
