"""The operators that read a table of 8-bit or 4-bit codes, and widen only the rows they use."""

from dataclasses import dataclass

from ._bags import embedding_bag
from ._checks import Checks
from ._operator import Data, Indices, Operator, OptionalIndices, OptionalValues, Values
from ._plans import Bags, Fusion, Plan, Result
from ._tensors import Operand, Tensor, is_float


@dataclass(frozen=True, eq=False)
class Quantized:
    """A table whose elements are `(code - zero_point) * scale + bias`.

    Scales, biases and zero points have one column per `block` table columns, and may have a single
    row that all rows share. Of two 4-bit codes in a byte, the low one comes first.
    """

    codes: Tensor
    scales: Tensor
    biases: Tensor | None
    zero_points: Tensor | None
    bits: int
    block: int
    width: int

    @property
    def widened(self) -> Tensor:
        return Tensor((self.codes.shape[0], self.width), self.scales.dtype)

    def checked(self, check: Checks) -> "Quantized":
        if self.bits not in (4, 8):
            raise check.error(ValueError, f"bits must be 8 or 4, not {self.bits!r}")
        if check.integer("block", self.block) < 1 or check.integer("width", self.width) < 0:
            message = f"rows of width {self.width} cannot have blocks of {self.block}"
            raise check.error(ValueError, message)
        if not is_float(self.scales.dtype):
            raise check.error(TypeError, f"scales must be floats, not {self.scales.dtype}")
        shape, dtype = check.indices("codes", self.codes), self.codes.dtype
        if dtype != "uint8" and (dtype, self.bits) != ("int8", 8):
            raise check.error(TypeError, f"{self.bits}-bit codes cannot have type {dtype}")
        row_bytes, blocks = -(-self.width * self.bits // 8), -(-self.width // self.block)
        message = f"codes {shape} must be a matrix with rows of {row_bytes} bytes"
        check.same_shapes(shape[1:], (row_bytes,), message)
        parts = {"scales": self.scales.shape}
        if self.biases is not None:
            parts["biases"] = check.values("biases", self.biases, self.scales.dtype)
        if self.zero_points is not None:
            parts["zero_points"] = check.indices("zero_points", self.zero_points)
        for name, part in parts.items():
            message = f"{name} {part} must have {blocks} columns, and the rows of codes or one row"
            check.same_shapes(part[1:], (blocks,), message)
            check.same_or_one(part[0], shape[0], message)
        return self


@dataclass(frozen=True, eq=False)
class QuantizedRead(Plan):
    table: Quantized
    indices: Tensor
    mode: str
    fill_value: Operand

    fusion = Fusion.BOTH_SIDES

    @property
    def results(self) -> tuple[Result, ...]:
        return (Result((*self.indices.shape, self.table.width), self.table.scales.dtype),)


@dataclass(frozen=True, eq=False)
class QuantizedBags(Plan):
    table: Quantized
    bags: Bags  # of the widened table

    @property
    def results(self) -> tuple[Result, ...]:
        return self.bags.results


@Operator
def quantized_take(
    check: Checks,
    scales: Data,
    codes: Indices,
    indices: Indices,
    biases: OptionalValues = None,
    zero_points: OptionalIndices = None,
    fill_value: Values = 0,
    *,
    bits: int,
    block: int,
    width: int,
    mode: str = "raise",
) -> QuantizedRead:
    """Rows of the table `(codes - zero_points) * scales + biases`."""
    table = Quantized(codes, scales, biases, zero_points, bits, block, width).checked(check)
    check.indices("indices", indices)
    check.scalar("fill_value", fill_value, scales.dtype)
    return QuantizedRead(table, indices, check.mode(mode), fill_value)


@Operator
def quantized_bag(
    check: Checks,
    scales: Data,
    codes: Indices,
    indices: Indices,
    biases: OptionalValues = None,
    zero_points: OptionalIndices = None,
    offsets: OptionalIndices = None,
    weights: OptionalValues = None,
    *,
    bits: int,
    block: int,
    width: int,
    reduce: str = "sum",
    mode: str = "raise",
    padding_idx: int | None = None,
    include_last_offset: bool = False,
) -> QuantizedBags:
    """`embedding_bag` of the table `(codes - zero_points) * scales + biases`."""
    table = Quantized(codes, scales, biases, zero_points, bits, block, width).checked(check)
    options = reduce, mode, padding_idx, include_last_offset, True
    bags = embedding_bag.check(check, (table.widened, indices, offsets, weights), options).plan
    assert isinstance(bags, Bags)
    return QuantizedBags(table, bags)
