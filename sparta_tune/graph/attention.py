"""Attention between its projections: torch's own function, or its steps written out.

Scaling, copying and repeating the heads just before it are part of the region, since the kernel needs none.
"""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Graph, Node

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
    name_of,
    sizes,
)
from sparta_tune.graph.region import DTYPES, Match, Region
from sparta_tune.masks import Mask
from sparta_tune.ops import Params
from sparta_tune.ops.dense_attention import mask_params
from sparta_tune.torch_internals import fixed_by

_LEAST_FILL = 1e8
"""Scores that are overwritten by at most minus this get no weight, unless all of their query's are."""
_PRODUCTS = ("matmul", "bmm")
_HEAD_SIZES = "heads", "kv_heads", "dim", "value_dim"


class Form(NamedTuple):
    head_sizes: tuple[int, ...]
    scale: float
    causal: bool
    zeros: bool
    """What a query that keeps no key gives, or else NaN."""
    fill: float | None
    """What replaces a score where the mask is true, if that is how the mask applies."""
    transposed: bool
    """Whether the keys come as `(..., dim, keys)`."""
    copies: bool
    """Whether the result must be contiguous, which the kernel's is not."""


class AttentionRegion(Region):
    settings: Form

    def __init__(self, name: str, form: Form, precision: str | None) -> None:
        super().__init__("dense_attention", name, Mask(np.ones((1, 1), dtype=bool)), (), form)
        self.slot.precision, self._fixed = precision, tuple(zip(_HEAD_SIZES, form.head_sizes, strict=True))

    def _operands(self, q: Tensor, k: Tensor, v: Tensor, mask: Any = None) -> tuple[Any, ...]:
        k = k.mT if self.settings.transposed else k
        if q.dim() == 4:
            return q, k, v, mask
        return tuple(t[:, None] if t is not None and t.dim() == 3 else t for t in (q, k, v, mask))

    def sizes(self, *inputs: Tensor) -> tuple[Params, int] | None:
        q, k, v, mask = self._operands(*inputs)
        (heads, kv_heads, dim, value_dim), (rows, _, queries, _), keys = self.settings[0], q.shape, k.shape[2]
        shapes = (rows, heads, queries, dim), (rows, kv_heads, keys, dim), (rows, kv_heads, keys, value_dim)
        if (q.shape, k.shape, v.shape) != shapes or not rows * queries * keys:
            return None
        if mask is not None:
            whole = keys, queries, heads, rows
            if any(own not in (1, size) for own, size in zip(reversed(mask.shape), whole, strict=False)):
                return None
        own = ("queries", queries), ("keys", keys), *mask_params(mask)
        return (*self._fixed, *own, ("causal", self.settings.causal)), rows

    def launch(self, run: Callable[..., Any], empty: Empty, packed: Any, *inputs: Tensor) -> Sequence[Tensor]:
        form, (q, k, v, mask) = self.settings, self._operands(*inputs)
        if form.fill == -math.inf:
            mask = ~mask
        elif form.fill is not None:  # any score that is added to it is lost, as if it were overwritten
            mask = mask.float().mul_(torch.finfo(torch.float32).min)
        out = run(empty, q, k, v, mask, form.scale, form.causal, form.zeros)
        out = out.transpose(1, 2) if inputs[0].dim() == 4 else out.squeeze(2)
        return (out.contiguous() if form.copies else out,)


class _Parts:
    """Walks back from the result, and takes each node that only the region reads."""

    def __init__(self, last: Node) -> None:
        self.nodes, self.scale, self.transposed = [last], 1.0, False
        self._scalars: list[tuple[Any, bool]] = []

    def takes(self, node: Any, *names: str) -> bool:
        if found := name_of(node) in names and is_tensor(node) and _is_read_once(node):
            self.nodes.append(node)
        return found

    def scale_by(self, factor: Any, divides: bool = False) -> None:
        self._scalars.append((example(factor), divides))

    def total_scale(self, q: Node) -> float | None:
        """None unless each factor is known from the head size, which the region holds calls to."""
        total = 1.0
        for scalar, divides in self._scalars:
            if (factor := fixed_by(scalar, example(q).shape[-1])) is None or (divides and not factor):
                return None
            total *= 1 / factor if divides else factor
        return total

    def unscaled(self, node: Any) -> Any:
        while name_of(node) in ("mul", "div", "truediv") and len(node.args) == 2 and not node.kwargs:
            source, factor = (
                node.args if is_tensor(node.args[0]) or name_of(node) != "mul" else node.args[::-1]
            )
            if is_tensor(factor) or not self.takes(node, name_of(node)):
                break
            self.scale_by(factor, name_of(node) != "mul")
            node = source
        return node

    def uncast(self, node: Any) -> Any:
        """Through a change between float dtypes: the kernel's softmax is in float32."""
        is_float = name_of(node) and all(
            is_tensor(n) and example(n).dtype in DTYPES for n in (node, *node.args[:1])
        )
        return node.args[0] if is_float and self.takes(node, "to", "float", "type_as", "type") else node

    def heads(self, node: Any, role: str) -> Any:
        """The tensor that the queries, the keys or the values are made from."""
        while True:
            node = node if role == "v" else self.unscaled(node)
            if role == "k" and _is_transposition(node) and self.takes(node, "transpose"):
                self.transposed = not self.transposed
            elif role != "q" and (repeats := _repeats(node)):
                self.nodes += repeats
                node = repeats[-1]
            elif not self.takes(node, "contiguous"):
                return node
            node = node.args[0]


def _is_read_once(node: Node) -> bool:
    """One tensor may be both the keys and the values."""
    reads = [given for user in node.users for given in (*user.args, *user.kwargs.values()) if given is node]
    return len(node.users) == len(reads) == 1


def _is_transposition(node: Any) -> bool:
    if name_of(node) != "transpose" or not all(isinstance(axis, int) for axis in node.args[1:]):
        return False
    rank = len(sizes(node))
    return {axis % rank for axis in node.args[1:]} == {rank - 2, rank - 1}


def _repeats(node: Any) -> list[Node]:
    """The nodes, from the last, that repeat each of the grouped heads for its queries."""
    found = [node]
    if name_of(node) == "repeat_interleave":
        given = arguments(node, "input repeats dim")
        is_repeat = given is not None and isinstance(given[1], int) and given[2] in (1, -3)
    else:
        for _ in range(2):
            found.append(found[-1].args[0] if name_of(found[-1]) and found[-1].args else None)
        whole, (_, expanded, widened) = slice(None), found
        is_widened = (name_of(widened), widened.args[1:]) if name_of(widened) else None
        is_repeat = (name_of(node), name_of(expanded)) == ("reshape", "expand") and is_widened in [
            ("unsqueeze", (2,)),
            ("getitem", ((whole, whole, None),)),
            ("getitem", ((whole, whole, None, whole, whole),)),
        ]
    if not is_repeat or any(len(part.users) > 1 for part in found):
        return []
    before, after = sizes(found[-1].args[0]), sizes(node)
    if len(found) > 1 and sizes(found[1])[:2] != before[:2]:
        return []
    return (
        found if len(before) == len(after) == 4 and (before[0], *before[2:]) == (after[0], *after[2:]) else []
    )


def _function(node: Node, parts: _Parts) -> tuple[list[Any], bool, bool, None] | None:
    """The queries, keys, values and mask, and then `causal`, `zeros` and `fill`."""
    names = "query key value attn_mask dropout_p is_causal scale enable_gqa"
    found = arguments(
        node, names, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False
    )
    if not found:
        return None
    q, k, v, mask, dropout, causal, scale, _ = found
    if dropout != 0 or not isinstance(causal, bool) or (causal and mask is not None):
        return None
    parts.scale_by(sizes(q)[-1] ** -0.5 if scale is None and sizes(q)[-1] else scale)
    return [q, k, v, mask], causal, True, None


def _written_out(node: Node, parts: _Parts) -> tuple[list[Any], bool, bool, float | None] | None:
    if (
        len(node.args) != 2
        or node.kwargs
        or not parts.takes(softmax := parts.uncast(node.args[0]), "softmax")
    ):
        return None
    found = arguments(softmax, "input dim _stacklevel dtype", _stacklevel=3, dtype=None)
    if not found or found[1] not in (-1, len(sizes(softmax)) - 1) or example(softmax).dtype not in DTYPES:
        return None
    scores, mask, fill = parts.uncast(found[0]), None, None
    if calls(scores, operator.add) and all(map(is_tensor, scores.args)) and parts.takes(scores, "add"):
        scores, mask = scores.args if _is_product(scores.args[0]) else scores.args[::-1]
        if not example(mask).is_floating_point():
            return None
    elif name_of(scores) == "masked_fill" and (found := arguments(scores, "input mask value")):
        if not (
            isinstance(found[2], int | float)
            and found[2] <= -_LEAST_FILL
            and parts.takes(scores, "masked_fill")
        ):
            return None
        scores, mask, fill = found
    product = parts.unscaled(scores)
    if not parts.takes(product, *_PRODUCTS) or len(product.args) != 2 or product.kwargs:
        return None
    parts.transposed = True
    return [*product.args, node.args[1], mask], False, False, fill


def _is_product(node: Any) -> bool:
    return name_of(_Parts(node).unscaled(node)) in _PRODUCTS


def _hides_strides(node: Node, like: Tensor) -> bool:
    """Whether its readers give the same strides if it is laid out as `like` is."""

    def hides(user: Node) -> bool:
        name = name_of(user)
        if name in ("transpose", "permute") and user.all_input_nodes == [node]:
            return _hides_strides(user, getattr(like, name)(*user.args[1:], **user.kwargs))
        if name == "reshape" and sizes(user) == sizes(node):
            return _hides_strides(user, like)
        return name == "contiguous" or (name in ("reshape", "flatten") and like.is_contiguous())

    return all(map(hides, node.users))


def _projection(node: Any) -> Any:
    """The linear layer that a value comes from, by way of each operator's first operand."""
    while is_tensor(node) or name_of(node) in ("split", "chunk", "unbind"):
        if layer_of(node) or name_of(node) == "linear":
            return node
        node = node.args[0] if node.args else None
    return None


def match_at(node: Node) -> Match | None:
    """The attention whose last node this is, if any."""
    is_last = name_of(node) in ("scaled_dot_product_attention", *_PRODUCTS) and is_tensor(node)
    if not (is_last and example(node).dtype in DTYPES and len(sizes(node)) in (3, 4)):
        return None
    parts = _Parts(node)
    found = (_written_out if name_of(node) in _PRODUCTS else _function)(node, parts)
    if not found:
        return None
    (*given, mask), causal, zeros, fill = found
    if any(len(sizes(part)) != len(sizes(node)) or sizes(part)[0] != sizes(node)[0] for part in given):
        return None
    heads = [parts.heads(part, role) for part, role in zip(given, "qkv", strict=True)]
    if any(example(part).dtype is not example(node).dtype for part in heads):
        return None
    q, k, v = (size if len(size) == 4 else (size[0], 1, *size[1:]) for size in map(sizes, heads))
    if (scale := parts.total_scale(heads[0])) is None or 0 in (*q, *k, *v) or q[1] % k[1] or k[1] != v[1]:
        return None
    if sizes(node)[:-1] != sizes(heads[0])[:-1]:  # the queries are broadcast
        return None
    if mask is not None and not (0 < len(sizes(mask)) <= len(sizes(node))):
        return None
    like = torch.empty(q[0], q[2], q[1], v[3], device="meta").transpose(1, 2)
    by_token = len(sizes(node)) == 3 or is_contiguous(node, (0, 2, 1, 3)) or _hides_strides(node, like)
    if not (by_token or is_contiguous(node)):
        return None
    form = Form((q[1], k[1], q[3], v[3]), scale, causal, zeros, fill, parts.transposed, not by_token)
    projections = [_projection(part) for part in heads]
    lowers = all((layer := layer_of(part)) and layer.slot.precision for part in projections)
    weights = [part.args[1] for part in projections if part and part.args[1:] and is_stored(part.args[1])]
    name = "attention" + "".join(f" after {w.meta[STORED].removesuffix('.weight')}" for w in weights[:1])
    region = AttentionRegion(name, form, "bfloat16" if lowers else None)
    return Match(region, parts.nodes, heads if mask is None else [*heads, mask], [], [node])


def attention(graph: Graph) -> Iterator[Match]:
    yield from filter(None, map(match_at, list(graph.nodes)))


PATTERNS = [attention]
