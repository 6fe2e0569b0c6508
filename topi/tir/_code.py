"""Writes TIR statements in program order, with `with` blocks for scopes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import tvm
from tvm import tirx

from ..spec import Dim
from ._expr import collect, dtype_of, i64, is_constant, rewrite, substitute, variable
from ._types import Buffer, Expr, Stmt


class Code:
    def __init__(self) -> None:
        self._scopes: list[list[Stmt]] = [[]]

    def result(self) -> Stmt:
        return _with_emulated_values_stored(_sequence(self._scopes[0]))

    def emit(self, statement: Stmt) -> None:
        self._scopes[-1].append(statement)

    def evaluate(self, call: Expr) -> None:
        self.emit(tirx.Evaluate(call))

    def let(self, name: str, value: Expr | int) -> Expr:
        if isinstance(value, int):
            return i64(value)
        if isinstance(value, tirx.Var | tirx.IntImm):
            return value
        var = tirx.Var(name, value.ty)
        self.emit(tirx.Bind(var, value))
        return var

    def once(self, name: str, value: Expr) -> Expr:
        """Binds `value` like `let`, but through a cell, so that it is computed only once.

        TVM copies a plain let's arithmetic into every use, and may then take minutes to compile.
        """
        is_simple = isinstance(value, tirx.Var | tirx.IntImm)
        return value if is_simple else self.let(name, self.cell(name, value)[0])

    def array(self, name: str, length: Dim, dtype: str, scope: str = "local") -> Buffer:
        buffer = tirx.decl_buffer([i64(length)], dtype, name, scope=scope, layout=None)
        self.emit(tirx.AllocBuffer(buffer))
        return buffer

    def cell(self, name: str, initial: Expr) -> Buffer:
        """A mutable scalar, read as `cell[0]`."""
        buffer = self.array(name, 1, dtype_of(initial))
        self.store(buffer, 0, initial)
        return buffer

    def store(self, buffer: Buffer, index: Dim | list[Expr], value: Expr) -> None:
        indices = index if isinstance(index, list) else [i64(index)]
        self.emit(tirx.BufferStore(buffer, value, indices))

    @contextmanager
    def scope(self, wrap: Callable[[Stmt], Stmt]) -> Iterator[None]:
        self._scopes.append([])
        yield
        body = _sequence(self._scopes.pop())
        self.emit(wrap(body))

    @contextmanager
    def loop(
        self,
        name: str,
        extent: Dim,
        kind: Any = tirx.ForKind.SERIAL,
        thread: Any = None,
        dtype: str = "int64",
    ) -> Iterator[Expr]:
        var, begin, count = variable(name, dtype), tirx.const(0, dtype), i64(extent).astype(dtype)
        with self.scope(lambda body: tirx.For(var, begin, count, kind, body, thread)):
            yield var

    @contextmanager
    def between(self, name: str, begin: Dim, end: Dim) -> Iterator[Expr]:
        with self.loop(name, i64(end) - i64(begin)) as step:
            yield i64(begin) + step

    @contextmanager
    def grid(self, extents: Sequence[Dim]) -> Iterator[list[Expr]]:
        with ExitStack() as loops:
            yield [loops.enter_context(self.loop(f"i{k}", n)) for k, n in enumerate(extents)]

    def lanes(self, count: int) -> AbstractContextManager[Expr]:
        return self.loop("lane", count, tirx.ForKind.VECTORIZED)

    def unrolled(self, name: str, count: int) -> AbstractContextManager[Expr]:
        return self.loop(name, count, tirx.ForKind.UNROLLED)

    def when(self, condition: Expr | bool) -> AbstractContextManager[None]:
        if is_constant(condition, 0):
            return self.scope(lambda body: tirx.Evaluate(0))
        always = is_constant(condition, 1)
        return self.scope(lambda body: body if always else tirx.IfThenElse(condition, body, None))

    def repeat_while(self, condition: Expr) -> AbstractContextManager[None]:
        return self.scope(lambda body: tirx.While(condition, body))

    def attribute(self, key: str, value: Expr) -> AbstractContextManager[None]:
        return self.scope(lambda body: tirx.AttrStmt(0, key, value, body))

    def branch(
        self, condition: Expr | bool, then: Callable[[], None], otherwise: Callable[[], None]
    ) -> None:
        """An if/else that writes only the live side when the shapes already decide it."""
        if isinstance(condition, bool | tirx.IntImm):
            (then if int(condition) else otherwise)()
            return
        sides = []
        for write in (then, otherwise):
            self._scopes.append([])
            write()
            sides.append(_sequence(self._scopes.pop()))
        self.emit(tirx.IfThenElse(condition, *sides))

    def first_of(self, *cases: tuple[Expr, Callable[[], None]]) -> None:
        """An if/elif chain."""
        if cases:
            self.branch(*cases[0], lambda: self.first_of(*cases[1:]))

    def bisect(self, begin: Dim, end: Dim, is_before: Callable[[Expr], Expr]) -> Expr:
        """Returns the first position where `is_before` is false, or `end`, by binary search."""
        low, high = self.cell("low", i64(begin)), self.cell("high", i64(end))
        with self.repeat_while(low[0] < high[0]):
            middle = self.let("middle", (low[0] + high[0]) >> 1)
            self.branch(
                is_before(middle),
                lambda: self.store(low, 0, middle + 1),
                lambda: self.store(high, 0, middle),
            )
        return self.let("bound", low[0])


def fresh_copy(body: Stmt) -> Stmt:
    """Returns `body` with new variables, so that it can appear in a function more than once."""
    defined = [loop.loop_var for loop in collect(body, tirx.For)]
    defined += [bind.var for bind in collect(body, tirx.Bind)]
    defined += [allocation.buffer for allocation in collect(body, tirx.AllocBuffer)]
    return substitute(body, {var: tirx.Var(var.name, var.ty) for var in defined})


def has_emulated_type(root: object) -> bool:
    """Whether `root` loads or casts to bfloat16 or float8.

    TVM emulates these types on a CPU, but not inside a value that is bound to a variable.
    """
    typed = collect(root, (tirx.Cast, tvm.ir.TensorLoad))
    return any(dtype_of(x).startswith(("bfloat", "float8")) for x in typed)


def _with_emulated_values_stored(body: Stmt) -> Stmt:
    """Passes each bound value that involves an emulated type through a cell.

    TVM would otherwise treat its bits as an integer.
    """

    def through_cells(sequence: tirx.SeqStmt) -> Stmt:
        code = Code()
        for statement in sequence.seq:
            if isinstance(statement, tirx.Bind) and is_affected(statement):
                statement = tirx.Bind(statement.var, code.cell("value", statement.value)[0])
            code.emit(statement)
        return _sequence(code._scopes[0])

    def is_affected(bind: tirx.Bind) -> bool:
        is_load = isinstance(bind.value, tvm.ir.TensorLoad)  # TVM does widen a plain load
        return has_emulated_type(list(bind.value.indices) if is_load else bind.value)

    needed = any(map(is_affected, collect(body, tirx.Bind)))
    return rewrite(body, tirx.SeqStmt, through_cells) if needed else body


def _sequence(statements: list[Stmt]) -> Stmt:
    return tirx.stmt_seq(*statements) if statements else tirx.Evaluate(0)
