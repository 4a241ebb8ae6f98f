"""Masked attention in plain torch.

`dense` is the fused kernel behind torch's `scaled_dot_product_attention`, where the mask fits whole and
that kernel takes the problem. It is called directly, since the public function hides the log-sum-exp.
Elsewhere it works in bands of queries, each over the keys that it keeps.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from sparta_tune.backends import Device, Work
from sparta_tune.families import Config, Empty, Plan
from sparta_tune.ops import Problem, strips
from sparta_tune.ops.attention import banded_attention, banded_attention_grad, heads_per_mask
from sparta_tune.ops.bands import accumulator

from .banded import area, banded_area, fits, layout_of, product_work
from .base import DenseFamily

_aten = torch.ops.aten
_CUDA_ALIGNMENT = 32
"""Torch's memory-efficient kernel wants rows of the bias and of the log-sum-exp padded to this, at most."""


def _work(problem: Problem, elements: int) -> Work:
    depth = heads_per_mask(problem) * (problem["dim"] + problem["value_dim"])
    return product_work(problem, elements, depth if problem.op == "attention" else 5 * depth // 2)


def _banded(problem: Problem) -> Plan:
    layout, dtype = layout_of(problem, heads_per_mask(problem)), accumulator(problem.dtype)

    def run(empty: Empty, *operands: Any) -> tuple[Tensor, ...]:
        parts = layout.bands(operands[0].device)
        if problem.op == "attention":
            out, lse = banded_attention(problem, parts, operands, dtype)
            return out.to(problem.dtype), lse
        return tuple(t.to(problem.dtype) for t in banded_attention_grad(problem, parts, operands, dtype))

    return Plan(run)


def _has_fused_kernel(problem: Problem, device: torch.device) -> bool:
    dim, value_dim = problem["dim"], problem["value_dim"]
    if device.type == "cuda":
        supported = problem.dtype is not torch.float64 and torch.cuda.get_device_capability(device) >= (8, 0)
        return supported and dim % 8 == value_dim % 8 == 0
    return device.type == "cpu" and dim == value_dim


def _forward(bias: Tensor, scale: float, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
    k, v = _per_head(k, q), _per_head(v, q)
    if q.is_cpu:
        out, lse = _aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, attn_mask=bias, scale=scale)
        return out, lse
    out, lse, _, _ = _aten._scaled_dot_product_efficient_attention(
        *map(_aligned, (q, k, v)), bias, True, scale=scale
    )
    return out, lse[..., : q.shape[2]].nan_to_num(torch.nan, 0, 0)


def _backward(bias: Tensor, scale: float, *tensors: Tensor) -> tuple[Tensor, ...]:
    grad, q, k, v, out, lse = tensors
    inputs = grad, q, _per_head(k, q), _per_head(v, q)
    if q.is_cpu:
        dq, dk, dv = _aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *inputs, out, lse, 0.0, False, attn_mask=bias, scale=scale
        )
    else:
        no_dropout = torch.zeros((), dtype=torch.int64), torch.zeros((), dtype=torch.int64), 0.0
        lse = pad(lse, (0, -q.shape[2] % _CUDA_ALIGNMENT))
        out = out.transpose(1, 2).contiguous().transpose(1, 2)  # As the forward kernel leaves it.
        dq, dk, dv, _ = _aten._scaled_dot_product_efficient_attention_backward(
            *map(_aligned, inputs), bias, out, lse, *no_dropout, [True, True, True, False], scale=scale
        )
    if k.shape[1] != q.shape[1]:
        dk, dv = (t.unflatten(1, (k.shape[1], -1)).sum(2) for t in (dk, dv))
    return dq, dk, dv


def _per_head(kv: Tensor, q: Tensor) -> Tensor:
    return kv if kv.shape[1] == q.shape[1] else kv.repeat_interleave(q.shape[1] // kv.shape[1], 1)


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def _fused(problem: Problem, kernel: Callable[..., tuple[Tensor, ...]]) -> Plan:
    mask, banded = problem.mask, _banded(problem).run
    queries, keys = mask.shape[-2:]
    padding = 0, -keys % _CUDA_ALIGNMENT

    @functools.cache
    def additive(device: torch.device) -> Tensor:
        kept = pad(mask.to_dense(device).view(1, -1, queries, keys), padding)
        return torch.full_like(kept, -torch.inf, dtype=problem.dtype).masked_fill_(kept, 0)

    def call(tensors: list[Tensor], key_mask: Tensor | None, scale: float) -> tuple[Tensor, ...]:
        bias = additive(tensors[0].device)
        if key_mask is not None:
            bias = torch.where(pad(key_mask, padding)[:, None, None], bias, -torch.inf)
        if bias.is_cuda:
            bias = bias.expand(*tensors[0].shape[:3], -1)
        return kernel(bias[..., :keys], scale, *tensors)

    def run(empty: Empty, *operands: Any) -> Any:
        *tensors, key_mask, scale = operands
        if not _has_fused_kernel(problem, tensors[0].device):
            return banded(empty, *operands)
        # With a key_mask, each batch item needs a bias of its own.
        runs = [] if key_mask is None else strips(len(key_mask), area(mask) // 4)
        if len(runs) <= 1:
            return tuple(t.contiguous() for t in call(tensors, key_mask, scale))
        parts = [call([t[i:j] for t in tensors], key_mask[i:j], scale) for i, j in runs]
        return tuple(torch.cat(outputs).contiguous() for outputs in zip(*parts, strict=True))

    return Plan(run)


class DenseAttention(DenseFamily):
    def __init__(self, op: str, kernel: Callable[..., tuple[Tensor, ...]]) -> None:
        self.op, self._kernel = op, kernel

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        return _work(problem, area(problem.mask) if fits(problem.mask) else banded_area(problem.mask))

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        return _fused(problem, self._kernel) if fits(problem.mask) and problem.mask.nnz else _banded(problem)


FAMILIES = [DenseAttention("attention", _forward), DenseAttention("attention_grad", _backward)]
