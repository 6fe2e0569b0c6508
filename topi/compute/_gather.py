"""The gather primitive: each output element is read from one source position."""

from tvm import te, tirx

from ..spec import Access, Dot, Read, Selection, Tensor, accumulator, shape_of
from ..tir import TRUE, Coords, Expr, Requirement, combine, constant, guarded, i64, ravel_index
from ._reader import Reader, defines, element, helper
from ._tensors import compute, reducer


@defines
def read(reader: Reader, plan: Read) -> list[te.Tensor]:
    selection, dtype = plan.selection, plan.source.dtype

    def is_allowed(coords: Coords) -> Expr:
        if not plan.refusal:
            return TRUE
        (lookup,) = selection.access.lookups()
        assert isinstance(lookup.index, Access)
        index = i64(reader.element(lookup.index, coords, "int64"))
        return Requirement(i64(index >= 0), i64(0), i64(0), plan.refusal).marker()

    def value(coords: Coords) -> Expr:
        return guarded(
            tirx.all(reader.holds, is_allowed(coords), reader.reaches(selection, coords)),
            reader.element(selection.access, coords, dtype),
            element(plan.fill_value, coords[-1:] if shape_of(plan.fill_value) else (), dtype),
        )

    return [compute(selection.shape, value, reader.name)]


@helper
def positions(reader: Reader, a: Tensor, selection: Selection) -> list[te.Tensor]:
    def value(coords: Coords) -> Expr:
        flat = ravel_index(reader.locate(selection.access, coords), a.shape)
        return guarded(tirx.all(reader.holds, reader.reaches(selection, coords)), flat, i64(-1))

    return [compute(selection.shape, value, reader.name)]


@defines
def dot(reader: Reader, plan: Dot) -> list[te.Tensor]:
    *shape, width = plan.shape
    wide = accumulator(plan.dtype)
    zero = constant(0, wide)

    def total(coords: Coords) -> Expr:
        column = te.reduce_axis((i64(0), i64(width)), "column")
        at = [*coords, column.var]
        left, right = (reader.element(x, at, wide).astype(wide) for x in (plan.left, plan.right))
        exists = tirx.all(reader.holds, reader.exists(at, plan.left, plan.right))
        return reducer("add")(guarded(exists, combine("mul", left, right), zero), axis=column)

    totals = compute(shape, total, "totals")
    # Unscheduled, TVM never initialises a reduction over nothing.
    finish = lambda c: tirx.Select(i64(width) > 0, totals(*c), zero).astype(plan.dtype)  # noqa: E731
    return [compute(shape, finish, reader.name)]
