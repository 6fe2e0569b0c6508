"""A compiled model: calling it, saving it and loading it."""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from ..arrays import Array, is_tensor
from ..runtime import ffi, gpu
from . import _cpu, _gpu, _library
from ._contents import WEIGHTS, Contents
from ._inputs import matched
from ._machine import start
from ._manifest import Manifest, TensorSpec
from ._short_call import ShortCall, short_call
from ._state import State
from ._tensors import to_caller, to_tvm

_models: "weakref.WeakSet[CompiledModel]" = weakref.WeakSet()


class CompiledModel:
    """Made by `compile` or `load`. Call it with arrays, by position or by name."""

    def __init__(
        self, manifest: Manifest, module: Callable[[], ffi.Object], export: Callable[[str], Any]
    ) -> None:
        self._manifest, self._module, self._export = manifest, module, export
        self._running = threading.Lock()  # a virtual machine runs one call at a time
        self._on_gpu = _gpu.Calls(manifest)
        self._short: ShortCall | None = None  # set by the first call
        _models.add(self)

    def __del__(self) -> None:
        if vars(self).get("_device", "cpu") != "cpu" and not sys.is_finalizing():
            with gpu.on_gpu(self._device):  # TVM changes the current device to free its memory
                self._on_gpu.settle()
                vars(self).clear()

    @property
    def manifest(self) -> Manifest:
        """The model's metadata: its signature, its indexing kernels and the hardware it needs."""
        return self._manifest

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each required input, in order."""
        return self._manifest.inputs

    @property
    def optional_inputs(self) -> tuple[TensorSpec, ...]:
        """ONNX initialisers that a call may override, by name."""
        return self._manifest.optional_inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        """The name, type and shape of each output, in order."""
        return self._manifest.outputs

    @property
    def input_names(self) -> tuple[str, ...]:
        """The names of the required inputs, in order."""
        return tuple(spec.name for spec in self.inputs)

    @property
    def output_names(self) -> tuple[str, ...]:
        """The names of the outputs, in order."""
        return tuple(spec.name for spec in self.outputs)

    def reset(self) -> None:
        """Restore the buffers that the model writes to their initial values."""
        with self._running:
            self._on_gpu.settle()
            self._short = None
            vars(self).pop("_state", None)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one shared library, for `takeput.load`. Needs a C compiler to link it.

        It holds the first values of the model's buffers, not their present ones.
        """
        _library.write(Path(path), self._manifest, self._export)

    def __call__(self, /, *arrays: Any, **named: Any) -> Array | tuple[Array, ...]:
        ordered = self._in_order(arrays, named) if named else arrays
        with self._running:
            if self._short and ordered is not None and (result := self._short(ordered)) is not None:
                return result
        return self._call(arrays, named)

    def _in_order(self, arrays: tuple[Any, ...], named: Mapping[str, Any]) -> Any:
        """Returns the inputs by position, or None unless `named` has just the remaining ones."""
        rest = [spec.name for spec in self._manifest.inputs[len(arrays) :]]
        return (*arrays, *map(named.get, rest)) if named.keys() == set(rest) else None

    def _call(self, arrays: Sequence[Any], named: Mapping[str, Any]) -> Array | tuple[Array, ...]:
        given = matched(self._manifest, arrays, named)
        like = next(filter(is_tensor, given.values()), None)
        on_cpu = self._device == "cpu"
        with self._running, nullcontext() if on_cpu else self._on_gpu.one():
            arguments = self._arguments(given)
            if on_cpu and self._short is None:
                journal = self._state.journal if self._manifest.state else None
                self._short = short_call(self._manifest, self._main, self._defaults, journal)
            if not self._manifest.state:
                return self._returned(self._main(*arguments), like)
            with self._state.changing(self._machine) as journal:
                result, state, _ = self._main(*arguments, *self._state.tensors, journal).items()
                returned = self._returned(result, like)
                self._state.commit(state)
            return returned

    def _arguments(self, given: Mapping[str, Array]) -> list[ffi.Object]:
        tensors = {name: to_tvm(array, self._device) for name, array in given.items()}
        optional = zip(self.optional_inputs, self._defaults, strict=True)
        required = (tensors[spec.name] for spec in self.inputs)
        return [*required, *(tensors.get(spec.name, default) for spec, default in optional)]

    def _returned(self, result: Any, like: Any) -> Array | tuple[Array, ...]:
        outputs = _flatten(result)
        fresh = self._manifest.fresh_outputs or [False] * len(outputs)
        returned = tuple(to_caller(x, own, like) for x, own in zip(outputs, fresh, strict=True))
        return returned if _is_tuple(result) else returned[0]

    @cached_property
    def _device(self) -> str:
        return _device_for(self._manifest)

    @cached_property
    def _machine(self) -> ffi.Object:
        device = self._device
        return start(self._module(), device)

    @cached_property
    def _main(self) -> Callable[..., Any]:
        main = self._machine.function("main")
        return main if self._device == "cpu" else self._on_gpu.ordered(main)

    @cached_property
    def _defaults(self) -> Sequence[ffi.Object]:
        return self._machine.function("defaults")().items() if self.optional_inputs else ()

    @cached_property
    def _state(self) -> State:
        return State(self._machine, self._device)


def _device_for(manifest: Manifest) -> str:
    """Returns the model's device. Raises unless this machine can run the model."""
    _cpu.refuse_unless_able(manifest.architecture, manifest.cpu_features)
    if manifest.device == "cpu":
        return "cpu"
    _gpu.refuse_unless_able(manifest)
    return _gpu.DEVICE


def _restart_busy_models() -> None:
    """In a forked child, restarts each model that was in a call, since that call will never end."""
    for member in vars(CompiledModel).values():
        if hasattr(member, "lock"):  # a cached_property has one before Python 3.12
            member.lock = threading.RLock()
    for model in _models:
        if model._running.locked():
            model._running, model._short = threading.Lock(), None
            for name in ("_machine", "_main"):
                vars(model).pop(name, None)


os.register_at_fork(after_in_child=_restart_busy_models)


def _is_tuple(result: Any) -> bool:
    return isinstance(result, ffi.Object) and result.type == ffi.ARRAY


def _flatten(result: Any) -> list[Any]:
    return [x for part in result.items() for x in _flatten(part)] if _is_tuple(result) else [result]


def load(path: str | os.PathLike[str], *, verify_checksum: bool = True) -> CompiledModel:
    """The model that `.save(path)` wrote. It runs the file's code: load only what you trust.

    A file that does not match its checksum raises ValueError, before any of that code runs.
    """
    file = Path(path)
    trailer = _library.read_trailer(file)
    manifest, checksum = trailer.manifest, trailer.checksum if verify_checksum else None
    opened = partial(_library.open_library, file, trailer._replace(checksum=checksum))
    on_cpu = _device_for(manifest) == "cpu"
    module, library = opened() if on_cpu else _gpu.loading(opened)
    contents = Contents(library, partial(_weights_of, module) if on_cpu else list)
    return CompiledModel(manifest, lambda: module, contents.write)


def _weights_of(module: ffi.Object) -> Sequence[ffi.Object]:
    """Returns the model's large constants. A file of format 1 or 2 lists none."""
    if not module.function("has_function")(WEIGHTS):
        return ()
    return list(start(module, "cpu").function(WEIGHTS)().items())
