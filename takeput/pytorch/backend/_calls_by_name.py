"""Reads the calls in Dynamo's graph, which still have the spelling of the user's code."""

from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from .. import private
from ._shapes import INDEX_TYPES

_MODULES = "torch", "_operator"
ARITHMETIC = frozenset("add sub mul div truediv neg pow square".split())  # noqa: SIM905
_ACTIVATIONS = """abs cos elu erf exp gelu leaky_relu log log1p relu rsqrt sigmoid silu sin softplus
sqrt tanh""".split()  # noqa: SIM905
# For each function that works along axes: the position of its `dim` argument, and its default.
_ALONG_AXES: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys("sum mean amax amin var std softmax log_softmax logsumexp".split(), (1, None)),  # noqa: SIM905
    **dict.fromkeys(["norm", "linalg_norm", "linalg_vector_norm"], (2, None)),
    "normalize": (2, 1),
}
_NORMALISATIONS = "layer_norm", "rms_norm"
CONCATENATIONS = "cat", "concat", "concatenate"
_GATHERS = "getitem", "index_select", "embedding"
_PRODUCTS = "linear", "matmul", "mm"
_PURE = {*ARITHMETIC, *_ACTIVATIONS, *_ALONG_AXES, *_NORMALISATIONS, *CONCATENATIONS}
_PURE |= {*_GATHERS, *_PRODUCTS, "view", "reshape", "unsqueeze", "size", "repeat", "expand"}


@dataclass(frozen=True)
class Gather:
    table: Node
    ids: Node
    axis: int
    wraps: bool  # a negative id counts from the end


def value_of(node: object) -> Any:
    """Returns a node's fake tensor, or None unless its value is a plain strided tensor."""
    value = node.meta.get("example_value") if isinstance(node, Node) else None
    is_plain = isinstance(value, torch.Tensor) and value.layout == torch.strided
    return value if is_plain and not value.is_nested and hasattr(value, "fake_mode") else None  # type: ignore[union-attr]


def name_of_call(node: Node) -> str:
    """Returns the name of the method, PyTorch function or Python operator called, or else ""."""
    if node.op == "call_method":
        return str(node.target)
    module = getattr(node.target, "__module__", None) or ""
    is_known = module.partition(".")[0] in _MODULES and not private.is_in_torch_ops(module)
    return getattr(node.target, "__name__", "") if node.op == "call_function" and is_known else ""


def argument(node: Node, place: int, name: str, default: Any = None) -> Any:
    return node.args[place] if place < len(node.args) else node.kwargs.get(name, default)


def is_pure(node: Node) -> bool:
    """Whether a call is known to write to none of its arguments."""
    name, own = name_of_call(node), value_of(node)
    is_in_place = own is not None and any(value_of(x) is own for x in node.all_input_nodes)
    renorms = name == "embedding" and argument(node, 3, "max_norm") is not None
    return name in _PURE and not is_in_place and not renorms and node.kwargs.get("out") is None


def gather_of(node: Node) -> Gather | None:
    name, first, second = (
        name_of_call(node),
        argument(node, 0, "input"),
        argument(node, 1, "weight"),
    )
    if name == "getitem":
        key = second if isinstance(second, tuple) else (second,)
        while key and key[-1] in (slice(None), ...):
            key = key[:-1]
        if not key or any(x != slice(None) for x in key[:-1]):
            return None
        found = Gather(first, key[-1], len(key) - 1, True)
    elif name == "index_select" and value_of(first) is not None and value_of(first).ndim:
        axis, ids = argument(node, 1, "dim"), argument(node, 2, "index")
        if not isinstance(axis, int):
            return None
        found = Gather(first, ids, axis % value_of(first).ndim, False)
    elif name == "embedding" and node.target is torch.nn.functional.embedding:
        options = (2, "padding_idx"), (3, "max_norm"), (5, "scale_grad_by_freq"), (6, "sparse")
        if any(argument(node, *x) is not None and argument(node, *x) is not False for x in options):
            return None
        found = Gather(second, first, 0, False)
    else:
        return None
    table, ids = value_of(found.table), value_of(found.ids)
    has_ids = ids is not None and ids.dtype in INDEX_TYPES and ids.ndim > 0
    is_plain = has_ids and table is not None and table.device == ids.device
    return found if is_plain and table.is_floating_point() and is_pure(node) else None


def weight_of(node: Node) -> tuple[Node, bool] | None:
    """Returns the matrix by which a call multiplies each row, or None for any other call.

    The second result says whether the matrix has the outputs on its first axis, as in `linear`.
    """
    name, weight = name_of_call(node), argument(node, 1, "weight")
    is_matrix = value_of(weight) is not None and value_of(weight).ndim == 2
    is_product = name in _PRODUCTS and is_matrix and is_pure(node) and node.args
    return (weight, name == "linear") if is_product else None


def axes_used(node: Node) -> int | None:
    """Returns how many trailing axes of its first argument a call combines.

    That is 0 for an elementwise call, and None for a call that is not recognised.
    """
    name, first = name_of_call(node), value_of(argument(node, 0, "input"))
    if not is_pure(node) or value_of(node) is None:
        return None
    if name in ARITHMETIC or name in _ACTIVATIONS:
        return 0
    if first is None:
        return None
    if name in _NORMALISATIONS:
        shape = argument(node, 1, "normalized_shape")
        return len(shape) if isinstance(shape, tuple | list) else None
    if name in _ALONG_AXES:
        axes = _axes(node)
        is_plain = axes and all(type(x) is int for x in axes) and first.ndim
        return max(first.ndim - x % first.ndim for x in axes) if is_plain else None
    return 1 if weight_of(node) else None


def counts_from_the_end(node: Node) -> bool:
    """Whether a call would mean the same on an argument with other leading axes."""
    return name_of_call(node) not in _ALONG_AXES or all(x < 0 for x in _axes(node))


def _axes(node: Node) -> list[Any]:
    place, default = _ALONG_AXES[name_of_call(node)]
    given = argument(node, place, "dim", default)
    return list(given) if isinstance(given, tuple | list) else [given]
