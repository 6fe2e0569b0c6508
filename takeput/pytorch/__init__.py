"""The operators as PyTorch sees them. Importing this registers `torch.ops.takeput`.

An array call imports it on meeting its first tensor.
"""

from ._holder import TORCH
from ._schemas import SCHEMAS, Schema
from ._sparse import sparse_bags, sparse_rows, sparse_take
