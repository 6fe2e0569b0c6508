"""What an operator's rule returns: its result's shape and type, and how to compute it."""

import functools
import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ParamSpec

from tvm import te, tirx

from ._code import Buffer, Code
from ._expr import TRUE, Dim, Expr, collect, i64, is_constant, ravel_index, uses, variable
from ._modes import lands
from ._rule import Operand, Rule, element, shape_of

P = ParamSpec("P")
Coords = Sequence[Expr]


@dataclass(frozen=True)
class Access:
    """A selection from an array: its shape, and the source of each of its elements."""

    rule: Rule
    shape: tuple[Dim, ...]
    locate: Callable[[Coords], Coords]
    only_where: Callable[[Coords], Expr] = lambda coords: TRUE

    def reaches(self, coords: Coords) -> Expr:
        """Whether the element at `coords` has a source at all."""
        return tirx.all(self.only_where(coords), lands(self.locate(coords)))

    def rows(self, source_shape: Sequence[Dim]) -> "Rows":
        """This selection without the axes that pass straight through to the source."""
        coords = [variable("i") for _ in self.shape]
        source = list(self.locate(coords))
        straight = {
            axis: source_axis
            for axis, coord in enumerate(coords)
            for source_axis, index in enumerate(source)
            if index.same_as(coord)
            and not uses([*source[:source_axis], *source[source_axis + 1 :]], coord)
            and not uses(self.only_where(coords), coord)
        }
        kept = [axis for axis in range(len(coords)) if axis not in straight]
        kept_source = [axis for axis in range(len(source)) if axis not in straight.values()]
        covered = {source_axis: self.shape[axis] for axis, source_axis in straight.items()}

        def widen(row: Coords) -> Coords:
            given = dict(zip(kept, row, strict=True))
            return [given.get(axis, i64(0)) for axis in range(len(coords))]

        access = Access(
            self.rule,
            tuple(self.shape[axis] for axis in kept),
            lambda row: [self.locate(widen(row))[axis] for axis in kept_source],
            lambda row: self.only_where(widen(row)),
        )
        return Rows(
            access,
            tuple(source_shape[axis] for axis in kept_source),
            lambda full: [full[axis] for axis in kept],
            lambda source: [source[axis] for axis in kept_source],
            tuple(covered.get(axis, dim) for axis, dim in enumerate(source_shape)),
        )


@dataclass(frozen=True)
class Rows:
    access: Access
    source_shape: tuple[Dim, ...]
    row_of: Callable[[Coords], Coords]
    source_row_of: Callable[[Coords], Coords]
    span: tuple[Dim, ...]  # the part of the source that the rows lie in

    def turn(self, row: Coords) -> Expr:
        """A row's place in the order of the writes."""
        return ravel_index(row, self.access.shape)


class Plan(ABC):
    rule: Rule
    shape: tuple[Dim, ...]
    dtype: str
    only_moves = False  # no arithmetic on the elements, so any type of the same size would do
    updates_data = False  # the result is the first operand with changes, so it can work in place
    gradient_reads_data = False

    def tensor(self) -> te.Tensor:
        if self.rule.mode == "fast":
            warnings.warn(
                f"{self.rule.name}: mode='fast' does not check its indices; one that is out of "
                "range or negative reaches memory outside the tensor",
                stacklevel=3,
            )
        return self.compute()

    @abstractmethod
    def compute(self) -> te.Tensor: ...

    @abstractmethod
    def gradient(self, operand: Operand, incoming: te.Tensor) -> te.Tensor | None:
        """The gradient for `operand`, or None where none flows."""


class Computed(Plan):
    """A helper's result, which has no rule and no gradient."""

    def __init__(self, shape: tuple[Dim, ...], dtype: str, define: Callable[[], te.Tensor]) -> None:
        self.rule, self.shape, self.dtype, self._define = Rule("index"), shape, dtype, define

    def compute(self) -> te.Tensor:
        return self._define()

    def gradient(self, operand: Operand, incoming: te.Tensor) -> None:
        return None


class Gradient(Computed):
    """The gradient of `plan` for one of its operands."""

    def __init__(self, plan: Plan, operand: Operand, incoming: Operand) -> None:
        def define() -> te.Tensor:
            gradient = plan.gradient(operand, incoming)
            if gradient is None:
                raise plan.rule.error(NotImplementedError, f"{operand.op.name} has no gradient")
            return gradient

        super().__init__(shape_of(operand), str(operand.dtype), define)
        self.rule = Rule(plan.rule.name)

    def gradient(self, operand: Operand, incoming: te.Tensor) -> None:
        raise self.rule.error(NotImplementedError, "there is no second derivative")


def operator(rule: Callable[P, Plan]) -> Callable[P, te.Tensor]:
    """Turn a rule into a compute definition. Other layers get the rule back from `rule_of`."""

    @functools.wraps(rule)
    def define(*args: P.args, **kwargs: P.kwargs) -> te.Tensor:
        return rule(*args, **kwargs).tensor()

    return define


def rule_of(definition: Callable[..., te.Tensor]) -> Callable[..., Plan]:
    return definition.__wrapped__  # type: ignore[attr-defined]


def compute(shape: Sequence[Dim], value: Callable[[Coords], Expr], name: str) -> te.Tensor:
    return te.compute([i64(dim) for dim in shape], lambda *coords: value(coords), name=name)


def full(shape: Sequence[Dim], number: float, dtype: object) -> te.Tensor:
    return compute(shape, lambda coords: element(number, (), dtype), "full")


def zeros_like(tensor: Operand) -> te.Tensor:
    return full(shape_of(tensor), 0, tensor.dtype)


def guarded(condition: Expr, value: Expr, otherwise: Expr) -> Expr:
    """`value` where `condition` holds; it is not evaluated elsewhere."""
    return value if is_constant(condition, 1) else tirx.if_then_else(condition, value, otherwise)


def extern(
    name: str, outputs: Sequence[tuple[Sequence[Dim], str]], write: Callable[..., None]
) -> te.Tensor:
    """The first of `outputs`, as `write(code, *buffers)` fills them. The others are scratch."""
    buffers = [
        tirx.decl_buffer([i64(dim) for dim in shape], dtype, name, layout=None)
        for shape, dtype in outputs
    ]
    code = Code()
    write(code, *buffers)
    body = code.result()
    inputs = list({tensor.op: tensor for tensor in collect(body, te.Tensor)}.values())
    results = te.extern(
        [list(buffer.ty.shape) for buffer in buffers],
        inputs,
        lambda ins, outs: body,
        name=name,
        in_buffers=[_buffer_for(tensor) for tensor in inputs],
        out_buffers=buffers,
    )
    return results[0] if isinstance(results, list) else results


def _buffer_for(tensor: te.Tensor) -> Buffer:
    return tirx.decl_buffer(tensor.shape, tensor.dtype, tensor.op.name, layout=None)
