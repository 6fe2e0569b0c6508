"""The gather-reduce primitive: a sum, mean or max over segments of gathered rows."""

from collections.abc import Callable

from tvm import te, tirx

from ._code import Buffer, Code
from ._expr import Expr, all_of, i64
from ._modes import Requirement, lands
from ._plan import Access, Coords, Plan, compute, extern, guarded, operator, zeros_like
from ._rule import Operand, Rule, element, is_float, shape_of
from ._scatter import accumulator, combine, identity, scatter


@operator
def embedding_bag(
    table: Operand,
    indices: Operand,
    offsets: Operand | None = None,
    reduce: str = "sum",
    weights: Operand | None = None,
    mode: str = "raise",
) -> Plan:
    """The sum, mean or max of each bag of rows of `table`. An empty bag gives zeros.

    A bag is a row of 2-D `indices`, or the run of 1-D `indices` from one offset to the next.
    """
    return Bags(Rule("embedding_bag", mode), table, indices, offsets, reduce, weights)


class Bags(Plan):
    gradient_reads_data = True

    def __init__(
        self,
        rule: Rule,
        table: Operand,
        indices: Operand,
        offsets: Operand | None,
        reduce: str,
        weights: Operand | None,
    ) -> None:
        self.rule, self.table, self.indices = rule, table, indices
        self.offsets, self.weights = offsets, weights
        self.reduce = rule.choice("reduce", reduce, ("sum", "mean", "max"))
        table_shape, index_shape = rule.shape("table", table), rule.indices("indices", indices)
        self.dtype = str(table.dtype)
        if len(table_shape) != 2:
            raise rule.error(ValueError, f"table must have rank 2, not shape {table_shape}")
        if self.dtype == "bool" or (reduce == "mean" and not is_float(self.dtype)):
            raise rule.error(TypeError, f"there is no {reduce} of type {self.dtype}")
        bags = index_shape[:1] if offsets is None else rule.indices("offsets", offsets)
        if len(index_shape) != (2 if offsets is None else 1) or len(bags) != 1:
            given = f"{index_shape} and {None if offsets is None else bags}"
            message = f"give 2-D indices alone, or 1-D indices and 1-D offsets, not {given}"
            raise rule.error(ValueError, message)
        if weights is not None:
            if reduce != "sum":
                raise rule.error(ValueError, f"weights go with reduce='sum', not {reduce!r}")
            shape = rule.values("weights", weights, self.dtype)
            rule.same_shapes(
                shape, index_shape, f"weights {shape} must match indices {index_shape}"
            )
        self.shape = (bags[0], table_shape[1])
        self._working = accumulator(self.dtype)

    def compute(self) -> te.Tensor:
        totals = self._totals()

        def finish(coords: Coords) -> Expr:
            total, count = totals(*coords), self._count(coords[0])
            if self.reduce == "mean":
                total = total / tirx.max(count, 1).astype(self._working)
            return self._or_zero(count, total)

        return compute(self.shape, finish, self.rule.name)

    def gradient(self, operand: Operand, incoming: te.Tensor) -> te.Tensor | None:
        members, bag_of = shape_of(self.indices), self._bag_of()
        zero = element(0, (), self._working)

        def reaching(member: Coords, column: Expr) -> Expr:
            bag = bag_of(member)
            return guarded(bag >= 0, incoming(bag, column).astype(self._working), zero)

        if operand is self.weights:

            def dot(member: Coords) -> Expr:
                column = te.reduce_axis((i64(0), i64(self.shape[1])), "column")
                term = reaching(member, column) * self._row(member, column)
                return te.sum(guarded(self.rule.holds(), term, zero), axis=column)

            dots = compute(members, dot, "dots")
            return compute(
                members, lambda x: self._or_zero(i64(self.shape[1]), dots(*x)), "gradient"
            )
        if operand is not self.table:
            return None
        winners = self._winners() if self.reduce == "max" else None

        def share(coords: Coords) -> Expr:
            member, column = coords[:-1], coords[-1]
            value, bag = reaching(member, column), tirx.max(bag_of(member), 0)
            if self.reduce == "mean":
                value = value / tirx.max(self._count(bag), 1).astype(self._working)
            if winners is not None:
                value = tirx.Select(winners(bag, column).equal(member[-1]), value, zero)
            return self._weighted(value, member).astype(self.dtype)

        access = Access(
            self.rule,
            (*members, self.shape[1]),
            lambda coords: [self._position(coords[:-1]), coords[-1]],
            lambda coords: bag_of(coords[:-1]) >= 0,
        )
        return scatter(zeros_like(self.table), access, share, "add")

    def _or_zero(self, count: Expr, total: Expr) -> Expr:
        """Even for a sum: unscheduled, TVM never initialises a reduction over nothing."""
        return tirx.Select(count > 0, total, element(0, (), self._working)).astype(self.dtype)

    def _totals(self) -> te.Tensor:
        def term(member: Coords, bag: Expr, column: Expr) -> Expr:
            return self._weighted(self._row(member, column), member)

        largest = te.comm_reducer(
            lambda old, new: combine("max", old, new), lambda dtype: identity("max", str(dtype))
        )
        return self._over_bags(largest if self.reduce == "max" else te.sum, term, "totals")

    def _winners(self) -> te.Tensor:
        """For each bag and column, the first member that holds the maximum."""
        totals = self._totals()

        def term(member: Coords, bag: Expr, column: Expr) -> Expr:
            beaten = self._row(member, column) < totals(bag, column)
            return tirx.Select(beaten, tirx.max_value("int64"), member[-1])

        return self._over_bags(te.min, term, "winners")

    def _over_bags(
        self, reducer: Callable[..., Expr], term: Callable[[Coords, Expr, Expr], Expr], name: str
    ) -> te.Tensor:
        def value(coords: Coords) -> Expr:
            bag, column = coords
            step = te.reduce_axis((i64(0), self._count(bag)), "member")
            member = [bag, step.var] if self.offsets is None else [self._ends(bag)[0] + step.var]
            return reducer(term(member, bag, column), axis=step)

        return compute(self.shape, value, name)

    def _ends(self, bag: Expr) -> tuple[Expr, Expr]:
        assert self.offsets is not None
        following = bag + 1 < i64(self.shape[0])
        end = guarded(following, i64(self.offsets(bag + 1)), i64(self.indices.shape[0]))
        return i64(self.offsets(bag)), end

    def _count(self, bag: Expr) -> Expr:
        if self.offsets is None:
            return guarded(self.rule.holds(), i64(self.indices.shape[1]), i64(0))
        (start, end), size = self._ends(bag), i64(self.indices.shape[0])
        template = (
            f"{self.rule.name}: offsets must not decrease or overrun the indices, "
            "but %lld is outside %lld to %lld"
        )
        ordered = (
            Requirement(start, i64(0), size, template),
            Requirement(end, start, size, template),
        )
        holds = all_of([self.rule.holds(), *(requirement.marker() for requirement in ordered)])
        return guarded(holds, end - start, i64(0))

    def _bag_of(self) -> Callable[[Coords], Expr]:
        """The bag of a member, or -1 for one that precedes the first offset."""
        if self.offsets is None:
            return lambda member: member[0]
        size = i64(self.indices.shape[0])

        def write(code: Code, bags: Buffer) -> None:
            with code.loop("member", size) as member:
                code.store(bags, member, i64(-1))
            with code.loop("bag", self.shape[0], tirx.ForKind.PARALLEL) as bag:
                start, end = (tirx.max(tirx.min(bound, size), 0) for bound in self._ends(bag))
                with code.between("member", start, end) as member:
                    code.store(bags, member, bag)

        bags = extern("bags", [((size,), "int64")], write)
        return lambda member: bags(*member)

    def _position(self, member: Coords) -> Expr:
        return self.rule.position(self.indices(*member), self.table.shape[0], 0)

    def _row(self, member: Coords, column: Expr) -> Expr:
        row = self._position(member)
        value = self.table(row, column).astype(self._working)
        return guarded(lands([row]), value, element(0, (), self._working))

    def _weighted(self, value: Expr, member: Coords) -> Expr:
        if self.weights is None:
            return value
        return value * self.weights(*member).astype(self._working)
