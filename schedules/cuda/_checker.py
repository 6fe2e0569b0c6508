"""Decides when a GPU function makes each of its checks.

Usually a stage notices a bad index as it runs, and the host waits for the last stage. The checks
come first where a failure must leave the output alone, and where they are cheap beside the work:
the host then waits only for them, and prepares its next call while the GPU is busy.
"""

from dataclasses import replace

from tvm import tirx

from topi.tir import FALSE, TRUE, Buffer, Expr, any_of, guarded, i64, is_constant, uses

from ..analysis import Check, Reduce, Step, Store, item_bytes, loads, report, size
from ._device import Device
from ._notes import NOTE_WORDS, Notes

_INDEX_BYTES = 8
# Indices this many times smaller than the work are worth reading twice.
_MIN_WORK_TO_INDEX_RATIO = 4


class Checker:
    def __init__(
        self,
        device: Device,
        steps: list[Step],
        failed: Buffer,
        shared: Notes | None,
        keep_output: bool,
    ) -> None:
        code, self._noted = device.code, noted_checks(steps)
        self._code, self._failed, self._is_shared = code, failed, bool(shared)
        self._notes, self._mailbox, self._is_early = shared, i64(0), TRUE if keep_output else FALSE
        if self._noted and not shared:
            applies = any_of(map(_can_fail, self._noted))
            length = guarded(applies, i64(NOTE_WORDS), i64(0))
            words = code.array("notes", length, "int64", "global")
            self._notes = Notes(words, code.cell("in_use", i64(0)))
            mailbox = code.cell("mailbox", i64(0))
            with code.when(applies):
                code.store(mailbox, 0, self._notes.mailbox(code))
            self._mailbox = code.let("mailbox", mailbox[0])
            reasons = self._is_early, self._mailbox != 0, _are_cheap(device, steps, self._noted)
            self._is_early = code.let("is_early", any_of(reasons))
        self._device = replace(device, flag=self._notes.words) if self._notes else device
        written = [buffer for step in steps for buffer in step.stage.written()]
        # A check of what a stage computes must wait for that stage.
        self._later = [x for x in self._noted if any(uses(_parts(x), y) for y in written)]
        self._make([x for step in steps for x in step.checks if x not in self._later])

    def before(self, step: Step) -> Device:
        """Makes the checks that must precede a stage. Returns the device to write it with."""
        if due := [check for check in step.checks if check in self._later]:
            self._later = [check for check in self._later if check not in due]
            self._make(due)
        if not self._notes:
            return self._device
        if any(check.can_fail_midway and not _is_on_host(check) for check in step.checks):
            self._notes.start(self._code)
        row_checks = tuple(check for check in step.checks if isinstance(check, _RowCheck))
        return replace(self._notes.unless_flagged(self._device), row_checks=row_checks)

    def finish(self) -> None:
        """Raises the first failure, unless a model or a captured CUDA graph defers that."""
        if not (notes := self._notes):
            return
        if self._is_shared:
            self._describe()
            return
        with self._code.when(notes.in_use[0] != 0), notes.when_flagged(self._code, self._mailbox):
            self._describe()

    def _make(self, checks: list[Check]) -> None:
        code, notes = self._code, self._notes
        for check in checks:
            first = any_of([check.make_first, tirx.all(self._is_early, _can_fail(check))])
            if _is_on_host(check):
                with code.when(_can_fail(check)):
                    report(code, self._failed, check)
            elif notes and not is_constant(first, 0):
                with code.when(tirx.all(first, self._device.is_live)):
                    notes.start(code)
                    notes.test(self._device, check)
        if notes and not self._later and not self._is_shared:
            with code.when(self._is_early):
                notes.post(code)

    def _describe(self) -> None:
        for check in self._noted:
            assert self._notes
            with self._code.when(tirx.all(_can_fail(check), self._notes.in_use[0] != 0)):
                self._notes.describe(self._device, check, self._mailbox)


class _RowCheck(Check):
    """A condition on a reduction's offsets, which its threads test as they come to each row."""


def with_row_checks(step: Step) -> Step:
    """Moves the checks on a reduction's offsets into its kernel, which saves a launch for each."""
    stage = step.stage
    if not isinstance(stage, Reduce):
        return step
    rows = [axis.var for axis in stage.axes]
    on_rows = [
        check
        for check in step.checks
        if is_constant(check.make_first, 1)
        and check.axes
        and all(uses(rows, x.var) for x in check.axes)
    ]
    # The check of an index reads through the offsets, so they must be checked before it.
    others = (check.make_first for check in step.checks if check not in on_rows)
    first = any_of([tirx.Not(stage.has_work), *others])
    checks = [
        _RowCheck(x.axes, x.valid, x.failure, first, True) if x in on_rows else x
        for x in step.checks
    ]
    return replace(step, checks=checks)


def noted_checks(steps: list[Step]) -> list[Check]:
    """Returns the checks that kernels make, as opposed to the host."""
    checks = (check for step in steps for check in step.checks)
    return [x for x in checks if not _is_on_host(x) and not is_constant(_can_fail(x), 0)]


def _can_fail(check: Check) -> Expr:
    """Returns a condition on lengths, without which the check cannot fail."""
    return TRUE if check.can_fail_midway else check.make_first


def _is_on_host(check: Check) -> bool:
    return not check.axes and not loads([check.valid, *check.failure.numbers])


def _parts(check: Check) -> list[Expr]:
    return [check.valid, *(axis.extent for axis in check.axes)]


def _are_cheap(device: Device, steps: list[Step], checks: list[Check]) -> Expr:
    stages = [step.stage for step in steps if isinstance(step.stage, Store)]
    extents = [axis.extent for stage in stages for axis in stage.all_axes()]
    lengths = [axis.var for stage in stages for axis in stage.all_axes()]
    if not stages or loads(extents) or any(uses(extents, var) for var in lengths):
        return FALSE
    work = sum(size(stage.all_axes()) * item_bytes(stage.target) for stage in stages)
    indices = sum(guarded(_can_fail(x), size(x.axes), i64(0)) for x in checks) * _INDEX_BYTES
    least = device.thresholds.gpu_early_check_bytes
    return tirx.all(work >= least, work >= indices * _MIN_WORK_TO_INDEX_RATIO)
