"""The GPU rules, in the order in which they are tried."""

from collections.abc import Callable

from topi.tir import substitute

from ..analysis import Loops, Step, size
from . import _gather, _grouped, _reduce, _row_step, _scatter
from ._device import Device, Variant, each_item

# A rule writes the kernels of a stage and returns its name, or declines and returns None.
Rule = Callable[[Device, Step], str | None]


def _thread_for_each_point(device: Device, step: Step) -> str | None:
    if not isinstance(stage := step.stage, Loops):
        return None
    with each_item(device, size(stage.axes)) as item:
        device.code.emit(substitute(stage.body, Variant(stage.axes).values_at(device.code, item)))
    return "parallel loops"


def _if_it_has_work(rule: Rule) -> Rule:
    """Wraps `rule` so that its kernels run only if the stage has work.

    The rules that sort make this test themselves, since later stages may use their sort.
    """

    def guarded(device: Device, step: Step) -> str | None:
        with device.if_it_has_work(step.stage):
            return rule(device, step)

    return guarded


IN_ORDER: tuple[Rule, ...] = (
    _row_step.row_step,
    _grouped.first_winners,
    _if_it_has_work(_gather.gather),
    _if_it_has_work(_reduce.reduce),
    _if_it_has_work(_scatter.without_conflicts),
    _if_it_has_work(_scatter.by_claims),
    _if_it_has_work(_scatter.by_atomics),
    _if_it_has_work(_thread_for_each_point),
    _grouped.scatter_in_order,
    _grouped.group,
)
