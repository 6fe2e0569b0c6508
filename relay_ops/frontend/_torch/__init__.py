"""torch.export import: PyTorch's decompositions, then a converter for each operator that is left.

A node is right or refused. Its type and shape are compared with those that PyTorch recorded.
"""

# These modules register their converters.
from . import _indexing, _layers, _pointwise, _quantized, _reductions, _scalars, _shapes, _takeput
from ._decompositions import accepted_operators
from ._program import convert
