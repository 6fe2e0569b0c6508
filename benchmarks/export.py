"""Writes a kit that checks and times takeput on a machine with a GPU but no compiler.

It holds our packages, TVM's runtime, the kernels that the checks use, and the CPU's answers.
"""

import argparse
import gzip
import shutil
from collections.abc import Iterable
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import torch
import tvm
import tvm_ffi

import schedules
import takeput
from schedules.kernels import compile_cuda
from takeput import compiler, runtime
from takeput.runtime import ffi

from . import gpu_cases
from .check_kernels import MODES, TRAINING
from .gpu_rows import JOBS, Draw
from .kit import ANSWERS, LAUNCH_SHAPES, MODEL, KitKernels, cubin_path

_SCRIPTS = "__init__ calls check_kernels expression_cases gpu_cases gpu_rows kit timing workloads"
_SAMPLE_SCALE = 1e-4  # a kernel serves every length
_SEES_CUDA_SOURCE = "tvm_callback_cuda_postproc"


class _Exporting(KitKernels):
    """Runs each call on this CPU, and writes the kernel that it would use on the target."""

    def __init__(self, folder: Path, shape: str, target: str, here: runtime.Kernels) -> None:
        super().__init__(folder, shape)
        self._target, self._here = target, here

    def target(self, device: str) -> str:
        return self._target

    def get(self, key: runtime.Key) -> runtime.Kernel:
        if not (path := self.path_of(key)).exists():
            compiler.build(key).export_library(str(path))
        on_cpu = key._replace(target="cpu", deterministic=False, thresholds=self._here.thresholds)
        return self._here.get(on_cpu)


def export(
    folder: Path,
    target: tvm.target.Target,
    jobs: Iterable[str] = JOBS,
    shapes: Iterable[str] = LAUNCH_SHAPES,
) -> None:
    is_gpu, sources, usual = target.kind.name == "cuda", set(), runtime.kernels
    _copy_packages(folder, is_gpu)
    x = gpu_cases.operands(folder, "cpu")
    architecture = str(target.attrs["arch"]) if is_gpu else "cpu"
    tvm_ffi.register_global_func(_SEES_CUDA_SOURCE, lambda text, _: sources.add(text) or text)
    try:
        for shape, name in product(shapes, jobs):
            runtime.kernels = _Exporting(folder, shape, architecture, usual)
            job = JOBS[name](Draw("cpu", _SAMPLE_SCALE))
            for mode in MODES if shape == "default" else MODES[1:]:
                job.ours(mode)
        runtime.kernels = _Exporting(folder, "default", architecture, usual)
        torch.save(_answers(x), folder / ANSWERS)
        any_length = {0: torch.export.Dim.DYNAMIC}
        program = torch.export.export(
            gpu_cases.Masked(), (x.table, x.ids), dynamic_shapes=(None, any_length)
        )
        takeput.compile(program, target).save(folder / MODEL)
    finally:
        runtime.kernels = usual
        tvm_ffi.remove_global_func(_SEES_CUDA_SOURCE)
    if not tvm.cuda().exist:  # so the libraries hold CUDA C
        for source in sources:
            cubin_path(folder, source).write_bytes(gzip.compress(compile_cuda(source, target)))


def _answers(x: SimpleNamespace) -> dict[str, torch.Tensor]:
    answers = {f"{name}, {m}": call(x, m) for name, call in gpu_cases.CALLS.items() for m in MODES}
    for name, step in TRAINING.items():
        runtime.kernels.recipes.clear()  # on a CPU, the short path ignores PyTorch's switch
        answers[name] = step(x)
    return answers


def _copy_packages(folder: Path, is_gpu: bool) -> None:
    for name in ("topi", "schedules", "takeput"):
        caches = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ffi.package_folder(name), folder / name, ignore=caches)
    libraries = ["runtime", "runtime_extra", *["runtime_cuda"] * is_gpu]
    files = {
        "tvm": [*(f"lib/libtvm_{name}.so" for name in libraries), "_version.py"],
        "tvm_ffi": ["lib/libtvm_ffi.so", "_version.py"],
    }
    for name in ("benchmarks", "kernels", "tvm/lib", "tvm_ffi/lib"):
        (folder / name).mkdir(parents=True)
    for package, names in files.items():
        for name in names:
            shutil.copy(ffi.package_folder(package) / name, folder / package / name)
        (folder / package / "__init__.py").write_text('raise ImportError("not in the kit")\n')
    for script in _SCRIPTS.split():
        shutil.copy(Path(__file__).with_name(f"{script}.py"), folder / "benchmarks")


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.export", description=__doc__)
    parser.add_argument("folder", type=Path, help="must not exist yet")
    parser.add_argument("--target", default='{"kind": "cuda", "arch": "sm_90"}', help="or llvm")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=JOBS)
    parser.add_argument("--shapes", nargs="+", choices=LAUNCH_SHAPES, default=LAUNCH_SHAPES)
    args = parser.parse_args()
    if args.folder.exists():
        parser.error(f"{args.folder} already exists")
    export(args.folder, schedules.resolve_target(args.target), args.only, args.shapes)
    print(f"On the other machine: cd {args.folder} && python -m benchmarks.check_kernels")
