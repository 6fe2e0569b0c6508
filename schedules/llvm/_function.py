"""Puts a CPU function together: its checks, and for each stage the rule that fits."""

from dataclasses import replace
from itertools import takewhile

from tvm import tirx

from topi import tir
from topi.tir import Buffer, Code, Expr, i64

from ..analysis import Check, Options, Program, Step, Store, count, report, without_fill
from . import _errors, _private, _rules
from ._exp import with_vector_exp
from ._intrinsics import unfused, with_prefetches_for
from ._logarithm import with_vector_logarithms
from ._machine import Context, Machine
from ._saturating import with_vector_erf_and_tanh
from ._sine import with_vector_sines
from ._updates import Updates


def write_function(program: Program, machine: Machine, options: Options) -> tirx.PrimFunc:
    code, rules = Code(), []
    with program.frame(code) as failed:
        context = Context(
            code, machine, options.thresholds, program.memory, code.cell("flag", i64(0))
        )
        steps = _with_fills_skipped(context, program.steps)
        # Leading stages that write only scratch run first, since a later check may read it.
        to_scratch = list(takewhile(lambda x: not _writes_params(program, x), steps))
        free = to_scratch if options.keep_output else steps
        for step in free:
            _check_first(context, failed, step.checks)
            rules.append(_run(context, failed, step))
        if steps[len(free) :]:
            rules += _run_keeping_output(context, failed, steps[len(free) :])
    func = with_prefetches_for(machine, program.finish(code, rules, unfused))
    return with_vector_exp(
        with_vector_erf_and_tanh(with_vector_sines(with_vector_logarithms(func)))
    )


def _writes_params(program: Program, step: Step) -> bool:
    return any(map(program.memory.is_param, step.stage.written()))


def _with_fills_skipped(context: Context, steps: list[Step]) -> list[Step]:
    """Skips the stage that fills a min's or max's destinations, where private tables apply."""
    chosen = steps[:1]
    for step in steps[1:]:
        both = without_fill(chosen[-1], step)
        fits = _private.applies(Updates.of(context, both)) if both else tir.FALSE
        if both and not tir.is_constant(fits, 0):
            chosen[-1] = _only_if(chosen[-1], tirx.Not(fits))
            chosen += [_only_if(step, tirx.Not(fits)), _only_if(both, fits)]
        else:
            chosen.append(step)
    return chosen


def _only_if(step: Step, condition: Expr) -> Step:
    return replace(step, stage=replace(step.stage, only_if=tirx.all(step.stage.only_if, condition)))


def _run_keeping_output(context: Context, failed: Buffer, steps: list[Step]) -> list[str]:
    """Runs `steps` so that a failed check leaves the output unchanged.

    It makes every check before the first write, or else saves the destination to restore it.
    """
    code, last = context.code, steps[-1].stage if len(steps) == 1 else None
    checks = [check for step in steps for check in step.checks]
    undo = _errors.cheaper_to_undo(context, last) if last and checks else tir.FALSE
    for check in checks:
        if check.can_fail_midway:
            with code.when(tir.all_of([failed[0].equal(0), tirx.Not(undo)])):
                _errors.scan(context, check)
            with code.when(tir.any_of([check.make_first, context.flag[0] != 0])):
                report(code, failed, check)
        else:
            _check_first(context, failed, [check])
    if tir.is_constant(undo, 0):
        return [_run(context, failed, replace(step, checks=[])) for step in steps]
    assert isinstance(last, Store)
    destination = last.target.source
    length = code.let("length", tirx.Select(undo, count(destination), i64(0)))
    saved = code.array("saved", length, tir.dtype_of(last.target), "global")
    _errors.copy(context, destination, saved, length)
    rule = _run(context, failed, steps[0])
    with code.when(failed[0] != 0):
        _errors.copy(context, saved, destination, length)
    return [rule]


def _check_first(context: Context, failed: Buffer, checks: list[Check]) -> None:
    code = context.code
    with code.when(failed[0].equal(0)):
        scanned = _errors.scan_ahead(context, checks)
    for check in checks:
        is_long = tir.is_constant(check.make_first, 1) and bool(check.axes)
        if is_long and check not in scanned:
            with code.when(failed[0].equal(0)):
                _errors.scan(context, check)
        with code.when(context.flag[0] != 0 if is_long else check.make_first):
            report(code, failed, check)


def _run(context: Context, failed: Buffer, step: Step) -> str:
    code = context.code
    with code.when(tirx.all(failed[0].equal(0), step.stage.has_work)):
        rule = step.apply_first(_rules.IN_ORDER, context)
    for check in step.checks:
        if check.can_fail_midway:
            with code.when(context.flag[0] != 0):
                report(code, failed, check)
    return rule
