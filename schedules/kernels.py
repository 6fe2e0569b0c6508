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
