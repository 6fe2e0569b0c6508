"""The tensor operations that derivative rules use, emitted as Relax calls."""

from collections.abc import Sequence
from typing import Any

from tvm import relax

from topi import spec
from topi.spec import Dim
from topi.tir import equal, i64

from ._calls import make_call
from ._lengths import conformed
from ._nodes import Builder, Node, shape_of


class GraphAlgebra(spec.Algebra[Node]):
    def __init__(self, builder: Builder) -> None:
        self._builder, self._emit = builder, builder.emit

    def run(
        self, operator: spec.Operator, operands: Sequence[Any], attributes: Sequence[Any]
    ) -> Any:
        result = self._emit(make_call(operator, operands, attributes))
        if isinstance(result.ty, relax.TensorType):
            return result
        count = len(result.ty.fields)
        return tuple(self._emit(relax.TupleGetItem(result, k)) for k in range(count))

    def apply(self, function: str, *operands: Node) -> Node:
        if function == "conj":  # TVM has no complex numbers
            return operands[0]
        return self._emit(getattr(relax.op, function)(*operands))

    def full(self, shape: Sequence[Dim], number: float, dtype: str) -> Node:
        scalar = relax.const(number, dtype)
        return self._emit(relax.op.full(_lengths(shape), scalar, dtype)) if shape else scalar

    def arange(self, count: Dim) -> Node:
        return self._emit(relax.op.arange(0, count, 1, "int64"))

    def astype(self, tensor: Node, dtype: str) -> Node:
        return tensor if tensor.ty.dtype == dtype else self._emit(relax.op.astype(tensor, dtype))

    def reshape(self, tensor: Node, shape: Sequence[Dim]) -> Node:
        if _has(tensor, shape):
            return tensor
        return self._emit(relax.op.reshape(tensor, relax.ShapeExpr(_lengths(shape))))

    def broadcast_to(self, tensor: Node, shape: Sequence[Dim]) -> Node:
        if _has(tensor, shape):
            return tensor
        return self._emit(relax.op.broadcast_to(tensor, _lengths(shape)))

    def sum(self, tensor: Node, axes: Sequence[int]) -> Node:
        return self._emit(relax.op.sum(tensor, list(axes)))

    def fit(self, tensor: Node, shape: Sequence[Dim], grow: bool) -> Node:
        if _has(tensor, shape):
            return tensor
        form, bounds = spec.encode_key(tuple(map(slice, shape_of(tensor) if grow else shape)))
        if grow:
            zeros = self.full(shape, 0, str(tensor.ty.dtype))
            return self.call(spec.index_put, zeros, bounds, tensor, form)
        return conformed(self._builder, self.call(spec.index, tensor, bounds, form), shape)


def _lengths(shape: Sequence[Dim]) -> list[Dim]:
    return [i64(dim) for dim in shape]


def _has(tensor: Node, shape: Sequence[Dim]) -> bool:
    return equal(_lengths(shape_of(tensor)), _lengths(shape))
