"""`a[key]` as an ONNX model."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from topi.spec import Checks, Tensor, check_integer, parts_of, place

from ._extras import needing

_OPSET, _IR_VERSION = 18, 8
_MAX_BOUND = 2**62  # past any axis, yet not int64's maximum, which ONNX Runtime treats specially


def index_to_onnx(shape: Sequence[int | str], dtype: Any, key: Any) -> Any:
    """An `onnx.ModelProto` from `input` to `output`. A name in `shape` is a symbolic dimension.

    Integers and slices become one Slice and at most one Squeeze, `None` an Unsqueeze, and one
    integer array a Gather.
    """
    onnx, check = needing("onnx"), Checks("index_to_onnx")
    lengths = [dim if isinstance(dim, str) else check.integer("a length", dim) for dim in shape]
    given = [
        np.asarray(x, None if len(x) else np.int64) if isinstance(x, list) else x
        for x in parts_of(key)
    ]
    given = [x.item() if isinstance(x, np.ndarray) and x.ndim == 0 else x for x in given]
    arrays = [x for x in given if isinstance(x, np.ndarray)]
    for number, array in enumerate(arrays):
        if array.dtype == bool or number:
            what = "a boolean mask" if array.dtype == bool else "a second index array"
            raise check.error(
                ValueError, f"cannot express {what}: {np.array2string(array, threshold=8)}"
            )
    placed = place(
        check,
        tuple(Tensor(x.shape, str(x.dtype)) if isinstance(x, np.ndarray) else x for x in given),
        len(lengths),
    )

    bounds: list[tuple[int, int, int, int]] = []  # start, end, axis, step
    squeezed, inserted = [], []
    result: list[Any] = []
    gathered_at = 0
    for part, axis in placed:
        if part is None:
            inserted.append(len(result))
            result.append(1)
        elif isinstance(part, int):
            check_integer(check, part, axis, lengths[axis])
            bounds.append((part, part + 1 or _MAX_BOUND, axis, 1))
            squeezed.append(axis)
        elif isinstance(part, Tensor):
            for extreme in (arrays[0].min(), arrays[0].max()) if arrays[0].size else ():
                check_integer(check, int(extreme), axis, lengths[axis])
            _refuse_if_moved(check, placed, bool(result))
            gathered_at = axis - len(squeezed)
            result += part.shape
        elif part == slice(None):
            result.append(lengths[axis])
        elif part is not ...:
            start, end, step, count = _slice_bounds(check, part, lengths[axis])
            bounds.append((start, end, axis, step))
            result.append(count)

    steps: list[tuple[str, list[Any], dict[str, int]]] = []
    steps += [("Slice", list(zip(*bounds, strict=True)), {})] if bounds else []
    steps += [("Squeeze", [squeezed], {})] if squeezed else []
    steps += [("Gather", arrays, {"axis": gathered_at})] if arrays else []
    steps += [("Unsqueeze", [inserted], {})] if inserted else []
    return _chain(onnx, steps or [("Identity", [], {})], np.dtype(dtype), lengths, result)


def _slice_bounds(
    check: Checks, part: slice, length: int | str
) -> tuple[int, int, int, int | None]:
    """Returns ONNX's start, end and step for a slice, and its length if that is known."""
    step = max(-_MAX_BOUND, min(part.step or 1, _MAX_BOUND))
    if isinstance(length, int):
        taken = range(*part.indices(length))
        return (
            (taken.start, taken.stop if taken.stop >= 0 else -_MAX_BOUND, step, len(taken))
            if taken
            else (0, 0, 1, 0)
        )
    first, last = (0, _MAX_BOUND) if step > 0 else (-1, -_MAX_BOUND)
    start, end = (
        default if bound is None else max(-_MAX_BOUND, min(bound, _MAX_BOUND))
        for bound, default in ((part.start, first), (part.stop, last))
    )
    if step < 0 and start < 0 and start <= end < 0:
        return 0, 0, 1, 0
    if step < 0 and start < -1 and end < 0:
        # On an axis shorter than -start, NumPy takes nothing but ONNX takes the first element.
        raise check.error(ValueError, f"cannot express {part} on the symbolic dimension {length!r}")
    return start, end, step, None


def _refuse_if_moved(check: Checks, placed: list[tuple[Any, int]], after_other_axes: bool) -> None:
    advanced = [k for k, (part, _) in enumerate(placed) if isinstance(part, int | Tensor)]
    if after_other_axes and advanced[-1] - advanced[0] >= len(advanced):
        number = next(part for part, _ in placed if isinstance(part, int))
        problem = (
            f"the integer {number} apart from the index array, which moves its axes to the front"
        )
        raise check.error(ValueError, f"cannot express {problem}")


def _chain(
    onnx: Any, steps: list[tuple[str, list[Any], dict[str, int]]], dtype: np.dtype, *shapes: Any
) -> Any:
    helper, nodes, constants = onnx.helper, [], []
    names = ["input", *(operator.lower() for operator, _, _ in steps[:-1]), "output"]
    for (operator, operands, attributes), source, target in zip(
        steps, names, names[1:], strict=False
    ):
        tensors = [
            onnx.numpy_helper.from_array(
                np.asarray(operand, np.int64), f"{operator.lower()}_{number}"
            )
            for number, operand in enumerate(operands, 1)
        ]
        constants += tensors
        nodes.append(
            helper.make_node(operator, [source, *(x.name for x in tensors)], [target], **attributes)
        )
    element = helper.np_dtype_to_tensor_dtype(dtype)
    ends = (
        [helper.make_tensor_value_info(name, element, shape)]
        for name, shape in zip(("input", "output"), shapes, strict=True)
    )
    graph = helper.make_graph(nodes, "index", *ends, constants)
    opsets = [helper.make_opsetid("", _OPSET)]
    return helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="takeput"
    )
