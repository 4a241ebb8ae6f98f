"""Sparsity carried through a chain of convolutions, so that the images between them have fewer channels.

A channel is constant if its weights read only constant channels, and no padding. The next convolution takes
it into its bias. If that one pads, a constant's share differs along the borders, so all the constants are
merged into one last channel of a known value instead, which is padded like any other.
A channel that no computed one reads is left out.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from sparta_tune.masks import Mask
from sparta_tune.ops.conv_chain import ACTIVATIONS, Stage

from ..batched import offsets_of


@dataclass(frozen=True)
class Narrowed:
    """One stage, with only the channels that are needed."""

    mask: Mask
    rows: np.ndarray
    """The output channels that are computed. The mask has one more where it gives the merged channel."""
    constant: np.ndarray
    """Whether each of the stage's own input channels is."""
    merges: bool
    places: np.ndarray | None
    """Where each of the stage's own weights is added: among the mask's entries, to the bias of its own output
    channel after those, or at the very end, which is dropped. None: each is an entry, in order."""


def _pads(stage: Stage) -> bool:
    return any(axis.padding for axis in stage.window.axes)


def narrow(stages: Sequence[Stage], masks: Sequence[Mask]) -> list[Narrowed]:
    constants = [np.zeros(stages[0].ins, dtype=bool)]
    for stage, mask in zip(stages[:-1], masks, strict=False):
        varies = _pads(stage) | ~constants[-1][mask.indices // stage.window.taps]
        constants.append(np.bincount(mask.row_indices()[varies], minlength=stage.outs) == 0)
    found: list[Narrowed] = []
    computed, gives_merged = np.ones(stages[-1].outs, dtype=bool), False
    for index in reversed(range(len(stages))):
        stage, mask, constant = stages[index], masks[index], constants[index]
        read = np.zeros(stage.ins, dtype=bool)
        read[mask.indices[computed[mask.row_indices()]] // stage.window.taps] = True
        staged = read & ~constant if index else ~constant
        merges = bool(_pads(stage) and (read & constant).any())
        reads_merged = merges or not staged.any()  # an image has at least one channel
        found.append(_narrowed(stage, mask, computed, gives_merged, staged, reads_merged, constant, merges))
        computed, gives_merged = staged, reads_merged
    return found[::-1]


def _narrowed(
    stage: Stage,
    mask: Mask,
    computed: np.ndarray,
    gives_merged: bool,
    staged: np.ndarray,
    reads_merged: bool,
    constant: np.ndarray,
    merges: bool,
) -> Narrowed:
    rows, taps = np.flatnonzero(computed), stage.window.taps
    if computed.all() and staged.all() and not gives_merged:
        return Narrowed(mask, rows, constant, False, None)
    shape = len(rows) + gives_merged, (int(staged.sum()) + reads_merged) * taps
    row, (channel, tap) = mask.row_indices(), np.divmod(mask.indices, taps)
    kept = computed[row] & (merges | ~constant[channel])
    column = np.where(staged, staged.cumsum() - 1, staged.sum())[channel] * taps + tap
    cells, entries = np.unique(((computed.cumsum() - 1)[row] * shape[1] + column)[kept], return_inverse=True)
    places = len(cells) + np.where(constant[channel] & ~_pads(stage), row, stage.outs).astype(np.int64)
    places[kept] = entries
    indptr = offsets_of(np.bincount(cells // shape[1], minlength=shape[0]))
    return Narrowed(Mask.from_csr(indptr, cells % shape[1], shape), rows, constant, merges, places)


def narrow_values(
    stages: Sequence[Stage],
    masks: Sequence[Mask],
    narrowed: Sequence[Narrowed],
    parts: Sequence[Sequence[Tensor]],
) -> list[tuple[Tensor, Tensor]]:
    """Each narrowed stage's kept weights and bias, from each stage's own weights, scale and shift."""
    found, one = [], torch.ones(1, device="cpu")
    before = unit = one  # what the stage before gives in its constant channels, and in its merged one
    for stage, mask, own, (kept, scale, bias) in zip(stages, masks, narrowed, parts, strict=True):
        weights = kept * scale[torch.from_numpy(mask.row_indices())]
        if own.places is not None:
            factors = torch.where(torch.from_numpy(own.constant), before / unit if own.merges else before, 1)
            weights *= factors[torch.from_numpy(mask.indices // stage.window.taps)]
            sums = one.new_zeros(own.mask.nnz + stage.outs + 1)
            sums.index_add_(0, torch.from_numpy(own.places), weights)
            weights, bias = sums[: own.mask.nnz], bias + sums[own.mask.nnz : -1]
        before, unit = (ACTIVATIONS[stage.activation](value) for value in (bias, one))
        found.append((weights, torch.cat([bias[torch.from_numpy(own.rows)], one])))
    return found
