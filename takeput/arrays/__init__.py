"""The operators on NumPy arrays and PyTorch tensors."""

from ._dispatch import checked, run, run_unrecorded
from ._encoded import EncodedTable
from ._expression import Expression, expression
from ._holders import NUMPY, A, Array, Holder, holder_of, is_tensor, wants_gradient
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

__all__ = [
    "ARITHMETIC_TYPES",
    "NUMPY",
    "A",
    "Array",
    "EncodedTable",
    "Expression",
    "Grouped",
    "Holder",
    "Segments",
    "as_data",
    "as_indices",
    "as_operands",
    "as_value_array",
    "checked",
    "embedding_bag",
    "expression",
    "gather_dot",
    "gather_elements",
    "gather_nd",
    "gather_reduce",
    "holder_of",
    "index",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_reduce",
    "is_same_view",
    "is_tensor",
    "put",
    "put_",
    "run",
    "run_unrecorded",
    "scatter_elements",
    "scatter_nd",
    "segment_argmax",
    "segment_argmin",
    "segment_reduce",
    "segment_softmax",
    "take",
    "take_along_axis",
    "true_positions",
    "wants_gradient",
]
