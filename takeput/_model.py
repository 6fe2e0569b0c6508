"""A compiled model: calling it, saving it and loading it."""

import os
import threading
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tvm
import tvm_ffi
from tvm import relax

import schedules  # noqa: F401  (sets up the thread pool)

from . import _cpu, _library
from ._holders import NUMPY, Array, holder_of, is_tensor, torch_holder
from ._library import Manifest
from ._operands import as_data

_SHAPES_PER_POOL = 32  # TVM pools buffers by exact size, so varied shapes would pile them up
_GPU_ALIGNMENT = 64  # what dlight's kernels assume


class CompiledModel:
    """Made by `compile` or `load`. Call it with arrays, by position or by name."""

    def __init__(self, manifest: Manifest, module: Any, export: Callable[[str], Any]) -> None:
        self._manifest, self._module, self._export = manifest, module, export
        self._running = threading.Lock()  # a virtual machine runs one call at a time
        self._shapes_seen: set[tuple[Any, ...]] = set()

    @property
    def input_names(self) -> tuple[str, ...]:
        return tuple(entry["name"] for entry in self._manifest.inputs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one shared library, for `takeput.load`. Needs a C compiler to link it."""
        _library.write(Path(path), self._manifest, self._export)

    def __call__(self, /, *arrays: Any, **named: Any) -> Array | tuple[Array, ...]:
        inputs = self._match(arrays, named)
        with self._running:
            main = self._main
            self._shapes_seen.add(tuple(tuple(array.shape) for array in inputs))
            if len(self._shapes_seen) > _SHAPES_PER_POOL:
                self._shapes_seen.clear()
                tvm.get_global_func("vm.builtin.memory_manager.clear")()
            result = main(*map(self._to_device, inputs))
        outputs = _flatten(result)
        fresh = self._manifest.fresh_outputs or [False] * len(outputs)
        like = next(filter(is_tensor, inputs), None)
        returned = tuple(_to_caller(x, own, like) for x, own in zip(outputs, fresh, strict=True))
        return returned if isinstance(result, tvm_ffi.Array) else returned[0]

    @cached_property
    def _device(self) -> Any:
        device = tvm.device(self._manifest.device)
        if not device.exist:
            raise RuntimeError("the model is for cuda, but there is no GPU")
        return device

    @cached_property
    def _main(self) -> Callable[..., Any]:
        _cpu.refuse_unless_able(self._manifest.architecture, self._manifest.cpu_features)
        return relax.VirtualMachine(self._module, self._device)["main"]

    def _match(self, arrays: tuple[Any, ...], named: dict[str, Any]) -> list[Array]:
        names = self.input_names
        expected = f"the model's inputs are {', '.join(names) or 'none'}"
        if len(arrays) > len(names):
            raise TypeError(f"{len(arrays)} inputs were given, but {expected}")
        given = dict(zip(names, arrays, strict=False))
        for name in named:
            if name in given or name not in names:
                raise TypeError(
                    f"input {name!r} is {'given twice' if name in given else 'unknown'}; {expected}"
                )
        given |= named
        if missing := [name for name in names if name not in given]:
            raise TypeError(f"input {missing[0]!r} is missing; {expected}")
        lengths: dict[str, int] = {}
        return [_checked(entry, given[entry["name"]], lengths) for entry in self._manifest.inputs]

    def _to_device(self, array: Array) -> Any:
        holder, wanted = holder_of(array), self._manifest.device
        place = holder.device(array)
        if place not in ("cpu", f"{wanted}:0"):
            raise ValueError(f"an input is on {place}, but the model runs on {wanted}")
        if holder is not NUMPY:
            array = holder.plain_copy(array.detach()).contiguous()
            if place != "cpu":
                return array.clone() if array.data_ptr() % _GPU_ALIGNMENT else array
            if wanted != "cpu":
                return array.to(f"{wanted}:0")
            return (
                array if array.numel() else tvm.runtime.empty(array.shape, holder.dtype_name(array))
            )
        if not (holder.is_plain(array) and holder.is_contiguous(array)):
            array = holder.plain_copy(array)
        if wanted != "cpu" or not array.size or array.dtype.kind not in "biuf":
            return tvm.runtime.tensor(array, self._device)
        export = holder.exporter(array)
        return export(array) if export else array


def _checked(entry: dict[str, Any], value: Any, lengths: dict[str, int]) -> Array:
    name, dtype, shape = entry["name"], entry["dtype"], entry["shape"]
    array = as_data(f"input {name!r}", value)
    if isinstance(value, list | int | float) and np.can_cast(array.dtype, dtype, "same_kind"):
        array = np.array(value, dtype)
    if dtype and holder_of(array).dtype_name(array) != dtype:
        raise TypeError(f"input {name!r} has type {array.dtype}, but must be {dtype}")
    if shape is not None:
        pairs = zip(shape, array.shape, strict=False)
        wanted = [
            lengths.setdefault(x, n) if isinstance(x, str) else n if x is None else x
            for x, n in pairs
        ]
        if len(shape) != array.ndim or wanted != list(array.shape):
            shown = (
                f"{x}={lengths[x]}" if x in lengths else "any" if x is None else str(x)
                for x in shape
            )
            raise ValueError(
                f"input {name!r} has shape {tuple(array.shape)}, but must have ({', '.join(shown)})"
            )
    return array


def _flatten(result: Any) -> list[Any]:
    return (
        [x for part in result for x in _flatten(part)]
        if isinstance(result, tvm_ffi.Array)
        else [result]
    )


def _to_caller(output: Any, fresh: bool, like: Array | None) -> Array:
    if not (isinstance(output, tvm_ffi.Tensor) or is_tensor(output)):
        return np.array(output)  # a shape or a number
    if like is not None:
        tensor = output if is_tensor(output) else torch_holder().torch.from_dlpack(output)
        return tensor.to(like.device, copy=not fresh)
    if fresh and output.device.type == "cpu" and np.dtype(str(output.dtype)).kind in "biuf":
        return np.from_dlpack(output)
    return output.numpy()


def load(path: str | os.PathLike[str]) -> CompiledModel:
    """The model that `.save(path)` wrote. It runs the file's code: load only what you trust."""
    file = Path(path)
    manifest, length = _library.read_manifest(file)
    _cpu.refuse_unless_able(manifest.architecture, manifest.cpu_features)
    if manifest.device != "cpu" and not tvm.device(manifest.device).exist:
        raise RuntimeError(f"{file} is for {manifest.device}, but there is no GPU")
    contents = np.memmap(file, np.uint8, "r", shape=length)  # stays this file, if it is replaced
    return CompiledModel(manifest, _library.open_library(file), contents.tofile)
