"""The jobs that the kit checks and times on a GPU. Their data is drawn there, by PyTorch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import takeput

from . import calls
from .expression_cases import CASES
from .workloads import ROWS, VARIATIONS, WRITES, Workload

Tensor = torch.Tensor
_ZIPF_EXPONENT = 1.2
_NODES, _EDGES = 500_000, 8_000_000
# How many more indices, and how much longer a table, it takes to fill an H100.
_FILL = {
    "R1": (64, 4),
    "R2": (16, 4),
    "R7": (1, 4096),
    "R8": (16, 1),
    "R9": (16, 1),
    "R10": (32, 4),
}
_EXPRESSION_FILL = 8
_USUAL_FILL = (8, 4)
_VARIED = """R3-12 R3-50 R3-300 R3-f16 R5-i32 R10-12 R10-50 R10-300 R10-f16 R10-zipf W2-zipf W3-12
W3-50 W3-f16 W3-zipf W3-sorted"""


@dataclass(frozen=True)
class Job:
    ours: Callable[[str], Tensor]  # of the index mode
    peers: list[calls.Call]  # PyTorch's spellings
    exact: Callable[[], Tensor]  # the answer of the next call, in float64 if it is a total
    bytes_moved: int
    tolerance: float = 0  # as a part of the answer's largest magnitude
    indices: Tensor | None = None  # the call must refuse these, once one is out of range
    written: Tensor | None = None  # and must then leave this as it was


@dataclass(frozen=True)
class Draw:
    """Seeded data on a device. `scale` multiplies the lengths that fill an H100."""

    device: str
    scale: float
    generator: torch.Generator = field(init=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "generator", torch.Generator(self.device).manual_seed(0))

    def length(self, filling: int) -> int:
        return max(int(filling * self.scale), 3)

    def floats(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.rand(shape, generator=self.generator, device=self.device).to(dtype)

    def ids(self, limit: int, *shape: int, order: str = "uniform") -> Tensor:
        """`order` is uniform, sorted, zipf, or hub for half of the ids on one row."""
        if order == "zipf":
            ranks = (1 - self.floats(*shape).double()) ** (1 / (1 - _ZIPF_EXPONENT))
            return (ranks.clamp(max=2**62).long() - 1) % limit
        ids = torch.randint(limit, shape, generator=self.generator, device=self.device)
        if order == "hub":
            return ids.masked_fill(self.floats(*shape) < 0.5, limit // 2)
        return ids.sort().values if order == "sorted" else ids


def _indexing(row: Workload, fill: tuple[float, float], draw: Draw) -> Job:
    row = row.scaled(*(factor * draw.scale for factor in fill))
    kind, dtype = row.kind, getattr(torch, row.dtype)
    table = draw.floats(*row.shape, dtype=dtype)
    table = table.T if kind == "take_transposed" else table
    indices = draw.ids(row.axis_length, *row.index_shape, order=row.order)
    indices = indices.to(getattr(torch, row.index_dtype))
    values = [draw.floats(*row.index_shape, *row.shape[1:], dtype=dtype)] * (kind in WRITES)
    peers = calls.pytorch(kind, table, indices, *values)

    def exact() -> Tensor:
        if kind == "index_copy":  # PyTorch lets any of a row's updates win
            turns = torch.arange(len(indices), device=draw.device)
            last = turns.new_full((len(table),), -1).scatter_reduce_(0, indices, turns, "amax")
            return torch.where(last[:, None] < 0, table, values[0][last])
        if kind != "bag" and not values:
            return peers[0]()
        return calls.pytorch(kind, table.double(), indices, *(x.double() for x in values))[0]()

    # An atomic sum rounds at each update, and a skewed destination gets millions of them.
    rounding = 1e-2 if row.order == "zipf" and values else max(1e-5, torch.finfo(dtype).eps)
    return Job(
        lambda mode: calls.ours(kind, table, indices, *values, mode=mode)(),
        peers,
        exact,
        row.bytes_moved,
        rounding if kind in ("bag", "put_add", "index_add") else 0,
        indices,
        table if values else None,
    )


def _past_32_bits(draw: Draw) -> Job:
    rows, width = draw.length(2**21 + 2**17), 1024
    table = torch.empty(rows, width, dtype=torch.uint8, device=draw.device)
    table.random_(generator=draw.generator)
    ids = draw.ids(rows, rows)
    select = partial(table.index_select, 0, ids)
    return Job(partial(takeput.take, table, ids, 0), [select], select, 2 * table.nbytes, 0, ids)


def _scattered(values: Tensor, ids: Tensor, count: int, reduce: str) -> Tensor:
    zeros = values.new_zeros(count, *values.shape[1:])
    if reduce == "sum":
        return zeros.index_add_(0, ids, values)
    spread = ids.view(-1, *[1] * (values.ndim - 1)).expand_as(values)
    name = "amax" if reduce == "max" else reduce
    return zeros.scatter_reduce_(0, spread, values, name, include_self=False)


def _segments(
    draw: Draw,
    row: tuple[int, ...] = (64,),
    reduce: str = "sum",
    order: str = "uniform",
    grouped: bool = False,
    count: int = _NODES,
    members: int = _EDGES,
) -> Job:
    count, members = draw.length(count), draw.length(members)
    values, ids = draw.floats(members, *row), draw.ids(count, members, order=order)
    segments = takeput.Segments(ids, count) if grouped else ids
    peers = [partial(_scattered, values, ids, count, reduce)]
    if order == "sorted":
        lengths = ids.bincount(minlength=count)
        peers.append(partial(torch.segment_reduce, values, reduce, lengths=lengths, unsafe=True))
    return Job(
        partial(takeput.segment_reduce, values, segments, count, reduce, 0),
        peers,
        lambda: _scattered(values.double(), ids, count, reduce),
        values.nbytes + ids.nbytes + count * values[0].nbytes,
        1e-5,
        None if grouped else ids,
    )


def _softmax(draw: Draw, grouped: bool) -> Job:
    count, members = draw.length(_NODES), draw.length(_EDGES)
    values, ids = draw.floats(members, 8), draw.ids(count, members)

    def softmax(values: Tensor) -> Tensor:
        powers = (values - _scattered(values, ids, count, "max")[ids]).exp()
        return powers / _scattered(powers, ids, count, "sum")[ids]

    segments = takeput.Segments(ids, count) if grouped else ids
    return Job(
        partial(takeput.segment_softmax, values, segments, count, 0),
        [partial(softmax, values)],
        lambda: softmax(values.double()),
        2 * values.nbytes + ids.nbytes,
        1e-5,
        None if grouped else ids,
    )


def _grouping(draw: Draw) -> Job:
    count, members = draw.length(_NODES), draw.length(_EDGES)
    ids = draw.ids(count, members)

    def in_pytorch() -> Tensor:
        edges = torch.arange(count + 1, device=draw.device)
        return torch.searchsorted(ids.sort(stable=True).values, edges).diff()

    def ours(mode: str) -> Tensor:
        return takeput.Segments(ids, count, mode).counts

    return Job(ours, [in_pytorch], in_pytorch, 2 * ids.nbytes, 0, ids)


def _messages(draw: Draw, order: str = "uniform", grouped: bool = False) -> Job:
    count, edges = draw.length(_NODES), draw.length(_EDGES)
    table, weights = draw.floats(count, 64), draw.floats(edges)
    sources, ids = draw.ids(count, edges), draw.ids(count, edges, order=order)

    def plain(table: Tensor) -> Tensor:
        return _scattered(table[sources] * weights[:, None], ids, count, "sum")

    peers, segments = [partial(plain, table)], ids
    if grouped:
        segments, points = takeput.Segments(ids, count), torch.stack([ids, sources])
        matrix = torch.sparse_coo_tensor(points, weights, (count, count), check_invariants=False)
        peers.append(partial(torch.mm, matrix.to_sparse_csr(), table))
    return Job(
        partial(takeput.gather_reduce, table, sources, segments, count, "sum", weights),
        peers,
        lambda: plain(table.double()),
        edges * (table[0].nbytes + 20) + table.nbytes,
        1e-5,
        sources,
    )


def _dots(draw: Draw, row: tuple[int, ...]) -> Job:
    count, edges = draw.length(_NODES), draw.length(_EDGES)
    a, b = draw.floats(count, *row), draw.floats(count, *row)
    rows, columns = draw.ids(count, edges), draw.ids(count, edges)
    return Job(
        partial(takeput.gather_dot, a, rows, b, columns),
        [lambda: (a[rows] * b[columns]).sum(-1)],
        lambda: (a.double()[rows] * b.double()[columns]).sum(-1),
        edges * (2 * a[0].nbytes + 16),
        1e-5,
        columns,
    )


def _ragged_bags(draw: Draw) -> Job:
    rows, bags, members = draw.length(4_000_000), draw.length(65_536), draw.length(2_600_000)
    table, ids = draw.floats(rows, 64), draw.ids(rows, members)
    offsets = functional.pad(draw.ids(members, bags - 1, order="sorted"), (1, 0))
    return Job(
        partial(takeput.embedding_bag, table, ids, offsets, "mean", None),
        [partial(functional.embedding_bag, ids, table, offsets)],
        lambda: functional.embedding_bag(ids, table.double(), offsets),
        members * (table[0].nbytes + 8),
        1e-5,
        ids,
    )


def _training_step(draw: Draw, optimizer: str, width: int, order: str = "uniform") -> Job:
    """Eight tables, with bags of 20. PyTorch gets them as one, with sparse gradients."""
    tables, rows, batch, rate = 8, draw.length(250_000), draw.length(16_384), 0.01
    ours = takeput.nn.EmbeddingTables(
        [rows] * tables, width, optimizer=optimizer, lr=rate, device=draw.device
    )
    theirs = torch.cat(ours.weights).detach().requires_grad_()
    kind = torch.optim.SGD if optimizer == "sgd" else torch.optim.Adagrad
    their_optimizer = kind([theirs], rate)
    ids = draw.ids(rows, tables, batch, 20, order=order)
    stacked = ids + rows * torch.arange(tables, device=draw.device)[:, None, None]
    offsets = torch.arange(0, ids.numel() + 1, 20, device=draw.device)
    incoming = draw.floats(batch, tables * width)
    by_bag = incoming.view(batch, tables, width).transpose(0, 1).reshape(-1, width)

    def step(mode: str) -> Any:
        ours(ids.view(-1), offsets).backward(incoming)
        return ours.weights

    def their_step() -> None:
        their_optimizer.zero_grad()
        bags = functional.embedding_bag(stacked.view(-1, 20), theirs, mode="sum", sparse=True)
        bags.backward(by_bag)
        their_optimizer.step()

    def exact() -> Tensor:
        by_member = by_bag.double().repeat_interleave(20, 0)
        gradient = _scattered(by_member, stacked.view(-1), tables * rows, "sum")
        if ours.accumulators:
            grown = torch.cat(ours.accumulators) + gradient.square().mean(1)
            gradient /= grown.sqrt()[:, None] + ours.eps
        return torch.cat(ours.weights).detach() - rate * gradient

    return Job(step, [their_step], exact, 4 * 4 * width * math.prod(ids.shape), 1e-5, ids)


def _expression(name: str, draw: Draw) -> Job:
    case = CASES[name]
    plain = {
        k: torch.from_numpy(x).to(draw.device) if isinstance(x, np.ndarray) else x
        for k, x in case.draw(_EXPRESSION_FILL * draw.scale).items()
    }
    rows = next((x[0] for x in plain.values() if isinstance(x, tuple)), None)
    given = plain | {k: takeput.Segments(plain[k], rows) for k in case.grouped}
    functions = {mode: takeput.expression(case.text, mode) for mode in ("strict", "skip")}
    wide = {
        k: x.double() if getattr(x, "dtype", None) == torch.float32 else x for k, x in plain.items()
    }
    return Job(
        lambda mode: functions[mode](**given),
        [partial(case.in_pytorch, **plain)],
        partial(case.in_pytorch, **wide),
        sum(getattr(x, "nbytes", 0) for x in plain.values()),
        1e-5,
    )


def _filling(row: Workload) -> Callable[[Draw], Job]:
    base = row.name.partition("-")[0]
    return partial(_indexing, row, _FILL.get(base, _USUAL_FILL))


JOBS: dict[str, Callable[[Draw], Job]] = {
    **{name: _filling(row) for name, row in ROWS.items()},
    **{name: _filling(VARIATIONS[name]) for name in _VARIED.split()},
    # At the sizes that suit a CPU, a GPU mostly waits for the host.
    **{f"{x}-small": partial(_indexing, ROWS[x], (1, 1)) for x in ("R1", "R10", "W4")},
    "past-2^31": _past_32_bits,
    "ragged-bags": _ragged_bags,
    "grouping": _grouping,
    "sum": _segments,
    "sum-hub": partial(_segments, order="hub"),
    "sum-grouped": partial(_segments, grouped=True),
    "sum-grouped-hub": partial(_segments, grouped=True, order="hub"),
    "sum-grouped-sorted": partial(_segments, grouped=True, order="sorted"),
    "sum-1000-groups": partial(_segments, row=(), count=1000, members=4 * _EDGES),
    "mean-12": partial(_segments, row=(12,), reduce="mean"),
    "max": partial(_segments, reduce="max"),
    "softmax": partial(_softmax, grouped=False),
    "softmax-grouped": partial(_softmax, grouped=True),
    "messages": _messages,
    "messages-grouped": partial(_messages, grouped=True),
    "messages-grouped-hub": partial(_messages, grouped=True, order="hub"),
    "dots": partial(_dots, row=(64,)),
    "dots-heads": partial(_dots, row=(4, 10)),
    **{f"loops-{name}": partial(_expression, name) for name in CASES},
    "step-sgd": partial(_training_step, optimizer="sgd", width=64),
    "step-adagrad": partial(_training_step, optimizer="rowwise_adagrad", width=128),
    "step-adagrad-zipf": partial(
        _training_step, optimizer="rowwise_adagrad", width=128, order="zipf"
    ),
}
