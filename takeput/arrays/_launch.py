"""One checked call on arrays: its kernel's key, its launch, and a recipe for calls like it."""

import ctypes
import math
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from operator import mul
from typing import Any

from topi.spec import NUMBER_TYPES, Call, Nests, Read, Role, Tensor, Write, warn_unchecked
from topi.spec.expressions import Region

from .. import runtime
from ..runtime import Kernel, Key, Layout, Scalar, ffi, gpu, short_path
from ._holders import NUMPY, Array, Holder
from ._numbers import ARITHMETIC_TYPES, item_bytes, pack_as_it_is, packer

_WIDEST_WORD = 8
_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
_EMPTY_TENSOR_DATA = ctypes.c_int64()  # where an empty tensor points


class Launch:
    """The launch of one checked call.

    A plan that only moves elements runs on integer words, whatever the data's type.
    """

    def __init__(
        self,
        holder: Holder[Any],
        call: Call,
        out: Array | None,
        in_place: bool,
        deterministic: bool,
    ) -> None:
        self.holder, self.call, self.out = holder, call, out
        self.in_place, self.deterministic = in_place, deterministic
        self.operands = call.with_operands({})
        self.roles = call.operator.roles_of(len(self.operands))
        self.data, self.dtype, self.words = self.operands[0], call.operands[0].dtype, 1
        self.device = holder.device(self.data)
        self.kernel_dtype = self.dtype
        if call.plan.only_moves:
            moved = [x for x, role in zip(self.operands, self.roles) if role.has_data_type]  # noqa: B905
            offsets = [n for x in (*moved, out) if self._is_array(x) for n in self._offsets(x)]
            word = math.gcd(_WIDEST_WORD, self.data.itemsize, *offsets)
            self.kernel_dtype, self.words = f"int{8 * word}", self.data.itemsize // word
        self.result_dtype = call.plan.results[0].dtype
        has_own_type = self.result_dtype != self.dtype
        self.kernel_result_dtype = self.result_dtype if has_own_type else self.kernel_dtype
        self.in_fortran_order = self._wants_fortran_order()

    def takes(self, value: Any) -> bool:
        """Whether an operand of the data's type is stored as the kernel expects."""
        if value is None or self._is_array(value):
            return value is None or value.dtype == self.data.dtype
        return self.words == 1 and (self.holder is not NUMPY or self.data.dtype.isnative)

    def run(self, given_attributes: tuple[Any, ...]) -> Any:
        holder, plan, out = self.holder, self.call.plan, self.out
        result_dtype, result_type = self.result_dtype, self.kernel_result_dtype
        new_small, new_any = holder.allocators(result_dtype, self.data)
        new_any = partial(_transposed, new_any) if self.in_fortran_order else new_any
        itemsize = self.data.itemsize if result_dtype == self.dtype else item_bytes(result_dtype)
        new = partial(_new_result, self.call.operator.name, self.device, itemsize, new_any)
        results = [new(x.shape) for x in plan.results] if out is None else [out]
        if not itemsize:  # elements of no size, such as `V0`
            return results[0]
        key = self.key()
        kernel = runtime.kernels.get(key)
        number_type = result_dtype if Role.FILL in self.roles else self.dtype
        pack = packer(number_type, plan.only_moves) if number_type in ARITHMETIC_TYPES else None
        pack = pack_as_it_is if Role.OPERAND_LIST in self.roles else pack
        arguments = [
            self._argument(x, kind, role, pack)
            for x, kind, role in zip(self.operands, key.operands, self.roles, strict=True)
            if kind is not None
        ]
        lent = [self._lend(x, result_type, self.words) for x in results if not self.in_place]
        if self.in_fortran_order:  # the kernel expects strides even if the result is C-contiguous
            lent[0].strides = _fortran_steps(results[0].shape, self.words)
        is_unchecked = self.call.attributes.get("mode") == "fast"
        warn = partial(warn_unchecked, self.call.operator.name) if is_unchecked else None
        on_gpu = partial(_enter_gpu, self.device) if self.device != "cpu" else None
        numbers = self._numbers(key, kernel, itemsize, result_type)
        recipe = short_path.Recipe(
            numbers, new_small, new, pack, warn and partial(warn, 3), on_gpu, kernel
        )
        call = self.call.operator, tuple(self.operands), given_attributes, out, self.deterministic
        short_path.remember(runtime.kernels.recipes, recipe, *call)
        if warn:
            warn(5)
        with on_gpu() if on_gpu else ExitStack():
            kernel.run(*arguments, *lent)
        if out is not None:
            holder.mark_written(out)
        return results[0] if len(results) == 1 else tuple(results)

    def key(self) -> Key:
        call, kernels = self.call, runtime.kernels
        target = kernels.target(self.device)
        out = None
        if self.in_fortran_order:
            free = (None,) * len(call.plan.results[0].shape)
            out = Layout(self.kernel_result_dtype, free, (self.words, *free[1:]))
        elif self.out is not None and not self.in_place:
            out = self._layout(self.out, self.kernel_result_dtype, Role.DATA)
        return Key(
            call.operator.name,
            tuple(call.attributes.values()),
            tuple(map(self._kind, call.operands, self.roles)),
            out,
            self.in_place,
            self.words,
            target,
            # A CPU's kernels always are deterministic.
            target != "cpu" and bool(self.deterministic or gpu.wants_determinism()),
            kernels.thresholds,
        )

    def _kind(self, operand: Any, role: Role) -> Layout | Scalar | None:
        if isinstance(operand, Tensor):
            dtype = self.kernel_dtype if role.has_data_type else operand.dtype
            layout, plan = self._layout(operand.value, dtype, role), self.call.plan
            if isinstance(plan, Region):
                return layout._replace(shape=tuple(plan.fixed_lengths(operand)))
            return layout
        if operand is None:
            return None
        if role is Role.OPERAND_LIST:
            return Scalar(NUMBER_TYPES[type(operand)])
        if role is Role.FILL:
            return Scalar(self.result_dtype)
        return Scalar(self.kernel_dtype if role.has_data_type else "int64")

    def _layout(self, array: Any, dtype: str, role: Role) -> Layout:
        # An axis can broadcast only if the kernel is compiled for a length of 1 there.
        broadcasts = self.call.check.broadcasts
        shape = [1 if length == 1 and broadcasts else None for length in array.shape]
        if role is Role.POINTS:
            shape[-1] = array.shape[-1]
        steps = self._steps(array, array.itemsize // (self.words if role.has_data_type else 1))
        if steps is None:
            return Layout(dtype, tuple(shape))
        # A broadcast axis, or a unit stride on the first or last axis, changes the loops. So those
        # strides are part of the key.
        dense = self.words if role.has_data_type else 1
        ends = (0, array.ndim - 1)
        strides = tuple(
            step if length > 1 and (not step or (step == dense and axis in ends)) else None
            for axis, (length, step) in enumerate(zip(array.shape, steps, strict=True))
        )
        return Layout(dtype, tuple(shape), strides)

    def _wants_fortran_order(self) -> bool:
        """Whether a new result is in Fortran order: as in NumPy, when all the operands are.

        A tensor's result is always contiguous, as PyTorch's tracers have been told.
        """
        plan = self.call.plan
        if self.holder is not NUMPY or self.out is not None:
            return False
        if isinstance(plan, Nests) and plan.program.lines[-1].is_pointwise:
            given = [
                x.value
                for name, x in plan.operands.items()
                if isinstance(x, Tensor) and "." not in name
            ]
            ranks = [x.ndim for x in given]
        elif isinstance(plan, Read | Write):
            given, ranks = self.operands, [self.data.ndim]
        else:
            return False
        arrays = [x for x in given if self._is_array(x) and x.ndim > 1]
        if (rank := len(plan.results[0].shape)) < 2 or rank not in ranks:
            return False
        return all(
            not self.holder.is_contiguous(x) and x.size and self._offsets(x)[1] == x.itemsize
            for x in arrays
        )

    def _steps(self, array: Any, unit: int) -> list[int] | None:
        """Returns the strides in units of `unit` bytes, or None for a contiguous or empty array."""
        if not all(array.shape) or self.holder.is_contiguous(array):
            return None
        return [stride // unit for stride in self._offsets(array)[1:]]

    def _offsets(self, array: Any) -> list[int]:
        """Returns the address and then the byte strides, with 0 for an axis of length 1."""
        pairs = zip(self.holder.byte_strides(array), array.shape, strict=True)
        return [self.holder.address(array), *(step * (length > 1) for step, length in pairs)]

    def _argument(
        self, operand: Any, kind: Layout | Scalar, role: Role, pack: Callable[[float], bytes] | None
    ) -> ffi.DLTensor | int:
        if isinstance(kind, Layout):
            return self._lend(operand, kind.dtype, self.words if role.has_data_type else 1)
        if pack and role.holds_elements:
            return int.from_bytes(pack(operand), "little", signed=True)
        return int(operand)

    def _lend(self, array: Any, dtype: str, words: int) -> ffi.DLTensor:
        shape = [*array.shape, words]
        steps = self._steps(array, array.itemsize // words)
        lengths = ctypes.c_int64 * len(shape)
        return ffi.DLTensor(
            self.holder.address(array) or ctypes.addressof(_EMPTY_TENSOR_DATA),
            *runtime.device_ids(self.device),
            array.ndim + (words > 1),
            ffi.data_type(dtype),
            lengths(*shape),
            None if steps is None else lengths(*steps, 1),
        )

    def _numbers(self, key: Key, kernel: Kernel, itemsize: int, result_type: str) -> bytes:
        has_words = [role.has_data_type for role in self.roles]
        types = [
            ffi.data_type(kind.dtype) if isinstance(kind, Layout) else int(role.holds_elements)
            for kind, role in zip(key.operands, self.roles, strict=True)
        ]
        ranks = [len(result.shape) for result in self.call.plan.results]
        form = self.in_place, self.in_fortran_order, self.words
        return short_path.numbers(kernel, itemsize, result_type, ranks, *form, types, has_words)

    def _is_array(self, operand: object) -> bool:
        return isinstance(operand, self.holder.type)


def _enter_gpu(device: str) -> ExitStack:
    (stack := ExitStack()).enter_context(gpu.on_gpu(device))
    return stack


def _transposed(new: Callable[[Sequence[int]], Any], shape: Sequence[int]) -> Any:
    return new(shape[::-1]).T


def _fortran_steps(shape: Sequence[int], words: int) -> Any:
    return (ctypes.c_int64 * (len(shape) + 1))(*accumulate(shape[:-1], mul, initial=words), 1)


def _new_result(
    name: str, device: str, itemsize: int, new: Callable[[Sequence[int]], Array], shape: Any
) -> Array:
    if (size := math.prod(shape) * itemsize) > _MEMORY_BYTES and device == "cpu":
        raise MemoryError(f"{name}: a result of shape {shape} needs {size:,} bytes")
    return new(shape)
