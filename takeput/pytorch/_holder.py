"""PyTorch tensors as operands."""

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import torch

from topi.spec import Operator

from ..arrays import NUMPY, Array, Holder
from ..runtime import RECYCLED_BYTES, short_path
from . import _library, _tracing
from ._autograd import run_tracked
from ._checks import TensorChecks
from ._results import large_result
from ._types import autocast, type_name
from .private import is_eager, is_zero_tensor, mark_written


class TorchHolder(Holder[torch.Tensor]):
    type = torch.Tensor
    name = "PyTorch tensor"
    checks = TensorChecks
    symbols = (torch.SymInt, torch.SymFloat, torch.SymBool)

    def adopt(self, array: Array, beside: torch.Tensor) -> torch.Tensor:
        if not isinstance(array, np.ndarray):
            return array
        forwards = min(array.strides, default=0) >= 0
        if not (NUMPY.is_plain(array) and array.flags.writeable and forwards):
            array = NUMPY.dense_copy(array)
        if array.dtype.name == "bfloat16":
            return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16).to(beside.device)
        return torch.from_numpy(array).to(beside.device)

    def as_numpy(self, tensor: torch.Tensor) -> np.ndarray:
        array: np.ndarray = self.plain_copy(tensor).numpy()
        return array

    def device(self, array: torch.Tensor) -> str:
        return str(array.device)

    def dtype_name(self, array: torch.Tensor) -> str:
        return type_name(array.dtype)

    def byte_strides(self, array: torch.Tensor) -> tuple[int, ...]:
        return tuple(step * array.itemsize for step in array.stride())

    def address(self, array: torch.Tensor) -> int:
        return int(array.data_ptr())

    def is_contiguous(self, array: torch.Tensor) -> bool:
        return bool(array.is_contiguous())

    def is_writable(self, array: torch.Tensor) -> bool:
        return not (array.is_conj() or array.is_neg() or is_zero_tensor(array))

    def is_plain(self, array: torch.Tensor) -> bool:
        return self.is_writable(array)

    def plain_copy(self, array: torch.Tensor) -> torch.Tensor:
        return array.clone() if is_zero_tensor(array) else array.resolve_conj().resolve_neg()

    def cast(self, array: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return array.to(like.dtype)

    def broadcast(self, array: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        return array.expand(tuple(shape))

    def transpose(self, array: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        return array.permute(tuple(axes))

    def allocators(
        self, dtype: str, like: torch.Tensor
    ) -> tuple[object, Callable[[Sequence[int]], torch.Tensor]]:
        kind, on_cpu = getattr(torch, dtype), like.is_cpu
        empty = torch.empty(0, dtype=kind, device=like.device)

        def new(shape: Sequence[int]) -> torch.Tensor:
            size = prod(shape) * kind.itemsize
            if size < RECYCLED_BYTES or not on_cpu:
                return empty.new_empty(shape)
            return large_result(size, shape, empty)

        return empty.new_empty, new

    def mark_written(self, array: torch.Tensor) -> None:
        torch.autograd.graph.increment_version(array)

    def autocast(
        self, operator: Operator, operands: tuple[Any, ...], out: object
    ) -> tuple[Any, ...]:
        return autocast(operator, operands, keep_data=out is not None)

    def is_traced(self, operands: Sequence[object]) -> bool:
        return _tracing.is_traced(operands)

    def must_record(self, operands: Sequence[object]) -> bool:
        return _tracing.needs_gradient(operands) or _tracing.is_traced(operands)

    def record(
        self,
        operator: Operator,
        operands: Sequence[Any],
        attributes: tuple[Any, ...],
        out: torch.Tensor | None,
        deterministic: bool,
    ) -> Any:
        if not _tracing.is_traced((*operands, out)):
            return run_tracked(operator, tuple(operands), attributes, out, deterministic)
        if out is not None and out is operands[0] and _tracing.needs_derivative(operands):
            operands = out.clone(), *operands[1:]  # the derivative may save the old data
        result = _library.call(operator, operands, attributes, deterministic)
        return _assigned(operator.name, out, result)

    def traced_positions(self, mask: torch.Tensor) -> torch.Tensor:
        return torch.ops.takeput.true_positions(mask)

    def with_window(
        self, data: torch.Tensor, window: Any, part: torch.Tensor, out: torch.Tensor | None
    ) -> torch.Tensor:
        """Returns a copy of `data` with `data[window] = part` applied, in `out` if that is given.

        The copy is allocated from `part`, so that under vmap it is batched whenever `part` is.
        """
        result = part.new_empty(data.shape).copy_(data)
        result[window] = part
        return _assigned("index_put", out, result)


def _assigned(name: str, out: torch.Tensor | None, result: Any) -> Any:
    if out is None:
        return result
    if out.shape != result.shape:
        shapes = f"{tuple(out.shape)}, but must have {tuple(result.shape)}"
        raise ValueError(f"{name}: out has shape {shapes}")
    if out.dtype != result.dtype:
        raise TypeError(f"{name}: out has type {out.dtype}, but must be {result.dtype}")
    return out.copy_(result)


TORCH = TorchHolder()
short_path.accept_tensors(torch, is_eager, mark_written)
