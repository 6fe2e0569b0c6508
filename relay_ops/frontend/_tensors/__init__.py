"""Tensor functions for both importers, which handle NaN, empty axes and run-time lengths."""

from ._elementwise import apply, arange, cast, full, integer_power, scalar, where, wide_type
from ._formulas import FORMULAS, is_nan, is_true, narrowed
from ._graph import Element, Graph, dtype_of, pick, select
from ._layout import (
    broadcast_to,
    concat,
    is_empty,
    nonzero,
    pad,
    padded,
    permute,
    remap,
    reshape,
    windows,
)
from ._order import arg_extreme, search_sorted
from ._reductions import folded, mean, reduce, require_members
from ._sampling import Sampling, cubic_weight, grid_sample
from ._values import item
