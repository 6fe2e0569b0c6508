"""Any read or write, restated as `gather` or `scatter` on whole tensors."""

from ._access import Access, Selection, Stride, Unravel
from ._algebra import Algebra, T
from ._checks import DROPPING_MODES
from ._plans import Write
from ._reads import gather
from ._tensors import Shape, Tensor, shape_of
from ._writes import scatter


def gathered(ops: Algebra[T], source: T, selection: Selection, fill_value: T | float = 0) -> T:
    indices = [x.value if isinstance(x, Tensor) else x for x in selection.indices]
    fill = fill_value if selection.mode in DROPPING_MODES else None
    return ops.call(gather, source, fill, indices, str(selection.recipe), selection.mode)


def scattered(
    ops: Algebra[T],
    data: T,
    selection: Selection,
    values: T | float,
    reduction: str,
    include_self: bool = True,
    is_total: bool = False,
) -> T:
    indices = [x.value if isinstance(x, Tensor) else x for x in selection.indices]
    how = str(selection.recipe), selection.mode, reduction, include_self, is_total
    return ops.call(scatter, data, values, indices, *how)


def kept_by(ops: Algebra[T], selection: Selection) -> T:
    """Whether the mode keeps each selected element. It broadcasts along rows."""
    return gathered(ops, ops.full(selection.row_shapes()[0], True, "bool"), selection)


def only_kept(ops: Algebra[T], tensor: T, selection: Selection, dtype: str, neutral: int = 0) -> T:
    """`tensor`, with `neutral` for each element that the mode leaves out.

    Such an element may hold a NaN, which a product with a gradient of 0 would let through.
    """
    if selection.mode not in DROPPING_MODES:
        return tensor
    return ops.apply("where", kept_by(ops, selection), tensor, ops.full((), neutral, dtype))


def updates_of(ops: Algebra[T], plan: Write) -> T:
    """Returns the update, `values * scale`, for each selected element."""
    shape, dtype = plan.selection.shape, plan.data.dtype
    values = spread(ops, plan.values, shape, dtype)
    if plan.scale is None:
        return values
    factors = values, spread(ops, plan.scale, shape, dtype)
    return ops.apply("multiply", *(only_kept(ops, x, plan.selection, dtype) for x in factors))


def spread(ops: Algebra[T], access: Access, shape: Shape, dtype: str, like: T | None = None) -> T:
    """Expands an operand, or the tensor `like` in its place, to the selection's `shape`."""
    operand = access.operand
    if not isinstance(operand, Tensor):
        return ops.full(shape, operand, dtype)
    tensor = operand.value if like is None else like
    if _may_exceed(access, shape):
        return ops.fit(tensor, shape, grow=False)
    return ops.broadcast_to(ops.reshape(tensor, _used_shape(access, shape)), shape)


def collect(ops: Algebra[T], share: T, access: Access, shape: Shape) -> T:
    """The transpose of `spread`."""
    own = shape_of(access.operand)
    if _may_exceed(access, shape):
        return ops.fit(share, own, grow=True)
    return ops.reshape(ops.sum_to(share, shape, _used_shape(access, shape)), own)


def _steps(access: Access) -> list[Stride]:
    inner = (x.flat if isinstance(x, Unravel) else x for x in access.coordinates)
    return [x for x in inner if isinstance(x, Stride) and x.axis is not None]


def _used_shape(access: Access, shape: Shape) -> Shape:
    """The selection's shape, with 1 for each axis along which the operand is broadcast."""
    used = {step.axis for step in _steps(access)}
    return tuple(dim if axis in used else 1 for axis, dim in enumerate(shape))


def _may_exceed(access: Access, shape: Shape) -> bool:
    """Whether the operand's axes match the selection's one to one, so that they may be longer."""
    in_step = all(isinstance(x, Stride) for x in access.coordinates)
    return in_step and len(_steps(access)) == len(access.coordinates) == len(shape) > 0
