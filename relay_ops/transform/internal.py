"""The steps that only `relay_ops.pipeline` runs. They may change from release to release."""

from ._constants import fold_constants, view_empty_constants
from ._gpu import gather_checks
from ._products import MATMUL, legalize_products
from ._state import keep_state
from ._views import make_views
from ._weights import pack_weights

__all__ = [
    "MATMUL",
    "fold_constants",
    "gather_checks",
    "keep_state",
    "legalize_products",
    "make_views",
    "pack_weights",
    "view_empty_constants",
]
