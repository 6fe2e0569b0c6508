"""Calls from a function's host code to CUDA's runtime, all on the caller's stream.

TVM's own copies use the default stream, and its scratch pool knows nothing of streams.
"""

from contextlib import AbstractContextManager

from tvm import tirx
from tvm.ir import StringImm

from topi.tir import Buffer, Code, Expr, Load, Stmt, collect, equal, i64, rewrite, throw, unsigned

from ..analysis import total_bytes

_DEVICE_TO_HOST = 2  # cudaMemcpyKind
_BLOCK_WORDS = 2  # a block of scratch is its address, then the tensor that owns it or else 0

# Functions of CUDA's runtime, then of takeput/runtime/native/gpu_checks.c, which may be missing.
_FUNCTIONS = (
    *("cudaGetDevice", "cudaGetLastError", "cudaGetErrorName", "cudaMallocAsync", "cudaFreeAsync"),
    *("cudaMemsetAsync", "cudaMemcpyAsync", "cudaStreamSynchronize"),
    *(f"takeput_gpu_{name}" for name in ("mailbox", "inherit", "post", "collect")),
)
# A function's entry holds its address, once that has been looked up, and then its name.
_ENTRIES = "".join(
    f"@entry_{name} = internal global {{ ptr, [{len(name) + 1} x i8] }} "
    f'{{ ptr null, [{len(name) + 1} x i8] c"{name}\\00" }}\n'
    f"define ptr @takeput_entry_{name}() {{\n  ret ptr @entry_{name}\n}}\n"
    for name in _FUNCTIONS
)
# The helpers are LLVM IR, so that an exported function needs no library of ours. TVM has loaded
# libcudart by the time they run, though not into the global namespace. Those that return a status
# give 0, or set TVM's error.
_HELPERS = """
%DLTensor = type { ptr, i32, i32, i32, i32, ptr, ptr, i64 }
@cudart = private constant [16 x i8] c"libcudart.so.13\\00"
@memory_error = private constant [12 x i8] c"MemoryError\\00"
@runtime_error = private constant [13 x i8] c"RuntimeError\\00"
declare ptr @dlopen(ptr, i32)
declare ptr @dlsym(ptr, ptr)
declare ptr @TVMFFIEnvGetStream(i32, i32)
declare ptr @TVMFFIEnvGetDLPackManagedTensorAllocator()
declare i32 @TVMFFIEnvTensorAlloc(ptr, ptr)
declare i32 @TVMFFIObjectDecRef(ptr)
declare i32 @TVMFFIErrorSetRaisedFromCStr(ptr, ptr)

define ptr @takeput_cuda_lookup(ptr %entry, i1 %in_cuda) {
  %known = load atomic ptr, ptr %entry monotonic, align 8
  %is_new = icmp eq ptr %known, null
  br i1 %is_new, label %look, label %done
done:
  ret ptr %known
look:
  %path = select i1 %in_cuda, ptr @cudart, ptr null
  %library = call ptr @dlopen(ptr %path, i32 5)  ; RTLD_LAZY | RTLD_NOLOAD
  %name = getelementptr ptr, ptr %entry, i64 1
  %function = call ptr @dlsym(ptr %library, ptr %name)
  store atomic ptr %function, ptr %entry monotonic, align 8
  ret ptr %function
}

define ptr @takeput_cuda_function(ptr %entry) {
  %function = call ptr @takeput_cuda_lookup(ptr %entry, i1 true)
  ret ptr %function
}

define i64 @takeput_cuda_ask(ptr %entry, i64 %argument) {
  %function = call ptr @takeput_cuda_lookup(ptr %entry, i1 false)
  %is_missing = icmp eq ptr %function, null
  br i1 %is_missing, label %missing, label %found
missing:
  ret i64 0
found:
  %stream = call i64 @takeput_cuda_stream()
  %answer = call i64 %function(i64 %argument, i64 %stream)
  ret i64 %answer
}

define i32 @takeput_cuda_call(ptr %entry, i64 %a, i64 %b, i64 %c, i64 %d, i64 %e) {
  %function = call ptr @takeput_cuda_function(ptr %entry)
  %status = call i32 %function(i64 %a, i64 %b, i64 %c, i64 %d, i64 %e)
  %succeeded = icmp eq i32 %status, 0
  br i1 %succeeded, label %done, label %failed
failed:
  %clear = call ptr @takeput_cuda_function(ptr @entry_cudaGetLastError)
  call i32 %clear()  ; or PyTorch's next launch would report it again
  %describe = call ptr @takeput_cuda_function(ptr @entry_cudaGetErrorName)
  %message = call ptr %describe(i32 %status)
  %no_memory = icmp eq i32 %status, 2
  %kind = select i1 %no_memory, ptr @memory_error, ptr @runtime_error
  call i32 @TVMFFIErrorSetRaisedFromCStr(ptr %kind, ptr %message)
  br label %done
done:
  ret i32 %status
}

define i32 @takeput_cuda_device() {
  %device = alloca i32
  store i32 0, ptr %device
  %function = call ptr @takeput_cuda_function(ptr @entry_cudaGetDevice)
  call i32 %function(ptr %device)
  %number = load i32, ptr %device
  ret i32 %number
}

define i64 @takeput_cuda_stream() {
  %device = call i32 @takeput_cuda_device()
  %stream = call ptr @TVMFFIEnvGetStream(i32 2, i32 %device)
  %handle = ptrtoint ptr %stream to i64
  ret i64 %handle
}

define i32 @takeput_cuda_allocate(ptr %block, i64 %bytes) {
  %length = alloca i64
  %prototype = alloca %DLTensor
  %allocator = call ptr @TVMFFIEnvGetDLPackManagedTensorAllocator()
  %has_none = icmp eq ptr %allocator, null
  br i1 %has_none, label %from_cuda, label %from_caller
from_cuda:
  %place = ptrtoint ptr %block to i64
  %stream = call i64 @takeput_cuda_stream()
  %status = call i32 @takeput_cuda_call(
      ptr @entry_cudaMallocAsync, i64 %place, i64 %bytes, i64 %stream, i64 0, i64 0)
  ret i32 %status
from_caller:
  store i64 %bytes, ptr %length
  %device = call i32 @takeput_cuda_device()
  ; A vector of uint8 on a GPU.
  %placed = insertvalue %DLTensor
      { ptr null, i32 2, i32 0, i32 1, i32 67585, ptr null, ptr null, i64 0 }, i32 %device, 2
  %shaped = insertvalue %DLTensor %placed, ptr %length, 5
  store %DLTensor %shaped, ptr %prototype
  %owner = getelementptr i64, ptr %block, i64 1
  %refusal = call i32 @TVMFFIEnvTensorAlloc(ptr %prototype, ptr %owner)
  %refused = icmp ne i32 %refusal, 0
  br i1 %refused, label %done, label %allocated
allocated:
  %tensor = load ptr, ptr %owner
  %past_header = getelementptr i8, ptr %tensor, i64 24
  %data = load i64, ptr %past_header
  store i64 %data, ptr %block
  br label %done
done:
  ret i32 %refusal
}

define i32 @takeput_cuda_free(ptr %block) {
  %data = load i64, ptr %block
  %owner = getelementptr i64, ptr %block, i64 1
  %tensor = load ptr, ptr %owner
  store [2 x i64] zeroinitializer, ptr %block
  %is_empty = icmp eq i64 %data, 0
  %from_cuda = icmp eq ptr %tensor, null
  br i1 %is_empty, label %done, label %in_use
in_use:
  br i1 %from_cuda, label %to_cuda, label %to_caller
to_cuda:
  %stream = call i64 @takeput_cuda_stream()
  %free = call ptr @takeput_cuda_function(ptr @entry_cudaFreeAsync)
  call i32 %free(i64 %data, i64 %stream)
  br label %done
to_caller:
  call i32 @TVMFFIObjectDecRef(ptr %tensor)
  br label %done
done:
  ret i32 0
}

define i64 @takeput_cuda_address(ptr %pointer) {
  %address = ptrtoint ptr %pointer to i64
  ret i64 %address
}
"""


def helpers(code: Code) -> AbstractContextManager[None]:
    """Returns the scope in which this module's functions can be used."""
    return code.attribute("pragma_import_llvm", StringImm(_HELPERS + _ENTRIES))


def address_of(pointer: Expr) -> Expr:
    return tirx.call_pure_extern("int64", "takeput_cuda_address", pointer)


def pointer_to(address: Expr) -> Expr:
    return tirx.reinterpret("handle", unsigned(address))


def fill_bytes(code: Code, buffer: Buffer, byte: int) -> None:
    _call(code, "cudaMemsetAsync", _start(buffer[0]), i64(byte), total_bytes(buffer))


def download(code: Code, source: Buffer, target: Buffer) -> None:
    """Starts a copy from the device to `target` on the host. It is complete after a `wait`."""
    ends = _start(target[0]), _start(source[0])
    _call(code, "cudaMemcpyAsync", *ends, total_bytes(target), i64(_DEVICE_TO_HOST))


def wait(code: Code) -> None:
    _call(code, "cudaStreamSynchronize")


def ask_runtime(code: Code, name: str, argument: Expr) -> Expr:
    """Calls a function of `gpu_checks.c`. Returns its result, or 0 if our runtime is not loaded."""
    entry = _entry(f"takeput_gpu_{name}")
    answer = code.let(name, tirx.call_extern("int64", "takeput_cuda_ask", entry, argument))
    with code.when(answer < 0):
        code.evaluate(throw())
    return answer


def _entry(name: str) -> Expr:
    return tirx.call_extern("handle", f"takeput_entry_{name}")


def _start(load: Load) -> Expr:
    return address_of(tirx.address_of(load))


def _call(code: Code, name: str, *arguments: Expr) -> None:
    """Call a function whose last parameter is the stream, and raise if it fails."""
    given = [*arguments, tirx.call_extern("int64", "takeput_cuda_stream")]
    padded = given + [i64(0)] * (5 - len(given))
    with code.when(tirx.call_extern("int32", "takeput_cuda_call", _entry(name), *padded) != 0):
        code.evaluate(throw())


def with_stream_ordered_scratch(body: Stmt) -> Stmt:
    """Returns `body` with its device arrays allocated and freed on the caller's stream.

    They come from the caller's allocator where it lends one to TVM, as PyTorch does.
    """
    arrays = [x.buffer for x in collect(body, tirx.AllocBuffer) if _is_global(x)]
    if not arrays:
        return body
    outer = Code()
    blocks = outer.array("blocks", _BLOCK_WORDS * len(arrays), "int64")
    with outer.loop("word", _BLOCK_WORDS * len(arrays)) as word:
        outer.store(blocks, word, i64(0))

    def block_of(buffer: Buffer) -> Load:
        return blocks[_BLOCK_WORDS * next(k for k, x in enumerate(arrays) if x.same_as(buffer))]

    def free(code: Code, block: Load) -> None:
        code.evaluate(tirx.call_extern("int32", "takeput_cuda_free", tirx.address_of(block)))

    def allocate(code: Code, buffer: Buffer) -> None:
        block, size = block_of(buffer), code.let("bytes", total_bytes(buffer))
        status = tirx.call_extern("int32", "takeput_cuda_allocate", tirx.address_of(block), size)
        with code.when(size > 0), code.when(status != 0):
            code.evaluate(throw())
        code.emit(tirx.DeclBuffer(buffer, data=pointer_to(block)))

    def allocate_and_free(sequence: tirx.SeqStmt) -> Stmt:
        code = Code()
        for statement in sequence.seq:
            allocate(code, statement.buffer) if _is_global(statement) else code.emit(statement)
        for allocation in filter(_is_global, sequence.seq):
            free(code, block_of(allocation.buffer))
        return code.result()

    def free_before_throwing(statement: tirx.Evaluate) -> Stmt:
        if not equal(statement.value, throw()):
            return statement
        code = Code()
        with code.loop("array", len(arrays)) as number:
            free(code, blocks[_BLOCK_WORDS * number])
        code.emit(statement)
        return code.result()

    body = rewrite(body, tirx.SeqStmt, allocate_and_free)
    outer.emit(rewrite(body, tirx.Evaluate, free_before_throwing))
    return outer.result()


def _is_global(statement: tirx.Stmt) -> bool:
    is_array = isinstance(statement, tirx.AllocBuffer)
    return is_array and statement.buffer.ty.storage_scope == "global"
