"""Bitmap storage in plain torch: a strip of the weight is made dense, multiplied and dropped."""

from typing import Any

from sparta_tune.backends import Device, Work
from sparta_tune.families import Config, Plan
from sparta_tune.ops import Problem
from sparta_tune.ops.bitmap import mask_of, product

from .base import DenseFamily
from .spmm import gemm_work


class DenseStrips(DenseFamily):
    op = "bitmap_spmm"

    def work(self, problem: Problem, config: Config, device: Device) -> Work:
        return gemm_work(problem, *problem.mask.matrix_shape)

    def plan(self, problem: Problem, config: Config, device: Device, kernel: Any) -> Plan:
        mask = mask_of(problem)
        return Plan(lambda empty, stored, x, bias: product(mask, stored, x, bias))


FAMILIES = [DenseStrips()]
