"""A linear layer as oneDNN's dense bfloat16 product, with the weight rearranged once and not on every call.

It is offered only with AMX, where it suits an unpruned or scattered weight. On vectors, ours are faster.
Sums are in float32, but the result is rounded to bfloat16 whatever the layer's dtype.
"""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends import Device, Unavailable, Work
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.ops import Operands, Problem
from sparta_tune.torch_internals import onednn_linear

from .spmm import LARGEST_WEIGHT, dense_weight, gemm_work

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


class DenseBfloat16(Family[Device]):
    name = "dense_bfloat16"
    op = "spmm"
    precision = "bfloat16"

    def configs(self, problem: Problem, device: Device) -> Iterable[Config]:
        outs, ins = problem.mask.shape
        served = problem.dtype in _DTYPES and 0 < outs * ins <= LARGEST_WEIGHT
        native = "amx_bf16" in device.features and onednn_linear()
        return [{}] if served and native else []

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        work = gemm_work(dataclasses.replace(problem, dtype=torch.bfloat16), *problem.mask.matrix_shape)
        converted = 0 if problem.dtype is torch.bfloat16 else problem.rows * sum(problem.mask.shape)
        return dataclasses.replace(work, bytes=work.bytes + 2 * converted, efficiency=6.0)

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        return super().reference(problem, config, tuple(t if t is None else t.bfloat16() for t in operands))

    def tolerance(self, problem: Problem) -> float:
        return dataclasses.replace(problem, dtype=torch.bfloat16).tolerance

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        if (operators := onednn_linear()) is None:
            raise Unavailable("this torch lacks oneDNN's operators for a packed linear layer")
        reorder, linear = operators

        def run(empty: Empty, weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
            y: Tensor = linear(
                x.bfloat16(), weight, None if bias is None else bias.bfloat16(), "none", [], ""
            )
            return y if x.dtype is y.dtype else empty(y.shape, dtype=x.dtype, device=x.device).copy_(y)

        return Plan(run, lambda values: reorder(dense_weight(problem.mask, values.bfloat16()), problem.rows))


FAMILIES = [DenseBfloat16()]
