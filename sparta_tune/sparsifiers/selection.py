"""Exactly `k` largest entries along an axis, as a bool mask.

`torch.topk` builds a value and an int64 index for every candidate. Finding the k-th value and comparing
against it takes a fraction of that time and memory, and leaves the choice among ties to us: the first wins,
on every device.
"""

import itertools

import numpy as np
import torch

TILE_ENTRIES = 2**18  # Bounds the int64 temporaries that counting needs.
SHORT_ROW = 16  # Up to here (2:4, 4:8), comparing every pair beats a sort's cost per row.


def _numpy_copy(scores: torch.Tensor) -> np.ndarray:
    # NumPy has no bfloat16, and is slow in float16.
    dtype = torch.promote_types(scores.dtype, torch.float32) if scores.is_floating_point() else scores.dtype
    return scores.to(dtype, copy=True, memory_format=torch.contiguous_format).numpy()


def _select_by_pairs(rows: torch.Tensor, k: int, keep: torch.Tensor) -> None:
    columns = _numpy_copy(rows.T)
    losses = np.zeros(columns.shape, np.uint8)
    for first, second in itertools.combinations(range(len(columns)), 2):
        first_wins = columns[first] >= columns[second]
        losses[second] += first_wins
        losses[first] += ~first_wins
    np.stack(list(losses < k), axis=1, out=keep.numpy())


def _kth_largest(rows: torch.Tensor, k: int) -> torch.Tensor:
    if not rows.is_cpu:
        return rows.topk(k, sorted=False).values.amin(-1, keepdim=True)
    # NumPy's sort is vectorised and in place. Its partition crawls on the equal zeros of a pruned weight.
    work = _numpy_copy(rows)
    work.sort()
    return torch.from_numpy(np.array(work[:, -k, None])).to(rows.dtype)


def _select_by_threshold(rows: torch.Tensor, k: int, keep: torch.Tensor) -> None:
    threshold = _kth_largest(rows, k)
    torch.ge(rows, threshold, out=keep)
    tiles = list(zip(rows.split(TILE_ENTRIES, -1), keep.split(TILE_ENTRIES, -1), strict=True))
    excess = torch.stack([kept.sum(-1, keepdim=True) for _, kept in tiles]).sum(0) - k
    # Entries equal to the threshold were all kept: give back the last ones.
    for scores, kept in reversed(tiles):
        if not (excess > 0).any():
            break
        tied = scores == threshold
        rank = tied.cumsum(-1)
        excess -= rank[:, -1:]
        kept &= ~(tied & (rank > -excess))


def largest(score: torch.Tensor, k: int, dim: int | None = -1) -> torch.Tensor:
    """True at the `k` largest scores of each slice along `dim`, or of the whole tensor if that is None."""
    if dim is None or score.ndim == 0:
        return largest(score.reshape(-1), k).reshape(score.shape)
    length = score.shape[dim]
    if k == 0 or k >= length or score.numel() == 0:
        return torch.full(score.shape, k > 0, dtype=torch.bool, device=score.device)
    moved = score.movedim(dim, -1)
    rows = moved.reshape(-1, length)
    keep = torch.empty(rows.shape, dtype=torch.bool, device=score.device)
    select = _select_by_pairs if rows.is_cpu and length <= SHORT_ROW else _select_by_threshold
    step = max(1, TILE_ENTRIES // length)
    for start in range(0, len(rows), step):
        select(rows[start : start + step], k, keep[start : start + step])
    return keep.reshape(moved.shape).movedim(-1, dim)
