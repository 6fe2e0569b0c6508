"""The operators that write. Each returns a new tensor."""

from collections.abc import Callable
from typing import Any

from . import _access
from ._expr import i64, product, unravel_index
from ._key import has_mask, select
from ._plan import Access, Coords, Plan, operator
from ._rule import Operand, Rule, is_one, is_operand, shape_of, stretch
from ._scatter import REDUCTIONS
from ._write_plan import Write

_INDEX_REDUCTIONS = {"prod": "mul", "mean": "mean", "amax": "max", "amin": "min"}


@operator
def put(
    a: Operand, indices: Operand, values: Operand, accumulate: bool = False, mode: str = "raise"
) -> Plan:
    """Write into the flattened `a`: as many `values` as `indices`, in any shape, or one."""
    rule = Rule("put", mode)
    listed = _access.flat(rule, a, indices)
    value_shape, count = rule.values("values", values, a.dtype), product(listed.shape)
    single = is_one(product(value_shape))
    if not single:
        message = f"values {value_shape} must be one, or as many as indices {listed.shape}"
        rule.same(product(value_shape), count, message)
    access = Access(
        rule,
        (count,),
        lambda coords: listed.locate(unravel_index(coords[0], listed.shape)),
        lambda coords: listed.only_where(unravel_index(coords[0], listed.shape)),
    )

    def spread(coords: Coords) -> Coords:
        return unravel_index(i64(0) if single else coords[0], value_shape)

    return Write(a, access, values, spread, "add" if accumulate else "update")


@operator
def index_add(
    a: Operand, axis: int, index: Operand, source: Operand, alpha: Operand = 1, mode: str = "raise"
) -> Plan:
    """Add `alpha * source` to the slices `index` of `a` along `axis`."""
    rule = Rule("index_add", mode)
    access, spread = _slices_from(rule, a, axis, index, source)
    rule.scalar("alpha", alpha, a.dtype)
    scale = alpha if is_operand(alpha) or alpha != 1 else None
    return Write(a, access, source, spread, "add", scale=scale)


@operator
def index_copy(a: Operand, axis: int, index: Operand, source: Operand, mode: str = "raise") -> Plan:
    """Replace the slices `index` of `a` along `axis` with those of `source`."""
    access, spread = _slices_from(Rule("index_copy", mode), a, axis, index, source)
    return Write(a, access, source, spread, "update")


@operator
def index_fill(a: Operand, axis: int, index: Operand, value: Operand, mode: str = "raise") -> Plan:
    """Fill the slices `index` of `a` along `axis` with `value`."""
    rule = Rule("index_fill", mode)
    access, _ = _slices(rule, a, axis, index)
    rule.scalar("value", value, a.dtype)
    return Write(a, access, value, lambda coords: (), "update")


@operator
def index_reduce(
    a: Operand,
    axis: int,
    index: Operand,
    source: Operand,
    reduce: str,
    include_self: bool = True,
    mode: str = "raise",
) -> Plan:
    """Reduce `source` into the slices `index` of `a` along `axis`: prod, mean, amax or amin."""
    rule = Rule("index_reduce", mode)
    reduction = _INDEX_REDUCTIONS[rule.choice("reduce", reduce, _INDEX_REDUCTIONS)]
    access, spread = _slices_from(rule, a, axis, index, source)
    return Write(a, access, source, spread, reduction, include_self)


@operator
def scatter_elements(
    a: Operand,
    indices: Operand,
    updates: Operand,
    axis: int = 0,
    reduction: str = "update",
    mode: str = "raise",
    *,
    include_self: bool = True,
) -> Plan:
    """As ONNX ScatterElements. As in PyTorch, `updates` may be one number or exceed `indices`."""
    rule = Rule("scatter_elements", mode)
    rule.choice("reduction", reduction, REDUCTIONS)
    access = _access.elements(rule, a, indices, axis, broadcast=False)
    if shape := rule.values("updates", updates, a.dtype):
        message = f"updates {shape} do not cover indices {access.shape}"
        if len(shape) != len(access.shape):
            raise rule.error(ValueError, message)
        for dim, limit in zip(access.shape, shape, strict=True):
            rule.at_most(dim, limit, message)
    return Write(a, access, updates, lambda c: c if shape else (), reduction, include_self)


@operator
def scatter_nd(
    a: Operand, indices: Operand, updates: Operand, reduction: str = "update", mode: str = "raise"
) -> Plan:
    """As ONNX ScatterND: coordinates lie along the last axis of `indices`."""
    rule = Rule("scatter_nd", mode)
    rule.choice("reduction", reduction, REDUCTIONS)
    access = _access.points(rule, a, indices)
    if shape := rule.values("updates", updates, a.dtype):
        rule.same_shapes(shape, access.shape, f"updates {shape} must have shape {access.shape}")
    return Write(a, access, updates, lambda c: c if shape else (), reduction)


@operator
def index_put(a: Operand, key: Any, values: Operand, accumulate: bool = False) -> Plan:
    """`a[key] = values`, by NumPy's rules; with `accumulate`, `np.add.at(a, key, values)`."""
    rule = Rule("index_put")
    rule.shape("a", a)
    shape = rule.values("values", values, a.dtype)
    single = is_one(product(shape))
    if has_mask(key) and not single:
        raise rule.error(ValueError, f"a boolean mask takes one value here, not shape {shape}")
    access = select(rule, a, key, mask_as_condition=True)
    message = f"values {shape} do not broadcast to the selection {access.shape}"
    padded = (1,) * (len(shape) - len(access.shape)) + access.shape
    for dim, wanted in zip(reversed(shape), reversed(padded), strict=False):
        if not is_one(dim):
            rule.same(dim, wanted, message)
    return Write(a, access, values, lambda c: stretch(c, shape), "add" if accumulate else "update")


def _slices(rule: Rule, a: Operand, axis: int, index: Operand) -> tuple[Access, int]:
    """What the index_* family writes to. A 0-d array counts as length 1."""
    shape, index_shape = rule.shape("a", a), rule.indices("index", index)
    if len(index_shape) > 1:
        raise rule.error(ValueError, f"index must have rank 0 or 1, not shape {index_shape}")
    axis = rule.axis(axis, max(len(shape), 1))
    selection = (*shape[:axis], product(index_shape), *shape[axis + 1 :])

    def target(coords: Coords) -> Any:
        listed = index(*stretch([coords[axis]], index_shape))
        return rule.position(listed, shape[axis] if shape else 1, axis)

    access = Access(rule, selection, lambda c: [*c[:axis], target(c), *c[axis + 1 :]])
    return (access if shape else _access.onto_scalar(access, target)), axis


def _slices_from(
    rule: Rule, a: Operand, axis: int, index: Operand, source: Operand
) -> tuple[Access, Callable[[Coords], Coords]]:
    access, axis = _slices(rule, a, axis, index)
    given = rule.values("source", source, a.dtype)
    shape, wanted = given or (1,), access.shape
    if axis >= len(shape):
        raise rule.error(IndexError, f"source of shape {given} has no axis {axis}")
    rule.same(
        shape[axis],
        wanted[axis],
        f"index has {wanted[axis]} entries, but source has {shape[axis]} on axis {axis}",
    )
    rule.same_shapes(
        (*shape[:axis], *shape[axis + 1 :]),
        (*wanted[:axis], *wanted[axis + 1 :]),
        f"source {given} and a {shape_of(a)} differ off axis {axis}",
    )
    return access, lambda coords: coords if given else ()
