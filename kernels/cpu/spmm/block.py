"""SpMM for weights whose rows keep the same columns: blocks of `members` rows by `run` columns.

A block's rows share each load of the activation panel, so the kernel runs at nearly the machine's
multiply-add rate, zeros in a block included. It wins where blocks are more than about half full: block
pruning, and whole dead rows and columns. The mask need not be aligned to the block.
"""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np
import scipy.sparse

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.families import Config, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

from ..batched import offsets_of
from . import slices

_MOST_PADDING = 1.8
"""Products per kept weight. Past it a block never wins; a tiny mask tries them all the same."""
_SAMPLED_STRIPS, _STRIP_ROWS = 4, 96
_MOST_MARKS = 64
"""For each entry. Up to so many, marking cells is quicker than sorting them."""


def build(lanes: int, vectors: int, members: int, run: int, dtype: str) -> Any:
    from . import panel_kernel
    from .slices_kernel import Tile, together

    return panel_kernel.build(Tile(lanes, vectors, members, run), dtype, together)


def _groups(mask: Mask, breaks: np.ndarray, members: int, alike: bool) -> np.ndarray:
    """Each row's group, in rising order. A group never spans one of the `breaks`, and an empty row has none.

    Groups are cut at multiples of `members`, or, if `alike`, from runs of non-empty rows with one pattern.
    """
    live = np.flatnonzero(mask.row_lengths())
    opens = np.diff(np.searchsorted(breaks, live, side="right"), prepend=-1) > 0
    if alike:
        opens |= _opens_pattern(mask)
        opens = slices.ranks(np.cumsum(opens), 0)[1] % members == 0
    else:
        opens |= np.diff(live // members, prepend=-1) > 0
    group = np.full(mask.shape[0], -1)
    group[live] = np.cumsum(opens) - 1
    return group


@functools.lru_cache(maxsize=1)
def _opens_pattern(mask: Mask) -> np.ndarray:
    """Whether each non-empty row keeps other columns than the one before."""
    live = np.flatnonzero(mask.row_lengths())
    noise = np.random.default_rng(0).integers(1 << 40, size=mask.shape[1])
    patterns = np.add.reduceat(noise.take(mask.indices), mask.indptr[live]) if len(live) else live
    return np.asarray(np.diff(patterns, prepend=-1) != 0)


@functools.lru_cache(maxsize=64)
def _blocks_per_entry(sample: Mask, members: int, run: int, alike: bool) -> float:
    group = _groups(sample, np.zeros(1), members, alike)
    cells = np.repeat(group * sample.shape[1], sample.row_lengths()) + sample.indices // run
    if (size := (group.max(initial=0) + 1) * sample.shape[1]) > _MOST_MARKS * sample.nnz:
        return float(np.count_nonzero(np.diff(np.sort(cells), prepend=-1)) / max(1, sample.nnz))
    marks = np.zeros(size, dtype=bool)
    marks[cells] = True
    return float(np.count_nonzero(marks) / max(1, sample.nnz))


@functools.lru_cache(maxsize=1)
def _sample(mask: Mask) -> Mask:
    """A few strips of rows, which show the block structure at a fraction of the cost."""
    strips = -(-mask.shape[0] // _STRIP_ROWS)
    if strips <= _SAMPLED_STRIPS:
        return mask
    chosen = np.unique(
        np.searchsorted(mask.indptr, (np.arange(_SAMPLED_STRIPS) + 0.5) * mask.nnz / _SAMPLED_STRIPS)
    )
    rows = np.flatnonzero(np.isin(np.arange(mask.shape[0]) // _STRIP_ROWS, (chosen - 1) // _STRIP_ROWS))
    return Mask(scipy.sparse.csr_array(mask.to_scipy()[rows]))


def blocks_per_entry(mask: Mask, members: int) -> float:
    """For blocks of one column and `members` rows, cut at the multiples of `members`."""
    return _blocks_per_entry(_sample(mask), members, 1, False)


def least_padding(mask: Mask, members: int, run: int) -> tuple[float, bool]:
    """Products for each kept weight under the better way to group the rows, and whether that is `alike`."""
    blocks, alike = min((_blocks_per_entry(_sample(mask), members, run, a), a) for a in (False, True))
    return blocks * members * run, alike


def is_worth_trying(mask: Mask, padding: float) -> bool:
    return mask.nnz > 0 and (padding <= _MOST_PADDING or mask.nnz < 4096)


def by_blocks(mask: Mask, bounds: np.ndarray, config: Config, stride: int) -> slices.Slices:
    """Slices whose members share their columns: one group of rows in one tile."""
    members, run, depth = config["members"], config["run"], config["depth"]
    tiles, columns = -(-mask.shape[1] // depth), -(-mask.shape[1] // run)
    group = _groups(mask, bounds, members, config["alike"])
    live = np.flatnonzero(group >= 0)
    member = np.zeros_like(group)
    member[live] = slices.ranks(group[live], 0)[1]
    chunk = np.searchsorted(bounds, live, side="right") - 1
    group_targets = np.full((group.max() + 1, members), np.diff(bounds).max())
    group_targets[group[live], member[live]] = live - bounds[chunk]
    group_chunk = chunk[member[live] == 0]

    lengths = mask.row_lengths()
    blocks, block_of = np.unique(
        np.repeat(group, lengths) * columns + mask.indices // run, return_inverse=True
    )
    tile, within = np.divmod(blocks % columns * run, depth)
    segments, first, sizes = np.unique(
        blocks // columns * tiles + tile, return_index=True, return_counts=True
    )
    home = group_chunk[segments // tiles] * tiles + segments % tiles
    order = slices.longest_first(home, sizes)
    starts = offsets_of(sizes[order])
    shift = np.empty_like(first)
    shift[order] = starts[:-1] - first[order]
    step = np.repeat(shift, sizes) + np.arange(len(blocks))

    offsets = np.empty(len(blocks), dtype=np.uint16)
    offsets[step] = within * stride
    slots = (step[block_of] * run + mask.indices % run) * members + np.repeat(member, lengths)
    lists = offsets_of(np.bincount(home, minlength=(len(bounds) - 1) * tiles))
    targets = group_targets[segments[order] // tiles].ravel()
    return slices.Slices(bounds, lists, starts, targets, offsets, slots, len(blocks) * run * members)


class Block(Family[Cpu]):
    name = "block"
    layout_version = 1
    op = "spmm"

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        if not problem.mask.nnz:
            return
        tiles = (
            [(4, 2), (4, 4), (4, 6), (2, 8)] if device.registers >= 32 else [(4, 2), (3, 4), (2, 4), (2, 6)]
        )
        for vectors, members in tiles if problem.rows > device.lanes else [(1, 4), (1, 8)]:
            in_l1 = device.l1 // (4 * vectors * device.lanes)
            layouts = slices.panel_configs(problem, device, vectors, [in_l1, in_l1 * 3, in_l1 * 8])
            for run in (1, 2, 4):
                padding, alike = least_padding(problem.mask, members, run)
                # Wider blocks save only index loads, which never pays for much padding.
                if run > 1 and padding > 1.1 * least_padding(problem.mask, members, 1)[0]:
                    break
                if is_worth_trying(problem.mask, padding):
                    block = {"vectors": vectors, "members": members, "run": run, "alike": alike}
                    yield from (block | layout for layout in layouts)

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        members = config["members"]
        padding, _ = least_padding(problem.mask, members, config["run"])
        return slices.panel_work(problem, config, device, problem.mask.nnz * padding, shared=members)

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        tile = {knob: config[knob] for knob in ("vectors", "members", "run")}
        return tir_source(build, lanes=device.lanes, dtype=slices.dtype_name(problem), **tile)

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> int:
        return slices.chunk_count(problem, config["chunk"], config["vectors"] * device.lanes, device.threads)

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        height = config["vectors"] * device.lanes
        count = self.plan_key(problem, config, device)
        layout = by_blocks(problem.mask, slices.chunk_bounds(problem.mask, count, 16), config, height // 2)
        return slices.panel_plan(problem, kernel, layout, height, config["depth"])


FAMILIES = [Block()]
