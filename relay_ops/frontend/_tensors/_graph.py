"""A graph under construction, with the conditions on lengths that it relies on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import tvm
from tvm import relax, te, tirx

from topi.spec import Dim, Shape, is_one
from topi.tir import (
    Code,
    Coords,
    Expr,
    Failure,
    collect,
    equal,
    i64,
    is_constant,
    static,
    substitute,
    throw,
    variable,
)

from ..._kernels import Pattern, kernel_call
from ..._lengths import true_positions
from ..._nodes import Builder, Node, shape_of
from ..._views import rename_call

Guard: TypeAlias = tuple[Expr, Failure]
_LONGEST = 2**62  # no tensor that fits in memory has a longer axis


def dtype_of(node: Node) -> str:
    return str(node.ty.dtype)


class Graph:
    def __init__(self) -> None:
        self.builder: Builder = relax.BlockBuilder()
        self.place = "model"  # what a failed guard names
        self._analyzer = tvm.sym.Analyzer()
        self._input_lengths: set[Any] = set()
        self._input_guards: list[Guard] = []
        self._required: list[Expr] = []
        self._positions: dict[Node, Node] = {}

    def emit(self, call: Node) -> Node:
        return self.builder.emit(call)

    def fields(self, call: Node) -> list[Node]:
        both = self.emit(call)
        return [self.emit(relax.TupleGetItem(both, k)) for k in range(len(both.ty.fields))]

    def compute(
        self,
        name: str,
        shape: Sequence[Dim],
        value: Callable[..., Expr],
        *arguments: Any,
        pattern: Pattern = Pattern.BROADCAST,
    ) -> Node:
        """A kernel of `value(coords, *arguments)`. Every symbolic length must be an argument."""

        def define(lengths: Coords, *given: Any) -> te.Tensor:
            return te.compute(lengths, lambda *coords: value(coords, *given), name=name)

        lengths = [i64(dim) for dim in shape]
        return self.emit(kernel_call(self.builder, name, pattern, define, lengths, *arguments))

    def positions(self, mask: Node) -> Node:
        """The flat positions of a mask's true elements."""
        if mask not in self._positions:
            self._positions[mask] = true_positions(self.builder, mask)
            self.know_length(shape_of(self._positions[mask])[0])
        return self._positions[mask]

    def know_length(self, length: Dim) -> None:
        if isinstance(length, tirx.Var):
            self._analyzer.update(length, tvm.sym.ConstIntBound(0, _LONGEST))

    def simplify(self, length: Dim) -> Dim:
        return length if isinstance(length, int) else static(self._analyzer.simplify(length))

    def proves_equal(self, first: Dim, second: Dim) -> bool:
        one, other = i64(first), i64(second)
        return equal(one, other) or bool(self._analyzer.can_prove_equal(one, other))

    def require(self, condition: Expr | bool, problem: str, *quoted: Dim) -> None:
        """Raise ValueError unless a condition on lengths holds. Each `{}` quotes a length."""
        holds: Any = condition if isinstance(condition, bool) else self.simplify(condition)
        if (isinstance(holds, int) and holds) or any(equal(holds, x) for x in self._required):
            return
        if is_constant(holds, 0):
            raise ValueError(problem.format(*quoted))
        self._required.append(holds)
        template = f"{self.place}: {problem}".replace("%", "%%").replace("{}", "%lld")
        first, second, third = (i64(number) for number in (*quoted, 0, 0, 0)[:3])
        guard = holds, Failure("ValueError", template, (first, second, third))
        if self._input_lengths.issuperset(_lengths_in([guard])):
            self._input_guards.append(guard)
        else:
            self.emit(self._check([guard]))

    def require_equal(self, first: Dim, second: Dim, problem: str) -> None:
        if not self.proves_equal(first, second):
            self.require(i64(first).equal(i64(second)), problem, first, second)

    def agree(
        self, node: Node, shape: Sequence[Dim], problem: str = "lengths {} and {} must be equal"
    ) -> Node:
        """`node`, with its lengths written as `shape`. A length of 1 stands in for no other."""
        pairs = list(zip(shape_of(node), shape, strict=True))
        if all(self.proves_equal(*pair) for pair in pairs):
            return node
        for own, wanted in pairs:
            self.require_equal(own, wanted, problem)
        return self.emit(rename_call(self.builder, node, shape))

    def aligned(self, nodes: Sequence[Node]) -> tuple[list[Node], Shape]:
        """Tensors whose lengths provably broadcast, and the shape that they broadcast to."""
        shapes = [shape_of(node) for node in nodes]
        common = tuple(
            min((x[-back] for x in shapes if len(x) >= back), key=_preference)
            for back in range(max(map(len, shapes)), 0, -1)
        )
        return [self.fit(node, common) for node in nodes], common

    def fit(self, node: Node, shape: Sequence[Dim]) -> Node:
        """`node`, with lengths that provably broadcast to `shape`: only a static 1 stretches."""
        pairs = zip(shape_of(node), shape[len(shape) - node.ty.ndim :], strict=True)
        return self.agree(node, [own if is_one(own) else wanted for own, wanted in pairs])

    def branch(self, build: Callable[[], Node]) -> Node:
        """The body of one side of an If, whose guards apply only when it is taken."""
        outer = self._input_lengths, self._required, self._positions
        self._input_lengths, self._required = set(), list(self._required)
        self._positions = dict(self._positions)
        self.builder.begin_scope()
        self.builder._begin_binding_block()
        try:
            result = self.builder.normalize(build())
        finally:
            block = self.builder._end_block()
            self.builder.end_scope()
            self._input_lengths, self._required, self._positions = outer
        return relax.SeqExpr([block], result)

    @contextmanager
    def main(self, params: list[Node], attrs: dict[str, Any]) -> Iterator[None]:
        """The scope of the function `main`, which ends with `builder.emit_func_output`."""
        self._input_lengths = {x for p in params for x in shape_of(p) if isinstance(x, tirx.Var)}
        for length in self._input_lengths:
            self.know_length(length)
        # A guard counts as an effect, so that nothing removes it.
        with self.builder.function("main", params, {**attrs, "relax.force_pure": True}):
            try:
                yield
            except Exception:
                self.builder._end_block()  # or TVM logs a warning about it
                raise

    def module(self) -> tvm.IRModule:
        """The finished module. Guards on the inputs come first, where they hinder no fusion."""
        if self._input_guards:
            name = self.builder.get().get_global_var("main")
            main = self.builder.get()[name]
            check = self.builder.normalize(self._check(self._input_guards))
            first = relax.BindingBlock([relax.VarBinding(relax.Var("checked", check.ty), check)])
            body = relax.SeqExpr([first, *main.body.blocks], main.body.body)
            guarded = relax.Function(
                main.params, self.builder.normalize(body), main.ret_ty, attrs=main.attrs
            )
            self.builder.update_func(name, guarded)
        return relax.transform.ConvertToDataflow(1)(self.builder.finalize())

    def _check(self, guards: Sequence[Guard]) -> Node:
        """A call that tests the guards on the host, so that a GPU need not be waited for."""
        code = Code()
        for holds, failure in guards:
            with code.when(tirx.Not(holds)):
                failure.record(code, failure.numbers)
                code.evaluate(throw())
        params = {length: variable("length") for length in _lengths_in(guards)}
        function = tirx.PrimFunc(list(params.values()), substitute(code.result(), params))
        marked = function.with_attr({"tirx.is_host_func": True, "tirx.is_scheduled": True})
        return relax.Call(self.builder.add_func(marked, "check_lengths"), list(params))


def _lengths_in(guards: Sequence[Guard]) -> list[Any]:
    return collect([[holds, *failure.numbers] for holds, failure in guards], tirx.Var)


def _preference(dim: Dim) -> tuple[bool, bool, bool]:
    return is_one(dim), not isinstance(dim, int), not isinstance(dim, tirx.Var)
