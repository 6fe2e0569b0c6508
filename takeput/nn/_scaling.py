"""Makes a fused optimiser work with `torch.amp.GradScaler`, which expects an optimiser object."""

import gc
from typing import Any

import torch

from ..pytorch.backward_pass import leaves_of_pass, roots_of_pass
from ..pytorch.private import has_scaled, overflows_of, stored_values

MISSING_SCALER = (
    "a fused optimiser must know the loss's scale: pass your GradScaler as grad_scaler=, "
    "or GradScaler(enabled=False) if the loss is not scaled"
)


def is_float16_autocast(device: torch.device) -> bool:
    kind = device.type
    return torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) == torch.float16


def pass_looks_scaled() -> bool:
    """Whether the loss is a product, as from `scaler.scale`, while a scaler is in use. Slow."""
    if not any(root.name() == "MulBackward0" for root in roots_of_pass()):
        return False
    gc.collect()  # a scaler that is garbage is not in use
    scalers = (x for x in gc.get_objects() if issubclass(type(x), torch.amp.GradScaler))
    return any(has_scaled(scaler) for scaler in scalers)


def other_gradients_overflowed() -> bool:
    """Whether a parameter of this pass has a gradient for which the scaler will skip its step."""
    leaves = leaves_of_pass()
    gradients = (x.grad for x in leaves if isinstance(x, torch.nn.Parameter) and x.grad is not None)
    # The largest magnitude, since a sum of finite numbers may overflow.
    stored = map(stored_values, gradients)
    largest = [torch.linalg.vector_norm(x, torch.inf) for x in stored if x.numel()]
    return not all(x.isfinite() for x in largest)


def report(scaler: Any, owner: object, overflowed: bool, device: torch.device) -> None:
    """Records an overflow check as `scaler.step` does, so `scaler.update` can lower the scale."""
    found = overflows_of(scaler, owner)
    if overflowed or not found:
        found[device] = torch.full((), float(overflowed), dtype=torch.float32, device=device)
