"""Dense int8, for any mask: it wins on unpruned and lightly pruned layers, and for a few rows.

The weight is held in strips of a few vectors of outputs. A lane is four consecutive inputs of one output, and
a strip is read from start to end. A task is a panel of at most `height` rows of x, which its thread rounds if
it does not hold them yet, by one strip. Nothing is transposed, so a single row costs no padding.

A packed weight is one array of bytes: a float32 scale for each output, then the int32 sum of each output's
levels, which takes the rows' zero points out again, a float32 factor for each input, and then the strips.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.families import Config, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Operands, Problem

from ..batched import DTYPES, dtype_name, round_up, whole_pages
from ..product.int8 import Rounded, channel_factors, divided, round_weights, rounded_operands
from ..tir.stealing import QUEUE_FLOATS
from .call import spmm_run
from .dense_int8_kernel import LINE, SIGNATURE, Tile, build

WIDEST = 1 << 16
"""Inputs. So many products of 254 and 127 still fit in int32."""
_LARGEST_WEIGHT = 1 << 30
_PACKED_AT_ONCE = 1 << 18
"""Entries: few enough to stay in the cache through all the steps of packing."""


def _empty_packed(outs: int, factors: np.ndarray, size: int) -> tuple[Tensor, Rounded]:
    """A packed weight with these factors and room for `size` levels, and views of its other parts."""
    padded = round_up(outs, LINE)
    bounds = np.cumsum([4 * padded, 4 * padded, 4 * round_up(len(factors), LINE)])
    packed = torch.zeros(bounds[-1] + size, dtype=torch.int8, device="cpu")
    scales, totals, own_factors, levels = np.split(packed.numpy(), bounds)
    own_factors.view(np.float32)[: len(factors)] = factors
    return packed, Rounded(levels, scales.view(np.float32)[:outs], totals.view(np.int32)[:outs])


def pack(mask: Mask, width: int, values: Tensor, smoothing: Tensor | None = None) -> Tensor:
    (outs, ins), factors = mask.shape, channel_factors(mask, values, smoothing)
    values = divided(mask, values, factors)
    padded, step = round_up(ins, 4), round_up(max(1, _PACKED_AT_ONCE // ins), width)
    packed, parts = _empty_packed(outs, factors, round_up(outs, width) * padded)
    strips = parts.levels.view(np.int32).reshape(-1, padded // 4, width)
    for top in range(0, outs, step):
        indptr = mask.indptr[top : top + step + 1]
        levels, parts.scales[top : top + step], parts.totals[top : top + step] = round_weights(values, indptr)
        count = len(indptr) - 1
        rows = np.zeros((round_up(count, width), padded), np.int8)
        if len(levels) == count * ins:
            rows[:count, :ins] = levels.reshape(count, ins)
        else:
            starts = np.repeat(np.arange(count) * padded, np.diff(indptr))
            rows.ravel()[starts + mask.indices[indptr[0] : indptr[-1]]] = levels
        quads = rows.view(np.int32).reshape(-1, width, padded // 4)
        strips[top // width : top // width + len(quads)] = quads.transpose(0, 2, 1)
    return packed


class Dense(Family[Cpu]):
    name = "dense_int8"
    op = "spmm"
    precision = "int8"
    layout_version = 2

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        outs, ins = problem.mask.shape
        if problem.dtype not in DTYPES or ins > WIDEST or not 0 < outs * ins <= _LARGEST_WEIGHT:
            return []
        fitting = [height for height in (24, 48, 96, 192) if height == 24 or height * ins <= 2 * device.l2]
        # Of those that take all the rows at once, the tallest serves other row counts best.
        return [{"height": h} for h in fitting[-2:] if h < problem.rows or h == fitting[-1]]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        (outs, ins), tile, rows = problem.mask.shape, Tile.of(device.isa), problem.rows
        panels, strips = -(-rows // config["height"]), -(-outs // tile.width)
        vectors, tasks = strips * tile.vectors, panels * strips
        steps = vectors * -(-ins // 4) * max(2, rows)
        rounding = rows * (ins / device.lanes * 3 + 60) * max(1, device.threads / panels)
        cycles = 1.1 * steps * device.isa["dot_bytes"].cycles + rounding + 3 * rows * vectors
        flops = 8 * device.lanes * steps
        far = outs * ins > device.l2 * device.threads / 2
        return Work(
            flops=flops,
            bytes=rows * (ins + outs) * problem.dtype.itemsize / 4 + far * outs * ins * (1 + panels) / 8,
            fill=2 * problem.mask.nnz * rows / flops,
            imbalance=-(-tasks // device.threads) * device.threads / tasks,
            efficiency=flops / (4 * device.lanes * cycles),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return tir_source(build, isa=device.isa.using("dot_bytes"), dtype=dtype_name(problem))

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> None:
        return None

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, (outs, ins), height = problem.mask, problem.mask.shape, config["height"]
        # From one rounded row of x to the next is an odd number of lines, to use all the cache's sets.
        pitch, tile = (-(-ins // LINE) | 1) * LINE, Tile.of(device.isa)
        worker_size = whole_pages(height * (pitch // 4 + 2) + tile.height * tile.width + QUEUE_FLOATS)
        call = SIGNATURE.bind(kernel, ins=ins, outs=outs, height=height, pitch=pitch, worker_size=worker_size)
        run = spmm_run(problem, call, worker_size)
        return Plan(run, functools.partial(pack, mask, tile.width), any_rank=True, smooths=True)

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        values, x, bias = operands
        return super().reference(
            problem, config, (*rounded_operands(problem.mask, values, x, x.shape[1]), bias)
        )


FAMILIES = [Dense()]
