"""Runs a model on a GPU: checks the architecture, and orders calls on the caller's stream."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, TypeVar

from ..runtime import compiler_here, ffi, gpu, native
from ._manifest import Manifest

DEVICE = "cuda:0"
_STORAGE = {
    "vm.builtin.alloc_storage": "takeput_alloc_storage",
    "vm.builtin.alloc_tensor": "takeput_alloc_tensor",
}
T = TypeVar("T")


def refuse_unless_able(manifest: Manifest) -> None:
    found, needed = gpu.architecture(DEVICE), manifest.gpu_architecture or "sm_0"
    number = needed.removeprefix("sm_").rstrip("af")
    is_exact = not needed.endswith(number)  # such as sm_90a, which later GPUs do not run
    have, need = int(found.removeprefix("sm_")), int(number)
    if have < need or (is_exact and have != need):
        raise RuntimeError(
            f"the model was compiled for {needed}, but the GPU is an {found}: compile it again"
        )


def loading(load: Callable[[], T]) -> T:
    """Returns `load()`, and imports the compiler if the file needs it.

    A file that was written without a GPU holds CUDA C, which TVM compiles as it loads it.
    """
    if "tvm" not in sys.modules:
        try:
            return load()
        except RuntimeError as error:
            if "tvm_callback_cuda_compile" not in str(error):
                raise
    with compiler_here().compiling_for_gpu(gpu.architecture(DEVICE)):
        return load()


@contextmanager
def starting() -> Iterator[None]:
    """Makes a virtual machine that starts in this block allocate through `native/gpu_memory.c`.

    Without a C compiler it uses cudaMalloc, which is correct but synchronises every time.
    """
    names = list(_STORAGE) if native() else []
    for name in names:
        ffi.set_global_function(name, _replacement(name))
    try:
        yield
    finally:
        for name in names:
            ffi.set_global_function(name, ffi.global_function(name))  # cached, so this is TVM's own
    gpu.wait(0)  # for the weights, which TVM uploads on the default stream


@cache
def _replacement(name: str) -> ffi.Object:
    ours, theirs = getattr(native(), _STORAGE[name]), ffi.global_function(name)
    return ffi.new_function(ours, ctypes.c_void_p(theirs.handle))


class Calls:
    """Orders one model's calls on CUDA streams. The calls come one at a time."""

    def __init__(self, manifest: Manifest) -> None:
        self._manifest = manifest
        self._last_stream: int | None = None

    @contextmanager
    def one(self) -> Iterator[None]:
        stream, library = gpu.callers_stream(DEVICE), native()
        # The caller cannot see the model's state, so we synchronise when the stream changes.
        moves_state = bool(self._manifest.state) and self._last_stream not in (None, stream)
        with gpu.on_gpu(DEVICE, stream):
            if moves_state:
                self.settle()
            self._last_stream = stream
            if library:
                library.takeput_set_model_gpu(0)
            try:
                yield
            finally:
                if library:
                    library.takeput_set_model_gpu(-1)
            if moves_state:
                self.settle()

    def settle(self) -> None:
        """Wait for the last call."""
        if self._last_stream is not None:
            gpu.wait(self._last_stream)

    def ordered(self, main: Callable[..., Any]) -> Callable[..., Any]:
        """Wraps a format 1 graph to run on the default stream, where it reads its lengths."""

        def on_default_stream(*arguments: Any) -> Any:
            self.settle()
            with gpu.on_gpu(DEVICE, 0):
                try:
                    return main(*arguments)
                finally:
                    gpu.wait(0)

        return on_default_stream if self._manifest.format_version == 1 else main
