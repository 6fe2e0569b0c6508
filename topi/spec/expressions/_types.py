"""The types of an expression's parts, which promote as PyTorch's do."""

from collections.abc import Mapping
from functools import reduce
from typing import NamedTuple

import numpy as np

from .._tensors import is_float, is_integer, reduced_type
from ._program import Listing
from ._terms import (
    COMPARISONS,
    FLOAT_TYPES,
    REAL_FUNCTIONS,
    Apply,
    Element,
    Line,
    Name,
    Number,
    Term,
)

NUMBER_TYPES = {bool: "bool", int: "int64", float: "float64"}
_COUNTS_BOOLEANS = "add", "subtract", "floor_divide", "remainder", "power", "negative"


class Type(NamedTuple):
    dtype: str
    is_weak: bool = False  # like a Python number, it adopts the type of an array of its kind

    @property
    def kind(self) -> int:
        return 2 if is_float(self.dtype) else int(is_integer(self.dtype))

    @property
    def strong(self) -> "Type":
        return Type("float32" if self.is_weak and self.kind == 2 else self.dtype)


class Types:
    """Finds the types of terms from `dtypes`, the type of each array and each number passed."""

    def __init__(self, dtypes: Mapping[str, str]) -> None:
        self.dtypes = dict(dtypes)

    def of(self, term: Term, in_subscript: bool = False) -> Type:
        """Returns the type of `term`. In a subscript, narrow integers widen to avoid overflow."""
        if isinstance(term, Number):
            return Type(NUMBER_TYPES[term.kind], True)
        if isinstance(term, Name):
            return _weak(self.dtypes.get(term.name, "int64"))
        if isinstance(term, Element):
            dtype = self.dtypes[term.name]
            return Type("int64" if in_subscript and _is_narrow(dtype) else dtype)
        return self.signature(term, in_subscript)[1]

    def signature(self, term: Apply, in_subscript: bool = False) -> tuple[Type, Type]:
        """The type that the arguments are converted to, and that of the result."""
        function = term.function
        is_choice = function in ("if", "where")
        types = [self.of(x, in_subscript) for x in term.arguments[is_choice:]]
        common = reduce(lambda first, second: promote(first, second, term), types)
        if function in COMPARISONS or function in ("not", "exists"):
            return common, Type("bool", common.is_weak)
        if function in ("int", "number", *FLOAT_TYPES):
            own = {"int": Type("int64", common.is_weak), "number": _weak(common.dtype)}
            return common, own.get(function, Type(function))
        if function in ("divide", *REAL_FUNCTIONS) and common.kind < 2:
            common = Type("float64" if common.is_weak else "float32", common.is_weak)
        if function in _COUNTS_BOOLEANS and common.dtype == "bool":
            common = Type("int64", common.is_weak)
        return common, common

    def check(self, term: Term, in_subscript: bool = False) -> None:
        if isinstance(term, Element):
            for subscript in term.subscripts:
                self.check(subscript, True)
                if (found := self.of(subscript, True)).kind != 1:
                    message = f"a subscript must be an integer, not {found.dtype}; use int()"
                    raise subscript.place.error(message, TypeError)
        elif isinstance(term, Apply):
            for argument in term.arguments:
                self.check(argument, in_subscript)
            if self.of(term, in_subscript).kind < 2 and term.function == "power":
                exponent = term.arguments[1]
                if not isinstance(exponent, Number) or exponent.value < 0:
                    message = "an integer's exponent must be written as a number, 0 or more"
                    raise exponent.place.error(f"{message}; or make the base a float", TypeError)


def infer(program: Listing, given: Mapping[str, str]) -> Types:
    """Infers and checks types. A target not in `given` gets a type that holds all its values."""
    types, found = Types(given), dict[str, Type]()
    for _ in range(2 * len(program.lines)):  # a later line may widen what an earlier one has read
        before = dict(found)
        for line in program.lines:
            if (name := line.target.name) not in given:
                own = _of_total(line, types.of(line.value))
                found[name] = promote(found.get(name, own), own, line.target)
                types.dtypes[name] = found[name].strong.dtype
        if found == before:
            break
    for line in program.lines:
        for term in line.terms:
            types.check(term)
        value, target = types.of(line.value), types.of(line.target)
        if value.kind > target.kind:
            message = f"{line.target.name} has type {target.dtype}, which cannot hold {value.dtype}"
            raise line.value.place.error(message, TypeError)
    return types


def promote(first: Type, second: Type, term: Term) -> Type:
    low, high = sorted((first, second), key=lambda x: (x.kind, not x.is_weak))
    if low.is_weak:
        return high
    if high.is_weak:
        return high.strong
    if low.kind < high.kind or low == high:
        return high
    if high.kind == 2:
        return Type("float64" if "float64" in (low.dtype, high.dtype) else "float32")
    if is_float(dtype := np.promote_types(low.dtype, high.dtype).name):
        raise term.place.error(f"no type holds both {low.dtype} and {high.dtype}", TypeError)
    return Type(dtype)


def _of_total(line: Line, value: Type) -> Type:
    if line.combiner not in ("add", "mul"):
        return value
    return value._replace(dtype=reduced_type(value.dtype, line.combiner))


def _weak(dtype: str) -> Type:
    return Type("float64" if is_float(dtype) else "int64" if is_integer(dtype) else dtype, True)


def _is_narrow(dtype: str) -> bool:
    return is_integer(dtype) and not dtype.endswith("64")
