"""Explains a failed conversion: the node is invalid, the file is, or the node is unsupported."""

from collections.abc import Mapping
from contextlib import suppress
from traceback import walk_tb
from typing import Any

import onnx

from ._scopes import Scope
from ._values import type_proto

_INVALID = (onnx.checker.ValidationError, onnx.shape_inference.InferenceError)


def explained(
    error: Exception, model: onnx.ModelProto, node: onnx.NodeProto, schema: Any, scope: Scope
) -> tuple[type[Exception], str]:
    """Returns the exception type to raise and its message. ONNX's checker runs only here."""
    cause = (str(error).strip().splitlines() or [repr(error)])[0]
    problem = schema and _problem_of_node(model, node, schema, scope)
    is_plain = type(error) in (ValueError, NotImplementedError)
    if is_plain and not (problem and _is_from_tvm(error)):  # prefer the converter's message
        return type(error), f"{cause}; the node is invalid: {problem}" if problem else cause
    if problem:
        return ValueError, f"the node is invalid: {problem}"
    if problem := _problem_of_file(model):
        return ValueError, f"the file is invalid: {problem} (which may have caused: {cause})"
    return ValueError if isinstance(error, IndexError) else NotImplementedError, cause


def _is_from_tvm(error: Exception) -> bool:
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_tb(error.__traceback__))
    return any(name.startswith("tvm") for name in modules)


def _problem_of_node(
    model: onnx.ModelProto, node: onnx.NodeProto, schema: Any, scope: Scope
) -> str:
    if any(x.ref_attr_name or x.HasField("g") for x in node.attribute):
        return ""  # attribute references and subgraphs cannot be checked in isolation
    given: Mapping[str, Any] = {x: scope.values.get(x) for x in node.input}
    checked = onnx.NodeProto()
    checked.CopyFrom(node)
    checked.input[:] = ["" if given[name] is None else name for name in node.input]
    opsets = [onnx.helper.make_opsetid(*entry) for entry in scope.opsets.items()]
    with suppress(Exception):  # such as a value whose type cannot be put in ONNX's terms
        try:
            schema_inputs = {name: type_proto(x) for name, x in given.items() if x is not None}
            onnx.shape_inference.infer_node_outputs(
                schema, checked, schema_inputs, opset_imports=opsets, ir_version=model.ir_version
            )
        except _INVALID as error:
            return _one_line(error)
    return ""


def _problem_of_file(model: onnx.ModelProto) -> str:
    with suppress(ValueError):  # a model of over 2 GB cannot be checked in memory
        try:
            onnx.checker.check_model(model, full_check=True)
        except _INVALID as error:
            return _one_line(error)
    return ""


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())
