"""The manifest of a scheduled module."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, cast

import tvm
from tvm import relax, tirx
from tvm.target import codegen

from relay_ops.pipeline import DEFAULTS, OUTPUT_NAMES, PREFIX, STATE, kernel_names
from schedules.kernels import RULES
from schedules.machine import FEATURES
from topi.tir import collect, is_call

from ._manifest import KernelUse, Manifest, TensorSpec


def manifest_of(
    scheduled: tvm.IRModule, declared: Mapping[str, Any], target: tvm.target.Target
) -> Manifest:
    """Builds the manifest. `declared` holds the attributes that the importer gave to `main`."""
    main, kept = scheduled["main"], len(declared.get(STATE, ()))
    params = list(main.params)[: -1 if kept else None]  # with state, the last is the journal
    for param in params:
        if not isinstance(param.ty, relax.TensorType):
            raise TypeError(f"compile: input {param.name!r} must be a tensor, not {param.ty}")
    symbols = {x for param in params for x in _lengths(param.ty) or () if isinstance(x, tirx.Var)}
    uses = Counter(symbol.name for symbol in symbols)
    names = {symbol: str(symbol.name) for symbol in symbols if uses[symbol.name] == 1}

    def spec(name: str, ty: Any) -> TensorSpec:
        if not isinstance(ty, relax.TensorType):
            return TensorSpec(name, None, None)
        lengths = _lengths(ty)
        shape = tuple(int(x) if isinstance(x, tirx.IntImm) else names.get(x) for x in lengths or ())
        return TensorSpec(name, str(ty.dtype or "") or None, None if lengths is None else shape)

    specs = tuple(spec(str(x.name), x.ty) for x in params)
    callers, optional = len(specs) - kept, len(declared.get(DEFAULTS, ()))
    graph = _Results(main)
    results = list(graph.leaves(graph.value(main.body.body).fields[0] if kept else main.body.body))
    labels = declared.get(OUTPUT_NAMES) or [f"output_{k}" for k in range(len(results))]
    host = target if target.kind.name == "llvm" else target.host or tvm.target.Target("llvm")
    architecture = str(host.attrs.get("mtriple", codegen.llvm_get_system_triple())).split("-")[0]
    features = (x for x in FEATURES.get(architecture, ()) if codegen.target_has_features(x, host))
    return Manifest(
        inputs=specs[: callers - optional],
        optional_inputs=specs[callers - optional : callers],
        state=specs[callers:],
        outputs=tuple(spec(str(x), ty) for x, (ty, _) in zip(labels, results, strict=True)),
        fresh_outputs=tuple(fresh for _, fresh in results),
        device="cpu" if target.kind.name == "llvm" else "cuda",
        architecture=architecture,
        cpu_features=tuple(sorted(features)),
        gpu_architecture=None if target.kind.name == "llvm" else str(target.attrs["arch"]),
        tvm_version=tvm.__version__,
        indexing_kernels=tuple(_indexing_kernels(scheduled)),
    )


def _lengths(ty: relax.TensorType) -> list[Any] | None:
    if isinstance(ty.shape, relax.ShapeExpr):
        return list(ty.shape.values)
    return None if ty.ndim < 0 else [None] * ty.ndim


def _indexing_kernels(scheduled: tvm.IRModule) -> Iterator[KernelUse]:
    for name, calls in Counter(x for x in kernel_names(scheduled) if PREFIX in x).items():
        rules = ", ".join(scheduled[name].attrs.get(RULES, ["unscheduled"]))
        yield KernelUse(name.replace(f"{PREFIX}_", ""), calls, rules)


class _Results:
    def __init__(self, main: relax.Function) -> None:
        self._values = {x.var: x.value for x in collect(main.body, relax.VarBinding)}
        self._seen: set[Any] = set()

    def value(self, node: Any) -> Any:
        while isinstance(node, relax.Var) and node in self._values:
            node = self._values[node]
        return node

    def leaves(self, node: Any) -> Iterator[tuple[Any, bool]]:
        """Yields each result's type, and whether it is a new tensor that nothing else aliases."""
        value = self.value(node)
        if isinstance(value, relax.Tuple):
            for field in value.fields:
                yield from self.leaves(field)
        elif isinstance(node.ty, tvm.ir.TupleType):
            yield from ((ty, False) for ty in _field_types(node.ty))
        else:
            while (owner := _owner(value)) is not None:
                value = self.value(owner)
            is_part = isinstance(value, relax.TupleGetItem)
            made = (self.value(value.tuple_value), int(value.index)) if is_part else (value, 0)
            yield node.ty, made not in self._seen and is_call(made[0], "relax.call_tir")
            self._seen.add(made)


def _owner(call: Any) -> Any:
    """Returns the tensor that a view or an in-place write aliases, or None for other calls."""
    if is_call(call, "relax.call_tir_inplace"):
        (position,) = cast(Any, call).attrs.inplace_indices[:1]
        return call.args[1].fields[int(position)]
    return call.args[0] if is_call(call, "relax.reshape") else None


def _field_types(ty: Any) -> list[Any]:
    is_tuple = isinstance(ty, tvm.ir.TupleType)
    return [x for field in ty.fields for x in _field_types(field)] if is_tuple else [ty]
