"""Bags: which rows of a table are the members of each group of a gather-reduce."""

from tvm import te, tirx

from .. import tir
from ..spec import Bags, accumulator
from ..tir import Buffer, CallExpr, Code, Coords, Expr, Position, i64
from ._gather_reduce import Groups
from ._reader import Reader, defines, helper
from ._tensors import compute, extern

# Modes that give the same positions but never raise, for indices known to be valid.
_UNCHECKED = {"raise": "fill", "strict": "skip"}


@defines
def bags(reader: Reader, plan: Bags) -> list[te.Tensor]:
    return [_BagGroups(reader, plan).result()]


@helper
def bag_members(reader: Reader, plan: Bags) -> list[te.Tensor]:
    return _BagGroups(reader, plan).members()


@helper
def bag_winners(reader: Reader, plan: Bags) -> list[te.Tensor]:
    return [_BagGroups(reader, plan).winners()]


class _BagGroups(Groups):
    """Bags as groups. A member's rank is its position on the last axis of the indices."""

    def __init__(self, reader: Reader, plan: Bags) -> None:
        super().__init__(reader, plan.indices.shape[-1], self._ends if plan.offsets else None)
        self._plan, self._if_counted = plan, self._counts if plan.leaves_out else None

    def result(self) -> te.Tensor:
        plan, weights = self._plan, self._plan.weights
        weight = (lambda rank, at: weights.value(*self._member(rank, at[0]))) if weights else None
        reduction = "add" if plan.reduce == "sum" else plan.reduce
        return self.gather_reduce(
            plan.shape, plan.dtype, reduction, self._value, weight, self._if_counted
        )

    def members(self) -> list[te.Tensor]:
        shape, bags = self._plan.indices.shape, self._plan.shape[0]
        size_of = self.counted(bags, self._if_counted)

        def row(coords: Coords) -> Expr:
            found = self._position(tir.unravel_index(coords[0], shape), checked=False)
            return tir.guarded(self._is_not_padding(found), found, i64(-1))

        sizes = compute((bags,), lambda coords: size_of(coords[0]), "sizes")
        return [compute((tir.product(shape),), row, "rows"), self._bag_of(), sizes]

    def winners(self) -> te.Tensor:
        plan, wide, nobody = self._plan, accumulator(self._plan.dtype), tirx.max_value("int64")

        def value(rank: Expr, coords: Coords) -> Expr:
            found = self._value(rank, coords).astype(wide)
            return tir.guarded(self._counts(rank, coords[0]), found, tir.identity("max", wide))

        def candidate(rank: Expr, coords: Coords) -> Expr:
            beaten = value(rank, coords) < peaks(*coords)
            return tirx.Select(
                tirx.any(beaten, tirx.Not(self._counts(rank, coords[0]))), nobody, rank
            )

        peaks = self.reduced(plan.shape, "max", value)
        firsts = self.reduced(plan.shape, "min", candidate)

        def row(coords: Coords) -> Expr:
            first = firsts(*coords)
            # A marker would be resolved ahead of its guard, where `first` is no member.
            marker = self._position(self._member(first, coords[0]), checked=False)
            exists = tirx.all(self.size(coords[0]) > 0, first < nobody)
            return tir.guarded(exists, Position.of(marker).resolved(), i64(-1))

        return compute(plan.shape, row, "winners")

    def _member(self, rank: Expr, bag: Expr) -> Coords:
        """Returns a member's coordinates in the indices and the weights."""
        return [rank] if self._plan.offsets else [bag, rank]

    def _ends(self, bag: Expr) -> tuple[Expr, Expr]:
        plan = self._plan
        assert plan.offsets is not None
        offsets = plan.offsets.value
        following = tir.TRUE if plan.include_last_offset else bag + 1 < i64(plan.shape[0])
        end = tir.guarded(following, i64(offsets(bag + 1)), i64(plan.indices.shape[0]))
        return i64(offsets(bag)), end

    def _value(self, rank: Expr, coords: Coords) -> Expr:
        table, row = self._plan.table, self._position(self._member(rank, coords[0]))
        wide = accumulator(table.dtype)
        value = table.value(row, coords[1]).astype(wide)
        if self._plan.mode == "skip":
            return value
        return tir.guarded(tir.none_dropped([row]), value, tir.constant(0, wide))

    def _counts(self, rank: Expr, bag: Expr) -> Expr:
        """Whether a member counts. Under `fill`, a bad index still counts, as a row of zeros."""
        row = self._position(self._member(rank, bag))
        is_kept = tir.none_dropped([row] if self._plan.mode == "skip" else [])
        return tir.all_of([is_kept, self._is_not_padding(row)])

    def _is_not_padding(self, row: Expr) -> Expr:
        if (padding := self._plan.padding_idx) is None:
            return tir.TRUE
        return row != i64(padding) + i64(self._plan.table.shape[0] if padding < 0 else 0)

    def _bag_of(self) -> te.Tensor:
        """The bag of each member, or -1 for one outside the offsets."""
        shape = self._plan.indices.shape
        size = tir.product(shape)
        if self._plan.offsets is None:
            return compute((size,), lambda coords: tir.unravel_index(coords[0], shape)[0], "bags")

        def write(code: Code, bags: Buffer) -> None:
            with code.loop("member", size) as member:
                code.store(bags, member, i64(-1))
            with code.loop("bag", self._plan.shape[0], tirx.ForKind.PARALLEL) as bag:
                start, end = (tirx.max(tirx.min(bound, size), 0) for bound in self._ends(bag))
                with code.between("member", start, end) as member:
                    code.store(bags, member, bag)

        return extern("bags", [((size,), "int64")], write)[0]

    def _position(self, member: Coords, checked: bool = True) -> CallExpr:
        plan = self._plan
        mode = plan.mode if checked else _UNCHECKED.get(plan.mode, plan.mode)
        index = plan.indices.value(*member)
        return tir.position(index, plan.table.shape[0], mode, self._reader.name, "axis 0")
