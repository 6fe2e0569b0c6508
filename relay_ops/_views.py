"""Kernels that keep their operand's elements in order, and so can be replaced by a view of it."""

from collections.abc import Iterator, Sequence
from itertools import product as pairs

from tvm import te

from topi.spec import Dim
from topi.tir import Coords, Expr, i64, is_constant, product, ravel_index, simplify, unravel_index

from ._nodes import Builder, Node

VIEW = "takeput.view"  # the attribute that marks such a kernel


def reshape_call(builder: Builder, node: Node, shape: Sequence[Dim]) -> Node:
    """Returns a call of a reshape kernel, which divides indices only where axes are merged."""

    def reshape(a: te.Tensor, lengths: Coords) -> te.Tensor:
        groups = list(_groups(list(a.shape), lengths))

        def element(*coords: Expr) -> Expr:
            source = [i64(0)] * len(a.shape)
            for old, new in groups:
                flat = ravel_index([coords[k] for k in new], [lengths[k] for k in new])
                for axis, x in zip(
                    old, unravel_index(flat, [a.shape[k] for k in old]), strict=True
                ):
                    source[axis] = x
            return a(*source)

        return te.compute(lengths, element, "reshape")

    return builder.call_te(reshape, node, list(map(i64, shape)), primfunc_attrs={VIEW: True})


def rename_call(builder: Builder, node: Node, shape: Sequence[Dim]) -> Node:
    """Returns a call that gives `node` the lengths `shape`, which are known to equal its own."""

    def rename(a: te.Tensor, lengths: Coords) -> te.Tensor:
        return te.compute(lengths, lambda *coords: a(*coords), "rename")

    return builder.call_te(rename, node, list(map(i64, shape)), primfunc_attrs={VIEW: True})


def _groups(old: Sequence[Dim], new: Sequence[Dim]) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the shortest runs of old and new axes of provably equal size. Skips axes of 1."""
    left, right = ([k for k, dim in enumerate(x) if not is_constant(dim, 1)] for x in (old, new))

    def matches(counts: tuple[int, int]) -> bool:
        first = product(old[k] for k in left[: counts[0]])
        second = product(new[k] for k in right[: counts[1]])
        return is_constant(simplify(first - second), 0)

    while left or right:
        shorter = sorted(pairs(range(1, len(left)), range(1, len(right))), key=sum)
        taken, given = next(filter(matches, shorter), (len(left), len(right)))
        yield left[:taken], right[:given]
        left, right = left[taken:], right[given:]
