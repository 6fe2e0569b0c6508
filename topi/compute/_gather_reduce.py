"""The gather-reduce primitive: a reduction over each group of members, be it a bag or a segment."""

from collections.abc import Callable

from tvm import te, tirx

from .. import tir
from ..spec import Dim, Shape
from ..tir import Accumulation, Coords, Expr, Requirement, i64
from ._reader import Reader
from ._tensors import compute, reducer

Term = Callable[[Expr, Coords], Expr]  # of a member's rank, and the coordinates in the result
Bounds = Callable[[Expr], tuple[Expr, Expr]]  # a group's first rank, and the one after its last
Counts = Callable[[Expr, Expr], Expr]  # whether the member at a rank counts in a group


class Groups:
    """Groups that divide `count` ranks between them. Without `bounds`, each has all the ranks.

    Results have one group at each position on `axis`.
    """

    def __init__(self, reader: Reader, count: Dim, bounds: Bounds | None, axis: int = 0) -> None:
        self._reader, self._count, self._bounds, self._axis = reader, count, bounds, axis

    def size(self, group: Expr) -> Expr:
        """How many members a group has. Its bounds are checked here."""
        size = count = i64(self._count)
        if self._bounds:
            start, end = self._bounds(group)
            template = (
                f"{self._reader.name}: offsets must not decrease or overrun the members, "
                "but %lld is outside %lld to %lld"
            )
            ordered = (
                Requirement(start, i64(0), count, template),
                Requirement(end, start, count, template),
            )
            size = tir.guarded(tir.all_of(x.marker() for x in ordered), end - start, i64(0))
        return tir.guarded(self._reader.holds, size, i64(0))

    def counted(self, groups: Dim, counts: Counts | None) -> Callable[[Expr], Expr]:
        """Returns a function from a group to the number of its members that count."""
        if counts is None:
            return self.size
        kept = self._over((groups,), 0, te.sum, lambda rank, at: i64(counts(rank, at[0])))
        return lambda group: tirx.Select(self.size(group) > 0, kept(group), i64(0))

    def reduced(self, shape: Shape, combiner: str, term: Term) -> te.Tensor:
        """Reduces `term` over each group. The result is undefined for an empty group.

        Without a schedule, TVM never initialises a reduction over nothing.
        """
        return self._over(shape, self._axis, reducer(combiner), term)

    def gather_reduce(
        self,
        shape: Shape,
        dtype: str,
        reduction: str,
        value: Term,
        weight: Term | None = None,
        counts: Counts | None = None,
    ) -> te.Tensor:
        """The reduction of `value * weight` over the members that count, rounded once to `dtype`.

        A group with none gives 0, or 1 for a product.
        """
        how, axis = Accumulation(reduction, False, dtype), self._axis

        def term(rank: Expr, coords: Coords) -> Expr:
            found = value(rank, coords).astype(how.wide)
            if weight:
                found = tir.combine("mul", found, weight(rank, coords).astype(how.wide))
            # A member that is left out adds nothing, even where its weight is not a number.
            is_kept = counts(rank, coords[axis]) if counts else tir.TRUE
            return tir.guarded(is_kept, found, tir.identity(how.combiner, how.wide))

        totals = self.reduced(shape, how.combiner, term)
        # A sum or a product of no terms is right as it is, so those need no count.
        size_of = self.counted(shape[axis], None if reduction in ("add", "mul") else counts)

        def finish(coords: Coords) -> Expr:
            size, empty = size_of(coords[axis]), tir.constant(reduction == "mul", dtype)
            return tirx.Select(size > 0, how.finish(totals(*coords), size), empty)

        return compute(shape, finish, self._reader.name)

    def _over(self, shape: Shape, axis: int, reduce: Callable[..., Expr], term: Term) -> te.Tensor:
        def total(coords: Coords) -> Expr:
            step = te.reduce_axis((i64(0), self.size(coords[axis])), "member")
            rank = self._bounds(coords[axis])[0] + step.var if self._bounds else step.var
            return reduce(term(rank, coords), axis=step)

        return compute(shape, total, "totals")
