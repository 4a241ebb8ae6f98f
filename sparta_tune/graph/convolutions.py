"""The regions around convolutions: each with its batch norm, addition, activation and pooling, and the next.

One of them spans a residual block. Kernels like planar images best, so one that goes only from region
to region is planar even in a channels-last model.
"""

import operator
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch.fx import Graph, Node
from torch.nn import functional

from sparta_tune.graph.conv_region import ConvRegion, Reader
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
    name_of,
    sizes,
)
from sparta_tune.graph.region import DTYPES, Match
from sparta_tune.nn.conv import geometry
from sparta_tune.ops.chain import activation
from sparta_tune.ops.conv_chain import Stage, Stages, layout
from sparta_tune.runtime.conv import Conv2d

_MOST_STAGES = 4
_LARGEST_UNPRUNED = 1 << 20
"""Entries. Torch's own kernel gains more on a larger weight than fusion would."""
_LEAST_INTERLEAVED = 8
"""Channels. The kernel transposes whole vectors of them, so torch makes a narrower image planar first."""
_CHANNELS_LAST = (0, 2, 3, 1)
_INNER = "sparta_tune_inner"
"""In the `meta` of a region's result that only regions read."""


@dataclass
class _Link:
    """The nodes of one stage."""

    stage: Stage
    nodes: list[Node]
    stored: list[Any]
    """Its weight, and then what `Reader.has` tells of, or None."""
    eps: float = 0.0
    sum: Node | None = None

    @property
    def reader(self) -> Node | None:
        """The only node that reads the stage's result so far."""
        users = list(self.nodes[-1].users)
        return users[0] if len(users) == 1 and is_tensor(users[0]) else None


def _are_constant(*settings: Any) -> bool:
    return all(
        isinstance(part, int | str)
        for own in settings
        for part in (own if isinstance(own, tuple | list) else [own])
    )


def _convolution(node: Any) -> _Link | None:
    layer = layer_of(node)
    if not (isinstance(layer, Conv2d) or name_of(node) in ("conv1d", "conv2d")):
        return None
    names = "input weight bias stride padding dilation groups"
    found = arguments(node, names, bias=None, stride=1, padding=0, dilation=1, groups=1)
    if not (found and node.args) or not (is_stored(found[1]) and _are_constant(*found[3:])):
        return None
    (x, weight, bias), shape = found[:3], sizes(found[1])
    window, uneven = (layer.window, ()) if isinstance(layer, Conv2d) else geometry(shape, *found[3:])
    fits = shape == layer.weight.shape if layer else 0 < np.prod(shape) <= _LARGEST_UNPRUNED
    if uneven or window.groups > 1 or not fits or len(sizes(x)) != len(shape):
        return None
    if not (bias is None or (is_stored(bias) and sizes(bias) == shape[:1])):
        return None
    dtypes = {example(part).dtype for part in (x, weight, bias, node) if part is not None}
    link = _Link(Stage(shape[1], shape[0], window), [node], [weight, bias, *[None] * 4])
    return link if len(dtypes) == 1 and dtypes <= set(DTYPES) else None


def _batch_norm(link: _Link, node: Node) -> bool:
    names = "input running_mean running_var weight bias training momentum eps"
    found = arguments(node, names, weight=None, bias=None, training=False, momentum=0.1, eps=1e-5)
    if not (
        calls(node, functional.batch_norm) and found and found[5] is False and isinstance(found[7], float)
    ):
        return False
    vectors = [*found[1:3], *filter(None, found[3:5])]
    if not all(is_stored(vector) and sizes(vector) == (link.stage.outs,) for vector in vectors):
        return False
    link.stored[2:], link.eps = found[1:5], found[7]
    return True


def _addition(link: _Link, node: Node) -> bool:
    others = [operand for operand in node.args if operand is not link.nodes[-1]]
    if not (calls(node, operator.add) and len(others) == 1 and is_tensor(others[0])):
        return False
    if len({(sizes(part), example(part).dtype) for part in (*others, link.nodes[-1])}) > 1:
        return False
    link.sum = node
    return True


def _activation(link: _Link, node: Node) -> bool:
    if calls(node, activation):
        link.stage = replace(link.stage, activation=str(node.args[1]))
        return True
    bounds = arguments(node, "input min_val max_val inplace", min_val=-1.0, max_val=1.0, inplace=False)
    if not (
        calls(node, functional.relu6)
        or (calls(node, functional.hardtanh) and bounds and bounds[1:3] == [0, 6])
    ):
        return False
    # Nothing else sees the value, so it need not be overwritten.
    node.target, node.args, node.kwargs = functional.relu6, (link.nodes[-1],), {}
    link.stage = replace(link.stage, activation="relu6")
    return True


def _pooling(link: _Link, node: Node) -> bool:
    names = "input kernel_size stride padding dilation ceil_mode return_indices"
    found = arguments(node, names, stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False)
    axes = len(sizes(node)) - 2
    if name_of(node) != f"max_pool{axes}d" or link.sum or not found or found[5] is not False:
        return False
    taps, stride, padding, dilation = found[1], found[2] or found[1], *found[3:5]
    if not _are_constant(taps, stride, padding, dilation):
        return False
    taps = [taps] if isinstance(taps, int) else taps
    shape = (1, 1, taps[0], taps[-1])[: 2 + axes]
    link.stage = replace(link.stage, pool=geometry(shape, stride, padding, dilation, 1)[0])
    return True


def _grow(link: _Link | None, taken: set[Node]) -> list[_Link]:
    links: list[_Link] = []
    while link and len(links) < _MOST_STAGES:
        links.append(link)
        for step in (_batch_norm, _addition, _activation, _pooling):
            node = link.reader
            if node and node not in taken and _is_calm(links[0].nodes[0], node) and step(link, node):
                link.nodes.append(node)
        node = None if link.sum else link.reader
        link = _convolution(node) if node and _is_calm(links[0].nodes[0], node) else None
    return links


def _is_calm(node: Node, end: Node) -> bool:
    while node is not end and not may_write(node):
        node = node.next
    return node is end


def _is_last(node: Node) -> bool:
    return len(sizes(node)) == 4 and not is_contiguous(node) and is_contiguous(node, _CHANNELS_LAST)


def _match(links: list[_Link], is_planar: bool) -> Match:
    """Earlier matches may have replaced the nodes that this one reads, so those are looked up now."""
    nodes, last = [node for link in links for node in link.nodes], links[-1]
    inputs: list[Any] = [nodes[0].args[0]]
    inputs += [operand for operand in last.sum.args if operand not in nodes] if last.sum else []
    last_in, last_out = (
        _is_last(node) and not (is_planar or _INNER in node.meta) for node in (inputs[0], nodes[-1])
    )
    last_in = last_in and links[0].stage.ins >= _LEAST_INTERLEAVED
    if last_out:  # Unfused, the nodes might hand a planar input's layout on.
        output = nodes[-1]
        with output.graph.inserting_after(output):
            nodes.append(output.graph.call_method("contiguous", (output,), {"memory_format": layout(True)}))
        nodes[-1].meta.update(output.meta)
        output.replace_all_uses_with(nodes[-1], lambda user: user is not nodes[-1])
    # One stage would still be reading its input, which may be the residual too.
    overwrites = any(
        _INNER in added.meta and set(added.users) <= {last.sum, nodes[0] if len(links) > 1 else None}
        for added in inputs[1:]
    )
    names = [link.stored[0].meta[STORED].removesuffix(".weight") for link in (links[0], last)]
    region = ConvRegion(
        " to ".join(dict.fromkeys(names)),
        Stages(tuple(link.stage for link in links), last.sum is not None, last_in, last_out),
        [layer_of(link.nodes[0]) for link in links],  # type: ignore[misc]
        [Reader(tuple(tensor is not None for tensor in link.stored[1:]), link.eps) for link in links],
        overwrites,
    )
    stored = [tensor for link in links for tensor in link.stored if tensor is not None]
    return Match(region, nodes, inputs, stored, nodes[-1:])


def convolutions(graph: Graph, least: int = 2, is_planar: bool = False) -> Iterator[Match]:
    """Of `least` nodes. With `is_planar`, no region takes or gives an image with its channels last."""
    if not any(isinstance(layer_of(node), Conv2d) for node in graph.nodes):
        return
    chains: list[list[_Link]] = []
    taken: set[Node] = set()
    for node in graph.nodes:
        if node not in taken and (links := _grow(_convolution(node), taken)):
            nodes = [part for link in links for part in link.nodes]
            if len(nodes) >= least and (is_contiguous(nodes[-1]) or _is_last(nodes[-1])):
                chains.append(links)
                taken.update(nodes)
    for links in chains:
        if taken.issuperset((output := links[-1].nodes[-1]).users):
            output.meta[_INNER] = True
    yield from (_match(links, is_planar) for links in chains)


PATTERNS = [convolutions]
