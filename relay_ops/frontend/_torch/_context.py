"""What a converter knows: the graph so far, and PyTorch's record of the node at hand."""

from collections.abc import Mapping
from typing import Any

import sympy
import torch
import tvm
from tvm import relax

from topi.spec import Dim, Shape, is_float, is_integer
from topi.tir import collect, i64, static

from ..._nodes import Node, shape_of
from .. import _tensors as tensors
from .._quantized import QuantizedConstant
from ._sparse import SparseMatrix
from ._symbols import SYMBOLIC, as_expr, expression_of, translate

_TYPES = """bool uint8 int8 int16 int32 int64 uint16 uint32 uint64
float16 bfloat16 float32 float64"""
_LENGTH_MISMATCH = "a length is {}, where the exported program relies on {}"


def type_name(dtype: torch.dtype) -> str:
    name = str(dtype).removeprefix("torch.")
    if name not in _TYPES.split():
        raise NotImplementedError(f"the type {name} is not supported")
    return name


def own_copy(tensor: torch.Tensor) -> Any:
    """Copies `tensor` into a TVM tensor, so that further training does not change it."""
    copy = tvm.runtime.empty(tuple(tensor.shape), type_name(tensor.dtype))
    if tensor.numel():
        torch.from_dlpack(copy).copy_(tensor.detach().to_dense())
    return copy


def is_tensor(value: Any) -> bool:
    return isinstance(getattr(value, "ty", None), relax.TensorType)


class TorchGraph(tensors.Graph):
    def __init__(self, ranges: Mapping[sympy.Basic, Any], strict: bool) -> None:
        super().__init__()
        self.node: torch.fx.Node
        self._ranges = ranges
        self.symbols: dict[sympy.Basic, Any] = {}
        self.quantized: dict[Node, QuantizedConstant] = {}  # the codes of a dequantised table
        self.sparse: dict[Node, SparseMatrix] = {}  # the entries of a matrix that was made dense
        self.deterministic = False  # whether any takeput call passes `deterministic=True`
        self.mode = "strict" if strict else "raise"  # for operators that refuse a negative index

    @property
    def recorded(self) -> Any:
        """The node's first result, as a fake tensor or a symbolic number."""
        value = self.node.meta.get("val")
        return value[0] if isinstance(value, tuple | list) and value else value

    @property
    def dtype(self) -> str:
        return type_name(self.recorded.dtype)

    @property
    def shape(self) -> Shape:
        return tuple(self.length(expression_of(dim)) for dim in self.recorded.shape)

    def length(self, expression: sympy.Basic) -> Dim:
        length = i64(translate(expression, self.symbols))
        if any(is_float(call.ty.dtype) for call in collect(length, tvm.ir.Call)):
            # Relax cannot hold a function such as `ceil` in a shape, so a kernel computes it.
            length = self.symbols[expression] = tensors.item(self, self.as_tensor(length))
        return self.simplify(length)

    def knows(self, expression: sympy.Basic) -> bool:
        return expression in self.symbols or expression.free_symbols <= self.symbols.keys()

    def is_length(self, expression: sympy.Basic) -> bool:
        """Whether the program refuses a negative value for an integer that comes from data."""
        return expression in self._ranges and bool(self._ranges[expression].lower >= 0)

    def operand(self, value: Any, dtype: str) -> Node:
        """Converts a tensor or a number to a tensor of type `dtype`."""
        return (tensors.cast if is_tensor(value) else tensors.scalar)(self, value, dtype)

    def from_sparse(self, entries: SparseMatrix, dtype: str) -> Node:
        """Returns the dense matrix, which becomes dead code if only matrix products read it."""
        self.sparse[dense := entries.dense(self, dtype)] = entries
        return dense

    def as_tensor(self, value: Any) -> Node:
        """Returns a tensor unchanged, and a number as a 0-d tensor."""
        return value if is_tensor(value) else self.operand(value, str(as_expr(value).ty.dtype))

    def checked(self, value: Any, recorded: Any) -> Any:
        """Checks `value` against PyTorch's record, and returns it with PyTorch's lengths.

        PyTorch simplifies lengths by assuming that each is at least 2. Where ours differ for that
        reason, the difference becomes a guard.
        """
        if isinstance(recorded, tuple | list):
            return [self.checked(*pair) for pair in zip(value, recorded, strict=True)]
        if value is None or recorded is None:
            return value
        if isinstance(recorded, torch.Tensor):
            return self._checked_tensor(value, recorded)
        own: Any = as_expr(value)
        if isinstance(recorded, SYMBOLIC) and not self.knows(expression_of(recorded)):
            self.symbols[expression_of(recorded)] = own
        if not is_integer(own.ty.dtype):
            is_known = isinstance(own, tvm.tirx.IntImm | tvm.tirx.FloatImm)
            return (float if is_float(own.ty.dtype) else bool)(own.value) if is_known else own
        wanted = self.length(expression_of(recorded))
        self.require_equal(static(own), wanted, _LENGTH_MISMATCH)
        return wanted

    def _checked_tensor(self, value: Node, recorded: torch.Tensor) -> Node:
        found, dtype = value.ty, type_name(recorded.dtype)
        lengths = [expression_of(dim) for dim in recorded.shape]
        problem = f"it would give {found}, where PyTorch gives {dtype} {tuple(recorded.shape)}"
        if (str(found.dtype), found.ndim) != (dtype, len(lengths)):
            raise NotImplementedError(problem)
        for own, length in zip(shape_of(value), lengths, strict=True):
            if not self.knows(length):
                self.symbols[length] = own
            elif isinstance(own, int) and length.is_Integer and own != int(length):
                raise NotImplementedError(problem)
        return self.agree(value, [self.length(length) for length in lengths], _LENGTH_MISMATCH)
