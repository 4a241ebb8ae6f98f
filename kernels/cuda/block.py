"""Block-sparse `spmm` and `matmul` on tensor cores.

The sparse matrix is cut into panels of `tile_outs` rows, and each panel's live columns are packed into dense
steps. A weight is packed once; `matmul` packs its values in each call. It wins where neighbouring rows keep
the same columns, in float16, bfloat16 or TF32.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor

from sparta_tune.backends import Work
from sparta_tune.backends.cuda import CudaDevice, Module
from sparta_tune.families import Config, Empty, Plan
from sparta_tune.ops import Problem

from .base import (
    Block,
    CudaFamily,
    block_work,
    ceil_div,
    chunk_size,
    chunked,
    grid,
    has_tensor_cores,
    item_stride,
    up_to,
)
from .layouts import Tiling, panels, value_packer
from .products import as_product, has_small_items, value_sources
from .rows import row_runner, row_stride
from .warp_tiles import WarpTiles, divide

_PACK_THREADS = 256
_EDGE_STEPS = 2
"""Filling the pipeline and writing the result cost a block about as much as this many steps."""


def _tiling(problem: Problem, config: Config) -> Tiling:
    unit = 1 if as_product(problem).x_transposed else chunk_size(problem)
    return Tiling(config["tile_outs"], config["depth"], unit)


def _warp_tiles(problem: Problem, config: Config) -> WarpTiles:
    height, width = config["tile_rows"], config["tile_outs"]
    if as_product(problem).y_transposed:
        height, width = width, height
    return divide(height, width, config["warps"])


class BlockProduct(CudaFamily):
    name = "block"
    template = "product_block"

    def space(self, problem: Problem) -> Iterable[Config]:
        if not has_tensor_cores(problem) or not has_small_items(problem):
            return
        product, chunk = as_product(problem), chunk_size(problem)
        for config in grid(
            tile_outs=up_to((16, 32, 64, 128), product.mask.shape[0]),
            tile_rows=up_to((16, 32, 64, 128, 256), product.rows)[-3:],
            depth=(4 * chunk, 8 * chunk),
            warps=(1, 2, 4, 8),
            stages=(2, 3, 4),
            lean=(False, True),
        ):
            if _warp_tiles(problem, config).legal and _tiling(problem, config).suits(product.mask):
                yield config

    def block(self, problem: Problem, config: Config) -> Block:
        stage = (config["tile_rows"] + config["tile_outs"]) * config["depth"]
        return _warp_tiles(problem, config).block(problem, config, stage)

    def constants(self, problem: Problem, config: Config) -> dict[str, Any]:
        product, tiles = as_product(problem), _warp_tiles(problem, config)
        layout = {"x_transposed": product.x_transposed, "y_transposed": product.y_transposed}
        return {**config, **layout, "warps_down": tiles.down, "warps_across": tiles.across}

    def work(self, problem: Problem, config: Config, device: CudaDevice) -> Work:
        product, rows, outs = as_product(problem), config["tile_rows"], config["tile_outs"]
        steps = _tiling(problem, config).steps(product.mask)
        copies, depth = product.items * ceil_div(product.rows, rows), int(steps.sum()) * config["depth"]
        elements = copies * (depth * (rows + outs) + len(steps) * rows * outs)
        if problem.op == "matmul":
            elements += 4 * product.items * depth * outs
        return block_work(
            problem,
            device,
            self.block(problem, config),
            loads=steps + _EDGE_STEPS,
            copies=copies,
            flops=2 * copies * depth * rows * outs,
            useful=2 * product.items * product.rows * product.mask.nnz,
            traffic=elements * problem.dtype.itemsize,
            rate=_warp_tiles(problem, config).rate(problem, device),
            warps_needed=8 if config["stages"] > 2 else 12,
        )


class BlockSpmm(BlockProduct):
    op = "spmm"

    def plan(self, problem: Problem, config: Config, device: CudaDevice, kernel: Module) -> Plan:
        tiling, block = _tiling(problem, config), self.block(problem, config)
        layout = panels(problem.mask, tiling)
        count, outs = len(layout.spans), problem.mask.shape[0]
        pattern = device.upload(layout.heaviest_first), device.upload(layout.units), count
        fixed = *pattern, outs, row_stride(problem), 0, 0
        launch = kernel.launcher("product_block", block.threads, block.shared_bytes, fixed, by_rows=True)
        run = row_runner(problem, device, launch, count, config["tile_rows"])
        return Plan(run, value_packer(device, layout.places, tiling.area(problem.mask)), any_rank=True)


class BlockMatmul(BlockProduct):
    op = "matmul"

    def plan(self, problem: Problem, config: Config, device: CudaDevice, kernel: Module) -> Plan:
        product, tiling, block = as_product(problem), _tiling(problem, config), self.block(problem, config)
        layout, size = panels(product.mask, tiling), tiling.area(product.mask)
        pack = kernel.launcher("pack_values", _PACK_THREADS)
        launch = kernel.launcher("product_block", block.threads, block.shared_bytes)
        pattern = device.upload(layout.heaviest_first), device.upload(layout.units), len(layout.spans)
        where = np.full(size, -1, np.int32)
        where[layout.places] = value_sources(problem)
        sources, per_block = device.upload(where), _PACK_THREADS * chunk_size(problem)
        sizes = product.rows, product.mask.shape[0]
        shape = sizes[::-1] if product.y_transposed else sizes
        blocks = len(layout.spans) * ceil_div(product.rows, config["tile_rows"])

        def run(empty: Empty, sparse: Tensor, dense: Tensor) -> Tensor:
            x, count, items = chunked(dense), len(sparse), max(len(sparse), len(dense))
            packed = empty((count, size), dtype=x.dtype, device=x.device)
            pack(ceil_div(count * size, per_block), sources, size, sparse, item_stride(sparse), packed, count)
            y = empty((items, *shape), dtype=x.dtype, device=x.device)
            strides = x.shape[2], item_stride(packed), item_stride(x)
            launch(items * blocks, *pattern, sizes[1], *strides, packed, x, None, y, sizes[0])
            return y

        return Plan(run)


FAMILIES = [BlockSpmm(), BlockMatmul()]
