"""Expressions: their text, ranges, types and derivatives, as plain data."""

from ._batch import with_batch
from ._derivative import Changes, changes_of
from ._front import Expression, derivatives_as_text, ranges_as_text
from ._inline import inlined_lines
from ._parse import parse_term
from ._plan import Nests, expression
from ._program import Listing, bind
from ._region import REGION, Declared, Region
from ._terms import (
    COMPARISONS,
    FLOAT_TYPES,
    Apply,
    Element,
    Line,
    Name,
    Number,
    Term,
    always_evaluated,
    apply,
    as_choice,
    children,
    divides,
    rewritten,
    walk,
)
from ._types import NUMBER_TYPES
