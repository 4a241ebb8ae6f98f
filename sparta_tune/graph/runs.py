"""Joining fused regions that have only views between them into runs, each of which goes by a plan."""

import operator
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch.fx import Graph, GraphModule, Node

from sparta_tune.graph.nodes import VIEWS, as_function, example, is_tensor, may_write, name_of
from sparta_tune.graph.planning import NoPlan, Planner
from sparta_tune.graph.rewrite import Fused, is_plain, observers
from sparta_tune.runtime.dispatch import Kernel, Slot
from sparta_tune.runtime.plan import FusedPlan
from sparta_tune.runtime.validity import Watcher
from sparta_tune.torch_internals import may_autocast, read_address

_SIZES = int, torch.SymInt, torch.Size
_MOST_PLANS = 256


class _Planned(NamedTuple):
    plan: FusedPlan
    chosen: list[tuple[Slot, Kernel]]
    sizes: dict[int, Any]
    """The results that are no tensors, by position."""


class Run:
    """Its arguments are its tensors, then any sizes, and then its regions' stored tensors.

    Where there is no plan, its nodes run one by one.
    """

    __name__ = "fused_run"

    def __init__(self, nodes: Sequence[Node], outputs: Sequence[Node]) -> None:
        calls = [node for node in nodes if isinstance(node.target, Fused)]
        stored = dict.fromkeys(one for call in calls for one in call.args[call.target.stored])  # type: ignore[union-attr]
        read = dict.fromkeys(one for node in nodes for one in _reads(node) if one not in nodes)
        tensors, others = ([one for one in read if is_tensor(one) is wanted] for wanted in (True, False))
        self.sources: list[Any] = [*tensors, *others, *stored]
        self._tensors, self._inputs = len(tensors), len(read)
        self._apart = as_function(nodes, self.sources, outputs)
        self._describe = _describing(nodes, self.sources[: self._inputs], list(stored), outputs)
        self._watcher = Watcher()
        self._known: tuple[Hashable, dict[Hashable, _Planned | None]] = None, {}
        self.last: FusedPlan | None = None

    @property
    def plans(self) -> list[FusedPlan]:
        return [planned.plan for planned in self._known[1].values() if planned]

    def __call__(self, *arguments: Any) -> Sequence[Any]:
        tensors, planned = arguments[: self._tensors], None
        if not (is_grad_enabled() or may_autocast() or observers) and all(map(_has_address, tensors)):
            planned = self._planned(tensors, arguments)
        self.last = planned and planned.plan
        if planned is None:
            return self._apart(*arguments)
        for slot, kernel in planned.chosen:
            slot.last = kernel
        results: list[Any] = planned.plan.runner.run(tensors)
        for position, size in planned.sizes.items():
            results.insert(position, size)
        return results

    def _planned(self, tensors: Sequence[Tensor], arguments: Sequence[Any]) -> _Planned | None:
        seen, plans = self._known
        if (state := (self._watcher.look(*arguments[self._inputs :]), Slot.era)) != seen:
            self._known, self.last = (state, plans := {}), None
        sizes = arguments[self._tensors : self._inputs]
        key = torch.get_num_threads(), sizes, *[(x.shape, x.stride(), x.dtype) for x in tensors]
        if (planned := plans.get(key, self)) is self:
            if len(plans) >= _MOST_PLANS:
                plans.clear()
            planned = plans[key] = self._plan(tensors, arguments[self._tensors :])
        return planned  # type: ignore[return-value]

    def _plan(self, tensors: Sequence[Tensor], others: Sequence[Any]) -> _Planned | None:
        planner = Planner(tensors)
        try:
            results = self._describe(planner, *planner.inputs, *others)
            plan = planner.finish([one for one in results if isinstance(one, Tensor)])
        except (NoPlan, RuntimeError):  # the nodes themselves have the right error
            return None
        sizes = {position: one for position, one in enumerate(results) if not isinstance(one, Tensor)}
        return _Planned(plan, planner.chosen, sizes)


def _has_address(x: Tensor) -> bool:
    return is_plain(x) and x.is_cpu and bool(read_address(x))


def _reads(node: Node) -> list[Node]:
    """But for a region's stored tensors."""
    if isinstance(fused := node.target, Fused):
        return [*node.args[: fused.inputs], *node.args[fused.stored.stop :]]  # type: ignore[list-item]
    return node.all_input_nodes


def _describing(nodes: Sequence[Node], inputs: list[Node], stored: list[Any], outputs: Sequence[Node]) -> Any:
    """The nodes as a function of a planner, the inputs and the stored tensors. A tensor may be both."""
    graph = Graph()
    planner = graph.placeholder("planner")
    copies: dict[Any, Node] = {one: graph.placeholder(f"input_{i}") for i, one in enumerate(inputs)}
    real = {one: graph.placeholder(f"stored_{i}") for i, one in enumerate(stored)}
    for node in nodes:
        if isinstance(fused := node.target, Fused):
            given = [copies.get(one) for one in node.args]
            given[fused.stored] = [real[one] for one in node.args[fused.stored]]
            copies[node] = graph.call_function(_Added(fused), (planner, *given))
        else:
            copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple(copies[node] for node in outputs))
    return GraphModule(torch.nn.Module(), graph).forward


class _Added:
    __name__ = "added"

    def __init__(self, fused: Fused) -> None:
        self._fused = fused

    def __call__(self, planner: Planner, *arguments: Any) -> Sequence[Tensor]:
        return planner.add(self._fused, *arguments)


def join_runs(graph: Graph) -> list[Run]:
    """In place. A node between two regions that reads neither stays where it is, and so comes before both."""
    runs: list[Run] = []
    members: dict[Node, None] = {}
    for node in list(graph.nodes):
        follows = any(source in members for source in node.all_input_nodes)
        if _starts(node) or (follows and _is_view(node)):
            members[node] = None
        elif members and (follows or node.op == "output" or may_write(node)):
            runs += _join(list(members), node)
            members = {}
    return runs


def _starts(node: Node) -> bool:
    return (
        isinstance(node.target, Fused) and example(node.args[0]).is_cpu and all(map(_is_simple, _reads(node)))
    )


def _is_view(node: Node) -> bool:
    """Or a question about sizes. Whether a view copies shows only as it is planned."""
    reads = node.all_input_nodes
    asks = name_of(node) in ("size", "getattr", "dim", "numel") or not any(map(is_tensor, reads))
    is_size = asks and isinstance(example(node), _SIZES)
    is_view = name_of(node) in VIEWS and not any(map(is_tensor, reads[1:]))
    return (is_size or is_view) and not may_write(node) and all(map(_is_simple, reads[is_view:]))


def _is_simple(node: Node) -> bool:
    return isinstance(example(node), (Tensor, float, torch.SymFloat, *_SIZES))


def _join(nodes: list[Node], place: Node) -> list[Run]:
    outputs = [node for node in nodes if any(user not in nodes for user in node.users)]
    outside = [one for node in nodes for one in _reads(node) if one not in nodes]
    if not all(map(_is_simple, [*outputs, *outside])):
        return []
    graph, run = place.graph, Run(nodes, outputs)
    with graph.inserting_before(place):
        call = graph.call_function(run, tuple(run.sources))
        for index, node in enumerate(outputs):
            result = graph.call_function(operator.getitem, (call, index))
            result.meta.update(node.meta)
            node.replace_all_uses_with(result, lambda user: user not in nodes)
    for node in reversed(nodes):
        graph.erase_node(node)
    return [run]
