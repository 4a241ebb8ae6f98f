"""The format for rows that keep the same columns: a slice's members share each load of the activations.

It runs at nearly the machine's multiply-add rate, zeros in a block included. It wins where blocks are more
than about half full, as in a dense weight. The mask need not be aligned to the block.
"""

import functools

import numpy as np
import scipy.sparse

from sparta_tune.masks import Mask

from ..batched import offsets_of
from . import slices

_MOST_PADDING = 1.8
"""Products per kept weight. Past it a block never wins; a tiny mask tries them all the same."""
_SAMPLED_STRIPS, _STRIP_ROWS = 4, 96
_MOST_MARKS = 64
"""For each entry. Up to so many, marking cells is quicker than sorting them."""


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
    if not mask.sparsity:
        return 1.0, False
    blocks, alike = min((_blocks_per_entry(_sample(mask), members, run, a), a) for a in (False, True))
    return blocks * members * run, alike


def is_worth_trying(mask: Mask, padding: float) -> bool:
    return mask.nnz > 0 and (padding <= _MOST_PADDING or mask.nnz < 4096)


def by_blocks(mask: Mask, bounds: np.ndarray, depth: int, members: int, stride: int) -> slices.Slices:
    """Slices whose members share their columns: one group of rows in one tile."""
    tiles, columns = -(-mask.shape[1] // depth), mask.shape[1]
    group = _groups(mask, bounds, members, least_padding(mask, members, 1)[1])
    live = np.flatnonzero(group >= 0)
    member = np.zeros_like(group)
    member[live] = slices.ranks(group[live], 0)[1]
    chunk = np.searchsorted(bounds, live, side="right") - 1
    group_targets = np.full((group.max(initial=-1) + 1, members), np.diff(bounds).max())
    group_targets[group[live], member[live]] = live - bounds[chunk]
    group_chunk = chunk[member[live] == 0]

    lengths = mask.row_lengths()
    blocks, block_of = np.unique(np.repeat(group, lengths) * columns + mask.indices, return_inverse=True)
    tile, within = np.divmod(blocks % columns, depth)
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
    slots = step[block_of] * members + np.repeat(member, lengths)
    lists = offsets_of(np.bincount(home, minlength=(len(bounds) - 1) * tiles))
    targets = group_targets[segments[order] // tiles].ravel()
    return slices.Slices(bounds, lists, starts, targets, offsets, slots, len(blocks) * members)
