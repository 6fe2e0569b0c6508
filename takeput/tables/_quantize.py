"""Quantises floats to codes, a chunk of rows at a time."""

import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import as_data, is_tensor
from . import _file
from ._rows import RowFormat
from ._table import QuantizedTable, load_table

_CHUNK_ELEMENTS = 1 << 17  # small enough that a chunk's temporaries stay in cache


def quantize_table(
    array: Any,
    bits: int = 8,
    block: int | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
) -> QuantizedTable:
    """`array` in 8 or 4 bits, with a scale and an offset for each row, or each `block` of columns.

    With `path`, the table goes straight to that file and is mapped, so it need not fit in memory.
    """
    array = as_data("quantize_table", array)
    if array.ndim != 2:
        raise ValueError(f"quantize_table: a table has rank 2, not shape {tuple(array.shape)}")
    if array.is_complex() if is_tensor(array) else not np.can_cast(array.dtype, np.longdouble):
        raise TypeError(f"quantize_table: a table holds real numbers, not {array.dtype}")
    count, width = array.shape
    given = bits, width if block is None else block, width
    form = RowFormat._make(int(x) if isinstance(x, np.integer) else x for x in given).checked()
    form = form._replace(block=min(form.block, width))
    if path is not None:
        _file.write(Path(path), form, count, (chunk for _, chunk in _chunks(array, form)))
        return load_table(path, verify_checksum=False)
    rows = np.empty((count, form.row_bytes), np.uint8)
    for first, chunk in _chunks(array, form):
        rows[first : first + len(chunk)] = chunk
    return QuantizedTable(rows, form)


def _chunks(array: Any, form: RowFormat) -> Iterator[tuple[int, np.ndarray]]:
    step = max(_CHUNK_ELEMENTS // form.width, 1)
    for first in range(0, len(array), step):
        part = array[first : first + step]
        numbers = part.double().numpy(force=True) if is_tensor(part) else part
        yield first, _encoded(numbers, form, first)


def _encoded(given: np.ndarray, form: RowFormat, first: int) -> np.ndarray:
    rows, top = np.zeros((len(given), form.row_bytes), np.uint8), np.float32((1 << form.bits) - 1)
    codes, scales, offsets = form.parts(rows, np.float32)
    starts = np.arange(0, form.width, form.block)

    def per_column(numbers: np.ndarray) -> np.ndarray:
        return numbers if form.blocks == 1 else numbers.repeat(form.block, 1)[:, : form.width]

    with np.errstate(all="ignore"):
        values = np.asarray(given, np.float32)
        offsets[...] = np.minimum.reduceat(values, starts, 1)
        scales[...] = (np.maximum.reduceat(values, starts, 1) - offsets) / top
        if not (fits := np.isfinite(top * scales + offsets).all(1)).all():
            _refuse(given[fits.argmin()], first + int(fits.argmin()))
        steps = (values - per_column(offsets)) / per_column(np.where(scales > 0, scales, 1))
    levels = np.minimum(np.rint(steps, out=steps), top, out=steps).astype(np.uint8)
    if form.bits == 8:
        codes[...] = levels
    else:
        codes[...] = levels[:, ::2]
        codes[:, : form.width // 2] |= levels[:, 1::2] << 4
    return rows


def _refuse(row: np.ndarray, number: int) -> None:
    if np.isfinite(row).all():
        cause = f"spans {row.min()} to {row.max()}, which is too much for float32"
    else:
        column = np.isfinite(row).argmin()
        cause = f"holds {'a NaN' if np.isnan(row[column]) else 'an infinity'} in column {column}"
    raise ValueError(f"quantize_table: row {number} {cause}")
