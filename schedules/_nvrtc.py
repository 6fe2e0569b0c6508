"""Compiles CUDA C by NVRTC. TVM's own call always asks for fast math, and needs libcu++."""

import ctypes
import re
from collections.abc import Sequence
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache
from pathlib import Path

from .machine import cuda_folders

_LIBRARY = "libnvrtc.so.13"
# TVM's source takes only these from libcu++, which PyTorch's NVIDIA wheels do not bring.
_FROM_LIBCUDACXX = re.compile(r"^.*(<cuda/std/|using cuda::std::).*$", re.M)
_INTEGERS = "".join(
    f"using int{bits}_t = signed {name}; using uint{bits}_t = unsigned {name};\n"
    for bits, name in ((8, "char"), (16, "short"), (32, "int"), (64, "long"))
)


def compile(source: str, options: Sequence[str], product: str) -> bytes:
    """Compiles `source` to `product`, "PTX" or "CUBIN". Raises RuntimeError with NVRTC's log."""
    (library, headers), program = _installation(), c_void_p()
    text = _INTEGERS + _FROM_LIBCUDACXX.sub("", source)
    flags = [x.encode() for x in (*options, "-default-device", f"-I{headers}")]

    def fetch(part: str) -> bytes:
        size = c_size_t()
        library[f"nvrtcGet{part}Size"](program, byref(size))
        library[f"nvrtcGet{part}"](program, found := ctypes.create_string_buffer(size.value))
        return found.raw

    if library.nvrtcCreateProgram(byref(program), text.encode(), b"kernels.cu", 0, None, None):
        raise MemoryError("NVRTC could not start a program")
    try:
        if library.nvrtcCompileProgram(program, len(flags), (c_char_p * len(flags))(*flags)):
            raise RuntimeError(f"NVRTC failed: {fetch('ProgramLog').decode(errors='replace')}")
        return fetch(product)
    finally:
        library.nvrtcDestroyProgram(byref(program))


@cache
def _installation() -> tuple[ctypes.CDLL, Path]:
    """Returns the first NVRTC library and the first header folder found in the CUDA folders."""
    folders = cuda_folders()
    libraries = [path for folder in folders for path in folder.glob(f"lib*/{_LIBRARY}")]
    headers = [path.parent for folder in folders for path in folder.glob("include/cuda_fp16.h")]
    if not libraries or not headers:
        missing = "CUDA's headers are" if libraries else f"{_LIBRARY} is"
        raise OSError(f'{missing} missing: pip install "takeput[cuda]", or set CUDA_PATH')
    # Preload the builtins: NVRTC opens them by name, and does not look in its own folder.
    for builtins in libraries[0].parent.glob("libnvrtc-builtins.so.13.*"):
        ctypes.CDLL(str(builtins))
    return ctypes.CDLL(str(libraries[0])), headers[0]
