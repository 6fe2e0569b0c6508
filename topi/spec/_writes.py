"""The operators that write. Each returns a new tensor."""

from dataclasses import replace

from . import _selections
from ._access import Access, Selection, Selector, Stride, aligned, flattened
from ._checks import Checks
from ._keys import decode_key, is_mask, keyed
from ._operator import Data, IndexList, Indices, Operator, Points, Values
from ._plans import Write
from ._tensors import Operand, Tensor, is_one, product, shape_of

_SYNONYMS = {"sum": "add", "prod": "mul", "amax": "max", "amin": "min"}
REDUCTIONS = {name: name for name in ("add", "mul", "min", "max", "mean")} | _SYNONYMS
_WRITES = {"update": "update"} | REDUCTIONS


@Operator
def put(
    check: Checks,
    a: Data,
    indices: Indices,
    values: Values,
    accumulate: bool = False,
    mode: str = "raise",
) -> Write:
    """Write into the flattened `a`: as many `values` as `indices`, in any shape, or one."""
    selection = _selections.listed(check, a, check.mode(mode), indices)
    shape = check.values("values", values, a.dtype)
    if shape:
        message = f"values {shape} must be one, or as many as indices {indices.shape}"
        check.same_or_one(product(shape), selection.shape[0], message)
    spread = flattened(values, None if is_one(product(shape)) else 0)
    return Write(a, selection, spread, "add" if check.flag("accumulate", accumulate) else "update")


@Operator
def index_add(
    check: Checks,
    a: Data,
    axis: int,
    index: Indices,
    source: Values,
    alpha: Values = 1,
    mode: str = "raise",
) -> Write:
    """Add `alpha * source` to the slices `index` of `a` along `axis`."""
    selection, values = _slices_from(check, a, axis, index, source, mode)
    check.scalar("alpha", alpha, a.dtype)
    scale = Access(alpha, ()) if isinstance(alpha, Tensor) or alpha != 1 else None
    return Write(a, selection, values, "add", scale=scale)


@Operator
def index_copy(
    check: Checks, a: Data, axis: int, index: Indices, source: Values, mode: str = "raise"
) -> Write:
    """Replace the slices `index` of `a` along `axis` with those of `source`."""
    return Write(a, *_slices_from(check, a, axis, index, source, mode), "update")


@Operator
def index_fill(
    check: Checks, a: Data, axis: int, index: Indices, value: Values, mode: str = "raise"
) -> Write:
    """Fill the slices `index` of `a` along `axis` with `value`."""
    selection = _selections.slices(check, a, check.mode(mode), index, axis)
    check.scalar("value", value, a.dtype)
    return Write(a, selection, Access(value, ()), "update")


@Operator
def index_reduce(
    check: Checks,
    a: Data,
    axis: int,
    index: Indices,
    source: Values,
    reduce: str,
    include_self: bool = True,
    mode: str = "raise",
) -> Write:
    """Reduce `source` into the slices `index` of `a` along `axis`: sum, prod, mean, max or min."""
    reduction = check.choice("reduce", reduce, REDUCTIONS)
    selection, values = _slices_from(check, a, axis, index, source, mode)
    return _reducing(check, a, selection, values, reduction, include_self)


@Operator
def scatter_elements(
    check: Checks,
    a: Data,
    indices: Indices,
    updates: Values,
    axis: int = 0,
    reduction: str = "update",
    mode: str = "raise",
    *,
    include_self: bool = True,
) -> Write:
    """As ONNX ScatterElements. As in PyTorch, `updates` may be one number or exceed `indices`."""
    reduction = check.choice("reduction", reduction, _WRITES)
    selection = _selections.elements(check, a, check.mode(mode), indices, axis, 0)
    if shape := check.values("updates", updates, a.dtype):
        message = f"updates {shape} do not cover indices {selection.shape}"
        if len(shape) != len(selection.shape):
            raise check.error(ValueError, message)
        for dim, limit in zip(selection.shape, shape, strict=True):
            check.at_most(dim, limit, message)
    return _reducing(check, a, selection, _in_step(updates), reduction, include_self)


@Operator
def scatter_nd(
    check: Checks,
    a: Data,
    indices: Points,
    updates: Values,
    reduction: str = "update",
    mode: str = "raise",
) -> Write:
    """As ONNX ScatterND: coordinates lie along the last axis of `indices`."""
    reduction = check.choice("reduction", reduction, _WRITES)
    selection = _selections.points(check, a, check.mode(mode), indices, 0)
    if shape := check.values("updates", updates, a.dtype):
        message = f"updates {shape} must have shape {selection.shape}"
        check.same_shapes(shape, selection.shape, message)
    return _reducing(check, a, selection, _in_step(updates), reduction, True)


@Operator
def index_put(
    check: Checks, a: Data, key: IndexList, values: Values, form: str, accumulate: bool = False
) -> Write:
    """`a[key] = values`, by NumPy's rules; with `accumulate`, `np.add.at(a, key, values)`."""
    check.shape("a", a)
    shape = check.values("values", values, a.dtype)
    if any(map(is_mask, decode_key(form, key))) and not is_one(product(shape)):
        raise check.error(ValueError, f"a boolean mask takes one value here, not shape {shape}")
    selection = keyed(check, a, form, key, "raise", mask_as_condition=True)
    reduction = "add" if check.flag("accumulate", accumulate) else "update"
    return Write(a, selection, _broadcast(check, values, selection), reduction)


@Operator
def scatter(
    check: Checks,
    a: Data,
    values: Values,
    indices: IndexList,
    recipe: str,
    mode: str,
    reduction: str,
    include_self: bool = True,
    is_total: bool = False,
) -> Write:
    """A write to any selection. Derivatives are made of this and `gather`.

    With `is_total`, a sum is as accurate as a segment's, rather than that of the plain loop.
    """
    selection = _selections.select_again(
        check, a, check.mode(mode), Selector.parse(recipe), indices
    )
    check.values("values", values, a.dtype)
    reduction = check.choice("reduction", reduction, _WRITES)
    spread = _broadcast(check, values, selection)
    write = _reducing(check, a, selection, spread, reduction, include_self)
    return replace(write, is_total=check.flag("is_total", is_total))


def _reducing(
    check: Checks,
    a: Tensor,
    selection: Selection,
    values: Access,
    reduction: str,
    include_self: bool,
) -> Write:
    if reduction == "mean" and a.dtype == "bool":
        raise check.error(TypeError, "there is no mean of type bool")
    return Write(a, selection, values, reduction, check.flag("include_self", include_self))


def _in_step(values: Operand) -> Access:
    return Access(values, tuple(map(Stride, range(len(shape_of(values))))))


def _broadcast(check: Checks, values: Operand, selection: Selection) -> Access:
    shape = shape_of(values)
    message = f"values {shape} do not broadcast to the selection {selection.shape}"
    extra = max(len(shape) - len(selection.shape), 0)
    for dim in shape[:extra]:
        check.same(dim, 1, message)
    for dim, wanted in zip(reversed(shape), reversed(selection.shape), strict=False):
        check.same_or_one(dim, wanted, message)
    return aligned(values, range(len(selection.shape)))


def _slices_from(
    check: Checks, a: Tensor, axis: int, index: Tensor, source: Operand, mode: str
) -> tuple[Selection, Access]:
    selection = _selections.slices(check, a, check.mode(mode), index, axis)
    axis, wanted = check.attributes["axis"], selection.shape
    if not (shape := check.values("source", source, a.dtype)):
        return selection, Access(source, ())
    if axis >= len(shape):
        raise check.error(IndexError, f"source of shape {shape} has no axis {axis}")
    check.same(
        shape[axis],
        wanted[axis],
        f"index has {wanted[axis]} entries, but source has {shape[axis]} on axis {axis}",
    )
    check.same_shapes(
        (*shape[:axis], *shape[axis + 1 :]),
        (*wanted[:axis], *wanted[axis + 1 :]),
        f"source {shape} and a {a.shape} differ off axis {axis}",
    )
    return selection, _in_step(source)
