"""Replacing each match in a graph by a call that runs its kernel, or else its own nodes."""

import functools
import importlib
import operator
import pkgutil
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, is_grad_enabled, strided
from torch.fx import GraphModule, Node

from sparta_tune.graph.gradients import Gradients, saving_nothing
from sparta_tune.graph.nodes import as_function, example, may_write
from sparta_tune.graph.normalise import drop_unused, normalise
from sparta_tune.graph.region import Match, Pattern, Region
from sparta_tune.ops import Params
from sparta_tune.runtime.dispatch import Kernel
from sparta_tune.runtime.tensors import PLAIN
from sparta_tune.torch_internals import is_plain_fake, is_zero_tensor, likeness_test, may_autocast

_MOST_SHORTCUTS = 64

observers: list[Callable[["Fused", Sequence[Any]], None]] = []
"""Each is told of every call of a region, with its arguments."""


class Fused:
    """A region's place in one graph. Its arguments are the inputs, the stored tensors, and any others."""

    __name__ = "fused"

    def __init__(self, region: Region, match: Match) -> None:
        self.region, sources = region, _sources(match)
        self.unfused = as_function(match.nodes, sources, match.outputs)
        self._exact = as_function(match.nodes, sources, match.outputs, training=True)
        self._gradients = Gradients(match, sources)
        self.inputs, self._end = len(match.inputs), len(match.inputs) + len(match.stored)
        self._layout = str([(t.dtype, t.shape, t.stride()) for t in map(example, match.stored)])

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        for observer in observers:
            observer(self, arguments)
        slot = self.region.slot
        if slot.active and not may_autocast() and (chosen := self._choose(arguments[: self.inputs])):
            run = self._run_for_autograd if is_grad_enabled() else self.run
            if (outputs := run(*chosen, arguments)) is not None:
                slot.last = chosen[0]
                return outputs
        slot.last = None
        return self.unfused(*arguments)

    def _run_for_autograd(self, kernel: Kernel, params: Params, arguments: Sequence[Any]) -> Any:
        with torch.no_grad():
            inputs = self.region.expendable(*arguments[: self.inputs])
            outputs = self.run(kernel, params, (*inputs, *arguments[self.inputs :]))
        return outputs and self._gradients.attach(outputs, arguments)

    def exactly(self, *arguments: Any) -> Sequence[Tensor]:
        """A call in full precision, which saves the same tensors for a backward pass as the usual one."""
        slot, stored = self.region.slot, arguments[self.inputs : self._end]
        chosen = slot.active and not may_autocast() and self._choose(arguments[: self.inputs])
        if not chosen or (stored and self.region.packed(chosen[0], stored, self._layout) is None):
            return self._exact(*arguments)
        with saving_nothing():
            outputs = self._exact(*arguments)
        return self._gradients.attach(outputs, arguments)

    def _choose(self, inputs: Sequence[Tensor]) -> tuple[Kernel, Params] | None:
        """Inputs just like some that reached a kernel go straight to it."""
        slot, first = self.region.slot, inputs[0]
        if (known := slot.shortcuts.get(key := (first.shape, len(inputs)))) and known[0](*inputs):
            return known[1], known[2]
        is_plain = all(type(x) in PLAIN and not (x.is_neg() or is_zero_tensor(x)) for x in inputs)
        if not (found := is_plain and self.region.sizes(*inputs)):
            return None
        if (kernel := slot.select(*found, first.dtype, first.device, True)).is_dense:
            return None
        if len(slot.shortcuts) >= _MOST_SHORTCUTS:
            slot.shortcuts.clear()
        slot.shortcuts[key] = likeness_test(*inputs), kernel, found[0]
        return kernel, found[0]

    def run(self, kernel: Kernel, params: Params, arguments: Sequence[Any]) -> Sequence[Tensor] | None:
        """None where the stored tensors no longer suit the kernel."""
        stored = arguments[self.inputs : self._end]
        packed = self.region.packed(kernel, stored, self._layout) if stored else None
        if stored and packed is None:
            return None
        return self.region.launch(kernel, packed, params, *arguments[: self.inputs])


@functools.cache
def patterns() -> list[Pattern]:
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    return [pattern for module in modules for pattern in getattr(module, "PATTERNS", ())]


def rewrite(module: GraphModule, regions: dict[Hashable, Region]) -> list[Region]:
    """In place. Returns the graph's regions: one in `regions` keeps its winners, and a new one is added."""
    normalise(module.graph)
    found = []
    for pattern in patterns():
        for match in pattern(module.graph):
            is_served = all(_is_plain(node, match.region) for node in (*match.inputs, *match.stored))
            if is_served and (place := _place(match)):
                found.append(regions.setdefault(match.region.key, match.region))
                _replace(match, found[-1], place)
    drop_unused(module.graph)
    module.graph.lint()
    return found


def _is_plain(node: Node, region: Region) -> bool:
    fake = example(node)
    is_dense = is_plain_fake(fake) and fake.layout is strided and not fake.is_nested
    return is_dense and fake.device.type in region.devices


def _place(match: Match) -> Node | None:
    """The node before which all of the match can run at once, if there is one."""
    nodes = set(match.nodes)
    place = max([min(nodes), *(source.next for source in _sources(match))])
    users = [(node, user) for node in nodes for user in node.users if user not in nodes]
    if any(node not in match.outputs or user < place for node, user in users):
        return None
    node, last = min(nodes), max(nodes)
    while node <= last:
        if may_write(node):
            return None
        node = node.next
    return place


def _sources(match: Match) -> list[Node]:
    declared = [*match.inputs, *match.stored]
    read = dict.fromkeys(source for node in match.nodes for source in node.all_input_nodes)
    return declared + [source for source in read if source not in match.nodes and source not in declared]


def _replace(match: Match, region: Region, place: Node) -> None:
    graph = place.graph
    with graph.inserting_before(place):
        call = graph.call_function(Fused(region, match), tuple(_sources(match)))
        results = [
            graph.call_function(operator.getitem, (call, index)) for index in range(len(match.outputs))
        ]
    for node, result in zip(match.outputs, results, strict=True):
        result.meta.update(node.meta)
        node.replace_all_uses_with(result, lambda user: user not in match.nodes)
    for node in sorted(match.nodes, reverse=True):
        graph.erase_node(node)
