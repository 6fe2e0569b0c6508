"""Runs TVM's converters for convolutions, pools and so on, and refuses attributes they ignore."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from tvm import relax
from tvm.relax.frontend.onnx import onnx_frontend

from topi.spec import Shape, product

from ..._operators import take
from ._graph import OnnxGraph
from ._registry import Use, apply
from ._values import Value, dtype_of, replaced, shape_of

_STANDARD = """AffineGrid AllClassNMS AveragePool Conv ConvTranspose DepthToSpace
GlobalAveragePool GlobalLpPool GlobalMaxPool LpPool LRN MaxPool
MaxRoiPool MaxUnpool RoiAlign SpaceToDepth Elu HardSigmoid LeakyRelu Selu Shrink Softsign
ThresholdedRelu MeanVarianceNormalization"""
_MICROSOFT = """Attention BiasGelu EmbedLayerNormalization FastGelu Gelu MatMulInteger16
SkipLayerNormalization"""
STOCK = {("", x) for x in _STANDARD.split()} | {("com.microsoft", x) for x in _MICROSOFT.split()}


class _Attributes(dict[str, Any]):
    """Records which attributes the converter reads."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        super().__init__(given)
        self.unread = set(given)

    def __getitem__(self, name: str) -> Any:
        self.unread.discard(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self.unread.discard(name)
        return super().get(name, default)


def convert_with_tvm(
    graph: OnnxGraph,
    operator: str,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any],
    defaults: Mapping[str, Any],
    use: Use,
) -> tuple[Value, ...]:
    if operator == "ConvTranspose" and "output_shape" in attributes:
        attributes = _padded_to_output_shape(shape_of(inputs[0]), shape_of(inputs[1]), attributes)
    inputs = _prepared(graph, operator, inputs, {**defaults, **attributes})
    given = _Attributes({name: _as_tvm_reads(value) for name, value in attributes.items()})
    given["tvm_custom"] = {"name": operator, "num_outputs": use.outputs}
    tensors = onnx_frontend.onnx_input(None if x is None else graph.tensor(x) for x in inputs)
    converter = onnx_frontend._get_convert_map()[operator].get_converter(use.opset)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        result = graph.builder.normalize(converter(graph.builder, tensors, given, [{}, {}]))
    for name in sorted(given.unread - {"kernel_shape"}):  # the weights' shape implies it
        if not _is_default(attributes[name], defaults.get(name), name):
            raise NotImplementedError(f"the attribute {name}={attributes[name]} is not supported")
    if isinstance(result.ty, relax.TensorType):
        return (graph.emit(result),)
    return tuple(graph.emit(result[k]) for k in range(len(result.ty.fields)))


def _padded_to_output_shape(
    image: Shape, kernel: Shape, attributes: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns a ConvTranspose's attributes, with `output_shape` turned into pads that TVM reads."""
    if not isinstance(product([*image[2:], *kernel[2:]]), int):
        raise NotImplementedError("output_shape needs static spatial lengths")
    rest, sizes = dict(attributes), np.array(kernel[2:])
    strides, dilations = (np.array(rest.get(name, 1)) for name in ("strides", "dilations"))
    extra, wanted = np.array(rest.get("output_padding", 0)), rest.pop("output_shape")[-len(sizes) :]
    excess = strides * (np.array(image[2:]) - 1) + extra + (sizes - 1) * dilations + 1 - wanted
    cut, grown = np.maximum(excess, 0), np.maximum(-excess, 0)
    before = cut // 2 if rest.pop("auto_pad", "") == "SAME_UPPER" else cut - cut // 2
    pads = [*before.tolist(), *(cut - before).tolist()]
    return rest | {"pads": pads, "output_padding": (extra + grown).tolist()}


def _prepared(
    graph: OnnxGraph, operator: str, inputs: Sequence[Value], attributes: Mapping[str, Any]
) -> Sequence[Value]:
    """Returns the inputs, after the checks and corrections that TVM's converter lacks."""
    if "SAME" in attributes.get("auto_pad", "") and not isinstance(
        product(shape_of(inputs[0])[2:]), int
    ):
        raise NotImplementedError("auto_pad needs static spatial lengths")
    if operator in ("Conv", "ConvTranspose"):
        x, weights, *bias = inputs
        shape = shape_of(weights)
        channels = shape[1] * attributes["group"] if operator == "Conv" else shape[0]
        return graph.agree(x, replaced(shape_of(x), 1, channels)), weights, *bias
    if operator == "RoiAlign":
        x, boxes, images = inputs
        if attributes["mode"] != "avg":
            raise NotImplementedError(f"the mode {attributes['mode']} is not supported")
        if attributes.get("coordinate_transformation_mode") == "half_pixel":
            # TVM shifts a box by half a pixel before scaling it, where ONNX does so after.
            shift = np.array(0.5 - 0.5 / attributes["spatial_scale"], dtype_of(boxes))
            boxes = apply(graph, "Add", boxes, shift)
        every_image = graph.compute(shape_of(x)[:1], lambda at: at[0])
        return x, boxes, graph.op(take, every_image, graph.tensor(images), 0, "strict")
    return inputs


def _is_default(value: Any, default: Any, name: str) -> bool:
    if isinstance(value, list):
        return set(value) <= {1 if name in ("dilations", "strides") else 0}
    return bool(value == default)


def _as_tvm_reads(value: Any) -> Any:
    if isinstance(value, str):
        return value.encode()
    return tuple(value) if isinstance(value, list) else value
