"""Our operators in terms of PyTorch's own, which its ONNX exporter turns into standard ones.

Only that exporter uses this module. An invalid index is replaced by one past the end of its tensor,
so that the ONNX runtime rejects it too.
"""

from math import prod
from typing import Any

import torch

from topi import spec
from topi.spec import (
    DROPPING_MODES,
    Access,
    Call,
    Lookup,
    Read,
    Selection,
    Stride,
    Tensor,
    Unravel,
    Write,
)

from ._algebra import TensorAlgebra
from ._composites import composed

_TORCH_NAMES = {"add": "sum", "mean": "sum", "mul": "prod", "max": "amax", "min": "amin"}


def _where(condition: torch.Tensor, chosen: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    """As `torch.where`, but through int64 for types that ONNX Runtime's Where does not support.

    Those are booleans and most integer types.
    """
    dtype = chosen.dtype
    if dtype.is_floating_point or dtype.is_complex or dtype in (torch.int32, torch.int64):
        return torch.where(condition, chosen, other)
    return torch.where(condition, chosen.long(), other.long()).to(dtype)


class _OnnxAlgebra(TensorAlgebra):
    def apply(self, function: str, *operands: torch.Tensor) -> torch.Tensor:
        return _where(*operands) if function == "where" else super().apply(function, *operands)


def in_aten(call: Call) -> Any:
    ops = _OnnxAlgebra(call.operands[0].value.device, False)
    if isinstance(call.plan, Read):
        return _gather(call.plan)
    return _scatter(ops, call.plan) if type(call.plan) is Write else composed(ops, call)


def _gather(plan: Read) -> torch.Tensor:
    table, ids, kept = _as_rows(plan.selection)
    if plan.selection.mode in DROPPING_MODES:
        fill = plan.fill_value.value if isinstance(plan.fill_value, Tensor) else plan.fill_value
        rows = table.index_select(0, torch.where(kept, ids, 0))
        rows = _where(kept[:, None], rows, torch.as_tensor(fill).to(table))
    else:
        rows = table.index_select(0, torch.where(kept, ids, table.shape[0]))
    return rows.reshape(plan.selection.shape)


def _scatter(ops: TensorAlgebra, plan: Write) -> torch.Tensor:
    table, ids, kept = _as_rows(plan.selection)
    length, width = table.shape
    updates = spec.updates_of(ops, plan).reshape(ids.shape[0], width)
    # An extra row receives the dropped updates. An invalid index points past that row.
    refused = length if plan.selection.mode in DROPPING_MODES else length + 1
    ids = torch.where(kept, ids, refused)
    for mask in plan.selection.masks:
        ids = torch.where(_flat(_along(mask, plan.selection), plan.selection), ids, length)
    table, spread = torch.cat([table, table.new_zeros(1, width)]), ids[:, None].expand_as(updates)
    if plan.reduction == "update" or not plan.include_self:
        result = table.scatter(0, spread, updates)
    if plan.reduction != "update":
        wide = getattr(torch, spec.accumulator(plan.data.dtype))
        if not plan.include_self:  # any one update can stand in for a min or a max
            identity = {"add": 0, "mean": 0, "mul": 1}.get(plan.reduction)
            table = (
                result
                if identity is None
                else table.scatter(0, spread, torch.full_like(updates, identity))
            )
        result = table.to(wide).scatter_reduce(
            0, spread, updates.to(wide), _TORCH_NAMES[plan.reduction]
        )
        if plan.reduction == "mean":
            counts = ids.new_full((length + 1,), plan.include_self).scatter_add(
                0, ids, torch.ones_like(ids)
            )
            rounding = None if wide.is_floating_point else "floor"
            result = result.div(counts.clamp(min=1)[:, None].to(wide), rounding_mode=rounding)
    return result[:-1].to(table.dtype).reshape(plan.data.shape)


def _row_rank(selection: Selection) -> int:
    """Returns the number of trailing axes that the selection takes whole."""
    rank = 0
    for coordinate, axis in zip(
        selection.access.coordinates[::-1], range(len(selection.shape))[::-1], strict=False
    ):
        if not (isinstance(coordinate, Stride) and coordinate.whole and coordinate.axis == axis):
            break
        rank += 1
    return rank


def _leading(selection: Selection) -> Any:
    return selection.shape[: len(selection.shape) - _row_rank(selection)]


def _flat(tensor: torch.Tensor, selection: Selection) -> torch.Tensor:
    return tensor.expand(_leading(selection)).reshape(-1)


def _as_rows(selection: Selection) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Returns the data as a matrix, the selected row numbers, and a mask of those in range."""
    assert isinstance(selection.access.operand, Tensor)
    data, coordinates = selection.access.operand.value, selection.access.coordinates
    ids, axis = data.new_zeros((), dtype=torch.int64), 0
    kept = ids == 0
    for coordinate in coordinates[: len(coordinates) - _row_rank(selection)]:
        flat, rank = (
            (coordinate.flat, coordinate.rank)
            if isinstance(coordinate, Unravel)
            else (coordinate, 1)
        )
        length, axis = prod(data.shape[axis : axis + rank]), axis + rank
        if isinstance(flat, Lookup):
            assert isinstance(flat.index, Access)
            position = _resolved(_along(flat.index, selection).long(), length, flat.mode)
            kept = kept & (position >= 0) & (position < length)
        elif flat.axis is None:
            position = flat.start
        else:
            steps = (
                torch.arange(selection.shape[flat.axis], device=data.device) * flat.step
                + flat.start
            )
            position = steps.reshape(-1, *[1] * (len(_leading(selection)) - flat.axis - 1))
        ids = ids * length + position
    table = data.reshape(prod(data.shape[:axis]), prod(data.shape[axis:]))
    return table, _flat(ids, selection), _flat(kept, selection)


def _resolved(index: torch.Tensor, length: int, mode: str) -> torch.Tensor:
    if mode in ("raise", "fill"):
        return torch.where(index < 0, index + length, index)
    if mode == "clip":
        return index.clamp(0, length - 1)
    return index % length if mode == "wrap" else index


def _along(access: Access, selection: Selection) -> torch.Tensor:
    """Returns indices or a mask, reshaped to broadcast against the selection's leading axes."""
    assert isinstance(access.operand, Tensor)
    tensor, leading = access.operand.value, _leading(selection)
    shape = [1] * len(leading)
    for axis, coordinate in reversed(list(enumerate(access.coordinates))):
        step = coordinate.flat if isinstance(coordinate, Unravel) else coordinate
        assert isinstance(step, Stride)
        if step.axis is not None:
            shape[step.axis] = leading[step.axis]
        elif step is coordinate:
            tensor = tensor.select(axis, step.start)
    return tensor.reshape(shape)
