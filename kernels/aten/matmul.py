"""Masked products as dense ones: whole, or where that would not fit, in bands without empty columns."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends import Device, Work
from sparta_tune.families import Config, Empty, Plan
from sparta_tune.ops import Problem, strips
from sparta_tune.ops.matmul import banded_matmul, banded_sddmm, flip

from .banded import area, banded_area, fits, layout_of, product_work
from .base import DenseFamily


def _in_runs(problem: Problem, product: Callable[[Tensor, Tensor], Tensor]) -> Plan:
    """`product` on as many batch items at a time as fit whole."""
    elements = area(problem.mask) // 4

    def run(empty: Empty, a: Tensor, b: Tensor) -> Tensor:
        runs = strips(max(len(a), len(b)), elements)
        if len(runs) == 1 or not problem["compressed"] or problem["shared"] == "sparse":
            return product(a, b)
        return torch.cat([product(*(t[i:j] if len(t) > 1 else t for t in (a, b))) for i, j in runs])

    return Plan(run)


def _product(a: Tensor, b: Tensor) -> Tensor:
    # As a matrix, a shared second factor lets torch fold the batch into one product.
    return (a @ b[0] if len(b) == 1 else torch.bmm(a.expand(len(b), -1, -1), b)).contiguous()


class DenseMatmul(DenseFamily):
    op = "matmul"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        mask = problem.mask
        return product_work(problem, area(mask) if fits(mask) else banded_area(mask), problem["width"])

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        layout = layout_of(problem)
        if not fits(problem.mask):
            return Plan(
                lambda empty, a, b: banded_matmul(problem, layout.bands(b.device), layout.values(a), b)
            )
        flip_sparse, flip_dense, flip_out = (problem[f"transpose_{t}"] for t in ("sparse", "dense", "out"))

        def product(sparse: Tensor, dense: Tensor) -> Tensor:
            left, right = flip(layout.whole(sparse), flip_sparse), flip(dense, flip_dense)
            return _product(right.mT, left.mT) if flip_out else _product(left, right)

        return _in_runs(problem, product)


class DenseSddmm(DenseFamily):
    op = "sddmm"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        mask = problem.mask
        return product_work(problem, area(mask) if fits(mask) else banded_area(mask), problem["depth"])

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        layout, flip_a, flip_b = layout_of(problem), problem["transpose_a"], problem["transpose_b"]
        if not fits(problem.mask):
            return Plan(
                lambda empty, a, b: layout.from_values(banded_sddmm(problem, layout.bands(a.device), a, b))
            )
        return _in_runs(problem, lambda a, b: layout.from_whole(_product(flip(a, flip_a), flip(b, flip_b))))


FAMILIES = [DenseMatmul(), DenseSddmm()]
