"""The GPU rule for an optimiser's step: sort the gradients by row, and sum those of each row."""

from dataclasses import replace

from tvm import tirx

from topi.tir import Expr, Load, constant, dtype_of, substitute

from ..analysis import RowStep, Step, offset_of
from . import _atomics
from ._device import WARP, Device, ceiling, in_whole_warps
from ._grouped import Runs, sorted_runs
from ._reduce import write_reduction


def row_step(device: Device, step: Step) -> str | None:
    if not isinstance(stage := step.stage, RowStep):
        return None
    code, dtype = device.code, dtype_of(stage.target)
    with sorted_runs(device, step) as runs:
        zero, (run, _) = constant(0, dtype), runs.reduction.axes
        totals = replace(runs.reduction, initial=zero)
        if stage.accumulator is None:
            totals = replace(totals, finish=totals.target - stage.rate * totals.total)
        else:  # the rate depends on the whole row's total
            sums = code.array("sums", run.extent * stage.width, dtype, "global")
            totals = replace(totals, target=sums[run.var * stage.width + stage.column.var])
        write_reduction(device, totals, only_where=runs.has_members, terms=runs.members)
        if stage.accumulator is not None:
            _step_by_teams(device, stage, runs, totals.target)
    return "step rows"


def _step_by_teams(device: Device, stage: RowStep, runs: Runs, total: Load) -> None:
    """Updates each row from its total. Neighbouring threads, up to a warp, share a row."""
    code, (run, column), element = device.code, runs.reduction.axes, runs.reduction.target
    team = min(1 << (stage.width - 1).bit_length(), WARP)
    with in_whole_warps(device, run.extent * team) as item:
        own, at = item & (team - 1), {run.var: code.let("run", tirx.truncdiv(item, team))}
        has_members = substitute(runs.has_members, at)
        is_due = code.let("is_due", tirx.if_then_else(at[run.var] < run.extent, has_members, False))
        turns = code.let("turns", tirx.Select(is_due, ceiling(stage.width - own, team), 0 * own))

        def in_turn(load: Load, turn: Expr) -> Load:
            return substitute(load, at | {column.var: turn * team + own})

        squares = code.cell("squares", constant(0, dtype_of(total)))
        with code.loop("turn", turns) as turn:
            code.store(squares, 0, squares[0] + in_turn(total, turn) * in_turn(total, turn))
        for level in range(1, team.bit_length()):
            code.store(squares, 0, squares[0] + _atomics.shuffle_down(squares[0], team >> level))
        with code.when(tirx.all(is_due, own.equal(0))):
            code.store(squares, 0, stage.rate_for(code, substitute(runs.row, at), squares[0]))
        rate = code.cell("rate", _atomics.broadcast(squares[0], team))
        with code.loop("turn", turns) as turn:
            old = in_turn(element, turn)
            code.store(old.source, offset_of(old), old - rate[0] * in_turn(total, turn))
