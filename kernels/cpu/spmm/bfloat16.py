"""Block SpMM in bfloat16, on AMX or AVX512-BF16, with sums in float32.

The weight's rows form groups of `width`, and each group has a list of its blocks that keep anything. A block
is 32 columns deep on AMX and 2 on vectors, which covers any deeper one exactly. With `live_rows` or
`live_columns`, dead ones are left out before the blocks are cut. That costs no pass of its own: columns are
picked as x is copied into strips, and rows are spread as the sums go to y.

It wins on block pruning with at least 16 rows to a block, and on dead rows and columns. `panel` rows of x and
`chunk` groups of the weight are what a core's L2 cache holds at a time.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu
from sparta_tune.families import Config, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Operands, Problem

from ..batched import offsets_of, round_up, whole_pages
from ..engines import PIECE, STATE_BYTES, Blocks, engine_source, engines, rate
from ..product import slices
from ..tir.stealing import QUEUE_FLOATS
from .bfloat16_kernel import DEPTHS, SIGNATURE, build
from .call import spmm_run

_MOST_PADDING = {"amx": 32, "avx512": 8}
"""Products per kept weight, past which float32 kernels always win. A tiny mask is tried all the same."""
_MOST_COLUMNS, _LARGEST_WEIGHT = 1 << 17, 1 << 30
_MOST_CELLS = 4096
"""Entries of the weight for each kept one. Blocks are counted in a dense table, which must stay small."""


@functools.lru_cache(maxsize=8)
def _kept(mask: Mask, axis: int, only_live: bool) -> np.ndarray:
    """The rows or columns that blocks are cut from."""
    if not only_live or mask.nnz == mask.shape[0] * mask.shape[1]:
        return np.arange(mask.shape[axis])
    return np.flatnonzero(np.bincount(mask.indices) if axis else mask.row_lengths())


def _positions(kept: np.ndarray, size: int) -> np.ndarray:
    """Each row's or column's position among the kept ones. A dead one has that of the last before it."""
    return np.maximum(0, np.searchsorted(kept, np.arange(size), side="right") - 1).astype(np.int32)


@functools.lru_cache(maxsize=4)
def _group_columns(mask: Mask, width: int, live_rows: bool) -> np.ndarray:
    """`(groups, columns)`: whether any of a group's rows keeps the column."""
    outs, ins = mask.shape
    group = _positions(_kept(mask, 0, live_rows), outs) // width
    if mask.nnz == outs * ins:
        return np.ones((group[-1] + 1, ins), dtype=bool)
    edges = mask.indptr[np.searchsorted(group, np.arange(group[-1] + 2))]
    merged = scipy.sparse.csr_array((np.ones(mask.nnz, bool), mask.indices, edges), (len(edges) - 1, ins))
    return np.asarray(merged.toarray())


def _occupied(mask: Mask, width: int, depth: int, live_rows: bool, live_columns: bool) -> np.ndarray:
    """`(groups, blocks in a row)`: whether each block keeps anything."""
    columns = _group_columns(mask, width, live_rows)[:, _kept(mask, 1, live_columns)]
    padded = np.pad(columns, [(0, 0), (0, -columns.shape[1] % depth)])
    return np.asarray(padded.reshape(len(padded), -1, depth).any(2))


@functools.lru_cache(maxsize=64)
def _count(mask: Mask, width: int, depth: int, live_rows: bool, live_columns: bool) -> int:
    return int(np.count_nonzero(_occupied(mask, width, depth, live_rows, live_columns)))


def _blocks(config: Config) -> Blocks:
    return Blocks(config["engine"], config["width"], DEPTHS[config["engine"]])


def _cut(config: Config) -> tuple[int, int, bool, bool]:
    return config["width"], DEPTHS[config["engine"]], config["live_rows"], config["live_columns"]


def _best_cut(mask: Mask, width: int, depth: int) -> tuple[int, bool, bool]:
    """The fewest blocks, and whether they leave out the dead rows, and the dead columns.

    Leaving out a stray dead row of a block-pruned weight would shift all the blocks after it.
    """
    rows, columns = ({False, len(_kept(mask, axis, True)) < mask.shape[axis]} for axis in (0, 1))
    return min((_count(mask, width, depth, r, c), r, c) for r in rows for c in columns)


def _tilings(problem: Problem, cut: Config, products: int, device: Cpu) -> list[Config]:
    """In a chunk of 1, the blocks stay in L1 as strips pass. In a larger one, the strip does."""
    height, columns = _blocks(cut).height, len(_kept(problem.mask, 1, cut["live_columns"]))
    groups = -(-len(_kept(problem.mask, 0, cut["live_rows"])) // cut["width"])
    strips = (device.l2 // share // (2 * columns * height) for share in (8, 4, 2))
    panels = {height * max(1, min(count, -(-problem.rows // height))) for count in strips}
    fitting = (device.l2 // share * groups // (2 * products) for share in (16, 4))
    chunks = {1, *(max(1, min(count, groups // (4 * device.threads))) for count in fitting)}
    return [{"panel": panel, "chunk": chunk} for panel in sorted(panels) for chunk in sorted(chunks)]


@dataclass(frozen=True)
class Moves:
    """Each moves values from one piece of 32 to another, in every row of a strip."""

    table: np.ndarray
    """For each move: its source piece, its target piece, and the bits of the target that it writes."""
    picks: np.ndarray
    """For each move and place in its target: the place in its source, or -1 for a zero."""


def _moves(pieces: np.ndarray, places: np.ndarray) -> Moves:
    """The moves that give position `i` the value at `places[i]` of `pieces[i]`. The pieces are in order."""
    target, within = np.divmod(np.arange(len(pieces)), PIECE)
    opens = (within == 0) | (np.diff(pieces, prepend=-1) != 0)
    first, move = np.flatnonzero(opens), np.cumsum(opens) - 1
    picks = np.full((len(first), PIECE), -1, dtype=np.int8)
    picks[move, within] = places
    return Moves(np.stack([pieces[first], target[first], np.add.reduceat(1 << within, first)], 1), picks)


def _packer(mask: Mask, config: Config, occupied: np.ndarray) -> Callable[[Tensor], Tensor]:
    """Blocks are packed in the order of their groups, each as `(depth / 2, width, 2)`."""
    (outs, ins), (width, depth, live_rows, live_columns) = mask.shape, _cut(config)

    def pack_whole(values: Tensor) -> Tensor:
        weight = torch.nn.functional.pad(
            values.view(outs, ins).bfloat16(), (0, -ins % depth, 0, -outs % width)
        )
        return weight.view(torch.int32).unflatten(0, (-1, width)).mT.contiguous()

    if mask.nnz == outs * ins:
        return pack_whole
    group, member = np.divmod(_positions(_kept(mask, 0, live_rows), outs).astype(np.int64), width)
    block, within = np.divmod(_positions(_kept(mask, 1, live_columns), ins), depth)
    corners = (np.cumsum(occupied) - 1) * (width * depth)
    lengths = mask.row_lengths()
    slots = corners[np.repeat(group * occupied.shape[1], lengths) + block[mask.indices]]
    slots += (within // 2 * (2 * width) + within % 2)[mask.indices]
    size = np.count_nonzero(occupied) * width * depth
    return slices.packer(slots + np.repeat(2 * member, lengths), int(size), torch.bfloat16)


class BlockBfloat16(Family[Cpu]):
    """It rounds the weight and x, but neither the bias nor a wider result."""

    name = "block_bfloat16"
    op = "spmm"
    precision = "bfloat16"
    layout_version = 1

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        values, x, bias = operands
        return super().reference(problem, config, (values.bfloat16(), x.bfloat16(), bias))

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        mask = problem.mask
        outs, ins = mask.shape
        if ins > _MOST_COLUMNS or not 0 < outs * ins <= min(_LARGEST_WEIGHT, _MOST_CELLS * mask.nnz):
            return
        for engine in engines(problem, device):
            wider = math.inf
            for width in (32, 16):
                count, rows, columns = _best_cut(mask, width, DEPTHS[engine])
                products = count * width * DEPTHS[engine]
                # Narrow blocks are slower, so they must save some of the work.
                if products < 0.9 * wider and products <= _MOST_PADDING[engine] * max(mask.nnz, 1024):
                    cut = {"engine": engine, "width": width, "live_rows": rows, "live_columns": columns}
                    yield from (cut | tiling for tiling in _tilings(problem, cut, products, device))
                wider = products

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        mask, engine, width = problem.mask, config["engine"], config["width"]
        (outs, ins), height = mask.shape, _blocks(config).height
        products = _count(mask, *_cut(config)) * width * DEPTHS[engine]
        groups = -(-len(_kept(mask, 0, config["live_rows"])) // width)
        # AMX multiplies whole strips. On vectors, fewer than four rows wait for each other's latency.
        rows = round_up(problem.rows, height) if engine == "amx" else max(3, problem.rows)
        panels = -(-problem.rows // config["panel"])
        tasks = panels * -(-groups // config["chunk"])
        speed = 4 * device.lanes * rate(engine, device) * (1 if width == PIECE else 0.7)
        moves = groups + outs / PIECE + ins / PIECE * max(1, device.threads / panels)
        cycles = 2 * products * rows / speed + 2 * moves * problem.rows
        # Later panels fetch the weight while they multiply, which hides most of the wait.
        weights = 2 * products * (1 if products < device.l2 / 4 else 1 + (panels - 1) / 10)
        return Work(
            flops=2 * products * rows,
            bytes=0.7 * weights + problem.rows * (ins + outs) * problem.dtype.itemsize / 4,
            fill=mask.nnz * problem.rows / (products * rows),
            imbalance=round_up(tasks, device.threads) / tasks,
            efficiency=2 * products * rows / (4 * device.lanes * cycles),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return engine_source(build, problem, config["engine"], device, width=config["width"])

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, (width, depth, live_rows, live_columns) = problem.mask, _cut(config)
        (outs, ins), height = mask.shape, _blocks(config).height
        occupied = _occupied(mask, *_cut(config))
        lengths, groups = occupied.sum(1), len(occupied)
        piece, within = np.divmod(np.nonzero(occupied)[1] * depth, PIECE)

        fills = _moves(*np.divmod(_kept(mask, 1, live_columns), PIECE))
        # A piece's first move writes all of it, so that the last piece is padded with zeros.
        fills.table[np.diff(fills.table[:, 1], prepend=-1) > 0, 2] = (1 << PIECE) - 1
        group, member = np.divmod(_positions(_kept(mask, 0, live_rows), outs), width)
        spreads = _moves(group, np.where(mask.row_lengths() > 0, member, -1))
        lists = np.searchsorted(spreads.table[:, 0], np.arange(groups + 1))

        costs = offsets_of(lengths * depth + PIECE * np.diff(lists))
        chunks = -(-groups // config["chunk"])
        bounds = np.unique(np.searchsorted(costs, np.arange(chunks + 1) * costs[-1] // chunks))
        strip_bytes, strips = 2 * height * PIECE * (int(fills.table[-1, 1]) + 1), config["panel"] // height
        worker_size = whole_pages(
            (STATE_BYTES + strips * strip_bytes) // 4 + 2 * height * width + QUEUE_FLOATS
        )
        call = SIGNATURE.bind(
            kernel,
            bounds=bounds,
            starts=offsets_of(lengths),
            offsets=2 * (piece * height * PIECE + within),
            lists=lists,
            fills=fills.table,
            fill_picks=fills.picks,
            spreads=spreads.table,
            spread_picks=spreads.picks,
            ins=ins,
            outs=outs,
            fill_count=len(fills.table),
            strip_bytes=strip_bytes,
            panel_strips=strips,
            chunks=len(bounds) - 1,
            worker_size=worker_size,
        )
        run = spmm_run(problem, call, worker_size)
        return Plan(run, _packer(mask, config, occupied), any_rank=True)


FAMILIES = [BlockBfloat16()]
