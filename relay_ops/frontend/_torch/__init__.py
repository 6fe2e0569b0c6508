"""torch.export import: PyTorch's decompositions, then a converter for each operator that is left.

A node is refused unless its converted type and shape match those that PyTorch recorded.
"""

# These modules register their converters.
from . import _indexing, _layers, _pointwise, _quantized, _reductions, _scalars, _shapes, _takeput
from ._decompositions import accepted_operators
from ._program import convert
