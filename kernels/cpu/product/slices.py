"""What every format cuts a weight into, and the format for scattered weights.

Weight rows are cut into chunks, and columns into tiles of `depth`. Within one chunk and tile, rows form
slices of `members`, which the kernel runs in step, so that their sums share the registers. Slices are sorted
by length: the loop ends are then predictable, and little padding is needed.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sparta_tune.masks import Mask

from ..batched import offsets_of, segments

MOST_ENTRIES = 1 << 27
"""With padding, steps must still fit 32 bits."""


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


def chunk_bounds(mask: Mask, count: int, step: int) -> np.ndarray:
    """Cut the rows at multiples of `step` into about `count` runs of equal work."""
    outs = mask.shape[0]
    # A row costs its transposition, even when empty. Counting at least half the mean bounds a run's length.
    work = mask.indptr + np.arange(outs + 1) * max(8, mask.nnz // (2 * outs))
    cuts = np.searchsorted(work, np.arange(1, count) * (work[-1] / count))
    return np.unique(np.concatenate([[0], np.minimum((cuts + step // 2) // step * step, outs), [outs]]))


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
