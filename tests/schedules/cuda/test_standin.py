"""The stand-in GPU behaves as CUDA's documentation says, and catches the faults it is there for."""

import ctypes
import re
from ctypes import byref, c_size_t, c_void_p

import ml_dtypes
import numpy as np
import pytest

import takeput
from schedules.cuda import _atomics, _rules, _scatter
from schedules.machine import cuda_folders, cuda_runtime
from tests import standin
from tests.standin import GPUS, driver, kernels
from tests.standin.errors import Code, CudaError
from tests.support import backends

SOURCE = """
extern "C" __global__ void count(int* x) {
  atomicAdd(x, 1);
  x[1] += 1;
}
extern "C" __global__ void poke(char* x, long offset) {
  *(int*)(x + offset) = 7;
}
extern "C" __global__ void reverse(int* x, long waits) {
  __shared__ int held[64];
  held[threadIdx.x] = threadIdx.x;
  if (waits) __syncthreads();
  x[threadIdx.x] = held[63 - threadIdx.x];
}
extern "C" __global__ void shuffle(int* x) {
  x[threadIdx.x] = __shfl_down_sync(~0u, threadIdx.x, 1);
}
extern "C" __global__ void stride(int* x, long step) {
  x[threadIdx.x * step] = 1;
}
extern "C" __global__ void narrow(float* x) {
  float value = x[threadIdx.x];
  x[threadIdx.x] = half(value) * half(value);
  x[64 + threadIdx.x] = nv_bfloat16(value) * nv_bfloat16(value);
}
"""


@pytest.fixture(autouse=True)
def _plugged_in(monkeypatch):
    standin.plug_in(monkeypatch)


def launch(name, *arguments, blocks=1, threads=1, stream=0, grid=None):
    kernel = kernels.load_module(kernels.image(SOURCE, "ptx", 80)[:-1], GPUS[0])[name]
    values = [ctypes.c_long(x) for x in arguments]
    work = kernel.bind(grid or (blocks, 1, 1), (threads, 1, 1), [*map(ctypes.addressof, values)])
    driver.stream_of(stream).submit(work)


def call(name, *arguments):
    return getattr(cuda_runtime(), name)(*(c_size_t(x) if type(x) is int else x for x in arguments))


def upload(array):
    address = c_void_p()
    assert call("cudaMalloc", byref(address), array.nbytes) == 0
    assert call("cudaMemcpyAsync", address, array.ctypes.data, array.nbytes, 1, 0) == 0
    assert call("cudaStreamSynchronize", 0) == 0
    return address.value


def download(address, count, dtype=np.int32, stream=0):
    array = np.zeros(count, dtype)
    assert call("cudaMemcpyAsync", array.ctypes.data, address, array.nbytes, 2, stream) == 0
    assert call("cudaStreamSynchronize", stream) == 0
    return array


def test_its_numbers_and_signatures_are_those_of_nvidias_headers():
    if not (extra := next((x for x in cuda_folders() if (x / "include/cuda.h").exists()), None)):
        pytest.skip("the cuda extra is not installed")
    types = (extra / "include/driver_types.h").read_text()
    numbers = {name: int(n) for name, n in re.findall(r"^ +(cuda\w+) += +(\d+)\b", types, re.M)}
    assert {code: numbers[f"cudaError{code.name}"] for code in Code} == {x: x.value for x in Code}
    versions = [numbers[f"cudaDevAttrComputeCapability{x}"] for x in ("Major", "Minor")]
    assert versions == [driver._MAJOR, driver._MINOR]
    api = (extra / "include/cuda_runtime_api.h").read_text()
    for name in ("cudaMallocAsync", "cudaFreeAsync", "cudaMemsetAsync", "cudaMemcpyAsync"):
        parameters = re.search(rf"CUDARTAPI {name}\((.*)\);", api)[1].split(",")
        assert len(parameters) == len(getattr(driver, name).__annotations__)
        assert "cudaStream_t" in parameters[-1]


def test_threads_interleave_so_only_an_atomic_counts_them_all():
    x = upload(np.zeros(2, np.int32))
    launch("count", x, blocks=9, threads=64)
    atomic, plain = download(x, 2)
    assert atomic == 576 > plain


def test_barriers_and_shuffles():
    x, backwards = upload(np.zeros(64, np.int32)), list(range(63, -1, -1))
    for waits in (1, 0):
        launch("reverse", x, waits, threads=64)
        assert (download(x, 64).tolist() == backwards) == waits
    launch("shuffle", x, threads=64)
    assert download(x, 64).tolist() == [k + (k % 32 < 31) for k in range(64)]


@pytest.mark.parametrize(("step", "sectors"), [(1, 8), (2, 16), (8, 64)])
def test_it_counts_the_sectors_that_warps_touch(step, sectors):
    kernel = kernels.load_module(kernels.image(SOURCE, "ptx", 80)[:-1], GPUS[0])["stride"]
    values = [ctypes.c_long(x) for x in (upload(np.zeros(512, np.int32)), step)]
    work = kernel.bind((1, 1, 1), (64, 1, 1), [*map(ctypes.addressof, values)], True)
    with GPUS[0].memory.mapped():
        counts = work()
    assert (counts.sectors, counts.fewest_sectors) == (sectors, 8)


def test_16_bit_floats_round_as_numpys_do(rng):
    values = rng.normal(size=128).astype(np.float32)
    launch("narrow", x := upload(values), threads=64)
    squares = [values[:64].astype(kind) ** 2 for kind in (np.float16, ml_dtypes.bfloat16)]
    assert download(x, 128, np.float32).tolist() == [float(v) for part in squares for v in part]


@pytest.mark.parametrize(
    ("offset", "error"),
    [(8, 0), (12, Code.IllegalAddress), (-4, Code.IllegalAddress), (2, Code.MisalignedAddress)],
)
def test_a_stray_access_fails_every_later_wait(offset, error):
    launch("poke", upload(np.zeros(3, np.int32)), offset)
    assert [call("cudaStreamSynchronize", 0) for _ in range(2)] == [error, error]


def test_the_host_cannot_touch_device_memory():
    address = upload(np.zeros(3, np.int32))
    with open("/proc/self/maps") as maps:
        ranges = (re.match(r"(\w+)-(\w+) (\S+)", line).groups() for line in maps)
        assert [x for lo, hi, x in ranges if int(lo, 16) <= address < int(hi, 16)] == ["---p"]


def test_only_a_wait_or_an_event_orders_two_streams():
    x, (one, other) = upload(np.zeros(1, np.int32)), (standin.side_stream() for _ in range(2))
    launch("poke", x, 0, stream=one)
    assert download(x, 1) == download(x, 1, stream=other) == 0
    call("cudaEventCreate", byref(event := c_void_p()))
    call("cudaEventRecord", event, one)
    call("cudaStreamWaitEvent", other, event)
    assert download(x, 1, stream=other) == 7


def test_memory_freed_on_one_stream_is_gone_for_another():
    one, other = standin.side_stream(), standin.side_stream()
    call("cudaMallocAsync", byref(x := c_void_p()), 4, one)
    launch("poke", x.value, 0, stream=other)
    call("cudaFreeAsync", x, one)
    assert [call("cudaStreamSynchronize", s) for s in (one, other)] == [0, Code.IllegalAddress]


def test_captured_work_runs_only_when_it_is_replayed():
    x, stream = upload(np.zeros(2, np.int32)), standin.side_stream()
    with standin.capturing(stream) as replay:
        launch("count", x, stream=stream)
    assert download(x, 1, stream=stream) == 0
    replay(), replay()
    assert download(x, 1) == 2


@pytest.mark.parametrize("name", ["cudaStreamSynchronize", "cudaMalloc", "cudaFree"])
def test_what_a_graph_would_not_replay_spoils_the_capture(name):
    x, stream = upload(np.zeros(1)), standin.side_stream()
    arguments = {"cudaMalloc": (byref(c_void_p()), 4), "cudaFree": (x,)}.get(name, (stream,))
    with pytest.raises(CudaError, match="StreamCaptureInvalidated"), standin.capturing(stream):
        assert call(name, *arguments) == Code.StreamCaptureUnsupported


def test_limits_of_grids_and_of_compiled_code():
    for grid in (0, 1, 1), (1, 65536, 1):
        with pytest.raises(CudaError, match="InvalidValue"):
            launch("count", 0, grid=grid)
    for form, architecture, gpu in ("cubin", 86, 0), ("cubin", 90, 1), ("ptx", 90, 1):
        with pytest.raises(CudaError, match="NoKernelImageForDevice"):
            kernels.load_module(kernels.image("", form, architecture), GPUS[gpu])


def test_it_catches_a_race_planted_in_our_kernels(monkeypatch):
    def count():
        return takeput.put_(np.zeros(1), np.zeros(12, int), 1, True, "clip").item()

    def without_atomics(code, combiner, target, value):
        code.store(target.source, list(target.indices), target + value)

    backends.use("cuda-scrambled", monkeypatch)
    assert count() == 12
    backends.use("cuda-scrambled", monkeypatch, variant="racing")
    monkeypatch.setattr(_atomics, "apply", without_atomics)
    assert count() < 12


def test_it_catches_a_write_that_depends_on_the_order_of_threads(monkeypatch):
    def without_claims(device, step):
        _scatter._plain(device, step.stage, (), step.stage.guard)
        return "planted"

    backends.use("cuda-scrambled", monkeypatch, variant="unclaimed")
    monkeypatch.setattr(_rules, "IN_ORDER", [without_claims])
    assert takeput.put_(np.zeros(1), [0] * 4, np.arange(4.0)).item() != 3
