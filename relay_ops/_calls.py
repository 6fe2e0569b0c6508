"""Builds a Relax call from an operator's arguments, and checks one against its description."""

from collections.abc import Sequence
from inspect import Parameter
from typing import Any

import tvm
from tvm import relax

from topi import spec
from topi.compute import SymbolicChecks, checked_call

from ._kernels import PREFIX
from ._layouts import Lister, layout_of
from ._nodes import Node, as_node, described, has_type, unknown_length


def op_name(operator: spec.Operator) -> str:
    return f"{PREFIX}.{operator.name}"


def operator_of(node: Any) -> spec.Operator | None:
    """Returns the takeput operator that `node` calls, or None."""
    is_op_call = isinstance(node, relax.Call) and isinstance(node.op, tvm.ir.Op)
    prefix, _, name = node.op.name.partition(".") if is_op_call else ("", "", "")
    return spec.OPERATORS.get(name) if prefix == PREFIX else None


def make_call(operator: spec.Operator, operands: Sequence[Any], attributes: Sequence[Any]) -> Node:
    plain = {
        name: _plain(operator, name, value)
        for name, value in zip(operator.attributes, attributes, strict=True)
    }
    defaults = (operator.signature.parameters[x].default for x in operator.labels(len(operands)))
    complete = [
        default if operand is None and default is not Parameter.empty else operand
        for operand, default in zip(operands, defaults, strict=True)
    ]
    arguments, attrs = layout_of(operator).pack(complete, plain)
    nodes = [as_node(operator.name, argument) for argument in arguments]
    if all(map(has_type, nodes)):  # refuse a bad call where it is written
        checked(operator, [described(operator.name, node) for node in nodes], attrs)
    return relax.Call(tvm.ir.Op.get(op_name(operator)), nodes, attrs)


def _placeholder_positions(mask: spec.Tensor) -> spec.Tensor:
    return spec.Tensor((unknown_length(),), "int64")


def checked(
    operator: spec.Operator,
    arguments: Sequence[Any],
    attrs: Any,
    positions: Lister = _placeholder_positions,
) -> spec.Call:
    """Checks a Relax call against its description. `arguments` are as `described` returns them."""
    layout = layout_of(operator)
    stored = {name: layout.attribute(attrs, name) for name in operator.attributes}
    operands, attributes = layout.list_masks(layout.operands(arguments, attrs), stored, positions)
    return checked_call(operator, operands, tuple(attributes.values()))


def _plain(operator: spec.Operator, name: str, value: Any) -> Any:
    """Converts an attribute to the Python type that the operator declares for it."""
    declared, check = operator.signature.parameters[name].annotation, SymbolicChecks(operator.name)
    if declared is bool:
        return bool(value)
    if declared is str:
        if not isinstance(value, str):
            raise check.error(ValueError, f"unknown {name} {value!r}")
        return str(value)
    return None if value is None and declared is not int else check.integer(name, value)
