"""Fused attention in bfloat16, on AMX or AVX512-BF16, with sums and the softmax in float32.

The mask is cut into blocks of 32 queries by 32 keys. A tile of queries has a list of the blocks that keep
anything, with 32 bits for each query, and takes up to `span` of them at a time with an online softmax. It
wins where those blocks are well filled: windows, blocks and causal masks.

A worker packs a block's keys and values when it first needs them, into one of `slots` places that are reused
in turn. There are as many as the widest tile spans, so a window's stay in the core's cache.
"""

import functools
import itertools
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Operands, Problem
from sparta_tune.ops.attention import MAX_HEAD_SIZE, heads_per_mask

from .. import batched
from ..batched import round_up
from ..engines import PIECE, STATE_BYTES, engine_source, engines, rate, rounded_tolerance
from ..matmul.packing import workspace
from ..tir.stealing import QUEUE_FLOATS
from .bfloat16_kernel import BLOCK_BYTES, SCORES_PITCH, SIGNATURE, WEIGHTS_PITCH, build

_SPANS = (4, 6, 12)
_LEAST_FILL = 0.03
_MOST_PACKED = 32 << 20
"""Bytes of keys and values that one worker may hold."""
_TILE_COST = 1
"""Blocks that take as long as reading and writing a tile's queries."""
_SOFTMAX_CYCLES = 400
"""For a block. A span's upkeep, and a tile's, take about as long."""


@dataclass(frozen=True)
class _Lists:
    starts: np.ndarray
    blocks: np.ndarray
    slots: int


def _row_runs(mask: Mask) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each query's keys in one block: the first entry, the block among all the tiles', and the query."""
    queries, keys = mask.shape[-2:]
    first = batched.segments(mask, PIECE)[:-1]
    matrix, query = np.divmod(np.searchsorted(mask.indptr, first, side="right") - 1, queries)
    tile = matrix * -(-queries // PIECE) + query // PIECE
    return first, tile * -(-keys // PIECE) + mask.indices[first] // PIECE, query % PIECE


@functools.lru_cache(maxsize=4)
def _lists(mask: Mask) -> _Lists:
    queries, keys = mask.shape[-2:]
    tile, blocks = np.divmod(np.unique(_row_runs(mask)[1]), -(-keys // PIECE))
    starts = np.searchsorted(tile, np.arange(mask.matrix_shape[0] // queries * -(-queries // PIECE) + 1))
    return _Lists(starts, blocks, int((blocks - blocks[starts[tile]]).max(initial=0)) + 1)


def _bits(mask: Mask) -> np.ndarray:
    first, cells, queries = _row_runs(mask)
    listed, entries = np.unique(cells, return_inverse=True)
    bits = np.zeros((len(listed), PIECE), dtype=np.uint32)
    bits[entries, queries] = np.add.reduceat(np.uint32(1) << (mask.indices % PIECE).astype(np.uint32), first)
    return bits


def _pieces(problem: Problem) -> tuple[int, int]:
    return -(-problem["dim"] // PIECE), -(-problem["value_dim"] // PIECE)


class TiledBfloat16(Family[Cpu]):
    name = "tiled_bfloat16"
    op = "attention"
    precision = "bfloat16"
    layout_version = 1

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        mask, offered = problem.mask, engines(problem, device)
        if not offered or not mask.nnz or max(problem["dim"], problem["value_dim"]) > MAX_HEAD_SIZE:
            return []
        lists = _lists(mask)
        filled = mask.nnz >= _LEAST_FILL * PIECE * PIECE * len(lists.blocks)
        if not filled or lists.slots * sum(_pieces(problem)) * BLOCK_BYTES > _MOST_PACKED:
            return []
        longest = int(np.diff(lists.starts).max())
        spans = sorted({min(span, longest) for span in _SPANS})
        return [{"engine": engine, "span": span} for engine in offered for span in spans]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        lengths, copies = np.diff(_lists(problem.mask).starts), problem.rows * heads_per_mask(problem)
        blocks, spans = int(lengths.sum()), int((-(-lengths // config["span"])).sum())
        flops = 2 * blocks * sum(_pieces(problem)) * PIECE**3
        cycles = flops / (4 * device.lanes * rate(config["engine"], device))
        cycles += _SOFTMAX_CYCLES * (blocks + spans + len(lengths))
        rows = problem.rows * problem["heads"] * sum(problem.mask.shape[-2:])
        return Work(
            flops=copies * flops,
            bytes=rows * (problem["dim"] + problem["value_dim"]) * problem.dtype.itemsize / 2,
            fill=problem.mask.nnz / (blocks * PIECE * PIECE),
            imbalance=batched.imbalance(lengths + _TILE_COST, copies, device),
            efficiency=flops / (4 * device.lanes * cycles),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return engine_source(build, problem, config["engine"], device)

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        return super().reference(problem, config, (*(t.bfloat16() for t in operands[:3]), *operands[3:]))

    def tolerance(self, problem: Problem) -> float:
        return rounded_tolerance(problem)  # the softmax's weights are rounded too

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, span, (deep, wide) = problem.mask, config["span"], _pieces(problem)
        lists, bits = _lists(mask), _bits(mask)
        costs = np.tile(np.diff(lists.starts) + _TILE_COST, heads_per_mask(problem))
        parts, tiles = batched.shares(costs, device, per_thread=32), len(costs) // problem["heads"]
        sizes = {
            "strip_at": deep * BLOCK_BYTES,
            "scores_at": span * SCORES_PITCH,
            "weights_at": span * WEIGHTS_PITCH,
            "sums_at": wide * 2 * BLOCK_BYTES,
            "rows_at": 3 * PIECE * 64,
            "tags_at": round_up(16 * lists.slots, 64),
            "packed_at": lists.slots * (deep + wide) * BLOCK_BYTES,
        }
        *places, end = itertools.accumulate(sizes.values(), initial=STATE_BYTES)
        worker_bytes = round_up(end + 4 * QUEUE_FLOATS, 4096)
        call = SIGNATURE.bind(
            kernel,
            **dict(zip(sizes, places, strict=True)),
            **{name: problem[name] for name in ("heads", "kv_heads", "dim", "value_dim")},
            parts=len(parts) - 1,
            shares=parts,
            queries=mask.shape[-2],
            keys=mask.shape[-1],
            units=tiles,
            mask_stride=tiles if mask.ndim == 3 else 0,
            span=span,
            slots=lists.slots,
            worker_bytes=worker_bytes,
            starts=lists.starts,
            blocks=lists.blocks,
            places=lists.blocks % lists.slots,
            partial=np.count_nonzero(~bits, axis=1) > 0,
            bits=bits,
        )

        def run(empty: Empty, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None, scale: float) -> Any:
            out = empty((*q.shape[:3], v.shape[3]), dtype=q.dtype, device=q.device)
            lse = empty(q.shape[:3], dtype=torch.float32, device=q.device)
            threads = torch.get_num_threads()
            (memory,), _held = workspace(worker_bytes // 4 * threads)
            call(
                q=q.data_ptr(),
                k=k.data_ptr(),
                v=v.data_ptr(),
                out=out.data_ptr(),
                lse=lse.data_ptr(),
                scale=scale,
                key_mask=0 if key_mask is None else key_mask.data_ptr(),
                scratch=memory,
                batch=len(q),
                threads=threads,
            )
            return out, lse

        return Plan(run)


FAMILIES = [TiledBfloat16()]
