"""The gather primitive: each output element is read from one source position."""

from tvm import te, tirx

from ._expr import Expr
from ._plan import Access, Coords, Plan, compute, guarded, zeros_like
from ._rule import Operand, element
from ._scatter import scatter


class Read(Plan):
    only_moves = True

    def __init__(self, source: Operand, access: Access, fill_value: Operand = 0) -> None:
        self.source, self.access, self.fill_value = source, access, fill_value
        self.rule, self.shape, self.dtype = access.rule, access.shape, str(source.dtype)
        if self.rule.mode == "fill":
            self.rule.scalar("fill_value", fill_value, self.dtype)

    def compute(self) -> te.Tensor:
        fill_value = self.fill_value if self.rule.mode == "fill" else 0

        def value(coords: Coords) -> Expr:
            return guarded(
                tirx.all(self.rule.holds(), self.access.reaches(coords)),
                self.source(*self.access.locate(coords)),
                element(fill_value, (), self.dtype),
            )

        return compute(self.shape, value, self.rule.name)

    def gradient(self, operand: Operand, incoming: te.Tensor) -> te.Tensor | None:
        if operand is not self.source:
            return None
        return scatter(zeros_like(operand), self.access, lambda coords: incoming(*coords), "add")
