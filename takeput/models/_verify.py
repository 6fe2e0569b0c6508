"""Compares a compiled model with the runtime of the framework that it came from."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import numpy as np

from ..arrays import NUMPY, is_tensor
from ._inputs import matched
from ._model import CompiledModel
from ._sources import framework_of

Inputs = Mapping[str, np.ndarray]
Runtime = Callable[[Inputs], Sequence[Any]]
# Relative tolerances. The absolute one is half of this, times the lower quartile of magnitudes.
_TOLERANCE = {"float16": 3e-2, "bfloat16": 1e-1, "float32": 1e-3, "float64": 1e-7}


def compare_with_source(model: CompiledModel, source: Any, inputs: Any) -> None:
    manifest = model.manifest
    if isinstance(inputs, Mapping):
        given = matched(manifest, (), inputs)
    else:
        given = matched(manifest, inputs if isinstance(inputs, tuple | list) else [inputs], {})
    arrays = {name: _as_numpy(x) for name, x in given.items()}
    name, runtime = _RUNTIMES[framework_of(source)](source)
    # Only a second call shows what the first one wrote to the model's buffers.
    for call in range(2 if manifest.state and name == "PyTorch" else 1):
        try:
            expected = [_as_numpy(x) for x in runtime(arrays)]
        except Exception as error:
            if call:  # such as a cache that is now full
                break
            raise ValueError(f"verify: {name} cannot run these inputs: {error}") from error
        results = model(**arrays)
        actual = results if isinstance(results, tuple) else (results,)
        for label, ours, theirs in zip(model.output_names, actual, expected, strict=True):
            if difference := _difference(np.asarray(ours), theirs):
                when = " in a second call" * call
                raise ValueError(
                    f"verify: output {label!r} differs from that of {name}{when}: {difference}"
                )
    model.reset()


def _difference(ours: np.ndarray, theirs: np.ndarray) -> str:
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        return f"it is {ours.dtype} {ours.shape}, not {theirs.dtype} {theirs.shape}"
    differs = ours != theirs
    if tolerance := _TOLERANCE.get(str(theirs.dtype)):
        ours, theirs = ours.astype(float), theirs.astype(float)
        sizes = np.abs(theirs[np.isfinite(theirs) & (theirs != 0)])
        # Use the lower quartile, since a mask may have filled most of a result with -1e30.
        floor = tolerance / 2 * (np.quantile(sizes, 0.25, method="lower") if sizes.size else 1e-3)
        differs = ~np.isclose(ours, theirs, tolerance, floor, equal_nan=True)
    if not differs.any():
        return ""
    at = tuple(map(int, np.argwhere(differs)[0]))
    return (
        f"{differs.sum()} of {differs.size} elements, first at {at}: {ours[at]}, not {theirs[at]}"
    )


def _as_numpy(value: Any) -> np.ndarray:
    if not is_tensor(value):
        return np.asarray(value)
    tensor = value.detach().cpu()
    if str(tensor.dtype) == "torch.bfloat16":
        return np.asarray(tensor.float().numpy().astype(import_module("ml_dtypes").bfloat16))
    return np.asarray(tensor.numpy())


def _onnx(model: Any) -> tuple[str, Runtime]:
    def run(inputs: Inputs) -> Sequence[Any]:
        if find_spec("onnxruntime"):
            options = (onnxruntime := import_module("onnxruntime")).SessionOptions()
            options.log_severity_level = 4  # it logs what it also raises
            session = onnxruntime.InferenceSession(
                model.SerializeToString(), options, ["CPUExecutionProvider"]
            )
        else:
            session = import_module("onnx.reference").ReferenceEvaluator(model)
        return _flat(session.run(None, dict(inputs)))

    return "ONNX Runtime" if find_spec("onnxruntime") else "ONNX's reference", run


def _torch(program: Any) -> tuple[str, Runtime]:
    torch, signature = import_module("torch"), program.graph_signature
    weights = {**program.state_dict, **program.constants}
    # Copies, since the run writes to its buffers.
    held = {name: x.detach().cpu().clone() for name, x in weights.items()}

    def argument(spec: Any, inputs: Inputs) -> Any:
        if spec.target is not None:
            return held[spec.target]
        if (array := inputs.get(spec.arg.name)) is None:
            return spec.arg.value
        if type(spec.arg).__name__ != "TensorArgument":
            return array.item()
        if str(array.dtype) == "bfloat16":
            return torch.from_numpy(array.astype(np.float32)).bfloat16()
        return torch.from_numpy(NUMPY.dense_copy(array))

    def run(inputs: Inputs) -> Sequence[Any]:
        with torch.no_grad():
            results = program.graph_module(*(argument(x, inputs) for x in signature.input_specs))
        pairs = list(zip(signature.output_specs, results, strict=True))
        held.update((spec.target, x) for spec, x in pairs if spec.target in held)
        return [x for spec, x in pairs if spec.kind.name == "USER_OUTPUT" and x is not None]

    return "PyTorch", run


def _tvm(module: Any) -> tuple[str, Runtime]:
    tvm = import_module("tvm")

    def run(inputs: Inputs) -> Sequence[Any]:
        main = tvm.relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())["main"]
        results = _flat([main(*map(tvm.runtime.tensor, inputs.values()))])
        return [x.numpy() if hasattr(x, "numpy") else x for x in results]

    return "TVM's default pipeline", run


def _flat(results: Sequence[Any]) -> list[Any]:
    nested = (isinstance(x, list) or type(x).__name__ == "Array" for x in results)
    return [y for x, deep in zip(results, nested, strict=True) for y in (_flat(x) if deep else [x])]


_RUNTIMES = {"onnx": _onnx, "torch": _torch, "tvm": _tvm}
