"""The ways to select elements of an array. A read and its transposed write share a selection."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from ._access import (
    Access,
    Coordinate,
    Lookup,
    Selection,
    Selector,
    Stride,
    Unravel,
    aligned,
    flattened,
    whole,
)
from ._checks import Checks
from ._keys import keyed
from ._tensors import Operand, Tensor, is_one, product

_FLAT = "axis 0 (flattened)"


def flat(check: Checks, a: Tensor, mode: str, indices: Tensor) -> Selection:
    """Elements of the flattened `a`, in the shape of `indices`."""
    rank, shape = len(check.shape("a", a)), check.indices("indices", indices)
    lookup = Lookup(aligned(indices, range(len(shape))), mode, _FLAT)
    return Selection(shape, Access(a, (Unravel(lookup, rank),)), mode, Selector("flat"), (indices,))


def listed(check: Checks, a: Tensor, mode: str, indices: Tensor) -> Selection:
    """Elements of the flattened `a`, as a vector."""
    rank, count = len(check.shape("a", a)), product(check.indices("indices", indices))
    access = Access(a, (Unravel(Lookup(flattened(indices, 0), mode, _FLAT), rank),))
    return Selection((count,), access, mode, Selector("listed"), (indices,))


def along(
    check: Checks, a: Tensor, mode: str, indices: Tensor, axis: int, batch_dims: int = 0
) -> Selection:
    """Whole slices of `a`: the axes of `indices` after the batch take the place of `axis`."""
    shape, index_shape = a.shape, indices.shape
    check.same_shapes(
        index_shape[:batch_dims],
        shape[:batch_dims],
        f"indices {index_shape} and a {shape} differ in their {batch_dims} batch axes",
    )
    selection = (*shape[:axis], *index_shape[batch_dims:], *shape[axis + 1 :])
    end = axis + len(index_shape) - batch_dims
    coordinates: tuple[Coordinate, ...] = (
        *map(Stride, range(batch_dims)),
        *whole(range(batch_dims, axis)),
        Lookup(aligned(indices, [*range(batch_dims), *range(axis, end)]), mode, f"axis {axis}"),
        *whole(range(end, len(selection))),
    )
    recipe = Selector("along", (axis, batch_dims))
    return Selection(selection, Access(a, coordinates), mode, recipe, (indices,))


def slices(check: Checks, a: Tensor, mode: str, index: Tensor, axis: int) -> Selection:
    """The slices that the index_* operators write to. A 0-d array counts as length 1."""
    shape, index_shape = check.shape("a", a), check.indices("index", index)
    if len(index_shape) > 1:
        raise check.error(ValueError, f"index must have rank 0 or 1, not shape {index_shape}")
    axis = check.axis(axis, max(len(shape), 1))
    selection = (*shape[:axis], product(index_shape), *shape[axis + 1 :])
    lookup = Lookup(aligned(index, [axis]), mode, f"axis {axis}")
    coordinates: tuple[Coordinate, ...] = (
        *whole(range(axis)),
        lookup if shape else Unravel(lookup, 0),
        *whole(range(axis + 1, len(shape))),
    )
    return Selection(selection, Access(a, coordinates), mode, Selector("slices", (axis,)), (index,))


def elements(
    check: Checks, a: Tensor, mode: str, indices: Tensor, axis: int, broadcast: int
) -> Selection:
    """One element of `a` for each of `indices`, which replaces its own coordinate on `axis`."""
    shape, index_shape = check.shape("a", a), check.indices("indices", indices)
    both = f"indices {index_shape} and a {shape}"
    if len(index_shape) != len(shape):
        raise check.error(ValueError, f"{both} differ in rank")
    axis = check.axis(axis, len(shape))
    selection = list(index_shape)
    for other, (dim, limit) in enumerate(zip(index_shape, shape, strict=True)):
        if other != axis and broadcast:
            message = f"{both} do not broadcast off axis {axis}"
            (selection[other],) = check.broadcast([(dim,), (limit,)], message)
        elif other != axis:
            check.at_most(dim, limit, f"of {both}, indices is the longer on axis {other}")
    lookup = Lookup(aligned(indices, range(len(shape))), mode, f"axis {axis}")
    coordinates = tuple(
        lookup if other == axis else Stride(None if broadcast and is_one(dim) else other)
        for other, dim in enumerate(shape)
    )
    recipe = Selector("elements", (axis, int(broadcast)))
    return Selection(tuple(selection), Access(a, coordinates), mode, recipe, (indices,))


def points(
    check: Checks, a: Tensor, mode: str, indices: Tensor, batch_dims: int, fixed: int | None = None
) -> Selection:
    """Slices of `a` whose leading coordinates lie along the last axis of `indices`."""
    shape, index_shape = check.shape("a", a), check.indices("indices", indices)
    both = f"indices {index_shape} and a {shape}"
    if not 0 <= batch_dims < len(index_shape):
        raise check.error(ValueError, f"{both} leave no axis of coordinates at {batch_dims=}")
    *lead, last = index_shape
    depth = check.constant(last) if fixed is None else fixed
    check.same(last, depth, f"indices {index_shape} must hold {depth} coordinates")
    if not isinstance(depth, int) or batch_dims + depth > len(shape):
        message = f"the last axis of indices must be static and at most {len(shape) - batch_dims}"
        raise check.error(ValueError, f"{message}, with {both}")
    check.same_shapes(lead[:batch_dims], shape[:batch_dims], f"{both} differ in their batch axes")
    selection = (*lead, *shape[batch_dims + depth :])
    point = tuple(map(Stride, range(len(lead))))
    coordinates: tuple[Coordinate, ...] = (
        *point[:batch_dims],
        *(
            Lookup(Access(indices, (*point, Stride(None, k))), mode, f"axis {batch_dims + k}")
            for k in range(depth)
        ),
        *whole(range(len(lead), len(selection))),
    )
    return Selection(
        selection, Access(a, coordinates), mode, Selector("points", (batch_dims, depth)), (indices,)
    )


def batched(
    check: Checks, a: Tensor, mode: str, recipe: Selector, indices: Sequence[Any]
) -> Selection:
    """Applies the selection `recipe` at each position on the first axis of `a` and the indices."""
    whole_of: dict[Operand, Operand] = {}

    def example(x: Any) -> Any:
        if not isinstance(x, Tensor):
            return x
        check.same_shapes(x.shape[:1], a.shape[:1] or (1,), f"{x.shape} has another batch than a")
        whole_of[one := replace(x, shape=x.shape[1:])] = x
        return one

    def lifted(x: Any) -> Any:
        if isinstance(x, Access):
            return Access(whole_of[x.operand], (Stride(0), *map(lifted, x.coordinates)))
        if isinstance(x, Lookup):
            return replace(x, index=lifted(x.index))
        if isinstance(x, Unravel):
            return replace(x, flat=lifted(x.flat))
        return replace(x, axis=x.axis + 1) if isinstance(x, Stride) and x.axis is not None else x

    one = select_again(check, example(a), mode, recipe, list(map(example, indices)))
    shape, masks = (a.shape[0], *one.shape), tuple(map(lifted, one.masks))
    return Selection(shape, lifted(one.access), mode, recipe.batched(), tuple(indices), masks)


_BY_NAME: dict[str, Callable[..., Selection]] = {
    select.__name__: select for select in (flat, listed, along, slices, elements, points)
}


def select_again(
    check: Checks, a: Tensor, mode: str, recipe: Selector, indices: Sequence[Any]
) -> Selection:
    """Rebuilds a selection on `a` from the `recipe` and `indices` of another selection."""
    if recipe.batches:
        return batched(check, a, mode, recipe._replace(batches=recipe.batches - 1), indices)
    if recipe.kind == keyed.__name__:
        return keyed(check, a, str(recipe.arguments[0]), indices, mode, mask_as_condition=True)
    return _BY_NAME[recipe.kind](check, a, mode, *indices, *recipe.arguments)
