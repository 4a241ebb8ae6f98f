"""The regions around linear layers: as many steps as follow one another and keep each row to itself.

One of them spans a transformer's block, from attention's output projection to the next query, key and value.
"""

import itertools
import math
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.nn import functional

from sparta_tune.families import Empty
from sparta_tune.graph.nodes import (
    STORED,
    arguments,
    calls,
    example,
    is_contiguous,
    is_stored,
    is_tensor,
    layer_of,
    may_write,
    sizes,
)
from sparta_tune.graph.parts import Part, PartCall
from sparta_tune.graph.region import DTYPES, Match, Region
from sparta_tune.masks import Mask
from sparta_tune.ops import PRECISIONS, Params
from sparta_tune.ops.chain import ACTIVATIONS, MOST_TENSORS, Chain, Step, activation, norm, rotary, stacked
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.tensors import is_queued

_MOST_LAYERS, _WIDEST = 8, 1 << 14
_LARGEST_UNPRUNED = 1 << 23
"""Entries. A larger weight, such as a vocabulary's, is best left to torch."""
_MOST_ROWS_A_THREAD = 256
"""More rows are more of the same work, so they pose the same problem."""


class ChainRegion(Region):
    devices = ("cpu", "cuda")

    _parts: Sequence[Part | None] = ()

    def __init__(
        self, name: str, chain: Chain, members: Sequence[Linear | None], parts: Sequence[Part | None]
    ) -> None:
        """For each linear step, `members` has its layer if that is tuned, and `parts` what is left of it."""
        steps = [chain.steps[index] for index in chain.indices("linear")]
        masks = [
            part.mask()
            if part
            else layer.weight.mask
            if layer
            else _whole(step.width, chain.steps[step.sources[0]].width)
            for step, layer, part in zip(steps, members, parts, strict=True)
        ]
        super().__init__("chain", name, stacked(masks), list(filter(None, members)), chain.params)
        self.slot.precision = max((step.precision for step in steps), key=(None, *PRECISIONS).index)
        self._widths = [chain.steps[index].width for index in chain.indices("input")]
        layers = zip(members, parts, strict=True)
        self._readers: list[Linear | None] = []
        for step in chain.steps:
            layer, part = next(layers) if step.kind == "linear" else (None, None)
            self._readers += [layer] * step.has_weight + [None] * step.has_bias
            self._parts = (*self._parts, *[part] * (step.has_weight + step.has_bias))

    @property
    def key(self) -> Hashable:
        return super().key, self._parts if any(self._parts) else ()

    def sizes(self, *inputs: Tensor) -> tuple[Params, int] | None:
        leading = inputs[0].shape[:-1]
        for x, width in zip(inputs, self._widths, strict=True):
            if x.shape != (*leading, width):
                return None
        rows = leading.numel()
        if not is_queued(inputs[0]):
            rows = min(rows, _MOST_ROWS_A_THREAD * torch.get_num_threads())
        return (self.settings, rows) if rows else None  # type: ignore[return-value]

    def values(self, *stored: Tensor) -> Tensor | None:
        found = []
        for tensor, layer, part in itertools.zip_longest(stored, self._readers, self._parts):
            if part:
                own = part.values(tensor) if layer or tensor.dim() > 1 else part.bias(tensor)
            else:
                own = layer.weight.kept(tensor) if layer else tensor.detach().reshape(-1)
            if own is None:
                return None
            found.append(own)
        return torch.cat(found)

    def smoothing(self) -> Tensor | None:
        chain, readers, parts = Chain.of(self.settings), itertools.zip_longest(self._readers, self._parts), []
        for step in chain.steps:
            (layer, part), *_ = *itertools.islice(readers, step.has_weight + step.has_bias), (None, None)
            if step.kind == "linear":
                own, width = layer.weight.smoothing if layer else None, chain.steps[step.sources[0]].width
                own = own[torch.from_numpy(part.kept[1])] if part and own is not None else own
                parts.append(torch.ones(width, dtype=torch.float32, device="cpu") if own is None else own)
        return torch.cat(parts)

    def launch(self, run: Callable[..., Any], empty: Empty, packed: Any, *inputs: Tensor) -> Sequence[Tensor]:
        outputs: Sequence[Tensor] = run(empty, packed, *map(Tensor.contiguous, inputs))
        return outputs

    def resized(self, rows: int, *inputs: Tensor) -> Sequence[Tensor]:
        matrices = [x.reshape(-1, x.shape[-1]) for x in inputs]
        return [x[torch.arange(rows, device=x.device) % len(x)] for x in matrices]


def _whole(outs: int, ins: int) -> Mask:
    return Mask(np.ones((outs, ins), dtype=bool))


def _part_of(node: Node) -> Part | None:
    return node.target.part if isinstance(node.target, PartCall) else None


def parse(node: Node) -> tuple[Step, Sequence[Any], list[Any]] | None:
    """The step that a node would be, the nodes that it reads, and its stored tensors."""
    if not is_tensor(node) or example(node).dtype not in DTYPES or not sizes(node):
        return None
    width, part = sizes(node)[-1], _part_of(node)
    layer = part.layer if part else layer_of(node)
    if layer and not layer.weight.is_packed:
        return None
    if part or isinstance(layer, Linear) or calls(node, functional.linear):
        x, weight, bias = arguments(node, "input weight bias", bias=None) or (None, None, None)
        if not (is_stored(weight) and is_tensor(x) and sizes(x)):
            return None
        shape = layer.weight.mask.shape if layer else sizes(weight)
        if not part and (
            shape != (width, sizes(x)[-1]) or not (layer or width * shape[1] <= _LARGEST_UNPRUNED)
        ):
            return None
        step, sources = Step("linear", width, precision=layer.slot.precision if layer else None), [x]
    elif calls(node, norm):
        x, weight, bias, eps, centred = node.args
        step, sources = Step("layer_norm" if centred else "rms_norm", width, number=eps), [x]  # type: ignore[arg-type]
    elif calls(node, rotary):
        return _checked(node, Step("rotary", width), node.args, [])
    elif calls(node, activation):
        return _checked(node, Step(str(node.args[1]), width), node.args[:1], [])
    elif calls(node, operator.add) or calls(node, operator.mul):
        return _arithmetic(node, width)
    else:
        return None
    vectors = [bias] if step.kind == "linear" else [weight, bias]
    if not part and not all(
        vector is None or (is_stored(vector) and sizes(vector) == (width,)) for vector in vectors
    ):
        return None
    step = step._replace(has_weight=weight is not None, has_bias=bias is not None)
    return _checked(node, step, sources, [tensor for tensor in (weight, bias) if tensor is not None])


def _arithmetic(node: Node, width: int) -> Any:
    is_sum = node.target is operator.add
    if all(is_tensor(source) and sizes(source) == sizes(node) for source in node.args):
        return _checked(node, Step("add" if is_sum else "mul", width), node.args, [])
    x: Any
    other: Any
    for x, other in (node.args, node.args[::-1]):
        if is_tensor(x) and sizes(x) == sizes(node):
            if is_stored(other) and sizes(other) == (width,):
                return _checked(node, Step("affine", width, (), not is_sum, is_sum, 1.0), [x], [other])
            if not is_sum and isinstance(other, int | float) and math.isfinite(other):
                return _checked(node, Step("affine", width, number=float(other)), [x], [])
    return None


def _checked(node: Node, step: Step, sources: Sequence[Any], stored: list[Any]) -> Any:
    alike = all(example(part).dtype is example(node).dtype for part in (*sources, *stored))
    fits = all(0 < sizes(part)[-1] <= _WIDEST for part in (node, *sources))
    return (step, sources, stored) if alike and fits and not _shows_strides(node) else None


def _shows_strides(node: Node) -> bool:
    """Whether anything could tell that a value is contiguous, where torch lays it out otherwise."""
    if is_contiguous(node):
        return False
    return not all(
        calls(user, norm)
        or calls(user, functional.linear)
        or isinstance(layer_of(user), Linear)
        or (user.target in (operator.add, operator.mul, activation) and not _shows_strides(user))
        for user in node.users
    )


def _grow(first: Node) -> dict[Node, Any]:
    """From `first` on, each step that reads the chain's values or inputs, and else only earlier values."""
    members: dict[Node, Any] = {}
    inputs: set[Node] = set()
    node, layers = first, 0
    while node.op != "output" and not may_write(node):
        if (found := parse(node)) and sizes(node)[:-1] == sizes(first)[:-1]:
            step, sources, _ = found
            is_linear = step.kind == "linear"
            follows = any(source in members or (is_linear and source in inputs) for source in sources)
            outside = [source for source in sources if source not in members]
            if (follows or node is first) and all(source < first for source in outside):
                if (layers := layers + is_linear) > _MOST_LAYERS:
                    break
                members[node] = found
                inputs.update(outside)
        node = node.next
    return members


def _with_activation(first: Node) -> dict[Node, Any]:
    """What a GPU's kernels fuse: a layer, and the activation that alone reads it."""
    members: dict[Node, Any] = {node: parse(node) for node in (first, *first.users)}
    kinds = [found and found[0].kind for found in members.values()]
    return members if len(kinds) == 2 and kinds[0] == "linear" and kinds[1] in ACTIVATIONS else {}


def _match(members: dict[Node, Any], least: int) -> Match | None:
    inputs = list(dict.fromkeys(s for _, sources, _ in members.values() for s in sources if s not in members))
    outputs = [node for node in members if any(user not in members for user in node.users)]
    linear = [node for node, (step, _, _) in members.items() if step.kind == "linear"]
    parts = [_part_of(node) for node in linear]
    layers: list[Any] = [
        part.layer if part else layer_of(node) for node, part in zip(linear, parts, strict=True)
    ]
    if (
        len(members) < least
        or not any([*layers, *parts])
        or not outputs
        or len(inputs) + len(outputs) > MOST_TENSORS
    ):
        return None
    index = {node: position for position, node in enumerate([*inputs, *members])}
    steps = [Step("input", sizes(node)[-1]) for node in inputs]
    steps += [
        step._replace(sources=tuple(index[s] for s in sources)) for step, sources, _ in members.values()
    ]
    chain = Chain(tuple(steps), tuple(index[node] for node in outputs))
    first, last = (
        members[node][2][0].meta[STORED].removesuffix(".weight") for node in (linear[0], linear[-1])
    )
    region = ChainRegion(first if first == last else f"{first} to {last}", chain, layers, parts)
    return Match(
        region, list(members), inputs, [t for _, _, stored in members.values() for t in stored], outputs
    )


def chains(graph: Graph, is_packed: bool = False, least: int = 2) -> Iterator[Match]:
    """Of `least` steps. Between packed tokens even one layer is a chain, to have a place in the plan."""
    taken: set[Node] = set()
    never_first = ("rotary",) if is_packed else ("add", "mul", "affine")
    for node in list(graph.nodes):
        if node not in taken and (found := parse(node)) and found[0].kind not in never_first:
            members = _with_activation(node) if is_queued(example(node)) else _grow(node)
            if match := _match(members, 1 if is_packed else least):
                taken.update(members)
                yield match


PATTERNS = [chains]
