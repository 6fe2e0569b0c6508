"""The ways to address an array. A read and the write that undoes it share one."""

from collections.abc import Callable
from dataclasses import replace

from ._expr import Expr, i64, product, unravel_index
from ._plan import Access, Coords
from ._rule import Operand, Rule, shape_of, stretch


def flat(rule: Rule, a: Operand, indices: Operand) -> Access:
    shape = rule.shape("a", a)

    def target(coords: Coords) -> Expr:
        return rule.position(indices(*coords), product(shape), None)

    access = Access(
        rule, rule.indices("indices", indices), lambda c: unravel_index(target(c), shape)
    )
    return access if shape else onto_scalar(access, target)


def onto_scalar(access: Access, target: Callable[[Coords], Expr]) -> Access:
    """A 0-d array has no coordinate to hold a position, so its check becomes a condition."""
    return replace(access, locate=lambda coords: (), only_where=lambda c: target(c).equal(0))


def along(rule: Rule, a: Operand, indices: Operand, axis: int, batch_dims: int = 0) -> Access:
    """Whole slices of `a`: the axes of `indices` after the batch take the place of `axis`."""
    shape, index_shape = shape_of(a), shape_of(indices)
    rule.same_shapes(
        index_shape[:batch_dims],
        shape[:batch_dims],
        f"indices {index_shape} and a {shape} differ in their {batch_dims} batch axes",
    )
    end = axis + len(index_shape) - batch_dims

    def locate(coords: Coords) -> Coords:
        index = indices(*coords[:batch_dims], *coords[axis:end])
        return [*coords[:axis], rule.position(index, shape[axis], axis), *coords[end:]]

    return Access(rule, (*shape[:axis], *index_shape[batch_dims:], *shape[axis + 1 :]), locate)


def elements(rule: Rule, a: Operand, indices: Operand, axis: int, broadcast: bool) -> Access:
    """One element of `a` for each of `indices`, which replaces its own coordinate on `axis`."""
    shape, index_shape = rule.shape("a", a), rule.indices("indices", indices)
    both = f"indices {index_shape} and a {shape}"
    if len(index_shape) != len(shape):
        raise rule.error(ValueError, f"{both} differ in rank")
    axis = rule.axis(axis, len(shape))
    beside = (*shape[:axis], 1, *shape[axis + 1 :])
    if broadcast:
        selection = rule.broadcast(
            [index_shape, beside], f"{both} do not broadcast off axis {axis}"
        )
    else:
        selection = index_shape
        for other, (dim, limit) in enumerate(zip(index_shape, shape, strict=True)):
            if other != axis:
                rule.at_most(dim, limit, f"of {both}, indices is the longer on axis {other}")

    def locate(coords: Coords) -> Coords:
        source = stretch(coords, beside) if broadcast else list(coords)
        source[axis] = rule.position(indices(*stretch(coords, index_shape)), shape[axis], axis)
        return source

    return Access(rule, selection, locate)


def points(rule: Rule, a: Operand, indices: Operand, batch_dims: int = 0) -> Access:
    """Slices of `a` whose leading coordinates lie along the last axis of `indices`."""
    shape, index_shape = rule.shape("a", a), rule.indices("indices", indices)
    both = f"indices {index_shape} and a {shape}"
    batch_dims = rule.integer("batch_dims", batch_dims)
    if not 0 <= batch_dims < len(index_shape):
        raise rule.error(ValueError, f"{both} leave no axis of coordinates at {batch_dims=}")
    *listed, depth = index_shape
    if not isinstance(depth, int) or batch_dims + depth > len(shape):
        message = f"the last axis of indices must be static and at most {len(shape) - batch_dims}"
        raise rule.error(ValueError, f"{message}, with {both}")
    rule.same_shapes(listed[:batch_dims], shape[:batch_dims], f"{both} differ in their batch axes")

    def locate(coords: Coords) -> Coords:
        def coordinate(axis: int) -> Expr:
            index = indices(*coords[: len(listed)], i64(axis - batch_dims))
            return rule.position(index, shape[axis], axis)

        indexed = map(coordinate, range(batch_dims, batch_dims + depth))
        return [*coords[:batch_dims], *indexed, *coords[len(listed) :]]

    return Access(rule, (*listed, *shape[batch_dims + depth :]), locate)
