"""`precision="bfloat16"` for float32 layers: the half-precision families, between two conversions.

Sums are in float32, but the result is rounded to bfloat16. The conversions count in the tuned time.
"""

from collections.abc import Hashable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cuda import CudaDevice
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.kernels.aten.semi_structured import SemiStructuredSpmm
from sparta_tune.kernels.aten.spmm import LARGEST_WEIGHT, DenseSpmm
from sparta_tune.ops import Operands, Problem

from .block import BlockSpmm
from .gemv import GemvSpmm
from .staged import StagedSpmm


def _lowered(problem: Problem) -> Problem:
    return replace(problem, dtype=torch.bfloat16, tf32=False, precision=None)


class InBfloat16(Family[CudaDevice]):
    """`inner`, whose operands are a weight, `x` and a bias."""

    precision: str | None = "bfloat16"
    rounds_first = True

    def __init__(self, inner: Family[Any]) -> None:
        self.inner, self.op, self.name = inner, inner.op, f"{inner.name}_bfloat16"

    def serves(self, problem: Problem) -> bool:
        outs, ins = problem.mask.shape
        fits = not isinstance(self.inner, DenseSpmm) or 0 < outs * ins <= LARGEST_WEIGHT
        return problem.dtype is torch.float32 and fits

    def configs(self, problem: Problem, device: CudaDevice) -> Iterable[Config]:
        return self.inner.configs(_lowered(problem), device) if self.serves(problem) else []

    def work(self, problem: Problem, config: Config, device: CudaDevice) -> Work:
        work, gpu = self.inner.work(_lowered(problem), config, device), device.gpu
        converted = 8 * problem.rows * sum(problem.mask.shape)
        faster = gpu.peak_rate(torch.bfloat16) / gpu.peak_rate(problem.dtype)
        return replace(work, bytes=work.bytes + converted, efficiency=work.efficiency * faster)

    def source(self, problem: Problem, config: Config, device: CudaDevice) -> Source | None:
        return self.inner.source(_lowered(problem), config, device)

    def plan_key(self, problem: Problem, config: Config, device: CudaDevice) -> Hashable:
        return self.inner.plan_key(_lowered(problem), config, device)

    def plan(self, problem: Problem, config: Config, device: CudaDevice, kernel: Any) -> Plan:
        plan = self.inner.plan(_lowered(problem), config, device, kernel)
        inner_run, inner_pack = plan.run, plan.pack

        def run(empty: Empty, weight: Any, x: Tensor, bias: Tensor | None) -> Tensor:
            y: Tensor = inner_run(empty, weight, x.bfloat16(), None if bias is None else bias.bfloat16())
            return y.to(x.dtype)

        pack = (lambda values: inner_pack(values.bfloat16())) if self.rounds_first else inner_pack
        return Plan(run, pack, plan.any_rank)

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        kept = 0 if self.rounds_first else 1
        rounded = (t if t is None else t.bfloat16() for t in operands[kept:])
        return super().reference(problem, config, (*operands[:kept], *rounded))

    def tolerance(self, problem: Problem) -> float:
        return _lowered(problem).tolerance


FAMILIES = [
    InBfloat16(inner) for inner in (BlockSpmm(), GemvSpmm(), StagedSpmm(), SemiStructuredSpmm(), DenseSpmm())
]
