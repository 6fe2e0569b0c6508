"""Updates a model's state in place, and keeps a journal from which a failed call is undone."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tvm
from tvm import relax

from schedules.kernels import in_place
from topi import compute, spec
from topi.tir import collect, equal, i64, rewrite, variable

from .. import _operators as ours
from .._kernels import PREFIX, Pattern, Placeholders
from .._nodes import Builder, CallNode, Node, shape_of
from .._signature import FIRST_STATE, STATE, UNDO
from ._lengths import NameLengths
from ._versions import View, checked_write, views_of


@tvm.transform.module_pass(opt_level=0, name="takeput.KeepState")
def keep_state(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    """Makes `main` update its state in place, and return its results, the state and scratch.

    `main` gains a last parameter, a list. Before each write in place it appends the flattened
    tensor, the positions and their old values. `undo_<dtype>` restores such an entry, and
    `first_state()` returns the initial state.
    """
    if STATE not in module["main"].attrs:
        return module
    passes = relax.transform
    for step in NameLengths(), passes.CanonicalizeBindings(), passes.ToNonDataflow():
        module = step(module)
    main, builder = module["main"], relax.BlockBuilder(module)
    first = list(main.attrs[STATE])
    state = list(main.params)[len(main.params) - len(first) :]
    bindings = [x for block in main.body.blocks for x in block.bindings]
    values = {x.var: x.value for x in bindings}
    results = list(values.get(main.body.body, main.body.body).fields)
    shown, latest = results[: -len(state)], results[-len(state) :]
    journal = relax.Var("journal", relax.AnyType())
    ending = builder.normalize(relax.Tuple(results))
    uses = [*bindings, relax.VarBinding(relax.Var("results", ending.ty), ending)]
    buffers = [_StateTensor(builder, uses, *pair) for pair in zip(state, latest, strict=True)]
    # `main` also returns the journal's tensors, or the memory planner would reuse their space.
    saved: list[Node] = []
    attrs = {key: value for key, value in main.attrs.items() if key != STATE}

    def up_to_date(node: Any) -> Any:
        for buffer in buffers:
            node = buffer.up_to_date(node)
        return node

    with builder.function("updating", [*main.params, journal], attrs | {"relax.force_pure": True}):
        for binding in bindings:
            var, value = binding.var, binding.value
            if (owner := next((x for x in buffers if var in x.views), None)) is None:
                if isinstance(binding, relax.MatchCast):
                    builder.emit_normalized(relax.MatchCast(var, up_to_date(value), binding.ty))
                elif not var.same_as(main.body.body):
                    builder.emit_normalized(relax.VarBinding(var, up_to_date(value)))
            elif var.same_as(owner.views[var].version.result):
                saved += owner.write(var, value, up_to_date(list(value.args[1:])), journal)
            else:
                owner.keep_if_needed(var)
        kept = [
            x.tensor if x.views else _copied(builder, old, up_to_date(new))
            for old, new, x in zip(state, latest, buffers, strict=True)
        ]
        shown = list(up_to_date(shown))
        name = builder.emit_func_output([shown[0] if len(shown) == 1 else shown, kept, saved])
    for dtype in {str(x.tensor.ty.dtype) for x in buffers if x.views}:
        _add_undo(builder, dtype)
    with builder.function(FIRST_STATE, []):
        builder.emit_func_output([_tensor(builder, x) for x in first])
    module = builder.get().clone()
    module["main"] = module[name].with_attr("global_symbol", "main")
    del module[name]
    return module


class _StateTensor:
    """Tracks one tensor of the state while `main` is rebuilt."""

    def __init__(self, builder: Builder, bindings: Sequence[Any], old: Node, new: Node) -> None:
        self._builder, self.tensor = builder, old
        self.views = views_of(builder, bindings, old, new)
        self._views_read_late = _views_read_late(bindings, self.views, new) if self.views else {}
        if not all(self._views_read_late.values()):
            self.views = {}
        self._copies: dict[Node, Node] = {}

    def up_to_date(self, root: Any) -> Any:
        """Returns `root`, with each view replaced by its copy or taken from the current tensor."""

        def current(var: Node) -> Node:
            if var in self._copies:
                return self._copies[var]
            return self._view(var) if var in self.views else var

        return rewrite(root, relax.Var, current) if self.views else root

    def keep_if_needed(self, var: Node) -> None:
        if var in self._views_read_late:
            self._copies[var] = self._view(var)

    def _view(self, var: Node) -> Node:
        node = self.tensor
        for step in self.views[var].steps:
            kernel, arguments = step.kernel_call.args
            call = relax.call_tir(kernel, [node, *arguments.fields[1:]], step.call.ty)
            node = self._builder.emit(call)
        return node

    def write(
        self, var: Node, call: CallNode, operands: Sequence[Any], journal: Node
    ) -> list[Node]:
        """Journals the old values, then writes in place. Returns the entry's new tensors."""
        builder, tensors = self._builder, Placeholders(self._builder)
        ready = checked_write(relax.Call(call.op, [call.args[0], *operands], call.attrs))
        given = [tensors[x.value] if isinstance(x, spec.Tensor) else x for x in ready.operands]
        defined = compute.checked_call(ready.operator, given, tuple(ready.attributes.values()))
        written, found = compute.write_through(defined, tensors[self.tensor], self.views[var].place)
        places = builder.emit(tensors.call(f"{PREFIX}_journal", found, Pattern.OPAQUE))
        flat, places = (_flattened(builder, x) for x in (self.tensor, places))
        entry = [flat, places, builder.emit(ours.take(flat, places, 0, "skip"))]
        # As an effect, this also orders the write after every read of the old values.
        append = relax.ExternFunc("ffi.ListAppend")
        builder.emit(relax.Call(append, [journal, relax.Tuple(entry)], None, [relax.AnyType()]))
        write = tensors.call(f"{PREFIX}_{ready.operator.name}", written, Pattern.OPAQUE)
        self.tensor = builder.emit(_in_place(builder, write, self.tensor))
        self.keep_if_needed(var)
        return entry[1:]


def _views_read_late(
    bindings: Sequence[Any], views: Mapping[Node, View], new: Node
) -> dict[Node, bool]:
    """Finds the views that may be read during or after a later write.

    Each maps to whether a copy can replace it: it covers part of the state, and is taken before
    that write.
    """
    latest, last = views[new].version.history()[0], views[new].version
    found: dict[Node, bool] = {}
    in_time: set[Node] = set()
    for binding in bindings:
        own, operands = views.get(binding.var), binding.value
        is_write = own is not None and binding.var.same_as(own.version.result)
        if own and is_write:
            latest, operands = own.version, list(operands.args[1:])
        if own and own.version is latest and own.is_part:
            in_time.add(binding.var)
        # Only an operator is sure to be done with its operands, and to return none of them.
        is_done = latest is last or _is_operator(binding.value)
        for var in collect(operands, relax.Var) if is_write or not own else ():
            if var in views and (views[var].version is not latest or not is_done):
                found[var] = var in in_time
    return found


def _is_operator(node: Any) -> bool:
    is_call = isinstance(node, relax.Call) and isinstance(node.op, tvm.ir.Op)
    return is_call and (
        node.op.name == "relax.call_tir" or node.op.get_attr("FLegalize") is not None
    )


def _flattened(builder: Builder, tensor: Node) -> Node:
    """Returns a one-dimensional view of `tensor`."""
    shape = relax.ShapeExpr([i64(spec.product(shape_of(tensor)))])
    ty = relax.TensorType(shape, tensor.ty.dtype)
    return builder.emit(relax.call_pure_packed("vm.builtin.reshape", tensor, shape, ty_args=ty))


def _in_place(builder: Builder, call: Any, tensor: Node) -> Node:
    """Returns the call of a write's kernel, changed to update `tensor` in place."""
    kernel = builder.get()[call.args[0]]
    position = next(k for k, x in enumerate(call.args[1].fields) if x.same_as(tensor))
    reusing = in_place(kernel, kernel.params[position])
    assert reusing is not None
    reusing = reusing.with_attr("op_pattern", int(Pattern.OPAQUE))
    name = builder.add_func(reusing, f"{call.args[0].name_hint}_in_place")
    return builder.normalize(relax.op.call_tir_inplace(name, call.args[1], position, tensor.ty))


def _copied(builder: Builder, old: relax.Var, new: Node) -> Node:
    """Copies the new state, which must not share memory with an input, result or other state."""
    if not equal(old.ty, new.ty):
        raise ValueError(f"the state {old.name} is {old.ty}, but its new value is {new.ty}")
    return builder.emit(relax.op.astype(new, new.ty.dtype))


def _add_undo(builder: Builder, dtype: str) -> None:
    size, count = variable("size"), variable("count")
    types = ([size], dtype), ([count], "int64"), ([count], dtype)
    flat, places, values = params = [relax.Var("x", relax.TensorType(*ty)) for ty in types]
    with builder.function(f"{UNDO}_{dtype}", params):
        write = builder.normalize(ours.put(flat, places, values, mode="skip"))
        call = write.op.get_attr("FLegalize")(builder, write)
        builder.emit_func_output(_in_place(builder, call, flat))


def _tensor(builder: Builder, data: tvm.runtime.Tensor) -> Node:
    """Returns `data` as a constant, or as `zeros` if it is all 0, which keeps the file small."""
    if np.ascontiguousarray(data.numpy()).view(np.uint8).any():
        return relax.const(data)
    return builder.emit(relax.op.zeros(list(data.shape), str(data.dtype)))
