"""Twelve expressions, beside Numba, eager PyTorch and Inductor."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import takeput

from . import expression_loops, jobs
from .calls import Call
from .expression_cases import CASES


@dataclass(frozen=True)
class _Job:
    name: str
    scale: float

    def contenders(self) -> tuple[dict[str, Call], Any]:
        case = CASES[self.name]
        arrays = case.draw(self.scale)
        tensors = {
            k: torch.from_numpy(x) if isinstance(x, np.ndarray) else x for k, x in arrays.items()
        }
        rows = next((x[0] for x in arrays.values() if isinstance(x, tuple)), None)
        segments = {name: takeput.Segments(arrays[name], rows) for name in case.grouped}
        offsets = {name: np.r_[0, x.counts.cumsum()] for name, x in segments.items()}
        calls = {
            "takeput": partial(takeput.expression(case.text), **arrays | segments),
            "Numba": partial(expression_loops.compiled(self.name, False), **arrays | offsets),
            "Numba, prange": partial(
                expression_loops.compiled(self.name, True), **arrays | offsets
            ),
            "PyTorch": partial(case.in_pytorch, **tensors),
            "Inductor": partial(torch.compile(case.in_pytorch, dynamic=False), **tensors),
        }
        if self.name == "spmm":
            parts = torch.from_numpy(offsets["row"]), tensors["col"], tensors["w"]
            matrix = torch.sparse_csr_tensor(*parts, (rows, rows), check_invariants=False)
            calls["PyTorch, CSR"] = partial(torch.mm, matrix, tensors["x"])
        return calls, _away_from_zero


def _away_from_zero(result: Any) -> np.ndarray:
    """Results are compared by their ratio, which a sum that cancels would not bear."""
    array = np.asarray(result, np.float64)
    return array + 2 * np.abs(array).max()


def report(only: Sequence[str] | None, rounds: int, scale: float) -> str:
    if unknown := set(only or ()) - set(CASES):
        raise SystemExit(f"unknown expressions {sorted(unknown)}; there are {', '.join(CASES)}")
    return jobs.summary(list(jobs.race({x: _Job(x, scale) for x in only or CASES}, rounds)))
