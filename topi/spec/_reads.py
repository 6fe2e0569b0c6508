"""The operators that read."""

from . import _selections
from ._access import Selection, Selector
from ._checks import DROPPING_MODES, Checks
from ._keys import keyed
from ._operator import Data, IndexList, Indices, Operator, Points, Values
from ._plans import Helper, Read
from ._tensors import Operand, Tensor


@Operator
def take(
    check: Checks,
    a: Data,
    indices: Indices,
    axis: int | None = None,
    mode: str = "clip",
    *,
    batch_dims: int = 0,
    fill_value: Values = 0,
) -> Read:
    """Slices of `a` along `axis`, or elements of the flattened `a`, as `np.take`.

    The first `batch_dims` axes of `a` and `indices` are paired rather than crossed.
    """
    mode = check.mode(mode)
    rank, index_rank = len(check.shape("a", a)), len(check.indices("indices", indices))
    batch = check.integer("batch_dims", batch_dims)
    batch = check.attributes["batch_dims"] = batch + (index_rank if batch < 0 else 0)
    axis = None if axis is None else check.axis(axis, max(rank, 1))
    if not 0 <= batch <= min(index_rank, axis or 0):
        limits = f"axis {axis} and indices of rank {index_rank}"
        raise check.error(ValueError, f"batch_dims {batch_dims} does not fit {limits}")
    if axis is None or rank == 0:
        return _read(check, a, _selections.flat(check, a, mode, indices), fill_value)
    return _read(check, a, _selections.along(check, a, mode, indices, axis, batch), fill_value)


@Operator
def take_along_axis(
    check: Checks,
    a: Data,
    indices: Indices,
    axis: int | None,
    mode: str = "raise",
    *,
    fill_value: Values = 0,
) -> Read:
    """As `np.take_along_axis`: off the axis, a static size of 1 broadcasts."""
    mode = check.mode(mode)
    if axis is not None:
        return _read(check, a, _selections.elements(check, a, mode, indices, axis, 1), fill_value)
    if len(shape := check.indices("indices", indices)) != 1:
        message = f"with axis=None, indices must have rank 1, not shape {shape}"
        raise check.error(ValueError, message)
    return _read(check, a, _selections.flat(check, a, mode, indices), fill_value)


@Operator
def gather_elements(
    check: Checks,
    a: Data,
    indices: Indices,
    axis: int = 0,
    mode: str = "raise",
    *,
    fill_value: Values = 0,
) -> Read:
    """As `torch.gather` and ONNX GatherElements: the result has the shape of `indices`."""
    selection = _selections.elements(check, a, check.mode(mode), indices, axis, 0)
    return _read(check, a, selection, fill_value)


@Operator
def gather_nd(
    check: Checks,
    a: Data,
    indices: Points,
    batch_dims: int = 0,
    mode: str = "raise",
    *,
    fill_value: Values = 0,
) -> Read:
    """As ONNX GatherND: coordinates lie along the last axis of `indices`."""
    batch = check.attributes["batch_dims"] = check.integer("batch_dims", batch_dims)
    selection = _selections.points(check, a, check.mode(mode), indices, batch)
    return _read(check, a, selection, fill_value)


@Operator
def index(check: Checks, a: Data, key: IndexList, form: str) -> Read:
    """`a[key]`, by NumPy's rules."""
    return Read(a, keyed(check, a, form, key, "raise"))


@Operator
def gather(
    check: Checks, a: Data, fill_value: Values, indices: IndexList, recipe: str, mode: str
) -> Read:
    """A read of any selection. Derivatives are made of this and `scatter`."""
    selection = _selections.select_again(
        check, a, check.mode(mode), Selector.parse(recipe), indices
    )
    return _read(check, a, selection, fill_value)


@Operator
def positions(check: Checks, a: Data, indices: IndexList, recipe: str, mode: str) -> Helper:
    """Where each selected element lies in the flattened `a`, or -1 for one that is left out."""
    selection = _selections.select_again(
        check, a, check.mode(mode), Selector.parse(recipe), indices
    )
    return Helper("positions", (a, selection), (selection.shape,))


@Operator
def product_remainder(check: Checks, a: Data, countdown: Indices) -> Read:
    """Zeros that stand for the terms which a product's derivative leaves out.

    Each is a function of its element of `a`, whose derivatives are 0 until the negative `countdown`
    has risen to 0, by one for each order. That derivative is refused, as it would be wrong.
    """
    selection = _selections.flat(check, a, "skip", countdown)
    check.same_shapes(selection.shape, a.shape, f"countdown must have the shape of a, {a.shape}")
    refusal = "a derivative of this order is not available for a product with so many zeros"
    return Read(a, selection, refusal=refusal)


def _read(check: Checks, a: Tensor, selection: Selection, fill_value: Operand) -> Read:
    if selection.mode not in DROPPING_MODES:
        return Read(a, selection)
    check.scalar("fill_value", fill_value, a.dtype)
    return Read(a, selection, fill_value)
