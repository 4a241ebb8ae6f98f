"""The format for moderately sparse weights: a few rows at once, with a loop for each pattern of a column.

Where several of the rows keep a column they share its load, and unlike in a block no zero is multiplied. It
wins near 50% sparsity. The idea is from Wilkinson et al. (PLDI 2023).
"""

import numpy as np

from sparta_tune.masks import Mask

from ..batched import offsets_of
from . import slices


def by_patterns(mask: Mask, bounds: np.ndarray, depth: int, members: int, stride: int) -> slices.Slices:
    """A slice is consecutive rows in one tile, its columns sorted by which of the rows keep them.

    Its `starts` are its first value, then the first step of each pattern from 1 up, and the end.
    """
    outs, ins = mask.shape
    tiles, patterns = -(-ins // depth), 1 << members
    chunk = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    local = np.arange(outs) - bounds[chunk]
    groups = offsets_of(-(-np.diff(bounds) // members))
    group, member = groups[chunk] + local // members, local % members
    lists = offsets_of(np.repeat(np.diff(groups), tiles))
    group_chunk = chunk[member == 0]
    slice_of = (
        lists[group_chunk[:, None] * tiles + np.arange(tiles)]
        + (np.arange(groups[-1]) - groups[group_chunk])[:, None]
    )
    targets = np.full((lists[-1], members), np.diff(bounds).max())
    targets[slice_of[group], member[:, None]] = local[:, None]

    lengths = mask.row_lengths()
    cell = np.repeat(group * (tiles * depth), lengths) + mask.indices
    bit = np.repeat((1 << member).astype(np.uint8), lengths)
    cells = np.zeros(groups[-1] * tiles * depth, dtype=np.uint8)
    np.add.at(cells, cell, bit)
    by_slice = np.empty((lists[-1], depth), dtype=np.uint8)
    by_slice[slice_of.ravel()] = cells.reshape(-1, depth)
    columns = np.argsort(by_slice, axis=1, kind="stable")
    ordered = np.take_along_axis(by_slice, columns, axis=1)
    used = np.flatnonzero(ordered)
    owner, pattern = used // depth, ordered.ravel()[used]
    ones = np.array([bin(p).count("1") for p in range(patterns)])
    first_value = offsets_of(ones[pattern])
    steps = offsets_of(np.bincount(owner * patterns + pattern, minlength=lists[-1] * patterns))
    steps = steps[1:].reshape(-1, patterns)
    starts = np.column_stack([first_value[steps[:, 0]], steps])

    column = columns.ravel()[used]
    value_at = np.empty(cells.size, dtype=np.int32)
    value_at[np.argsort(slice_of.ravel())[owner] * depth + column] = first_value[:-1]
    slots = value_at[cell] + ones[cells[cell] & (bit - 1)]
    return slices.Slices(bounds, lists, starts.ravel(), targets.ravel(), column * stride, slots, mask.nnz)
