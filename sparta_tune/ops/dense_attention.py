"""Attention with no mask of its own, as it lies between a transformer's projections."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from sparta_tune.ops.base import Operands, Params, Primitive, Problem, randn, strips

MASKS = ("none", "keys", "pairs")
"""What a call's mask tells apart."""
_REPAYING_QUERIES = 12
"""With fewer, a kernel spends its time on packing the keys and values."""


def mask_params(mask: Tensor | None) -> Params:
    is_by_pairs = mask is not None and mask.dim() > 1 and mask.shape[-2] > 1 and mask.stride(-2)
    masks = "none" if mask is None else "pairs" if is_by_pairs else "keys"
    return ("masks", masks), ("additive", mask is not None and mask.is_floating_point())


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float,
    causal: bool,
    zeros: bool,
    spans: Tensor | None = None,
) -> Tensor:
    """The primitive in plain torch."""
    if spans is not None:
        return _by_items(attend, q, k, v, mask, (scale, causal, zeros), spans)
    mask = mask.to(q.dtype) if mask is not None and mask.is_floating_point() else mask
    grouped = q.shape[1] != k.shape[1]
    found = scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)
    if mask is not None and not zeros:
        kept = mask if mask.dtype is torch.bool else mask != -math.inf
        found.masked_fill_(~kept.any(-1, keepdim=True), math.nan)
    return found.transpose(1, 2).contiguous()


def _by_items(
    each: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, mask: Any, options: Any, spans: Tensor
) -> Tensor:
    out = q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])
    for item, (top, queries, left, keys) in enumerate(spans[0, 0].tolist()):
        if queries:
            own = None if mask is None else mask[item : item + 1, :, :queries, :keys]
            operands = q.narrow(2, top, queries), k.narrow(2, left, keys), v.narrow(2, left, keys)
            out[:, top : top + queries] = each(*operands, own, *options)
    return out


class DenseAttention(Primitive):
    """`softmax(q @ k.mT * scale + mask) @ v`. The problem's own mask means nothing.

    Operands: `q (rows, heads, queries, dim)`, `k (rows, kv_heads, keys, dim)` and
    `v (rows, kv_heads, keys, value_dim)`, with any strides; a boolean or additive `mask` that broadcasts to
    `(rows, heads, queries, keys)`, or None; `scale`; `causal`, which excludes a mask; and `zeros`: whether a
    query that keeps no key gives zeros, as in torch's attention, or NaN, as in its softmax.
    Output: `(rows, queries, heads, value_dim)`.

    A `ragged` problem has one more operand, `spans`: for each row, its first query and their count, and the
    same for its keys, as int64 expanded to `(queries, keys, rows, 4)`. The tensors then have one row, in
    which the spans lie end to end, and any later queries give zeros. `queries` and `keys` bound the counts.
    """

    name = "dense_attention"
    is_region = True
    elastic = ("queries", "keys", "masks", "additive", "causal", "ragged")

    def obstacle(self, problem: Problem, device: torch.device) -> str:
        return "" if device.type == "cpu" else "dense attention has a kernel on the CPU only"

    def kept_lead(self, tuned: Problem, problem: Problem) -> float:
        return min(1.0, problem["queries"] / min(tuned["queries"], problem["keys"], _REPAYING_QUERIES))

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        rows, queries, keys = problem.rows, problem["queries"], problem["keys"]
        q, k, v = (
            randn(problem, generator, rows, tokens, problem[heads], problem[dim]).transpose(1, 2)
            for tokens, heads, dim in [
                (queries, "heads", "dim"),
                (keys, "kv_heads", "dim"),
                (keys, "kv_heads", "value_dim"),
            ]
        )
        mask = None
        if problem["masks"] != "none":
            mask = randn(problem, generator, rows, 1, queries if problem["masks"] == "pairs" else 1, keys)
            mask = mask.masked_fill(mask < -1.5, -math.inf) if problem["additive"] else mask > -1.5
        options = mask, problem["dim"] ** -0.5, problem["causal"], True
        if "ragged" not in dict(problem.params):
            return q, k, v, *options
        shares = 1 - torch.arange(rows) % 4 / 4
        counts = [(size * shares).ceil().long() for size in (queries, keys)]
        spans = torch.stack([column for own in counts for column in (own.cumsum(0) - own, own)], 1)
        packed = (t.transpose(1, 2).flatten(0, 1)[None].transpose(1, 2) for t in (q, k, v))
        return *packed, *options, spans.expand(queries, keys, -1, -1)

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        q, k, v, mask, scale, causal, zeros, *spans = operands
        if spans:
            q, k, v, options = q.double(), k.double(), v.double(), (scale, causal, zeros)
            return (
                _by_items(lambda *own: self.reference(problem, own)[0], q, k, v, mask, options, spans[0]),
            )
        (rows, heads, queries), keys = q.shape[:3], k.shape[2]
        k, v = (t.double().repeat_interleave(heads // t.shape[1], 1) for t in (k, v))
        found = []
        for start, stop in strips(queries, rows * heads * keys):
            scores = q[:, :, start:stop].double() @ k.mT * scale
            if causal:
                scores.masked_fill_(torch.arange(keys) > torch.arange(start, stop)[:, None], -math.inf)
            if mask is not None:
                own = mask.expand(rows, heads, queries, keys)[:, :, start:stop]
                scores = scores.masked_fill(~own, -math.inf) if own.dtype is torch.bool else scores + own
            empty = scores.amax(-1, keepdim=True) == -math.inf
            found.append(scores.softmax(-1).masked_fill(empty & zeros, 0) @ v)
        return (torch.cat(found, 2).transpose(1, 2),)


OPS = [DenseAttention()]
