"""Puts a GPU function together: its checks, and the kernels of each stage."""

from tvm import tirx

from topi.tir import POSITION, CallExpr, Code, Expr, Position, i64, rewrite_calls

from ..analysis import Map, Options, Program, Stage, loads, offset_of
from . import _grouped, _rules, _runtime
from ._checker import Checker, noted_checks, with_row_checks
from ._device import Device
from .deferred import SharedNotes

_TOLERANT_MODES = {"clip", "wrap", "fill", "skip"}  # any index is valid


def write_function(program: Program, options: Options) -> tirx.PrimFunc:
    steps = _grouped.with_fills_merged(program.steps, options.deterministic)
    steps = list(map(with_row_checks, steps))
    is_independent = not noted_checks(steps) and all(_is_safe_on_any_data(x.stage) for x in steps)
    code, shared = Code(), SharedNotes() if options.defer_checks and not is_independent else None
    with (
        code.scope(_runtime.with_stream_ordered_scratch),
        program.frame(code) as failed,
        _runtime.helpers(code),
    ):
        settings = options.thresholds, program.memory, options.deterministic
        device = Device(code, *settings, _grouped.Sorts(), failed[0].equal(0))
        checker = Checker(
            device, steps, failed, shared.declare(code) if shared else None, options.keep_output
        )
        rules = []
        for step in steps:
            rules.append(step.apply_first(_rules.IN_ORDER, checker.before(step)))
            device.sorts.forget_what_changes(step.stage)
        checker.finish()
    func = program.finish(code, rules)
    return shared.add_to(func) if shared else func


def _is_safe_on_any_data(stage: Stage) -> bool:
    """Whether `stage` is a map that stays in bounds whatever its indices are.

    Such a stage may run even after a failure. A model's journal of its state relies on that.
    """

    def hide(call: CallExpr) -> Expr:
        return i64(0) if Position.of(call).mode in _TOLERANT_MODES else call

    accesses = loads(rewrite_calls(stage.parts(), POSITION, hide))
    return isinstance(stage, Map) and not any(loads(offset_of(load)) for load in accesses)
