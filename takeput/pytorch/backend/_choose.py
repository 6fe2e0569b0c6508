"""Which jobs are worth a kernel, and which scatters are worth a grouping."""

from collections.abc import Iterator
from math import prod

from sympy import sympify
from torch.fx import Node

from ._in_place import OVERWRITING
from ._ops import Kind
from ._plan import Job, JobList
from ._prepare import is_gathered
from ._region import Cutoffs
from ._shapes import WIDE_ELEMENTS, elements, row_elements, shape_of

_WIDEST_ROW = 1 << 14  # the most elements in a row, for a job that has no index


def choose(plan: JobList, limits: Cutoffs) -> Iterator[tuple[Job, str | None]]:
    """Yields each job, with the reason why it stays with PyTorch, or None if it is to be fused."""
    grouped = {job.grouping.ids for job in plan.jobs if job.grouping and _pays_for_grouping(job)}
    for job in plan.jobs:
        if job.grouping and job.grouping.ids not in grouped:
            yield job, "its rows are too narrow to pay for grouping them"
        else:
            yield job, _objection(job, limits)


def least_rows(job: Job, limits: Cutoffs) -> int:
    """Returns the fewest rows for which a job's kernel is used.

    All arithmetic on edges has the same cutoff. So a value that two jobs compute has the same bits
    in both, which it might not if PyTorch ran one of them.
    """
    if job.is_on_edges and _work(job) != [Kind.GATHER]:
        return limits.min_rows
    if job.is_on_edges:  # a lone gather only copies, so PyTorch gives the same bits
        (node,) = job.results
        return max(limits.min_dense_elements // _slice_elements(job, node), limits.min_rows)
    return limits.min_dense_elements // _widest_row(job)


def _work(job: Job) -> list[Kind]:
    return [op.kind for op in job.ops.values() if op.kind is not Kind.FREE]


def _widest_row(job: Job) -> int:
    return max(row_elements(x) for x in _with_rows(job))


def _slice_elements(job: Job, gather: Node) -> int:
    """Returns the number of elements that each id of a gather selects."""
    return max(elements(gather) // max(elements(x.ids) for x in job.ops[gather].indices), 1)


def _with_rows(job: Job) -> list[Node]:
    totals = job.of_kind(Kind.TOTAL)
    return [x for x in job.ops if x not in totals] + [x for x, at in job.reads if at != "whole"]


def _pays_for_grouping(job: Job) -> bool:
    return job.is_wide or any(map(is_gathered, job.ops))


def _objection(job: Job, limits: Cutoffs) -> str | None:
    work, first = _work(job), next(iter(job.results))
    if work == [Kind.GATHER] and _slice_elements(job, first) < WIDE_ELEMENTS:
        return "there is nothing to fuse it with, and its rows are narrow"
    if work == [Kind.ELEMENTWISE] and first.target in OVERWRITING:  # these round alike everywhere
        return "PyTorch does it as fast"
    if job.edges.is_number and job.edges < least_rows(job, limits):
        return f"it has only {job.edges} rows"
    if job.is_on_edges:
        return None
    if len(work) < 2 or not job.is_wide:
        return "PyTorch does it as fast"
    if _widest_row(job) > _WIDEST_ROW:
        return f"its rows have more than {_WIDEST_ROW} elements"
    if not all(sympify(prod(shape_of(x)[1:])).is_number for x in _with_rows(job)):
        return "the size of its rows varies"
    return None
