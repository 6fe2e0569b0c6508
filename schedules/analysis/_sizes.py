"""The check that keeps a kernel's sizes from overflowing.

Every offset, allocation and estimate of work that a rule computes is a small multiple of the size
of a stage or of a scratch buffer. So bounding those two, ahead of all else, bounds the rest.
"""

from collections.abc import Iterator, Sequence
from functools import reduce
from operator import mul

from tvm import tirx

from topi.spec import MAX_ELEMENTS
from topi.tir import TRUE, Buffer, Expr, Failure, distinct, i64, is_constant, positions, uses

from ._checks import Check
from ._stages import Stage, loads

_TEMPLATE = "the lengths are too large: a loop or a temporary array would exceed %lld elements"


def size_checks(stages: Sequence[Stage], scratch: Sequence[Buffer]) -> list[Check]:
    """One check of all the sizes, or none where the shapes already settle it."""
    shapes = [grid for stage in stages for grid in _grids(stage)]
    shapes += [list(buffer.ty.shape) for buffer in scratch]
    sizes = [reduce(mul, map(_bound, shape)) for shape in distinct(shapes) if shape]
    fit = reduce(tirx.max, sizes, _real(0)) <= _real(MAX_ELEMENTS)
    failure = Failure("ValueError", _TEMPLATE, (i64(MAX_ELEMENTS), i64(0), i64(0)))
    return [] if is_constant(fit, 1) else [Check((), fit, failure, TRUE)]


def _grids(stage: Stage) -> Iterator[list[Expr]]:
    """Shapes that bound a stage's loops. A ragged loop is bounded by the arrays that it walks."""
    axes = stage.all_axes()
    ragged = [x for x in axes if loads(x.extent) or any(uses(x.extent, y.var) for y in axes)]
    fixed = [axis for axis in axes if axis not in ragged]
    yield [axis.extent for axis in fixed]
    for load in loads(stage.parts()) if ragged else ():
        if not positions(load) and any(uses(load, axis.var) for axis in ragged):
            yield [*load.source.ty.shape, *(x.extent for x in fixed if not uses(load, x.var))]


def _bound(length: Expr) -> Expr:
    """`length` in floating point, where it cannot wrap. 0 counts as 1, for partial products."""
    if isinstance(length, tirx.Mul):
        return _bound(length.a) * _bound(length.b)
    return tirx.max(_exact(length), _real(1))


def _exact(length: Expr) -> Expr:
    if isinstance(length, tirx.Add | tirx.Sub | tirx.Mul):
        return type(length)(_exact(length.a), _exact(length.b))
    return _real(int(length)) if isinstance(length, tirx.IntImm) else length.astype("float64")


def _real(number: int) -> Expr:
    return tirx.const(float(number), "float64")
