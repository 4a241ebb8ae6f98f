"""How the int8 families round their operands, and what else they have in common.

Each weight row is rounded to -127..127 by a scale of its own, when it is packed. Each row of x is rounded
in the kernel, to 255 levels that span its own least and greatest values and have one at exactly zero. Sums
are exact, so every family on every CPU computes the same result, and no row affects another.

Before that, each channel of x is multiplied by a factor, and the weight's column divided by it. The factor is
zero for a channel that no weight reads, and a power of two below one for a channel that is always large.

A packed weight is one array of bytes: a float32 scale for each output, then the int32 sum of each output's
levels, which takes the rows' zero points out again, a float32 factor for each input, and then the levels in
the family's own order.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends.cpu import Cpu
from sparta_tune.families import Config, Family
from sparta_tune.masks import Mask
from sparta_tune.ops import Operands, Problem, all_ops

from ...batched import DTYPES, round_up

WIDEST = 1 << 16
"""Inputs. So many products of 254 and 127 still fit in int32."""
HALF_SPAN = 126.5
"""Half the steps from a row's least value to its greatest. Rounding both ends may add one step."""
LEAST_SIZE = 2.0**-118
"""Smaller rows are scaled as if they were this large, so that scales and their inverses are normal floats."""
LINE = 64
"""Bytes. Outputs and inputs are padded to a multiple of this, which is whole vectors on any CPU."""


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


def empty_packed(outs: int, factors: np.ndarray, size: int) -> tuple[Tensor, Rounded]:
    """A packed weight with these factors and room for `size` levels, and views of its other parts."""
    padded = round_up(outs, LINE)
    bounds = np.cumsum([4 * padded, 4 * padded, 4 * round_up(len(factors), LINE)])
    packed = torch.zeros(bounds[-1] + size, dtype=torch.int8, device="cpu")
    scales, totals, own_factors, levels = np.split(packed.numpy(), bounds)
    own_factors.view(np.float32)[: len(factors)] = factors
    return packed, Rounded(levels, scales.view(np.float32)[:outs], totals.view(np.int32)[:outs])


def rounded_rows(x: Tensor) -> Tensor:
    """What the kernels take `x` for, in float64. Each float32 operation here is one of theirs."""
    x = x.float()
    high, low = x.amax(1, keepdim=True).clamp(min=0), x.amin(1, keepdim=True).clamp(max=0)
    half = (high / 2 - low / 2).clamp(min=LEAST_SIZE)
    span = torch.full_like(half, HALF_SPAN)  # torch would divide a number by multiplying with a reciprocal
    return (x * (span / half)).round().double() * (half / span).double()


def staged_pitch(ins: int) -> int:
    """Bytes from one rounded row of x to the next: an odd number of lines, to use all the cache's sets."""
    return (-(-ins // LINE) | 1) * LINE


class Dot(NamedTuple):
    """How a device multiplies four bytes by four and adds them to a lane (see `dot_kernel.py`)."""

    name: str
    features: tuple[str, ...]
    cycles: float
    """For one vector."""

    @classmethod
    def of(cls, device: Cpu) -> "Dot":
        feature = {"avx512": "avx512_vnni", "avx2": "avx_vnni"}.get(device.isa.name)
        if feature in device.features:
            return cls("vnni", (feature,), 0.5)
        return cls("pairs", (), 1.5) if feature else cls("portable", (), 5)


class Int8Family(Family[Cpu]):
    op = "spmm"
    precision = "int8"

    def serves(self, problem: Problem) -> bool:
        outs, ins = problem.mask.shape
        return problem.dtype in DTYPES and outs > 0 and 0 < ins <= WIDEST

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        values, x, bias = operands
        x = x * torch.from_numpy(read_channels(problem.mask, values))
        weights = round_weights(values, problem.mask.indptr)
        kept = weights.levels * np.repeat(weights.scales.astype(np.float64), problem.mask.row_lengths())
        return all_ops()["spmm"].reference(problem, (torch.from_numpy(kept), rounded_rows(x), bias))
