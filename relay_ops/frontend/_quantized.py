"""A model's quantised constant table, which gathers and bags read without dequantising it all."""

from typing import Any, NamedTuple

import numpy as np
from tvm import relax

from topi import spec

from .._calls import make_call
from .._nodes import Node


class QuantizedConstant(NamedTuple):
    """The arguments of `spec.quantized_take` that describe a table."""

    scales: Node
    codes: Node
    biases: Node | None
    zero_points: Node | None
    form: tuple[int, int, int]  # bits, block and width

    @staticmethod
    def of(
        form: tuple[int, int, int],
        codes: np.ndarray,
        scales: np.ndarray,
        biases: np.ndarray | None = None,
        zero_points: np.ndarray | None = None,
    ) -> "QuantizedConstant":
        if zero_points is not None and not zero_points.any():
            zero_points = None
        arrays = scales, codes, biases, zero_points
        nodes = (None if x is None else relax.const(np.ascontiguousarray(x)) for x in arrays)
        return QuantizedConstant._make([*nodes, form])

    def take(self, indices: Node, mode: str) -> Node:
        operands = self.scales, self.codes, indices, self.biases, self.zero_points, 0
        return make_call(spec.quantized_take, operands, (*self.form, mode))

    def bags(
        self, indices: Node, offsets: Any, reduce: str, weights: Any, mode: str, **named: Any
    ) -> Node:
        """Returns a call of `quantized_bag` on this table, given `embedding_bag`'s arguments."""
        operands = self.scales, self.codes, indices, self.biases, self.zero_points, offsets, weights
        named |= dict(zip(("bits", "block", "width"), self.form, strict=True))
        arguments = spec.quantized_bag.split(*operands, reduce=reduce, mode=mode, **named)
        return make_call(spec.quantized_bag, *arguments)
