"""A compiled graph, which leaves to PyTorch the calls that AOTAutograd cannot differentiate.

AOTAutograd has no forward mode, and its backward pass builds no graph: a second derivative through
it can come out as None or zero. So when a backward pass is asked for a graph, the call is replayed
unfused, and that replay's gradients take the place of the fused ones. Later calls expect the same
pass again, and `_second_order` fuses it.
"""

import enum
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import GraphModule

from ..private import base_of, is_eager, is_legacy_batched, retains_graph
from ._captured import non_parameter_inputs, unfused, written_inputs
from ._log import log
from ._replay import Alias, Gradients, Modes, random_states
from ._second_order import SecondOrder
from ._twice_traced import GradientRequest

Histories = dict[int, tuple[Any, Any]]  # by an input's position
# The relative difference allowed between two runs of one fused graph, since PyTorch's operators may
# use atomics.
_TOLERANCE = 1e-5


class _Keeping(enum.Enum):
    """How a call keeps its inputs for a replay. Ordinary training must not pay for one."""

    HELD = enum.auto()  # until the graph has had a backward pass
    WEAKLY = enum.auto()  # after an ordinary backward pass
    COPIED = enum.auto()  # after a backward pass with `create_graph=True`


class CompiledGraph:
    def __init__(
        self,
        module: GraphModule,
        fused: Callable[..., Any],
        has_backward: bool,
        is_random: bool,
        second_order: SecondOrder,
    ) -> None:
        self.unfused, self.fused, self.second_order = unfused(module), fused, second_order
        self.has_backward, self.is_random = has_backward, is_random
        self.written, self.non_parameters = written_inputs(module), non_parameter_inputs(module)
        self.keeping, self.cannot_replay = _Keeping.HELD, False
        self.modes = Modes.now()  # Dynamo guards on them, so they are the same for every call

    def __call__(self, *inputs: Any) -> Any:
        if self.cannot_replay or not is_eager():
            return self.unfused(*inputs)
        if not self.has_backward:
            return self.fused(*inputs)
        if (results := self.second_order.run(self, inputs)) is not None:
            return results
        call = _ReplayableCall(self, inputs)
        histories = _histories(inputs, self.non_parameters)
        results = self.fused(*inputs)
        call.watch(*_find_backward(results, histories, _histories(inputs, self.written)))
        return results


class _ResultPlace(NamedTuple):
    """Where a result of the fused graph's autograd node reaches the caller."""

    position: int  # in the graph's results followed by its inputs, which it may write to
    is_base: bool  # the caller got a view of the result, not the result itself


def _histories(inputs: Sequence[Any], positions: Iterable[int]) -> Histories:
    """Returns, for each non-leaf input at `positions`, its autograd node and that of its base."""
    return {
        k: (x.grad_fn, getattr(base_of(x), "grad_fn", None))
        for k in positions
        if not (x := inputs[k]).is_leaf
    }


def _find_backward(
    results: Sequence[Any], histories: Histories, written: Histories
) -> tuple[Any, dict[int, _ResultPlace]]:
    """Returns the autograd node that a call has made, or None, and the place of each result.

    `histories` holds the inputs' autograd nodes from before the call, and `written` holds those of
    the written inputs from after it.
    """
    edges: list[tuple[Any, int, _ResultPlace]] = []
    for k, result in enumerate(results):
        if isinstance(result, Tensor) and not result.is_leaf:
            is_own = isinstance(result.grad_fn, BackwardCFunction) or base_of(result) is None
            owner = result if is_own else base_of(result)
            edges.append((owner.grad_fn, owner.output_nr, _ResultPlace(k, not is_own)))
    for k, (own, of_base) in written.items():
        if own is not histories.get(k, (None,))[0]:  # AOTAutograd has copied a result into it
            place = _ResultPlace(len(results) + k, False)
            edges += [(x, number, place) for x, number in (of_base or own).next_functions[1:]]
    earlier = [node for pair in histories.values() for node in pair]
    new = [x for x in edges if isinstance(x[0], BackwardCFunction) and x[0] not in earlier]
    return new[0][0] if new else None, {number: place for _, number, place in new}


def _held(value: Any) -> Any:
    """Returns an alias of an input to keep for a replay.

    A leaf that needs a gradient is returned as it is, since autograd holds it anyway.
    """
    if not isinstance(value, Tensor) or (value.is_leaf and value.requires_grad):
        return value
    return Alias.apply(value) if value.requires_grad else value.detach()


def _copied(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


class _ReplayableCall:
    """The state that is needed to replay one call. The call's autograd node keeps it alive."""

    def __init__(self, graph: CompiledGraph, inputs: Sequence[Any]) -> None:
        self._graph, self._keeping = graph, graph.keeping
        kept = list(inputs)
        if self._keeping is _Keeping.WEAKLY:
            for k in graph.non_parameters:
                kept[k] = weakref.ref(kept[k])
        else:
            copied = graph.written if self._keeping is _Keeping.HELD else range(len(inputs))
            with torch.enable_grad():
                kept = [(_copied if k in copied else _held)(x) for k, x in enumerate(inputs)]
        self._inputs: list[Any] | None = kept
        self._random_states = random_states(inputs) if graph.is_random else {}
        self._post_hook: Any = None

    def watch(self, node: Any, places: dict[int, _ResultPlace]) -> None:
        if node is not None:
            self._node, self._places = weakref.ref(node), places
            node.register_prehook(self._before_backward)

    @torch.compiler.disable
    def _before_backward(self, incoming: Gradients) -> Gradients:
        if self._post_hook:  # left over from a backward pass that failed
            self._post_hook.remove()
        if any(map(_is_batched, incoming)):  # AOTAutograd cannot copy these into its own layout
            incoming = tuple(x.contiguous() if _is_batched(x) else x for x in incoming)  # type: ignore[union-attr]
        if not torch.is_grad_enabled():
            if self._graph.keeping is _Keeping.HELD:
                self._graph.keeping = _Keeping.WEAKLY
            if not retains_graph():
                self._inputs = None
            return incoming
        # The fused backward pass cannot be skipped, so it is run on a probe gradient. Comparing its
        # result with that of a rerun shows whether an input has changed.
        probe = None if self._keeping is _Keeping.COPIED else tuple(map(_probe_like, incoming))

        @torch.compiler.disable
        def after_backward(fused: Gradients, _: Gradients) -> Gradients:
            self._post_hook.remove()
            self._post_hook = None
            replayed = self._replay(incoming, probe, fused)
            return tuple(
                None if old is None else new for old, new in zip(fused, replayed, strict=True)
            )

        # This hook is registered only now, since it makes the node keep its incoming gradients for
        # longer.
        self._post_hook = self._node().register_hook(after_backward)  # type: ignore[union-attr]
        return probe or incoming

    def _replay(self, incoming: Gradients, probe: Gradients | None, fused: Gradients) -> Gradients:
        """Returns the unfused graph's gradients. `fused` holds the fused ones for `probe`."""
        graph, starts = self._graph, self._starts()
        if any(x is not None and k not in self._places for k, x in enumerate(incoming)):
            raise self._refusal("it writes to inputs that share memory")
        if probe and not _agree(fused, self._gradients(graph.fused, starts, probe, False)):
            raise self._refusal("an input has been written to since the call began")
        log.info("backward: replayed unfused, because it builds a graph")
        graph.keeping = _Keeping.COPIED
        graph.second_order.expect(self._pattern(starts, incoming))
        return self._gradients(graph.unfused, starts, incoming, True)

    def _pattern(self, starts: list[Any], incoming: Gradients) -> GradientRequest:
        given = {self._places[k].position: x for k, x in enumerate(incoming) if x is not None}
        edges = [
            x.grad_fn.next_functions[0][0] if getattr(x, "grad_fn", None) else None for x in starts
        ]
        return GradientRequest.of(given, edges)

    def _starts(self) -> list[Any]:
        """Returns the inputs for a replay.

        Each one that needs a gradient has its own autograd node, whose next edge is the input's.
        """
        if self._inputs is None:
            raise self._refusal("its inputs have been freed")
        inputs = list(self._inputs)
        for k in self._graph.non_parameters if self._keeping is _Keeping.WEAKLY else ():
            if (tensor := inputs[k]()) is None:
                raise self._refusal("an input has been freed")
            inputs[k] = _held(tensor)
        return [Alias.apply(x) if isinstance(x, Tensor) and x.is_leaf else x for x in inputs]

    def _gradients(
        self, function: Any, starts: list[Any], incoming: Gradients, create_graph: bool
    ) -> Gradients:
        """Runs the graph again. Returns a gradient for each edge that leaves the fused node."""
        tracked = [x for x in starts if isinstance(x, Tensor) and x.requires_grad]
        edges = [x.grad_fn.next_functions[0] for x in tracked]
        wanted = self._node().next_functions  # type: ignore[union-attr]
        if any(edge[0] is not None and edge not in edges for edge in wanted):
            raise self._refusal("it writes to inputs that share memory, or an input has changed")
        inputs = list(map(_copied, starts))  # the graph may write to them
        with self._graph.modes.restored(self._random_states):
            values = [*function(*inputs), *inputs]
        pairs = [
            (base_of(values[position]) if is_base else values[position], incoming[number])
            for number, (position, is_base) in self._places.items()
            if incoming[number] is not None
        ]
        if not pairs:
            return [None] * len(wanted)
        results, given = zip(*pairs, strict=True)
        found = torch.autograd.grad(
            results, tracked, given, create_graph=create_graph, allow_unused=True
        )
        by_edge: dict[Any, list[Tensor | None]] = {}  # two inputs may have the same edge
        for edge, gradient in zip(edges, found, strict=True):
            by_edge.setdefault(edge, []).append(gradient)
        return [None if edge[0] is None else by_edge[edge].pop(0) for edge in wanted]

    def _refusal(self, reason: str) -> RuntimeError:
        self._graph.cannot_replay = True
        return RuntimeError(
            f"takeput: create_graph=True needs to run a compiled graph again, but {reason}. "
            "That graph runs unfused from now on, so repeat the call, or do not compile it"
        )


def _is_batched(gradient: Tensor | None) -> bool:
    return gradient is not None and is_legacy_batched(gradient)


def _probe_like(gradient: Tensor | None) -> Tensor | None:
    """Returns a fixed, nonzero test gradient with the shape and type of `gradient`.

    The caller's own gradient cannot be the probe: it may be batched, or all zeros.
    """
    if gradient is None:
        return None
    steps = torch.arange(1, gradient.shape.numel() + 1, device=gradient.device)
    return steps.sin().to(gradient.dtype).view(gradient.shape)


def _agree(first: Gradients, second: Gradients) -> bool:
    def size(tensor: Tensor) -> float:
        values = tensor.coalesce().values() if tensor.is_sparse else tensor
        return float(values.detach().abs().nan_to_num(0, 0).sum(dtype=torch.float64))

    pairs = [(x, y) for x, y in zip(first, second, strict=True) if x is not None and y is not None]
    return sum(size(x - y) for x, y in pairs) <= _TOLERANCE * sum(size(x) for x, _ in pairs)
