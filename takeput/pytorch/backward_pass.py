"""Facts about the backward pass that is running."""

import sys
from collections.abc import Callable
from enum import Enum, auto
from functools import partial
from traceback import walk_stack
from typing import Any
from weakref import WeakValueDictionary

import torch

from .private import current_node, current_pass, queue_callback, will_run_node


class Request(Enum):
    """What the pass will do with a leaf's gradient."""

    DROP = auto()
    ACCUMULATE = auto()  # as `backward` does
    RETURN = auto()  # as `autograd.grad` does


def request_for(node: Any) -> Request:
    try:
        is_run = node is not None and will_run_node(node)
    except RuntimeError:  # PyTorch raises this for a leaf that was passed to `autograd.grad`
        return Request.RETURN
    return Request.ACCUMULATE if is_run else Request.DROP


def roots_of_pass() -> list[Any]:
    """Returns the autograd nodes at which the running pass began.

    PyTorch keeps them only as an argument of `backward`, so they are read from its stack frame.
    """
    # On a GPU, that call is on the stack of another thread.
    frames = (frame for top in sys._current_frames().values() for frame, _ in walk_stack(top))
    calls = (x.f_locals["tensors"] for x in frames if x.f_code is torch.autograd.backward.__code__)
    outputs = [x for given in calls if isinstance(given, tuple) for x in given]
    nodes = (x.grad_fn if isinstance(x, torch.Tensor) else x.node for x in outputs)
    return [node for node in nodes if node is not None and _is_in_pass(node)]


def _is_in_pass(root: Any) -> bool:
    return any(request_for(source) is not Request.DROP for source, _ in root.next_functions)


def leaves_of_pass() -> list[torch.Tensor]:
    seen, unvisited = set(), roots_of_pass()
    while unvisited:
        if (node := unvisited.pop()) is not None and node not in seen:
            seen.add(node)
            unvisited += (source for source, _ in node.next_functions)
    return [node.variable for node in seen if hasattr(node, "variable")]


def at_end_of_pass(finish: Callable[[list[Any]], None], items: list[Any]) -> None:
    """Calls `finish` once, with all the items of this pass, when it has ended without an error."""
    key = current_pass(), finish
    if (waiting := _waiting.get(key)) is None:
        waiting = _waiting[key] = _Waiting(finish)
        queue_callback(partial(queue_callback, waiting.end))  # after everyone else's callbacks
    waiting.items += items


class _Waiting:
    """The items that wait for the end of a pass.

    Only the pass holds a strong reference to this object, so a pass that fails frees the items.
    """

    def __init__(self, finish: Callable[[list[Any]], None]) -> None:
        self.items: list[Any] = []
        self._finish = finish

    def end(self) -> None:
        if (outer_node := current_node()) is None:
            self._finish(self.items)
            return

        # A reentrant checkpoint runs a pass of its own inside a node of the user's pass.
        def hand_over(*gradients: Any) -> None:
            hook.remove()
            at_end_of_pass(self._finish, self.items)

        hook = outer_node.register_hook(hand_over)


_waiting: WeakValueDictionary[Any, _Waiting] = WeakValueDictionary()
