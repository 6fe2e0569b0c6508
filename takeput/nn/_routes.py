"""Routes a batch's ids to the ranks that hold their rows, and the sums and gradients back.

A *piece* is the members of one bag that one rank holds. That rank sums the piece, so only ids and
sums are exchanged, and nothing at all for a rank that holds none of a bag.
"""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from topi import spec

from ..arrays import index_add, index_copy, run, take, wants_gradient
from ._batch import Batch


class Learning(IntEnum):
    """How much a rank's backward pass will exchange with the others."""

    NOTHING = 0
    RECORDS = 1  # gradients
    STEPS = 2  # gradients, and then whether to take a fused step


class Route(ABC):
    """The routing of one batch. Its attributes describe the members whose rows are on this rank."""

    rows: torch.Tensor
    offsets: torch.Tensor  # where each piece starts, then where the last one ends
    sources: torch.Tensor  # each member's row in what `spread` gives
    weights: torch.Tensor | None
    weights_learn: bool

    @abstractmethod
    def collect(self, sums: torch.Tensor) -> torch.Tensor:
        """Turns the sums of this rank's pieces into the caller's bags, of shape (B, T * dim)."""

    @abstractmethod
    def spread(self, gradients: torch.Tensor) -> torch.Tensor:
        """Turns the caller's (B * T, dim) bag gradients into those of this rank's pieces."""

    @abstractmethod
    def to_caller(self, numbers: torch.Tensor) -> torch.Tensor:
        """Sends one number per member back to the rank that asked, in the order of its ids."""


class Local(Route):
    def __init__(self, batch: Batch) -> None:
        self.rows, self.offsets, self.sources = batch.rows, batch.offsets, batch.bags
        self.weights = None if batch.weights is None else batch.weights.detach().clone()
        self.weights_learn = wants_gradient(batch.weights)
        self._shape = batch.table_count, batch.size

    def collect(self, sums: torch.Tensor) -> torch.Tensor:
        (tables, size), width = self._shape, sums.shape[1]
        if tables == 1:
            return sums
        result = sums.new_empty(size, tables * width)
        order = torch.arange(tables * size, device=sums.device).view(tables, size).t().reshape(-1)
        take(sums, order, 0, out=result.view(-1, width))
        return result

    def spread(self, gradients: torch.Tensor) -> torch.Tensor:
        return gradients

    def to_caller(self, numbers: torch.Tensor) -> torch.Tensor:
        return numbers


class Sharded(Route):
    """A route across ranks. For each call, every rank must construct one or call `refuse`."""

    def __init__(self, batch: Batch, table: torch.Tensor, learning: Learning, group: Any) -> None:
        self._group, ranks = group, dist.get_world_size(group)
        self._shape, weights = (batch.size, batch.table_count), batch.weights
        self._order, edges = run(spec.group, (batch.shards, ranks), ("strict",))
        rows, bags = take(batch.rows, self._order), take(batch.bags, self._order)
        begins = bags != bags.roll(1)
        begins[edges[edges < len(bags)]] = True
        firsts = begins.nonzero().view(-1)
        self._piece_bags = take(bags, firsts)
        members, pieces = (x.diff().tolist() for x in (edges, torch.searchsorted(firsts, edges)))
        if wants_gradient(weights):
            learning = max(learning, Learning.RECORDS)
        flags = False, weights is not None, wants_gradient(weights)
        sent = [_Header(*pair, *flags, learning) for pair in zip(members, pieces, strict=True)]
        received = _swap_headers(sent, None, table.device, group)
        self._members = members, [header.members for header in received]
        self._pieces = pieces, [header.pieces for header in received]
        self.weights_learn = any(header.weights_learn for header in received)

        # The lowest bit marks the first member of a piece.
        narrowest = torch.int32 if len(table) <= 1 << 30 else torch.int64
        marked = self._exchange((rows << 1 | begins).to(narrowest), *self._members).long()
        self.rows, begins = marked >> 1, marked & 1
        self.offsets = torch.cat([begins.nonzero().view(-1), begins.new_full((1,), len(begins))])
        self.sources, self.weights = begins.cumsum(0) - 1, None
        if any(header.has_weights for header in received):
            own = table.new_ones(len(rows)) if weights is None else weights.detach()
            self.weights = self._exchange(take(own, self._order), *self._members)

    @staticmethod
    def refuse(error: Exception, device: torch.device, group: Any) -> None:
        """Make the other ranks raise too, rather than wait for this one."""
        _swap_headers([_Header(failed=True)] * dist.get_world_size(group), error, device, group)

    def collect(self, sums: torch.Tensor) -> torch.Tensor:
        (size, tables), width = self._shape, sums.shape[1]
        pieces = self._exchange(sums, *reversed(self._pieces))
        result = sums.new_zeros(size, tables * width)
        bags = result.view(-1, width)
        index_add(bags, 0, self._piece_bags, pieces, out=bags, deterministic=True)
        return result

    def spread(self, gradients: torch.Tensor) -> torch.Tensor:
        return self._exchange(take(gradients, self._piece_bags, 0), *self._pieces)

    def to_caller(self, numbers: torch.Tensor) -> torch.Tensor:
        own = self._exchange(numbers, *reversed(self._members))
        return index_copy(own, 0, self._order, own)

    def _exchange(self, sent: torch.Tensor, giving: list[int], getting: list[int]) -> torch.Tensor:
        received = sent.new_empty(sum(getting), *sent.shape[1:])
        dist.all_to_all_single(received, sent.contiguous(), getting, giving, self._group)
        return received


class _Header(NamedTuple):
    """What one rank tells another before it sends any ids."""

    members: int = 0
    pieces: int = 0
    failed: bool = False
    has_weights: bool = False
    weights_learn: bool = False
    learning: int = Learning.NOTHING


def _swap_headers(
    headers: list[_Header], error: Exception | None, device: torch.device, group: Any
) -> list[_Header]:
    """Exchanges headers and returns those received. All ranks raise if the call cannot go on."""
    sent = torch.tensor(headers, dtype=torch.int64, device=device)
    dist.all_to_all_single(arrived := torch.empty_like(sent), sent, group=group)
    received = [_Header(*fields) for fields in arrived.tolist()]
    if any(header.failed for header in received):
        kinds = (kind for kind in (IndexError, TypeError, ValueError) if isinstance(error, kind))
        reports: list[Any] = [None] * len(headers)
        dist.all_gather_object(reports, error and (next(kinds, RuntimeError), str(error)), group)
        rank, (kind, message) = next(pair for pair in enumerate(reports) if pair[1])
        raise error or kind(f"{message} (on rank {rank})")
    levels = [header.learning for header in received]
    if (least := min(levels)) != (most := max(levels)):
        action = "records gradients" if least == Learning.NOTHING else "trains its tables"
        raise RuntimeError(
            f"EmbeddingTables: rank {levels.index(most)} {action} and rank "
            f"{levels.index(least)} does not, so the backward pass would wait for ever"
        )
    return received
