"""A fused region at run time: its kernel, or PyTorch's own operators where those are better."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from math import prod
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Node

from topi.spec.expressions import REGION

from ... import runtime
from ...arrays import run_unrecorded
from .._holder import TORCH
from .._types import type_name
from ._ids import CheckedIds
from ._log import log
from ._ops import Index
from ._plan import Job
from ._shapes import Shape, Size, dtype_of, tensor_of
from ._translate import Ids, Translated, Translation

_MAX_WIDTHS = 4  # a size that takes more values than this is not treated as a fixed width
_MAX_GROUPED_LENGTH = 2**31 - 1


@dataclass
class Cutoffs:
    """The back end's `torch.compile` options, shared by a graph's forward and backward passes."""

    min_rows: int = 512  # fewer edges do not repay the cost of a launch and a grouping
    min_dense_elements: int = 1 << 17  # likewise for work with no index, which gains less
    _widths: dict[Size, set[int]] = field(default_factory=dict, init=False)

    def admit(self, symbol: Size, width: int) -> bool:
        seen = self._widths.setdefault(symbol, set())
        if len(seen) < _MAX_WIDTHS:
            seen.add(width)
        return width in seen


class Signature(NamedTuple):
    """What a region is called with. Its kernels are compiled for the widths, at any lengths."""

    shapes: Mapping[Node, Shape]  # of every tensor that the region reads or computes
    lengths: Sequence[Size]
    widths: Sequence[Size]
    indices: Sequence[Index]
    inputs: Sequence[Node]


class _Specialised(NamedTuple):
    translated: Translated
    sizes: Callable[..., Any]  # computes all the sizes of a call from its lengths
    sources: Sequence[tuple[str, int]]  # each operand's kind, and its position within that kind
    is_split: Sequence[bool]  # whether the kernel writes a result in another shape than its own


class RegionRunner:
    def __init__(
        self,
        job: Job,
        signature: Signature,
        least_rows: int,
        limits: Cutoffs,
        unfused: Callable[..., Sequence[torch.Tensor]],
    ) -> None:
        self.job, self.signature, self.least_rows = job, signature, max(least_rows, 1)
        self.limits, self.unfused = limits, unfused
        keys = [x[:2] for x in signature.indices]
        self._grouping = keys.index(job.grouping[:2]) if job.grouping else 0
        self._kernels: dict[tuple[int, ...], _Specialised | None] = {}
        self.__name__ = "fused_region"  # as a printed graph shows it

    def __call__(
        self,
        lengths: tuple[int, ...],
        widths: tuple[int, ...],
        lookups: Sequence[CheckedIds],
        inputs: Sequence[Any],
    ) -> Sequence[torch.Tensor]:
        """Runs the kernel if it can, or else `unfused`, whose arguments are `inputs`."""
        if 0 not in lengths and 0 not in widths:
            if widths not in self._kernels:
                self._kernels[widths] = self._specialise(widths)
            kernel = self._kernels[widths]
            if kernel and (results := self._launch(kernel, lengths, lookups, inputs)):
                return results
        return self.unfused(*inputs)

    def _specialise(self, widths: tuple[int, ...]) -> _Specialised | None:
        job, signature = self.job, self.signature
        values = dict(zip(signature.widths, widths, strict=True))
        if not all(self.limits.admit(*pair) for pair in values.items()):
            log.info("left to PyTorch at widths %s, because they keep changing", widths)
            return None
        symbols = [sympy.Symbol(f"n{k}", integer=True) for k in range(len(signature.lengths))]
        known = {size: sympy.Integer(width) for size, width in values.items()}
        sizes = known | dict(zip(signature.lengths, symbols, strict=True))
        translation = Translation(job, signature.shapes, sizes)
        translated = translation.finished()
        read = [x for x in translated.operands if isinstance(x, Node)]
        numbers = [x for x in translated.operands if isinstance(x, sympy.Expr)]
        needed = (
            *translation.sized([job.edges]),
            translation.sized([x.limit for x in signature.indices]),
            tuple(prod(translation.sized(signature.shapes[x.ids])) for x in signature.indices),
            tuple(translation.sized(signature.shapes[x]) for x in read),
            tuple(translation.sized(signature.shapes[x]) for x in job.results),
            translated.result_shapes,
            tuple(numbers),
        )
        sources = [
            (x.part, signature.indices.index(x.source))
            if isinstance(x, Ids)
            else ("input", signature.inputs.index(x))
            if isinstance(x, Node)
            else ("number", numbers.index(x))
            for x in translated.operands
        ]
        is_split = [x != y for x, y in zip(needed[4], needed[5], strict=True)]
        return _Specialised(translated, sympy.lambdify(symbols, needed, "math"), sources, is_split)

    @cached_property
    def _allocators(self) -> list[Callable[[Sequence[int]], torch.Tensor]]:
        like = torch.empty(0, device=tensor_of(next(iter(self.job.results))).device)
        return [TORCH.allocators(type_name(dtype_of(x)), like)[1] for x in self.job.results]

    def _launch(
        self,
        kernel: _Specialised,
        lengths: Sequence[int],
        lookups: Sequence[CheckedIds],
        inputs: Sequence[Any],
    ) -> list[torch.Tensor] | None:
        """Runs the kernel and returns its results, or returns None to leave the call to PyTorch.

        That happens for too few or too many rows, for an operand that the kernel cannot read, and
        for an index out of range, so that PyTorch raises its own error.
        """
        edges, limits, counts, shapes, own, written, numbers = kernel.sizes(*lengths)
        if edges < self.least_rows or max((0, *limits, *counts)) > _MAX_GROUPED_LENGTH:
            return None
        runtime.use_openmp_threads()
        pairs = zip(lookups, limits, self.signature.indices, strict=True)
        checked: list[Any] = [lookup.below(limit, index.wraps) for lookup, limit, index in pairs]
        if not all(x and x.values.numel() == n for x, n in zip(checked, counts, strict=True)):
            return None
        operands, wanted = [], iter(shapes)
        for kind, k in kernel.sources:
            if kind == "input":
                if (tensor := _as_operand(inputs[k], next(wanted))) is None:
                    return None
                operands.append(tensor)
            elif kind == "in order":
                operands.append(
                    checked[k].in_order(checked[self._grouping], limits[self._grouping])
                )
            else:
                operands.append(
                    numbers[k] if kind == "number" else checked[k].part(kind, limits[k])
                )
        results = [new(shape) for new, shape in zip(self._allocators, own, strict=True)]
        targets = [
            x.view(y) if z else x for x, y, z in zip(results, written, kernel.is_split, strict=True)
        ]
        attributes = kernel.translated.text, kernel.translated.arrays, len(results)
        run_unrecorded(REGION, (*targets, *operands), attributes, targets[0])
        return results


def _as_operand(tensor: torch.Tensor, shape: Sequence[int]) -> torch.Tensor | None:
    """Returns `tensor` in a form that a kernel can read, copied if its last axis is strided.

    Returns None if its shape is not the traced one, or if it is a zero tensor with no memory.
    """
    if tensor.shape != shape or not tensor.data_ptr():
        return None
    tensor = tensor.detach() if tensor.requires_grad else tensor
    is_dense = tensor.is_contiguous() or tensor.stride(-1) <= 1
    return (tensor if is_dense else tensor.contiguous()).resolve_neg()
