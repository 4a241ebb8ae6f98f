"""A linear layer's primitives as dense products.

`dense` holds the whole masked weight. `compact` holds only its live rows and columns, and wins where
pruning removed whole neurons or inputs.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sparta_tune.backends import Device, Work
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import STRIP_ELEMENTS, Problem, strips
from sparta_tune.ops.spmm import sampled_product, weight_strip

from .base import GEMM_EFFICIENCY, DenseFamily

LARGEST_WEIGHT = 32 * STRIP_ELEMENTS


def gemm_work(problem: Problem, outs: int, ins: int) -> Work:
    elements = outs * ins + problem.rows * sum(problem.mask.shape)
    return Work(
        flops=2 * problem.rows * outs * ins,
        bytes=elements * problem.dtype.itemsize,
        fill=problem.mask.nnz / max(1, outs * ins),
        efficiency=GEMM_EFFICIENCY,
    )


def dense_weight(mask: Mask, values: Tensor) -> Tensor:
    outs, ins = mask.shape
    return (
        values.reshape(outs, ins).clone() if mask.nnz == outs * ins else weight_strip(mask, values, 0, outs)
    )


def scatterer(at: np.ndarray, shape: tuple[int, ...], device: torch.device) -> Callable[[Tensor], Tensor]:
    """Puts values at flat places among zeros. It uploads nothing more, so a CUDA graph can capture it."""
    places = torch.from_numpy(at).to(device, torch.int64)
    return lambda values: values.new_zeros(math.prod(shape)).index_copy_(0, places, values).view(shape)


class DenseSpmm(DenseFamily):
    op = "spmm"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        return gemm_work(problem, *problem.mask.matrix_shape)

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        mask = problem.mask
        outs, ins = mask.shape
        if outs * ins <= LARGEST_WEIGHT:
            return Plan(
                run=lambda empty, weight, x, bias: linear(x, weight, bias),
                pack=lambda values: dense_weight(mask, values),
            )

        def run(empty: Empty, values: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
            y = empty((len(x), outs), dtype=x.dtype, device=x.device)
            for start, stop in strips(outs, ins):
                part = None if bias is None else bias[start:stop]
                y[:, start:stop] = linear(x, weight_strip(mask, values, start, stop), part)
            return y

        return Plan(run)


class CompactSpmm(Family[Device]):
    name = "compact"
    op = "spmm"

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        outs, ins = problem.mask.shape
        rows, columns = _live(problem.mask)
        return [{}] if len(rows) * len(columns) <= min(0.9 * outs * ins, LARGEST_WEIGHT) else []

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        rows, columns = _live(problem.mask)
        return gemm_work(problem, len(rows), len(columns))

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        mask = problem.mask
        outs, ins = mask.shape
        live_rows, live_columns = _live(mask)
        rows, columns = (torch.from_numpy(a).to(device.torch_device) for a in (live_rows, live_columns))
        # Gathering is quicker than scattering, so each dead output reads one extra, all-zero row.
        height = min(outs, len(rows) + 1)
        source = torch.full((outs,), len(rows), device=rows.device)
        source[rows] = torch.arange(len(rows), device=rows.device)

        at = live_rows.searchsorted(mask.row_indices()) * len(columns) + live_columns.searchsorted(
            mask.indices
        )
        pack = scatterer(at, (height, len(columns)), device.torch_device)

        def run(empty: Empty, weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
            if len(columns) < ins:
                x = x.gather(1, columns.expand(len(x), -1))
            if len(rows) == outs:
                return linear(x, weight, bias)
            y = linear(x, weight).gather(1, source.expand(len(x), -1))
            return y if bias is None else y.add_(bias)

        return Plan(run, pack)


def _live(mask: Mask) -> tuple[np.ndarray, np.ndarray]:
    return np.flatnonzero(mask.row_lengths()), np.flatnonzero(np.bincount(mask.indices))


class DenseWeightGrad(DenseFamily):
    op = "weight_grad"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        return gemm_work(problem, *problem.mask.matrix_shape)

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        return Plan(lambda empty, grad, x: sampled_product(problem.mask, grad, x))


FAMILIES = [DenseSpmm(), CompactSpmm(), DenseWeightGrad()]
