"""The CPU instructions and hints that TIR has no statement for."""

from tvm import tirx
from tvm.target import codegen

from topi import tir
from topi.tir import Buffer, CallExpr, Code, Expr, Load, i64

from ..analysis import count, item_bytes, offset_of
from ._machine import Machine

_PREFETCH = "llvm.prefetch.p0"


def prefetch(code: Code, load: Load, far: bool = False) -> None:
    """Prefetches `load`. With `far` it stops at L2, which on most CPUs tracks more misses."""
    code.evaluate(_prefetch(tirx.address_of(load), far))


def with_prefetches_for(machine: Machine, func: tirx.PrimFunc) -> tirx.PrimFunc:
    """Returns `func` with every prefetch going to L1, on CPUs where L2 prefetches gain nothing."""
    if machine.has_two_prefetch_levels:
        return func
    wanted = codegen.llvm_lookup_intrinsic_id(_PREFETCH)

    def near(call: CallExpr) -> Expr:
        return _prefetch(call.args[1], False) if int(call.args[0]) == wanted else call

    return func.with_body(tir.rewrite_calls(func.body, "tirx.call_llvm_intrin", near))


def _prefetch(address: Expr, far: bool) -> Expr:
    return tirx.call_llvm_intrin("void", _PREFETCH, address, 0, 1 if far else 3, 1)


def keep_rolled(code: Code) -> None:
    """Keeps LLVM from unrolling a short loop, which would only add preamble and compile time."""
    code.evaluate(tirx.call_extern("int32", "takeput_keep_rolled"))


def keep_in_memory(code: Code, array: Buffer) -> None:
    """Keeps a seldom used local array in memory. LLVM would carry it through loops in registers."""
    code.evaluate(tirx.call_extern("int32", "takeput_keep_in_memory", tirx.address_of(array[0])))


def choose(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    """Selects one of two int64 values, never by a branch."""
    return tirx.call_pure_extern("int64", "takeput_choose", i64(condition), then, otherwise)


def wrapping_sum(first: Expr, second: Expr) -> Expr:
    """Adds two 64-bit integers in one instruction, not `combine`'s six. It is never vectorised."""
    return tirx.call_pure_extern(tir.dtype_of(first), "takeput_add", first, second)


def shift_down(value: Expr, power_of_two: int) -> Expr:
    return i64(value) >> (power_of_two.bit_length() - 1)


def stream(code: Code, first: Load, staged: Buffer, unit_bytes: int) -> None:
    """Copies `staged` to an aligned address with non-temporal stores, which bypass the caches."""
    for piece in range(0, int(count(staged)), unit_bytes // item_bytes(staged)):
        pointers = map(tirx.address_of, (first.source[offset_of(first) + piece], staged[piece]))
        code.evaluate(tirx.call_extern("int32", f"takeput_stream_{unit_bytes}", *pointers))


def finish_streaming(code: Code) -> None:
    code.evaluate(tirx.call_llvm_intrin("void", "llvm.x86.sse.sfence"))


def likely(condition: Expr) -> Expr:
    return tirx.call_llvm_pure_intrin("bool", "llvm.expect", condition, tir.TRUE)


def bit_length(value: Expr) -> Expr:
    return 64 - tirx.call_llvm_pure_intrin("int64", "llvm.ctlz", i64(value), tir.FALSE)


def capped(length: Expr, most: Expr) -> Expr:
    """Clamps a scratch array's length between 0 and `most`, with a `min` that TVM cannot remove.

    TVM's own pipeline drops a `min` that a branch implies, and then allocates before the branch.
    """
    return tirx.max(tirx.call_llvm_pure_intrin("int64", "llvm.smin", i64(length), i64(most)), 0)


def unfused(value: Expr) -> Expr:
    """Keeps LLVM from fusing a product into the sum, which would round unlike NumPy."""
    dtype = tir.dtype_of(value)
    if not dtype.startswith("float") or dtype not in map(
        tir.dtype_of, tir.collect(value, tirx.Mul)
    ):
        return value
    return tirx.call_llvm_pure_intrin(dtype, "llvm.arithmetic.fence", value)
