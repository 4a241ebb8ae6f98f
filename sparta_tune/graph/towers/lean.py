"""A tower's trimmed values as a graph on packed tokens."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.fx import Graph, Node

from sparta_tune.graph.nodes import arguments, example, sizes
from sparta_tune.graph.parts import Part, PartCall, linear_of
from sparta_tune.graph.region import Match
from sparta_tune.graph.towers.finding import Value
from sparta_tune.graph.towers.layout import Sight
from sparta_tune.graph.towers.packed_attention import AttentionCall, PackedAttention
from sparta_tune.ops.chain import rotary

_ROWS = {False: 7, True: 3}
"""Of the examples, which only need to tell picked values from the others."""


class Lean:
    """Its graph takes the packed `inputs`, the picked rows, the `sights`' operands, and `stored`."""

    def __init__(self, values: Sequence[Value], outputs: Sequence[Value], like: Node) -> None:
        self.graph, self._like = Graph(), example(like)
        self.inputs = [value.node for value in values if value.kind == "input"]
        blocks = [value.block for value in values if value.block]
        self.masks = list(dict.fromkeys(block.mask for block in blocks if block.mask))
        self.sights = list(dict.fromkeys(self._sight(value) for value in values if value.block))
        self._nodes = {
            (value, False): self._described(self.graph.placeholder(f"tokens_{number}"), value, False)
            for number, value in enumerate(value for value in values if value.kind == "input")
        }
        self._picks = self.graph.placeholder("picks")
        self._operands = [
            self.graph.placeholder(f"operand_{number}") for number in range(2 * len(self.sights))
        ]
        for node in self._operands:
            node.meta["example_value"] = self._like.new_empty(())
        self.stored: dict[Node, Node] = {}
        self._last_placeholder = self._operands[-1] if self._operands else self._picks
        for value in values:
            if value.kind != "input" and not value.is_picked:
                self._nodes[value, False] = self._emit(value)
        # Torch picks the rows, so that comes all at once, between two plans.
        picked = [value for value in values if value.is_picked]
        for source in (source for value in picked for source in value.sources[: 1 if value.block else None]):
            if not source.is_picked:
                self._read(source, True)
        for value in picked:
            self._nodes[value, True] = self._emit(value)
        self.graph.output(tuple(self._nodes[value, value.is_picked] for value in outputs))

    def _described(self, node: Node, value: Value, is_picked: bool) -> Node:
        node.meta["example_value"] = self._like.new_empty(_ROWS[is_picked], value.width)
        return node

    def _read(self, value: Value, is_picked: bool) -> Node:
        if (value, is_picked) not in self._nodes:
            node = self.graph.call_function(torch.index_select, (self._nodes[value, False], 0, self._picks))
            self._nodes[value, True] = self._described(node, value, True)
        return self._nodes[value, is_picked]

    def _outside(self, node: Node) -> Node:
        if node not in self.stored:
            with self.graph.inserting_after(self._last_placeholder):
                self._last_placeholder = self.stored[node] = self.graph.placeholder(
                    f"stored_{len(self.stored)}"
                )
            self.stored[node].meta.update(node.meta)
        return self.stored[node]

    def _emit(self, value: Value) -> Node:
        sources = [
            self._read(source, value.is_picked and not (value.block and number))
            for number, source in enumerate(value.sources)
        ]
        call, bias = self.graph.call_function, _bias(value) if value.kind in ("linear", "bias") else None
        if value.kind == "pick":
            return sources[0]
        if value.kind == "bias":
            node = (
                call(operator.add, (*sources, self._outside(bias)))
                if bias
                else call(operator.mul, (*sources, 1.0))
            )
        elif value.kind == "rotary":
            node = call(rotary, tuple(sources))
        elif value.block:
            first = 2 * self.sights.index(self._sight(value))
            node = call(AttentionCall(_region(value)), (*sources, *self._operands[first : first + 2]))
        elif value.kind == "linear" and not (value.channels.all() and value.columns is None):
            node = call(
                PartCall(_part(value)),
                (*sources, self._outside(weight_of(value)), bias and self._outside(bias)),
            )
        else:
            own = dict(zip(value.reads, sources, strict=True))
            node = self.graph.node_copy(value.node, lambda source: own.get(source) or self._outside(source))
        return self._described(node, value, value.is_picked)

    def _sight(self, value: Value) -> Sight:
        assert value.block
        form, mask = value.block.region.settings, value.block.mask
        has_heads = mask and len(sizes(mask)) > 2 and sizes(mask)[-3] > 1
        heads = tuple(np.flatnonzero(_heads(value)).tolist()) if has_heads else ()
        return Sight(self.masks.index(mask) if mask else None, form.fill, form.causal, value.is_picked, heads)


def weight_of(value: Value) -> Any:
    return arguments(value.node, "input weight bias", bias=None)[1]  # type: ignore[index]


def _bias(value: Value) -> Any:
    return arguments(value.node, "input weight bias", bias=None)[2]  # type: ignore[index]


def _part(value: Value) -> Part:
    columns = np.ones(value.sources[0].width, bool) if value.columns is None else value.columns
    return Part(linear_of(value.node), (value.channels.tobytes(), columns.tobytes()))


def _heads(value: Value) -> np.ndarray:
    assert value.block
    return np.asarray(value.channels.reshape(value.block.region.settings.head_sizes[0], -1).any(1))


def _region(value: Value) -> PackedAttention:
    assert value.block
    whole, (q, k, _) = value.block.region, value.sources
    form = whole.settings
    _, _, dim, value_dim = form.head_sizes
    form = form._replace(
        head_sizes=(q.width // dim, k.width // dim, dim, value_dim), fill=None, transposed=False
    )
    form = form._replace(causal=form.causal and not value.is_picked, copies=False)
    return PackedAttention(whole.name, form, whole.slot.precision)


def attentions(graph: Graph) -> Iterator[Match]:
    for node in list(graph.nodes):
        if isinstance(node.target, AttentionCall):
            yield Match(node.target.region, [node], node.args, [], [node])
