"""The target-independent half of a schedule: a PrimFunc becomes fused, flat stages and checks."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

from tvm import tirx

from topi import tir
from topi.tir import Buffer, Code, Expr, Load, Position, Requirement, Var, i64

from ..thresholds import Thresholds
from ._checks import Check, position_checks, report, requirement_checks, without_requirements
from ._expand import with_formulas_expanded
from ._flatten import Memory, row_number, with_row
from ._fuse import SameLength, fuse
from ._host import host_helpers, with_locals_on_stack
from ._merge import merge_axes
from ._order import in_memory_order
from ._parse import UnknownFormError, parse
from ._passes import Shared, share_passes
from ._settled import made_first, settle
from ._sizes import size_checks
from ._stages import Axes, Loops, Map, S, Scatter, Stage, loads, split_rows

T = TypeVar("T")
RULES = "takeput.rules"  # the attribute in which a scheduled function names the rules it got
# An attribute with requirements on lengths, which a function checks even if no stage holds them.
REQUIRES = "takeput.requires"
# An attribute with triples `(order, ids, copy)` of parameter numbers. Each says that
# `ids[order[r]]` equals `copy[r]`, or if `copy` is -1, the group that holds rank `r`.
IN_ORDER = "takeput.in_order"


@dataclass(frozen=True)
class Options:
    check_indices: bool = True
    deterministic: bool = False
    keep_output: bool = False  # a call that raises must leave the output as it was
    thresholds: Thresholds = field(default_factory=Thresholds.for_this_machine)
    defer_checks: bool = False  # on a GPU, leave failures for the calling graph to raise


@dataclass(frozen=True, eq=False)
class Step:
    stage: Stage
    checks: list[Check]  # those that no earlier step has made
    private: Axes = ()  # a scatter's axes whose points never write to the same element
    rows: tuple[Expr, Expr] | None = None  # a scatter's destination row, and how many there are
    target_in_row: Callable[[Expr], Load] | None = None  # its target in the row of a given number

    def apply_first(self, rules: Iterable[Callable[[T, "Step"], str | None]], context: T) -> str:
        """Tries `rules` in order, and returns the name of the first that does not decline."""
        for rule in rules:
            if name := rule(context, self):
                return name
        raise UnknownFormError(f"no rule takes a stage of the kind {type(self.stage).__name__}")


@dataclass(frozen=True, eq=False)
class Program:
    func: tirx.PrimFunc
    memory: Memory
    shape_checks: list[Check]
    steps: list[Step]

    @contextmanager
    def frame(self, code: Code) -> Iterator[Buffer]:
        """The scope of the stages. It yields a cell to set once an error has been recorded."""
        self.memory.declare_params(code)
        failed = code.cell("failed", i64(0))
        for check in self.shape_checks:
            report(code, failed, check)
        # The scope frees the scratch buffers before the error, if any, leaves the function.
        with code.when(failed[0].equal(0)), host_helpers(code):
            self.memory.allocate_scratch(code)
            yield failed
        with code.when(failed[0] != 0):
            code.evaluate(tir.throw())

    def finish(
        self, code: Code, rules: list[str], rounded: Callable[[Expr], Expr] = lambda x: x
    ) -> tirx.PrimFunc:
        """Returns the scheduled function. `rounded` keeps a product from being fused into a sum."""
        attrs = {"tirx.is_scheduled": True, RULES: list(dict.fromkeys(rules))}
        body = with_locals_on_stack(with_formulas_expanded(code.result(), rounded))
        return self.func.with_body(body).with_attrs(attrs)


def prepare(func: tirx.PrimFunc, options: Options, shares_passes: bool = False) -> Program:
    """Analyses `func` into a `Program`. Raises UnknownFormError if it is not made of stages."""
    func = func.with_body(tir.with_choices_shown(func.body))
    if not options.check_indices:
        func = func.with_body(
            tir.rewrite_calls(func.body, tir.POSITION, lambda x: Position.of(x).trusted().marker())
        )
    stages, scratch = parse(func)
    loop_vars = [axis.var for stage in stages for axis in stage.all_axes()]
    on_shapes = [
        call
        for call in tir.calls([func.attrs.get(REQUIRES), *(x.parts() for x in stages)], tir.REQUIRE)
        if not loads(call) and not any(tir.uses(call, var) for var in loop_vars)
    ]
    if on_shapes:
        stages = [stage.map(lambda x: without_requirements(x, on_shapes)) for stage in stages]
    requirements = [Requirement.of(call) for call in on_shapes]
    same = _length_comparison(requirements)
    stages = fuse([stage for stage in stages if not _copies_itself(stage)], scratch, same)
    written = [buffer for stage in stages for buffer in stage.written()]
    scratch = [x for x in scratch if any(map(x.same_as, written))]
    grouped = list(share_passes(stages, scratch, same) if shares_passes else stages)
    places = func.attrs.get(IN_ORDER, ())
    for shared in (x for x in grouped if isinstance(x, Shared)):
        shared.copies = [[None if k < 0 else func.params[int(k)] for k in x] for x in places]
    shrunk = [buffer for x in grouped if isinstance(x, Shared) for buffer in x.shrunk]
    memory = Memory(func.params, scratch, shrunk)
    shape_checks = [Check.of(x, ()) for x in requirements] + size_checks(stages, scratch)
    return Program(
        func.without_attr(REQUIRES).without_attr(IN_ORDER),
        memory,
        shape_checks,
        list(_steps(grouped, memory, same)),
    )


def _steps(stages: Iterable[Stage | Shared], memory: Memory, same: SameLength) -> Iterator[Step]:
    made: list[Check] = []
    for stage in stages:
        if isinstance(stage, Shared):
            step = _pass_step(stage, memory, same)
        else:
            step = _step(stage, memory, same)
        found = step.checks
        checks = [x for k, x in enumerate(found) if not any(map(x.is_same, made + found[:k]))]
        made += checks if tir.is_constant(step.stage.only_if, 1) else []
        yield replace(step, checks=checks)


def _step(stage: Stage, memory: Memory, same: SameLength) -> Step:
    stage, settled = _settled(stage)
    stage = merge_axes(stage, same)
    stage = in_memory_order(stage, _private_axes(stage) if isinstance(stage, Scatter) else ())
    step = _flat_step(stage, settled, memory)
    return _with_rows(step, stage, memory) if isinstance(stage, Scatter) else step


def _pass_step(shared: Shared, memory: Memory, same: SameLength) -> Step:
    def lowered(part: Any) -> Any:
        if isinstance(part, Stage):
            return merge_axes(settle(part)[0], same).map(memory.flatten)
        return memory.flatten(part)

    pairs = map(_settled, shared.stages)
    checks = [made_first(x) for pair in pairs for x in _flat_step(*pair, memory).checks]
    return Step(shared.finished(lowered), checks)


def _settled(stage: S) -> tuple[S, list[Check]]:
    _refuse_unknown_uses(stage)
    return settle(stage)


def _flat_step(stage: Stage, settled: list[Check], memory: Memory) -> Step:
    flat = stage.map(memory.flatten)
    checks = requirement_checks(flat)
    if checks:
        flat = flat.map(without_requirements)
    earlier = [x.map(lambda part: without_requirements(memory.flatten(part))) for x in settled]
    # First check the indices that loop bounds use, then the bounds, then the indices in the loops.
    fixed = [x for x in earlier if not loads([axis.extent for axis in x.axes])]
    later = [x for x in earlier if x not in fixed]
    return Step(flat, fixed + checks + later + position_checks(flat))


def _with_rows(step: Step, stage: Scatter, memory: Memory) -> Step:
    """Adds a scatter's private axes and row numbers to `step`. `stage` is its unflattened form."""
    private = {axis.var for axis in _private_axes(stage)}
    step = replace(step, private=tuple(x for x in step.stage.axes if x.var in private))
    # Only flat offsets show that a broadcast index is the same all along a row.
    _, along = scatter_rows(step)
    row, count = row_number(stage.target, along)
    return replace(
        step,
        rows=(without_requirements(memory.flatten(row)), count),
        target_in_row=lambda number: memory.flatten(with_row(stage.target, along, number)),
    )


def _refuse_unknown_uses(stage: Stage) -> None:
    if isinstance(stage, Loops) and tir.positions(stage.body):
        raise UnknownFormError("a hand-written loop checks an index")
    variables = tir.collect(stage.parts(), tirx.Var)
    accesses = len(loads(stage.parts())) + len(tir.collect(stage.parts(), tirx.BufferStore))
    declared = len(tir.collect(stage.parts(), tirx.AllocBuffer))
    if sum(map(tirx.is_buffer_var, variables)) > accesses + declared:
        raise UnknownFormError("a buffer is used by its address")


def _private_axes(stage: Scatter) -> Axes:
    """Axes that have a coordinate of the target to themselves: `start + step * var`."""

    def owns(index: Expr, var: Var) -> bool:
        others = (axis.var for axis in stage.axes if not axis.var.same_as(var))
        if (
            not tir.uses(index, var)
            or loads(index)
            or any(tir.uses(index, other) for other in others)
        ):
            return False
        step = tir.simplify(tir.substitute(index, {var: var + 1}) - index)
        return isinstance(step, tirx.IntImm) and int(step) != 0

    return tuple(a for a in stage.axes if any(owns(index, a.var) for index in stage.target.indices))


def _length_comparison(requirements: list[Requirement]) -> SameLength:
    """Returns a test for equal lengths, which uses the equalities that the kernel checks first."""
    aliases: dict[Expr, Expr] = {}
    for requirement in requirements:
        value, wanted = tir.substitute([requirement.value, requirement.low], aliases)
        if tir.equal(requirement.low, requirement.high):
            value, wanted = (value, wanted) if isinstance(value, tirx.Var) else (wanted, value)
            if isinstance(value, tirx.Var) and not tir.uses(wanted, value):
                aliases = {var: tir.substitute(x, {value: wanted}) for var, x in aliases.items()}
                aliases[value] = wanted

    def same(first: Expr, second: Expr) -> bool:
        first, second = tir.substitute([first, second], aliases)
        return tir.equal(first, second) or tir.equal(tir.simplify(first), tir.simplify(second))

    return same


def _copies_itself(stage: Stage) -> bool:
    return isinstance(stage, Map) and tir.equal(stage.target, stage.value)


def scatter_rows(step: Step) -> tuple[Axes, Axes]:
    """A scatter's axes that choose a destination row, and those that run along the row."""
    stage = step.stage
    assert isinstance(stage, Scatter)
    choosers = [stage.guard, *(index.raw for index in tir.positions(stage.parts()))]
    choosers += [axis.var for axis in stage.axes if axis not in step.private]
    return split_rows(stage.axes, choosers + [axis.var for axis in stage.axes[:1]])
