"""How operands are rounded to int8.

Each weight row is rounded to -127..127 by a scale of its own, when it is packed. Each row of x, or each piece
of one, is rounded in the kernel, to 255 levels that span its own least and greatest values and have one at
exactly zero. Sums are exact, so every CPU computes the same result, and no row affects another.

Before that, each channel of x is multiplied by a factor, and the weight's column divided by it. The factor is
zero for a channel that no weight reads, and a power of two below one for a channel that is always large.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparta_tune.masks import Mask

from .int8_kernel import HALF_SPAN, LEAST_SIZE


class Rounded(NamedTuple):
    """Weight rows in int8."""

    levels: np.ndarray
    scales: np.ndarray
    totals: np.ndarray


def round_weights(values: Tensor, indptr: np.ndarray) -> Rounded:
    """The rows of CSR `values` that `indptr` spans. One that is not finite has a scale that is not."""
    kept = values.detach()[indptr[0] : indptr[-1]].float().numpy()
    lengths = np.diff(indptr)
    live = np.flatnonzero(lengths)
    starts = indptr[live] - indptr[0]
    sizes, totals = np.zeros(len(lengths), np.float32), np.zeros(len(lengths), np.int32)
    with np.errstate(invalid="ignore"):
        sizes[live] = np.maximum(np.maximum.reduceat(kept, starts), -np.minimum.reduceat(kept, starts))
        scales = np.maximum(sizes, np.float32(LEAST_SIZE)) / np.float32(127)
        steps = np.repeat(scales, lengths)
        np.rint(np.divide(kept, steps, out=steps), out=steps)
        totals[live] = np.add.reduceat(steps, starts)  # exact, being below 2**24
        return Rounded(steps.astype(np.int8), scales, totals)


def read_channels(mask: Mask, values: Tensor | None = None) -> np.ndarray:
    """Whether each input meets any weight, or any of these `values` that is not zero."""
    if not mask.sparsity:
        whole = np.ones((1, mask.shape[1]), bool) if values is None else values.bool().numpy()
        return np.asarray(whole.reshape(-1, mask.shape[1]).any(0))
    read = np.zeros(mask.shape[1], bool)
    read[mask.indices if values is None else mask.indices[values.bool().numpy()]] = True
    return read


def divided(mask: Mask, values: Tensor, factors: np.ndarray) -> Tensor:
    """The values of a weight whose inputs are multiplied by `factors`."""
    divisors = np.where(factors == 0, np.float32(1), factors)
    if (divisors == 1).all():
        return values
    if not mask.sparsity:
        return (values.view(mask.shape) / torch.from_numpy(divisors)).view(-1)
    return values / torch.from_numpy(divisors[mask.indices])


def channel_factors(mask: Mask, values: Tensor, smoothing: Tensor | None) -> np.ndarray:
    return read_channels(mask, values) * (np.float32(1) if smoothing is None else smoothing.numpy())


def rounded_rows(x: Tensor) -> Tensor:
    """What the kernels take `x` for, in float64. Each float32 operation here is one of theirs."""
    x = x.float()
    high, low = x.amax(1, keepdim=True).clamp(min=0), x.amin(1, keepdim=True).clamp(max=0)
    half = (high / 2 - low / 2).clamp(min=LEAST_SIZE)
    span = torch.full_like(half, HALF_SPAN)  # torch would divide a number by multiplying with a reciprocal
    return (x * (span / half)).round().double() * (half / span).double()


def rounded_operands(mask: Mask, values: Tensor, x: Tensor, piece: int) -> tuple[Tensor, Tensor]:
    """What the kernels take both for, in float64, if each `piece` of a row of x has its own scale."""
    levels, scales, _ = round_weights(values, mask.indptr)
    x = x * torch.from_numpy(read_channels(mask, values))
    kept = torch.from_numpy(levels * np.repeat(scales.astype(np.float64), mask.row_lengths()))
    return kept, torch.cat([rounded_rows(part) for part in x.split(piece, 1)], 1)
