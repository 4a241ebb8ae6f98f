"""SpMM in bfloat16 for blocks too small for `bfloat16.py`, such as 4x4, 8x8 and 1x4, on AVX512-BF16.

Two neighbouring bfloat16 columns are as wide as one float32 column. So this is the panel kernel on a weight
of half the columns, with `vdpbf16ps` for its multiply-add, and does up to twice the work in the same time.
A slice's `members` rows have the same columns if they are `shared`, as in `block.py`, and their own if not.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse
import torch

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu
from sparta_tune.families import Config, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

from ..batched import segments
from ..engines import engine_source, engines, rate
from . import block, slices
from .bfloat16 import Bfloat16Spmm

VECTORS, _HEIGHT = 4, 64
_MOST_PAIRS = 0.7
"""For each kept weight. Where few weights have a neighbour, float32 does no more work."""
_MOST_PADDING = 1.25
"""Products for each kept pair, up to which rows gain by sharing their loads."""


def build(engine: str, native: bool, dtype: str, members: int, shared: bool) -> Any:
    from . import pairs_kernel

    return pairs_kernel.build(native, dtype, members, shared)


@functools.lru_cache(maxsize=2)
def _pair_mask(mask: Mask) -> Mask:
    edges, (outs, ins) = segments(mask, 2), mask.shape
    parts = np.ones(len(edges) - 1, bool), mask.indices[edges[:-1]] // 2, np.searchsorted(edges, mask.indptr)
    return Mask(scipy.sparse.csr_array(parts, (outs, ins // 2)))


def _in_pairs(problem: Problem) -> Problem:
    return dataclasses.replace(problem, mask=_pair_mask(problem.mask))


class PairsBfloat16(Bfloat16Spmm):
    name = "pairs_bfloat16"
    layout_version = 1

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        mask = problem.mask
        outs, ins = mask.shape
        if not engines(problem, device) or ins % 2 or not 0 < mask.nnz < outs * ins:
            return
        paired = _in_pairs(problem)
        if paired.mask.nnz > _MOST_PAIRS * mask.nnz:
            return
        in_l1 = device.l1 // (4 * _HEIGHT)
        layouts = slices.panel_configs(paired, device, VECTORS, [in_l1, 3 * in_l1])
        tile = {"vectors": VECTORS, "members": 4, "shared": False}
        for members in (2, 4):
            padding, alike = block.least_padding(paired.mask, members, 1)
            if padding < _MOST_PADDING:
                tile = {"vectors": VECTORS, "members": members, "shared": True, "alike": alike}
        yield from (tile | layout for layout in layouts)

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        paired, sharing = _in_pairs(problem), config["members"] if config["shared"] else 1
        padding = block.least_padding(paired.mask, sharing, 1)[0] if config["shared"] else 1
        work = slices.panel_work(paired, config, device, paired.mask.nnz * padding, sharing)
        return dataclasses.replace(
            work,
            flops=2 * work.flops,
            fill=problem.mask.nnz * problem.rows / work.flops,
            efficiency=work.efficiency * min(2, rate("avx512", device)),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return engine_source(
            build, problem, "avx512", device, members=config["members"], shared=config["shared"]
        )

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, paired, depth = problem.mask, _in_pairs(problem), config["depth"]
        count = slices.chunk_count(paired, config["chunk"], _HEIGHT, device.threads)
        bounds = slices.chunk_bounds(paired.mask, count, 16)
        if config["shared"]:
            layout = block.by_blocks(paired.mask, bounds, config | {"run": 1}, _HEIGHT // 2)
        else:
            layout = slices.by_rows(paired.mask, bounds, depth, config["members"], _HEIGHT // 2)
        slots = 2 * np.repeat(layout.slots, np.diff(segments(mask, 2))) + mask.indices % 2
        plan = slices.panel_plan(paired, kernel, layout, _HEIGHT, depth)
        return dataclasses.replace(plan, pack=slices.packer(slots, 2 * layout.size, torch.bfloat16))


FAMILIES = [PairsBfloat16()]
