"""The graph that an importer builds, with the conditions on lengths that it relies on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import tvm
from tvm import relax, te, tirx

from topi import tir
from topi.compute import MAX_AXIS_LENGTH
from topi.spec import Dim, Shape, is_one
from topi.tir import Code, Coords, Expr, Failure, i64

from ..._kernels import Pattern, Placeholders
from ..._lengths import shaped, true_positions
from ..._nodes import Builder, Node, shape_of
from ..._views import rename_call

Guard: TypeAlias = tuple[Expr, Failure]
Element: TypeAlias = Callable[[Coords], Expr]


def dtype_of(node: Node) -> str:
    return str(node.ty.dtype)


class Graph:
    stretches = False  # whether a dynamic length that turns out to be 1 broadcasts
    lengths_differ = "lengths {} and {} must be equal"

    def __init__(self) -> None:
        self.builder: Builder = relax.BlockBuilder()
        self.place = "model"  # the location that a failed guard's message starts with
        self._analyzer = tvm.sym.Analyzer()
        self._tensors = Placeholders(self.builder)
        self._lengths: set[Any] = set()
        self._input_lengths: set[Any] = set()
        self._input_guards: list[Guard] = []
        self._required: list[Expr] = []
        self._positions: dict[Node, Node] = {}

    # Tensors

    def tensor(self, value: Any) -> Node:
        """Returns `value` as a Relax tensor. Importers override this for their own values."""
        return value

    def emit(self, call: Node) -> Node:
        """Binds `call` to a variable, with a symbol for each unknown length, and returns it."""
        is_bound = isinstance(call, relax.Var)
        node = shaped(self.builder, call if is_bound else self.builder.emit(call))
        self.know_lengths(node.ty)
        return node

    def fields(self, call: Node) -> list[Node]:
        both = self.builder.emit(call)
        return [self.emit(relax.TupleGetItem(both, k)) for k in range(len(both.ty.fields))]

    def positions(self, mask: Node) -> Node:
        """Returns the flat positions of a mask's true elements, computed once for each mask."""
        if mask not in self._positions:
            self._positions[mask] = self.emit(true_positions(self.builder, mask))
        return self._positions[mask]

    # Kernels

    def compute(
        self, shape: Sequence[Dim], element: Element, name: str = "", pattern: Pattern | None = None
    ) -> Node:
        """Emits a kernel. `element` may use any of the graph's lengths, and `load` its tensors."""
        result = te.compute(list(map(i64, shape)), lambda *at: element(at), name or "compute")
        return self.kernel(result, pattern)

    def kernel(self, result: te.Tensor, pattern: Pattern | None) -> Node:
        return self.emit(self._tensors.call(result.op.name, result, pattern))

    def load(self, node: Node, at: Coords) -> Expr:
        return self._tensors[self.tensor(node)](*at)

    def reader(self, node: Node, shape: Sequence[Dim]) -> Element:
        """Returns a function that reads `node` as if it were broadcast to `shape`."""
        own, ones = self.shape_of(node), []
        if len(own) > len(shape):
            raise ValueError(f"a tensor of rank {len(own)} cannot broadcast to rank {len(shape)}")
        for dim, wanted in zip(own, shape[len(shape) - len(own) :], strict=True):
            may_stretch = self.stretches and not self.same(dim, wanted)
            ones.append(i64(dim).equal(1) if may_stretch else tirx.const(is_one(dim), "bool"))
            self.require_equal(select(ones[-1], wanted, dim), wanted)

        def read(at: Coords) -> Expr:
            pairs = zip(ones, at[len(at) - len(own) :], strict=True)
            return self.load(node, [select(one, 0, coord) for one, coord in pairs])

        return read

    # Lengths

    def shape_of(self, node: Node) -> Shape:
        return shape_of(node)

    def know_lengths(self, root: Any) -> None:
        """Declares every symbol in `root` to be a length, and so never negative."""
        for length in tir.collect(root, tirx.Var):
            if length not in self._lengths:
                self._lengths.add(length)
                self._analyzer.bind(length, tvm.ir.Range(i64(0), i64(MAX_AXIS_LENGTH)))

    def simplify(self, length: Dim) -> Any:
        return length if isinstance(length, int) else tir.static(self._analyzer.simplify(length))

    def proves(self, condition: Any) -> bool:
        return tir.is_constant(self.simplify(condition), 1)

    def same(self, first: Dim, second: Dim) -> bool:
        one, other = i64(first), i64(second)
        return tir.equal(one, other) or tir.is_constant(self.simplify(one - other), 0)

    def broadcast(self, shapes: Sequence[Sequence[Dim]]) -> list[Dim]:
        """Returns the broadcast shape, unchecked, with the simpler of lengths that may differ."""

        def rank(dim: Dim) -> tuple[bool, ...]:
            is_static = isinstance(dim, int)
            narrow = is_one(dim), not is_static and self.proves(i64(dim) <= 1)
            return *narrow, not is_static, not isinstance(dim, tirx.Var)

        return [
            min((shape[-back] for shape in shapes if len(shape) >= back), key=rank)
            for back in range(max(map(len, shapes)), 0, -1)
        ]

    # Checks

    def require(self, condition: Expr | bool, problem: str, *quoted: Dim) -> None:
        """Adds a guard that raises ValueError unless a condition on lengths holds.

        Each `{}` in `problem` is filled with a length from `quoted`.
        """
        holds: Any = condition if isinstance(condition, bool) else self.simplify(condition)
        if (isinstance(holds, int) and holds) or any(tir.equal(holds, x) for x in self._required):
            return
        if tir.is_constant(holds, 0):
            raise ValueError(problem.format(*quoted))
        self._required.append(holds)
        template = f"{self.place}: {problem}".replace("%", "%%").replace("{}", "%lld")
        first, second, third = (i64(number) for number in (*quoted, 0, 0, 0)[:3])
        guard = holds, Failure("ValueError", template, (first, second, third))
        if self._input_lengths.issuperset(_lengths_in([guard])):
            self._input_guards.append(guard)
        else:
            self.emit(self._check([guard]))

    def require_equal(self, first: Dim, second: Dim, problem: str = "") -> None:
        if not self.same(first, second):
            self.require(
                i64(first).equal(i64(second)), problem or self.lengths_differ, first, second
            )

    def agree(self, node: Node, shape: Sequence[Dim], problem: str = "") -> Node:
        """Returns `node` with the lengths `shape`, which must equal its own. No 1 broadcasts."""
        if len(own := self.shape_of(node)) != len(shape):
            raise ValueError(f"expected a tensor of rank {len(shape)}, not {len(own)}")
        if all(map(self.same, own, shape)):
            return node
        for pair in zip(own, shape, strict=True):
            self.require_equal(*pair, problem)
        return self.emit(rename_call(self.builder, self.tensor(node), shape))

    def aligned(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Dim]]:
        """Returns the tensors with lengths that provably broadcast, and their common shape."""
        common = self.broadcast(list(map(self.shape_of, nodes)))
        return [self.fit(node, common) for node in nodes], common

    def fit(self, node: Node, shape: Sequence[Dim]) -> Node:
        """Prepares `node` for Relax to broadcast: each length is that of `shape`, or a static 1."""
        own = self.shape_of(node)
        wanted = [
            x if is_one(x) else y for x, y in zip(own, shape[len(shape) - len(own) :], strict=True)
        ]
        if self.stretches and not all(map(self.same, own, wanted)):
            return self.compute(wanted, self.reader(node, wanted))
        return self.tensor(self.agree(node, wanted))

    # Functions

    def branch(self, build: Callable[[], Sequence[Node]]) -> Any:
        """Builds one branch of an If, as a tuple. Its guards apply only when it is taken."""
        outer = self._input_lengths, self._required, self._positions
        self._input_lengths, self._required = set(), list(self._required)
        self._positions = dict(self._positions)
        self.builder.begin_scope()
        self.builder._begin_binding_block()
        try:
            result = self.builder.normalize(relax.Tuple(list(map(self.tensor, build()))))
        finally:  # or TVM logs a warning about the open block
            block = self.builder._end_block()
            self.builder.end_scope()
            self._input_lengths, self._required, self._positions = outer
        return relax.SeqExpr([block], result)

    @contextmanager
    def main(self, params: list[Node], attrs: dict[str, Any]) -> Iterator[None]:
        """Opens the function `main`. The caller ends it with `builder.emit_func_output`."""
        self._input_lengths = {x for p in params for x in shape_of(p) if isinstance(x, tirx.Var)}
        self.know_lengths(list(self._input_lengths))
        # A guard counts as an effect, so that nothing removes it.
        with self.builder.function("main", params, {**attrs, "relax.force_pure": True}):
            try:
                yield
            except Exception:
                self.builder._end_block()  # or TVM logs a warning about the open block
                raise

    def module(self) -> tvm.IRModule:
        """Returns the finished module. Guards on inputs come first, where they block no fusion."""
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
        """Returns a call that tests the guards on the host, so that it need not wait for a GPU."""
        code = Code()
        for holds, failure in guards:
            with code.when(tirx.Not(holds)):
                failure.record(code, failure.numbers)
                code.evaluate(tir.throw())
        params = {length: tir.variable("length") for length in _lengths_in(guards)}
        function = tirx.PrimFunc(list(params.values()), tir.substitute(code.result(), params))
        marked = function.with_attr({"tirx.is_host_func": True, "tirx.is_scheduled": True})
        return relax.Call(self.builder.add_func(marked, "check_lengths"), list(params))


def _lengths_in(guards: Sequence[Guard]) -> list[Any]:
    return tir.collect([[holds, *failure.numbers] for holds, failure in guards], tirx.Var)


def select(condition: Expr, first: Any, second: Any) -> Expr:
    first, second = (i64(x) if isinstance(x, int) else x for x in (first, second))
    if isinstance(condition, tirx.IntImm):
        return first if int(condition) else second
    return tirx.Select(condition, first, second)


def pick(choice: Expr, options: Sequence[Any]) -> Expr:
    """Returns `options[choice]` for a symbolic `choice`, as a chain of selects."""
    *others, picked = (i64(x) if isinstance(x, int) else x for x in options)
    for number, option in enumerate(others):
        picked = select(choice.equal(number), option, picked)
    return picked
