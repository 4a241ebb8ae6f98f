"""Seeded problems with generated masks, spread over the shapes and patterns that pruned models have."""

import random
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from sparta_tune import Mask
from sparta_tune.ops import Problem
from sparta_tune.ops.conv import Axis, Window

_WIDTHS = (256, 384, 512, 640, 768, 1024, 1536, 2048, 3072, 4096)
_ROWS = (1, 2, 8, 24, 50, 64, 128, 128, 197, 256, 256, 384, 512, 512, 1024)
_SPARSITIES = (0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.9, 0.95, 0.98)
_BLOCKS = ((1, 1),) * 8 + ((4, 1), (1, 4), (4, 4), (16, 16))
_LOWERED = [(torch.float32, "int8")] * 3 + [(torch.float32, "bfloat16"), (torch.bfloat16, None)]
_MOST_PRODUCTS, _MOST_KEPT = 2e8, 6e5


def weight_mask(chance: random.Random, outs: int, ins: int, sparsity: float) -> Tensor:
    """Magnitude pruning of a weight whose rows and columns differ in scale, by entries or by blocks."""
    generator = torch.Generator().manual_seed(chance.getrandbits(32))
    (height, width), spread = chance.choice(_BLOCKS), chance.choice([0, 0.15, 0.4])
    shape = -(-outs // height), -(-ins // width)
    rows, columns, entries = (torch.randn(s, generator=generator) for s in [(shape[0], 1), shape[1:], shape])
    score = entries.abs() * (spread * (rows + columns)).exp()
    kept = score > score.flatten().kthvalue(int(sparsity * score.numel())).values
    return kept.repeat_interleave(height, 0).repeat_interleave(width, 1)[:outs, :ins]


def _linear(op: str) -> Callable[[random.Random], Problem]:
    def make(chance: random.Random) -> Problem:
        while True:
            outs, ins, rows = (chance.choice(sizes) for sizes in (_WIDTHS, _WIDTHS, _ROWS))
            sparsity = chance.choice(_SPARSITIES)
            kept = outs * ins * (1 - sparsity)
            if kept <= _MOST_KEPT and kept * rows <= _MOST_PRODUCTS:
                return Problem(op, Mask(weight_mask(chance, outs, ins, sparsity)), torch.float32, rows)

    return make


def _conv2d(chance: random.Random) -> Problem:
    """As in a CNN, smaller images have more channels."""
    level, taps, stride = chance.randrange(4), chance.choice([1, 1, 3]), chance.choice([1, 1, 1, 2])
    side = chance.choice([48, 56, 64, 80]) >> level
    outs, ins = (chance.choice([48, 64, 128, 256][: 4 if taps == 1 else 2]) << level for _ in range(2))
    window = Window(axis := Axis(taps, stride, taps // 2), axis)
    mask = Mask(weight_mask(chance, outs, ins * window.taps, chance.choice(_SPARSITIES[3:])))
    params = window.params(side * stride, side * stride, chance.random() < 0.4)
    return Problem("conv2d", mask, torch.float32, chance.choice([1, 1, 2, 6]), params)


def lowered(chance: random.Random, problem: Problem) -> Problem:
    """With a precision, or in bfloat16. Unpruned layers pose such problems too."""
    dtype, precision = chance.choice(_LOWERED)
    unpruned = precision and chance.random() < 0.15
    mask = Mask(torch.ones(problem.mask.shape, dtype=torch.bool)) if unpruned else problem.mask
    return replace(problem, mask=mask, dtype=dtype, precision=precision)


GENERATORS = {"spmm": _linear("spmm"), "weight_grad": _linear("weight_grad"), "conv2d": _conv2d}
