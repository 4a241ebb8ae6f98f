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
from torch.fx import Graph, Node

from sparta_tune.backends.cpu import recycling_empty
from sparta_tune.families import Empty
from sparta_tune.graph.gradients import Gradients, saving_nothing
from sparta_tune.graph.nodes import as_function, example, may_write
from sparta_tune.graph.normalise import drop_unused
from sparta_tune.graph.region import Match, Pattern, Region
from sparta_tune.runtime.dispatch import Kernel
from sparta_tune.runtime.tensors import PLAIN
from sparta_tune.torch_internals import is_plain_fake, is_zero_tensor, may_autocast

_CPU = torch.device("cpu")

observers: list[Callable[["Fused", Sequence[Any]], None]] = []
"""Each is told of every call of a region, with its arguments."""


class Fused:
    """A region's place in one graph. Its arguments are the inputs, the stored tensors, and any others."""

    __name__ = "fused"

    def __init__(self, region: Region, match: Match) -> None:
        self.region, sources = region, _sources(match)
        self.unfused = as_function(match.nodes, sources, match.outputs)
        self._exact = as_function(match.nodes, sources, match.outputs, training=True)
        self._gradients = Gradients(match.outputs, sources)
        self.inputs = len(match.inputs)
        self.stored = slice(self.inputs, self.inputs + len(match.stored))

    def __call__(self, *arguments: Any) -> Sequence[Tensor]:
        for observer in observers:
            observer(self, arguments)
        outputs = None
        if kernel := self.choose(arguments):
            outputs = (self._run_for_autograd if is_grad_enabled() else self.run)(kernel, arguments)
        self.region.slot.last = None if outputs is None else kernel
        return self.unfused(*arguments) if outputs is None else outputs

    def _run_for_autograd(self, kernel: Kernel, arguments: Sequence[Any]) -> Any:
        with torch.no_grad():
            inputs = self.region.expendable(*arguments[: self.inputs])
            outputs = self.run(kernel, (*inputs, *arguments[self.inputs :]))
        return outputs and self._gradients.attach(outputs, arguments)

    def exactly(self, *arguments: Any) -> Sequence[Tensor]:
        """A call in full precision, which saves the same tensors for a backward pass as the usual one."""
        kernel, stored = self.choose(arguments), arguments[self.stored]
        if not kernel or (stored and self.region.packed(kernel, stored) is None):
            return self._exact(*arguments)
        with saving_nothing():
            outputs = self._exact(*arguments)
        return self._gradients.attach(outputs, arguments)

    def choose(self, arguments: Sequence[Any]) -> Kernel | None:
        """Meta tensors stand for those of a CPU."""
        slot, inputs = self.region.slot, arguments[: self.inputs]
        if not slot.active or may_autocast() or not all(map(is_plain, inputs)):
            return None
        found, first = self.region.sizes(*inputs), inputs[0]
        kernel = found and slot.select(*found, first.dtype, _CPU if first.is_meta else first.device, True)
        return kernel if kernel and not kernel.is_dense else None

    def run(
        self, kernel: Kernel, arguments: Sequence[Any], empty: Empty = recycling_empty, **recording: Any
    ) -> Sequence[Tensor] | None:
        """None where the stored tensors no longer suit the kernel."""
        packed = self.region.packed(kernel, stored) if (stored := arguments[self.stored]) else None
        if stored and packed is None:
            return None
        run = functools.partial(kernel.run, **recording)
        return self.region.launch(run, empty, packed, *arguments[: self.inputs])


def is_plain(x: Any) -> bool:
    return type(x) in PLAIN and not (x.is_neg() or is_zero_tensor(x))


@functools.cache
def patterns() -> list[Pattern]:
    names = [found.name for found in pkgutil.iter_modules([str(Path(__file__).parent)])]
    modules = [importlib.import_module(f"{__package__}.{name}") for name in names]
    return [pattern for module in modules for pattern in getattr(module, "PATTERNS", ())]


def replace_matches(graph: Graph, wanted: Sequence[Pattern], regions: dict[Hashable, Region]) -> list[Region]:
    """In place. Returns the graph's regions: one in `regions` keeps its winners, and a new one is added."""
    found = []
    for pattern in wanted:
        for match in pattern(graph):
            is_served = all(_is_served(node, match.region) for node in (*match.inputs, *match.stored))
            if is_served and (place := _place(match)):
                found.append(regions.setdefault(match.region.key, match.region))
                _replace(match, found[-1], place)
    drop_unused(graph)
    graph.lint()
    return found


def _is_served(node: Node, region: Region) -> bool:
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
