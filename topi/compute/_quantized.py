"""Gathers and bags that dequantise each element as they read it."""

from dataclasses import replace
from functools import partial

from tvm import te

from ..spec import Quantized, QuantizedBags, QuantizedRead, Tensor, accumulator, is_one
from ..tir import Coords, Expr, all_of, guarded, i64, none_dropped, position
from . import _bags
from ._reader import Reader, defines, element
from ._tensors import compute


@defines
def read(reader: Reader, plan: QuantizedRead) -> list[te.Tensor]:
    (result,), rows = plan.results, plan.table.codes.shape[0]

    def value(coords: Coords) -> Expr:
        row = position(plan.indices.value(*coords[:-1]), rows, plan.mode, reader.name, "axis 0")
        found = _dequantized(plan.table, row, coords[-1])
        fill = element(plan.fill_value, (), result.dtype)
        return guarded(all_of([reader.holds, none_dropped([row])]), found, fill)

    return [compute(result.shape, value, reader.name)]


@defines
def bags(reader: Reader, plan: QuantizedBags) -> list[te.Tensor]:
    table = replace(plan.bags.table, value=partial(_dequantized, plan.table))
    return _bags.bags(reader, replace(plan.bags, table=table))


def _dequantized(table: Quantized, row: Expr, column: Expr) -> Expr:
    wide = accumulator(table.scales.dtype)

    def of_block(part: Tensor, dtype: str) -> Expr:
        block = i64(0) if table.block >= table.width else column // table.block
        return part.value(i64(0) if is_one(part.shape[0]) else row, block).astype(dtype)

    if table.bits == 8:
        code = table.codes.value(row, column).astype("int32")
    else:
        pair = table.codes.value(row, column // 2).astype("int32")
        code = pair >> (column % 2).astype("int32") * 4 & 15
    if table.zero_points is not None:
        code = code - of_block(table.zero_points, "int32")
    value = code.astype(wide) * of_block(table.scales, wide)
    if table.biases is not None:
        value = value + of_block(table.biases, wide)
    return value.astype(table.scales.dtype)
