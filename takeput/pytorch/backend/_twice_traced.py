"""Traces a graph, its gradient and the gradient of both as one graph, for training on forces."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import make_fx
from torch.multiprocessing.reductions import StorageWeakRef

from ..backward_pass import Request, request_for
from ._captured import written_inputs
from ._ops import require
from ._phases import in_phases
from ._prepare import prepare
from ._region import Cutoffs
from ._replay import Modes, needs_gradient, pulled_back
from ._shapes import as_size


class GradientRequest(NamedTuple):
    """What a backward pass asks of a graph. Results and inputs are named by their places."""

    seeded: tuple[int, ...]  # the results for which the pass supplies a gradient (a seed)
    tracked: tuple[bool, ...]  # whether each of those gradients needs one in turn
    wanted: tuple[int, ...]  # the inputs whose gradients it asks for

    @staticmethod
    def of(given: Mapping[int, Tensor], edges: Sequence[Any]) -> "GradientRequest":
        """Returns the running pass's request. `edges` has each input's autograd node, or None."""
        seeded, wanted = (
            sorted(given),
            (k for k, x in enumerate(edges) if request_for(x) is not Request.DROP),
        )
        return GradientRequest(
            tuple(seeded), tuple(given[k].requires_grad for k in seeded), tuple(wanted)
        )


class TwiceTraced:
    """A graph with its first and second derivatives, traced together and cut into four phases.

    `forward` computes the results, and `gradient` the wanted gradients from the seeds. The last
    backward pass supplies gradients of both. From those, `to_seeds` computes the gradients of the
    seeds, and `to_inputs` those of the inputs. The constructor raises if the graph cannot be
    traced.
    """

    def __init__(
        self, module: GraphModule, pattern: GradientRequest, modes: Modes, limits: Cutoffs
    ) -> None:
        inputs = [x.meta["example_value"] for x in module.graph.find_nodes(op="placeholder")]
        results = [x.meta["example_value"] for x in module.graph.output_node().args[0]]
        _require_plain(module, inputs, results)
        self.pattern, self.ends = pattern, [k for k, x in enumerate(results) if needs_gradient(x)]
        fake_mode = results[self.ends[0]].fake_mode
        guards = fake_mode.shape_env.guards
        sizes = {k: as_size(x) for k, x in enumerate(inputs) if isinstance(x, torch.SymInt)}
        with fake_mode, torch.no_grad():
            seeds = [_like(results[k]).requires_grad_(x) for k, x in zip(*pattern[:2], strict=True)]
            groups = [
                [
                    x.clone().requires_grad_(x.requires_grad) if isinstance(x, Tensor) else x
                    for x in inputs
                ],
                seeds,
                [_like(inputs[k]) for k in pattern.wanted],
                [_like(results[k]) for k in self.ends],
            ]
        known = len(guards)
        traced = _functional(self._all_passes(module, modes), groups)
        self._holds = _guard([x.expr for x in guards[known:]], sizes)
        prepare(traced.graph)
        given, found = (
            iter(traced.graph.find_nodes(op="placeholder")),
            iter(traced.graph.output_node().args[0]),
        )
        self.inputs, self.seeds, self.of_gradients, self.of_results = (
            [*islice(given, len(x))] for x in groups
        )
        counts = len(results), len(pattern.wanted), len(seeds), len(inputs)
        titles = "forward", "gradient", "backward to the seeds", "backward through the gradient"
        phases = {title: [*islice(found, n)] for title, n in zip(titles, counts, strict=True)}
        self.forward, self.gradient, self.to_seeds, self.to_inputs = in_phases(
            traced, phases, limits
        )
        last = {*self.of_gradients, *self.of_results}
        # For each input, the incoming gradients that its own gradient depends on.
        self.causes = [_ancestors(x) & last for x in phases[titles[-1]]]

    def serves(self, inputs: Sequence[Any]) -> bool:
        """Whether the lengths meet what the trace has assumed, beyond Dynamo's guards."""
        return self._holds(tuple(x for x in inputs if isinstance(x, int)))

    def _all_passes(self, module: GraphModule, modes: Modes) -> Callable[..., list[Any]]:
        def run(inputs: Any, seeds: Any, of_gradients: Any, of_results: Any) -> list[Any]:
            with modes.restored({}):
                results = module(*inputs)
                require(Modes.now() == modes, "it switches autograd or autocast")
            with (
                torch.enable_grad(),
                torch.autocast("cpu", enabled=False),
                torch.autocast("cuda", enabled=False),
            ):
                seeded = [results[k] for k in self.pattern.seeded]
                first = pulled_back(seeded, seeds, [inputs[k] for k in self.pattern.wanted], True)
                ends = [*first, *(results[k] for k in self.ends)]
                last = pulled_back(ends, [*of_gradients, *of_results], [*seeds, *inputs], False)
            # The caller may write to what it gets, while a later phase still reads the original.
            given_out = [x.clone() if isinstance(x, Tensor) else x for x in (*results, *first)]
            return [*given_out, *last]

        return run


def _require_plain(module: GraphModule, inputs: Sequence[Any], results: Sequence[Any]) -> None:
    require(not written_inputs(module), "it writes to an input")
    has_parts = any(isinstance(x, GraphModule) for x in module.children())
    require(not has_parts, "it has a custom autograd.Function, or another subgraph")
    tensors = [[x for x in some if isinstance(x, Tensor)] for some in (inputs, results)]
    is_plain = all(
        x.layout == torch.strided and hasattr(x, "fake_mode") for some in tensors for x in some
    )
    require(is_plain, "it has sparse tensors, or a subclass")
    given, made = ([StorageWeakRef(x.untyped_storage()) for x in some] for some in tensors)
    require(len(set(made) - set(given)) == len(made), "its results share memory")


def _like(tensor: Tensor) -> Tensor:
    return tensor.new_empty(tensor.shape)


def _functional(function: Callable[..., list[Any]], groups: list[list[Any]]) -> GraphModule:
    """Traces a function of several lists into a graph of their items, with no in-place writes."""

    def of_items(*items: Any) -> list[Any]:
        given = iter(items)
        return function(*([*islice(given, len(x))] for x in groups))

    items = [x for group in groups for x in group]
    traced = make_fx(of_items, tracing_mode="symbolic")(*items)
    traced.graph.eliminate_dead_code()
    traced.recompile()
    plain = [x.detach() if isinstance(x, Tensor) else x for x in items]
    with torch.no_grad():
        return make_fx(torch.func.functionalize(traced), tracing_mode="symbolic")(*plain)


def _guard(conditions: list[Any], sizes: Mapping[int, Any]) -> Callable[[tuple[int, ...]], bool]:
    @cache
    def holds(lengths: tuple[int, ...]) -> bool:
        values = dict(zip(sizes.values(), lengths, strict=True))
        return all(x.subs(values) == True for x in conditions)  # noqa: E712

    return holds if conditions else lambda _: True


def _ancestors(node: Node | None) -> set[Node]:
    found, pending = set(), [node] if node else []
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
