"""2:4 weights on the sparse tensor cores, through torch's own semi-structured kernel (cuSPARSELt).

It competes where every four neighbouring inputs of a row keep at most two, in float16 or bfloat16.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sparta_tune.backends import Device, Work
from sparta_tune.backends.cuda import CudaDevice, Resident
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

from .base import GEMM_EFFICIENCY
from .spmm import scatterer

_SIDE_MULTIPLE = 16
_LEAST_DENSITY = 1 / 32
"""The kernel stores half of the whole weight, which an emptier mask cannot repay."""


def is_two_of_four(mask: Mask) -> bool:
    """For a mask whose rows are a multiple of four long."""
    groups = mask.flat_indices() // 4
    return not np.any(groups[2:] == groups[:-2])


def _aligned(tensor: Tensor) -> Tensor:
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


class SemiStructuredSpmm(Family[Device]):
    name = "semi_structured"
    op = "spmm"

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        serves = (
            isinstance(device, CudaDevice)
            and torch.backends.cusparselt.is_available()
            and problem.dtype in (torch.float16, torch.bfloat16)
            and all(side and side % _SIDE_MULTIPLE == 0 for side in problem.mask.shape)
            and problem.mask.sparsity <= 1 - _LEAST_DENSITY
            and is_two_of_four(problem.mask)
        )
        return [{}] if serves else []

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        outs, ins = problem.mask.shape
        elements = outs * ins * 9 / 16 + problem.rows * (ins + outs)
        return Work(
            flops=problem.rows * outs * ins,
            bytes=elements * problem.dtype.itemsize,
            fill=2 * problem.mask.nnz / (outs * ins),
            efficiency=GEMM_EFFICIENCY,
        )

    def plan(self, problem: Problem, config: Config, device: Any, kernel: Any) -> Plan:
        dense = scatterer(problem.mask.flat_indices(), problem.mask.shape, device.torch_device)

        def pack(values: Tensor) -> tuple[Tensor, Resident]:
            weight: Any = torch.sparse.to_sparse_semi_structured(dense(values))
            return weight, device.keep(weight.packed)

        def run(empty: Empty, packed: tuple[Tensor, Resident], x: Tensor, bias: Tensor | None) -> Tensor:
            weight, storage = packed
            storage.get()  # Makes it safe to read on this stream.
            return linear(_aligned(x), weight, None if bias is None else _aligned(bias)).contiguous()

        return Plan(run, pack)


FAMILIES = [SemiStructuredSpmm()]
