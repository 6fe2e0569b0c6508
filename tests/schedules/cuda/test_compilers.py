"""What NVIDIA's compilers make of the CUDA schedules. Other tests run them on the stand-in GPU."""

import gzip
import os
import re
import shutil
from functools import cache
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
import torch
import tvm
from tvm import relax, tirx

import relay_ops
import schedules
import takeput
from benchmarks import check_kernels, export, gpu_cases, kit
from benchmarks.gpu_rows import JOBS
from schedules import _nvrtc
from schedules.kernels import PIPELINE, compile_cuda
from schedules.machine import _cuda, cuda_folders
from takeput import runtime
from takeput.runtime import gpu
from tests.support import backends
from tests.support.levels import graph, prim_func
from tests.support.processes import python, run_python
from tests.topi.test_gradients import CASES, differentiated
from topi.tir import collect

sample = pytest.mark.sample
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not on the PATH")
A, I, V = np.ones((8, 8), np.float32), np.zeros(4, np.int64), np.ones((4, 8), np.float32)  # noqa: E741
SPREAD = np.zeros((4, 8), np.int32)
BRAIN_FLOATS = A.astype(ml_dtypes.bfloat16)
WIDE = r"ld\.global\S*\.v4\.\w32", r"st\.global\S*\.v4\.\w32"
ADD, SWAP, CLAIM = (
    r"(atom|red)\.global\.add\.f32",
    r"atom\S*\.cas\.b32",
    r"(atom|red)\.global\.max\.s64",
)
FAST_MATH = r"fma|ftz|approx|div\.full"
# The call, its arrays, and the instructions that its design promises.
KERNELS = {
    "take": (lambda o, a, i: o.take(a, i, 0, "raise"), [A, I], WIDE),
    "take_fill": (lambda o, a, i: o.take(a, i, 0, "fill"), [A.astype(np.float16), I], WIDE),
    "take_flat": (lambda o, a, i: o.take(a, i, None, "wrap"), [A > 0, I.astype(np.uint64)], ()),
    "take_along_axis": (lambda o, a, i: o.take_along_axis(a, i, 0), [A, SPREAD], ()),
    "gather_elements": (lambda o, a, i: o.gather_elements(a, i, 1), [A, SPREAD], ()),
    "index": (lambda o, a, i: o.index(a, i), [A.astype(np.int8), I], WIDE),
    "embedding_bag": (lambda o, a, i, s: o.embedding_bag(a, i, s, "mean"), [A, I, I], WIDE),
    "long_bags": (lambda o, a, i: o.embedding_bag(a, i, None, "max"), [BRAIN_FLOATS, SPREAD], ()),
    "segments": (lambda o, v, i: o.segment_softmax(v, i, 3), [V, I], ()),
    "put": (lambda o, a, i, v: o.put(a, i, v), [A, I, V[:, 0]], [CLAIM]),
    "index_add": (lambda o, a, i, v: o.index_add(a, 0, i, v, 2), [A, I, V], [ADD]),
    "index_copy": (lambda o, a, i, v: o.index_copy(a, 0, i, v), [A, I, V], [CLAIM, *WIDE]),
    "index_fill": (lambda o, a, i: o.index_fill(a, 0, i, 1), [A, I], WIDE),
    "index_reduce": (lambda o, a, i, v: o.index_reduce(a, 0, i, v, "amax"), [A, I, V], [SWAP]),
    "index_mean": (
        lambda o, a, i, v: o.index_reduce(a, 0, i, v, "mean"),
        [A, I, V],
        [r"add\.rn\.f32", r"div\.rn\.f32"],
    ),
    "scatter_elements": (lambda o, *x: o.scatter_elements(*x, 0, "mul"), [A, SPREAD, V], [SWAP]),
    "index_put": (lambda o, a, i, v: o.index_put(a, i, v, True), [A, I, V], [ADD]),
    "gather_nd": (lambda o, *x: o.gather_nd(*x), [A, I[:, None]], WIDE),
    "scatter_nd": (
        lambda o, *x: o.scatter_nd(*x, "min"),
        [A.astype("i4"), I[:, None], SPREAD],
        [r"\.min\.s32"],
    ),
    "sorted": (lambda o, a, i, v: o.index_add(a, 0, i, v, 3), [A, I, V], [r"add\.rn\.f32"]),
    **{
        f"{reduction}_{dtype}": (
            lambda o, *x, reduction=reduction: o.scatter_elements(*x, 0, reduction),
            [A.astype(dtype), SPREAD, V.astype(dtype)],
            [instruction],
        )
        for reduction, dtype, instruction in (
            ("add", "float16", r"add\.rn\.f32"),
            ("max", "float16", r"cas\.b16"),
            ("mul", "float64", r"cas\.b64"),
            ("add", "int64", r"add\.u64"),
            ("max", "uint64", r"max\.u64"),
            ("add", "int8", r"st\.global\.\w8"),
        )
    },
}


def cuda(arch="sm_80"):
    return schedules.resolve_target({"kind": "cuda", "arch": arch})


def source_of(module):
    (found,) = module._collect_from_import_tree(lambda x: x.kind == "cuda")
    return found.inspect_source("cuda")


def ptx_of(module, arch):
    """Assembles it too, since only ptxas knows what an architecture accepts."""
    source = source_of(module)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TVM_CUDA_COMPILE_MODE", "nvcc")
        assert compile_cuda(source, cuda(arch))
        return compile_cuda(source, cuda(arch), portable=True).decode()


@cache
def scheduled():
    def one(name, call, arrays):
        func = prim_func(call, arrays, symbolic=not name.endswith("_nd"))
        return schedules.cuda.schedule(func, deterministic=name == "sorted").with_attr(
            "global_symbol", name
        )

    return tvm.IRModule(
        {name: one(name, call, arrays) for name, (call, arrays, _) in KERNELS.items()}
    )


@needs_nvcc
@pytest.mark.parametrize(
    "arch", [pytest.param("sm_80", marks=sample), pytest.param("sm_90", marks=pytest.mark.sweep)]
)
def test_nvcc_gives_the_promised_instructions(arch):
    ptx = ptx_of(tirx.build(scheduled(), cuda(arch), PIPELINE), arch)
    assert f".target {arch}" in ptx
    assert "trap" not in ptx
    for name, (_, _, instructions) in KERNELS.items():
        own = "".join(re.findall(rf"\.entry {name}_kernel.*?^}}", ptx, re.S | re.M))
        assert own, name
        assert [x for x in instructions if not re.search(x, own)] == [], name
        assert ".local" not in own, f"{name} spills an array"
        assert not re.search(FAST_MATH, own) or name == "segments", name  # exp has its own steps
        assert not (name == "sorted" and re.search(ADD, own))


@needs_nvcc
@pytest.mark.sweep
def test_nvcc_compiles_gradients_and_masks(rng):
    module = tvm.IRModule()
    for number, (call, shapes) in enumerate(CASES.values()):
        arrays = [np.ones(shape) for shape in shapes]
        weights = np.ones(call(takeput, *arrays).shape)
        gradient = relax.transform.FuseTIR()(differentiated(call, arrays, weights))
        for name, func in gradient.functions_items():
            if isinstance(func, tirx.PrimFunc):
                module[f"{name.name_hint}_{number}"] = func.with_attr(
                    "global_symbol", f"{name.name_hint}_{number}"
                )
    assert "atom" in ptx_of(tirx.build(schedules.apply(module, cuda()), cuda(), PIPELINE), "sm_80")

    def model(ops, a, mask):
        return ops.index(relax.op.nn.softmax(relax.op.matmul(a, a)), mask)

    assert "mask_positions" in ptx_of(
        relay_ops.build(graph(model, [A, A > 0]), cuda("sm_90")).mod, "sm_90"
    )


@pytest.mark.parametrize(("rows", "width"), [(1000, "int32"), (2**26, "int64")])
@pytest.mark.quick
def test_offsets_are_32_bit_only_where_they_fit(rows, width):
    table = np.broadcast_to(np.float32(0), (rows, 64))
    func = schedules.cuda.schedule(prim_func(lambda o, *x: o.take(*x, 0), [table, I]))
    reads = [x for x in collect(func.body, tvm.ir.TensorLoad) if x.source.name == "x0"]
    assert {
        str(x.indices[0].ty.dtype) for x in reads if not isinstance(x.indices[0], tirx.IntImm)
    } == {width}


def test_an_array_past_32_bit_offsets(monkeypatch):
    backends.use("cuda-scrambled", monkeypatch)
    table = np.zeros((2_200_000, 1008), np.int8)
    takeput.index_copy(table, 0, [-1], np.full((1, 1008), 7, np.int8), out=table)
    assert (takeput.take(table, [2_199_999], 0) == 7).all()
    assert (table[-1] == 7).all()


def test_plain_tvm_refuses_a_check_that_it_cannot_report():
    with pytest.raises(ValueError, match=r"compile with relay_ops\.build"):
        tvm.compile(graph(lambda o, *x: o.take(*x, 0, "raise"), [A, I]), cuda())


@pytest.mark.skipif(tvm.cuda().exist, reason="this machine has a GPU")
def test_no_gpu_is_a_clear_error(tmp_path):
    model = takeput.compile(graph(lambda o, *x: o.take(*x, 0), [A, I]), "cuda")
    model.save(tmp_path / "model.so")
    for attempt in (lambda: model(A, I), lambda: takeput.load(tmp_path / "model.so")):
        with pytest.raises(RuntimeError, match="there is no GPU"):
            attempt()


@pytest.mark.sweep
def test_the_kit_runs_without_the_compiler_and_can_fail(tmp_path):
    folder, command = tmp_path / "kit", ("-m", "benchmarks.check_kernels", "--scale", "0.001")
    export.export(folder, schedules.resolve_target("llvm"), shapes=["default"])
    answers = torch.load(folder / kit.ANSWERS)
    answers["take, skip"][0] += 1
    torch.save(answers, folder / kit.ANSWERS)
    command += ("--shapes", "default", "--seconds")
    result = python(*command, "0", cwd=folder, PYTHONPATH="")
    outcomes = dict(re.findall(r"^\| (.+?) \| (right|WRONG)", result.stdout, re.M))
    assert [name for name, x in outcomes.items() if x != "right"] == ["take"], result.stderr
    assert (len(outcomes), result.returncode) == (len(gpu_cases.CALLS) + 3 + len(JOBS), 1)
    python(*command, "0.01", "--only", "R1", cwd=folder, PYTHONPATH="")
    assert re.search(r"R1 \| right \| .*s \| \d+%", (folder / "table.md").read_text())


@sample
def test_the_kit_on_the_stand_in(gpus, tmp_path, monkeypatch):
    export.export(tmp_path, cuda("sm_90"), jobs=[])
    monkeypatch.setattr(runtime, "kernels", kit.KitKernels(tmp_path))
    for name, check in check_kernels.checks(tmp_path, "cuda:0").items():
        if name not in check_kernels.TRAINING:  # PyTorch's backward engine needs a real GPU
            check()


@pytest.mark.sweep
def test_the_kit_builds_for_a_gpu_and_is_small(tmp_path):
    result = python("-m", "benchmarks.export", tmp_path / "kit", timeout=1200)
    assert result.returncode == 0, result.stderr
    files = [x for x in (tmp_path / "kit").rglob("*") if x.is_file()]
    cubins, libraries = (list((tmp_path / "kit/kernels").glob(x)) for x in ("*.cubin.gz", "*.so"))
    assert len(cubins) > len(libraries) / 2 > 10
    assert all(gzip.decompress(x.read_bytes()).startswith(b"\x7fELF") for x in cubins)
    assert sum(x.stat().st_size for x in files) < 60e6


def test_pytorchs_nvidia_wheels_alone_compile_exactly(monkeypatch, tmp_path):
    """They lack libcu++. A toolkit's headers, or TVM's options, must not be needed either."""
    if not (wheels := [x for x in cuda_folders() if x.name == "cu13"]):
        pytest.skip("the cuda extra is not installed")
    (tmp_path / "include").mkdir()
    (tmp_path / "lib").symlink_to(wheels[0] / "lib")
    for header in (wheels[0] / "include").glob("*.h*"):
        (tmp_path / "include" / header.name).symlink_to(header)
    monkeypatch.setattr(_nvrtc, "cuda_folders", lambda: [tmp_path])
    monkeypatch.setattr(_nvrtc, "_installation", _nvrtc._installation.__wrapped__)
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("TVM_CUDA_COMPILE_MODE", raising=False)
    func = prim_func(
        lambda o, a, i: o.index_reduce(o.index_fill(a, 0, i, -np.inf), 0, i, a, "mean", False),
        [BRAIN_FLOATS[:4], I],
    )
    source = source_of(tirx.build(schedules.apply(func, cuda()), cuda(), PIPELINE))
    environment = dict(os.environ)
    assert compile_cuda(source, cuda("sm_86")).startswith(b"\x7fELF")
    ptx = compile_cuda(source, cuda("sm_90"), portable=True).decode()
    assert ".version 9.0\n.target sm_90\n" in ptx
    assert "div.rn.f32" in ptx
    assert not re.search(FAST_MATH, ptx)
    assert os.environ == environment
    with pytest.raises(RuntimeError, match=r"(?s)NVRTC failed.*nonsense"):
        compile_cuda("nonsense;", cuda())
    (tmp_path / "include/cuda_fp16.h").unlink()
    with pytest.raises(OSError, match=r"headers are missing.*\[cuda\]"):
        compile_cuda(source, cuda())


@pytest.mark.parametrize(
    ("missing", "message"),
    [("libcuda.so.1", "driver is not installed.*libcuda.so.1"), ("libcudart.so.13", r"\[cuda\]")],
)
@pytest.mark.quick
def test_a_missing_library_is_named(monkeypatch, missing, message):
    def load(name):
        if name == missing:
            raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(_cuda, "ctypes", SimpleNamespace(CDLL=load))
    monkeypatch.setattr(_cuda, "cuda_folders", list)
    monkeypatch.setattr(gpu, "cuda_runtime", _cuda.cuda_runtime.__wrapped__)
    with pytest.raises(RuntimeError, match=f"no GPU.*{message}") as caught:
        gpu.architecture("cuda:0")
    assert missing in str(caught.value)


@sample
def test_tvms_runtime_loads_with_the_extras_libcudart():
    """The driver here is an empty library, so CUDA's real runtime finds it too old."""
    if not any(x.name == "cu13" for x in cuda_folders()) or tvm.cuda().exist:
        pytest.skip("this needs the cuda extra, and no GPU")
    script = """
import tvm
from tests.standin import builds, driver, exports
names = [x for x in exports._functions if not x.startswith("cuda")]
source = "".join(f'extern "C" int {x}() {{ return 1; }}' for x in names)
builds.load(source, "-Wl,-soname,libcuda.so.1")
from takeput.runtime import gpu
try:
    gpu.architecture("cuda:0")
except RuntimeError as error:
    print(error, bool(tvm.get_global_func("device_api.cuda")))
"""
    assert run_python(script).endswith("cudaErrorInsufficientDriver True\n")
