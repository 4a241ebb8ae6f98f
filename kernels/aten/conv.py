"""A convolution with the whole masked weight."""

from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends import Device, Work
from sparta_tune.families import Config, Plan
from sparta_tune.ops import Problem
from sparta_tune.ops.conv import Window, convolve, dense_weight
from sparta_tune.ops.conv_chain import Stages, convolutions, evaluate, folded, layout

from .base import GEMM_EFFICIENCY, DenseFamily


class DenseConv2d(DenseFamily):
    op = "conv2d"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        window, (outs, columns) = Window.of(problem), problem.mask.shape
        pixels = (
            problem.rows * window.down.outputs(problem["height"]) * window.across.outputs(problem["width"])
        )
        return Work(
            flops=2 * pixels * outs * columns,
            bytes=(outs * columns + pixels * (outs + columns // window.taps)) * problem.dtype.itemsize,
            fill=1 - problem.mask.sparsity,
            efficiency=GEMM_EFFICIENCY,
        )

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        window = Window.of(problem)
        layout = torch.channels_last if problem["channels_last"] else torch.contiguous_format

        def pack(values: Tensor) -> Tensor:
            return dense_weight(problem, values).contiguous(memory_format=layout)

        return Plan(lambda empty, weight, x, bias: convolve(problem, window, weight, x, bias), pack)


class DenseConvChain(DenseFamily):
    op = "conv_chain"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        works = [DenseConv2d().work(conv, config, device) for conv in convolutions(problem)]
        return Work(sum(w.flops for w in works), 2 * sum(w.bytes for w in works), efficiency=GEMM_EFFICIENCY)

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        stages = Stages.of(problem)

        def run(empty: Any, weights: Any, x: Tensor, residual: Tensor | None) -> Tensor:
            return evaluate(stages, weights, x, residual).contiguous(memory_format=layout(stages.last_out))

        return Plan(run, lambda values: folded(problem, values))


FAMILIES = [DenseConv2d(), DenseConvChain()]
