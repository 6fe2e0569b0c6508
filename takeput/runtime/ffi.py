"""TVM's runtime, through its C interface.

Importing `tvm_ffi` would import PyTorch wherever it is installed, and `tvm` loads the compiler.
Both share these libraries with us, so either can be imported before or after.
"""

import builtins
import ctypes
from collections.abc import Sequence
from ctypes import c_int32, c_int64, c_uint32, c_void_p
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

__all__ = [
    "ARRAY",
    "SHAPE",
    "TENSOR",
    "DLTensor",
    "Object",
    "Plain",
    "capsule_pointer",
    "check",
    "core",
    "data_type",
    "global_function",
    "new_function",
    "package_folder",
    "pending_error",
    "set_global_function",
    "tvm_library",
]

# TVMFFITypeIndex
_NONE, _INT, _BOOL, _FLOAT, _POINTER = range(5)
_DATA_TYPE, _DEVICE, _TENSOR_POINTER, _C_STRING, _SMALL_STRING = 5, 6, 7, 8, 11
_FIRST_OBJECT, _STRING, SHAPE, TENSOR, ARRAY = 64, 65, 69, 70, 71
_HEADER_BYTES = 24  # TVMFFIObject
_TYPE_CODES = {
    "int": 0,
    "uint": 1,
    "float": 2,
    "bfloat": 4,
    "complex": 5,
    "bool": 6,
    "float8_e8m0fnu": 14,
}
_SIZELESS_NAMES = "bool", "float8_e8m0fnu"  # 8-bit types whose names do not end in a bit count


class DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("dtype", c_uint32),
        ("shape", ctypes.POINTER(c_int64)),
        ("strides", ctypes.POINTER(c_int64)),
        ("byte_offset", c_int64),
    )

    @property
    def dtype_name(self) -> str:
        kind = next(name for name, code in _TYPE_CODES.items() if code == self.dtype & 0xFF)
        return kind if kind in _SIZELESS_NAMES else f"{kind}{self.dtype >> 8 & 0xFF}"


class _Value(ctypes.Structure):  # TVMFFIAny
    _fields_ = (("type", c_int32), ("length", c_uint32), ("bits", c_int64))


class _ByteArray(ctypes.Structure):  # TVMFFIByteArray, and the contents of a Shape
    _fields_ = (("data", c_void_p), ("size", ctypes.c_size_t))

    def text(self) -> str:
        return ctypes.string_at(self.data, self.size).decode(errors="replace")


class Plain(NamedTuple):
    """An argument of one of TVM's own plain types."""

    type: int
    bits: int

    @staticmethod
    def dtype(name: str) -> "Plain":
        return Plain(_DATA_TYPE, data_type(name))

    @staticmethod
    def device(kind: int, number: int) -> "Plain":
        return Plain(_DEVICE, kind | number << 32)


@cache
def data_type(name: str) -> int:
    """A DLDataType of one lane, as its 32 bits."""
    kind = name.rstrip("0123456789")
    return _TYPE_CODES[kind] | int(name.removeprefix(kind) or 8) << 8 | 1 << 16


def python_function(name: str, result: Any, *arguments: Any) -> Any:
    """Returns a function of Python's C API, typed without changing the shared `pythonapi` one."""
    return ctypes.PYFUNCTYPE(result, *arguments)((name, ctypes.pythonapi))


capsule_pointer = python_function(
    "PyCapsule_GetPointer", c_void_p, ctypes.py_object, ctypes.c_char_p
)


def package_folder(name: str) -> Path:
    """Where a package is installed, without importing it."""
    spec = find_spec(name)
    if spec is None or spec.origin is None:
        raise ModuleNotFoundError(f"takeput needs the package {name}")
    return Path(spec.origin).parent


core = ctypes.CDLL(str(package_folder("tvm_ffi") / "lib/libtvm_ffi.so"), ctypes.RTLD_GLOBAL)
core.TVMFFIFunctionCall.argtypes = c_void_p, c_void_p, c_int32, c_void_p
core.TVMFFIObjectIncRef.argtypes = core.TVMFFIObjectDecRef.argtypes = (c_void_p,)


@cache
def tvm_library(name: str) -> ctypes.CDLL:
    mode = ctypes.RTLD_GLOBAL if name == "runtime" else ctypes.RTLD_LOCAL
    return ctypes.CDLL(str(package_folder("tvm") / f"lib/libtvm_{name}.so"), mode)


tvm_library("runtime")


class Object:
    """Owns a reference to one of TVM's objects: a function, a module, a tensor or an array."""

    __slots__ = ("handle",)
    _release = core.TVMFFIObjectDecRef  # module globals may be gone at interpreter exit

    def __init__(self, handle: int) -> None:
        self.handle = handle

    def __del__(self) -> None:
        self._release(self.handle)

    @staticmethod
    def sharing(other: Any) -> "Object":
        """A second reference to an object of the `tvm` package."""
        core.TVMFFIObjectIncRef(other.__chandle__())
        return Object(other.__chandle__())

    @property
    def type(self) -> int:
        return c_int32.from_address(self.handle + 8).value

    def __call__(
        self, *arguments: "Object | DLTensor | Plain | c_void_p | int | str | None"
    ) -> Any:
        kept = [x.encode() if isinstance(x, str) else x for x in arguments]
        values, result = (_Value * len(kept))(*map(_encode, kept)), _Value()  # type: ignore[misc]
        check(core.TVMFFIFunctionCall(self.handle, values, len(kept), ctypes.byref(result)))
        return _decode(result)

    def function(self, name: str) -> "Object":
        """Returns the function `name` of this module, or of a module that it imports."""
        found: Object | None = global_function("ffi.ModuleGetFunction")(self, name, True)
        if found is None:
            raise LookupError(f"the library has no function {name!r}")
        return found

    def tensor(self) -> DLTensor:
        """Returns this tensor's DLTensor, which is valid only while the object lives."""
        return DLTensor.from_address(self.handle + _HEADER_BYTES)

    def items(self) -> Sequence[Any]:
        """Returns the items of an array or a shape."""
        if self.type == SHAPE:
            span = _ByteArray.from_address(self.handle + _HEADER_BYTES)
            return list((c_int64 * span.size).from_address(span.data or 0))
        item = global_function("ffi.ArrayGetItem")
        return [item(self, k) for k in range(global_function("ffi.ArraySize")(self))]


@cache
def global_function(name: str) -> Object:
    text, handle = name.encode(), c_void_p()
    span = _ByteArray(ctypes.cast(ctypes.c_char_p(text), c_void_p), len(text))
    check(core.TVMFFIFunctionGetGlobal(ctypes.byref(span), ctypes.byref(handle)))
    if not handle.value:
        raise LookupError(f"TVM's runtime has no function {name!r}")
    return Object(handle.value)


def new_function(code: Any, context: c_void_p | None = None) -> Object:
    """Wraps a C function of (context, arguments, count, result), which must outlive the wrapper."""
    handle = c_void_p()
    check(core.TVMFFIFunctionCreate(context, code, None, ctypes.byref(handle)))
    return Object(handle.value or 0)


def set_global_function(name: str, function: Object) -> None:
    text = name.encode()
    span = _ByteArray(ctypes.cast(ctypes.c_char_p(text), c_void_p), len(text))
    check(core.TVMFFIFunctionSetGlobal(ctypes.byref(span), c_void_p(function.handle), True))


def check(status: int) -> None:
    if status:
        raise pending_error()


def pending_error() -> Exception:
    """Returns and clears the error that this thread's last TVM call left."""
    handle = c_void_p()
    core.TVMFFIErrorMoveFromRaised(ctypes.byref(handle))
    if not handle.value:
        return RuntimeError("a kernel failed, and TVM gave no reason")
    error = Object(handle.value)
    kind, message = (x.text() for x in (_ByteArray * 2).from_address(error.handle + _HEADER_BYTES))
    if "bad_alloc" in message:
        return MemoryError("no memory for an intermediate result")
    exception: Exception = getattr(builtins, kind, RuntimeError)(message)
    return exception


def _encode(argument: object) -> tuple[int, int, int]:
    if isinstance(argument, DLTensor):
        return _TENSOR_POINTER, 0, ctypes.addressof(argument)
    if isinstance(argument, int):
        return _BOOL if isinstance(argument, bool) else _INT, 0, argument
    if isinstance(argument, Object):
        return argument.type, 0, argument.handle
    if isinstance(argument, Plain):
        return argument.type, 0, argument.bits
    if argument is None:
        return _NONE, 0, 0
    kind = _C_STRING if isinstance(argument, bytes) else _POINTER
    return kind, 0, ctypes.cast(argument, c_void_p).value or 0  # type: ignore[arg-type]


def _decode(value: _Value) -> Any:
    payload = ctypes.addressof(value) + _Value.bits.offset
    if value.type >= _FIRST_OBJECT:
        found = Object(value.bits)
        is_text = value.type == _STRING
        return _ByteArray.from_address(found.handle + _HEADER_BYTES).text() if is_text else found
    if value.type == _SMALL_STRING:
        return ctypes.string_at(payload, value.length).decode()
    if value.type == _FLOAT:
        return ctypes.c_double.from_address(payload).value
    return None if value.type == _NONE else bool(value.bits) if value.type == _BOOL else value.bits
