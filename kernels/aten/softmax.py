"""Masked softmax in plain torch: on the masked tensor whole, or on a compressed one's entries."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends import Device, Work
from sparta_tune.families import Config, Empty, Plan
from sparta_tune.ops import Problem
from sparta_tune.ops.bands import accumulator
from sparta_tune.ops.softmax import entry_rows, segment_softmax, segment_softmax_grad
from sparta_tune.torch_internals import softmax_backward

from .banded import area, layout_of
from .base import DenseFamily


def _work(problem: Problem) -> Work:
    mask = problem.mask
    stored = max(1, mask.nnz if problem["compressed"] else area(mask))
    return Work(
        flops=20 * problem.rows * stored,
        bytes=problem.rows * stored * (41 if problem["compressed"] else 6) * problem.dtype.itemsize,
        fill=mask.nnz / stored,
    )


def _on_kept_entries(problem: Problem, function: Callable[..., Tensor]) -> Plan:
    layout, dtype = layout_of(problem), accumulator(problem.dtype)
    rows = functools.cache(lambda device: entry_rows(problem.mask, device))

    def run(empty: Empty, *operands: Any) -> Tensor:
        *tensors, scale = operands
        values = [layout.values(t).to(dtype) for t in tensors]
        result = function(*values, rows(tensors[0].device), problem.mask.shape[0], scale)
        return layout.from_values(result.to(problem.dtype))

    return Plan(run)


class DenseSoftmax(DenseFamily):
    op = "softmax"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        return _work(problem)

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        if problem["compressed"] or not problem.mask.nnz:
            return _on_kept_entries(problem, segment_softmax)
        layout, has_empty_rows = layout_of(problem), not problem.mask.row_lengths().all()

        def run(empty: Empty, x: Tensor, scale: float) -> Tensor:
            scores = layout.whole(x, -torch.inf)
            if scale != 1:  # Scaling large values before the shift would round their differences away.
                scores = scores.to(accumulator(x.dtype))
                scores.sub_(scores.amax(-1, keepdim=True)).mul_(scale)
            y = scores.softmax(-1).to(x.dtype)
            return layout.from_whole(y) if has_empty_rows else y

        return Plan(run)


class DenseSoftmaxGrad(DenseFamily):
    op = "softmax_grad"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        return _work(problem)

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        if problem["compressed"]:
            return _on_kept_entries(problem, segment_softmax_grad)
        layout, dtype = layout_of(problem), accumulator(problem.dtype)

        def run(empty: Empty, grad: Tensor, y: Tensor, scale: float) -> Tensor:
            slopes = softmax_backward(layout.whole(grad).to(dtype), y.to(dtype))
            return (slopes if scale == 1 else slopes.mul_(scale)).to(y.dtype)

        return Plan(run)


FAMILIES = [DenseSoftmax(), DenseSoftmaxGrad()]
