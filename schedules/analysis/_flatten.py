"""From tensors to flat memory: one int64 offset for each access."""

from collections.abc import Sequence

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Binary, Buffer, Code, Expr, Load, Root, Stmt, i64

from ._accesses import count
from ._stages import DIVISIONS, Axes, loads, truncating


class Memory:
    """A flat alias for each buffer of a function."""

    def __init__(
        self, params: Sequence[Buffer], scratch: Sequence[Buffer], shrunk: Sequence[Buffer] = ()
    ) -> None:
        """`shrunk` lists scratch buffers that are not allocated, as a pass keeps just one row."""
        self._params = [param for param in params if tirx.is_buffer_var(param)]
        self._scalars = {param for param in params if not tirx.is_buffer_var(param)}
        self._scratch = [x for x in scratch if not tir.uses(list(shrunk), x)]
        self._flat = {buffer: _flat_alias(buffer) for buffer in (*self._params, *scratch)}
        self._lengths = tir.distinct(x for buffer in self._flat for x in buffer.ty.shape)
        self._original = {flat: buffer for buffer, flat in self._flat.items()}

    def declare_params(self, code: Code) -> None:
        for param in self._params:
            code.emit(tirx.DeclBuffer(self._flat[param], data=tirx.buffer_data(param)))

    def allocate_scratch(self, code: Code) -> None:
        for buffer in self._scratch:
            flat = self._flat[buffer]
            if tir.dtype_of(flat) == "bfloat16":  # TVM would widen it and break our addresses
                bits = code.array(flat.name, count(flat), "uint16", "global")
                code.emit(tirx.DeclBuffer(flat, data=tirx.buffer_data(bits)))
            else:
                code.emit(tirx.AllocBuffer(flat))

    def is_param(self, flat: Buffer) -> bool:
        return any(flat.same_as(self._flat[param]) for param in self._params)

    def is_compact(self, flat: Buffer) -> bool:
        return flat not in self._original or not self._original[flat].ty.strides

    def element(self, flat: Buffer, number: Expr) -> Load:
        """A buffer's element by its `number` in row-major order, whatever the strides."""
        if self.is_compact(flat):
            return flat[number]
        buffer = self._original[flat]
        return self.flatten(buffer[tuple(tir.unravel_index(number, buffer.ty.shape))])

    def reach(self, flat: Buffer) -> Expr:
        """A bound on the element count and on the size of any offset."""
        buffer = self._original[flat]
        pairs = zip(buffer.ty.shape, buffer.ty.strides, strict=False)
        return sum((i64(dim) * tirx.abs(i64(step)) for dim, step in pairs), count(flat))

    def _cheaper(self, division: Binary) -> Expr:
        return truncating(division) if self._is_natural(division.a) else division

    def _is_natural(self, expr: Expr) -> bool:
        """Whether `expr` is provably non-negative, as positions, lengths and loop indices are."""
        if any(tir.equal(expr, length) for length in self._lengths):
            return True
        if isinstance(expr, tirx.Div | tirx.Mod):
            return self._is_natural(expr.a)
        if isinstance(expr, tirx.Add | tirx.Mul):
            return self._is_natural(expr.a) and self._is_natural(expr.b)
        if isinstance(expr, tirx.IntImm):
            return int(expr) >= 0
        return (isinstance(expr, tirx.Var) and expr not in self._scalars) or tir.is_call(
            expr, tir.POSITION
        )

    def flatten(self, root: Root) -> Root:
        def offset(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
            return tir.rewrite(_offset(buffer, indices), DIVISIONS, self._cheaper)

        def load(node: Load) -> Expr:
            flat = self._flat.get(node.source)
            return node if flat is None else flat[offset(node.source, node.indices)]

        def store(node: tirx.BufferStore) -> Stmt:
            flat = self._flat.get(node.buffer)
            if flat is None:
                return node
            return tirx.BufferStore(flat, node.value, [offset(node.buffer, node.indices)])

        return tir.rewrite(tir.rewrite(root, tvm.ir.TensorLoad, load), tirx.BufferStore, store)


def row_number(target: Load, along: Axes) -> tuple[Expr, Expr]:
    """A dense number for the row that `target` lies in, and how many rows there are.

    `along` are the axes that run along a row.
    """
    shape = _row_grid(target, along)
    number = i64(0)
    for axis, dim in shape.items():
        number = _append(number, dim, i64(target.indices[axis]))
    return number, tir.product(shape.values())


def with_row(target: Load, along: Axes, number: Expr) -> Load:
    """`target`, moved to the row that has this `row_number`."""
    shape = _row_grid(target, along)
    coords = dict(zip(shape, tir.unravel_index(number, list(shape.values())), strict=True))
    return target.source[tuple(coords.get(k, index) for k, index in enumerate(target.indices))]


def _row_grid(target: Load, along: Axes) -> dict[int, Expr]:
    """The length of each axis of the destination that tells its rows apart."""
    kept: dict[int, Expr] = {}
    dropping = False
    for k, index in reversed(list(enumerate(target.indices))):
        merged_away = dropping and tir.is_constant(index, 0)
        runs_along = not loads(index) and any(tir.uses(index, axis.var) for axis in along)
        dropping = merged_away or runs_along
        if not dropping:
            kept[k] = i64(target.source.ty.shape[k])
    return dict(reversed(kept.items()))


def _flat_alias(buffer: Buffer) -> Buffer:
    length = i64(tir.product(buffer.ty.shape))
    alignment = buffer.ty.data_alignment
    return tirx.decl_buffer(
        [length], tir.dtype_of(buffer), buffer.name, data_alignment=alignment, layout=None
    )


def _offset(buffer: Buffer, indices: Sequence[Expr]) -> Expr:
    offset = i64(0)
    if buffer.ty.strides:
        for index, step in zip(indices, buffer.ty.strides, strict=True):
            # Along a broadcast axis every position is at 0, but its index must still be checked.
            is_lost = tir.is_constant(i64(step), 0) and tir.positions(index)
            offset += tirx.min(i64(index), 0) if is_lost else i64(index) * i64(step)
    else:
        for index, dim in zip(indices, buffer.ty.shape, strict=True):
            offset = _append(offset, i64(dim), i64(index))
    offset += i64(buffer.ty.elem_offset)
    return tir.simplify(offset) if tir.collect(offset, DIVISIONS) else offset


def _append(outer: Expr, dim: Expr, index: Expr) -> Expr:
    """`outer * dim + index`. A quotient and its remainder rejoin, even for a symbolic `dim`."""
    if (
        isinstance(outer, tirx.FloorDiv)
        and tir.equal(outer.b, dim)
        and tir.equal(index, outer.a % dim)
    ):
        return outer.a
    return outer * dim + index
