"""The two kinds of array, behind the few things that a kernel launch needs of them."""

import math
import sys
from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import tvm_ffi

from ._outputs import RECYCLED_BYTES, recycled

Array: TypeAlias = Any  # a NumPy array or a PyTorch tensor


class NumpyHolder:
    type: Any = np.ndarray
    name = "NumPy array"

    # All that decides which kernel takes an array, and how.
    signature: Callable[[Array], Hashable] = attrgetter(
        "__class__", "shape", "strides", "dtype", "flags.num"
    )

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
        kind = like.dtype if dtype == self.dtype_name(like) else np.dtype(dtype)
        size = math.prod(shape) * kind.itemsize
        if size >= RECYCLED_BYTES:
            return partial(recycled, size, shape, kind)
        return partial(np.empty, shape, kind)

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
        recording = self.torch.is_grad_enabled

        def signature(x: Array) -> Hashable:
            dtype = x.dtype
            if dtype.is_floating_point or dtype.is_complex:
                state = (
                    x.is_neg(),
                    dtype.is_complex and x.is_conj(),
                    x.requires_grad and recording(),
                )
                return x.shape, x.stride(), dtype, x.is_cpu or x.device, state
            return x.shape, x.stride(), dtype, x.is_cpu or x.device

        self.signature = signature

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
        torch, kind = self.torch, getattr(self.torch, dtype)
        size = math.prod(shape) * kind.itemsize
        if size >= RECYCLED_BYTES and like.is_cpu:
            # Detached, it is no view as far as autograd is concerned.
            memory = partial(recycled, size, (size,), np.dtype(np.uint8))
            return lambda: torch.from_numpy(memory()).view(kind).view(tuple(shape)).detach()
        lengths: Any = shape or [()]  # separate lengths parse faster than a tuple
        return partial(torch.empty(0, dtype=kind, device=like.device).new_empty, *lengths)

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
SIGNATURES = {np.ndarray: NUMPY.signature}


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


@cache
def torch_holder() -> TorchHolder:
    holder = TorchHolder()
    SIGNATURES.update(dict.fromkeys((holder.type, holder.torch.nn.Parameter), holder.signature))
    return holder


def holder_of(array: object) -> Holder:
    return NUMPY if type(array) is np.ndarray or not is_tensor(array) else torch_holder()
