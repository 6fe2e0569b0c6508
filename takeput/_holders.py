"""The two kinds of array, behind the few things that a kernel launch needs of them."""

import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np
import tvm_ffi

Array: TypeAlias = Any  # a NumPy array or a PyTorch tensor


class NumpyHolder:
    type: Any = np.ndarray
    name = "NumPy array"

    @staticmethod
    def signature(array: Array) -> Hashable:
        """All that decides which kernel takes the array, and how."""
        return array.shape, array.strides, array.dtype, array.flags.num

    def adopt(self, array: Array, beside: Array) -> Array:
        """`array`, of either kind, as this kind and without a copy."""
        return array.numpy() if is_tensor(array) else array

    def device(self, array: Array) -> str:
        return "cpu"

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype.newbyteorder("="))

    def byte_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(array.strides)

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.flags.c_contiguous)

    def is_writable(self, array: Array) -> bool:
        return bool(array.flags.writeable)

    def is_plain(self, array: Array) -> bool:
        """Whether a kernel can read the elements as numbers where they lie."""
        whole = not array.itemsize or not any(step % array.itemsize for step in array.strides)
        return bool(whole and array.dtype.isnative and array.flags.aligned)

    def plain_copy(self, array: Array) -> Array:
        return np.array(array, array.dtype.newbyteorder("="), order="C")

    def address(self, array: Array) -> int:
        return int(array.__array_interface__["data"][0])

    def allocator(self, shape: Sequence[int], dtype: str, like: Array) -> Callable[[], Array]:
        return partial(np.empty, shape, like.dtype if dtype == self.dtype_name(like) else dtype)

    def view_as(self, array: Array, dtype: str) -> Array:
        return array.view(dtype)

    def broadcast(self, array: Array, shape: Sequence[int]) -> Array:
        return array if array.shape == tuple(shape) else np.broadcast_to(array, shape)

    def exporter(self, array: Array) -> Callable[[Array], Any] | None:
        """What a kernel must be given in place of arrays like this one, if anything."""
        if array.dtype.name == "bfloat16":  # DLPack has the type, but NumPy does not export it
            return lambda each: _export_read_only(each.view(np.uint16))
        return None if array.flags.writeable else _export_read_only

    def mark_written(self, array: Array) -> None:
        pass

    def tracks_gradient(self, operands: Sequence[Array], out: Any) -> bool:
        return False


def _export_read_only(array: Array) -> Any:
    return tvm_ffi.from_dlpack(array.__dlpack__(max_version=(1, 0)))


class TorchHolder(NumpyHolder):
    name = "PyTorch tensor"

    def __init__(self) -> None:
        self.torch = sys.modules["torch"]
        self.type = self.torch.Tensor

    @staticmethod
    def signature(array: Array) -> Hashable:
        return (
            array.shape,
            array.stride(),
            array.dtype,
            array.device,
            array.is_conj(),
            array.is_neg(),
        )

    def adopt(self, array: Array, beside: Array) -> Array:
        if is_tensor(array):
            return array
        shareable = (
            NUMPY.is_plain(array) and array.flags.writeable and min(array.strides, default=0) >= 0
        )
        tensor = self.torch.from_numpy(array if shareable else NUMPY.plain_copy(array))
        return tensor.to(beside.device)

    def device(self, array: Array) -> str:
        return str(array.device)

    def dtype_name(self, array: Array) -> str:
        return str(array.dtype).removeprefix("torch.")

    def byte_strides(self, array: Array) -> tuple[int, ...]:
        return tuple(step * array.itemsize for step in array.stride())

    def is_contiguous(self, array: Array) -> bool:
        return bool(array.is_contiguous())

    def is_writable(self, array: Array) -> bool:
        return not (array.is_conj() or array.is_neg())

    def is_plain(self, array: Array) -> bool:
        return self.is_writable(array)

    def plain_copy(self, array: Array) -> Array:
        return array.resolve_conj().resolve_neg()

    def address(self, array: Array) -> int:
        return int(array.data_ptr())

    def allocator(self, shape: Sequence[int], dtype: str, like: Array) -> Callable[[], Array]:
        return partial(
            self.torch.empty, shape, dtype=getattr(self.torch, dtype), device=like.device
        )

    def view_as(self, array: Array, dtype: str) -> Array:
        return array.detach().view(getattr(self.torch, dtype))

    def broadcast(self, array: Array, shape: Sequence[int]) -> Array:
        return array.expand(tuple(shape))

    def exporter(self, array: Array) -> Callable[[Array], Any] | None:
        return None

    def mark_written(self, array: Array) -> None:
        self.torch.autograd.graph.increment_version(array)

    def tracks_gradient(self, operands: Sequence[Array], out: Any) -> bool:
        needed = any(getattr(array, "requires_grad", False) for array in (*operands, out))
        return needed and self.torch.is_grad_enabled()


Holder: TypeAlias = NumpyHolder
NUMPY = NumpyHolder()


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@cache
def torch_holder() -> TorchHolder:
    return TorchHolder()


def holder_of(array: object) -> Holder:
    return NUMPY if type(array) is np.ndarray or not is_tensor(array) else torch_holder()
