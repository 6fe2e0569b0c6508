"""The forms in which a model is given."""

import os
import sys
from pathlib import Path
from typing import Any, Literal

from ._extras import needing

SOURCE_SUFFIXES = (".onnx", ".pt2")


def opened(model: Any) -> Any:
    """Loads `model` if it is a path, and otherwise returns it unchanged."""
    if not isinstance(model, str | os.PathLike):
        return model
    path = Path(model)
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    if path.suffix not in SOURCE_SUFFIXES:
        raise ValueError(f"{path} is neither an .onnx nor a .pt2 file")
    load = needing("onnx").load if path.suffix == ".onnx" else needing("torch").export.load
    try:
        return load(str(path))
    except Exception as error:  # each library raises many types of error for a damaged file
        raise ValueError(
            f"cannot read {path}, which may be truncated or incomplete: {error}"
        ) from error


def framework_of(model: Any) -> Literal["tvm", "onnx", "torch"]:
    """Returns the framework that `model` belongs to, without importing any framework."""
    if isinstance(model, getattr(sys.modules.get("tvm"), "IRModule", ())):
        return "tvm"
    if isinstance(model, getattr(sys.modules.get("onnx"), "ModelProto", ())):
        return "onnx"
    if type(model).__name__ == "ExportedProgram":
        return "torch"
    kinds = "an IRModule, a ModelProto, an ExportedProgram or a path"
    raise TypeError(f"compile: expected {kinds}, not {type(model).__name__}")
