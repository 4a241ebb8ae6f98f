"""A chain as dense products."""

from typing import Any

from torch import Tensor
from torch.nn.functional import linear

from sparta_tune.backends import Device, Work
from sparta_tune.families import Config, Empty, Plan
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import Chain, Stored, evaluate, matrix, unstacked

from .base import GEMM_EFFICIENCY, DenseFamily


class DenseChain(DenseFamily):
    op = "chain"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        chain = Chain.of(problem.params)
        entries = sum(mask.shape[0] * mask.shape[1] for mask in unstacked(chain, problem.mask).values())
        return Work(
            flops=2 * problem.rows * entries,
            bytes=(entries + problem.rows * sum(step.width for step in chain.steps)) * problem.dtype.itemsize,
            fill=min(1.0, problem.mask.nnz / entries),
            efficiency=GEMM_EFFICIENCY,
        )

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        chain = Chain.of(problem.params)

        def pack(values: Tensor) -> list[Stored]:
            masks = unstacked(chain, problem.mask)
            stored = enumerate(chain.split(masks, values.clone()))
            return [
                own._replace(weight=matrix(masks[i], own.weight)) if i in masks else own for i, own in stored
            ]

        def run(empty: Empty, stored: list[Any], *inputs: Tensor) -> tuple[Tensor, ...]:
            values = evaluate(chain, stored, inputs, lambda index, x: linear(x, *stored[index]))
            return tuple(values[index] for index in chain.outputs)

        return Plan(run, pack)


FAMILIES = [DenseChain()]
