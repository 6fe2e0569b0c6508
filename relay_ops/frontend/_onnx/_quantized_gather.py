"""Gathers from a quantised tensor, which dequantise only what they take."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import NodeProto

from topi.tir import Coords, Expr, i64, position

from .._quantized import QuantizedConstant
from ._graph import OnnxGraph
from ._quantization import dequantizer
from ._registry import converts
from ._values import Value, axis_in, dtype_named, dtype_of, is_constant, rank_of, replaced, shape_of

_NIBBLES = {"int4": "int8", "uint4": "uint8"}
_DOMAIN, _FUSED = "takeput", "GatherDequantized"


def with_fused_gathers(graph: onnx.GraphProto) -> list[NodeProto]:
    """Returns the nodes, with each Gather of a DequantizeLinear fused into one node.

    The DequantizeLinear stays if anything else reads it.
    """
    makers = {x.output[0]: x for x in graph.node if _is_op(x, "DequantizeLinear")}
    nodes = [
        _fused(makers[x.input[0]], x) if _is_op(x, "Gather") and x.input[0] in makers else x
        for x in graph.node
    ]
    read = {*_names_read(nodes), *(x.name for x in graph.output)}
    return [x for x in nodes if not _is_op(x, "DequantizeLinear") or x.output[0] in read]


def _is_op(node: NodeProto, operator: str) -> bool:
    is_standard = node.op_type == operator and node.domain in ("", "ai.onnx")
    return is_standard and bool(node.input and node.output)


def _names_read(nodes: Sequence[NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from node.input
        for attribute in node.attribute:
            yield from (*_names_read(attribute.g.node), *(x.name for x in attribute.g.output))


def _fused(dequantize: NodeProto, gather: NodeProto) -> NodeProto:
    axis = next((x.i for x in gather.attribute if x.name == "axis"), 0)
    inputs = *gather.input[1:], *dequantize.input
    node = onnx.helper.make_node(
        _FUSED, inputs, gather.output, gather.name, domain=_DOMAIN, gather_axis=axis
    )
    node.attribute.extend(dequantize.attribute)
    return node


@converts(f"{_DOMAIN}.{_FUSED}")
def _gather_dequantized(
    graph: OnnxGraph,
    indices: Value,
    x: Value,
    scale: Value,
    zero: Value = None,
    gather_axis: int = 0,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    dtype = dtype_named(output_dtype) if output_dtype else dtype_of(scale)
    bits, gather_axis = 4 if dtype_of(x) in _NIBBLES else 8, axis_in(gather_axis, rank_of(x))
    x, zero = _as_bytes(x), _as_bytes(zero)
    is_plain = not gather_axis and dtype == dtype_of(scale)
    if is_plain and (stored := _as_table(x, scale, zero, axis, block_size, bits)):
        return graph.emit(stored.take(graph.tensor(indices), "raise"))
    dequantized = dequantizer(graph, x, scale, zero, axis, block_size, dtype)
    end, length = gather_axis + rank_of(indices), shape_of(x)[gather_axis]

    def element(at: Coords) -> Expr:
        index = graph.load(indices, at[gather_axis:end])
        found = position(i64(index), length, "raise", "Gather", f"axis {gather_axis}")
        return dequantized([*at[:gather_axis], found, *at[end:]])

    return graph.compute(replaced(shape_of(x), gather_axis, *shape_of(indices)), element)


@converts("com.microsoft.GatherBlockQuantized")
def _gather_block_quantized(
    graph: OnnxGraph,
    data: Value,
    indices: Value,
    scales: Value,
    zero: Value = None,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    block_size: int = 128,
    bits: int = 4,
) -> Value:
    if dtype_of(data) == "uint8":
        if bits not in (4, 8) or not all(x is None or is_constant(x) for x in (data, scales, zero)):
            raise NotImplementedError("uint8 data must be a constant, of 4-bit or 8-bit codes")
        if bits == 4:
            data = _unpacked(data)
            zero = zero if zero is None else _unpacked(zero)[..., : scales.shape[-1]]
        zero = np.full(scales.shape, 1 << bits - 1, np.uint8) if zero is None else zero
    return _gather_dequantized(
        graph, indices, data, scales, zero, gather_axis, quantize_axis, block_size
    )


def _unpacked(pairs: np.ndarray) -> np.ndarray:
    nibbles = np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], -1)
    return nibbles.view(onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.UINT4))


def _as_bytes(value: Value) -> Value:
    is_narrow = is_constant(value) and dtype_of(value) in _NIBBLES
    return value.astype(_NIBBLES[dtype_of(value)]) if is_narrow else value


def _as_table(
    codes: Any, scale: Any, zero: Any, axis: int, block: int, bits: int
) -> QuantizedConstant | None:
    """Returns a quantised table, or None unless it is constant bytes with any blocks along rows."""
    if not all(x is None or is_constant(x) for x in (codes, scale, zero)) or codes.ndim != 2:
        return None
    per_tensor, along_rows, width = scale.size == 1 and not block, axis in (1, -1), codes.shape[1]
    if codes.itemsize != 1 or not codes.size or (block and not along_rows):
        return None
    if dtype_of(codes) not in ("int8", "uint8") or dtype_of(scale) not in ("float16", "float32"):
        return None
    if not block:
        block = 1 if along_rows and not per_tensor else width
        shape = (1, -1) if block < width else (-1, 1)
        scale, zero = scale.reshape(shape), zero if zero is None else zero.reshape(shape)
    if bits == 4:
        shift = 8 * (codes.dtype == np.int8)  # packed codes have no sign
        zero = (np.zeros((1, scale.shape[-1]), np.int8) if zero is None else zero) + shift
        even = np.pad((codes + shift).view(np.uint8), [(0, 0), (0, width % 2)])
        codes = even[:, ::2] | even[:, 1::2] << 4
    return QuantizedConstant.of((bits, block, width), codes, scale, zero_points=zero)
