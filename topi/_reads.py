"""The operators that read."""

from typing import Any

from . import _access
from ._gather import Read
from ._key import select
from ._plan import Plan, operator
from ._rule import Operand, Rule


@operator
def take(
    a: Operand,
    indices: Operand,
    axis: int | None = None,
    mode: str = "clip",
    *,
    batch_dims: int = 0,
    fill_value: Operand = 0,
) -> Plan:
    """Slices of `a` along `axis`, or elements of the flattened `a`, as `np.take`.

    The first `batch_dims` axes of `a` and `indices` are paired rather than crossed.
    """
    rule = Rule("take", mode)
    rank, index_rank = len(rule.shape("a", a)), len(rule.indices("indices", indices))
    batch = rule.integer("batch_dims", batch_dims)
    batch += index_rank if batch < 0 else 0
    axis = None if axis is None else rule.axis(axis, max(rank, 1))
    if not 0 <= batch <= min(index_rank, axis or 0):
        limits = f"axis {axis} and indices of rank {index_rank}"
        raise rule.error(ValueError, f"batch_dims {batch_dims} does not fit {limits}")
    if axis is None or rank == 0:
        return Read(a, _access.flat(rule, a, indices), fill_value)
    return Read(a, _access.along(rule, a, indices, axis, batch), fill_value)


@operator
def take_along_axis(
    a: Operand, indices: Operand, axis: int | None, mode: str = "raise", *, fill_value: Operand = 0
) -> Plan:
    """As `np.take_along_axis`: off the axis, a size of 1 broadcasts."""
    rule = Rule("take_along_axis", mode)
    if axis is not None:
        return Read(a, _access.elements(rule, a, indices, axis, broadcast=True), fill_value)
    if len(shape := rule.indices("indices", indices)) != 1:
        raise rule.error(ValueError, f"with axis=None, indices must have rank 1, not shape {shape}")
    return Read(a, _access.flat(rule, a, indices), fill_value)


@operator
def gather_elements(
    a: Operand, indices: Operand, axis: int = 0, mode: str = "raise", *, fill_value: Operand = 0
) -> Plan:
    """As `torch.gather` and ONNX GatherElements: the result has the shape of `indices`."""
    rule = Rule("gather_elements", mode)
    return Read(a, _access.elements(rule, a, indices, axis, broadcast=False), fill_value)


@operator
def gather_nd(
    a: Operand,
    indices: Operand,
    batch_dims: int = 0,
    mode: str = "raise",
    *,
    fill_value: Operand = 0,
) -> Plan:
    """As ONNX GatherND: coordinates lie along the last axis of `indices`."""
    return Read(a, _access.points(Rule("gather_nd", mode), a, indices, batch_dims), fill_value)


@operator
def index(a: Operand, key: Any) -> Plan:
    """`a[key]`, by NumPy's rules."""
    return Read(a, select(Rule("index"), a, key))
