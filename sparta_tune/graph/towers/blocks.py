"""A block: attention with all that splits tokens into heads before it, and joins the heads after it.

What a series of views does is learnt by running it on numbered entries, so it may be written in any way.
"""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from sparta_tune.graph import attention
from sparta_tune.graph.attention import AttentionRegion
from sparta_tune.graph.nodes import VIEWS, arguments, calls, example, is_tensor, name_of, sizes
from sparta_tune.torch_internals import is_same_size, size_at

_PROBES = (2, 3), (5, 4)
"""The batches and lengths at which views are run, where the graph leaves them open."""


class Heads(NamedTuple):
    """The queries, the keys or the values."""

    source: Node
    """Tokens."""
    channels: np.ndarray
    """Whether each of the source's is used. They come in order, head by head."""
    angles: tuple[Node, ...]
    """The cosines and sines of a rotary embedding, if there is one."""


@dataclass(frozen=True)
class Block:
    region: AttentionRegion
    heads: Sequence[Heads]
    mask: Node | None
    nodes: set[Node]
    last: Node
    """The joined heads, which are tokens again."""


def is_tokens(node: Any, like: Node, broadcasts: bool = False) -> bool:
    """Whether its shape is `(batch, length, width)` in every call, with the first two of `like`."""
    if not is_tensor(node) or example(node).dim() != 3:
        return False
    (batch, length, _), wanted = example(node).shape, example(like).shape
    has_batch = is_same_size(batch, wanted[0]) or (broadcasts and is_same_size(batch, 1))
    return has_batch and is_same_size(length, wanted[1])


def block_at(node: Node) -> Block | None:
    match = attention.match_at(node)
    if not match or len(sizes(node)) != 4 or not isinstance(region := match.region, AttentionRegion):
        return None
    after = _joining(node)
    if not after or not _joins(node, after):
        return None
    nodes, heads = {*match.nodes, *after}, []
    for given, role in zip(match.inputs, "qkv", strict=False):
        rotated, angles = _rotation(given, after[-1]) if role != "v" else ([], ())
        views = _views_before(rotated[-1].args[0] if rotated else given, after[-1])
        source = views[0].args[0] if views else None
        channels = _channels(source, views, role == "k" and region.settings.transposed) if views else None
        if channels is None or (rotated and role == "k" and region.settings.transposed):
            return None
        nodes.update(rotated, views)
        heads.append(Heads(source, channels, angles))  # type: ignore[arg-type]
    if any(user not in nodes for own in nodes - {after[-1]} for user in own.users):
        return None
    return Block(region, heads, match.inputs[3] if match.inputs[3:] else None, nodes, after[-1])


def _is_view(node: Any) -> bool:
    return name_of(node) in VIEWS and not any(map(is_tensor, node.all_input_nodes[1:]))


def _joining(node: Node) -> list[Node]:
    """The views after attention, up to the last that has three axes."""
    found = [node]
    while len(found[-1].users) == 1 and _is_view(user := next(iter(found[-1].users))) and is_tensor(user):
        found.append(user)
    while found and len(sizes(found[-1])) != 3:
        found.pop()
    return found[1:]


def _views_before(node: Any, like: Node) -> list[Node]:
    """In order, from the earliest tokens that they are views of."""
    found = []
    while _is_view(node):
        found.append(node)
        node = node.args[0]
    while found and not is_tokens(found[-1].args[0], like):
        found.pop()
    return found[::-1]


def _probed(source: Node, views: Sequence[Node], probe: tuple[int, int], axis: int) -> tuple[Tensor, Tensor]:
    """Numbered entries for `source`, whose `axis` is the length, and what the views make of them."""
    shape = example(source).shape
    chosen = (shape[0], probe[0]), (shape[axis], probe[1])

    def concrete(value: Any) -> Any:
        return torch.Size(map(concrete, value)) if isinstance(value, torch.Size) else size_at(value, chosen)

    value: Any = torch.arange(concrete(shape).numel(), device="cpu").view(concrete(shape))
    first = value
    for view in views:
        args, kwargs = torch.fx.map_arg((view.args[1:], view.kwargs), lambda size: concrete(example(size)))
        if isinstance(value, Tensor) and name_of(view) == "view":
            value = value.contiguous()
        function = getattr(Tensor, view.target) if isinstance(view.target, str) else view.target
        value = function(value, *args, **kwargs)
    return first, value


def _joins(node: Node, views: Sequence[Node]) -> bool:
    try:
        found = [_probed(node, views, probe, 2) for probe in _PROBES]
    except (RuntimeError, IndexError):
        return False
    return all(torch.equal(heads.transpose(1, 2).flatten(2), tokens) for heads, tokens in found)


def _channels(source: Any, views: Sequence[Node], transposed: bool) -> np.ndarray | None:
    try:
        probed = [_probed(source, views, probe, 1) for probe in _PROBES]
    except (RuntimeError, IndexError):
        return None
    found = [
        (tokens, (heads.mT if transposed else heads).transpose(1, 2).flatten(2)) for tokens, heads in probed
    ]
    used = np.isin(np.arange(sizes(source)[-1]), found[0][1][0, 0].numpy())
    return (
        used if all(torch.equal(tokens[..., torch.from_numpy(used)], own) for tokens, own in found) else None
    )


def _rotation(node: Any, like: Node) -> tuple[list[Node], tuple[Node, ...]]:
    """For `x * cos + cat((-x[..., h:], x[..., :h]), -1) * sin`: its nodes, `x * cos` last, and the angles."""
    if not (calls(node, operator.add) and all(calls(term, operator.mul) for term in node.args)):
        return [], ()
    (x, cos), (turned, sin) = (term.args for term in node.args)
    joined = arguments(turned, "tensors dim") if name_of(turned) == "cat" else None
    if not joined or joined[1] not in (-1, 3) or len(joined[0]) != 2 or name_of(joined[0][0]) != "neg":
        return [], ()
    (negated, low), width = joined[0], sizes(x)[-1]
    halves = [(negated.args[0], slice(width // 2, None)), (low, slice(width // 2))]
    if width % 2 or not all(
        calls(half, operator.getitem) and half.args == (x, (..., own)) for half, own in halves
    ):
        return [], ()
    angles = tuple(own.args[0] for own in (cos, sin) if name_of(own) == "unsqueeze" and own.args[1:] == (1,))
    fit = [is_tokens(own, like, broadcasts=True) and sizes(own)[-1] == width for own in angles]
    if fit != [True, True] or any(example(own).dtype is not example(x).dtype for own in angles):
        return [], ()
    return [node, node.args[1], turned, negated, negated.args[0], low, node.args[0]], angles
