"""The kit for building TIR, and the markers that definitions leave for schedules.

This is an interface between our packages, and may change from release to release.
"""

from . import _lowering
from ._attributes import ACCUMULATE, COMBINE, EITHER, GROUP, ROW_STEP, TOTAL, UNSCHEDULED, WINNER
from ._code import Code, fresh_copy, has_emulated_type
from ._combine import BLOCK_TERMS, Accumulation, adagrad_rate, beats, combine, identity, is_nan
from ._expr import (
    FALSE,
    IF_THEN_ELSE,
    TRUE,
    Root,
    all_of,
    any_of,
    bits_of,
    calls,
    collect,
    constant,
    distinct,
    dtype_of,
    equal,
    guarded,
    i64,
    is_call,
    is_constant,
    product,
    ravel_index,
    rewrite,
    rewrite_calls,
    simplify,
    static,
    substitute,
    unravel_index,
    unsigned,
    uses,
    variable,
)
from ._failure import Failure, raise_formatted, throw
from ._formulas import (
    FORMULA,
    formula,
    has_formula,
    repeats_arguments,
    with_choices_hidden,
    with_choices_shown,
    without_checks,
    written_out,
)
from ._markers import (
    DIVISOR,
    EVERY_MEMBER,
    POSITION,
    REQUIRE,
    TRUSTED,
    USERS_POSITION,
    Position,
    Requirement,
    none_dropped,
    position,
    positions,
)
from ._types import Binary, Buffer, CallExpr, Coords, Expr, Load, Stmt, Var
