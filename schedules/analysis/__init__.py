"""The half of scheduling that all targets share: a PrimFunc becomes flat stages and checks."""

from ._accesses import count, item_bytes, offset_of, stride, total_bytes
from ._checks import Check, report
from ._fills import comparable, without_fill
from ._flatten import Memory
from ._folds import Fold
from ._host import address, copy_element, element_at, host_helpers, with_locals_on_stack
from ._params import in_place, redeclare, with_element_alignment, with_params
from ._parse import UnknownFormError
from ._passes import Pass, cuts, is_cut
from ._positions import all_inside, bind_positions, replace_positions, resolve_position, unchecked
from ._program import IN_ORDER, REQUIRES, RULES, Options, Program, Step, prepare, scatter_rows
from ._stages import (
    Accumulate,
    Axes,
    Axis,
    Group,
    Loops,
    Map,
    Reduce,
    RowStep,
    Scatter,
    Stage,
    Store,
    Values,
    Winners,
    bind_values,
    every,
    loads,
    size,
    split_rows,
    start_of_ragged,
    values_at,
)
from ._subscripts import with_gathers_marked
