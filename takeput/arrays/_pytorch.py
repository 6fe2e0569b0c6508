"""The only link from the array operators to `takeput.pytorch`, which depends on them.

That package is imported only once a caller passes a tensor, or `torch.compile` traces a call.
"""

import sys
from functools import cache
from types import ModuleType
from typing import SupportsInt

from ..runtime import import_uninterrupted


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def wants_gradient(value: object) -> bool:
    """Whether autograd is recording, and wants a gradient for `value`."""
    return getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()


def dynamo_is_tracing() -> bool:
    """Whether Dynamo, the bytecode tracer of `torch.compile`, is tracing the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


def length_from_data(value: SupportsInt, remedy: str) -> int:
    """Returns `int(value)`, but refuses under `torch.jit.trace`, which would freeze it."""
    if is_tensor(value) and sys.modules["torch"].jit.is_tracing():
        raise ValueError(f"torch.jit.trace would freeze a length that is read from data: {remedy}")
    return int(value)


@cache
def on_tensors() -> ModuleType:
    if not dynamo_is_tracing():
        import_uninterrupted("takeput.pytorch")
    from .. import pytorch

    return pytorch


def under_dynamo() -> ModuleType:
    """Returns the module with the versions of the operators that Dynamo can trace."""
    from ..pytorch import dynamo

    return dynamo
