"""Every private name of PyTorch's that the importer uses. None has a public equivalent."""

from operator import attrgetter

from torch import _prims_common
from torch._decomp import get_decompositions
from torch._guards import detect_fake_mode
from torch._ops import OpOverload
from torch._prims_common import ELEMENTWISE_TYPE_PROMOTION_KIND, elementwise_dtypes
from torch.utils import _pytree as pytree

__all__ = [
    "ELEMENTWISE_TYPE_PROMOTION_KIND",
    "OpOverload",
    "detect_fake_mode",
    "elementwise_dtypes",
    "get_decompositions",
    "is_contiguous_or_false",
    "pytree",
    "schema_of",
]

is_contiguous_or_false = _prims_common.is_contiguous_or_false
schema_of = attrgetter("_schema")
