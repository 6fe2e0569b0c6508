"""The formulas of `topi.spec`'s statistics as one kernel, in which no member's term is stored."""

import operator
from collections.abc import Callable

from tvm import te, tirx

from ..spec import Operand, Segmented, Statistic
from ..tir import Coords, Expr, is_nan
from ._reader import Reader, defines, element
from ._segments import Element, reduce_elements, segment_reduce, segment_sizes
from ._tensors import compute

_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": operator.truediv,
    "maximum": tirx.max,
    "sqrt": tirx.sqrt,
    "equal": lambda first, second: first.equal(second),
    "isnan": is_nan,
    "logical_not": tirx.Not,
    "where": tirx.Select,
}


@defines
def statistic(reader: Reader, plan: Statistic) -> list[te.Tensor]:
    steps = _InKernel(reader, plan)
    return [steps.stored(steps.result())]


class _InKernel(Segmented[Element]):
    """`Segmented` on functions that give one element. Only `reduce` and `spread` store arrays."""

    def __init__(self, reader: Reader, plan: Statistic) -> None:
        self._reader, self.plan, size_of = reader, plan, segment_sizes(reader, plan.sizes)
        self.values = lambda member, _: plan.values.value(*member)
        self.sizes = lambda _, place: size_of(place[plan.plain.axis])

    def apply(self, function: str, *operands: Element) -> Element:
        return lambda *at: _FUNCTIONS[function](*(operand(*at) for operand in operands))

    def number(self, number: Operand, dtype: str) -> Element:
        return lambda *_: element(number, (), dtype)

    def astype(self, tensor: Element, dtype: str) -> Element:
        return lambda *at: tensor(*at).astype(dtype)

    def reduce(self, by_member: Element, reduction: str, dtype: str) -> Element:
        return _read(reduce_elements(self._reader, self.plan.plain, reduction, dtype, by_member))

    def spread(self, by_segment: Element) -> Element:
        return _read(self.stored(by_segment))

    def plain(self) -> Element:
        return _read(*segment_reduce(self._reader, self.plan.plain))

    def stored(self, by_segment: Element) -> te.Tensor:
        return compute(self.plan.plain.data.shape, lambda at: by_segment((), at), self._reader.name)


def _read(by_segment: te.Tensor) -> Element:
    def read(member: Coords, place: Coords) -> Expr:
        return by_segment(*place)

    return read
