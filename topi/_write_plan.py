"""The plan of a write: a scatter of some values, and its gradients."""

from collections.abc import Callable

from tvm import te, tirx

from ._expr import TRUE, Expr, dtype_of, equal, i64, variable
from ._plan import Access, Coords, Plan, compute, full, guarded, zeros_like
from ._rule import Operand, element, is_one, shape_of
from ._scatter import combine, scatter


class Write(Plan):
    """A scatter of `scale * values`. `spread` maps a selected element to its place in `values`."""

    updates_data = True

    def __init__(
        self,
        data: Operand,
        access: Access,
        values: Operand,
        spread: Callable[[Coords], Coords],
        reduction: str,
        include_self: bool = True,
        scale: Operand | None = None,
    ) -> None:
        self.data, self.access, self.values, self.spread = data, access, values, spread
        self.reduction, self.include_self, self.scale = reduction, bool(include_self), scale
        self.rule, self.shape, self.dtype = access.rule, shape_of(data), str(data.dtype)
        self.only_moves = reduction == "update"
        self.gradient_reads_data = reduction in ("min", "max")
        if reduction == "mean" and self.dtype == "bool":
            raise self.rule.error(TypeError, "there is no mean of type bool")

    def compute(self) -> te.Tensor:
        values = self._scaled(self.values)
        return scatter(
            self.data,
            self.access,
            lambda coords: element(values, self.spread(coords), self.dtype),
            self.reduction,
            self.include_self,
        )

    def gradient(self, operand: Operand, incoming: te.Tensor) -> te.Tensor | None:
        if self.reduction == "mul":
            raise self.rule.error(NotImplementedError, "the reduction 'mul' has no gradient")
        if self.reduction in ("mean", "min", "max"):
            result, sharers = self._sharers()
            whole = incoming
            incoming = compute(
                self.shape,
                lambda c: whole(*c) / tirx.max(sharers(*c), 1).astype(self.dtype),
                "share",
            )
        else:
            result = None
        if operand is self.values:
            return self._scaled(self._values_gradient(incoming, result))
        if operand is not self.data:
            return None
        zero = element(0, (), self.dtype)
        kept = compute(
            self.shape,
            lambda c: tirx.Select(_won(self.data, c, result, c), incoming(*c), zero),
            "gradient",
        )
        if self.include_self and self.reduction != "update":
            return kept
        return scatter(kept, self.access, lambda coords: zero, "update")

    def _sharers(self) -> tuple[te.Tensor | None, te.Tensor]:
        """The result where only its equals count, and how many values share each gradient."""
        result = None if self.reduction == "mean" else self.compute()

        def counted(coords: Coords) -> Expr:
            return i64(_won(self.values, self.spread(coords), result, self.access.locate(coords)))

        own = compute(self.shape, lambda c: i64(_won(self.data, c, result, c)), "own")
        return result, scatter(own, self.access, counted, "add", self.include_self)

    def _scaled(self, values: Operand) -> Operand:
        if self.scale is None:
            return values
        # A stage of its own, so that the product is rounded before it is added.
        factor = element(self.scale, (), self.dtype)
        return compute(
            shape_of(values),
            lambda coords: _rounded(combine("mul", element(values, coords, self.dtype), factor)),
            "scaled",
        )

    def _values_gradient(self, incoming: te.Tensor, result: te.Tensor | None) -> te.Tensor:
        access, zero = self.access, element(0, (), self.dtype)
        rows = access.rows(self.shape)
        last = scatter(full(rows.source_shape, -1, "int64"), rows.access, rows.turn, "update")

        def flow(coords: Coords) -> Expr:
            target, row = access.locate(coords), rows.row_of(coords)
            counts = _won(self.values, self.spread(coords), result, target)
            if self.reduction == "update":
                counts = last(*rows.access.locate(row)).equal(rows.turn(row))
            value = tirx.Select(counts, incoming(*target), zero)
            return guarded(access.rule.holds(), guarded(access.reaches(coords), value, zero), zero)

        selected = compute(access.shape, flow, "gradient")
        if self._values_match_selection():
            return selected
        to_values = Access(self.rule, access.shape, self.spread)
        return scatter(zeros_like(self.values), to_values, lambda c: selected(*c), "add")

    def _values_match_selection(self) -> bool:
        shape, selection = shape_of(self.values), self.access.shape
        coords = [i64(0) if is_one(dim) else variable("i") for dim in selection]
        same_shape = equal([i64(dim) for dim in shape], [i64(dim) for dim in selection])
        return same_shape and equal(list(self.spread(coords)), coords)


def _rounded(product: Expr) -> Expr:
    """TVM computes bfloat16 in float32, and would round only what it stores."""
    if dtype_of(product) != "bfloat16":
        return product
    bits = tirx.reinterpret("uint32", product.astype("float32"))
    to_even = bits + tirx.const(0x7FFF, "uint32") + ((bits >> 16) & 1)
    return tirx.reinterpret("float32", to_even >> 16 << 16).astype("bfloat16")


def _won(source: Operand, coords: Coords, result: te.Tensor | None, at: Coords) -> Expr:
    """Whether a value is the one that a min or max kept. Otherwise, every value counts."""
    return TRUE if result is None else element(source, coords, result.dtype).equal(result(*at))
