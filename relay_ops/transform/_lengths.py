"""Passes on lengths that are known only at run time, such as a mask's count of true elements."""

from typing import Any

import tvm
from tvm import relax, tirx

from topi import spec
from topi.tir import collect, equal, rewrite, substitute

from .._calls import checked, make_call, operator_of
from .._lengths import shaped, true_positions
from .._nodes import CallNode, Node, described, has_shape
from ._graph import graph_functions, mutate


def NameLengths() -> tvm.transform.Pass:
    """Gives each length one name: TVM's operators need a name, and FuseTIR fails on a second."""
    return _name_lengths


@tvm.transform.module_pass(opt_level=0, name="takeput.NameLengths")
def _name_lengths(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    calls = collect([function for _, function in graph_functions(module)], relax.Call)
    if any(operator_of(call) and not has_shape(call) for call in calls):
        module = mutate(module, _Shaper)
    while renamed := {
        name: substitute(function, aliases)
        for name, function in graph_functions(module)
        if (aliases := _aliases(function))
    }:
        module = module.clone()
        module.update(tvm.IRModule(renamed))
        module = mutate(module, _Shaper)
    casts = collect([function for _, function in graph_functions(module)], relax.MatchCast)
    return mutate(module, _CastKeeper) if any(map(_compares_lengths, casts)) else module


def _compares_lengths(cast: relax.MatchCast) -> bool:
    return has_shape(cast.var) and has_shape(cast.value) and not equal(cast.ty, cast.value.ty)


@relax.expr_functor.mutator
class _CastKeeper(relax.PyExprMutator):
    """Hides a match_cast's source lengths, which TVM would otherwise rename instead of checking."""

    def __init__(self, module: tvm.IRModule, function: relax.Function) -> None:
        super().__init__(module)

    def visit_match_cast_(self, cast: relax.MatchCast) -> None:
        if not _compares_lengths(cast):
            return super().visit_match_cast_(cast)
        loose = relax.TensorType(ndim=cast.ty.ndim, dtype=cast.ty.dtype, vdevice=cast.ty.vdevice)
        hidden = self.builder_.match_cast(self.visit_expr(cast.value), loose)
        self.builder_.emit_normalized(relax.MatchCast(cast.var, hidden, cast.ty))


@relax.expr_functor.mutator
class _Shaper(relax.PyExprMutator):
    """Lists the positions of each mask in a key, once, and infers the missing shapes again."""

    def __init__(self, module: tvm.IRModule, function: relax.Function) -> None:
        super().__init__(module)
        self._listed: dict[Node, Node] = {}

    def visit_seq_expr_(self, scope: Any) -> Node:
        outer = dict(self._listed)
        visited = super().visit_seq_expr_(scope)
        self._listed = outer
        return visited

    def visit_call_(self, call: CallNode) -> Node:
        call = self.visit_expr_post_order(call)
        if (operator := operator_of(call)) is None:
            untyped = relax.Call(call.op, call.args, call.attrs, call.ty_args)
            return call if has_shape(call) else untyped
        arguments = [described(operator.name, shaped(self.builder_, x)) for x in call.args]
        listed = checked(operator, arguments, call.attrs, self._positions)
        return make_call(operator, listed.with_operands({}), tuple(listed.attributes.values()))

    def _positions(self, mask: spec.Tensor) -> spec.Tensor:
        if mask.value not in self._listed:
            self._listed[mask.value] = true_positions(self.builder_, mask.value)
        return described("index", self._listed[mask.value])


def _aliases(function: relax.Function) -> dict[Any, Any]:
    """Maps each new symbol that a match_cast gives to an already known length to that length."""
    named = set(collect(list(function.params), tirx.Var))
    aliases: dict[Any, Any] = {}
    for cast in collect(function.body, relax.MatchCast):
        if has_shape(cast.var) and has_shape(cast.value):
            for name, length in zip(cast.ty.shape.values, cast.value.ty.shape.values, strict=True):
                if isinstance(name, tirx.Var) and name not in named and not name.same_as(length):
                    aliases.setdefault(name, substitute(length, aliases))
        named.update(collect(cast.ty, tirx.Var))
    return aliases


@tvm.transform.module_pass(opt_level=0, name="takeput.FindLengthsFirst")
def find_lengths_first(module: tvm.IRModule, context: Any) -> tvm.IRModule:
    """Move each match_cast, with what it depends on, to the front of its block.

    FuseOps puts a fused kernel where its first part was, even ahead of a length that it uses.
    """
    module = module.clone()
    for name, function in graph_functions(module):
        module[name] = rewrite(function, relax.DataflowBlock, _casts_first)
    return module


def _casts_first(block: relax.DataflowBlock) -> relax.DataflowBlock:
    bindings = list(block.bindings)
    casts = [at for at, binding in enumerate(bindings) if isinstance(binding, relax.MatchCast)]
    if not casts:
        return block
    first_cast = {bindings[at].var: at for at in casts}  # the first that needs each variable
    for binding in reversed(bindings):
        if (at := first_cast.get(binding.var)) is not None:
            for used in collect(binding.value, relax.Var):
                first_cast[used] = min(at, first_cast.get(used, at))
    return relax.DataflowBlock(sorted(bindings, key=lambda x: first_cast.get(x.var, len(bindings))))
