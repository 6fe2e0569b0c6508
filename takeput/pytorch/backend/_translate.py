"""Translates a job to the text of its expression, once the widths of its rows are known."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from math import prod
from typing import NamedTuple

import sympy
import torch
from torch.fx import Node

from topi.spec.expressions import Declared, Element, Line, Name, Number, Term, apply, walk

from .._types import type_name
from ._coordinates import Coordinate, Coordinates, LoopRanges, SplitLoopError, as_term, flat
from ._indexing import AtenSelection
from ._ops import Build, Index, Kind, cast
from ._plan import Job
from ._shapes import Shape, Size, computed_in, dtype_of, tensor_of

_MAX_REPEATED_STEPS = 8  # a reused value with more operations than this gets its own line
_MAX_INLINED_STEPS = 60  # any value with more operations than this gets its own line


class Ids(NamedTuple):
    """An operand that is made from an index: its checked `ids`, or a part of their grouping.

    The parts are `order` and `offsets`. As `starts`, the offsets are an ordinary array.
    `in order` is the ids in the order of the job's grouping.
    """

    source: Index
    part: str


class Translated(NamedTuple):
    text: str
    arrays: tuple[Declared, ...]
    operands: tuple[Node | Ids | Size, ...]  # what is passed for each array after the results
    result_shapes: tuple[Shape, ...]  # as the kernel writes them: an axis may have been split


class _DeclaredArray(NamedTuple):
    name: str
    shape: Shape


class _Nest:
    """The loops of one line over a shape. An axis may be split among several of them."""

    def __init__(self, shape: Shape, whole_axes: Collection[int]) -> None:
        self._parts, self._whole_axes = [[length] for length in shape], whole_axes

    def settled(
        self, owner: "Translation", build: Callable[["NodeReader", Coordinates], Line]
    ) -> Line:
        """Returns the line from `build`, splitting a loop each time it raises `SplitLoopError`."""
        while True:
            lengths = {x: n for axis in self.axes for x, n in axis.items()}
            free = (
                x for k, axis in enumerate(self.axes) if k not in self._whole_axes for x in axis
            )
            at = [
                flat([n - 1 if n == 1 else x for x, n in axis.items()], [*axis.values()])
                for axis in self.axes
            ]
            try:
                return build(NodeReader(owner, LoopRanges(lengths, frozenset(free))), at)
            except SplitLoopError as split:
                axis = next(k for k, own in enumerate(self.axes) if split.index in own)
                place, inner = list(self.axes[axis]).index(split.index), sympy.Integer(split.inner)
                self._parts[axis][place : place + 1] = lengths[split.index] / inner, inner

    @property
    def axes(self) -> list[dict[sympy.Symbol, Size]]:
        return [
            {sympy.Symbol(f"i{axis}{chr(97 + k)}", integer=True): n for k, n in enumerate(parts)}
            for axis, parts in enumerate(self._parts)
        ]

    def loops(self, axes: Iterable[int]) -> dict[sympy.Symbol, Size]:
        return {x: n for axis in axes for x, n in self.axes[axis].items()}


class Translation:
    """Builds the lines and declarations of one job's expression.

    `sizes` has a number for each width of the job, and a symbol for each of its lengths.
    """

    def __init__(self, job: Job, shapes: Mapping[Node, Shape], sizes: Mapping[Size, Size]) -> None:
        self.job, self.shapes, self.sizes = job, shapes, sizes
        self.rows: list[str] = []
        self.declared: dict[str, Declared] = {}
        self.operands: dict[str, Node | Ids | Size] = {}
        self.arrays: dict[object, _DeclaredArray] = {}
        self.numbers: set[str] = set()  # the names that the text uses
        self.length_names: dict[Size, str] = {}

    def finished(self) -> Translated:
        targets = list(map(self.line_of, self.job.results))
        results, shapes = [x.name for x in targets], tuple(x.shape for x in targets)
        self._add_ids_in_order()
        given = {n for name in (*results, *self.operands) for n in self.declared[name].shape or ()}
        used = {x: str(x) for x in self.sizes.values() if str(x) in self.numbers}
        for size, name in (self.length_names | used).items():
            if size in used or name not in given:
                self.declared[name], self.operands[name] = Declared(name, "int64", None), size
        names = dict.fromkeys([*results, *self.operands, *self.declared])
        arrays = tuple(self.declared[name] for name in names)
        return Translated("\n".join(self.rows), arrays, tuple(self.operands.values()), shapes)

    def sized(self, shape: Sequence[Size]) -> Shape:
        return tuple(map(self._size, shape))

    def operand(
        self, source: Node | Ids, dtype: torch.dtype, shape: Shape, name: str = ""
    ) -> _DeclaredArray:
        if source not in self.arrays:
            array = self.arrays[source] = self.declare(name or f"x{len(self.arrays)}", dtype, shape)
            self.operands[array.name] = source
        return self.arrays[source]

    def ids(self, index: Index, part: str = "ids") -> _DeclaredArray:
        """Returns the operand for an index's ids, or for a part of their grouping.

        The parts `order` and `offsets` are named after their ids, with a suffix.
        """
        index = self.job.indices[index.ids, index.limit]
        count = sympy.sympify(prod(self.sized(self.shapes[index.ids])))
        count = self._size(index.limit) + 1 if part in ("offsets", "starts") else count
        name = f"{self.ids(index).name}.{part}" if part in ("offsets", "order") else ""
        is_given = part in ("ids", "in order")
        return self.operand(
            Ids(index, part), dtype_of(index.ids) if is_given else torch.int64, (count,), name
        )

    def declare(self, name: str, dtype: torch.dtype, shape: Shape) -> _DeclaredArray:
        lengths = tuple(int(n) if n.is_number else self._length_name(n) for n in shape)
        self.declared[name] = Declared(name, type_name(dtype), lengths)
        return _DeclaredArray(name, shape)

    def line_of(self, node: Node) -> _DeclaredArray:
        """Returns the array that holds a node, and adds the line that computes it if needed."""
        if node not in self.arrays:
            build, shape = self.job.ops[node].build, self.sized(self.shapes[node])
            dtype = dtype_of(node) if node in self.job.results else computed_in(dtype_of(node))
            self.total(node, dtype, "update", shape, (), build)
        return self.arrays[node]

    def total(
        self,
        key: object,
        dtype: torch.dtype,
        combiner: str,
        shape: Shape,
        axes: Collection[int],
        term: Build,
    ) -> _DeclaredArray:
        """Adds a line that combines `term` along `axes` of `shape`, and returns its array."""
        nest, kept = _Nest(shape, [0]), [k for k in range(len(shape)) if k not in axes]
        line = nest.settled(
            self, lambda reader, at: Line(Element("", ()), combiner, term(reader, at))
        )
        own = nest.loops(kept)
        return self.emit(
            key, dtype, tuple(own.values()), map(as_term, own), line, nest.loops(range(len(shape)))
        )

    def emit(
        self,
        key: object,
        dtype: torch.dtype,
        shape: Shape,
        subscripts: Iterable[Term],
        line: Line,
        loops: Mapping[sympy.Symbol, Size],
    ) -> _DeclaredArray:
        array = self.arrays[key] = self.declare(f"t{len(self.rows)}", dtype, shape)
        line = Line(Element(array.name, tuple(subscripts)), line.combiner, line.value)
        self.numbers |= {x.name for x in walk(*line.terms) if isinstance(x, Name)}
        ranges = [
            self.declare(f"range_{self._length_name(n)}", torch.bool, (n,)) for n in loops.values()
        ]
        grid = ", ".join(f"{x.name}.shape[0]" for x in ranges)
        self.rows.append(
            f"for {', '.join(map(str, loops))} in grid({grid}): {line}" if loops else str(line)
        )
        return array

    def _add_ids_in_order(self) -> None:
        """On a CPU, adds a copy in the grouping's order of each other index of the same length.

        A pass then reads the copy sequentially, instead of the original at random.
        """
        grouping, sources = self.job.grouping, self.operands.items()
        if grouping is None or not tensor_of(grouping.ids).is_cpu:
            return
        own = self.ids(grouping)
        for name, source in [x for x in sources if isinstance(x[1], Ids) and x[1].part == "ids"]:
            assert isinstance(source, Ids)
            if name != own.name and self.arrays[source].shape == own.shape:
                copy = self.ids(source.source, "in order").name
                self.declared[copy] = self.declared[copy]._replace(copy_of=name)

    def _size(self, size: Size) -> Size:
        size = sympy.sympify(size)
        if size in self.sizes:
            return self.sizes[size]
        parts = [x if x.is_number else self._size(x) for x in size.args]
        return size.func(*parts) if parts else size

    def _length_name(self, length: Size) -> str:
        if length.is_number:
            return str(length)
        name = str(length) if length.is_Symbol else f"m{len(self.length_names)}"
        return self.length_names.setdefault(length, name)


@dataclass(frozen=True)
class NodeReader:
    """Builds the terms that read a job's nodes inside the loops of one line."""

    _owner: Translation
    loops: LoopRanges
    _is_repeated: bool = False  # whether the view being expanded is read more than once

    def sizes(self, shape: Sequence[Size]) -> Shape:
        return self._owner.sized(shape)

    def shape(self, node: Node) -> Shape:
        return self.sizes(self._owner.shapes[node])

    def value(self, node: Node, at: Coordinates, is_repeated: bool = False) -> Term:
        """Returns the term for a node's element: inlined, or loaded from an array.

        `is_repeated` says that inlining would compute an element more than once.
        """
        owner, op = self._owner, self._owner.job.ops.get(node)
        if op is None:
            return self.stored(node, map(as_term, at))
        is_cheap = op.kind in (Kind.FREE, Kind.GATHER) and node not in owner.job.results
        if is_cheap or (node not in owner.arrays and node not in owner.job.results):
            is_repeated |= self._is_repeated
            term = op.build(replace(self, _is_repeated=is_repeated and op.kind is Kind.FREE), at)
            longest = (
                _MAX_REPEATED_STEPS
                if is_repeated or node in owner.job.reused
                else _MAX_INLINED_STEPS
            )
            if is_cheap or not any(islice(_steps(term), longest, None)):
                return term
        return self._element(owner.line_of(node), self.shape(node), at)

    def value_as(
        self, node: Node, at: Coordinates, dtype: torch.dtype, is_repeated: bool = False
    ) -> Term:
        value = self.value(node, at, is_repeated)
        return value if dtype_of(node) == dtype else cast(value, dtype)

    def stored(self, node: Node, subscripts: Iterable[Term]) -> Term:
        array = self._owner.operand(node, dtype_of(node), self.shape(node))
        return Element(array.name, tuple(subscripts))

    def index(self, index: Index, place: Coordinate) -> Term:
        return Element(self._owner.ids(index).name, (as_term(place),))

    def reduced(
        self,
        node: Node,
        combiner: str,
        shape: Shape,
        axes: Collection[int],
        term: Build,
        at: Coordinates,
    ) -> Term:
        """Returns `term` reduced along `axes` of `shape`, at the coordinates `at` in the rest."""
        owner, key = self._owner, (node, "total")
        if key not in owner.arrays:
            owner.total(key, computed_in(dtype_of(node)), combiner, shape, axes, term)
        kept = tuple(n for axis, n in enumerate(shape) if axis not in axes)
        return self._element(owner.arrays[key], kept, at)

    def scattered(
        self, node: Node, combiner: str, selection: AtenSelection, update: Build, at: Coordinates
    ) -> Term:
        """Returns the combination of all of a scatter's updates to one element."""
        dtype = computed_in(dtype_of(node))
        return self._scattered((node, "total"), dtype, combiner, selection, update, at)

    def counted(self, node: Node, selection: AtenSelection, at: Coordinates) -> Term:
        """Returns the number of a scatter's updates to one element."""
        if not self._owner.job.groups(node):
            one: Build = lambda *_: Number(1)  # noqa: E731
            return self._scattered((node, "count"), torch.int64, "add", selection, one, at)
        (lookup,) = selection.lookups
        group, offsets = at[selection.places.index(lookup)], self._owner.ids(lookup.index, "starts")
        return apply("subtract", *(Element(offsets.name, (as_term(group + k),)) for k in (1, 0)))

    def _scattered(
        self,
        key: tuple[Node, str],
        dtype: torch.dtype,
        combiner: str,
        selection: AtenSelection,
        update: Build,
        at: Coordinates,
    ) -> Term:
        owner, node = self._owner, key[0]
        shape, own = self.shape(node), self.sizes(selection.shape)
        if key not in owner.arrays and owner.job.groups(node):
            (lookup,) = selection.lookups
            axis, ids = selection.places.index(lookup), owner.ids(lookup.index)
            owner.ids(lookup.index, "offsets"), owner.ids(lookup.index, "order")
            joined = (*shape[:axis], *ids.shape, *shape[axis + 1 :])  # one loop for all the ids
            nest = _Nest(joined, range(axis + 1))
            line = nest.settled(
                owner,
                lambda x, here: Line(
                    Element("", ()), combiner, update(x, x.loops.reshaped(here, joined, own))
                ),
            )
            loops = nest.loops(range(len(joined)))
            lengths, subscripts = list(loops.values()), list(map(as_term, loops))
            lengths[axis], subscripts[axis] = shape[axis], Element(ids.name, (subscripts[axis],))
            owner.emit(key, dtype, tuple(lengths), subscripts, line, loops)
        elif key not in owner.arrays:
            nest = _Nest(own, range(len(own)))
            line = nest.settled(
                owner,
                lambda x, here: Line(
                    Element("", tuple(selection.subscripts(x, here))), combiner, update(x, here)
                ),
            )
            owner.emit(key, dtype, shape, line.target.subscripts, line, nest.loops(range(len(own))))
        return self._element(owner.arrays[key], shape, at)

    def _element(self, array: _DeclaredArray, shape: Shape, at: Coordinates) -> Term:
        return Element(array.name, tuple(map(as_term, self.loops.reshaped(at, shape, array.shape))))


def _steps(term: Term) -> Iterable[Term]:
    """Yields the arithmetic operations in a term, without its loads."""
    if hasattr(term, "function"):
        yield term
        for argument in term.arguments:  # type: ignore[union-attr]
            yield from _steps(argument)
