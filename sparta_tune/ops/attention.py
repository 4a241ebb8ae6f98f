"""Fused masked attention, and its gradient.

The mask is `(queries, keys)`, or `(heads, queries, keys)`. `Problem.rows` is the batch. The params are
`heads`; `kv_heads`, which divides it (head `h` reads key and value head `h // (heads // kv_heads)`);
`dim`, the size of a query or key; and `value_dim`. Kernels serve sizes up to `MAX_HEAD_SIZE`.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from sparta_tune.ops.bands import Band, accumulator, bands
from sparta_tune.ops.base import Operands, Params, Primitive, Problem, randn, strips

MAX_HEAD_SIZE = 256


def attention_params(heads: int, kv_heads: int, dim: int, value_dim: int) -> Params:
    return ("heads", heads), ("kv_heads", kv_heads), ("dim", dim), ("value_dim", value_dim)


def heads_per_mask(problem: Problem) -> int:
    """How many heads use each of the mask's matrices."""
    return 1 if problem.mask.ndim == 3 else int(problem["heads"])


def attention_bands(problem: Problem, device: torch.device) -> Iterator[Band]:
    return bands(problem.mask, device, heads_per_mask(problem))


def banded_attention(
    problem: Problem, parts: Iterable[Band], operands: Operands, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """`attention`, computed and returned in `dtype`."""
    q, k, v, key_mask, scale = operands
    out = q.new_zeros(*q.shape[:3], v.shape[3], dtype=dtype)
    lse = q.new_zeros(q.shape[:3], dtype=dtype)
    for band, items, heads, kv_heads in _pieces(problem, parts, len(q)):
        here = items, heads, band.rows
        keys, values = (t[items, kv_heads][:, :, band.columns].to(dtype) for t in (k, v))
        scores = _scores(band, q[here].to(dtype), keys, key_mask, items, scale)
        top = scores.amax(-1, keepdim=True)
        top.masked_fill_(top == -torch.inf, 0)
        weights = scores.sub_(top).exp_()
        total = weights.sum(-1, keepdim=True).clamp_(min=1)  # Only an empty row's is less.
        out[here] = (_grouped(weights, keys) @ values).view_as(out[here]).div_(total)
        lse[here] = total.log_().add_(top).squeeze(-1)
    return out, lse


def banded_attention_grad(
    problem: Problem, parts: Iterable[Band], operands: Operands, dtype: torch.dtype
) -> tuple[Tensor, ...]:
    """`attention_grad`, computed and returned in `dtype`."""
    grad, q, k, v, out, lse, key_mask, scale = operands
    dq, dk, dv = (t.new_zeros(t.shape, dtype=dtype) for t in (q, k, v))
    for band, items, heads, kv_heads in _pieces(problem, parts, len(q)):
        here = items, heads, band.rows
        queries, grads = q[here].to(dtype), grad[here].to(dtype)
        keys, values = (t[items, kv_heads][:, :, band.columns].to(dtype) for t in (k, v))
        scores = _scores(band, queries, keys, key_mask, items, scale)
        weights = _grouped(scores.sub_(lse[here].unsqueeze(-1)).exp_(), keys)
        delta = _grouped((grads * out[here]).sum(-1, keepdim=True), keys)
        grads = _grouped(grads, keys)
        slopes = (grads @ values.mT).sub_(delta).mul_(weights).mul_(scale)
        dq[here] = (slopes @ keys).view_as(queries)
        band.accumulate(dk[items, kv_heads], slopes.mT @ _grouped(queries, keys))
        band.accumulate(dv[items, kv_heads], weights.mT @ grads)
    return dq, dk, dv


def _pieces(
    problem: Problem, parts: Iterable[Band], batch: int
) -> Iterator[tuple[Band, slice, slice, slice]]:
    """Each band, with the batch items, heads and key heads to compute it for at one time."""
    group = problem["heads"] // problem["kv_heads"]
    count, size = heads_per_mask(problem), max(problem["dim"], problem["value_dim"])
    for band in parts:
        first = band.matrix
        heads, kv_heads = slice(first, first + count), slice(first // group, (first + count - 1) // group + 1)
        for start, stop in strips(batch, 4 * count * band.shape[1] * max(band.shape[0], size)):
            yield band, slice(start, stop), heads, kv_heads


def _grouped(per_head: Tensor, keys: Tensor) -> Tensor:
    """The rows of all the heads that share a key head, as one matrix."""
    return per_head.reshape(*keys.shape[:2], -1, per_head.shape[3])


def _scores(
    band: Band, queries: Tensor, keys: Tensor, key_mask: Tensor | None, items: slice, scale: float
) -> Tensor:
    scores = (_grouped(queries, keys) @ keys.mT).mul_(scale).view(*queries.shape[:3], -1)
    dropped = band.dropped()
    if key_mask is not None:
        dropped = dropped | ~key_mask[items][:, None, None, band.columns]
    return scores.masked_fill_(dropped, -torch.inf)


class Attention(Primitive):
    """`softmax(scale * q @ k.T) @ v` over the pairs that both the mask and `key_mask` keep.

    Operands: `q (rows, heads, queries, dim)`; `k (rows, kv_heads, keys, dim)`;
    `v (rows, kv_heads, keys, value_dim)`; `key_mask (rows, keys)`, bool with True to keep, or None (one
    plan serves both); `scale`, a Python float of any sign. All of `q`, `k` and `v` is finite.
    Outputs: `out (rows, heads, queries, value_dim)`; `lse (rows, heads, queries)`, the natural logarithm of
    the sum of the exponentials of the scaled scores, in float32 (float64 for float64 operands).
    A query with no key left has zeros in both.
    """

    name = "attention"

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        queries, keys = problem.mask.shape[-2:]
        q = randn(problem, generator, problem.rows, problem["heads"], queries, problem["dim"])
        k, v = (
            randn(problem, generator, problem.rows, problem["kv_heads"], keys, problem[size])
            for size in ("dim", "value_dim")
        )
        key_mask = None
        if problem.rows > 1:  # Padding comes with batches.
            key_mask = torch.rand(problem.rows, keys, generator=generator, device=generator.device) < 0.9
        return q, k, v, key_mask, problem["dim"] ** -0.5

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        parts = attention_bands(problem, operands[0].device)
        return banded_attention(problem, parts, operands, torch.float64)


class AttentionGrad(Primitive):
    """The gradients of `attention`, with the scores recomputed.

    Operands: `grad`, like `out`; `q`; `k`; `v`; `out`; `lse`; `key_mask`; `scale`, all as in `attention`.
    With `p = exp(scale * q @ k.T - lse)` at the kept pairs and zero elsewhere, and
    `ds = scale * p * (grad @ v.T - sum(grad * out, -1))`, the outputs are `dq = ds @ k`, `dk = ds.T @ q`
    and `dv = p.T @ grad`, shaped like `q`, `k` and `v`: the last two sum over each group of heads.
    """

    name = "attention_grad"

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        q, k, v, key_mask, scale = forward = Attention().sample(problem, generator)
        parts = attention_bands(problem, q.device)
        out, lse = banded_attention(problem, parts, forward, accumulator(problem.dtype))
        # With the true `out`, a query with one key has a gradient of exactly zero, beside which any
        # rounding would look like an error.
        grad, out = (randn(problem, generator, *out.shape) for _ in range(2))
        return grad, q, k, v, out, lse, key_mask, scale

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        parts = attention_bands(problem, operands[0].device)
        return banded_attention_grad(problem, parts, operands, torch.float64)


OPS = [Attention(), AttentionGrad()]
