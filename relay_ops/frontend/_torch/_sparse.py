"""A sparse constant, such as a graph's adjacency matrix."""

from typing import NamedTuple

import torch
from tvm import relax

from topi.spec import Dim

from ... import _operators as ours
from ..._nodes import Node
from .. import _tensors as tensors


class SparseMatrix(NamedTuple):
    """A sparse matrix: its entries in row-major order, and CSR row offsets."""

    rows: Node
    columns: Node
    values: Node
    offsets: Node
    shape: tuple[Dim, Dim]

    @staticmethod
    def of(matrix: torch.Tensor) -> "SparseMatrix":
        entries = matrix.detach().cpu().to_sparse_coo().coalesce()
        rows, columns = entries.indices()
        offsets = torch.searchsorted(rows, torch.arange(len(matrix) + 1))
        wide = entries.values().to(torch.float32 if matrix.itemsize == 2 else matrix.dtype)
        parts = (relax.const(x.numpy().copy()) for x in (rows, columns, wide, offsets))
        return SparseMatrix._make([*parts, tuple(matrix.shape)])

    def dense(self, graph: tensors.Graph, dtype: str) -> Node:
        zeros = tensors.full(graph, self.shape, 0, dtype)
        values = tensors.cast(graph, self.values, dtype)
        return graph.emit(ours.index_put(zeros, (self.rows, self.columns), values))

    def times(self, graph: tensors.Graph, other: Node, dtype: str) -> Node:
        table, weights = (tensors.cast(graph, x, dtype) for x in (other, self.values))
        edges = self.columns, self.rows, self.shape[0]
        options = {"weights": weights, "offsets": self.offsets, "keep_dtype": True}
        return graph.emit(ours.gather_reduce(table, *edges, **options))

    def after(self, graph: tensors.Graph, other: Node, dtype: str) -> Node:
        """Returns `other @ self`."""
        table, weights = (tensors.cast(graph, x, dtype) for x in (other, self.values))
        columns, edges = tensors.permute(graph, table, [1, 0]), (self.rows, self.columns)
        sums = ours.gather_reduce(columns, *edges, self.shape[1], weights=weights, keep_dtype=True)
        return tensors.permute(graph, graph.emit(sums), [1, 0])
