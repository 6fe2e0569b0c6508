"""The steps of `a[mask]`, whose length depends on the data: count, and then list or read."""

from dataclasses import dataclass

from ._checks import Checks
from ._operator import Data, Indices, Length, Operator
from ._plans import Helper, Plan, Result
from ._tensors import Dim, Tensor, product

MASK_BLOCK = 1024  # long enough to make the one serial pass over the blocks negligible


@dataclass(frozen=True, eq=False)
class MaskedRead(Plan):
    """The `count` slices of `source` where `mask`, which covers its first axes, is true."""

    source: Tensor
    mask: Tensor
    starts: Tensor
    count: Dim

    @property
    def results(self) -> tuple[Result, ...]:
        row = self.source.shape[len(self.mask.shape) :]
        return (Result((self.count, *row), self.source.dtype),)

    @property
    def only_moves(self) -> bool:
        return True


@Operator
def mask_starts(check: Checks, mask: Data) -> Helper:
    """How many true elements precede each block of `mask`. The last entry is their total."""
    blocks = (product(mask.shape) + (MASK_BLOCK - 1)) // MASK_BLOCK
    return Helper("mask_starts", (mask,), ((blocks + 1,),))


@Operator
def mask_positions(check: Checks, mask: Data, starts: Indices, count: Length) -> Helper:
    """The flat positions of the `count` true elements of `mask`."""
    count = check.length("count", count)
    return Helper("mask_positions", (mask, starts, count), ((count,),))


@Operator
def mask_read(check: Checks, a: Data, mask: Indices, starts: Indices, count: Length) -> MaskedRead:
    """`a[mask]`, given the `mask_starts` of `mask` and its `count` of true elements."""
    covered = check.shape("a", a)[: len(mask.shape)]
    message = f"a mask of shape {mask.shape} covers axes of {covered}"
    check.same_shapes(mask.shape, covered, message, IndexError)
    return MaskedRead(a, mask, starts, check.length("count", count))
