"""Turns a call on arrays into a kernel launch, by the short path in C or else in Python."""

from collections.abc import Sequence
from itertools import product
from operator import is_
from typing import Any

from topi.spec import Call, Operator, Tensor

from .. import runtime
from ..runtime import short_path
from ._holders import NUMPY, Array, Holder, holder_of
from ._indirect import on_plain_copies
from ._launch import Launch
from ._numbers import ARITHMETIC_TYPES
from ._operands import as_operands, as_out, as_value_array, refuse_misplaced_out
from ._overlap import check_out, is_same_view, refuse_overlap
from ._pytorch import dynamo_is_tracing, under_dynamo

_MAX_RANK = 32  # compilation slows with rank, and NumPy before 2.0 allowed no more


def run(
    operator: Operator,
    operands: tuple[Any, ...],
    attributes: tuple[Any, ...],
    out: Any = None,
    deterministic: bool = False,
) -> Any:
    """Runs an operator and returns its result, or a tuple of results.

    `operands` and `attributes` are as `Operator.split` returns them.
    """
    if dynamo_is_tracing():
        return under_dynamo().traced_run(operator, operands, attributes, out, deterministic)
    recipes = runtime.kernels.recipes
    result = short_path.run(operator, operands, attributes, out, deterministic, recipes)
    if result is not None:
        return result
    refuse_misplaced_out(operator, operands, attributes)
    holder = holder_of(operands[0])
    arrays = as_operands(operator, holder.autocast(operator, operands, out), holder)
    target = None if out is None else as_out(operator.name, holder, out, arrays[0])
    if holder.must_record((*arrays, target)):
        return holder.record(operator, arrays, attributes, target, deterministic)
    result = run_unrecorded(operator, arrays, attributes, target, deterministic)
    return result if out is None else out


def run_unrecorded(
    operator: Operator,
    operands: tuple[Any, ...],
    attributes: tuple[Any, ...],
    out: Any = None,
    deterministic: bool = False,
) -> Any:
    """Like `run`, but converts no operands and bypasses autograd."""
    recipes = runtime.kernels.recipes
    result = short_path.run(operator, operands, attributes, out, deterministic, recipes)
    if result is not None:
        return result
    call = checked(operator, operands, attributes)
    return _run_checked(holder_of(operands[0]), call, attributes, out, deterministic)


def checked(operator: Operator, operands: Sequence[Any], attributes: Sequence[Any]) -> Call:
    holder = holder_of(operands[0])

    def describe(operand: Any) -> Any:
        if not isinstance(operand, holder.type):
            return operand
        if (rank := operand.ndim) > _MAX_RANK:
            raise ValueError(f"{operator.name}: rank {rank} is above the limit, {_MAX_RANK}")
        return Tensor(tuple(operand.shape), holder.dtype_name(operand), operand)

    return operator.check(holder.checks(operator.name), list(map(describe, operands)), attributes)


def _check_destination(holder: Holder[Any], call: Call, out: Array) -> bool:
    """Returns whether the call is in place. Raises unless `out` can take its result.

    In an in-place call, any further results overwrite the operands that they update.
    """
    name, data, (result, *further) = call.operator.name, call.operands[0], call.plan.results
    check_out(name, holder, out, result.shape, result.dtype)
    in_place = is_same_view(holder, out, data.value) and result.updates is data
    written: list[tuple[Tensor | None, Array]] = [(data if in_place else None, out)]
    for other in further:
        if not in_place or other.updates is None:
            raise ValueError(f"{name}: with several results, out can only be the updated array")
        written.append((other.updates, other.updates.value))
        check_out(name, holder, other.updates.value, other.shape, other.dtype)
    labelled = zip(call.operator.labels(len(call.operands)), call.operands, strict=True)
    for (label, operand), (updated, array) in product(labelled, written):
        if isinstance(operand, Tensor) and operand is not updated:
            refuse_overlap(name, holder, array, operand.value, label)
    return in_place


def _run_checked(
    holder: Holder[Any], call: Call, attributes: tuple[Any, ...], out: Any, deterministic: bool
) -> Any:
    operator, operands, moves = call.operator, call.with_operands({}), call.plan.only_moves
    in_place = out is not None and _check_destination(holder, call, out)
    if not moves and (dtype := call.operands[0].dtype) not in ARITHMETIC_TYPES:
        raise TypeError(f"{operator.name}: type {dtype} can be moved, but not computed with")

    def again(others: Sequence[Any], into: Any) -> Any:
        return run_unrecorded(operator, tuple(others), attributes, into, deterministic)

    # A kernel can move NumPy elements of any byte order and alignment. PyTorch's conjugate and
    # negative views must be resolved first, even for a move.
    arrays = [x for x in (*operands, out) if isinstance(x, holder.type)]
    if not (moves and holder is NUMPY) and not all(map(holder.is_plain, arrays)):
        return on_plain_copies(run_unrecorded, holder, call, out, in_place, deterministic)
    data = operands[0]
    if moves and out is not None and out.dtype != data.dtype:
        out[...] = again(operands, None)  # `out` has the other byte order
        return out
    launch = Launch(holder, call, out, in_place, deterministic)
    stored = [
        as_value_array(operator.name, x, holder, data)
        if role.has_data_type and not launch.takes(x)
        else x
        for role, x in zip(operator.roles_of(len(operands)), operands, strict=True)
    ]
    return launch.run(attributes) if all(map(is_, stored, operands)) else again(stored, out)
