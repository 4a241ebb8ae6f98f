"""A linear layer and the activation after it as one kernel: the `chain` that `fuse=True` finds on a GPU.

The sum stays in float32 until its bias is added and it is activated, so the layer's output is written once.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cuda import CudaDevice, Module, Resident
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import Chain

from .base import CudaFamily
from .block import BlockSpmm
from .gemv import GemvSpmm
from .staged import StagedSpmm

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "quick_gelu")
"""In the order of `templates/epilogue.cuh.j2`."""


def _layer(problem: Problem) -> Problem:
    return replace(problem, op="spmm", params=(), precision=None)


class Activated(Family[CudaDevice]):
    op = "chain"

    def __init__(self, inner: CudaFamily) -> None:
        self.inner, self.name = inner, inner.name

    def configs(self, problem: Problem, device: CudaDevice) -> Iterable[Config]:
        chain = Chain.of(problem.params)
        *first, last = chain.steps
        is_pair = [step.kind for step in first] == ["input", "linear"] and last.kind in ACTIVATIONS
        serves = is_pair and last.sources == (1,) and chain.outputs == (2,)
        return self.inner.configs(_layer(problem), device) if serves else []

    def work(self, problem: Problem, config: Config, device: CudaDevice) -> Work:
        return self.inner.work(_layer(problem), config, device)

    def source(self, problem: Problem, config: Config, device: CudaDevice) -> Source:
        activation = 1 + ACTIVATIONS.index(Chain.of(problem.params).steps[2].kind)
        return self.inner.source(_layer(problem), {**config, "activation": activation}, device)

    def plan(self, problem: Problem, config: Config, device: CudaDevice, kernel: Module) -> Plan:
        plan, nnz = self.inner.plan(_layer(problem), config, device, kernel), problem.mask.nnz
        inner_run, inner_pack, any_rank = plan.run, plan.pack, plan.any_rank

        def pack(values: Tensor) -> tuple[Any, Resident | None]:
            return inner_pack(values[:nnz]), device.keep(values[nnz:].clone()) if len(values) > nnz else None

        def run(empty: Empty, packed: tuple[Any, Resident | None], x: Tensor) -> tuple[Tensor]:
            if any_rank:
                return (inner_run(empty, packed[0], x, packed[1]),)
            y = inner_run(empty, packed[0], x.view(-1, x.shape[-1]), packed[1])
            return (y.view(*x.shape[:-1], -1),)

        return Plan(run, pack)


FAMILIES = [Activated(inner) for inner in (BlockSpmm(), GemvSpmm(), StagedSpmm())]
