"""Ordinary jobs on NumPy arrays of about four million elements, beside each peer that does them."""

import statistics
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tabulate import tabulate

from .group_jobs import GroupBy
from .indexing_jobs import AlongRows, Masked, Points, Stencil, Take, Write
from .timing import medians, show

_M = 1_000_000
_COUNTS = {"10": 10, "1k": 1000, "1M": _M}
_HEADERS = "Job", "takeput", "Fastest peer", "Its time", "Ratio"
JOBS: dict[str, Any] = {
    **{f"{x}-{n}": GroupBy(x, _COUNTS[n]) for x in ("sum", "mean", "max") for n in _COUNTS},
    "sum-1k-float32": GroupBy("sum", 1000, dtype="float32"),
    "sum-zipf": GroupBy("sum", 100_000, "zipf"),
    "max-zipf": GroupBy("max", 100_000, "zipf"),
    "histogram-256": GroupBy("count", 256),
    "histogram-64k": GroupBy("count", 65_536),
    **{f"{x}-sorted": GroupBy(x, 1000, "sorted") for x in ("sum", "mean", "max")},
    "sum-sorted-short": GroupBy("sum", 100_000, "sorted"),
    **{f"argmax-{n}": GroupBy("argmax", _COUNTS[n]) for n in ("1k", "1M")},
    **{f"rows-{width}": GroupBy("sum", 1000, row=(width,)) for width in (1, 3, 4, 17)},
    "k-means": GroupBy("sum", 16, row=(32,)),
    "rows-fortran": GroupBy("sum", 1000, row=(8,), layout="F"),
    "mask-write": Masked((4 * _M,), share=0.5, writes=True),
    **{f"mask-read-{x}": Masked((4 * _M,), share=x / 100) for x in (1, 50, 99)},
    "disc-write": Masked((2000, 2000), "uint8", share=None, axes=2, writes=True),
    "disc-read": Masked((2000, 2000), "uint8", share=None, axes=2),
    "disc-write-rgb": Masked((1200, 1200, 3), "uint8", share=None, axes=2, writes=True),
    "disc-read-rgb": Masked((1200, 1200, 3), "uint8", share=None, axes=2),
    "rgb-to-bgr": Take((1200 * 1200, 3), "uint8", count=3, axis=1, order="reversed"),
    "along-1-of-10": AlongRows((400_000, 10), count=1),
    "along-8-of-8": AlongRows((500_000, 8), count=8),
    "columns-3-of-10": Take((400_000, 10), count=3, axis=1, order="distinct"),
    "palette": Take((256, 3), "uint8", count=1200 * 1200, index_type="uint8"),
    "mesh-vertices": Take((230_000, 3), count=1_380_000, order="near"),
    "one-hot": AlongRows((400_000, 10), count=1, writes=True),
    "csr-five-point": Stencil((900, 900)),
    "assembly": Write((_M,), count=4 * _M, order="near", adds=True),
    "inverse-permutation": Write((4 * _M,), "int64", count=4 * _M, order="distinct", adds=False),
    "take-fortran-8": Take((500_000, 8), layout="F", count=500_000),
    "take-fortran-200": Take((20_000, 200), layout="F", count=20_000),
    "wide-rows": Take((4000, 1000), count=4000),
    "strided-rows": Take((125_000, 32), layout="strided", count=125_000),
    "pixels": Points((2000, 2000), count=4 * _M),
    "deposit": Points((256, 256), count=4 * _M, adds=True),
    "look-up-table": Take((256,), "uint8", count=4 * _M, index_type="uint8"),
}


def report(only: Sequence[str] | None, rounds: int) -> str:
    if unknown := set(only or ()) - set(JOBS):
        raise SystemExit(f"unknown jobs {sorted(unknown)}; there are {', '.join(JOBS)}")
    return summary(list(race({name: JOBS[name] for name in only or JOBS}, rounds)))


def race(jobs: Mapping[str, Any], rounds: int) -> Iterator[list[Any]]:
    """A row of the table for each job, once every contender has given the same answer."""
    for name, job in jobs.items():
        calls, comparable = job.contenders()
        answers = {who: comparable(call()) for who, call in calls.items()}
        for who, answer in answers.items():
            np.testing.assert_allclose(answer, answers["takeput"], 1e-4, err_msg=f"{name}, {who}")
        del answers
        times = medians(calls, rounds)
        ours, peer = times.pop("takeput"), min(times, key=times.__getitem__)
        yield [name, show(ours), peer, show(times[peer]), times[peer] / ours]


def summary(rows: list[list[Any]], shown: int | None = None) -> str:
    """The table of the first rows, and the figures of them all."""
    ratios = [row[-1] for row in rows]
    return (
        f"{tabulate(rows[:shown], _HEADERS, 'github', floatfmt='.2f')}\n\n"
        f"Geometric mean {statistics.geometric_mean(ratios):.2f} of {len(rows)}, "
        f"least {min(ratios):.2f}."
    )
