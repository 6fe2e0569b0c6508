"""Walks a model's nodes. Each goes to a local function, our converter, ONNX's function or TVM."""

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx
import tvm
from onnx import AttributeProto, NodeProto
from tvm import relax

from topi.tir import variable

from ..._signature import DEFAULTS, OUTPUT_NAMES
from ._failures import explained
from ._graph import OnnxGraph
from ._quantized_gather import with_fused_gathers
from ._registry import CONVERTERS, Use, convert
from ._scopes import Scope, Subgraph
from ._stock import STOCK, convert_with_tvm
from ._values import (
    POWERS_OF_TWO,
    Value,
    dtype_named,
    dtype_of,
    is_constant,
    shape_of,
    supported,
    type_proto,
)

_PREFIX = "from_onnx: "


class Importer:
    def __init__(self, model: onnx.ModelProto) -> None:
        self._model, self._graph = model, OnnxGraph()
        self._functions = {(x.domain, x.name, x.overload): x for x in model.functions}
        self._calling: list[Any] = []

    def module(self, overridable: Sequence[str]) -> tvm.IRModule:
        source, graph = self._model.graph, self._graph
        scope = Scope(_opsets(self._model.opset_import)).inside(source, ())
        self._refuse_unsupported(scope.opsets)
        lengths: dict[str, Any] = {}
        required = [x for x in source.input if x.name not in scope.values]
        optional = [x for x in source.input if x.name in overridable]
        defaults = [tvm.runtime.tensor(scope[x.name]) for x in optional]
        params: list[Any] = [_parameter(x, lengths) for x in (*required, *optional)]
        scope.values.update((x.name, x) for x in params)
        with graph.main(params, {}):
            for node in with_fused_gathers(source):
                self._run(node, scope)
            named = [x for y in source.output for x in _flattened(y.name, scope[y.name])]
            results = [graph.tensor(value) for _, value in named]
            graph.builder.emit_func_output(results[0] if len(results) == 1 else results)
        module = graph.module()
        attributes = {"num_input": len(params), OUTPUT_NAMES: [name for name, _ in named]}
        module["main"] = module["main"].with_attrs(
            attributes | ({DEFAULTS: defaults} if defaults else {})
        )
        return relax.transform.DeadCodeElimination()(module)

    def _refuse_unsupported(self, opsets: Mapping[str, int]) -> None:
        found: dict[str, NodeProto] = {}
        for node in self._every_node(self._model.graph.node, set()):
            domain, schema = _domain(node), _schema(node, opsets)
            is_ours = _operator(node) in CONVERTERS
            if not (is_ours or (domain, node.op_type) in STOCK or _has_function(schema)):
                found.setdefault(_operator(node), node)
        if found:
            listed = ", ".join(f"{name} (node {_name(node)!r})" for name, node in found.items())
            raise NotImplementedError(f"{_PREFIX}unsupported operators: {listed}")

    def _every_node(self, nodes: Iterable[NodeProto], seen: set[Any]) -> Iterator[NodeProto]:
        for node in nodes:
            if (key := (node.domain, node.op_type, node.overload)) not in self._functions:
                yield node
            elif key not in seen:
                seen.add(key)
                yield from self._every_node(self._functions[key].node, seen)
            for attribute in node.attribute:
                yield from self._every_node(attribute.g.node, seen)

    def _run(self, node: NodeProto, scope: Scope) -> None:
        try:
            results = self._results(_bound(node, scope), scope)
            if any(node.output[len(results) :]):
                raise NotImplementedError(f"only the first {len(results)} outputs are supported")
        except Exception as error:
            schema = _schema(node, scope.opsets)
            kind, cause = explained(error, self._model, node, schema, scope)
            cause = cause.removeprefix(_PREFIX)  # an inner node's error already has the prefix
            raise kind(f"{_PREFIX}node {_name(node)!r} ({node.op_type}): {cause}") from error
        scope.values.update(zip(node.output, results, strict=False))
        scope.makers.update(dict.fromkeys(node.output, node))

    def _results(self, node: NodeProto, scope: Scope) -> Sequence[Value]:
        inputs, domain = [scope[name] for name in node.input], _domain(node)
        if (key := (node.domain, node.op_type, node.overload)) in self._functions:
            return self._call(self._functions[key], node, inputs, scope.opsets)
        schema = _schema(node, scope.opsets)
        use = Use(scope.opsets.get(domain, 1), len(node.output))
        attributes = {x.name: self._attribute(x, scope) for x in node.attribute}
        attributes.pop("consumed_inputs", None)  # a hint of opset 1
        if _operator(node) in CONVERTERS:
            return convert(self._graph, _operator(node), inputs, attributes, use)
        if schema is None and not domain and onnx.defs.has(node.op_type):
            raise NotImplementedError(f"opset {use.opset} has no such operator")
        defaults = _defaults(schema)
        if _has_function(schema):
            function = _function(schema, node, inputs, use.opset)
            return self._call(function, node, inputs, scope.opsets, defaults)
        if (domain, node.op_type) not in STOCK:
            raise NotImplementedError("the operator is not supported")
        usual = {x.name: self._attribute(x, scope) for x in defaults}
        with self._graph.converting(node.op_type):
            results = convert_with_tvm(self._graph, node.op_type, inputs, attributes, usual, use)
        # Before opset 22, inference counts a last window that runtimes and PyTorch leave out.
        if schema is not None and (use.opset >= 22 or not attributes.get("ceil_mode")):
            _compare_with_inference(schema, node, inputs, results)
        return results

    def _call(
        self,
        function: onnx.FunctionProto,
        node: NodeProto,
        inputs: Sequence[Value],
        opsets: Mapping[str, int],
        defaults: Sequence[AttributeProto] = (),
    ) -> list[Value]:
        if any(function is outer for outer in self._calling):
            raise ValueError("the function calls itself")
        attributes = {x.name: x for x in (*defaults, *function.attribute_proto, *node.attribute)}
        values = dict.fromkeys(function.input) | dict(zip(function.input, inputs, strict=False))
        scope = Scope({**opsets, **_opsets(function.opset_import)}, ChainMap(values), attributes)
        self._calling.append(function)
        for inner in function.node:
            self._run(inner, scope)
        self._calling.pop()
        return [scope.values.get(name) for name in function.output]

    def _attribute(self, attribute: AttributeProto, scope: Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        if isinstance(value, onnx.GraphProto):
            return Subgraph(value, scope, self._run)
        if isinstance(value, onnx.TensorProto):
            return onnx.numpy_helper.to_array(value)
        return value.decode() if isinstance(value, bytes) else value


def _name(node: NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def _operator(node: NodeProto) -> str:
    return f"{_domain(node)}.{node.op_type}".lstrip(".")


def _domain(entry: Any) -> str:
    return "" if entry.domain == "ai.onnx" else str(entry.domain)


def _opsets(imports: Iterable[onnx.OperatorSetIdProto]) -> dict[str, int]:
    return {_domain(entry): entry.version for entry in imports}


def _schema(node: NodeProto, opsets: Mapping[str, int]) -> Any:
    try:
        return onnx.defs.get_schema(node.op_type, opsets.get(_domain(node), 1), _domain(node))
    except onnx.defs.SchemaError:
        return None


def _defaults(schema: Any) -> list[AttributeProto]:
    attributes = schema.attributes.values() if schema else ()
    return [x.default_value for x in attributes if x.default_value.name]


def _has_function(schema: Any) -> bool:
    return schema is not None and (schema.has_function or schema.has_context_dependent_function)


def _function(
    schema: Any, node: NodeProto, inputs: Sequence[Value], opset: int
) -> onnx.FunctionProto:
    versions = schema.function_opset_versions or schema.context_dependent_function_opset_versions
    version = max((x for x in versions if x <= opset), default=min(versions))
    if schema.has_function:
        text = schema.get_function_with_opset_version(version)
    else:
        types = [type_proto(x).SerializeToString() for x in inputs]
        text = schema.get_context_dependent_function_with_opset_version(
            version, node.SerializeToString(), types
        )
    if not text:
        raise NotImplementedError("ONNX defines no function for these inputs and attributes")
    return onnx.FunctionProto.FromString(text)


def _bound(node: NodeProto, scope: Scope) -> NodeProto:
    """Returns `node`, with its references to the enclosing function's attributes resolved."""
    if not any(x.ref_attr_name for x in node.attribute):
        return node
    bound = NodeProto()
    bound.CopyFrom(node)
    bound.ClearField("attribute")
    for attribute in node.attribute:
        given = (
            scope.attributes.get(attribute.ref_attr_name) if attribute.ref_attr_name else attribute
        )
        if given is not None:
            bound.attribute.append(given)
            bound.attribute[-1].name = attribute.name
    return bound


def _compare_with_inference(
    schema: Any, node: NodeProto, inputs: Sequence[Value], results: Sequence[Value]
) -> None:
    given = {name: x for name, x in zip(node.input, inputs, strict=True) if name}
    small = {
        k: onnx.numpy_helper.from_array(x)
        for k, x in given.items()
        if is_constant(x) and x.size < 16
    }
    types = {name: type_proto(x) for name, x in given.items()}
    inferred = onnx.shape_inference.infer_node_outputs(schema, node, types, small)
    for name, result in zip(node.output, results, strict=False):
        if name in inferred:
            ours, theirs = type_proto(result).tensor_type, inferred[name].tensor_type
            pairs = zip(ours.shape.dim, theirs.shape.dim, strict=False)
            if ours.elem_type != theirs.elem_type or any(
                0 != a.dim_value != b.dim_value != 0 for a, b in pairs
            ):
                raise NotImplementedError(
                    f"TVM's result, {dtype_of(result)} {shape_of(result)}, is not ONNX's"
                )


def _parameter(value: onnx.ValueInfoProto, named: dict[str, Any]) -> relax.Var:
    def length(dim: Any) -> Any:
        if dim.HasField("dim_value") and dim.dim_value >= 0:
            return dim.dim_value
        if dim.dim_param in ("", "?"):
            return variable("length")
        return named.setdefault(dim.dim_param, variable(dim.dim_param))

    is_optional = value.type.HasField("optional_type")  # the caller must still pass it
    tensor = (value.type.optional_type.elem_type if is_optional else value.type).tensor_type
    try:
        if not tensor.HasField("shape") or not tensor.elem_type:
            raise NotImplementedError("it must be a tensor of known rank and type")
        is_scale = tensor.elem_type == onnx.TensorProto.FLOAT8E8M0
        dtype = POWERS_OF_TWO if is_scale else dtype_named(tensor.elem_type)
        ty = relax.TensorType(list(map(length, tensor.shape.dim)), dtype)
    except NotImplementedError as error:
        raise NotImplementedError(f"{_PREFIX}input {value.name!r}: {error}") from None
    return relax.Var(value.name, ty)


def _flattened(name: str, value: Value) -> list[tuple[str, Value]]:
    """Returns the named tensors of one output. A sequence has one for each of its elements."""
    parts = (
        [(f"{name}_{k}", x) for k, x in enumerate(value)]
        if isinstance(value, list)
        else [(name, value)]
    )
    try:
        for _, part in parts:
            if not isinstance(part, relax.Var) and not hasattr(part, "dtype"):
                raise NotImplementedError(
                    "it is an empty optional, or a sequence of dynamic length"
                )
            supported(dtype_of(part))
    except NotImplementedError as error:
        raise NotImplementedError(f"{_PREFIX}output {name!r}: {error}") from None
    return parts
