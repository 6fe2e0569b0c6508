"""Puts a CPU function together: its checks, and for each stage the rule that fits."""

from dataclasses import replace

from tvm import tirx

from topi._code import Buffer, Code, fresh_copy
from topi._expr import FALSE, all_of, any_of, dtype_of, i64, is_constant, substitute

from .._checks import Check, report
from .._memory import count
from .._program import Options, Program, Step
from .._stages import Loops, Map, Reduce, Store, size
from . import _errors, _gather, _reduce, _scatter
from ._loops import Share, points, share_out
from ._machine import Kernel, Machine
from ._matmul import Matmul

_LOOP_BODY_WORK = 1024  # a guess at what one point of a hand-written loop costs


def write_function(program: Program, machine: Machine, options: Options) -> tirx.PrimFunc:
    code, rules = Code(), []
    with program.frame(code) as failed:
        kernel = Kernel(code, machine, program.memory, code.cell("flag", i64(0)))
        if options.keep_output:
            rules += _run_keeping_output(kernel, failed, program.steps)
        else:
            for step in program.steps:
                _check_first(kernel, failed, step.checks)
                rules.append(_run(kernel, failed, step))
    return program.finish(code, rules)


def _run_keeping_output(kernel: Kernel, failed: Buffer, steps: list[Step]) -> list[str]:
    """Make every check before the first write, or else be ready to put the destination back."""
    code, last = kernel.code, steps[-1].stage if len(steps) == 1 else None
    checks = [check for step in steps for check in step.checks]
    undo = _errors.cheaper_to_undo(kernel, last) if last and checks else FALSE
    for check in checks:
        if check.can_fail_midway:
            with code.when(all_of([failed[0].equal(0), tirx.Not(undo)])):
                _errors.survey(kernel, check)
        with code.when(any_of([check.make_first, kernel.flag[0] != 0])):
            report(code, failed, check)
    if is_constant(undo, 0):
        return [_run(kernel, failed, replace(step, checks=[])) for step in steps]
    assert isinstance(last, Store)
    destination = last.target.source
    length = code.let("length", tirx.Select(undo, count(destination), i64(0)))
    saved = code.array("saved", length, dtype_of(last.target), "global")
    _errors.copy(code, destination, saved, length)
    rule = _run(kernel, failed, steps[0])
    with code.when(failed[0] != 0):
        _errors.copy(code, saved, destination, length)
    return [rule]


def _check_first(kernel: Kernel, failed: Buffer, checks: list[Check]) -> None:
    for check in checks:
        with kernel.code.when(check.make_first):
            report(kernel.code, failed, check)


def _run(kernel: Kernel, failed: Buffer, step: Step) -> str:
    code = kernel.code
    with code.when(tirx.all(failed[0].equal(0), step.stage.has_work)):
        rule = _apply_rule(kernel, step)
    for check in step.checks:
        if check.can_fail_midway:
            with code.when(kernel.flag[0] != 0):
                report(code, failed, check)
    return rule


def _apply_rule(kernel: Kernel, step: Step) -> str:
    stage = step.stage
    if isinstance(stage, Map):
        return _gather.schedule(kernel, stage)
    if isinstance(stage, Reduce):
        matmul = Matmul.match(stage)
        return matmul.schedule(kernel) if matmul else _reduce.schedule(kernel, stage)
    if isinstance(stage, Loops):
        return _loops(kernel.code, stage)
    return _scatter.schedule(kernel, step)


def _loops(code: Code, stage: Loops) -> str:
    def body(share: Share) -> None:
        with points(code, stage.axes, share) as at:
            code.emit(fresh_copy(substitute(stage.body, at)))

    share_out(code, size(stage.axes) * _LOOP_BODY_WORK, body)
    return "parallel loops"
