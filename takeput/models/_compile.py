"""Compiles a model, given in any supported form, to a CompiledModel."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import tvm
from tvm import relax, tirx

import schedules
from relay_ops import frontend
from relay_ops.pipeline import DEFAULTS, keep_state, link, lower
from schedules.kernels import PIPELINE, compiling_for
from topi.tir import collect

from ..arrays import Operand
from ..runtime import load_from_memory, require_room
from ._contents import LEAST_WEIGHT_BYTES, WEIGHTS
from ._describe import manifest_of
from ._manifest import Manifest
from ._model import CompiledModel
from ._sources import framework_of, opened
from ._verify import compare_with_source

if TYPE_CHECKING:
    from onnx import ModelProto
    from torch.export import ExportedProgram

_log = logging.getLogger("takeput.compile")


class _Scheduled(NamedTuple):
    module: tvm.IRModule
    manifest: Manifest
    target: tvm.target.Target


def compile(
    model: "tvm.IRModule | ModelProto | ExportedProgram | str | os.PathLike[str]",
    target: schedules.TargetLike = "llvm",
    *,
    check_indices: bool = True,
    deterministic: bool = False,
    verify: Sequence[Operand] | Mapping[str, Operand] | None = None,
) -> CompiledModel:
    """Compile an IRModule, a ModelProto, an ExportedProgram, or the path of an .onnx or .pt2 file.

    An index is refused wherever the model's own framework refuses it, a negative one too.
    `check_indices=False` drops that check, and negative indices then count from the end.
    `deterministic=True` makes float scatters on cuda combine in the sequential order.
    `verify` takes inputs, as a tuple or by name, and raises ValueError unless the results are
    those of the model's own runtime. The logger `takeput.compile` reports each step.
    """
    target, source = schedules.resolve_target(target), opened(model)
    scheduled = _schedule(source, target, check_indices, deterministic)
    _log.info("generating code for %d functions", len(scheduled.module.functions))
    weights, on_cpu = _weights(scheduled.module), scheduled.manifest.device == "cpu"
    large = [x for x, size in weights.items() if size >= LEAST_WEIGHT_BYTES and on_cpu]
    executable = link(_with_constant_getter(scheduled.module, WEIGHTS, large), target)
    weight_bytes = sum(weights.values())

    def export(name: str) -> None:
        """Writes the library, with its object files beside it and nowhere else, even if killed."""
        require_room(folder := Path(name).parent, weight_bytes)
        executable.export_library(name, workspace_dir=str(folder))

    compiled = CompiledModel(scheduled.manifest, lambda: load_from_memory(executable), export)
    if verify is not None:
        _log.info("comparing with the model's own runtime")
        compare_with_source(compiled, source, verify)
    return compiled


def kernel_source(
    model: Any,
    target: Any = "llvm",
    *,
    check_indices: bool = True,
    deterministic: bool = False,
) -> str:
    """The scheduled TIR of a model's kernels, or their CUDA source."""
    module, _, target = _schedule(
        opened(model), schedules.resolve_target(target), check_indices, deterministic
    )
    functions = ((x, f) for x, f in module.functions_items() if isinstance(f, tirx.PrimFunc))
    kernels = tvm.IRModule({x: f.with_attr("global_symbol", x.name_hint) for x, f in functions})
    if target.kind.name != "cuda":
        return str(kernels.script())
    with compiling_for(target, portable=True):
        built = tirx.build(kernels, target, PIPELINE).imports if len(kernels.functions) else ()
    return "\n".join(x.inspect_source("cuda") for x in built)


def _schedule(
    source: Any, target: tvm.target.Target, check_indices: bool, deterministic: bool
) -> _Scheduled:
    if check_indices not in (True, False):
        raise ValueError(f"check_indices must be True or False, not {check_indices!r}")
    _log.info("importing the graph")
    module = _imported(source)
    declared = dict(module["main"].attrs.items())
    _log.info("fusing and scheduling")
    module = keep_state(_with_defaults(module))
    module = lower(module, target, check_indices=check_indices, deterministic=deterministic)
    return _Scheduled(module, manifest_of(module, declared, target), target)


def _imported(source: Any) -> tvm.IRModule:
    framework = framework_of(source)
    if framework == "onnx":
        return frontend.from_onnx(source, overridable=True)
    if framework == "torch":
        return frontend.from_torch(source)
    if "main" not in source or not isinstance(source["main"], relax.Function):
        raise ValueError("compile: the module has no Relax function called main")
    return source


def _with_defaults(module: tvm.IRModule) -> tvm.IRModule:
    if DEFAULTS not in (main := module["main"]).attrs:
        return module
    module = module.clone()
    module["main"] = main.without_attr(DEFAULTS)
    return _with_constant_getter(module, "defaults", main.attrs[DEFAULTS])


def _with_constant_getter(module: tvm.IRModule, name: str, tensors: Sequence[Any]) -> tvm.IRModule:
    """Returns `module` with a function `name` that returns `tensors`, if there are any."""
    if not tensors:
        return module
    builder = relax.BlockBuilder(module)
    with builder.function(name, []):
        builder.emit_func_output([relax.const(x) for x in tensors])
    return builder.get()


def _weights(module: tvm.IRModule) -> dict[tvm.runtime.Tensor, int]:
    """Each constant, with the number of its bytes."""
    constants = (x.value for x in collect(module, tvm.ir.GenericConst))
    tensors = (x for x in constants if isinstance(x, tvm.runtime.Tensor))
    return {x: math.prod(x.shape) * -(-x.dtype.bits // 8) for x in tensors}
