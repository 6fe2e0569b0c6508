"""CPU rules for scatters.

In a write, each destination has one thread, which applies its updates in their order. So the result
is the sequential loop's, bit for bit, at any thread count. A total may take another fixed order.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tvm import tirx
from tvm.ir import StringImm

from topi import tir
from topi.tir import Expr

from ..analysis import (
    Scatter,
    Step,
    size,
    total_bytes,
)
from . import _grouped, _masks, _ordered, _owners, _private, _spill, _winners
from ._intrinsics import keep_rolled
from ._loops import runs
from ._machine import Context
from ._prefetch import indexed_loads
from ._serial import every_in_order
from ._short import SHORT_LINE, short_lines
from ._threads import Share, share_out, threads, threads_if
from ._updates import Updates
from ._work import ELEMENT_WORK, beyond_cache

_OWNED_ROW_BYTES = 32  # in cache, a narrower row costs less to update than to filter
STRATEGY = "takeput.strategy"  # the attribute around each strategy's code, which holds its name


class Strategy(NamedTuple):
    """A way to divide a scatter among threads. Lengths are symbolic, so the kernel chooses."""

    name: str
    applies: Callable[[Updates], Expr]
    scatter: Callable[[Updates], None]


PRIVATE_TABLES = Strategy("private tables", _private.applies, _private.scatter)


def scatter(context: Context, step: Step) -> str | None:
    if not isinstance(step.stage, Scatter):
        return None
    updates = Updates.of(context, step)
    run_first(updates, [PRIVATE_TABLES], apply_all)
    return "scatter rows" if updates.tail else "scatter elements"


def apply_all(updates: Updates) -> None:
    stage = updates.stage
    if not updates.outer:
        every_in_order(updates, (), {})
    elif _masks.is_masked(updates):
        _masks.write_masked(updates)
    elif len(updates.private) == len(stage.axes) and not tir.positions(stage.parts()):
        _conflict_free(updates)
    elif _spill.is_needed(updates) and not updates.after:
        _sum_accurately(updates)
    else:
        run_first(
            updates,
            [Strategy("short lines", _has_short_lines, _by_short_lines)],
            _in_parallel_if_worthwhile,
        )


def _in_parallel_if_worthwhile(updates: Updates) -> None:
    threads_if(
        updates.context.code,
        _is_worth_dividing(updates),
        lambda: run_first(updates, _STRATEGIES),
        lambda: every_in_order(updates, updates.outer, {}),
    )


def _has_short_lines(updates: Updates) -> Expr:
    *lead, last = updates.outer
    if updates.tail or not lead or any(axis not in updates.private for axis in lead):
        return tir.FALSE
    return last.extent < SHORT_LINE


def _by_short_lines(updates: Updates) -> None:
    body = partial(short_lines, updates.context, updates.outer, updates.parts, updates.apply)
    share_out(updates.context, updates.work, body)


def _sum_accurately(updates: Updates) -> None:
    """Sums a float32 total by sorting or spills, so that error does not grow with the updates."""

    def sorts(updates: Updates) -> Expr:
        return tir.any_of(
            [
                tirx.Not(_spill.pays(updates)),
                tir.all_of([_is_worth_dividing(updates), _grouped.applies(updates)]),
            ]
        )

    def spill(updates: Updates) -> None:
        with _spill.spilling(updates) as spilling:
            apply_all(spilling)

    by_sorting = Strategy("groups", sorts, partial(_grouped.scatter, has_threads=False))
    run_first(updates, [by_sorting, Strategy("spills", lambda _: tir.TRUE, spill)])


def run_first(
    updates: Updates,
    strategies: Sequence[Strategy],
    otherwise: Callable[[Updates], None] | None = None,
) -> None:
    """Run the first strategy that applies."""
    if not strategies and otherwise:
        otherwise(updates)
        return
    code, (first, *others) = updates.context.code, strategies

    def run() -> None:
        with code.attribute(STRATEGY, StringImm(first.name)):
            first.scatter(updates)

    code.branch(first.applies(updates), run, lambda: run_first(updates, others, otherwise))


def _is_worth_dividing(updates: Updates) -> Expr:
    context = updates.context
    tables = indexed_loads([updates.stage.target, updates.stage.value])
    # With "owners", every thread handles every single-element update. So within the caches, one
    # thread that prefetches is faster.
    uncached = tir.any_of(
        total_bytes(x.source) > context.thresholds.sorted_table_bytes for x in tables
    )
    far = beyond_cache(context, tables) if updates.tail else uncached
    divisible = tir.any_of([_has_slices(updates), updates.row_bytes >= _OWNED_ROW_BYTES, far])
    return tir.all_of([updates.work >= context.thresholds.parallel_work, divisible])


def _has_slices(updates: Updates) -> Expr:
    """Whether the first axis has enough slices that never write to each other's elements."""
    first = updates.outer[0]
    enough = first.extent >= updates.context.thresholds.min_slices
    return enough if first in updates.private else tir.FALSE


def _by_slices(updates: Updates) -> None:
    code, (first, *rest) = updates.context.code, updates.outer
    with threads(code) as share, code.between("slice", *share.of(code, first.extent)) as at:
        every_in_order(updates, tuple(rest), {first.var: at})


_STRATEGIES = (
    Strategy("slices", _has_slices, _by_slices),
    Strategy("groups", _grouped.applies, _grouped.scatter),
    Strategy("sorted indices", _ordered.applies, _ordered.scatter),
    Strategy("last updates", _winners.applies, _winners.scatter),
    Strategy("owners", lambda updates: tir.TRUE, _owners.scatter),
)


def _conflict_free(updates: Updates) -> None:
    """Applies updates that use no index and never collide, so threads can divide them anywhere."""
    code, run = updates.context.code, updates.outer[-1]

    def body(share: Share) -> None:
        with (
            runs(code, updates.outer, share) as (at, first, last),
            code.between("update", first, last) as step,
        ):
            keep_rolled(code)
            updates.apply(*updates.bound(at | {run.var: step}))

    share_out(updates.context, size(updates.outer) * (updates.row_bytes + ELEMENT_WORK), body)
