"""Each operator's operands, attributes, results, checks and derivatives. Imports no TVM.

This is an interface between our packages, and may change from release to release.
"""

from ._access import Access, Coordinate, Lookup, Selection, Selector, Stride, Unravel
from ._algebra import Algebra
from ._as_expressions import dot_as_loops, softmax_change, winner_sums
from ._bags import bag_members, bag_winners, embedding_bag
from ._checks import DROPPING_MODES, MAX_ELEMENTS, MODES, Checks
from ._keys import Listed, check_integer, decode_key, encode_key, is_mask, parts_of, place
from ._masks import MASK_BLOCK, MaskedRead, mask_positions, mask_read, mask_starts
from ._operator import (
    INTERNAL_OPERATORS,
    OPERATORS,
    SAVED_DEFAULTS,
    Call,
    Operator,
    Role,
    warn_if_unchecked,
    warn_unchecked,
)
from ._plans import Bags, Dot, Fusion, Helper, Plan, Read, Result, Write
from ._primitives import gathered, scattered, updates_of
from ._quantized import Quantized, QuantizedBags, QuantizedRead, quantized_bag, quantized_take
from ._reads import (
    gather,
    gather_elements,
    gather_nd,
    index,
    positions,
    take,
    take_along_axis,
)
from ._segments import (
    GatherDot,
    GatherReduce,
    Grouping,
    SegmentReduce,
    Softmax,
    Statistic,
    gather_dot,
    gather_reduce,
    group,
    segment_argmax,
    segment_argmin,
    segment_ids,
    segment_reduce,
    segment_softmax,
    sorted_offsets,
)
from ._statistics import Segmented
from ._tables import MAX_UPDATED_WIDTH, RowUpdate, table_rows, update_rows
from ._tensors import (
    Dim,
    Operand,
    Shape,
    Symbol,
    Tensor,
    accumulates,
    accumulator,
    is_float,
    is_integer,
    is_one,
    product,
    reduced_type,
    shape_of,
)
from ._words import with_words
from ._writes import (
    index_add,
    index_copy,
    index_fill,
    index_put,
    index_reduce,
    put,
    scatter,
    scatter_elements,
    scatter_nd,
)
from .derivatives import OnTensors, derivative, derivative_class
from .expressions import NUMBER_TYPES, Expression, Nests, expression
