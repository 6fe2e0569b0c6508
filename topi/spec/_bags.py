"""The operators that reduce bags of gathered rows."""

from typing import Any

from ._checks import Checks
from ._operator import Data, Indices, Operator, OptionalIndices, OptionalValues
from ._plans import Bags, Helper, Plan
from ._tensors import Tensor, product

_REDUCTIONS = {"sum": "sum", "mean": "mean", "max": "max", "add": "sum", "amax": "max"}


@Operator
def embedding_bag(
    check: Checks,
    table: Data,
    indices: Indices,
    offsets: OptionalIndices = None,
    reduce: str = "sum",
    weights: OptionalValues = None,
    mode: str = "raise",
    *,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
    keep_dtype: bool = False,
) -> Bags:
    """The sum, mean or max of each bag of rows of `table`. An empty bag gives zeros.

    A bag is a row of 2-D `indices`, or the run of 1-D `indices` from one offset to the next.
    Members that name the row `padding_idx` are left out. The result has NumPy's type for the
    reduction, or with `keep_dtype` the table's.
    """
    mode, reduce = check.mode(mode), check.choice("reduce", reduce, _REDUCTIONS)
    table_shape, index_shape = check.shape("table", table), check.indices("indices", indices)
    if len(table_shape) != 2:
        raise check.error(ValueError, f"table must have rank 2, not shape {table_shape}")
    dtype = check.result_type(table.dtype, reduce, keep_dtype)
    bags = index_shape[:1] if offsets is None else check.indices("offsets", offsets)
    if len(index_shape) != (2 if offsets is None else 1) or len(bags) != 1:
        given = f"{index_shape} and {None if offsets is None else bags}"
        message = f"give 2-D indices alone, or 1-D indices and 1-D offsets, not {given}"
        raise check.error(ValueError, message)
    if weights is not None:
        if reduce != "sum":
            raise check.error(ValueError, f"weights go with reduce='sum', not {reduce!r}")
        shape = check.values("weights", weights, table.dtype)
        check.same_shapes(shape, index_shape, f"weights {shape} must match indices {index_shape}")
    if padding_idx is not None:
        padding_idx = check.attributes["padding_idx"] = check.integer("padding_idx", padding_idx)
        message = f"padding_idx {padding_idx} is out of range for the table"
        check.at_most(max(padding_idx + 1, -padding_idx), table_shape[0], message)
    if has_last := check.flag("include_last_offset", include_last_offset and offsets is not None):
        check.at_most(1, bags[0], "include_last_offset needs at least one offset")
    return Bags(table, indices, offsets, reduce, weights, mode, dtype, padding_idx, has_last)


@Operator
def bag_members(
    check: Checks,
    table: Data,
    indices: Indices,
    offsets: OptionalIndices = None,
    *,
    mode: str,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
) -> Helper:
    """Each member's row and bag, or -1 for one that adds nothing; and each bag's size."""
    bags = _sums(check, table, indices, offsets, mode, padding_idx, include_last_offset)
    members = (product(indices.shape),)
    return Helper("bag_members", (bags,), (members, members, bags.results[0].shape[:1]))


@Operator
def bag_winners(
    check: Checks,
    table: Data,
    indices: Indices,
    offsets: OptionalIndices = None,
    *,
    mode: str,
    padding_idx: int | None = None,
    include_last_offset: bool = False,
) -> Helper:
    """For each bag and column, the row of the first member that holds the maximum, or -1."""
    bags = _sums(check, table, indices, offsets, mode, padding_idx, include_last_offset)
    return Helper("bag_winners", (bags,), (bags.results[0].shape,))


def _sums(
    check: Checks, table: Tensor, indices: Tensor, offsets: Tensor | None, *options: Any
) -> Plan:
    attributes = "sum", *options, True
    return embedding_bag.check(check, (table, indices, offsets, None), attributes).plan
