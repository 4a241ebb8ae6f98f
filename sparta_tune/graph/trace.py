"""One trace of a call: the function that stands in for it, and what must hold for a later call to use it."""

import contextlib
import copy
import time
from collections import UserDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Graph, GraphModule, Node

from sparta_tune.graph.dynamo import Traced
from sparta_tune.graph.gradients import with_exact_gradients
from sparta_tune.graph.nodes import STORED, LayerCall, example, is_tensor, layer_of, may_draw, written_by
from sparta_tune.graph.normalise import normalise
from sparta_tune.graph.region import Pattern, Region
from sparta_tune.graph.rewrite import Fused, patterns, replace_matches
from sparta_tune.graph.runs import Run, join_runs
from sparta_tune.graph.surroundings import Footprint, Surroundings
from sparta_tune.graph.towers.tower import Tower, build_towers
from sparta_tune.runtime import library
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.tensors import is_ordinary
from sparta_tune.torch_internals import grad_mode_setter, leaves

Call = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]
"""A `forward`, and its arguments."""
_PAUSE = 20
"""Between footprints, in multiples of the time that one takes: a model may change itself on each call."""


class Scope(NamedTuple):
    """What a trace may leave out."""

    has_towers: bool = True
    """False for the regions of release 0.2.0, whose winners were tuned with no tower around them."""
    skip_padding: bool = False


class Untraceable(Exception):
    """Says why no graph can stand in for a call."""


class Rewritten(NamedTuple):
    traced: Traced
    towers: list[Tower]
    regions: list[Region]


def rewritten(
    root: nn.Module,
    name: str,
    call: Call,
    regions: dict[Hashable, Region],
    scope: Scope,
    wanted: Sequence[Pattern],
) -> Rewritten:
    """A call's graph, with a node for each tower and for each match of the `wanted` patterns."""
    try:
        with library.capturing():
            traced = Traced(*call)
    except Exception as error:
        cause = getattr(error, "inner_exception", None) or error
        raise Untraceable(f"its graph breaks ({str(cause).strip().partition(chr(10))[0]})") from error
    graph = traced.graph.graph
    weights = _name_stored(graph, traced.inputs, root, name)
    if _writes_its_inputs(graph):  # a call that fails halfway could then not be made again
        raise Untraceable("it writes to an argument, a buffer or a parameter")
    normalise(graph)
    try:
        towers = build_towers(graph, weights, regions, scope.skip_padding) if scope.has_towers else []
    except Exception as error:
        raise Untraceable(f"its graph could not be rewritten ({error!r})") from error
    found = replace_matches(graph, wanted, regions)
    return Rewritten(traced, towers, found + [region for tower in towers for region in tower.regions])


class Trace:
    """`run(*call)` stands in for a call that it `serves`. It holds for the grad mode that it was made in."""

    def __init__(
        self, root: nn.Module, name: str, call: Call, regions: dict[Hashable, Region], scope: Scope
    ) -> None:
        traced, self.towers, self.regions = rewritten(root, name, call, regions, scope, patterns())
        self._traced, module = traced, traced.graph
        self.grad_modes = {torch.is_grad_enabled()}
        self.has_subgraphs = bool(next(module.children(), None))
        """As for an autograd function, which a trace without gradients would see into."""
        self._reads_memory = any("as_strided" in code.co_names for code in traced.code)
        self._surroundings = Surroundings(traced.code, [*root.modules(), *traced.read])
        self._seen: tuple[Any, Footprint] | None = None
        self._next_footprint = 0.0
        is_simple = all(isinstance(leaf, Tensor | int | float | str | None) for leaf in leaves(call[1:]))
        self._example = call[1:] if is_simple else None
        self.runs: list[Run] = [run for tower in self.towers for run in tower.join_runs()]
        self.run = traced.function(_function(module, self.runs))

    def misreads(self, call: Call, like: Call) -> bool:
        """Whether it would apply the strides of a `likeness` to a slice."""
        pairs = zip(leaves(call), leaves(like), strict=True) if self._reads_memory else ()
        return any(
            isinstance(a, Tensor) and (a.stride() != b.stride() or a.storage_offset()) for a, b in pairs
        )

    def serves(self, call: Call, learning: bool) -> bool:
        if not (learning in self.grad_modes and self._traced.passes(*call, whole=False)):
            return False
        seen = self._seen
        is_same = seen is not None and seen[0] == call[0] and seen[1].holds()
        return (is_same or self._passes_after_change(call)) and self._surroundings.are_same()

    def settle(self, forward: Callable[..., Any]) -> None:
        """Take a footprint now, so that no request waits for one."""
        if self._example:
            self._next_footprint = 0.0
            self._passes_after_change((forward, *self._example))

    def _passes_after_change(self, call: Call) -> bool:
        self._seen, footprint = None, None
        if not self._traced.passes(*call, whole=True):
            return False
        if (start := time.monotonic()) >= self._next_footprint:
            with contextlib.suppress(Exception):  # another thread has changed the model
                footprint = Footprint(self._traced.reads(call[0]))
            self._next_footprint = start + _PAUSE * (time.monotonic() - start)
        if footprint and self._traced.passes(*call, whole=True):
            self._seen = call[0], footprint
        return True


def likeness(thing: Any, made: dict[int, Tensor]) -> Any:
    """Arguments as a trace sees them: each tensor as if it were new, and no slice or inference tensor.

    A graph calls torch's own operators, which take any of these, so they need no trace of their own.
    """
    kind = type(thing)
    if kind is tuple or kind is list:
        return kind([likeness(part, made) for part in thing])
    if kind is dict:
        return {name: likeness(part, made) for name, part in thing.items()}
    if isinstance(thing, UserDict):  # such as a tokenizer's output
        own = copy.copy(thing)
        own.data = likeness(thing.data, made)
        return own
    if not isinstance(thing, Tensor):
        return thing
    if not is_ordinary(thing):
        raise Untraceable("an argument is a nested or sparse tensor, or a subclass")
    if kind is not Tensor or thing.__dict__:
        return thing
    if id(thing) not in made:
        new = thing.new_empty(thing.shape) if thing.is_contiguous() else torch.empty_like(thing)
        made[id(thing)] = new.requires_grad_(thing.requires_grad)
    return made[id(thing)]


def _name_stored(graph: Graph, inputs: Sequence[Any], root: nn.Module, prefix: str) -> dict[Node, Tensor]:
    """Returns their values."""
    names = {id(t): name for name, t in (*root.named_parameters(prefix), *root.named_buffers(prefix))}
    given = zip(graph.find_nodes(op="placeholder"), inputs, strict=True)
    stored = {node: value for node, value in given if id(value) in names}
    for node, value in stored.items():
        node.meta[STORED] = names[id(value)]
    return stored


def _writes_its_inputs(graph: Graph) -> bool:
    def memory(nodes: Sequence[Node]) -> set[Any]:
        fakes = [example(node) for node in nodes if is_tensor(node)]
        return {fake.untyped_storage() for fake in fakes if fake.layout is torch.strided}

    written = memory([target for node in graph.nodes for target in written_by(node)])
    return not written.isdisjoint(memory(graph.find_nodes(op="placeholder")))


def _function(module: GraphModule, runs: list[Run]) -> Callable[..., Any]:
    graph, exact = module.graph, Graph()
    if not torch.is_grad_enabled():
        runs += join_runs(graph)
        return GraphModule(module, graph).forward
    _follow_the_callers_grad_mode(graph)
    exact.output(exact.graph_copy(graph, {}))
    slots: list[Slot] = []
    for node in exact.nodes:
        if isinstance(fused := node.target, Fused):
            node.target, slots = fused.exactly, [*slots, fused.region.slot]
        elif isinstance(tower := node.target, Tower):
            node.target, slots = tower.exactly, [*slots, *tower.slots]
        elif layer := layer_of(node):
            node.target, slots = LayerCall(layer, training=True), [*slots, layer.slot]
    is_random = any(map(may_draw, graph.nodes))
    runs += join_runs(graph)
    fast, slow = (GraphModule(module, one).forward for one in (graph, exact))
    is_lowered = any(slot.precision for slot in slots)
    return with_exact_gradients(fast, slow, is_random) if is_lowered else fast


def _follow_the_callers_grad_mode(graph: Graph) -> None:
    """The end of a `no_grad` block must not turn gradients on for a caller who has them off."""
    switches = graph.find_nodes(op="call_function", target=grad_mode_setter)
    if switches:
        with graph.inserting_before(next(node for node in graph.nodes if node.op != "placeholder")):
            callers = graph.call_function(torch.is_grad_enabled)
        for node in switches:
            node.args = (node.args[0] and callers,)
