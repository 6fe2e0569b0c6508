"""`torch.compile(model, backend="takeput")`: gathers, scatters and the work between them, fused."""

from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from dataclasses import fields
from typing import Any

import torch
from torch.fx import GraphModule

from .. import private
from ._bags import replace_bags, with_pytorchs_errors
from ._calls import CompiledGraph
from ._captured import all_nodes, unfused, writes_through_data, written_inputs
from ._choose import choose
from ._ids import forget_groupings
from ._log import log, note_graph
from ._off_the_edges import move_off_the_edges
from ._plan import JobList
from ._prepare import prepare
from ._recompute import partition
from ._region import Cutoffs
from ._rewrite import fuse
from ._second_order import SecondOrder
from ._transformed import TransformedBackward

__all__ = ["compile_graph", "forget_groupings"]


def compile_graph(
    module: GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, int] | None = None,
    mode: str | None = None,
    name: str | None = None,
) -> Callable[..., Any]:
    """The back end. `options` may set `min_rows` and `min_dense_elements`.

    `torch.compile` also passes on its `mode` and `name`, which only matter to Inductor.
    """
    note_graph()
    compilation = _Compilation(_limits(options or {}))
    if writes_through_data(module):  # AOTAutograd would fail, or save other values than eager
        log.info("left a whole graph, because it writes through .data")
        return unfused(module)
    original, min_rows = GraphModule(module, deepcopy(module.graph)), compilation.limits.min_rows
    has_moved = move_off_the_edges(module.graph, min_rows)
    # A call with invalid bag indices is rerun to raise PyTorch's error, so the graph must not write
    # to its inputs.
    has_bags = not written_inputs(module) and replace_bags(module.graph, min_rows)
    module.recompile()
    fused = private.aot_autograd(
        inference_compiler=compilation.inference,
        partition_fn=compilation.partition,
        fw_compiler=compilation.forward,
        bw_compiler=compilation.backward,
    )(module, example_inputs)
    if not (compilation.fuses or has_moved or has_bags):  # AOTAutograd would only slow it
        return unfused(original)
    fused = with_pytorchs_errors(fused, original.forward) if has_bags else fused
    return CompiledGraph(
        original,
        fused,
        compilation.has_backward,
        compilation.is_random,
        SecondOrder(module, compilation.limits),
    )


def _limits(options: Mapping[str, int]) -> Cutoffs:
    names = [field.name for field in fields(Cutoffs) if field.init]
    for name, value in options.items():
        if name not in names:
            raise ValueError(f"takeput has no option {name!r}; it has {' and '.join(names)}")
        if not isinstance(value, int) or value < 0:
            raise ValueError(f"the option {name} must be a count, not {value!r}")
    return Cutoffs(**options)


class _Compilation:
    def __init__(self, limits: Cutoffs) -> None:
        self.limits = limits
        self.fuses = self.has_backward = self.is_random = False

    def partition(
        self, joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **others: Any
    ) -> Any:
        self.has_backward, self.is_random = True, _is_random(joint)
        prepare(joint.graph)
        forward, backward = partition(joint, inputs, num_fwd_outputs, **others)
        # The backward graph is only compiled when it first runs.
        self.fuses = not all(
            objection for _, objection in choose(JobList(backward.graph), self.limits)
        )
        return forward, backward

    def inference(self, module: GraphModule, _: Sequence[Any]) -> Any:
        prepare(module.graph)
        fused = self._fuse(module, "inference")
        return private.boxed(lambda arguments: fused.forward(arguments))

    def forward(self, module: GraphModule, _: Sequence[Any]) -> Any:
        fused = self._fuse(module, "forward")
        return private.boxed(lambda arguments: fused.forward(arguments))

    def backward(self, module: GraphModule, _: Sequence[Any]) -> Any:
        private.donate_no_buffers()
        fused = self._fuse(module, "backward")
        transformed = TransformedBackward(module, self.limits)

        def run(arguments: list[Any]) -> Any:
            return (transformed if transformed.is_needed(arguments) else fused.forward)(arguments)

        return private.boxed(run)

    def _fuse(self, module: GraphModule, title: str) -> GraphModule:
        fused, region_count = fuse(module, self.limits, title)
        self.fuses |= region_count > 0
        return fused


def _is_random(module: GraphModule) -> bool:
    return any(
        torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ())
        for x in all_nodes(module)
    )
