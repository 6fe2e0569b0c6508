"""Tests for whether PyTorch must record a call, for a tracer, a transform or autograd."""

from collections.abc import Sequence

import torch

from .private import has_storage, is_eager, is_in_dual_level

_PLAIN = torch.Tensor, torch.nn.Parameter


def is_traced(operands: Sequence[object]) -> bool:
    return not is_eager() or any(isinstance(x, torch.Tensor) and _is_opaque(x) for x in operands)


def needs_gradient(operands: Sequence[object]) -> bool:
    return torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in operands)


def needs_derivative(operands: Sequence[object]) -> bool:
    return is_in_dual_level() or needs_gradient(operands)


def _is_opaque(tensor: torch.Tensor) -> bool:
    return type(tensor) not in _PLAIN or tensor.is_meta or not has_storage(tensor)
