"""The gradient of the packed tables, as terms that have not been summed yet."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch

from topi import spec

from ..arrays import gather_reduce, run, take
from ..pytorch import sparse_rows
from ._shards import Shards


class Gradient(NamedTuple):
    """`values[sources[i]] * weights[i]` is a term of the gradient of row `rows[i]`."""

    rows: torch.Tensor
    sources: torch.Tensor
    weights: torch.Tensor | None
    values: torch.Tensor

    @staticmethod
    def sum(parts: Sequence["Gradient"]) -> "Gradient":
        if len(parts) == 1:
            return parts[0]
        starts, weights = accumulate((len(x.values) for x in parts[:-1]), initial=0), None
        if any(x.weights is not None for x in parts):
            weights = torch.cat(
                [x.values.new_ones(len(x.rows)) if x.weights is None else x.weights for x in parts]
            )
        return Gradient(
            torch.cat([x.rows for x in parts]),
            torch.cat([x.sources + start for x, start in zip(parts, starts, strict=True)]),
            weights,
            torch.cat([x.values for x in parts]),
        )

    def only(self, wanted: Sequence[bool], shards: Shards) -> "Gradient":
        """The terms of the tables that `wanted` marks."""
        if all(wanted):
            return self
        kept = take(self.rows.new_tensor(wanted), self._tables(shards)).nonzero().view(-1)
        weights = None if self.weights is None else take(self.weights, kept)
        return Gradient(take(self.rows, kept), take(self.sources, kept), weights, self.values)

    def is_finite(self) -> bool:
        """Whether every row's sum is finite. A value that no term reads may be NaN.

        The gradient of an empty bag is such a value.
        """
        bound = self.rows.numel() * float(torch.linalg.vector_norm(self.values))
        if self.weights is not None:
            bound *= float(torch.linalg.vector_norm(self.weights))
        if bound < torch.finfo(self.values.dtype).max or not len(self.rows):
            return True
        distinct, numbers = self.rows.unique(return_inverse=True)
        return bool(self._sums(numbers, len(distinct)).isfinite().all())

    def for_each_table(self, shards: Shards) -> list[torch.Tensor]:
        """Returns each table's gradient: sparse, or dense if sharded, as DTensors must be."""
        if shards.group is not None:
            dense = self._sums(self.rows, shards.total)
            return [shards.whole(*pair) for pair in enumerate(shards.views(dense))]
        found, count = [], len(shards.lengths)
        order, edges = run(spec.group, (self._tables(shards), count), ("strict",))
        for number, own in enumerate(order.split(edges.diff().tolist())):
            values = take(self.values, take(self.sources, own), 0)
            if self.weights is not None:
                values.mul_(take(self.weights, own)[:, None])
            shape = shards.lengths[number], values.shape[1]
            found.append(sparse_rows(take(self.rows, own) - shards.starts[number], values, shape))
        return found

    def _sums(self, destinations: torch.Tensor, count: int) -> torch.Tensor:
        return gather_reduce(self.values, self.sources, destinations, count, weights=self.weights)

    def _tables(self, shards: Shards) -> torch.Tensor:
        starts = torch.tensor(shards.starts, device=self.rows.device)
        return torch.searchsorted(starts, self.rows, right=True) - 1
