"""A text, together with the names of its operands: which names are loops, and their ranges.

An operand's name may have a suffix:

- `y.shape`: an empty array, whose lengths but for the last, which is 0, are those of `y`.
- `y.like`: such an array that also has the type of `y`.
- `ids.count`: such an array for the number of segments of a `Segments`.
- `ids.offsets`, and `ids.order` unless the ids are sorted: its grouping.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from ._parse import GENERATED_LIMITS, LIMITS, parse
from ._terms import AxisOf, Element, Line, Name, Term, walk

SHAPE_SUFFIXES = "shape", "like", "count"
GROUPING_SUFFIXES = "offsets", "order"


@dataclass(frozen=True, eq=False)
class Listing:
    text: str
    operands: tuple[str, ...]
    lines: tuple[Line, ...]
    left_out: Mapping[str, tuple[AxisOf, ...]]  # the shapes of the targets that are not passed
    results: tuple[str, ...]

    @property
    def result(self) -> str:
        return self.lines[-1].target.name

    @cached_property
    def elements(self) -> list[Element]:
        return [x for line in self.lines for x in walk(*line.terms) if isinstance(x, Element)]

    @cached_property
    def can_update(self) -> bool:
        """Whether the result is only scattered into, so that a kernel can write it in place."""
        own = (x for x in self.lines if x.target.name == self.result)
        is_read = any(x.name == self.result for line in self.lines for x in line.reads)
        is_first = self.operands[0] == self.result
        return is_first and not is_read and all(x.is_scatter for x in own)

    def indexed_by(self, ids: str) -> list[AxisOf]:
        """The axes whose whole subscript is an element of `ids`."""
        return [
            AxisOf(element.name, axis)
            for element in self.elements
            for axis, x in enumerate(element.subscripts)
            if isinstance(x, Element) and x.name == ids
        ]


@lru_cache(1024)
def bind(
    text: str, names: str, is_generated: bool = True, results: tuple[str, ...] = ()
) -> Listing:
    """Binds `text` to its operands, and finds each line's loops and their ranges.

    `names` has a word for each operand. Without `results`, the last target is the only result.
    """
    lines, operands = parse(text, is_generated), tuple(names.split())
    ranks = _ranks(lines)
    for word in operands:
        suffix = word.partition(".")[2]
        if operands.count(word) > 1 or suffix not in ("", *SHAPE_SUFFIXES, *GROUPING_SUFFIXES):
            raise ValueError(f"expression: {word!r} cannot name an operand")
    shaped = {x.partition(".")[0] for x in operands if x.endswith((".shape", ".like"))}
    numbers = {x for x in operands if x not in ranks}
    readable, left_out, bound = set(operands), {}, []
    for line in lines:
        name = line.target.name
        for element in line.reads:
            if isinstance(element, Element) and element.name == name:
                raise element.place.error(f"{name} is read by the statement that writes it")
            if isinstance(element, Element) and element.name not in readable:
                raise element.place.error(f"no array is passed for {element.name}")
        line = _with_loops(line, numbers, readable | shaped, is_generated)
        if name not in readable | shaped:
            left_out[name] = tuple(_length(line, x, operands) for x in line.target.subscripts)
        readable.add(name)
        bound.append(line)
    results = results or (bound[-1].target.name,)
    _refuse_unread(bound, results)
    return Listing(text, operands, tuple(bound), left_out, results)


def _ranks(lines: Iterable[Line]) -> dict[str, int]:
    terms = [x for line in lines for x in walk(*line.terms)]
    ranks: dict[str, int] = {}
    for term in terms:
        if isinstance(term, Element):
            rank = len(term.subscripts)
            if ranks.setdefault(term.name, rank) != rank:
                earlier = ranks[term.name]
                raise term.place.error(f"{term.name} has {rank} subscript(s) here, not {earlier}")
    for term in terms:
        if isinstance(term, Name) and term.name in ranks:
            raise term.place.error(f"{term.name} is an array, and needs its subscripts")
    return ranks


def _with_loops(line: Line, numbers: set[str], known: set[str], is_generated: bool) -> Line:
    """Returns `line` with a range for each index. `known` names the arrays with known shapes."""
    indices = [x for x in walk(*line.terms) if isinstance(x, Name) and x.name not in numbers]
    ranges = dict(line.loops)
    for element in walk(*line.terms):
        if isinstance(element, Element) and element.name in known:
            for axis, x in enumerate(element.subscripts):
                if isinstance(x, Name) and x.name not in numbers:
                    ranges.setdefault(x.name, AxisOf(element.name, axis))
    for name, length in line.loops.items():
        if name in numbers or length.name not in known:
            raise line.target.place.error(f"the loop over {name} has no range")
    in_target = set(walk(line.target))
    for index in indices:
        if index.name not in ranges:
            remedy = "pass a number for it, or the shape of an array that it indexes"
            raise index.place.error(f"{index.name} has no range; {remedy}")
        if line.combiner == "update" and index not in in_target:
            raise index.place.error(f"{index.name} is not in the target; to sum over it, use +=")
    order = list(dict.fromkeys([*line.loops, *(x.name for x in indices)]))
    if len(order) > (most := (GENERATED_LIMITS if is_generated else LIMITS).loops):
        raise line.target.place.error(f"this statement has {len(order)} loops; the limit is {most}")
    return replace(line, loops={name: ranges[name] for name in order})


def _length(line: Line, subscript: Term, operands: tuple[str, ...]) -> AxisOf:
    if isinstance(subscript, Name) and line.is_index(subscript):
        return line.loops[subscript.name]
    if isinstance(subscript, Element) and f"{subscript.name}.count" in operands:
        return AxisOf(f"{subscript.name}.count", 0)
    name = line.target.name
    raise subscript.place.error(f"this does not give a length to {name}; pass its shape as {name}=")


def _refuse_unread(lines: list[Line], results: Iterable[str]) -> None:
    needed = set(results)
    for line in reversed(lines):
        if line.target.name not in needed:
            raise line.target.place.error(f"no later line reads {line.target.name}")
        needed |= {x.name for x in line.reads}
