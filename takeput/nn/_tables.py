"""Many embedding tables, looked up together and trained in the backward pass."""

import math
import operator
from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from topi import spec

from ..arrays import wants_gradient
from ..runtime import use_openmp_threads
from ._batch import Batch, located
from ._lookup import TableLookup
from ._packed import Packed, local, with_own_storage
from ._routes import Learning, Local, Route, Sharded
from ._shards import Shards
from ._step import check_lookup, refuse_ties

_ADAGRAD = "rowwise_adagrad"
_OPTIMIZERS = (None, "sgd", _ADAGRAD)
_WEIGHT, _ACCUMULATOR = "weight", "accumulator"


class EmbeddingTables(torch.nn.Module):
    """Embedding bags over tables of shape `(rows[t], dim)`, initialised from a standard normal.

    With an `optimizer`, each backward pass ends with one step on the rows that were read in
    training mode, and leaves no gradient; a scaled loss needs its `grad_scaler`. Without one it
    leaves gradients, which are sparse unless the tables are sharded. With a `process_group`, each
    rank holds a part of every table and passes its own batch, and all ranks must make each call
    and each backward pass.
    """

    grad_scaler: torch.amp.GradScaler | None = None
    _has_stepped = False
    _scale_at_overflow: float | None = None

    def __init__(
        self,
        rows: Sequence[int],
        dim: int,
        mode: str = "sum",
        optimizer: str | None = None,
        lr: float = 0.01,
        eps: float = 1e-8,
        process_group: Any = None,
        *,
        device: Any = None,
        dtype: torch.dtype | None = None,
        grad_scaler: torch.amp.GradScaler | None = None,
    ) -> None:
        super().__init__()
        self.rows, self.dim = tuple(map(operator.index, rows)), operator.index(dim)
        self.mode, self.optimizer, self.lr, self.eps = mode, optimizer, lr, eps
        self.grad_scaler = grad_scaler
        self._shards = shards = Shards(self.rows, process_group)
        shards.join((self.rows, self.dim, mode, optimizer, lr, eps, dtype))
        self._check_settings()
        self._arrays: dict[str, Packed] = {}
        self._register(_WEIGHT, torch.empty(shards.total, dim, device=device, dtype=dtype))
        self._check_type()
        if optimizer == _ADAGRAD:
            self._register(_ACCUMULATOR, self._table.new_empty(shards.total))
        self._layout = shards.layout(self._table.device)
        if not self._table.is_meta:
            self.reset_parameters()

    @property
    def weights(self) -> list[torch.Tensor]:
        """Each table. With a process group they are DTensors, sharded by row."""
        return self._tensors(_WEIGHT)

    @property
    def accumulators(self) -> list[torch.Tensor]:
        """Row-wise Adagrad's one number for each row of each table. Empty for other optimisers."""
        return self._tensors(_ACCUMULATOR) if _ACCUMULATOR in self._arrays else []

    def reset_parameters(self) -> None:
        self._pack()
        self._shards.fill_normal(self._table)
        if _ACCUMULATOR in self._arrays:
            self._arrays[_ACCUMULATOR].array.zero_()

    @torch.compiler.disable
    def forward(
        self, indices: Any, offsets: Any, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """Returns shape (B, T * dim). The T * B + 1 `offsets` list the bags table by table."""
        use_openmp_threads()
        tables = self.weights
        batch, route = self._routed(indices, offsets, weights, tables)
        if route.weights_learn and (weights is None or not weights.requires_grad):
            # Other ranks need this one's part of their weights' gradients.
            weights = self._table.new_empty(len(batch.rows)).requires_grad_()
        sums = TableLookup.apply(self, route, weights, *tables)
        if self.mode == "sum":
            return sums
        sizes = batch.offsets.diff().view(len(tables), batch.size).t().clamp(min=1)
        return (sums.view(*sizes.shape, self.dim) / sizes[..., None]).reshape(sums.shape)

    def extra_repr(self) -> str:
        return f"{list(self.rows)}, {self.dim}, mode={self.mode!r}, optimizer={self.optimizer!r}"

    @property
    def _table(self) -> torch.Tensor:
        return self._arrays[_WEIGHT].array

    @property
    def _accumulator(self) -> torch.Tensor | None:
        return self._arrays[_ACCUMULATOR].array if self.optimizer == _ADAGRAD else None

    def _register(self, kind: str, array: torch.Tensor) -> None:
        for number, view in enumerate(self._shards.views(array)):
            whole, name = self._shards.whole(number, view.data), f"{kind}_{number}"
            if kind == _WEIGHT:
                self.register_parameter(name, torch.nn.Parameter(whole))
            else:
                self.register_buffer(name, whole)
        self._arrays[kind] = Packed(self._shards)
        self._arrays[kind].adopt(array, list(map(local, self._tensors(kind))), is_shared=False)

    def _tensors(self, kind: str) -> list[torch.Tensor]:
        held = self._parameters if kind == _WEIGHT else self._buffers  # far faster than getattr
        return [held[x] if x in held else getattr(self, x) for x in _names(kind, len(self.rows))]

    def _check_settings(self) -> None:
        if not self.rows or min(self.rows) < 0:
            raise ValueError(
                f"EmbeddingTables: rows must list each table's length, not {self.rows}"
            )
        if not 0 < self.dim <= spec.MAX_UPDATED_WIDTH:
            limits = f"from 1 to {spec.MAX_UPDATED_WIDTH}"
            raise ValueError(f"EmbeddingTables: dim must be {limits}, not {self.dim}")
        for name, allowed in ("mode", ("sum", "mean")), ("optimizer", _OPTIMIZERS):
            if (given := getattr(self, name)) not in allowed:
                raise ValueError(f"EmbeddingTables: unknown {name} {given!r}; use one of {allowed}")
        for name in "lr", "eps":
            if not 0 <= (given := getattr(self, name)) < math.inf:
                raise ValueError(f"EmbeddingTables: {name} must be 0 or more, not {given}")
        if not isinstance(self.grad_scaler, torch.amp.GradScaler | None):
            given = type(self.grad_scaler).__name__
            raise TypeError(f"EmbeddingTables: grad_scaler must be a GradScaler, not {given}")

    def _check_type(self) -> None:
        if (dtype := self._table.dtype) not in (torch.float32, torch.float64):
            raise TypeError(f"EmbeddingTables: tables must be float32 or float64, not {dtype}")

    def _routed(
        self, indices: Any, offsets: Any, weights: Any, tables: list[torch.Tensor]
    ) -> tuple[Batch, Route]:
        group, learns = self._shards.group, any(map(wants_gradient, tables))
        steps = learns and self.training and self.optimizer is not None
        try:
            if steps:
                check_lookup(self, tables)
            self._prepare()
            if weights is not None and self.mode != "sum":
                raise ValueError(f"EmbeddingTables: weights go with mode='sum', not {self.mode!r}")
            batch = located(indices, offsets, weights, self._layout, self._table)
        except Exception as error:
            if group is not None:
                Sharded.refuse(error, self._table.device, group)
            raise
        if group is None:
            return batch, Local(batch)
        learning = Learning.STEPS if steps else Learning.RECORDS if learns else Learning.NOTHING
        return batch, Sharded(batch, self._table, learning, group)

    def _prepare(self) -> None:
        """Checks the settings, which may have been changed, and packs the tables."""
        self._pack()
        self._check_settings()
        self._check_type()
        if self.optimizer == _ADAGRAD and _ACCUMULATOR not in self._arrays:
            raise ValueError(f"EmbeddingTables: {_ADAGRAD} can only be chosen at construction")

    def _pack(self) -> None:
        """Puts the tables in one array again, after `to`, a copy or an assignment."""
        for kind, packed in self._arrays.items():
            if packed.holds(tensors := self._tensors(kind)):
                continue
            if self.optimizer is not None:
                refuse_ties(
                    [x.data_ptr() for x in map(local, tensors) if x.nbytes and not x.is_meta]
                )
            packed.pack(tensors, (self.dim,) if kind == _WEIGHT else ())
            self._layout = self._shards.layout(packed.array.device)

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        super()._apply(*args, **kwargs)
        self._pack()  # repack now, to free the old array
        return self

    def __getstate__(self) -> dict[str, Any]:
        self._pack()
        # The arrays come first, as pickling them for another process moves the tables to shared
        # memory.
        return {"_arrays": self._arrays} | super().__getstate__() | {"_has_stepped": False}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._arrays = {  # an older pickle holds a plain copy of each array
            kind: x if isinstance(x, Packed) else Packed(self._shards)
            for kind, x in self._arrays.items()
        }
        self._pack()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        """Gives each table in shared memory its own storage, since safetensors refuses views."""
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if keep_vars or self._shards.group is not None:
            return
        for kind, packed in self._arrays.items():
            if packed.is_shared and packed.holds(self._tensors(kind)):
                for name in (prefix + x for x in _names(kind, len(self.rows))):
                    destination[name] = with_own_storage(destination[name])


@cache
def _names(kind: str, count: int) -> list[str]:
    return [f"{kind}_{number}" for number in range(count)]
