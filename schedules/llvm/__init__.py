"""Rules for CPUs: threads, the host's vectors, prefetch and streaming stores."""

import warnings
from typing import Any

from tvm import tirx
from tvm.target import Target

from .._targets import TargetLike, resolve_target
from ..analysis import (
    Options,
    UnknownFormError,
    prepare,
    with_element_alignment,
    with_gathers_marked,
)
from ..machine import configure_tvm_threads
from ._function import write_function
from ._machine import Machine

__all__ = ["SerialFallbackWarning", "schedule"]


class SerialFallbackWarning(UserWarning):
    """A function keeps its own loops, and so is right but runs on one thread."""


def schedule(func: tirx.PrimFunc, target: TargetLike = "llvm", **options: Any) -> tirx.PrimFunc:
    """`func` scheduled for a CPU, with the options of `schedules.apply`.

    A function whose loops no rule knows keeps them, with a `SerialFallbackWarning`.
    """
    configure_tvm_threads()
    return schedule_function(func, resolve_target(target), Options(**options))


def schedule_function(
    func: tirx.PrimFunc, target: Target, options: Options, name: str = "the function"
) -> tirx.PrimFunc:
    func = with_gathers_marked(with_element_alignment(func))
    try:
        return write_function(
            prepare(func, options, shares_passes=True), Machine.of(target), options
        )
    except UnknownFormError as reason:
        message = f"{name} runs on one thread, as no rule knows its loops: {reason}"
        warnings.warn(message, SerialFallbackWarning, stacklevel=2)
        return func
