"""The fused optimisers: one step for all the lookups of a backward pass, once it has ended.

Each module must take the step that `optimizer=None` and the same optimiser would give. Everything
that would make it differ is refused before any table changes.
"""

import warnings
from collections import defaultdict
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

from topi import spec

from ..arrays import run_unrecorded
from ..pytorch.backward_pass import at_end_of_pass
from ..pytorch.private import backward_hooks_of, has_scaled, is_replicated
from . import _scaling
from ._gradient import Gradient

if TYPE_CHECKING:
    from ._tables import EmbeddingTables

_OR_UNFUSED = "or use optimizer=None with one of PyTorch's optimisers"


def check_lookup(module: "EmbeddingTables", tables: list[torch.Tensor]) -> None:
    """Raises if a fused step could not be correct for the lookup that is being recorded."""
    if is_replicated(module, tables):
        raise RuntimeError(
            "EmbeddingTables: a fused optimiser would train each rank's copy apart: keep the "
            "tables outside DistributedDataParallel and FSDP and give them a process_group"
        )
    for number, table in enumerate(tables):
        if not table.is_leaf or backward_hooks_of(table):
            raise RuntimeError(
                f"EmbeddingTables: table {number} is computed from other tensors or has a gradient "
                f"hook, which a fused optimiser would bypass: use a plain parameter, {_OR_UNFUSED}"
            )
    if module.grad_scaler is None and _scaling.is_float16_autocast(tables[0].device):
        raise RuntimeError(f"EmbeddingTables: under float16 autocast, {_scaling.MISSING_SCALER}")


def refuse_ties(identities: list[int]) -> None:
    if len(set(identities)) < len(identities):
        raise ValueError(
            "EmbeddingTables: a fused optimiser cannot train tables that are tied: "
            f"keep one table and look it up twice, {_OR_UNFUSED}"
        )


def add_to_step(module: "EmbeddingTables", gradient: Gradient, asked: list[bool]) -> None:
    """Queues `gradient` for the step that ends the backward pass, for the tables in `asked`."""
    if any(asked) or module._shards.group is not None:  # the other ranks wait for this one
        at_end_of_pass(_take_steps, [(module, gradient.only(asked, module._shards))])


def _take_steps(lookups: list[tuple["EmbeddingTables", Gradient]]) -> None:
    parts = defaultdict(list)
    for module, gradient in lookups:
        parts[module].append(gradient)
    steps = [_OptimizerStep(module, Gradient.sum(own)) for module, own in parts.items()]
    if len(steps) > 1:
        refuse_ties([id(table) for step in steps for table in step.tables])
    scaler_skips = any(step.scaler and step.overflowed for step in steps)
    for step in steps:
        step.finish(scaler_skips)


class _OptimizerStep:
    """One module's step. The constructor runs every check, on all ranks, and changes no row."""

    def __init__(self, module: "EmbeddingTables", gradient: Gradient) -> None:
        self._module, self._gradient, self.tables = module, gradient, module.weights
        given, error = module.grad_scaler, None
        self.scaler = given if given is not None and given.is_enabled() else None
        try:
            self._check()
        except (RuntimeError, TypeError, ValueError) as refusal:
            error = refusal
        flags = error is not None, not gradient.is_finite(), self._others_overflowed()
        is_refused, self._is_not_finite, others_overflowed = self._on_any_rank(flags)
        if is_refused:
            raise error or RuntimeError("EmbeddingTables: another rank refused this step")
        self.overflowed = self._is_not_finite or others_overflowed

    def finish(self, scaler_skips: bool) -> None:
        module, device = self._module, self._gradient.values.device
        if self.scaler:
            _scaling.report(self.scaler, module, self._is_not_finite, device)
            if not scaler_skips:
                self._update_rows()
        elif self.overflowed:
            problem = "EmbeddingTables: the gradient is not finite, so this step was skipped"
            warnings.warn(problem, RuntimeWarning, stacklevel=1)
        else:
            self._update_rows()

    def _check(self) -> None:
        module = self._module
        module._prepare()
        for number, table in enumerate(self.tables):
            if table.grad is not None and table.requires_grad:
                raise RuntimeError(
                    f"EmbeddingTables: table {number} has a .grad that is not from its lookups, "
                    "as a tied head or a penalty leaves, and a fused optimiser would miss it: "
                    f"read table.detach() there and clear the .grad, {_OR_UNFUSED}"
                )
        if self.scaler and not has_scaled(self.scaler):
            raise RuntimeError(
                "EmbeddingTables: its grad_scaler has not scaled any loss. A copied or unpickled "
                "module has a copy of the scaler: set tables.grad_scaler to the one in use"
            )
        if module.grad_scaler is None and not module._has_stepped and _scaling.pass_looks_scaled():
            raise RuntimeError(
                f"EmbeddingTables: a GradScaler is in use, and {_scaling.MISSING_SCALER}"
            )

    def _others_overflowed(self) -> bool:
        """Whether another parameter's gradient overflowed, so that the scaler will skip its step.

        If the last overflow did not lower the scale, the scaler ignores that parameter, and so do
        we.
        """
        if not self.scaler:
            return False
        module, last = self._module, self._module._scale_at_overflow
        scale = self.scaler.get_scale() if _scaling.other_gradients_overflowed() else None
        module._scale_at_overflow = scale
        return scale not in (None, last)

    def _on_any_rank(self, flags: tuple[bool, ...]) -> tuple[bool, ...]:
        if (group := self._module._shards.group) is None:
            return flags
        counts = torch.tensor(flags, dtype=torch.int32, device=self._gradient.values.device)
        dist.all_reduce(counts, group=group)
        return tuple(count > 0 for count in counts.tolist())

    def _update_rows(self) -> None:
        module, (rows, sources, weights, values) = self._module, self._gradient
        table, numbers = module._table, (float(module.lr), float(module.eps))
        operands = table, rows, values, sources, *numbers, weights, module._accumulator
        run_unrecorded(spec.update_rows, operands, (module.dim,), table)
        # Make autograd refuse a gradient from rows that have changed since it saved them.
        torch.autograd.graph.increment_version([x for x in self.tables if x.requires_grad])
        module._has_stepped = True
