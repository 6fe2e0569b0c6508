"""Ways to replace the position markers in an expression with arithmetic."""

from collections.abc import Callable
from dataclasses import replace

from tvm import tirx

from topi import tir
from topi.tir import Buffer, Code, Expr, Position, Root, i64


def all_inside(root: object) -> Expr:
    """Whether every index in `root` is in `[0, length)`, so that `unchecked(root)` is valid."""
    return tir.all_of(index.inside() for index in tir.positions(root))


def unchecked(root: Root) -> Root:
    return tir.rewrite_calls(root, tir.POSITION, lambda call: Position.of(call).unchecked())


def bind_positions(
    code: Code,
    root: Root,
    flag: Buffer | None = None,
    read: Callable[[Expr], Expr] = lambda raw: raw,
) -> Root:
    """`root` with each position computed once. An invalid index sets `flag`, where given."""

    def bind(index: Position) -> Expr:
        when = None if index.when is None else read(index.when)
        index = replace(index, raw=code.let("index", read(index.raw)), when=when)
        return code.let("position", resolve_position(code, index, flag))

    return replace_positions(root, bind)


def resolve_position(code: Code, index: Position, flag: Buffer | None) -> Expr:
    if flag is not None and index.raises:
        with code.when(tirx.Not(index.valid())):
            code.store(flag, 0, i64(1))
    return index.resolved()


def replace_positions(root: Root, value_of: Callable[[Position], Expr]) -> Root:
    """Calls `value_of` once for each distinct position."""
    bound = [(call, value_of(Position.of(call))) for call in tir.calls(root, tir.POSITION)]
    return tir.rewrite_calls(
        root, tir.POSITION, lambda x: next(v for call, v in bound if tir.equal(call, x))
    )
