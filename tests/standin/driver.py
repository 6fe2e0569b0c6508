"""The calls of CUDA's runtime and driver that TVM and our kernels make."""

import ctypes
import threading
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint
from dataclasses import dataclass, field

from . import kernels
from .errors import Code, CudaError
from .exports import export, lock
from .memory import CAPACITY
from .streams import Gpu, Stream

Address = Handle = c_size_t
Out = POINTER(c_size_t)

_TO_DEVICE, _TO_HOST, _ON_DEVICE, _INFERRED = 1, 2, 3, 4
_NON_BLOCKING = 1
_MAJOR, _MINOR = 75, 76
# Threads in a block, its three extents, shared memory, warp size, registers, multiprocessors, L2.
_ATTRIBUTES = {
    1: 1024,
    2: 1024,
    3: 1024,
    4: 64,
    8: 48 << 10,
    10: 32,
    12: 65536,
    16: 80,
    38: 6 << 20,
}
_ERROR_NAMES = {
    code: ctypes.create_string_buffer(f"cudaError{code.name}".encode()) for code in Code
}


@dataclass
class Launch:
    name: str
    gpu: int
    stream: int
    grid: tuple
    block: tuple
    # Once it has run: the most accesses to memory by one thread, the 32-byte sectors that its warps
    # touched, and the fewest that would hold the same bytes.
    longest_thread: int = 0
    sectors: int = 0
    fewest_sectors: int = 0

    def note(self, counts):
        for name in "longest_thread", "sectors", "fewest_sectors":
            setattr(self, name, getattr(counts, name))


@dataclass
class Log:
    """What the driver was asked to do."""

    counts_sectors: bool = False  # which is slow
    launches: list = field(default_factory=list)
    waits: int = 0  # calls that block the host until the device catches up
    uploads: int = 0
    allocations: int = 0
    contexts: set = field(default_factory=set)  # the GPUs on which CUDA would have made one


class _Thread(threading.local):
    device = 0


class _LaunchConfig(ctypes.Structure):
    _fields_ = ("grid", c_uint * 3), ("block", c_uint * 3), ("shared", c_uint), ("stream", Handle)


GPUS = Gpu(90), Gpu(86)
thread, log = _Thread(), Log()
plugged_in = False
_objects = {}


def handle_of(value):
    _objects[id(value)] = value
    return id(value)


def _object(handle):
    if handle not in _objects:
        raise CudaError(Code.InvalidResourceHandle)
    return _objects[handle]


def stream_of(handle):
    return _object(handle) if handle else GPUS[thread.device].default_stream


def _refuse_if_any_capture():
    """For calls that a graph would not replay. Captures are in global mode, as PyTorch's are."""
    for gpu in GPUS:
        for stream in gpu.streams:
            stream.refuse_if_capturing()


def _owner(address, size):
    for gpu in GPUS:
        if gpu.memory.holds(address, size):
            return gpu
    raise CudaError(Code.InvalidValue)


def free_in_order(address, stream):
    with lock:
        if stream.graph is None:  # a graph keeps what it allocates
            memory = _owner(address, 1).memory
            stream.submit(lambda: memory.free(address))


@export
def cudaGetDeviceCount(count: POINTER(c_int)):
    count[0] = len(GPUS) if plugged_in else 0
    return 0 if plugged_in else Code.NoDevice


@export
def cudaGetDevice(device: POINTER(c_int)):
    device[0] = thread.device


@export
def cudaSetDevice(device: c_int):
    if not 0 <= device < len(GPUS):
        raise CudaError(Code.InvalidDevice)
    thread.device = device
    log.contexts.add(device)


@export
def cudaDeviceGetAttribute(value: POINTER(c_int), attribute: c_int, device: c_int):
    if not 0 <= device < len(GPUS):
        raise CudaError(Code.InvalidDevice)
    major, minor = divmod(GPUS[device].architecture, 10)
    value[0] = (_ATTRIBUTES | {_MAJOR: major, _MINOR: minor})[attribute]


@export
def cudaMemGetInfo(free: Out, total: Out):
    free[0], total[0] = CAPACITY - sum(GPUS[thread.device].memory.sizes.values()), CAPACITY


@export
def cudaMalloc(address: Out, size: c_size_t):
    _refuse_if_any_capture()
    log.allocations += 1
    address[0] = GPUS[thread.device].memory.allocate(size)


@export
def cudaFree(address: Address):
    _refuse_if_any_capture()
    if address:
        gpu = _owner(address, 1)
        log.waits += 1
        for stream in gpu.streams:
            stream.event()()
        gpu.memory.free(address)


@export
def cudaMallocHost(address: Out, size: c_size_t):
    _refuse_if_any_capture()
    address[0] = ctypes.addressof(_objects[handle_of(ctypes.create_string_buffer(size))])


@export
def cudaMallocAsync(address: Out, size: c_size_t, stream: Handle):
    log.allocations += 1
    address[0] = stream_of(stream).gpu.memory.allocate(size)


@export
def cudaFreeAsync(address: Address, stream: Handle):
    if address:
        free_in_order(address, stream_of(stream))


@export
def cudaMemsetAsync(address: Address, value: c_int, size: c_size_t, stream: Handle):
    _owner(address, size)
    stream_of(stream).submit(lambda: ctypes.memset(address, value, size))


@export
def cudaMemcpyAsync(to: Address, source: Address, size: c_size_t, kind: c_int, stream: Handle):
    """Host memory is pageable: an upload is staged at once, and a download may come late."""
    if not size:
        return
    if kind == _INFERRED:
        kind = sum(
            direction * any(gpu.memory.holds(address, 1) for gpu in GPUS)
            for direction, address in ((_TO_DEVICE, to), (_TO_HOST, source))
        )
    on_device = {_TO_DEVICE: [to], _TO_HOST: [source], _ON_DEVICE: [to, source]}[kind]
    first, *_, last = [_owner(address, size).memory for address in on_device * 2]
    if kind == _TO_DEVICE:
        log.uploads += 1
        source = ctypes.string_at(source, size)

    def copy():
        with first.mapped(), last.mapped():
            ctypes.memmove(to, source, size)

    stream_of(stream).submit(copy)


@export
def cudaStreamCreateWithFlags(stream: Out, flags: c_uint):
    stream[0] = handle_of(Stream(GPUS[thread.device], blocking=not flags & _NON_BLOCKING))


@export
def cudaStreamCreate(stream: Out):
    cudaStreamCreateWithFlags(stream, 0)


@export
def cudaStreamDestroy(stream: Handle):
    _object(stream)
    del _objects[stream]  # its work still runs


@export
def cudaStreamSynchronize(stream: Handle):
    log.waits += 1
    stream_of(stream).synchronize()


@export
def cudaEventCreate(event: Out):
    event[0] = handle_of([lambda: None])


@export
def cudaEventCreateWithFlags(event: Out, flags: c_uint):
    cudaEventCreate(event)


@export
def cudaEventSynchronize(event: Handle):
    log.waits += 1
    _object(event)[0]()
    return GPUS[thread.device].fault


@export
def cudaStreamIsCapturing(stream: Handle, status: POINTER(c_int)):
    status[0] = stream_of(stream).graph is not None


@export
def cudaEventRecord(event: Handle, stream: Handle):
    stream_of(stream).refuse_if_capturing(Code.NotSupported)  # CUDA would fork the capture
    _object(event)[0] = stream_of(stream).event()


@export
def cudaStreamWaitEvent(stream: Handle, event: Handle):
    stream_of(stream).submit(_object(event)[0])


@export
def cudaEventDestroy(event: Handle):
    del _objects[event]


@export
def cuModuleLoadData(module: Out, image: c_char_p):
    module[0] = handle_of(kernels.load_module(image, GPUS[thread.device]))


@export
def cuModuleUnload(module: Handle):
    del _objects[module]


@export
def cuModuleGetFunction(kernel: Out, module: Handle, name: c_char_p):
    if name.decode() not in _object(module):
        raise CudaError(Code.SymbolNotFound)
    kernel[0] = handle_of(_object(module)[name.decode()])


@export
def cuLaunchKernelEx(config: POINTER(_LaunchConfig), function: Handle, arguments: Out):
    kernel, handle = _object(function), config[0].stream
    grid, block, stream = tuple(config[0].grid), tuple(config[0].block), stream_of(handle)
    if not kernel.gpu is stream.gpu is GPUS[thread.device]:
        raise CudaError(Code.InvalidResourceHandle)
    run = kernel.bind(grid, block, arguments, log.counts_sectors)
    log.launches.append(launch := Launch(kernel.name, thread.device, handle, grid, block))
    stream.submit(lambda: launch.note(run()))


@export
def cudaGetErrorName(code: c_int):
    return ctypes.addressof(_ERROR_NAMES[code])


@export
def cudaGetErrorString(code: c_int):
    return cudaGetErrorName(code)


@export
def cuGetErrorName(code: c_int, name: Out):
    name[0] = cudaGetErrorName(code)


@export
def cudaPeekAtLastError():
    return GPUS[thread.device].fault


@export
def cudaGetLastError():
    return GPUS[thread.device].fault


# TVM's library links to these too.
for _name in (
    *("cuDeviceGetName", "cuFuncSetAttribute", "cuGetErrorString", "cuTensorMapEncodeTiled"),
    *("cudaEventElapsedTime", "cudaFreeHost"),
    *("cudaGetDeviceProperties", "cudaGraphDestroy", "cudaGraphExecDestroy", "cudaMemcpyPeerAsync"),
    *("cudaStreamBeginCapture", "cudaStreamEndCapture", "cudaGraphInstantiate", "cudaGraphLaunch"),
):

    def _unsupported():
        return Code.NotSupported

    _unsupported.__name__ = _name
    export(_unsupported)
