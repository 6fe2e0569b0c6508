"""How a call's operands and attributes are stored in a Relax call's arguments and attrs.

Saved modules hold these layouts, so they may only be extended.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tvm

from topi import spec

from ._attrs import BagAttrs, CallAttrs, KeyAttrs, TakeAttrs, WriteAttrs

Attributes = Mapping[str, Any]
Lister = Callable[[spec.Tensor], spec.Tensor]  # maps a mask to its true elements' positions


class CallFormat:
    """The default format. A saved call may lack arguments that its operator has gained since."""

    def __init__(self, operator: spec.Operator) -> None:
        self._operator = operator

    def pack(self, operands: Sequence[Any], attributes: Attributes) -> tuple[Sequence[Any], Any]:
        absent = [position for position, operand in enumerate(operands) if operand is None]
        return [x for x in operands if x is not None], CallAttrs(dict(attributes), absent)

    def operands(self, arguments: Sequence[Any], attrs: Any) -> list[Any]:
        operands = list(arguments)
        for position in attrs.absent:
            operands.insert(position, None)
        roles = self._operator.roles.values()
        gained = 0 if any(x.is_list for x in roles) else len(roles) - len(operands)
        return operands + [None] * gained

    def attribute(self, attrs: Any, name: str) -> Any:
        default = self._operator.signature.parameters[name].default
        return attrs.values.get(name, spec.SAVED_DEFAULTS.get(name, default))

    def list_masks(
        self, operands: list[Any], attributes: Attributes, positions: Lister
    ) -> tuple[list[Any], Attributes]:
        """Returns the operands and attributes, with the true positions of a key's masks added."""
        return operands, attributes


class _Fields(CallFormat):
    """Every operand is an argument, and every attribute is a field of `attrs_class`."""

    attrs_class: Any = WriteAttrs

    def pack(self, operands: Sequence[Any], attributes: Attributes) -> tuple[Sequence[Any], Any]:
        return operands, self.attrs_class(**attributes)

    def operands(self, arguments: Sequence[Any], attrs: Any) -> list[Any]:
        return list(arguments)

    def attribute(self, attrs: Any, name: str) -> Any:
        return getattr(attrs, name)


class _Take(_Fields):
    """The fill value is a field where it is a number, and otherwise a third argument."""

    def pack(self, operands: Sequence[Any], attributes: Attributes) -> tuple[Sequence[Any], Any]:
        a, indices, fill = operands
        if isinstance(fill, tvm.ir.Expr | np.ndarray):
            return operands, TakeAttrs(**attributes)
        number = fill.item() if isinstance(fill, np.generic) else fill
        return [a, indices], TakeAttrs(**attributes, fill_value=number)

    def operands(self, arguments: Sequence[Any], attrs: Any) -> list[Any]:
        return [*arguments, attrs.fill_value][:3]


class _BagFields(_Fields):
    def pack(self, operands: Sequence[Any], attributes: Attributes) -> tuple[Sequence[Any], Any]:
        has_offsets, has_weights = (x is not None for x in operands[2:])
        attrs = BagAttrs(**attributes, has_offsets=has_offsets, has_weights=has_weights)
        return [x for x in operands if x is not None], attrs

    def operands(self, arguments: Sequence[Any], attrs: Any) -> list[Any]:
        table, indices, *rest = arguments
        offsets = rest[0] if attrs.has_offsets else None
        return [table, indices, offsets, rest[-1] if attrs.has_weights else None]


class _Keyed(_Fields):
    """The format of index and index_put. A mask's `_` becomes `[_]` once it has positions."""

    attrs_class = KeyAttrs

    def list_masks(
        self, operands: list[Any], attributes: Attributes, positions: Lister
    ) -> tuple[list[Any], Attributes]:
        a, *rest = operands
        count = self._operator.roles_of(len(operands)).count(spec.Role.INDEX_LIST)
        arguments, values = rest[:count], rest[count:]
        is_only_array = sum(isinstance(x, spec.Tensor) for x in arguments) == 1
        if is_only_array and any(spec.is_one(spec.product(spec.shape_of(x))) for x in values):
            return operands, attributes  # a write of one value tests the mask as it goes
        key = spec.decode_key(attributes["form"], arguments)
        listed = tuple(spec.Listed(x, positions(x)) if spec.is_mask(x) else x for x in key)
        form, arguments = spec.encode_key(listed)
        return [a, *arguments, *values], {**attributes, "form": form}


_FORMAT_BY_OPERATOR: dict[spec.Operator, type[CallFormat]] = {
    **dict.fromkeys((spec.take, spec.take_along_axis, spec.gather_elements), _Take),
    spec.gather_nd: _Take,
    spec.embedding_bag: _BagFields,
    spec.index: _Keyed,
    spec.index_put: _Keyed,
    **dict.fromkeys((spec.put, spec.scatter_elements, spec.scatter_nd), _Fields),
    **dict.fromkeys((spec.index_add, spec.index_copy, spec.index_fill), _Fields),
    spec.index_reduce: _Fields,
}


def layout_of(operator: spec.Operator) -> CallFormat:
    return _FORMAT_BY_OPERATOR.get(operator, CallFormat)(operator)
