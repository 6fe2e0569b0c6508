"""Moving elements of any size, such as strings and records, as rows of integer words."""

from dataclasses import replace

from ._access import Access, Stride
from ._masks import MaskedRead
from ._plans import Plan, Read, Write
from ._tensors import Operand, Tensor


def with_words(plan: Plan, count: int) -> Plan:
    """Returns `plan` with an extra last axis of `count` words on its data and values."""

    def longer(operand: Operand) -> Tensor:
        assert isinstance(operand, Tensor)
        return replace(operand, shape=(*operand.shape, count))

    if isinstance(plan, MaskedRead):
        return replace(plan, source=longer(plan.source))
    assert isinstance(plan, Read | Write) and plan.only_moves
    selection = plan.selection

    def each_word(access: Access) -> Access:
        along_words = Stride(len(selection.shape), whole=True)
        return Access(longer(access.operand), (*access.coordinates, along_words))

    rows = replace(selection, shape=(*selection.shape, count), access=each_word(selection.access))
    if isinstance(plan, Write):
        return replace(plan, data=longer(plan.data), selection=rows, values=each_word(plan.values))
    fill = longer(plan.fill_value) if isinstance(plan.fill_value, Tensor) else plan.fill_value
    return replace(plan, source=longer(plan.source), selection=rows, fill_value=fill)
