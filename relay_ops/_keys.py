"""`index` and `index_put` in a graph: a key travels as a form and a list of arguments."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from tvm import relax

import topi
from topi import _masks
from topi._key import Listed, is_mask, parts_of
from topi._plan import Plan, rule_of
from topi._rule import Spec, shape_of

from ._attrs import KeyAttrs
from ._registry import Node, Operator, as_node, emit_helper, sized_by, unknown_length

_WORDS = {"None": None, "...": ...}


def index(a: Node, key: Any) -> Node:
    """`a[key]`, by NumPy's rules. With a boolean mask, only the result's rank is known."""
    form, arguments = _encode("index", key)
    return _index([a, *arguments], KeyAttrs(form))


def index_put(a: Node, key: Any, values: Node, accumulate: bool = False) -> Node:
    """`a` after `a[key] = values`. A boolean mask takes a single value."""
    form, arguments = _encode("index_put", key)
    return _index_put([a, *arguments, values], KeyAttrs(form, bool(accumulate)))


def _encode(name: str, key: Any) -> tuple[str, list[Any]]:
    words, arguments = [], []
    for part in parts_of(key):
        if part is None or part is ...:
            words.append("None" if part is None else "...")
        elif isinstance(part, slice):
            bounds = (part.start, part.stop, part.step)
            words.append(":".join("" if bound is None else "_" for bound in bounds))
            arguments += [_within_int64(bound) for bound in bounds if bound is not None]
        else:
            words.append("_")
            arguments.append(np.asarray(part) if isinstance(part, bool | np.bool_) else part)
    return ",".join(words), [as_node(name, argument) for argument in arguments]


def _within_int64(bound: Any) -> Any:
    return max(-(2**63), min(bound, 2**63 - 1)) if isinstance(bound, int) else bound


def _decode(form: str, arguments: Iterator[Any]) -> tuple[Any, ...]:
    def part(word: str) -> Any:
        if word in _WORDS:
            return _WORDS[word]
        bounds = [next(arguments) if bound else None for bound in word.split(":")]
        return slice(*bounds) if ":" in word else bounds[0]

    return tuple(part(word) for word in form.split(",") if word)


def _plan_read(arguments: Sequence[Any], attrs: KeyAttrs) -> Plan:
    rest = iter(arguments[1:])
    key = _decode(attrs.form, rest)
    listed = tuple(Listed(next(rest), shape_of(x)) if is_mask(x) else x for x in key)
    return rule_of(topi.index)(arguments[0], listed)


def _plan_write(arguments: Sequence[Any], attrs: KeyAttrs) -> Plan:
    key = _decode(attrs.form, iter(arguments[1:]))
    return rule_of(topi.index_put)(arguments[0], key, arguments[-1], attrs.accumulate)


def _list_masks(builder: relax.BlockBuilder | None, arguments: list[Any], attrs: Any) -> list[Any]:
    """Append the positions of each mask's true elements."""
    if builder is None:
        return arguments + [Spec((unknown_length(),), "int64") for x in arguments[1:] if is_mask(x)]
    tensors = (x for x in arguments[1:] if isinstance(x.ty, relax.TensorType))
    return arguments + [_true_positions(builder, x) for x in tensors if x.ty.dtype == "bool"]


def _true_positions(builder: relax.BlockBuilder, mask: Node) -> Node:
    starts = emit_helper(builder, _masks.mask_starts, mask)
    sized = sized_by(builder, emit_helper(builder, _masks.mask_total, starts))
    return emit_helper(builder, _masks.mask_positions, mask, starts, sized)


_index = Operator("index", _plan_read, _list_masks)
_index_put = Operator("index_put", _plan_write)
