"""Loads shared libraries: kernels, models, and our own few functions in C."""

import ctypes
import mmap
import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache as once
from itertools import count
from pathlib import Path
from typing import Any

from schedules.machine import configure_tvm_threads, thread_count

from . import cache, ffi
from ._linker import link, linked, temporary_folder

_SOURCES = sorted(Path(__file__).with_name("native").glob("*.[ch]"))
_FLAGS = ("-O2", "-fPIC", "-pthread", f"-DOBJECT_BYTES={object.__basicsize__}")
# TVM's functions that a library calls through a pointer, which is set when it is loaded.
_REPLACED = {
    "TVMBackendParallelLaunch": "takeput_launch",
    "TVMBackendAllocWorkspace": "takeput_allocate",
    "TVMBackendFreeWorkspace": "takeput_free",
}
_BITS_AS_NO_OP_PATH = str.maketrans({"0": "/", "1": "./"})
_loads = count()
_loading = threading.RLock()
os.register_at_fork(after_in_child=_loading._at_fork_reinit)  # type: ignore[attr-defined]


@once
def native() -> ctypes.PyDLL | None:
    """Loads our C library (thread pool, scratch, short path). Returns None without a C compiler."""

    def write(path: Path) -> None:
        link(path, [source for source in _SOURCES if source.suffix == ".c"], _FLAGS)

    name = _native_name()
    if path := cache.find(name) or cache.store(name, write):
        with suppress(OSError):
            return ctypes.PyDLL(str(path))
    with suppress(OSError), temporary_folder() as folder:
        if folder:
            write(folder / name)
            return ctypes.PyDLL(str(folder / name))
    return None


def prepare_for_misses() -> None:
    """Starts the compiler's process early if the cache lacks `native`, and so has no kernels."""
    is_forbidden = os.environ.get("TAKEPUT_FORBID_COMPILE")
    if not (is_forbidden or native.cache_info().currsize or cache.find(_native_name())):
        from ._compiler_process import process  # slow to import, and of no use with a warm cache

        with suppress(OSError):  # the first miss tries again, and reports it
            process.start()


@once
def _native_name() -> str:
    return cache.name_for("runtime", (_FLAGS, [source.read_text() for source in _SOURCES]))


@contextmanager
def with_our_threads() -> Iterator[None]:
    """Makes code that TVM loads in this block run on our pool. Other users of TVM keep theirs."""
    with _loading:
        if not (library := _configured_native()):
            yield
            return
        for name, ours in _REPLACED.items():
            _register(name, library[ours])
        try:
            yield
        finally:
            for name in _REPLACED:
                _register(name, ffi.tvm_library("runtime")[name])


def load_library(path: Path | str) -> ffi.Object:
    with with_our_threads():
        module: ffi.Object = ffi.global_function("ffi.Module.load_from_file.so")(str(path), "so")
        return module


def load_from_memory(code: Any) -> ffi.Object:
    """Loads a module from a shared library's bytes, LLVM IR, or a TVM module or executable.

    All but a library are JIT-compiled, and LLVM crashes if the process may not execute memory that
    it has written.
    """
    if not isinstance(code, bytes) and not _may_run_written_memory():
        with temporary_folder() as folder:
            code = None if isinstance(code, str) else linked(code, folder)
        if code is None:
            raise PermissionError(
                "this process may not execute memory that it has written, so a new kernel needs "
                "a C compiler and room in the temporary folder"
            )
    if not isinstance(code, bytes | str):
        return ffi.Object.sharing(code.jit() if hasattr(code, "jit") else code)
    with open(os.memfd_create("takeput-kernel"), "wb") as file:
        file.write(code.encode() if isinstance(code, str) else code)
        file.flush()
        path = f"/proc/self/fd/{file.fileno()}"
        if isinstance(code, bytes):
            # For a path that it has seen, the dynamic loader returns the earlier library. So each
            # load spells the path differently.
            return load_library(f"/{next(_loads):b}".translate(_BITS_AS_NO_OP_PATH) + path)
        ffi.tvm_library("compiler")
        module: ffi.Object = ffi.global_function("ffi.Module.load_from_file.ll")(path, "ll")
        return module


def _may_run_written_memory() -> bool:
    try:
        mmap.mmap(-1, mmap.PAGESIZE, prot=mmap.PROT_WRITE | mmap.PROT_EXEC).close()
    except PermissionError:
        return False
    return True


def share_cores(processes: int) -> None:
    """Divides our cores among `processes` processes, unless the environment sets a thread count."""
    if library := _configured_native():
        library.takeput_set_threads(thread_count(processes))


def use_openmp_threads() -> None:
    """Makes this thread's kernels run on its OpenMP team, if a library has loaded OpenMP.

    Between PyTorch's operators that team is spinning, and would keep our own pool off the cores.
    """
    if (library := native()) and (parallel := _openmp_parallel()):
        library.takeput_use_openmp(parallel)


@once
def _openmp_parallel() -> Any:
    for name in ("libgomp.so.1", "libomp.so", "libiomp5.so"):
        with suppress(OSError, AttributeError):
            return ctypes.CDLL(name, os.RTLD_NOLOAD).GOMP_parallel
    return None


@once
def _configured_native() -> ctypes.PyDLL | None:
    if library := native():
        library.takeput_set_threads(thread_count())
    else:
        configure_tvm_threads()
    return library


def _register(name: str, function: object) -> None:
    ffi.check(ffi.core.TVMFFIEnvModRegisterContextSymbol(f"__{name}".encode(), function))
