"""Operators on symbolic numbers, and the program's own assertions."""

from functools import partial
from typing import Any

from topi.spec import Dim, product
from topi.tir import Expr

from ..._nodes import Node, shape_of
from .. import _tensors as tensors
from ._context import TorchGraph
from ._registry import CONVERTERS, converts
from ._symbols import FUNCTIONS, as_expr, expression_of

_DIVISIONS = ("floordiv", "mod", "truediv")


def _on_numbers(name: str, context: TorchGraph, *numbers: Any) -> Expr:
    operands = list(map(as_expr, numbers[0] if isinstance(numbers[0], list | tuple) else numbers))
    if name in _DIVISIONS:
        context.require(FUNCTIONS["ne"](operands[1], as_expr(0)), "division by zero")
    return FUNCTIONS[name](*operands)


CONVERTERS.update({name: partial(_on_numbers, name) for name in FUNCTIONS})


@converts("sym_size.int")
def _size(context: TorchGraph, a: Node, axis: int) -> Dim:
    return shape_of(a)[axis]


@converts("sym_numel")
def _count(context: TorchGraph, a: Node) -> Dim:
    return product(shape_of(a))


@converts("_local_scalar_dense item")
def _item(context: TorchGraph, a: Node) -> Expr:
    return tensors.item(context, a, context.is_length(expression_of(context.recorded)))


@converts("_assert_scalar")
def _assert(context: TorchGraph, condition: Any, message: str) -> None:
    context.require(as_expr(condition), message.replace("{}", "{ }"))


@converts("_assert_async _assert_async.msg")
def _assert_tensor(context: TorchGraph, a: Node, message: str = "an assertion failed") -> None:
    _assert(context, tensors.item(context, tensors.cast(context, a, "bool")), message)


@converts("sym_constrain_range sym_constrain_range_for_size")
def _constrain(context: TorchGraph, number: Dim, *, min: int | None, max: int | None) -> None:
    least = 0 if min is None and "size" in str(context.node.target) else min
    for name, bound in ("ge", least), ("le", max):
        if bound is not None:
            holds = FUNCTIONS[name](as_expr(number), as_expr(bound))
            context.require(holds, f"{{}} is outside the range from {least} to {max}", number)


@converts("_assert_tensor_metadata")
def _assert_metadata(context: TorchGraph, a: Node, *expected: Any) -> None:
    """Does nothing, since every tensor has already been checked against PyTorch's record."""
