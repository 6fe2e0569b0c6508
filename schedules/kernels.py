"""What the packages that build kernels need beyond `schedules.apply`.

This is an interface between our packages, and may change from release to release.
"""

from ._apply import schedule_module
from ._pipeline import PIPELINE
from ._toolchain import compile_cuda, compiling_for
from .analysis import (
    IN_ORDER,
    REQUIRES,
    RULES,
    Options,
    address,
    element_at,
    host_helpers,
    in_place,
    redeclare,
    with_locals_on_stack,
    with_params,
)
from .cuda.deferred import DEFERS_CHECKS, NOTE_WORDS, begin_checks, finish_checks, read_integers

__all__ = [
    "DEFERS_CHECKS",
    "IN_ORDER",
    "NOTE_WORDS",
    "PIPELINE",
    "REQUIRES",
    "RULES",
    "Options",
    "address",
    "begin_checks",
    "compile_cuda",
    "compiling_for",
    "element_at",
    "finish_checks",
    "host_helpers",
    "in_place",
    "read_integers",
    "redeclare",
    "schedule_module",
    "with_locals_on_stack",
    "with_params",
]
