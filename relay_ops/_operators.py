"""The public functions: each operator's description, applied to Relax expressions."""

from collections.abc import Callable
from typing import Any

import numpy as np
from tvm import relax

from topi import spec
from topi.compute import SymbolicChecks
from topi.tir import i64

from . import _registry  # noqa: F401  (registers the operators)
from ._calls import make_call
from ._nodes import Node


def on_nodes(operator: spec.Operator) -> Callable[..., Node]:
    def function(*args: Any, **kwargs: Any) -> Node:
        return make_call(operator, *operator.split(*args, **kwargs))

    return operator.lend_signature(function, "relay_ops")


take = on_nodes(spec.take)
take_along_axis = on_nodes(spec.take_along_axis)
gather_elements = on_nodes(spec.gather_elements)
gather_nd = on_nodes(spec.gather_nd)
embedding_bag = on_nodes(spec.embedding_bag)
put = on_nodes(spec.put)
index_add = on_nodes(spec.index_add)
index_copy = on_nodes(spec.index_copy)
index_fill = on_nodes(spec.index_fill)
index_reduce = on_nodes(spec.index_reduce)
scatter_elements = on_nodes(spec.scatter_elements)
scatter_nd = on_nodes(spec.scatter_nd)
gather_dot = on_nodes(spec.gather_dot)
gather_reduce = on_nodes(spec.gather_reduce)
segment_argmax = on_nodes(spec.segment_argmax)
segment_argmin = on_nodes(spec.segment_argmin)
segment_reduce = on_nodes(spec.segment_reduce)
segment_softmax = on_nodes(spec.segment_softmax)
group = on_nodes(spec.group)


def index(a: Node, key: object) -> Node:
    """`a[key]`, by NumPy's rules. With a boolean mask, only the result's rank is known."""
    form, arguments = _encoded(key)
    return make_call(spec.index, *spec.index.split(a, arguments, form))


def index_put(a: Node, key: object, values: Node | float, accumulate: bool = False) -> Node:
    """`a` after `a[key] = values`; with `accumulate`, after `np.add.at(a, key, values)`."""
    form, arguments = _encoded(key)
    return make_call(spec.index_put, *spec.index_put.split(a, arguments, values, form, accumulate))


class _GraphExpression(spec.Expression):
    def __call__(self, /, **given: Any) -> Node:
        def empty(shape: spec.Shape) -> Node:
            return relax.op.zeros(list(map(i64, shape)), "int8")

        return make_call(
            spec.expression, *self._operands(SymbolicChecks("expression"), given, empty)
        )


def expression(text: str, mode: str = "raise") -> Callable[..., Node]:
    """A function from Relax expressions, by keyword, to a call of the loops of `text`."""
    return _GraphExpression(text, mode)


def _encoded(key: Any) -> tuple[str, list[Any]]:
    """Returns the form and the arguments of a key, in which True and False are 0-d masks."""
    parts = spec.parts_of(key)
    return spec.encode_key(
        tuple(np.asarray(x) if isinstance(x, bool | np.bool_) else x for x in parts)
    )
