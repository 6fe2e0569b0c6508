"""The plain loops of the jobs, for Numba. None of them checks its indices.

A group-by's loop adds a range of the members into `totals`. In parallel, each thread has totals of
its own. A write whose updates may collide has no `prange`, as it must keep their order.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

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


def contenders(loop: Callable[..., Any], *arguments: Any) -> dict[str, Callable[[], Any]]:
    """One of the loops below on one thread, and on all of them if it has a `prange`."""
    calls = {"Numba": partial(_compiled(loop, False), *arguments)}
    if "prange" in loop.__code__.co_names:
        calls["Numba prange"] = partial(_compiled(loop, True), *arguments)
    return calls


@cache
def _compiled(loop: Callable[..., Any], parallel: bool) -> Callable[..., Any]:
    return numba.njit(loop, parallel=parallel)


def take_elements(a, ids):
    out = np.empty(len(ids), a.dtype)
    for i in numba.prange(len(ids)):
        out[i] = a[ids[i]]
    return out


def take_rows(a, ids):
    out = np.empty((len(ids), a.shape[1]), a.dtype)
    for i in numba.prange(len(ids)):
        for j in range(a.shape[1]):
            out[i, j] = a[ids[i], j]
    return out


def take_columns(a, ids):
    out = np.empty((len(a), len(ids)), a.dtype)
    for i in numba.prange(len(a)):
        for j in range(len(ids)):
            out[i, j] = a[i, ids[j]]
    return out


def take_along_rows(a, ids):
    out = np.empty(ids.shape, a.dtype)
    for i in numba.prange(len(ids)):
        for j in range(ids.shape[1]):
            out[i, j] = a[i, ids[i, j]]
    return out


def take_points(a, y, x):
    out = np.empty(len(y), a.dtype)
    for i in numba.prange(len(y)):
        out[i] = a[y[i], x[i]]
    return out


def put_along_rows(a, ids, value):
    for i in numba.prange(len(ids)):
        for j in range(ids.shape[1]):
            a[i, ids[i, j]] = value
    return a


def copy_to_elements(a, ids, values):
    for i in range(len(ids)):
        a[ids[i]] = values[i]
    return a


def copy_to_rows(a, ids, values):
    for i in range(len(ids)):
        for j in range(a.shape[1]):
            a[ids[i], j] = values[i, j]
    return a


def copy_to_columns(a, ids, values):
    for i in numba.prange(len(a)):
        for j in range(len(ids)):
            a[i, ids[j]] = values[i, j]
    return a


def add_to_elements(a, ids, values):
    for i in range(len(ids)):
        a[ids[i]] += values[i]
    return a


def add_to_rows(a, ids, values):
    for i in range(len(ids)):
        for j in range(a.shape[1]):
            a[ids[i], j] += values[i, j]
    return a


def add_to_columns(a, ids, values):
    for i in numba.prange(len(a)):
        for j in range(len(ids)):
            a[i, ids[j]] += values[i, j]
    return a


def add_to_points(a, y, x, values):
    for i in range(len(y)):
        a[y[i], x[i]] += values[i]
    return a


def fill_masked(a, mask, value):
    for i in numba.prange(len(a)):
        if mask[i]:
            a[i] = value
    return a


def fill_masked_rows(a, mask, value):
    for i in numba.prange(len(a)):
        if mask[i]:
            for j in range(a.shape[1]):
                a[i, j] = value
    return a


def read_masked(a, mask):
    out, count = np.empty(mask.sum() + 1, a.dtype), 0
    for i in range(len(a)):
        out[count] = a[i]
        count += mask[i]
    return out[:count]


def read_masked_rows(a, mask):
    out, count = np.empty((mask.sum(), a.shape[1]), a.dtype), 0
    for i in range(len(a)):
        if mask[i]:
            for j in range(a.shape[1]):
                out[count, j] = a[i, j]
            count += 1
    return out


def csr_product(offsets, columns, values, x):
    y = np.empty(len(offsets) - 1, x.dtype)
    for row in numba.prange(len(y)):
        total = 0.0
        for k in range(offsets[row], offsets[row + 1]):
            total += values[k] * x[columns[k]]
        y[row] = total
    return y
