"""Finds CUDA's libraries: the system's, or else those of the `cuda` extra."""

import ctypes
import os
from functools import cache
from importlib.util import find_spec
from pathlib import Path

_DRIVER, _RUNTIME = "libcuda.so.1", "libcudart.so.13"


def cuda_folders() -> list[Path]:
    """Where CUDA may be, best first: `CUDA_PATH`, NVIDIA's wheels, then the system's toolkit."""
    package = find_spec("nvidia")
    wheels = [Path(x, "cu13") for x in (package and package.submodule_search_locations) or ()]
    named = [Path(os.environ[x]) for x in ("CUDA_PATH", "CUDA_HOME") if os.environ.get(x)]
    return [*named, *wheels, Path("/usr/local/cuda")]


@cache
def cuda_runtime() -> ctypes.CDLL:
    """CUDA's runtime, after loading TVM's support for it. An OSError names what is missing.

    TVM tries once, when it is imported, and hides the failure.
    """
    try:
        ctypes.CDLL(_DRIVER)
    except OSError as error:
        raise OSError(f"NVIDIA's driver is not installed ({error})") from None
    try:
        runtime = ctypes.CDLL(_RUNTIME)
    except OSError:
        if not (found := [x for folder in cuda_folders() for x in folder.glob(f"lib*/{_RUNTIME}")]):
            raise OSError(f'{_RUNTIME} is missing: pip install "takeput[cuda]"') from None
        runtime = ctypes.CDLL(str(found[0]))
    tvm = find_spec("tvm")
    assert tvm and tvm.origin
    ctypes.CDLL(f"{Path(tvm.origin).parent}/lib/libtvm_runtime_cuda.so")
    return runtime
