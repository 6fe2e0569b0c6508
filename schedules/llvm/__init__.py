"""Rules for CPUs: threads, the host's vectors, prefetch and streaming stores."""

from typing import Any

from tvm import tirx

from .._memory import with_element_alignment
from .._program import Options, prepare
from .._stages import UnknownFormError
from .._targets import resolve_target
from ._function import write_function
from ._machine import Machine

__all__ = ["schedule"]


def schedule(func: tirx.PrimFunc, target: Any = "llvm", **options: bool) -> tirx.PrimFunc:
    """`func` scheduled for a CPU, with the options of `schedules.apply`.

    A function whose loops no rule knows keeps them, and is right but serial.
    """
    func = with_element_alignment(func)
    chosen = Options(**options)
    try:
        program = prepare(func, chosen)
    except UnknownFormError:
        return func
    return write_function(program, Machine.of(resolve_target(target)), chosen)
