"""An expression for a batch of calls: one more loop around every line."""

from collections.abc import Collection
from dataclasses import replace
from itertools import count

from ._program import Listing
from ._terms import AxisOf, Element, Name, Term, apply, walk


def with_batch(program: Listing, batched: Collection[str]) -> str:
    """Returns the text with a leading batch axis on every target and each `batched` operand."""
    used = {getattr(x, "name", "") for line in program.lines for x in walk(*line.terms)}
    used |= {x for line in program.lines for x in line.loops} | set(program.operands)
    index = Name(next(x for x in (f"b{k}" for k in count()) if x not in used))
    longer = {*batched, *(line.target.name for line in program.lines)}

    def lifted(term: Term) -> Term:
        if isinstance(term, Element) and term.name in longer:
            return replace(term, subscripts=(index, *term.subscripts))
        if isinstance(term, Name) and term.name in batched:
            return apply("number", Element(term.name, (index,)))
        return term

    def loops(own: dict[str, AxisOf], target: str) -> dict[str, AxisOf]:
        moved = {k: x._replace(axis=x.axis + (x.name in longer)) for k, x in own.items()}
        return {index.name: AxisOf(target, 0)} | moved

    return "\n".join(
        str(replace(x.mapped(lifted), loops=loops(dict(x.loops), x.target.name)))
        for x in program.lines
    )
