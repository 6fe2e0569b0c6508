"""Checks on fake tensors' symbolic lengths. A check that cannot be decided becomes a guard."""

import torch

from topi.spec import Checks, Dim

from .private import check_with


class TensorChecks(Checks):
    def as_length(self, value: object) -> Dim | None:
        return value if isinstance(value, torch.SymInt) else super().as_length(value)

    def integer(self, name: str, value: object) -> int:
        return int(value) if isinstance(value, torch.SymInt) else super().integer(name, value)

    def number_type(self, name: str, value: object) -> str:
        return "float64" if isinstance(value, torch.SymFloat) else super().number_type(name, value)

    def constant(self, length: Dim) -> Dim:
        return int(length)  # type: ignore[arg-type]

    def require(self, value: Dim, low: Dim, high: Dim, message: str, kind: type[Exception]) -> None:
        if all(isinstance(number, int) for number in (value, low, high)):
            return super().require(value, low, high, message, kind)
        error = self.error(kind, message)
        for holds in [value == high] if low is high else [low <= value, value <= high]:  # type: ignore[operator]
            check_with(kind, holds, lambda: str(error))

    def span(self, part: slice, length: Dim) -> tuple[Dim, int, Dim]:
        if part == slice(None, None, -1):
            return length - 1, -1, length
        return super().span(part, self.constant(length))
