"""Loops under a mask, without the branch per element that a random mask would mispredict."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial

import tvm
from tvm import tirx

from topi import tir
from topi.tir import Code, Expr, Stmt, Var, i64

from ..analysis import Values, item_bytes, loads, size, stride
from ._intrinsics import keep_rolled, shift_down
from ._loops import runs
from ._threads import Share, share_out
from ._updates import Updates
from ._work import ELEMENT_WORK

_WORD = 64  # elements of a mask that become the bits of one integer
_HELPERS = """
define i64 @takeput_true_bits(ptr %flags) {
  %bytes = load <64 x i8>, ptr %flags, align 1
  %set = icmp ne <64 x i8> %bytes, zeroinitializer
  %bits = bitcast <64 x i1> %set to i64
  ret i64 %bits
}
"""


def is_masked(updates: Updates) -> bool:
    """Whether a mask alone chooses among updates that never collide."""
    stage = updates.stage
    is_free = len(updates.private) == len(stage.axes) and not tir.positions(stage.parts())
    return is_free and _is_mask_along(stage.guard, updates.outer[-1].var)


def write_masked(updates: Updates) -> None:
    """Writes the elements that the mask selects.

    The rest are never stored, so other threads may write them.
    """
    context, code, run = updates.context, updates.context.code, updates.outer[-1]
    target, _, mask = updates.parts
    in_vectors = (
        not updates.tail
        and item_bytes(target) >= context.machine.narrowest_masked_store
        and all(tir.is_constant(stride(x, run.var), 1) for x in loads([target, mask]))
    )

    def apply(at: Values, step: Expr) -> None:
        target, value, _ = tir.substitute(updates.parts, at | {run.var: step})
        updates.apply(target, value, tir.TRUE)

    def body(share: Share) -> None:
        with _helpers(code), runs(code, updates.outer, share) as (at, first, last):
            is_true = lambda step: tir.substitute(mask, at | {run.var: step})  # noqa: E731
            if not in_vectors:
                _each_true(code, first, last, is_true, partial(apply, at), not updates.tail)
                return
            # LLVM turns this loop into masked stores.
            with code.between("update", first, last) as step, code.when(is_true(step)):
                apply(at, step)

    each = updates.row_bytes + (1 if in_vectors else ELEMENT_WORK)
    share_out(context, size(updates.outer) * each, body)


def skipping_false(body: Stmt) -> Stmt:
    """Rewrites each loop whose whole body is under a mask, to visit only the true elements."""
    written = [store.buffer for store in tir.collect(body, tirx.BufferStore)]

    def skip(loop: tirx.For) -> Stmt:
        turn, var, code = loop.body, loop.loop_var, Code()
        if not isinstance(turn, tirx.IfThenElse) or turn.else_case is not None:
            return loop
        if not _is_mask_along(turn.condition, var) or any(
            tir.uses(turn.condition, x) for x in written
        ):
            return loop
        at = lambda part, step: tir.substitute(part, {var: step.astype(tir.dtype_of(var))})  # noqa: E731
        then = lambda step: code.emit(tir.fresh_copy(at(turn.then_case, step)))  # noqa: E731
        with _helpers(code):
            first, last = i64(loop.min), code.once("last", i64(loop.min + loop.extent))
            _each_true(code, first, last, partial(at, turn.condition), then)
        return code.result()

    return tir.rewrite(body, tirx.For, skip)


def _is_mask_along(condition: Expr, var: Var) -> bool:
    return isinstance(condition, tvm.ir.TensorLoad) and tir.uses(condition, var)


def _helpers(code: Code) -> AbstractContextManager[None]:
    return code.attribute("pragma_import_llvm", tvm.ir.StringImm(_HELPERS))


def _each_true(
    code: Code,
    first: Expr,
    last: Expr,
    is_true: Callable[[Expr], Expr],
    body: Callable[[Expr], None],
    has_vector_body: bool = False,
) -> None:
    """Calls `body` for the true places of a range, in order, by the set bits of a word at a time.

    With `has_vector_body`, a word with all bits set gets a plain loop, which LLVM can vectorise.
    """
    with code.loop("word", shift_down(last - first + (_WORD - 1), _WORD)) as word:
        keep_rolled(code)
        start = code.once("start", first + word * _WORD)
        bits = code.cell("bits", tir.unsigned(0))

        def whole_word() -> None:
            flags = code.array("flags", _WORD, "int8")
            with code.lanes(_WORD) as lane:
                code.store(flags, lane, is_true(start + lane).astype("int8"))
            address = tirx.address_of(flags[0])
            code.store(bits, 0, tirx.call_extern("uint64", "takeput_true_bits", address))

        def last_word() -> None:
            with code.loop("bit", last - start) as bit:
                flag = is_true(start + bit).astype("uint64")
                code.store(bits, 0, bits[0] | flag << tir.unsigned(bit))

        def every_bit() -> None:
            with code.loop("bit", _WORD) as bit:
                body(start + bit)

        def set_bits() -> None:
            with code.repeat_while(bits[0] != tir.unsigned(0)):
                lowest = tirx.call_llvm_pure_intrin("uint64", "llvm.cttz", bits[0], tir.FALSE)
                body(code.once("place", start + i64(lowest)))
                code.store(bits, 0, bits[0] & bits[0] - tir.unsigned(1))

        code.branch(start + _WORD <= last, whole_word, last_word)
        code.branch(
            has_vector_body and tirx.reinterpret("int64", bits[0]).equal(-1), every_bit, set_bits
        )
