"""The `Algebra` that derivatives are written in, implemented on PyTorch tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from topi.spec import Algebra, Dim, Operator, scatter

from ..arrays import run

_TORCH_NAMES = {"equal": "eq"}


class TensorAlgebra(Algebra[torch.Tensor]):
    def __init__(self, device: torch.device, deterministic: bool) -> None:
        self._device, self._deterministic = device, deterministic

    def run(self, operator: Operator, operands: Sequence[Any], attributes: Sequence[Any]) -> Any:
        data = operands[0]
        if operator is scatter and data.is_complex():  # kernels add only real numbers
            _, values, *indices = operands
            real, imaginary = (
                self.run(operator, [getattr(data, x), getattr(values, x), *indices], attributes)
                for x in ("real", "imag")
            )
            return torch.complex(real, imaginary)
        return run(operator, tuple(operands), tuple(attributes), None, self._deterministic)

    def apply(self, function: str, *operands: torch.Tensor) -> torch.Tensor:
        return getattr(torch, _TORCH_NAMES.get(function, function))(*operands)

    def full(self, shape: Sequence[Dim], number: float, dtype: str) -> torch.Tensor:
        one = torch.full((), number, dtype=getattr(torch, dtype), device=self._device)
        return one.expand(tuple(shape))

    def arange(self, count: Dim) -> torch.Tensor:
        return torch.arange(count, device=self._device)

    def astype(self, tensor: torch.Tensor, dtype: str) -> torch.Tensor:
        return tensor.to(getattr(torch, dtype))

    def reshape(self, tensor: torch.Tensor, shape: Sequence[Dim]) -> torch.Tensor:
        return tensor.reshape(tuple(shape))

    def broadcast_to(self, tensor: torch.Tensor, shape: Sequence[Dim]) -> torch.Tensor:
        return tensor.expand(tuple(shape))

    def sum(self, tensor: torch.Tensor, axes: Sequence[int]) -> torch.Tensor:
        return tensor.sum(tuple(axes))

    def fit(self, tensor: torch.Tensor, shape: Sequence[Dim], grow: bool) -> torch.Tensor:
        changes = [new - old for old, new in zip(tensor.shape, shape, strict=True)]
        if all(str(change) == "0" for change in changes):  # comparing a SymInt would add a guard
            return tensor
        return torch.constant_pad_nd(tensor, [n for change in changes[::-1] for n in (0, change)])
