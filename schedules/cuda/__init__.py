"""Rules for GPUs: coalesced grids, 16-byte accesses, and scatters parallel over their indices."""

from typing import Any

from tvm import s_tir, tirx
from tvm.target import Target

from topi.tir import COMBINE, REQUIRE, calls, collect, positions

from .._targets import TargetLike, resolve_target
from ..analysis import (
    Options,
    UnknownFormError,
    loads,
    prepare,
    with_element_alignment,
    with_gathers_marked,
)
from . import dlight
from ._constants import with_exact_constants
from ._function import write_function

__all__ = ["schedule"]


def schedule(func: tirx.PrimFunc, target: TargetLike = "cuda", **options: Any) -> tirx.PrimFunc:
    """`func` scheduled for a GPU, with the options of `schedules.apply`.

    Reductions that index nothing, matmul among them, go to TVM's dlight.
    """
    return schedule_function(func, resolve_target(target), Options(**options))


def schedule_function(func: tirx.PrimFunc, target: Target, options: Options) -> tirx.PrimFunc:
    func = with_gathers_marked(func)
    scheduled = _by_our_rules(func, options) or dlight.schedule(func, target)
    return scheduled.with_body(with_exact_constants(scheduled.body))


def _by_our_rules(func: tirx.PrimFunc, options: Options) -> tirx.PrimFunc | None:
    reductions = [x.name_hint for x in collect(func.body, s_tir.SBlock) if x.init is not None]
    # dlight's sums are not as accurate as our totals must be.
    reduces = reductions and not any(name.startswith("totals") for name in reductions)
    scatters = any(node.attr_key == COMBINE for node in collect(func.body, tirx.AttrStmt))
    if reduces and not scatters and not positions(func.body) and not _checks_data(func):
        return None
    try:
        return write_function(prepare(with_element_alignment(func), options), options)
    except UnknownFormError:
        return None


def _checks_data(func: tirx.PrimFunc) -> bool:
    extents = [loop.extent for loop in collect(func.body, tirx.For)]
    return bool(loads([*calls(func.body, REQUIRE), *extents]))
