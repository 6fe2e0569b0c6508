"""Puts our operator in place of `embedding_bag`, in Dynamo's graph."""

import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.nn import functional

from ...arrays import embedding_bag
from ..private import assert_async
from ._calls_by_name import value_of
from ._log import log
from ._shapes import INDEX_TYPES, example

_SIGNATURE = inspect.signature(functional.embedding_bag)
_TYPES = torch.float32, torch.float64  # PyTorch rounds the sums of the others differently


def replace_bags(graph: Graph, min_rows: int) -> bool:
    """Replaces each `embedding_bag` that is worth it, and returns whether the graph has changed."""
    bags = graph.find_nodes(op="call_function", target=functional.embedding_bag)
    return any([_replace(node, min_rows) for node in bags])  # noqa: C419


def with_pytorchs_errors(
    ours: Callable[..., Any], theirs: Callable[..., Any]
) -> Callable[..., Any]:
    """Returns a function that calls `ours`, and then `theirs` if indices or offsets are invalid."""

    def run(*inputs: Any) -> Any:
        with suppress(IndexError, ValueError):
            return ours(*inputs)
        return theirs(*inputs)

    return run


def _replace(node: Node, min_rows: int) -> bool:
    bound = _SIGNATURE.bind(*node.args, **node.kwargs)
    bound.apply_defaults()
    given = bound.arguments
    table, ids, offsets = (value_of(given[x]) for x in ("weight", "input", "offsets"))
    is_plain = table is not None and ids is not None and table.dtype in _TYPES
    has_options = given["max_norm"] is not None or given["scale_grad_by_freq"] or given["sparse"]
    if not is_plain or has_options or given["mode"] == "max" or ids.dtype not in INDEX_TYPES:
        log.info("left embedding_bag, because of its types or options")
        return False
    if (example(ids.numel()) or min_rows) < min_rows:
        return False
    log.info("replaced embedding_bag")
    names = "weight", "input", "offsets", "mode", "per_sample_weights", "padding_idx"
    has_last = given["include_last_offset"] and offsets is not None
    node.target, node.args, node.kwargs = _bag, (*map(given.get, names), has_last), {}
    return True


def _bag(
    table: torch.Tensor,
    ids: torch.Tensor,
    offsets: torch.Tensor | None,
    reduce: str,
    weights: torch.Tensor | None,
    padding: int | None,
    has_last_offset: bool,
) -> torch.Tensor:
    if offsets is not None:
        assert_async((offsets[:1] == 0).all(), "offsets[0] has to be 0")
    options: dict[str, Any] = {"padding_idx": padding, "include_last_offset": has_last_offset}
    bags: torch.Tensor = embedding_bag(table, ids, offsets, reduce, weights, "strict", **options)
    return bags
