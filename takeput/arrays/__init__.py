"""The operators on NumPy arrays and PyTorch tensors."""

from ._dispatch import checked, run, run_unrecorded
from ._encoded import EncodedTable
from ._expression import ArrayExpression, expression
from ._holders import NUMPY, A, Array, Holder, Operand, holder_of
from ._keyed import index, index_put
from ._keys import true_positions
from ._numbers import ARITHMETIC_TYPES
from ._operands import as_data, as_indices, as_operands, as_value_array
from ._operators import (
    embedding_bag,
    gather_elements,
    gather_nd,
    index_add,
    index_copy,
    index_fill,
    index_reduce,
    put,
    put_,
    scatter_elements,
    scatter_nd,
    take,
    take_along_axis,
)
from ._overlap import is_same_view
from ._pytorch import is_tensor, length_from_data, wants_gradient
from ._segments import (
    Grouped,
    Segments,
    gather_dot,
    gather_reduce,
    segment_argmax,
    segment_argmin,
    segment_reduce,
    segment_softmax,
)
