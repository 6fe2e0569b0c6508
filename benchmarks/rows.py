"""Each workload beside every peer that can do it."""

import statistics
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas
from tabulate import tabulate

from . import calls
from .limits import limits
from .peers import PEERS, THREADS
from .timing import medians, show
from .workloads import ROWS, VARIATIONS, WRITES, Workload, expected


@dataclass(frozen=True)
class Result:
    workload: Workload
    ours: float
    limits: dict[str, float]
    peers: dict[str, float]

    @property
    def ratio(self) -> float:
        return min(self.peers.values()) / self.ours

    @property
    def limit(self) -> str:
        """The one that binds."""
        return max(self.limits, key=self.limits.__getitem__)


def measure(workload: Workload, peers: Iterable[str], rounds: int) -> Result:
    table, *rest = workload.arrays()
    answer = expected(workload, table, *rest)
    original = table.copy() if workload.kind in WRITES else None

    def result_of(call: calls.Call) -> np.ndarray:
        result = call()
        seen = np.array(result.numpy() if hasattr(result, "numpy") else result)
        if original is not None:
            table[...] = original
        return seen

    held = list(map(pandas.Series, rest)) if workload.as_series else rest
    contenders: dict[Any, calls.Call] = {"ours": calls.ours(workload.kind, table, *held)}
    if workload.kind == "bag":
        np.testing.assert_allclose(result_of(contenders["ours"]), answer, _tolerance(answer))
    else:
        np.testing.assert_array_equal(result_of(contenders["ours"]), answer)
    for peer in ["NumPy"] if workload.as_series or table.dtype.kind != "f" else peers:
        for number, call in enumerate(PEERS[peer](workload.kind, table, *held)):
            if _agrees(workload, result_of(call), answer, rest[0]):
                contenders[peer, number] = call
            else:
                print(
                    f"{workload.name}: {peer} gave a wrong result and is left out", file=sys.stderr
                )
    bounds = limits(workload, table, THREADS)
    times = medians(contenders | {name: call for name, (call, _) in bounds.items()}, rounds)
    ours = times.pop("ours")
    least = {name: times.pop(name) * factor for name, (_, factor) in bounds.items()}
    slowest_first = sorted(times.items(), key=lambda item: -item[1])
    return Result(workload, ours, least, {peer: seconds for (peer, _), seconds in slowest_first})


def _tolerance(answer: np.ndarray) -> float:
    return 2e-2 if answer.dtype == np.float16 else 1e-3


def _agrees(
    workload: Workload, result: np.ndarray, answer: np.ndarray, indices: np.ndarray
) -> bool:
    """Peers may sum in any order, and let any duplicate win."""
    is_float = answer.dtype.kind == "f"
    close = np.isclose(result, answer, _tolerance(answer)) if is_float else result == answer
    if workload.kind == "index_copy":
        close[np.bincount(indices, minlength=len(answer)) > 1] = True
    return bool(close.all())


def geometric_mean(results: Sequence[Result]) -> float:
    return statistics.geometric_mean(result.ratio for result in results)


def report(
    suite: str,
    only: list[str] | None,
    peers: list[str] | None,
    rounds: int,
    scale: float,
) -> str:
    every, peers, results = ROWS | VARIATIONS, peers or list(PEERS), []
    names = only or (ROWS if suite == "rows" else VARIATIONS)
    for given, known in (names, every), (peers, PEERS):
        if unknown := set(given) - set(known):
            sys.exit(f"unknown: {', '.join(sorted(unknown))}; there are {', '.join(known)}")
    for name in names:
        results.append(measure(every[name].scaled(scale, scale), peers, rounds))
        print(f"{name}: {results[-1].ratio:.2f}", file=sys.stderr)
    return _table(results, peers)


def _table(results: Sequence[Result], peers: Sequence[str]) -> str:
    lines = [
        [
            result.workload.name,
            result.workload.describe(),
            show(result.ours),
            f"{result.limits[result.limit] / result.ours:.0%} of {result.limit}",
            *(show(result.peers.get(peer)) for peer in peers),
            f"{result.ratio:.2f}",
        ]
        for result in results
    ]
    headers = ["Row", "Work", "takeput", "Share of its limit", *peers, "fastest peer / takeput"]
    table = tabulate(lines, headers, "github", disable_numparse=True)
    return f"{table}\n\nGeometric mean: {geometric_mean(results):.2f}"
