"""Which rows of each table a process holds, and where they lie in its one array."""

import os
import socket
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
import torch.distributed as dist

from ..runtime import share_cores

_ELEMENTS_PER_SEED = 1 << 18


class Shards:
    """Splits each table's rows equally, as `Shard(0)` does. The last parts may be short or empty.

    Each rank keeps room for a full part of every table, so a row's place is known to all.
    """

    def __init__(self, lengths: Sequence[int], group: Any) -> None:
        self.lengths, self.group = lengths, group
        self._rank = 0 if group is None else dist.get_rank(group)
        ranks = 1 if group is None else dist.get_world_size(group)
        self._parts = [-(-length // ranks) for length in lengths]
        *self.starts, self.total = accumulate(self._parts, initial=0)
        self._spans = [slice(at, at + len(self.held(k))) for k, at in enumerate(self.starts)]
        self._meshes: dict[str, Any] = {}

    def layout(self, device: torch.device) -> torch.Tensor:
        """Returns each table's length, rows per rank and start, as `spec.table_rows` takes them."""
        columns = self.lengths, self._parts, self.starts
        return torch.tensor(list(zip(*columns, strict=True)), device=device)

    def held(self, table: int) -> range:
        part = self._parts[table]
        return range(self.lengths[table])[self._rank * part :][:part]

    def views(self, array: torch.Tensor) -> list[torch.Tensor]:
        return [array[span] for span in self._spans]

    def whole(self, table: int, part: torch.Tensor) -> torch.Tensor:
        """Returns the DTensor whose local shard is `part`, or `part` itself without a group."""
        if self.group is None:
            return part
        from torch.distributed.tensor import DeviceMesh, DTensor, Shard  # slow to import

        if (kind := part.device.type) not in self._meshes:
            self._meshes[kind] = DeviceMesh.from_group(self.group, kind)
        full = torch.empty(self.lengths[table], *part.shape[1:], device="meta")
        sizes = {"shape": full.shape, "stride": full.stride()}
        return DTensor.from_local(part, self._meshes[kind], [Shard(0)], **sizes)

    def join(self, settings: object) -> None:
        """Check that all ranks describe the same tables, and share each machine's cores."""
        if self.group is None:
            return
        host, cores = socket.gethostname(), os.sched_getaffinity(0)
        everyone = self._from_each_rank((settings, host, cores))
        for rank, (theirs, _, _) in enumerate(everyone):
            if theirs != settings:
                raise ValueError(f"EmbeddingTables: rank {rank} has {theirs}, not {settings}")
        share_cores(sum(other == host and bool(used & cores) for _, other, used in everyone))

    def fill_normal(self, array: torch.Tensor) -> None:
        """Fills `array` with standard normal numbers, which do not depend on the number of ranks.

        For that, each block of rows has its own seed.
        """
        seed = int(torch.randint(1 << 31, (), device="cpu"))
        seed = seed if self.group is None else self._from_each_rank(seed)[0]
        width, generator = array.shape[1], torch.Generator()
        step = max(_ELEMENTS_PER_SEED // width, 1)
        for table, view in enumerate(self.views(array)):
            held, length = self.held(table), self.lengths[table]
            for first in range(held.start - held.start % step, held.stop, step):
                generator.manual_seed(seed + first // step)
                shape = min(step, length - first), width
                block = torch.randn(shape, generator=generator, dtype=array.dtype, device="cpu")
                own = block[max(held.start - first, 0) : held.stop - first]
                view[max(first - held.start, 0) :][: len(own)] = own
            seed += -(-length // step)

    def _from_each_rank(self, value: object) -> list[Any]:
        values = [None] * dist.get_world_size(self.group)
        dist.all_gather_object(values, value, self.group)
        return values
