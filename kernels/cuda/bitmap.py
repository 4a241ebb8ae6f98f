"""`bitmap_spmm` on tensor cores. The stored vector, in `sparta_tune/ops/bitmap.py`, is read where it lies.

Only kept values and a bit for each entry cross the memory bus, so it is made for the few rows of decoding,
where reading the weight is the cost. The pattern is uploaded once, as cells of 16 rows by 128 columns: their
bits, and where each row's values start. Int8 levels are widened exactly, and x is not rounded to int8.
"""

from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Work
from sparta_tune.backends.cuda import CudaDevice, Module, Resident
from sparta_tune.families import Config, Empty, Plan
from sparta_tune.masks import BitmapMask, Mask
from sparta_tune.ops import Problem
from sparta_tune.ops.bitmap import GROUP, STORAGES, Stored, mask_of
from sparta_tune.torch_internals import read_address

from .base import CHUNK_BYTES, HALVES, Block, CudaFamily, block_work, ceil_div, grid, up_to
from .layouts import per_mask
from .lowered import InBfloat16
from .rows import row_runner, row_stride

_PANEL = 16
_CELL_BYTES = _PANEL * (GROUP // 8 + 4)
_MANY = {"tile_rows": 64, "warps_down": 4, "warps_across": 1, "stages": 2}
"""The shape of the kernel for more rows than a config's tile holds."""
_MEMORY_OVER_L2 = 2
_SPREAD_CLOCKS = 130
"""About what spreading a cell takes a multiprocessor, from the count of its instructions."""


def cells(mask: BitmapMask) -> np.ndarray:
    """The template's `Cell`s as words: `(panels, groups + 1, 80)`."""
    outs, ins = mask.shape
    height, across = ceil_div(outs, _PANEL) * _PANEL, ceil_div(ins, GROUP) + 1
    bits = np.zeros((height, across * GROUP // 8), np.uint8)
    bits[:outs, : mask.bitmap.shape[1]] = mask.bitmap
    ones = np.unpackbits(np.arange(256, dtype=np.uint8)).reshape(256, 8).sum(1, dtype=np.uint8)
    counts = ones[bits].reshape(height, across, -1).sum(2, dtype=np.int64)
    starts = (counts.cumsum() - counts.ravel()).astype(np.int32)
    parts = [
        part.reshape(-1, _PANEL, across, part.size // counts.size) for part in (bits.view("<i4"), starts)
    ]
    return np.concatenate([part.swapaxes(1, 2).reshape(len(part), across, -1) for part in parts], 2)


@per_mask
def _uploaded_cells(mask: Mask, device: CudaDevice) -> Resident:
    return device.upload(cells(BitmapMask.of(mask)))


def _aligned(values: Tensor) -> Tensor:
    return values.detach().clone() if read_address(values) % CHUNK_BYTES else values


class InPlace(CudaFamily):
    name = "in_place"
    op = template = "bitmap_spmm"

    def space(self, problem: Problem) -> Iterable[Config]:
        (outs, ins), storage = problem.mask.shape, STORAGES.get(problem["storage"])
        # Positions among the values and the cells are 32-bit.
        is_small = max(problem.mask.nnz, (outs + _PANEL) * (ins // GROUP + 2)) < 2**31 - GROUP
        if problem.dtype not in HALVES or storage not in (problem.dtype, torch.int8) or not is_small:
            return []
        configs = grid(
            tile_rows=up_to((8, 16, 32, 64), problem.bucket)[-1:],
            warps_down=up_to((1, 2, 4, 8), outs / _PANEL),
            warps_across=up_to((1, 2, 4, 8), ins / GROUP),
            stages=(2, 3, 4),
        )
        return [config for config in configs if config["warps_down"] * config["warps_across"] <= 16]

    def block(self, problem: Problem, config: Config) -> Block:
        rows, down, across = config["tile_rows"], config["warps_down"], config["warps_across"]
        size, depth = STORAGES[problem["storage"]].itemsize, across * GROUP
        weights = down * (across * _CELL_BYTES + _PANEL * (depth * size + CHUNK_BYTES))
        stage = weights + rows * (2 * depth + 4 * CHUNK_BYTES)
        result = 4 * across * rows * (down * _PANEL + 4)
        return Block(
            32 * down * across, max(config["stages"] * stage, result), 72 + rows * (3 - size) * 3 // 4
        )

    def constants(self, problem: Problem, config: Config) -> dict[str, Any]:
        return {**config, "int8": problem["storage"] == "int8"}

    def work(self, problem: Problem, config: Config, device: CudaDevice) -> Work:
        (outs, ins), rows, down = problem.mask.shape, config["tile_rows"], config["warps_down"]
        tiles, passes = ceil_div(outs, _PANEL * down), ceil_div(problem.rows, rows)
        steps = ceil_div(ins, GROUP * config["warps_across"])
        visited, cell_flops = tiles * down * steps * config["warps_across"], 2 * _PANEL * GROUP * rows
        weight = problem.mask.nnz * STORAGES[problem["storage"]].itemsize + visited * _CELL_BYTES
        return block_work(
            problem,
            device,
            self.block(problem, config),
            loads=np.full(tiles, steps + 2),
            copies=passes,
            flops=passes * visited * cell_flops,
            useful=2 * problem.rows * problem.mask.nnz,
            traffic=weight * (_MEMORY_OVER_L2 + passes - 1) + 2 * tiles * problem.rows * ins,
            rate=cell_flops / (_SPREAD_CLOCKS + 2 * rows),
            warps_needed=16 if config["stages"] > 2 else 24,
        )

    def plan_key(self, problem: Problem, config: Config, device: CudaDevice) -> Hashable:
        return None

    def plan(self, problem: Problem, config: Config, device: CudaDevice, kernel: Module) -> Plan:
        mask = mask_of(problem)
        outs, ins = mask.shape
        pattern = _uploaded_cells(problem.mask, device), ceil_div(ins, GROUP), outs
        has_scales = problem["storage"] == "int8"
        fixed = *pattern, row_stride(problem), *[None] * (not has_scales)

        def runner(name: str, shape: Config) -> Any:
            block, tiles = self.block(problem, shape), ceil_div(outs, _PANEL * shape["warps_down"])
            launch = kernel.launcher(name, block.threads, block.shared_bytes, fixed, by_rows=not has_scales)

            def with_scales(blocks: int, stored: tuple[Tensor, Tensor], *others: Any) -> None:
                launch(blocks, stored[1], stored[0], *others)

            return row_runner(
                problem, device, with_scales if has_scales else launch, tiles, shape["tile_rows"]
            )

        tuned = runner("bitmap_tuned", config)
        many = tuned if config["tile_rows"] == _MANY["tile_rows"] else runner("bitmap_many", _MANY)
        most = 2 * config["tile_rows"] * ins

        def run(empty: Empty, stored: Stored, x: Tensor, bias: Tensor | None) -> Tensor:
            stored = (_aligned(stored[0]), stored[1]) if isinstance(stored, tuple) else _aligned(stored)
            y: Tensor = (tuned if x.numel() <= most else many)(empty, stored, x, bias)
            return y

        return Plan(run, any_rank=True)


class InPlaceBfloat16(InBfloat16):
    """For other inputs, where the user has already stored the weight in bfloat16 or int8."""

    precision = None
    rounds_first = False

    def serves(self, problem: Problem) -> bool:
        served = {"bfloat16": (torch.float32, torch.float16), "int8": (torch.float32,)}
        return problem.dtype in served.get(problem["storage"], ())


FAMILIES = [InPlace(), InPlaceBfloat16(InPlace())]
