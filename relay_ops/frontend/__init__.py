"""Importers. Each returns a module that computes what its source does, or names what it refuses."""

from typing import TYPE_CHECKING

import tvm

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

__all__ = ["from_onnx", "from_torch"]


def from_onnx(model: "ModelProto", *, overridable: bool = False) -> tvm.IRModule:
    """A Relax module for an `onnx.ModelProto`. Named and unnamed dimensions stay dynamic.

    With `overridable`, an initialiser that is also listed as an input becomes a last parameter.
    """
    from ._onnx import convert

    return convert(model, overridable)


def from_torch(exported_program: "ExportedProgram", *, strict: bool = True) -> tvm.IRModule:
    """A Relax module for a `torch.export.ExportedProgram`, with its weights bound.

    A negative index is refused wherever PyTorch refuses it. With `strict=False` it always counts
    from the end.
    """
    from ._torch import convert

    return convert(exported_program, strict)
