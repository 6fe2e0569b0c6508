"""The plain loops of the group-bys, for Numba. None of them checks its indices.

Each adds a range of the members into `totals`. In parallel, each thread has totals of its own.
"""

from collections.abc import Callable
from functools import cache

import numba
import numpy as np

Loop = Callable[..., None]


@numba.njit
def add(totals, ids, values, first, last):
    for member in range(first, last):
        totals[ids[member]] += values[member]


@numba.njit
def count(totals, ids, values, first, last):
    for member in range(first, last):
        totals[ids[member]] += 1


@numba.njit
def add_and_count(totals, ids, values, first, last):
    for member in range(first, last):
        totals[ids[member], 0] += values[member]
        totals[ids[member], 1] += 1


@numba.njit
def add_rows(totals, ids, values, first, last):
    for member in range(first, last):
        for column in range(values.shape[1]):
            totals[ids[member], column] += values[member, column]


@numba.njit
def maximum(totals, ids, values, first, last):
    for member in range(first, last):
        totals[ids[member]] = max(totals[ids[member]], values[member])


@numba.njit
def argmax(totals, ids, values, first, last):
    for member in range(first, last):
        if values[member] > totals[ids[member], 0]:
            totals[ids[member], 0], totals[ids[member], 1] = values[member], member


def run(loop: Loop, start: np.ndarray, ids: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`start` has a table of first values for each thread, and gets their totals."""
    if len(start) == 1:
        loop(start[0], ids, values, 0, len(ids))
    else:
        _in_parallel(loop)(start, ids, values)
    return start


@cache
def _in_parallel(loop: Loop) -> Loop:
    @numba.njit(parallel=True)
    def parallel(tables, ids, values):
        parts, members = len(tables), len(ids)
        for part in numba.prange(parts):
            loop(tables[part], ids, values, members * part // parts, members * (part + 1) // parts)

    return parallel
