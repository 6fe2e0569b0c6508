"""PyTorch's quantised tables: packed rows, and the dequantising operators of `torch.export`."""

from typing import Any

import numpy as np
import tvm

from ..._nodes import Node
from .. import _tensors as tensors
from .._quantized import QuantizedConstant
from ._context import TorchGraph
from ._registry import CONVERTERS


def _constant(name: str, node: Any) -> np.ndarray:
    if not isinstance(node, tvm.ir.GenericConst):
        raise NotImplementedError(f"{name} must be a constant")
    array: np.ndarray = node.value.numpy()
    return array


def _packed_bags(bits: int, number_type: str) -> Any:
    def convert(
        context: TorchGraph,
        table: Node,
        indices: Node,
        offsets: Node | None,
        scale_grad_by_freq: bool,
        mode: int,
        pruned: bool,
        weights: Node | None,
        mapping: Node | None,
        include_last_offset: bool,
    ) -> Node:
        """Sums each bag whatever `mode` is, as PyTorch's kernels do."""
        if pruned:
            raise NotImplementedError("a pruned table is not supported")
        rows = _constant("the table", table)
        codes, numbers = np.split(rows, [-2 * np.dtype(number_type).itemsize], 1)
        scales, biases = np.split(numbers.copy().view(number_type).astype(np.float32), 2, 1)
        width = codes.shape[1] * 8 // bits
        stored = QuantizedConstant.of((bits, width, width), codes, scales, biases)
        arguments = indices, offsets, "sum", weights, context.mode
        return context.emit(stored.bags(*arguments, include_last_offset=include_last_offset))

    return convert


def _dequantized(
    context: TorchGraph, table: Node, scales: Any, zero_points: Any, block: int
) -> Node:
    """Returns the dequantised table, which becomes dead code if only gathers and bags read it."""
    codes = _constant("the quantised tensor", table)
    if codes.ndim != 2 or codes.dtype.itemsize != 1 or not codes.size:
        raise NotImplementedError("only a matrix of 8-bit codes can be dequantised")
    rows, width = codes.shape
    block = min(block or width, width)

    def per_block(name: str, given: Any) -> np.ndarray:
        array = np.asarray(given) if isinstance(given, int | float) else _constant(name, given)
        return array.reshape(-1, -(-width // block))

    steps = per_block("the scales", scales).astype(np.float32)
    given = np.zeros(steps.shape) if zero_points is None else per_block("zero_points", zero_points)
    if ((zeros := given.astype(np.int16)) != given).any() or context.dtype != "float32":
        raise NotImplementedError("the zero points must be small integers, and the result float32")
    stored = QuantizedConstant.of((8, block, width), codes, steps, zero_points=zeros)
    whole = context.emit(stored.take(tensors.arange(context, [rows]), "strict"))
    context.quantized[whole] = stored
    return whole


def _per_tensor(
    context: TorchGraph, table: Node, scale: Any, zero_point: Any, *limits: Any
) -> Node:
    return _dequantized(context, table, scale, zero_point, 0)


def _per_channel(
    context: TorchGraph, table: Node, scales: Node, zero_points: Any, axis: int, *limits: Any
) -> Node:
    return _dequantized(context, table, scales, zero_points, axis % 2)


def _per_group(
    context: TorchGraph, table: Node, scales: Node, zero_points: Any, *rest: Any
) -> Node:
    _, _, _, group_size, _ = rest
    return _dequantized(context, table, scales, zero_points, group_size)


CONVERTERS.update(
    {
        "quantized.embedding_bag_byte_rowwise_offsets.default": _packed_bags(8, "float32"),
        "quantized.embedding_bag_4bit_rowwise_offsets.default": _packed_bags(4, "float16"),
        "quantized_decomposed.dequantize_per_tensor.default": _per_tensor,
        "quantized_decomposed.dequantize_per_tensor.tensor": _per_tensor,
        "quantized_decomposed.dequantize_per_channel.default": _per_channel,
        "quantized_decomposed.dequantize_per_channel_group.default": _per_group,
    }
)
