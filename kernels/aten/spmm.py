"""A linear layer's primitives as dense products."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sparta_tune.backends import Device, Work
from sparta_tune.families import Config, Empty, Plan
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


class DenseWeightGrad(DenseFamily):
    op = "weight_grad"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        return gemm_work(problem, *problem.mask.matrix_shape)

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        return Plan(lambda empty, grad, x: sampled_product(problem.mask, grad, x))


FAMILIES = [DenseSpmm(), DenseWeightGrad()]
