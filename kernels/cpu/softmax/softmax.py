"""Softmax and its gradient, reading only what the mask keeps.

`elementwise` gathers single entries, and wins on scattered masks and on all compressed operands. `block`
moves runs of `block` neighbours as vectors, and wins where kept entries lie side by side. With dense
operands, both spend most of their time on writing the zeros.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, scratch, tir_source
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

from ..batched import LEAST_FILL, item_shape, round_up, segments, serves, shares
from .softmax_kernel import build, signature

_BLOCKS = (4, 16, 32)
_CHUNKS = (512, 2048)
"""About how many entries are gathered at a time."""
_ZEROS_PER_ENTRY = 16
"""Zeros that take as long to write as one kept entry takes to compute."""
_ROW_COST = 16


@functools.lru_cache(maxsize=16)
def _block_count(mask: Mask, width: int) -> int:
    return len(segments(mask, width)) - 1 if width > 1 else mask.nnz


def _blocks(mask: Mask, width: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each row's first block, and each block's column and bits. One past the edge is moved back inside."""
    if width <= 1:
        return mask.indptr, mask.indices, np.zeros(0, np.uint32)
    edges = segments(mask, width)
    lefts = np.minimum(mask.indices // width * width, mask.shape[1] - width)
    bits = np.add.reduceat(
        np.uint32(1) << (mask.indices - lefts).astype(np.uint32), edges[:-1], dtype=np.uint32
    )
    return np.searchsorted(edges, mask.indptr), lefts[edges[:-1]], bits


class _Softmax(Family[Cpu]):
    def __init__(self, op: str) -> None:
        self.op = op

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        mask, width = problem.mask, _width(problem, config)
        moves = _block_count(mask, width)
        computed = moves * max(1, width) + _ROW_COST * mask.shape[0]
        scalar_moves = 6 * device.lanes * moves if width else 0
        return Work(
            flops=problem.rows * (2 * 24 * computed + scalar_moves),
            bytes=problem.rows * (math.prod(item_shape(problem)) + computed) * problem.dtype.itemsize,
            fill=mask.nnz / computed,
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return tir_source(
            build,
            lanes=device.lanes,
            width=_width(problem, config),
            gradient=self.op == "softmax_grad",
            dtype=str(problem.dtype).removeprefix("torch."),
        )

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        (rows, columns), width = problem.mask.shape, _width(problem, config)
        starts, lefts, bits = _blocks(problem.mask, width)
        zeros = columns // _ZEROS_PER_ENTRY if width else 0
        cost = starts * max(1, width) + np.arange(rows + 1) * (_ROW_COST + zeros)
        cuts = np.searchsorted(cost, np.arange(0, cost[-1], config["chunk"]))
        bounds = np.unique(np.append(cuts, rows)).astype(np.int32)
        places = np.zeros(0, np.int32)
        if width:
            in_chunk = np.arange(rows) - np.repeat(bounds[:-1], np.diff(bounds))
            places = np.repeat((in_chunk * columns).astype(np.int32), np.diff(starts)) + lefts
        parts = shares(np.diff(cost[bounds]), device)
        # The last vector of a row may run past the chunk's end.
        size = round_up(int(np.diff(starts[bounds]).max()) * max(1, width) + device.lanes, 16)
        call = signature(self.op == "softmax_grad").bind(
            kernel,
            shares=parts,
            bounds=bounds,
            starts=starts,
            places=places,
            bits=bits,
            parts=len(parts) - 1,
            columns=columns,
            item_size=math.prod(item_shape(problem)),
            buffer_size=size,
        )

        def forward(empty: Empty, x: Tensor, scale: float, **more: int) -> Tensor:
            shape, threads = x.shape, torch.get_num_threads()
            out = empty(shape, dtype=problem.dtype, device=device.torch_device)
            call(
                x=x.data_ptr(),
                out=out.data_ptr(),
                scale=scale,
                scratch=scratch(12 * size * threads),
                batch=shape[0],
                threads=threads,
                **more,
            )
            return out

        def backward(empty: Empty, grad: Tensor, y: Tensor, scale: float) -> Tensor:
            return forward(empty, y, scale, grad=grad.data_ptr())

        return Plan(forward if self.op == "softmax" else backward)


def _width(problem: Problem, config: Config) -> int:
    return 0 if problem["compressed"] else config.get("block", 1)


class Elementwise(_Softmax):
    name = "elementwise"
    layout_version = 1

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        return [{"chunk": chunk} for chunk in _CHUNKS if serves(problem)]


class Block(_Softmax):
    name = "block"
    layout_version = 1

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        mask = problem.mask
        if not serves(problem) or problem["compressed"] or not mask.nnz:
            return []
        return [
            {"block": block, "chunk": chunk}
            for block in _BLOCKS
            if block <= mask.shape[1] and mask.nnz >= max(2, LEAST_FILL * block) * _block_count(mask, block)
            for chunk in _CHUNKS
        ]


FAMILIES = [family(op) for family in (Elementwise, Block) for op in ("softmax", "softmax_grad")]
