"""Rules for GPUs: coalesced grids, 16-byte accesses, and scatters parallel over their indices."""

from typing import Any

import tvm
from tvm import s_tir, tirx

from topi._expr import calls, collect
from topi._modes import POSITION
from topi._scatter import COMBINE

from .._memory import with_element_alignment
from .._program import Options, prepare
from .._stages import UnknownFormError
from .._targets import resolve_target
from ._function import write_function

__all__ = ["schedule"]


def schedule(func: tirx.PrimFunc, target: Any = "cuda", **options: bool) -> tirx.PrimFunc:
    """`func` scheduled for a GPU, with the options of `schedules.apply`.

    Reductions that index nothing, matmul among them, go to TVM's dlight.
    """
    chosen = Options(**options)
    reduces = any(block.init is not None for block in collect(func.body, s_tir.SBlock))
    scatters = any(node.attr_key == COMBINE for node in collect(func.body, tirx.AttrStmt))
    if reduces and not scatters and not calls(func.body, POSITION):
        return _dlight(func, target)
    try:
        program = prepare(with_element_alignment(func), chosen)
    except UnknownFormError:
        return _dlight(func, target)
    return write_function(program, chosen)


def _dlight(func: tirx.PrimFunc, target: Any) -> tirx.PrimFunc:
    from tvm.s_tir import dlight  # slow to import, and of no use on a CPU

    gpu = dlight.gpu
    rules = (gpu.Matmul(), gpu.GEMV(), gpu.Reduction(), gpu.GeneralReduction(), gpu.Fallback())
    with resolve_target(target):
        return dlight.ApplyDefaultSchedule(*rules)(tvm.IRModule({"main": func}))["main"]
