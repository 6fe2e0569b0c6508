"""Compute definitions: from a checked call to `te.Tensor`s.

This is an interface between our packages, and may change from release to release.
"""

from ._boxes import suppress_overlaps
from ._define import define
from ._lengths import as_lengths, conform
from ._masks import mask_positions, mask_starts, mask_total
from ._scans import running
from ._sorts import kth, sort, sort_key
from ._symbolic import MAX_AXIS_LENGTH, SymbolicChecks, checked_call
from ._tensors import extern, reducer
from ._through_views import write_through
