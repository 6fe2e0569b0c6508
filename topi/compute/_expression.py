"""An expression's lines as the three primitives: a gather, a gather-reduce or a scatter each."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import partial

from tvm import te, tirx

from .. import tir
from ..spec import DROPPING_MODES, Grouping, Nests, Tensor, accumulator
from ..spec.expressions import Element, Line, Name, Number, Term, divides, inlined_lines, walk
from ..tir import Coords, Expr, i64
from ._arithmetic import converted
from ._reader import Reader, defines
from ._scatter import UpdateLoop, scattered
from ._segments import SegmentGroups
from ._tensors import compute, reducer
from ._turns import Turn

_PARTS = "partial totals"  # the space keeps it apart from any name in an expression


@defines
def loops(reader: Reader, plan: Nests) -> list[te.Tensor]:
    nests = _Builder(reader, plan)
    for line in inlined_lines(plan):
        nests.add(line)
    return list(map(nests.finished, plan.program.results))


class _Builder:
    def __init__(self, reader: Reader, plan: Nests) -> None:
        self._reader, self._plan = reader, plan
        tensors = {name: x for name, x in plan.operands.items() if isinstance(x, Tensor)}
        self._arrays: dict[str, te.Tensor] = {name: x.value for name, x in tensors.items()}
        self._pending: dict[str, list[UpdateLoop]] = {}  # scatters into one array share its copy

    def add(self, line: Line) -> None:
        name = line.target.name
        for read in line.reads:
            if read.name in self._pending:
                self.finished(read.name)
        runs = tir.all_of(i64(self._plan.length(x)) > 0 for x in line.loops.values())
        turn = Turn(self._plan, dict(self._arrays), line, {}, runs)
        if line.is_scatter:
            turn = self._with_inner_totals(turn)
            if not (grouped := self._grouped(turn)):
                if name not in self._arrays:
                    start = self._start(line)
                    self._arrays[name] = compute(self._plan.shapes[name], lambda _: start, "full")
                self._pending.setdefault(name, []).append(self._updates(turn))
                return
        before = self.finished(name) if name in self._arrays else None
        dtype, shape = self._plan.types.dtypes[name], self._plan.shapes[name]
        if line.is_scatter:
            assert grouped
            value = self._finisher(line, before, grouped)
        elif line.is_pointwise:
            value = partial(self._pointwise, turn, before)
        else:
            value = self._finisher(line, before, self._totals(turn, accumulator(dtype)))
        zero = tir.constant(0, dtype)
        self._arrays[name] = compute(
            shape,
            lambda at: tir.guarded(self._reader.holds, tir.with_choices_hidden(value(at)), zero),
            self._reader.name,
        )

    def finished(self, name: str) -> te.Tensor:
        if batches := self._pending.pop(name, None):
            shape = self._plan.shapes[name]
            self._arrays[name] = scattered(self._reader.name, self._arrays[name], shape, batches)
        return self._arrays[name]

    def _start(self, line: Line) -> Expr:
        combiner = "add" if line.combiner == "update" else line.combiner
        return tir.identity(combiner, self._plan.types.dtypes[line.target.name])

    def _pointwise(self, turn: Turn, before: te.Tensor | None, at: Coords) -> Expr:
        line, turn = turn.line, _at(turn, map(str, turn.line.target.subscripts), at)
        dtype = self._plan.types.dtypes[line.target.name]
        old = self._start(line) if before is None else before(*at)
        if before is None or line.combiner == "update":
            return tir.guarded(turn.is_taken(), turn.value(dtype), old)
        wide = accumulator(dtype)
        new = converted(tir.combine(line.combiner, old.astype(wide), turn.value(wide)), dtype)
        return tir.guarded(turn.is_taken(), new, old)

    def _finisher(
        self, line: Line, before: te.Tensor | None, total: Callable[[Coords], Expr]
    ) -> Callable[[Coords], Expr]:
        dtype = self._plan.types.dtypes[line.target.name]
        if before is None:
            return lambda at: converted(total(at), dtype)
        wide = accumulator(dtype)
        return lambda at: converted(
            tir.combine(line.combiner, before(*at).astype(wide), total(at)), dtype
        )

    def _term(self, turn: Turn, dtype: str) -> Expr:
        taken = tir.guarded(self._reader.holds, turn.is_taken(), tir.FALSE)
        return tir.with_choices_hidden(
            tir.guarded(taken, turn.value(dtype), tir.identity(turn.line.combiner, dtype))
        )

    def _totals(self, turn: Turn, dtype: str) -> Callable[[Coords], Expr]:
        """Reduces over the loops that the target omits. Returns a function that reads a total."""
        line, kept = turn.line, list(map(str, turn.line.target.subscripts))
        lengths = {name: i64(self._plan.length(x)) for name, x in line.loops.items()}
        summed = [name for name in line.loops if name not in kept]

        def total(at: Coords) -> Expr:
            over = [te.reduce_axis((i64(0), lengths[name]), "term") for name in summed]
            here = _at(turn, kept + summed, [*at, *(x.var for x in over)])
            return reducer(line.combiner)(self._term(here, dtype), axis=over)

        shape = self._plan.shapes.get(line.target.name) or [lengths[name] for name in kept]
        totals, has_terms = (
            compute(shape, total, "totals"),
            tir.all_of(lengths[x] > 0 for x in summed),
        )
        # Unscheduled, TVM never initialises a reduction over nothing.
        return lambda at: tirx.Select(has_terms, totals(*at), tir.identity(line.combiner, dtype))

    def _with_inner_totals(self, turn: Turn) -> Turn:
        """Moves the loops that a scatter's target does not use into a reduction ahead of it.

        It does so only if one of the line's arrays is at least as large as the partial totals.
        """
        line, plan = turn.line, self._plan
        kept = tuple(x for x in map(Name, line.loops) if x in set(walk(line.target)))
        arrays = (x for x in walk(*line.terms) if isinstance(x, Element))
        is_bounded = any(set(kept) <= set(x.subscripts) for x in arrays)
        is_plain = line.guard == Number(True) and line.combiner != "update"
        may_raise = plan.mode in DROPPING_MODES and divides(line.value)  # in a dropped iteration
        if may_raise or len(kept) == len(line.loops) or not is_bounded or not is_plain:
            return turn
        parts, dtype = Element(_PARTS, kept), accumulator(plan.types.dtypes[line.target.name])
        loops = {x.name: line.loops[x.name] for x in kept}
        shape = tuple(map(plan.length, loops.values()))
        totals = self._totals(replace(turn, line=replace(line, target=parts)), dtype)
        types = type(plan.types)(plan.types.dtypes | {_PARTS: dtype})
        return replace(
            turn,
            plan=replace(plan, types=types),
            arrays={**turn.arrays, _PARTS: compute(shape, totals, "parts")},
            line=replace(line, value=parts, loops=loops),
        )

    def _updates(self, turn: Turn) -> UpdateLoop:
        line, order = turn.line, _scatter_order(turn.line)
        at = partial(_at, turn, order)
        is_split = _PARTS in turn.arrays  # then an empty loop may have moved into the reduction
        proceeds = tirx.all(self._reader.holds, turn.runs) if is_split else self._reader.holds
        return UpdateLoop(
            tuple(self._plan.length(line.loops[name]) for name in order),
            lambda coords: tir.guarded(proceeds, at(coords).is_taken(), tir.FALSE),
            lambda coords: at(coords).target(),
            lambda coords, dtype: at(coords).value(dtype),
            line.combiner,
            is_total=line.combiner != "update",
        )

    def _grouped(self, turn: Turn) -> Callable[[Coords], Expr] | None:
        """Returns a scatter's totals as a gather-reduce, or None without a usable grouping."""
        line, plan, operands = turn.line, self._plan, self._plan.operands
        subscripts = line.target.subscripts
        axis, ids = next(
            ((k, x) for k, x in enumerate(subscripts) if not line.is_index(x)), (0, None)
        )
        if line.combiner == "update" or not isinstance(ids, Element):
            return None
        own = [*subscripts[:axis], *ids.subscripts, *subscripts[axis + 1 :]]
        if f"{ids.name}.offsets" not in operands or sorted(map(str, own)) != sorted(line.loops):
            return None
        if turn.arrays[ids.name] is not operands[ids.name].value:  # an earlier line has written it
            return None
        grouping = Grouping(operands.get(f"{ids.name}.order"), operands[f"{ids.name}.offsets"])
        groups = SegmentGroups(self._reader, grouping, operands[ids.name], axis, plan.is_trusted)
        dtype = accumulator(self._plan.types.dtypes[line.target.name])
        # A per-member index array is copied in the grouping's order, so that its rows can be
        # prefetched. A region is given such copies as operands, for a pass to use.
        in_order: Mapping[Term, te.Tensor] = {
            x: groups.in_order(operands[x.name])
            for element in walk(line.value)
            if isinstance(element, Element)
            for x in element.subscripts
            if isinstance(x, Element) and x != ids and x.subscripts == ids.subscripts
            if not plan.is_trusted
            and turn.arrays[x.name] is getattr(operands.get(x.name), "value", None)
        }

        def term(rank: Expr, at: Coords) -> Expr:
            known = {x: copy(rank) for x, copy in in_order.items()}
            here = _at(turn, map(str, own), groups.place(rank, at))
            return self._term(replace(here, known=known, resolved={ids: at[axis]}), dtype)

        totals = groups.reduced(self._plan.shapes[line.target.name], line.combiner, term)
        empty = tir.identity(line.combiner, dtype)
        return lambda at: tirx.Select(groups.size(at[axis]) > 0, totals(*at), empty)


def _at(turn: Turn, names: Iterable[str], coords: Coords) -> Turn:
    return replace(turn, indices=dict(zip(names, coords, strict=True)))


def _scatter_order(line: Line) -> list[str]:
    """Returns the order of a scatter's loops, outermost first.

    An index with a target axis to itself goes outermost or innermost, as that axis does. Its
    iterations write different elements, so this cannot change which write is the last.
    """
    subscripts = line.target.subscripts
    computed = [x for x in subscripts if not line.is_index(x)]
    choosing = set(walk(*computed))
    first = subscripts.index(computed[0]) if computed else 0
    before, after = (
        [str(x) for x in part if line.is_index(x) and x not in choosing]
        for part in (subscripts[:first], subscripts[first:])
    )
    middle = (name for name in line.loops if name not in after)
    return list(dict.fromkeys([*before, *middle, *after]))
