"""The kernels in a kit's folder, and the launch shapes that they come in."""

import ctypes
import gzip
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from schedules.thresholds import Thresholds
from takeput import runtime
from takeput.runtime import ffi

ANSWERS, MODEL = "answers.pt", "model.so"
# What a tuner would choose between. The first is what ships.
LAUNCH_SHAPES: dict[str, dict[str, int]] = {
    "default": {},
    "128-threads": {"gpu_threads": 128},
    "fewer-loads": {"gpu_loads_in_flight": 2, "gpu_sorted_items": 6},
    "more-loads": {"gpu_loads_in_flight": 8, "gpu_sorted_items": 12},
}
_Callback = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 4)
_callbacks: list[Callable[..., int]] = []  # TVM keeps only their addresses


class KitKernels(runtime.Kernels):
    def __init__(self, folder: Path, shape: str = "default") -> None:
        super().__init__()
        self._folder = folder
        self.thresholds = Thresholds()._replace(**LAUNCH_SHAPES[shape])  # alike on both machines

    def path_of(self, key: runtime.Key) -> Path:
        return self._folder / "kernels" / f"{key.operator}-{_digest(repr(key))}.so"

    def _load(self, label: str, key: Any, compile: Any) -> Any:
        if not (path := self.path_of(key)).exists():
            raise LookupError(f"the kit has no kernel for {key}")
        return runtime.load_library(path)


def cubin_path(folder: Path, source: str) -> Path:
    return folder / "kernels" / f"{_digest(source)}.cubin.gz"


def serve_cubins(folder: Path) -> None:
    """A library that was built without a GPU holds CUDA C, which TVM asks us to compile."""

    def compiled(context: int, arguments: int, count: int, result: int) -> int:
        string = ctypes.c_void_p.from_address(arguments + 8).value or 0
        source = ctypes.c_char_p.from_address(string + 24).value or b""
        cubin = gzip.decompress(cubin_path(folder, source.decode()).read_bytes())
        span = (ctypes.c_char_p * 2)(cubin, len(cubin))
        return int(ffi.core.TVMFFIBytesFromByteArray(span, ctypes.c_void_p(result)))

    _callbacks.append(_Callback(compiled))
    ffi.set_global_function("tvm_callback_cuda_compile", ffi.new_function(_callbacks[-1]))


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]
