"""The one way from the array operators to `takeput.pytorch`, which builds on them.

It is imported only once a caller has passed a tensor, or `torch.compile` is tracing a call.
"""

import sys
from functools import cache
from types import ModuleType

from ..runtime import import_uninterrupted


def is_tensor(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def wants_gradient(value: object) -> bool:
    """Whether autograd is recording, and wants a gradient for `value`."""
    return getattr(value, "requires_grad", False) and sys.modules["torch"].is_grad_enabled()


def dynamo_is_tracing() -> bool:
    """Dynamo, which reads Python's bytecode for `torch.compile`, answers this itself."""
    torch = sys.modules.get("torch")
    return torch is not None and torch.compiler.is_dynamo_compiling()


@cache
def on_tensors() -> ModuleType:
    if not dynamo_is_tracing():
        import_uninterrupted("takeput.pytorch")
    from .. import pytorch

    return pytorch


def under_dynamo() -> ModuleType:
    """The forms of the operators that Dynamo can trace."""
    from ..pytorch import dynamo

    return dynamo
