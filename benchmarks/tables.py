"""Bags and sparse modules beside PyTorch's, and a training step of many tables beside FBGEMM's."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from tabulate import tabulate

import takeput

from .timing import medians, show

Batch = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]  # ids, offsets and weights
_LR = 0.01


class Case(NamedTuple):
    tables: int
    rows: int
    width: int
    bags: int
    members: int
    batches: int = 8  # taken in turn, so that the last call's rows are not still in cache
    skewed: bool = False
    weighted: bool = False

    def __str__(self) -> str:
        notes = ["one batch"] * (self.batches == 1) + ["skewed"] * self.skewed
        shape = f"{self.tables} x " * (self.tables > 1) + f"{self.rows:,} x {self.width}"
        bags = f"{self.bags:,} bags of {self.members}"
        return ", ".join([shape, bags, *notes, *["weighted"] * self.weighted])

    def batch(self) -> Batch:
        count = self.tables * self.bags * self.members
        ids = torch.randint(self.rows, (count,))
        if self.skewed:  # Zipf's law, with the popular rows scattered
            ids = torch.randperm(self.rows)[(self.rows ** torch.rand(count)).long() - 1]
        weights = torch.rand(count) if self.weighted else None
        return ids, torch.arange(0, count + 1, self.members), weights


_BAG, _STEP = Case(1, 2_000_000, 128, 2_048, 40), Case(8, 500_000, 64, 2_048, 20)
BAGS = {
    "Q1": _BAG._replace(batches=1),
    "Q2": _BAG,
    "Q3": _BAG._replace(skewed=True, weighted=True),
    "Q4": Case(1, 1_000_000, 50, 4_096, 10),
    "Q5": Case(1, 100_000, 384, 512, 100),
    "Q6": Case(1, 2_000, 64, 4_096, 20),
    "Q7": Case(1, 20_000, 128, 2_048, 40, weighted=True),
    "Q8": Case(1, 5_000, 16, 8_192, 5),
}
FLOAT_BAGS = {
    "F1": Case(1, 1_000_000, 64, 2_048, 40, skewed=True),
    "F2": Case(1, 1_000_000, 12, 2_048, 40),
    "F3": Case(1, 100_000, 4, 8_192, 10, skewed=True, weighted=True),
    "F4": Case(1, 2_000, 32, 4_096, 20),
}
STEPS = {
    "T1": _STEP,
    "T2": _STEP._replace(skewed=True),
    "T3": Case(4, 300_000, 100, 1_024, 30, weighted=True),
    "T4": Case(26, 100_000, 32, 2_048, 1),
}
MODULES = {
    "S1": _STEP,
    "S2": Case(8, 100_000, 16, 512, 5, skewed=True),
    "S3": Case(8, 100_000, 128, 1_024, 30, weighted=True),
    "S4": Case(8, 100_000, 32, 2_048, 1),
}


def report(only: Sequence[str] | None, rounds: int) -> str:
    if unknown := set(only or ()) - {*(known := BAGS | FLOAT_BAGS | STEPS | MODULES)}:
        raise SystemExit(f"unknown cases {sorted(unknown)}; there are {', '.join(known)}")
    sections = []
    for cases, contests, peers in (
        (BAGS, _bags, ["PyTorch"]),
        (FLOAT_BAGS, _float_bags, ["PyTorch"]),
        (STEPS, _steps, ["PyTorch", "FBGEMM"]),
        (MODULES, _modules, ["PyTorch"]),
    ):
        lines = []
        for name in (name for name in cases if not only or name in only):
            torch.manual_seed(0)
            case = cases[name]
            batches = [case.batch() for _ in range(case.batches)]
            for variant, calls in contests(case, batches[0]):
                times = medians({who: _in_turn(x, batches) for who, x in calls.items()}, rounds)
                best = min((times[peer] for peer in peers if peer in times), default=None)
                shown = [show(times.get(who)) for who in ("takeput", *peers)]
                lines.append([name, str(case), variant, *shown, best and best / times["takeput"]])
        if lines:
            headers = ["", "Work", "", "takeput", *peers, "Fastest peer / takeput"]
            sections.append(tabulate(lines, headers, "github", floatfmt=".2f", missingval="-"))
    return "\n\n".join(sections)


def _in_turn(call: Callable[..., Any], batches: list[Batch]) -> Callable[[], Any]:
    turns = itertools.cycle(batches)
    return lambda: call(*next(turns))


def _bags(case: Case, batch: Batch) -> Iterator[tuple[str, dict[str, Callable[..., Any]]]]:
    floats = torch.rand(case.rows, case.width)
    for bits, name in (8, "byte"), (4, "4bit"):
        table = takeput.quantize_table(floats, bits)
        packed = getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(floats)
        bag = getattr(torch.ops.quantized, f"embedding_bag_{name}_rowwise_offsets").default

        def ours(ids: Any, offsets: Any, weights: Any, table: Any = table) -> Any:
            return takeput.embedding_bag(
                table, ids, offsets, weights=weights, include_last_offset=True
            )

        def theirs(ids: Any, offsets: Any, weights: Any, bag: Any = bag, rows: Any = packed) -> Any:
            return bag(rows, ids, offsets, per_sample_weights=weights, include_last_offset=True)

        # PyTorch rounds a 4-bit row's scale to float16, so a few of its codes differ by a step.
        assert (ours(*batch) - theirs(*batch)).abs().mean() < 0.02, "the results differ"
        yield f"{bits} bits", {"takeput": ours, "PyTorch": theirs}


def _float_bags(case: Case, batch: Batch) -> Iterator[tuple[str, dict[str, Callable[..., Any]]]]:
    table, last = torch.rand(case.rows, case.width), {"include_last_offset": True}
    calls: dict[str, Callable[..., Any]] = {
        "takeput": lambda ids, offsets, weights: takeput.embedding_bag(
            table, ids, offsets, weights=weights, **last
        ),
        "PyTorch": lambda ids, offsets, weights: torch.nn.functional.embedding_bag(
            ids, table, offsets, mode="sum", per_sample_weights=weights, **last
        ),
    }
    torch.testing.assert_close(*(call(*batch) for call in calls.values()))
    yield "float32", calls


def _modules(case: Case, batch: Batch) -> Iterator[tuple[str, dict[str, Callable[..., Any]]]]:
    """A training step of `EmbeddingBag(sparse=True)` for each table, under PyTorch's SGD."""
    gradient = torch.randn(case.bags, case.tables * case.width)

    def trainer(kind: Any, mode: str) -> Callable[..., torch.Tensor]:
        torch.manual_seed(0)
        bags = [kind(case.rows, case.width, mode=mode, sparse=True) for _ in range(case.tables)]
        optimizer = torch.optim.SGD([bag.weight for bag in bags], _LR)

        def step(ids: Any, offsets: Any, weights: Any) -> torch.Tensor:
            shares = [None] * case.tables if weights is None else weights.chunk(case.tables)
            each = zip(bags, ids.chunk(case.tables), shares, strict=True)
            result = torch.cat([bag(own, offsets[: case.bags], x) for bag, own, x in each], 1)
            optimizer.zero_grad()
            result.backward(gradient)
            optimizer.step()
            return result

        return step

    for mode in ["sum"] if case.weighted else ["sum", "mean"]:
        kinds = {"takeput": takeput.nn.EmbeddingBag, "PyTorch": torch.nn.EmbeddingBag}
        calls = {who: trainer(kind, mode) for who, kind in kinds.items()}
        for _ in range(2):  # what the second lookup sees is the first one's step
            torch.testing.assert_close(*(x(*batch) for x in calls.values()), rtol=1e-3, atol=1e-3)
        yield mode, calls


def _steps(case: Case, batch: Batch) -> Iterator[tuple[str, dict[str, Callable[..., Any]]]]:
    gradient = torch.randn(case.bags, case.tables * case.width)
    for optimizer in "sgd", "rowwise_adagrad":
        ours = takeput.nn.EmbeddingTables(
            [case.rows] * case.tables, case.width, "sum", optimizer, _LR
        )
        lookups: dict[str, Any] = {"takeput": ours}
        if optimizer == "sgd":  # PyTorch has no row-wise Adagrad
            lookups["PyTorch"] = _SparseBags(ours)
        if find_spec("fbgemm_gpu"):
            lookups["FBGEMM"] = _fbgemm(ours)
        calls = {
            who: lambda *given, lookup=lookup: lookup(*given).backward(gradient)
            for who, lookup in lookups.items()
        }
        for who, call in calls.items():  # what a second lookup sees is the first one's step
            call(*batch)
            with torch.no_grad():
                torch.testing.assert_close(lookups[who](*batch), ours(*batch), rtol=1e-3, atol=1e-2)
        yield optimizer, calls


class _SparseBags:
    """`sparse=True`, and SGD on each gradient as it arrives."""

    def __init__(self, like: Any) -> None:
        self._tables = [torch.nn.Parameter(table.detach().clone()) for table in like.weights]
        for table in self._tables:
            table.register_post_accumulate_grad_hook(self._step)

    def __call__(self, ids: Any, offsets: Any, weights: Any) -> torch.Tensor:
        count = len(self._tables)
        starts = offsets[: (len(offsets) - 1) // count]  # every bag has the same length
        shares = [None] * count if weights is None else weights.chunk(count)
        bag = torch.nn.functional.embedding_bag
        sums = [
            bag(own, table, starts, mode="sum", sparse=True, per_sample_weights=share)
            for table, own, share in zip(self._tables, ids.chunk(count), shares, strict=True)
        ]
        return torch.cat(sums, 1)

    @staticmethod
    def _step(table: torch.Tensor) -> None:
        table.data.add_(table.grad, alpha=-_LR)
        table.grad = None


def _fbgemm(like: Any) -> Any:
    from fbgemm_gpu import split_table_batched_embeddings_ops_training as batched

    kinds = {"sgd": "EXACT_SGD", "rowwise_adagrad": "EXACT_ROWWISE_ADAGRAD"}
    place = batched.EmbeddingLocation.HOST, batched.ComputeDevice.CPU
    tables = batched.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, like.dim, *place) for rows in like.rows],
        optimizer=batched.OptimType[kinds[like.optimizer]],
        learning_rate=like.lr,
        eps=like.eps,
    )
    for theirs, ours in zip(tables.split_embedding_weights(), like.weights, strict=True):
        theirs.copy_(ours.detach())
    return tables
