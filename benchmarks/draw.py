"""Jobs drawn at random: an operator, a type, a shape and a layout. Reports the worst five."""

import math
import random
from collections.abc import Sequence
from typing import Any

from .group_jobs import GroupBy
from .indexing_jobs import AlongRows, Masked, Points, Stencil, Take, Write
from .jobs import race, summary

_JOBS, _SHOWN = 40, 5
_ELEMENTS = 300_000, 8_000_000


def report(only: Sequence[str] | None, rounds: int, seed: int) -> str:
    """`only` names jobs by their numbers in this seed's draw."""
    jobs = {x: drawn(random.Random(f"{seed} {x}")) for x in only or map(str, range(_JOBS))}
    rows = race({f"{number}: {job}": job for number, job in jobs.items()}, rounds)
    return summary(sorted(rows, key=lambda row: row[-1]), None if only else _SHOWN)


def drawn(rng: random.Random) -> Any:
    def between(low: int, high: int) -> int:
        """Each order of magnitude is as likely as any other."""
        return int(math.exp(rng.uniform(math.log(low), math.log(high + 1))))

    elements, width = between(*_ELEMENTS), rng.choice([1, between(2, 8), between(2, 300)])
    dtype = rng.choice(["uint8", "int16", "int32", "int64", "float32", "float64"])
    floats, writes = rng.choice(["float32", "float64"]), rng.random() < 0.5
    layout, length = rng.choice(["C", "C", "C", "F", "strided"]), elements // width
    row, columns = (width,) * (width > 1), max(width, 2)
    matrix = (elements // columns, columns), dtype, layout
    table = (between(16, length), *row), dtype, layout
    index = {"index_type": rng.choice(["int64", "int32"]), "order": rng.choice(["uniform", "near"])}
    some = {"count": between(1, columns), "axis": 1}
    return rng.choice(
        [
            Take(*table, count=length, **index),
            Take(*matrix, **some),
            Write(*table, count=length, adds=writes, **index),
            Write(*matrix, adds=writes, **some),
            AlongRows(*matrix, count=some["count"], writes=writes),
            Points(
                (between(16, 3000), between(16, 3000)), dtype, layout, count=elements, adds=writes
            ),
            Masked((length, *row), dtype, layout, share=between(1, 99) / 100, writes=writes),
            Stencil((between(30, 100),) * 3 if writes else (between(300, 1200),) * 2, floats),
            GroupBy(
                "sum" if row else rng.choice(["sum", "mean", "max", "argmax"]),
                between(2, 200_000 // width),
                rng.choice(["uniform", "zipf", "sorted"]),
                row,
                layout="F" if layout == "F" else "C",
                elements=elements,
            ),
        ]
    )
