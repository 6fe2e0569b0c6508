"""ONNX import."""

import contextlib

import onnx
import tvm

from . import (
    _control,
    _indexing,
    _normalizations,
    _products,
    _quantization,
    _reductions,
    _vision,
)
from ._importer import Importer

_FIRST_IR_WITH_DEFAULTS = 4  # before it, every initialiser had to be listed as an input


def convert(model: onnx.ModelProto, overridable: bool) -> tvm.IRModule:
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"from_onnx: expected an onnx.ModelProto, not {type(model).__name__}")
    if not model.opset_import or not model.graph.output:
        raise ValueError("from_onnx: the model has no graph or no ONNX opset")
    inputs = {value.name for value in model.graph.input}
    optional = [tensor.name for tensor in model.graph.initializer if tensor.name in inputs]
    if overridable and optional and model.ir_version >= _FIRST_IR_WITH_DEFAULTS:
        with contextlib.suppress(NotImplementedError):  # some node needs one of them as a constant
            return Importer(model).module(optional)
    return Importer(model).module(())
