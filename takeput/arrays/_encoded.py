"""`take` and `embedding_bag` on a table that is stored as quantised codes."""

from abc import abstractmethod
from typing import Any

from topi import spec

from ._dispatch import run


class EncodedTable:
    """The base of quantised tables. It is not an ABC, whose `isinstance` would slow every call."""

    form: tuple[int, int, int]  # bits, block and width

    @abstractmethod
    def parts_beside(self, indices: Any) -> tuple[Any, Any, Any]:
        """Returns the codes, scales and biases, with the array class and device of `indices`."""

    def take(
        self, indices: Any, axis: int | None, mode: str, batch_dims: int, fill: Any, out: Any
    ) -> Any:
        if axis not in (0, -2) or batch_dims:
            raise ValueError("take: a quantised table gives whole rows: pass axis=0, and no batch")
        codes, scales, biases = self.parts_beside(indices)
        operands = scales, codes, indices, biases, None, fill
        return run(spec.quantized_take, operands, (*self.form, mode), out)

    def embedding_bag(
        self,
        indices: Any,
        offsets: Any,
        weights: Any,
        options: tuple[Any, ...],
        out: Any,
        deterministic: bool,
    ) -> Any:
        codes, scales, biases = self.parts_beside(indices)
        operands = scales, codes, indices, biases, None, offsets, weights
        return run(spec.quantized_bag, operands, self.form + options, out, deterministic)
