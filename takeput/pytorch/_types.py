"""The names of PyTorch's types, and the promotion of a call's operands under autocast."""

from functools import reduce
from typing import Any

import torch

from topi.spec import Operator


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def autocast(operator: Operator, operands: tuple[Any, ...], keep_data: bool) -> tuple[Any, ...]:
    """Under autocast, casts float operands to their widest type, or the data's if `keep_data`."""
    data = operands[0]
    is_enabled = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    if not (is_enabled and data.is_floating_point()):
        return operands
    floats = {
        k: x
        for k, (x, role) in enumerate(zip(operands, operator.roles_of(len(operands)), strict=True))
        if role.has_data_type and isinstance(x, torch.Tensor) and x.is_floating_point()
    }
    types = [x.dtype for x in floats.values() if x.ndim and not keep_data]
    widest = reduce(torch.promote_types, types, data.dtype)
    return tuple(x.to(widest) if k in floats else x for k, x in enumerate(operands))
