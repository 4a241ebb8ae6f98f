"""The weight's layout for the panel kernel (`panel_kernel.py`), and the plan that calls it.

Weight rows are cut into chunks of about equal work, and columns into tiles of `depth`. Within one chunk and
tile, rows form slices of `members`, which the kernel runs in step, so that their sums share the registers.
Slices are sorted by length: the loop ends are then predictable, and little padding is needed.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Work
from sparta_tune.backends.cpu import Cpu, scratch
from sparta_tune.families import Config, Empty, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.torch_internals import read_address

from ..batched import offsets_of, segments
from ..signature import Signature

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
LARGEST_OFFSET = 2 * 0xFFFF
"""Offsets into a tile are 16 bits, and count pairs of floats: x86 scales an index by 8 for free."""
QUEUE_FLOATS = 32
"""The end of a worker's scratch holds its queue of tasks (`../tir/stealing.py`)."""
MOST_ENTRIES = 1 << 27
"""With padding, steps must still fit 32 bits."""

CALL = "x y bias scratch rows threads values"
"""The arguments that `spmm_run` passes on each call."""
LISTS = "bounds:int32 lists:int32 starts:int32 targets:uint16"
TOUCHES = "sources:uint16 dead_lists:int32 dead:uint16"
PANEL = Signature(
    CALL, LISTS, "offsets:uint16", TOUCHES, "zero_row ins outs depth chunks panel_size worker_size"
)


@dataclass(frozen=True)
class Slices:
    bounds: np.ndarray
    """Each chunk's first weight row, and the end."""
    lists: np.ndarray
    """The first slice of each chunk's each tile, and the end."""
    starts: np.ndarray
    """Each slice's first step, and the end."""
    targets: np.ndarray
    """Each member's row within its chunk. A padding member has a spare row past the chunk."""
    offsets: np.ndarray
    """Where in the panel's tile each step reads."""
    slots: np.ndarray
    """Where each kept value goes among the `size` packed ones."""
    size: int

    @property
    def arguments(self) -> dict[str, np.ndarray]:
        """Those of `LISTS`."""
        return {"bounds": self.bounds, "lists": self.lists, "starts": self.starts, "targets": self.targets}


def dtype_name(problem: Problem) -> str:
    return str(problem.dtype).removeprefix("torch.")


def chunk_count(problem: Problem, chunk: int, height: int, threads: int) -> int:
    """About `chunk` weight rows to a chunk, in a number that shares out evenly among the threads."""
    outs = problem.mask.shape[0]
    panels = -(-problem.rows // height)
    count = -(-outs // chunk)
    if problem.rows % (height * threads) and panels < 8 * threads:
        count = -(-count // threads) * threads
    return min(count, -(-outs // 16))


def chunk_bounds(mask: Mask, count: int, step: int) -> np.ndarray:
    """Cut the rows at multiples of `step` into about `count` runs of equal work."""
    outs = mask.shape[0]
    # A row costs its transposition, even when empty. Counting at least half the mean bounds a run's length.
    work = mask.indptr + np.arange(outs + 1) * max(8, mask.nnz // (2 * outs))
    cuts = np.searchsorted(work, np.arange(1, count) * (work[-1] / count))
    return np.unique(np.concatenate([[0], np.minimum((cuts + step // 2) // step * step, outs), [outs]]))


def panel_configs(problem: Problem, device: Cpu, vectors: int, depths: Iterable[int]) -> list[Config]:
    """The `depth` and `chunk` knobs, without values that would give one layout twice."""
    outs, ins = problem.mask.shape
    height = vectors * device.lanes
    if problem.dtype not in DTYPES or not outs * ins or problem.mask.nnz > MOST_ENTRIES:
        return []
    deepest = min(-(-ins // 16), LARGEST_OFFSET // height // 16) * 16
    fitting = sorted({min(max(16, depth // 16 * 16), deepest) for depth in depths})
    chunks = {chunk_count(problem, chunk, height, device.threads): chunk for chunk in (4096, 1024, 512, 256)}
    return [{"depth": depth, "chunk": chunk} for depth in fitting for chunk in chunks.values()]


def panel_work(
    problem: Problem, config: Config, device: Cpu, products: float, shared: float, loops: int = 0
) -> Work:
    """The work of `products` weights, padding included, when `shared` of them use each load of the panel.

    `loops` counts the loops in a slice whose ends cannot be predicted.
    """
    outs, ins = problem.mask.shape
    vectors, members, depth = config["vectors"], config["members"], config["depth"]
    height, vector_bytes = vectors * device.lanes, 4 * device.lanes
    panels, tiles = -(-problem.rows // height), -(-ins // depth)
    chunks = chunk_count(problem, config["chunk"], height, device.threads)
    used = -(-problem.rows // device.lanes)

    # Cycles for one panel. A core does two loads or two multiply-adds a cycle, and reads 48 bytes of L2.
    missed = max(0.0, 1 - 0.8 * device.l1 / (min(depth, ins) * vectors * vector_bytes))
    loads = ((vectors + 1) / shared + 1) / 2
    fills = vectors / shared * missed * vector_bytes / 48
    multiply = products * max(loads + fills / 2, fills, vectors / 2, 4 / members)
    segments = outs * tiles * -math.expm1(-products / (outs * tiles * shared**1.5))
    sums = segments * (4 + vectors * vector_bytes / 24 + 10 * loops / members)
    transposes = (outs + ins * min(chunks, max(1, device.threads / panels))) * vectors * 8
    refills = (chunks > 1) * chunks * ins * vectors * vector_bytes / 48
    cycles = (multiply + sums + transposes + refills) * (used + panels) / (vectors + 1)

    resident = 4 * height * (outs / chunks + (ins if chunks > 1 else depth))
    spilled = max(0.0, 1 - 0.6 * device.l2 / resident) * 4 * height * (outs * tiles + ins * chunks)
    weights = products * (4 + 2 / shared) * (1 if products * 6 < device.l2 / 2 else panels / 4 + 1)
    activations = problem.rows * (ins + outs) * problem.dtype.itemsize
    flops = 2 * max(1.0, products) * used * device.lanes
    tasks = panels * chunks
    return Work(
        flops=flops,
        bytes=activations / 2 + weights + spilled * panels / 2,
        fill=2 * problem.mask.nnz * problem.rows / flops,
        imbalance=-(-tasks // device.threads) * device.threads / tasks,
        efficiency=flops / (4 * device.lanes * cycles),
    )


def ranks(groups: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """For sorted group numbers below `count`: each group's size, and each item's position in its group."""
    sizes = np.bincount(groups, minlength=count)
    return sizes, np.arange(len(groups)) - np.repeat(np.cumsum(sizes) - sizes, sizes)


def longest_first(lists: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The order of items by list, and in each list by falling length."""
    return np.argsort(lists * (lengths.max(initial=0) + 1) - lengths, kind="stable")


def by_rows(mask: Mask, bounds: np.ndarray, depth: int, members: int, stride: int) -> Slices:
    """Slices whose members each have their own columns. A column is `stride` offsets after the last."""
    outs, ins = mask.shape
    tiles, chunks = -(-ins // depth), len(bounds) - 1
    tile = mask.indices // depth
    edges = segments(mask, depth)
    first, lengths = edges[:-1], np.diff(edges)
    row = np.repeat(np.arange(outs), np.diff(np.searchsorted(first, mask.indptr)))
    chunk = np.repeat(np.arange(chunks), np.diff(bounds))[row]
    home = chunk * tiles + tile[first]

    order = longest_first(home, lengths)
    sizes, rank = ranks(home[order], chunks * tiles)
    lists = offsets_of(-(-sizes // members))
    slice_of, member = lists[home[order]] + rank // members, rank % members
    starts = offsets_of(lengths[order][member == 0])

    targets = np.full(lists[-1] * members, np.diff(bounds).max())
    targets[slice_of * members + member] = (row - bounds[chunk])[order]
    base = np.empty_like(first)
    base[order] = starts[slice_of] * members + member
    slots = np.repeat(base - first * members, lengths) + np.arange(0, mask.nnz * members, members)
    offsets = np.zeros(starts[-1] * members, dtype=np.uint16)
    offsets[slots] = (mask.indices - tile * depth) * stride
    return Slices(bounds, lists, starts, targets, offsets, slots, len(offsets))


def packer(slots: np.ndarray, size: int, dtype: torch.dtype = torch.float32) -> Callable[[Tensor], Tensor]:
    """A function that puts kept values into their slots among zeros."""
    index = torch.from_numpy(slots.astype(np.int64, copy=False))
    return lambda values: values.new_zeros(size, dtype=dtype).index_copy_(0, index, values.to(dtype))


def whole_pages(floats: int) -> int:
    """Rounded up, so that no two workers' scratch shares a page for the prefetcher to run across."""
    return -(-floats // 1024) * 1024


def panel_plan(problem: Problem, kernel: Any, slices: Slices, height: int, depth: int) -> Plan:
    outs, ins = problem.mask.shape
    chunks, tiles = len(slices.bounds) - 1, -(-ins // depth)
    zero_row = int(np.diff(slices.bounds).max()) + 1
    panel_size = height * depth * (1 if chunks == 1 else tiles)
    worker_size = whole_pages(panel_size + height * (zero_row + 1) + QUEUE_FLOATS)
    call = PANEL.bind(
        kernel,
        **slices.arguments,
        **first_touches(slices, tiles, zero_row),
        offsets=slices.offsets,
        zero_row=zero_row,
        ins=ins,
        outs=outs,
        depth=depth,
        chunks=chunks,
        panel_size=panel_size,
        worker_size=worker_size,
    )
    return Plan(spmm_run(problem, call, worker_size), packer(slices.slots, slices.size), any_rank=True)


def first_touches(slices: Slices, tiles: int, zero_row: int) -> dict[str, np.ndarray]:
    """What saves clearing the sums: the row that each member starts from, and each chunk's untouched rows.

    A row's first slice starts from a row of zeros, and later ones from its own sums.
    """
    members = len(slices.targets) // max(1, slices.lists[-1])
    left = np.repeat(slices.bounds[:-1], np.diff(slices.lists[::tiles]) * members)
    real = np.flatnonzero(slices.targets < zero_row - 1)
    rows = left[real] + slices.targets[real]
    first = np.full(slices.bounds[-1], len(slices.targets))
    np.minimum.at(first, rows, real)
    sources = np.full(len(slices.targets), zero_row, dtype=np.uint16)
    later = real[first[rows] < real]
    sources[later] = slices.targets[later]
    dead = np.flatnonzero(first == len(slices.targets))
    dead_lists = np.searchsorted(dead, slices.bounds)
    within = dead - np.repeat(slices.bounds[:-1], np.diff(dead_lists))
    return {"sources": sources, "dead_lists": dead_lists, "dead": within}


def spmm_run(problem: Problem, call: Callable[..., None], worker_size: int) -> Callable[..., Tensor]:
    """`Plan.run` for a kernel that is bound but for `CALL`, whose workers each take `worker_size` floats."""
    outs, dtype, cpu = problem.mask.shape[0], problem.dtype, torch.device("cpu")
    worker_bytes = 4 * worker_size

    def run(empty: Empty, packed: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        *leading, _ = x.shape
        threads = torch.get_num_threads()
        y = empty((*leading, outs), dtype=dtype, device=cpu)
        call(
            x=x.data_ptr(),
            y=y.data_ptr(),
            bias=0 if bias is None else read_address(bias),
            scratch=scratch(worker_bytes * threads),
            rows=math.prod(leading),
            threads=threads,
            values=packed.data_ptr(),
        )
        return y

    return run
