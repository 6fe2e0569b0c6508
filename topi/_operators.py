"""The public functions: each operator's description, applied to `te.Tensor`s."""

from collections.abc import Callable
from typing import Any

from tvm import te

from . import spec
from .compute import SymbolicChecks, checked_call, define
from .tir import USERS_POSITION, Expr, unravel_index
from .tir import position as marker

__all__ = ["unravel_index"]


def _on_tensors(operator: spec.Operator) -> Callable[..., te.Tensor]:
    def function(*args: Any, **kwargs: Any) -> te.Tensor:
        call = checked_call(operator, *operator.split(*args, **kwargs))
        spec.warn_if_unchecked(call, stacklevel=2)
        results = define(call)
        return results[0] if len(results) == 1 else tuple(results)

    return operator.lend_signature(function, "topi")


take = _on_tensors(spec.take)
take_along_axis = _on_tensors(spec.take_along_axis)
gather_elements = _on_tensors(spec.gather_elements)
gather_nd = _on_tensors(spec.gather_nd)
embedding_bag = _on_tensors(spec.embedding_bag)
put = _on_tensors(spec.put)
index_add = _on_tensors(spec.index_add)
index_copy = _on_tensors(spec.index_copy)
index_fill = _on_tensors(spec.index_fill)
index_reduce = _on_tensors(spec.index_reduce)
scatter_elements = _on_tensors(spec.scatter_elements)
scatter_nd = _on_tensors(spec.scatter_nd)
gather_dot = _on_tensors(spec.gather_dot)
gather_reduce = _on_tensors(spec.gather_reduce)
segment_argmax = _on_tensors(spec.segment_argmax)
segment_argmin = _on_tensors(spec.segment_argmin)
segment_reduce = _on_tensors(spec.segment_reduce)
segment_softmax = _on_tensors(spec.segment_softmax)
group = _on_tensors(spec.group)


def index(a: te.Tensor, key: object) -> te.Tensor:
    """`a[key]`, by NumPy's rules."""
    form, arguments = spec.encode_key(key)
    return _on_tensors(spec.index)(a, arguments, form)


def index_put(a: te.Tensor, key: object, values: Any, accumulate: bool = False) -> te.Tensor:
    """`a[key] = values`, by NumPy's rules; with `accumulate`, `np.add.at(a, key, values)`."""
    form, arguments = spec.encode_key(key)
    return _on_tensors(spec.index_put)(a, arguments, values, form, accumulate)


class _TensorExpression(spec.Expression):
    def __call__(self, /, **given: Any) -> te.Tensor:
        check = SymbolicChecks("expression")
        operands, attributes = self._operands(check, given, lambda x: spec.Tensor(x, "int8"))
        return _on_tensors(spec.expression)(operands[0], operands[1:], *attributes)


def expression(text: str, mode: str = "raise") -> Callable[..., te.Tensor]:
    """A function from `te.Tensor`s, by keyword, to the result of the loops whose body is `text`."""
    return _TensorExpression(text, mode)


def position(index: Any, length: spec.Dim, mode: str = "raise") -> Expr:
    """Where `index` lands on an axis of `length` under `mode`, for a subscript in a `te.compute`.

    Under `fill` and `skip`, an index that is out of range gives -1.
    """
    check, value = (
        SymbolicChecks("position"),
        index.asobject() if hasattr(index, "asobject") else index,
    )
    if check.as_length(value) is None:
        raise check.error(TypeError, f"index must be an integer, not {value!r}")
    if check.mode(mode) == "fast":
        spec.warn_unchecked(check.name, stacklevel=2)
    return marker(value, check.length("length", length), mode, USERS_POSITION, "an axis")
