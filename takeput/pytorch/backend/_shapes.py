"""The shapes of a traced graph's nodes, as SymPy expressions. Nothing here adds a guard."""

from math import prod
from typing import Any

import sympy
import torch
from torch.fx import Node

Size = Any  # a SymPy expression
Shape = tuple[Size, ...]
FLOATS = torch.float32, torch.float64, torch.float16, torch.bfloat16
INDEX_TYPES = torch.int32, torch.int64
WIDE_ELEMENTS = 16  # a cache line of float32


def as_size(length: int | torch.SymInt) -> Size:
    return length.node.expr if isinstance(length, torch.SymInt) else sympy.Integer(length)


def tensor_of(node: object) -> Any:
    """Returns a node's fake tensor, or None if it has none or it is nested."""
    value = node.meta.get("val") if isinstance(node, Node) else None
    return value if isinstance(value, torch.Tensor) and not value.is_nested else None


def shape_of(node: Node) -> Shape:
    return tuple(map(as_size, tensor_of(node).shape))


def count_of(node: Node) -> Size:
    return prod(shape_of(node), start=sympy.Integer(1))


def dtype_of(node: Node) -> torch.dtype:
    return tensor_of(node).dtype


def computed_in(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in (torch.float16, torch.bfloat16) else dtype


def is_dense(node: object) -> bool:
    """Whether a node's value is a tensor that our kernels can read."""
    tensor = tensor_of(node)
    is_strided = tensor is not None and tensor.layout == torch.strided
    return is_strided and tensor.device.type in ("cpu", "cuda")


def is_contiguous(node: Node) -> bool:
    """Whether a newly allocated tensor is contiguous.

    The order of its axes is the same at any lengths, so the traced example's lengths decide this.
    """
    tensor = tensor_of(node)
    shape, strides = [example(n) or 2 for n in tensor.shape], list(map(example, tensor.stride()))
    return all(n == 1 or strides[k] in (None, prod(shape[k + 1 :])) for k, n in enumerate(shape))


def example(length: int | torch.SymInt) -> int | None:
    """Returns a length's value when the graph was traced, or None if it depends on data."""
    return length.node.hint if isinstance(length, torch.SymInt) else length


def elements(node: Node) -> int:
    """Returns the number of elements that a node had when the graph was traced."""
    return prod(example(length) or 1 for length in tensor_of(node).shape)


def row_elements(node: Node) -> int:
    return prod(example(length) or 1 for length in tensor_of(node).shape[1:])


def is_wide(node: Node) -> bool:
    return row_elements(node) >= WIDE_ELEMENTS
