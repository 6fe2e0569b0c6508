"""A mask's true elements: count them by blocks, then list or read each block's."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm import te, tirx

from ..spec import MASK_BLOCK, Dim, MaskedRead
from ..tir import TRUE, Buffer, Code, Expr, guarded, i64, product, unravel_index
from ._reader import Reader, defines
from ._tensors import compute, extern


def mask_starts(mask: te.Tensor) -> te.Tensor:
    """How many true elements precede each block of `mask`. The last entry is their total."""
    blocks = (product(mask.shape) + (MASK_BLOCK - 1)) // MASK_BLOCK

    def write(code: Code, starts: Buffer) -> None:
        with code.loop("block", blocks, tirx.ForKind.PARALLEL) as block:
            count = code.cell("count", tirx.const(0, "int16"))  # narrow, for more lanes
            with code.between("flat", *_block_range(mask, block)) as flat:
                is_true = mask(*unravel_index(flat, mask.shape))
                code.store(count, 0, count[0] + is_true.astype("int16"))
            code.store(starts, block + 1, i64(count[0]))
        with code.loop("once", 1, tirx.ForKind.PARALLEL):
            code.store(starts, 0, i64(0))
            with code.loop("block", blocks) as block:
                code.store(starts, block + 1, starts[block + 1] + starts[block])

    return extern("mask_starts", [((blocks + 1,), "int64")], write)[0]


def mask_total(starts: te.Tensor) -> te.Tensor:
    """The count of true elements, then a 0."""
    total = starts(i64(starts.shape[0]) - 1)
    return compute((2,), lambda coords: total * (1 - coords[0]), "mask_total")


def mask_positions(mask: te.Tensor, starts: te.Tensor, count: Dim) -> te.Tensor:
    def write(code: Code, positions: Buffer) -> None:
        with _each_true(code, mask, starts, count, TRUE) as (flat, slot):
            code.store(positions, slot, flat)

    return extern("mask_positions", [((count,), "int64")], write)[0]


@defines
def read(reader: Reader, plan: MaskedRead) -> list[te.Tensor]:
    (result,), mask = plan.results, plan.mask.value
    count, *row = result.shape

    def write(code: Code, out: Buffer) -> None:
        with (
            _each_true(code, mask, plan.starts.value, count, reader.holds) as (flat, slot),
            code.grid(row) as columns,
        ):
            # Unravel by the source's own lengths, so that a contiguous source needs no division.
            covered = plan.source.shape[: len(mask.shape)]
            value = plan.source.value(*unravel_index(flat, covered), *columns)
            code.store(out, [slot, *columns], value)

    return extern(reader.name, [(result.shape, result.dtype)], write)


@contextmanager
def _each_true(
    code: Code, mask: te.Tensor, starts: te.Tensor, count: Dim, holds: Expr
) -> Iterator[tuple[Expr, Expr]]:
    """Loops over the true elements. Yields each one's flat position, and how many precede it."""
    with code.loop("block", i64(starts.shape[0]) - 1, tirx.ForKind.PARALLEL) as block:
        slot = code.cell("slot", starts(block))
        # Another thread may have changed the mask since it was counted.
        end = code.once("end", guarded(holds, tirx.min(starts(block + 1), count), i64(0)))
        with (
            code.when(slot[0] < end),
            code.between("flat", *_block_range(mask, block)) as flat,
            code.when(mask(*unravel_index(flat, mask.shape))),
            code.when(slot[0] < end),
        ):
            yield flat, slot[0]
            code.store(slot, 0, slot[0] + 1)


def _block_range(mask: te.Tensor, block: Expr) -> tuple[Expr, Expr]:
    return block * MASK_BLOCK, tirx.min((block + 1) * MASK_BLOCK, product(mask.shape))
