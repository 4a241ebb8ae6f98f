"""`spmm` for one to a few rows, as in decoding, where the time is that of reading the weight.

Each weight row is whole chunks of values, with 16-bit columns where they fit. Rows are taken longest first,
so that those in a warp are about equally long.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sparta_tune.backends import Work
from sparta_tune.backends.cuda import CudaDevice, Module
from sparta_tune.families import Config, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

from .base import Block, CudaFamily, block_work, ceil_div, chunk_size, grid, up_to
from .layouts import per_mask, sorted_spans, starts_of, value_packer
from .rows import row_runner, row_stride

_MOST_ROWS = 32
_MEMORY_OVER_L2 = 2
"""The weight comes from memory, at about half the rate of L2, in which traffic is counted."""


def _column_bytes(problem: Problem) -> int:
    return 2 if problem.mask.shape[1] <= 1 << 16 else 4


@per_mask
def _sorted_chunks(mask: Mask, chunk: int) -> np.ndarray:
    return -np.sort(-ceil_div(mask.row_lengths(), chunk))


def _places(mask: Mask, chunk: int, lanes: int) -> np.ndarray:
    """Entries are dealt across the lanes' chunks, so that one gather reads neighbouring columns of x."""
    lengths = mask.row_lengths()
    chunks = ceil_div(lengths, chunk)
    round_, rank = np.divmod(np.arange(mask.nnz) - np.repeat(mask.indptr[:-1], lengths), lanes * chunk)
    element, lane = np.divmod(rank, np.minimum(lanes, np.repeat(chunks, lengths) - round_ * lanes))
    return (np.repeat(starts_of(chunks), lengths) + round_ * lanes + lane) * chunk + element


class GemvSpmm(CudaFamily):
    name = "gemv"
    op = "spmm"
    template = "spmm_gemv"

    def space(self, problem: Problem) -> Iterable[Config]:
        if problem.rows > _MOST_ROWS:
            return []
        longest = int(_sorted_chunks(problem.mask, chunk_size(problem))[0])
        return grid(
            rows=up_to([n for n in (1, 2, 4, 8) if n <= chunk_size(problem)], problem.rows)[-2:],
            lanes=up_to((4, 8, 16, 32), longest),
            unroll=(1, 2, 4),
            threads=(128, 256, 512),
            stage_x=(True, False),
        )

    def block(self, problem: Problem, config: Config) -> Block:
        chunk = chunk_size(problem)
        staged = config["rows"] * ceil_div(problem.mask.shape[1], chunk) * chunk * problem.dtype.itemsize
        registers = config["unroll"] * (4 + chunk * _column_bytes(problem) // 4) + 6 * config["rows"] + 20
        return Block(config["threads"], staged if config["stage_x"] else 0, registers)

    def constants(self, problem: Problem, config: Config) -> dict[str, Any]:
        return {**config, "wide_columns": _column_bytes(problem) == 4}

    def work(self, problem: Problem, config: Config, device: CudaDevice) -> Work:
        block, chunk, lanes = self.block(problem, config), chunk_size(problem), config["lanes"]
        chunks = _sorted_chunks(problem.mask, chunk)
        rounds = ceil_div(chunks[:: block.threads // lanes], lanes)
        passes = ceil_div(problem.rows, config["rows"])
        weight = int(chunks.sum()) * chunk * (problem.dtype.itemsize + _column_bytes(problem))
        # A warp's gather takes about three clocks in shared memory, and five for each row through L1.
        gather_clocks = 2 + config["rows"] if config["stage_x"] else 5 * config["rows"]
        return block_work(
            problem,
            device,
            block,
            loads=rounds + 1,
            copies=passes,
            flops=2 * passes * config["rows"] * int(rounds.sum()) * block.threads * chunk,
            useful=2 * problem.rows * problem.mask.nnz,
            traffic=weight * (_MEMORY_OVER_L2 + passes - 1) + passes * len(rounds) * block.shared_bytes,
            rate=64 * config["rows"] / gather_clocks,
            warps_needed=64 // config["unroll"],
        )

    def plan(self, problem: Problem, config: Config, device: CudaDevice, kernel: Module) -> Plan:
        mask, chunk, block = problem.mask, chunk_size(problem), self.block(problem, config)
        chunks, places = ceil_div(mask.row_lengths(), chunk), _places(mask, chunk, config["lanes"])
        columns = np.zeros(chunks.sum() * chunk, f"u{_column_bytes(problem)}")
        columns[places] = mask.indices
        # A whole number of words, whatever the width of a column.
        pattern = device.upload(sorted_spans(chunks)), device.upload(columns.view(np.int32))
        outs, in_chunks = mask.shape[0], bool(block.shared_bytes)
        fixed = *pattern, row_stride(problem, in_chunks), outs
        launch = kernel.launcher("spmm_gemv", block.threads, block.shared_bytes, fixed, by_rows=True)
        groups = ceil_div(outs, block.threads // config["lanes"])
        run = row_runner(problem, device, launch, groups, config["rows"], in_chunks)
        return Plan(run, value_packer(device, places, len(columns)), any_rank=True)


FAMILIES = [GemvSpmm()]
