"""Fused attention and its gradient.

`tiled` takes `vectors` vectors of queries against the keys that any of them keeps, `span` at a time, with
an online softmax. It wins where neighbouring queries keep much the same keys: windows, blocks, causal and
global patterns. `scattered` takes one query and `members` keys at a time, and wins on graphs.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, scratch, tir_source
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.ops.attention import MAX_HEAD_SIZE, heads_per_mask

from .. import batched
from ..batched import offsets_of, round_up
from . import scattered_kernel, tiled_kernel
from .fused_kernel import SCATTERED, TILED, signature

_SPANS = (32, 64, 128)
_LEAST_TILE_FILL = 0.03
_UNIT_COST = 8
"""Keys that take as long as reading and writing a unit's queries."""
_MOST_COPIES = 8
"""How many threads may share a key head's gradient, each with a copy of its own."""


def _padded_sizes(problem: Problem, device: Cpu) -> tuple[int, int]:
    step = max(8, device.lanes)
    return round_up(problem["dim"], step), round_up(problem["value_dim"], step)


def _widened(tensor: Tensor, size: int) -> Tensor:
    """In float32, with zeros up to a head size that kernels take."""
    return (tensor if tensor.shape[3] == size else pad(tensor, (0, size - tensor.shape[3]))).float()


def _copies(key_heads: int, threads: int) -> int:
    """Into how many parts to cut each key head's queries, so that all the threads have work."""
    return 1 if key_heads >= 8 * threads else min(_MOST_COPIES, threads // math.gcd(key_heads, threads))


def _plan(
    problem: Problem,
    device: Cpu,
    kernel: Any,
    layout: str,
    arrays: dict[str, np.ndarray],
    span: int,
    worker_size: int,
) -> Plan:
    """`arrays` are those of the mask's `layout`. `starts` says where each unit's keys start."""
    heads, (dim, value_dim) = problem["heads"], _padded_sizes(problem, device)
    costs = np.tile(np.diff(arrays["starts"]) + _UNIT_COST, heads_per_mask(problem))
    parts, units = batched.shares(costs, device), len(costs) // heads
    worker_size = round_up(worker_size, 16)
    call = signature(problem.op == "attention_grad", layout).bind(
        kernel,
        **arrays,
        shares=parts,
        heads=heads,
        kv_heads=problem["kv_heads"],
        queries=problem.mask.shape[-2],
        keys=problem.mask.shape[-1],
        dim=dim,
        value_dim=value_dim,
        units=units,
        mask_stride=units if problem.mask.ndim == 3 else 0,
        span=span,
        worker_size=worker_size,
    )

    def launch(key_mask: Tensor | None, scale: float, count: int, **tensors: Tensor) -> None:
        threads = torch.get_num_threads()
        call(
            **{name: tensor.data_ptr() for name, tensor in tensors.items()},
            scale=scale,
            key_mask=0 if key_mask is None else key_mask.data_ptr(),
            scratch=scratch(4 * worker_size * threads),
            batch=tensors["q"].shape[0],
            threads=threads,
            parts=count,
        )

    def widened(q: Tensor, k: Tensor, v: Tensor) -> dict[str, Tensor]:
        return {"q": _widened(q, dim), "k": _widened(k, dim), "v": _widened(v, value_dim)}

    def narrowed(tensor: Tensor, like: Tensor) -> Tensor:
        size = like.shape[3]
        return (tensor if tensor.shape[3] == size else tensor[..., :size].contiguous()).to(like.dtype)

    options = {"dtype": torch.float32, "device": device.torch_device}

    def forward(empty: Empty, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float) -> Any:
        out, lse = empty((*q.shape[:3], value_dim), **options), empty(q.shape[:3], **options)
        inputs = widened(q, k, v)
        launch(key_mask, scale, len(parts) - 1, **inputs, out=out, lse=lse)
        return narrowed(out, v), lse

    def backward(empty: Empty, *operands: Any) -> tuple[Tensor, ...]:
        grad, q, k, v, out, lse, key_mask, scale = operands
        inputs = widened(q, k, v) | {"grad": _widened(grad, value_dim), "out": _widened(out, value_dim)}
        copies = _copies(k.shape[0] * k.shape[1], torch.get_num_threads())
        dq = empty((*q.shape[:3], dim), **options)
        dk, dv = (empty((copies * len(k), *k.shape[1:3], size), **options) for size in (dim, value_dim))
        launch(key_mask, scale, copies, **inputs, lse=lse, dq=dq, dk=dk, dv=dv)
        if copies > 1:
            dk, dv = (t.unflatten(0, (copies, -1)).sum(0) for t in (dk, dv))
        return narrowed(dq, q), narrowed(dk, k), narrowed(dv, v)

    return Plan(forward if problem.op == "attention" else backward)


class _Attention(Family[Cpu]):
    def __init__(self, op: str) -> None:
        self.op, self.gradient = op, op == "attention_grad"

    def serves(self, problem: Problem) -> bool:
        return batched.serves(problem) and max(problem["dim"], problem["value_dim"]) <= MAX_HEAD_SIZE

    def work_of(
        self, problem: Problem, device: Cpu, lengths: np.ndarray, height: int, efficiency: float
    ) -> Work:
        """For units of `height` queries that have so many keys."""
        copies, size = problem.rows * heads_per_mask(problem), sum(_padded_sizes(problem, device))
        costs, passes = lengths + _UNIT_COST, 2.5 if self.gradient else 1
        pairs = height * int(costs.sum())
        rows = (
            problem.rows * problem["heads"] * sum(problem.mask.shape[-2:]) + copies * int(lengths.sum()) // 8
        )
        return Work(
            flops=2 * copies * pairs * (passes * size + 16),
            bytes=4 * passes * rows * size,
            fill=problem.mask.nnz / pairs,
            imbalance=batched.imbalance(costs, copies, device),
            efficiency=efficiency,
        )


@functools.lru_cache(maxsize=16)
def _keys_per_tile(mask: Mask, height: int) -> np.ndarray:
    return np.diff(batched.row_groups(mask, height).indptr)


def _members(vectors: int, device: Cpu) -> int:
    """How many keys' scores fit in registers, beside the queries and one broadcast."""
    return 8 if 9 * vectors + 1 <= device.registers else 4


def _tile_layout(mask: Mask, vectors: int, members: int, lanes: int) -> dict[str, np.ndarray]:
    """Where each tile's keys start, how many need no mask, the keys, and each one's bits by vector.

    Lists are padded to whole groups of `members` with their last key, and no bits.
    """
    groups = batched.row_groups(mask, vectors * lanes)
    lengths = np.diff(groups.indptr)
    tile = np.repeat(np.arange(len(lengths)), lengths)
    partial = groups.data != np.uint64((1 << vectors * lanes) - 1)
    order = np.argsort(2 * tile + partial, kind="stable")
    whole = np.bincount(tile[~partial], minlength=len(lengths)) // members * members
    padded = -(-lengths // members) * members
    starts = offsets_of(padded)
    rank = np.arange(starts[-1]) - np.repeat(starts[:-1], padded)
    last = np.repeat(lengths - 1, padded)
    source = order[np.repeat(groups.indptr[:-1], padded) + np.minimum(rank, last)]
    bits = np.where(rank <= last, groups.data[source], np.uint64(0))
    by_vector = bits[:, None] >> np.arange(0, vectors * lanes, lanes, dtype=np.uint64)
    return {"starts": starts, "whole": whole, "key_list": groups.indices[source], "bits": by_vector}


class Tiled(_Attention):
    name = "tiled"
    layout_version = 1

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        mask = problem.mask
        if not self.serves(problem):
            return []
        return [
            {"vectors": vectors, "span": span}
            for vectors in (1, 2, 3, 4)
            if 5 * vectors < device.registers and (vectors - 1) * device.lanes < mask.shape[-2]
            for keys in [_keys_per_tile(mask, vectors * device.lanes)]
            if mask.nnz >= _LEAST_TILE_FILL * vectors * device.lanes * keys.sum()
            for span in _SPANS
            if span == _SPANS[0] or span // 2 < keys.max()
        ]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        vectors, members = config["vectors"], _members(config["vectors"], device)
        keys = -(-_keys_per_tile(problem.mask, vectors * device.lanes) // members) * members
        efficiency = (0.55 if vectors == 1 else 0.8) * config["span"] / (config["span"] + 4)
        return self.work_of(problem, device, keys, vectors * device.lanes, efficiency)

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        vectors, members = config["vectors"], _members(config["vectors"], device)
        shape = {"lanes": device.lanes, "vectors": vectors, "members": members}
        return tir_source(
            tiled_kernel.build, gradient=self.gradient, wide=device.registers // (2 * members), **shape
        )

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        vectors, span = config["vectors"], config["span"]
        arrays = _tile_layout(problem.mask, vectors, _members(vectors, device), device.lanes)
        panel_rows = 3 * max(_padded_sizes(problem, device)) + 2 * span + 2
        return _plan(problem, device, kernel, TILED, arrays, span, panel_rows * vectors * device.lanes)


class Scattered(_Attention):
    name = "scattered"
    layout_version = 1

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        return [
            {"members": members} for members in (2, 4, 8) if members <= device.lanes and self.serves(problem)
        ]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        members = config["members"]
        keys = -(-problem.mask.row_lengths() // members) * members
        return self.work_of(problem, device, keys, 1, 0.2 * members / (members + 1))

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return tir_source(
            scattered_kernel.build, gradient=self.gradient, lanes=device.lanes, members=config["members"]
        )

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask = problem.mask
        span = round_up(int(mask.row_lengths().max()), 16)
        arrays = {"starts": mask.indptr, "key_list": mask.indices}
        return _plan(problem, device, kernel, SCATTERED, arrays, span, 2 * span)


FAMILIES = [family(op) for family in (Tiled, Scattered) for op in ("attention", "attention_grad")]
