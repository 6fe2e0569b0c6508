"""PyTorch support. Importing this package registers `torch.ops.takeput`.

The array functions import it the first time that they are given a tensor.
"""

from ._holder import TORCH
from ._schemas import SCHEMAS, Schema
from ._sparse import sparse_bags, sparse_rows, sparse_take
