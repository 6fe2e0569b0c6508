"""What `take` keeps of a call, so as to repeat it without going through the dispatcher."""

from collections.abc import Hashable
from typing import Any

from . import _borrow
from ._dispatch import Direct, launch_for, remember
from ._holders import Array, is_tensor
from ._kernels import Operation

shortcuts: dict[Hashable, tuple[Any, ...]] = {}


def learn(
    key: Hashable, operation: Operation, a: Array, indices: Array, attributes: tuple[Any, ...]
) -> None:
    """Keep the kernel of a call that has just succeeded, if nothing else was needed."""
    on_tensors = is_tensor(a)
    if not (a.is_cpu if on_tensors else _borrow.can_lend(a) and _borrow.can_lend(indices)):
        return
    launch = launch_for(operation, (a, indices), attributes, None, False)
    if not isinstance(launch, Direct):
        return
    if on_tensors:
        remember(shortcuts, key, (launch.call, launch.allocate))
    else:
        types = _borrow.type_bits([a.dtype, indices.dtype, a.dtype])
        remember(shortcuts, key, (_borrow.caller(), launch.kernel, types, launch.allocate))
