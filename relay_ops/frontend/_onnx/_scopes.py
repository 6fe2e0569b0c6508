"""The scope of names that a node can see, and the subgraphs that nodes hold as attributes."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import onnx

from ._values import Value


@dataclass(frozen=True)
class Scope:
    opsets: Mapping[str, int]
    values: ChainMap[str, Value] = field(default_factory=ChainMap)
    attributes: Mapping[str, onnx.AttributeProto] = field(default_factory=dict)  # of the function
    makers: ChainMap[str, onnx.NodeProto] = field(default_factory=ChainMap)

    def inside(self, graph: onnx.GraphProto, inputs: Sequence[Value]) -> "Scope":
        values = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
        values.update(zip((x.name for x in graph.input), inputs, strict=False))
        return replace(self, values=self.values.new_child(values), makers=self.makers.new_child())

    def __getitem__(self, name: str) -> Value:
        if name and name not in self.values:
            raise ValueError(f"nothing defines {name!r}")
        return self.values[name] if name else None


@dataclass(frozen=True)
class Subgraph:
    proto: onnx.GraphProto
    outer: Scope
    run_node: Callable[[onnx.NodeProto, Scope], Any]

    def __call__(self, *inputs: Value) -> tuple[Value, ...]:
        scope = self.outer.inside(self.proto, inputs)
        for node in self.proto.node:
            self.run_node(node, scope)
        return tuple(scope[output.name] for output in self.proto.output)
