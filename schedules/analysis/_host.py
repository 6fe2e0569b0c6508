"""What host code needs and TIR cannot express: addresses, LLVM IR helpers, and stack arrays."""

from contextlib import AbstractContextManager
from typing import Any

import tvm
from tvm import tirx

from topi.tir import Buffer, Code, Expr, Load, Stmt, collect, i64, rewrite, unsigned

from ._accesses import item_bytes, total_bytes

# These helpers fill gaps in TIR. TVM's type legalisation rejects a pointer read as an integer. TIR
# has no CPU atomics, no wrapping addition, no non-temporal store and no unpredictable select. Nor
# can it keep a loop from unrolling, but LLVM will not split a loop of unknown length that contains
# a convergent call.
_HOST_HELPERS = """
define i64 @takeput_address(ptr %pointer) {
  %address = ptrtoint ptr %pointer to i64
  ret i64 %address
}
define i32 @takeput_stream_16(ptr %to, ptr %from) {
  %piece = load <4 x i32>, ptr %from, align 1
  store <4 x i32> %piece, ptr %to, align 16, !nontemporal !0
  ret i32 0
}
define i32 @takeput_stream_64(ptr %to, ptr %from) {
  %line = load <16 x i32>, ptr %from, align 1
  store <16 x i32> %line, ptr %to, align 64, !nontemporal !0
  ret i32 0
}
define i64 @takeput_claim(ptr %counter, i64 %amount) {
  %before = atomicrmw add ptr %counter, i64 %amount monotonic
  ret i64 %before
}
define i64 @takeput_choose(i64 %condition, i64 %then, i64 %otherwise) {
  %holds = icmp ne i64 %condition, 0
  %choice = select i1 %holds, i64 %then, i64 %otherwise, !unpredictable !{}
  ret i64 %choice
}
define i64 @takeput_add(i64 %first, i64 %second) {
  %sum = add i64 %first, %second
  ret i64 %sum
}
define i32 @takeput_copy(ptr %to, ptr %from, i64 %bytes) {
  call void @llvm.memcpy.p0.p0.i64(ptr %to, ptr %from, i64 %bytes, i1 false)
  ret i32 0
}
declare void @llvm.memcpy.p0.p0.i64(ptr, ptr, i64, i1)
define i32 @takeput_keep_rolled() {
  call void @llvm.sideeffect() convergent
  ret i32 0
}
define i32 @takeput_keep_in_memory(ptr %array) {
  %place = alloca ptr
  store volatile ptr %array, ptr %place
  ret i32 0
}
declare void @llvm.sideeffect()
!0 = !{i32 1}
"""


def address(load: Load) -> Expr:
    """Returns the address of `load` as an integer. For host code inside `host_helpers` only."""
    return tirx.call_pure_extern("int64", "takeput_address", tirx.address_of(load))


def element_at(code: Code, place: Expr, dtype: str) -> Buffer:
    """Returns a one-element buffer at the address `place`. Write to it only by `copy_element`.

    TVM tells LLVM that no two buffers overlap, so plain accesses to two cells may be reordered.
    """
    cell = tirx.decl_buffer([i64(1)], dtype, "cell", data_alignment=1, layout=None)
    code.emit(tirx.DeclBuffer(cell, data=tirx.reinterpret("handle", unsigned(place))))
    return cell


def copy_element(code: Code, target: Load, source: Load) -> None:
    """Copy between two loads, in order with every other access that may overlap either."""
    pointers = (tirx.address_of(load) for load in (target, source))
    code.evaluate(tirx.call_extern("int32", "takeput_copy", *pointers, i64(item_bytes(target))))


def host_helpers(code: Code) -> AbstractContextManager[None]:
    return code.attribute("pragma_import_llvm", tvm.ir.StringImm(_HOST_HELPERS))


def with_locals_on_stack(body: Stmt) -> Stmt:
    """Moves the local arrays of host code to the stack.

    TVM would otherwise allocate them from the device's workspace on every call.
    """
    kernels = [x for x in collect(body, tirx.For) if x.kind == tirx.ForKind.THREAD_BINDING]
    on_device = {allocation.buffer for allocation in collect(kernels, tirx.AllocBuffer)}

    def place(allocation: tirx.AllocBuffer) -> Stmt:
        buffer = allocation.buffer
        if buffer in on_device or buffer.ty.storage_scope != "local":
            return allocation
        words = -(-int(total_bytes(buffer)) // 8)
        return tirx.DeclBuffer(buffer, data=tirx.tvm_stack_alloca("shape", words))

    def lane_by_lane(loop: Any) -> Stmt:
        """The lanes of a vector loop would share an array on the stack, so they take turns."""
        if loop.kind != tirx.ForKind.VECTORIZED or not collect(loop.body, tirx.AllocBuffer):
            return loop
        return tirx.For(loop.loop_var, loop.min, loop.extent, tirx.ForKind.SERIAL, loop.body)

    return rewrite(rewrite(body, tirx.For, lane_by_lane), tirx.AllocBuffer, place)
