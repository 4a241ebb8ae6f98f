"""Torch's own attention."""

from typing import Any

from sparta_tune.backends import Device, Work
from sparta_tune.families import Config, Plan
from sparta_tune.ops import Problem
from sparta_tune.ops.dense_attention import attend

from .base import DenseFamily


class TorchAttention(DenseFamily):
    op = "dense_attention"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        width = problem.rows * problem["heads"] * (problem["dim"] + problem["value_dim"])
        queries, keys = problem["queries"], problem["keys"]
        moved = width * (queries + keys) * problem.dtype.itemsize
        return Work(flops=2 * width * queries * keys, bytes=moved, efficiency=0.4)

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        return Plan(lambda empty, *operands: attend(*operands))


FAMILIES = [TorchAttention()]
