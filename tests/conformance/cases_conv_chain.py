import torch

from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import stacked
from sparta_tune.ops.conv import Axis, Window
from sparta_tune.ops.conv_chain import Stage, Stages


def square(*axis):
    return Window(Axis(*axis), Axis(*axis))


def problem(stages, image, dtype, generator, *, density=0.3, live=1.0, flags=(False,) * 3, rows=3):
    """`live` is the share of each stage's input and output channels that have any weight."""
    masks = []
    for stage in stages:
        outs, ins = (
            torch.rand(size, generator=generator) < live for size in [(stage.outs, 1, 1), (stage.ins, 1)]
        )
        kept = torch.rand(stage.outs, stage.ins, stage.window.taps, generator=generator) < density
        masks.append(Mask((kept & outs & ins).flatten(1)))
    return Problem("conv_chain", stacked(masks), dtype, rows, Stages(tuple(stages), *flags).params(*image))


def problems(dtype):
    generator = torch.Generator().manual_seed(0)
    block = [
        Stage(37, 19, square(1), "relu"),
        Stage(19, 21, square(3, 2, 1), "relu6"),
        Stage(21, 70, square(1), "relu"),
    ]
    stem = [Stage(3, 17, square(7, 2, 3), "relu", square(3, 2, 1))]
    pooled = [
        Stage(5, 18, square(3, 1, 1), "", Window(Axis(2, 3, 0, 2), Axis(3, 1, 1))),
        Stage(18, 9, square(2, 1, 1)),
    ]
    smooth = [Stage(20, 33, square(1), "gelu"), Stage(33, 18, square(3, 1, 1), "silu")]
    return [
        problem(block, (13, 30), dtype, generator, flags=(True, False, False)),
        problem(block, (7, 7), dtype, generator, live=0.6, density=1.0),
        problem(block, (5, 9), dtype, generator, density=0.0),
        problem(stem, (37, 90), dtype, generator, density=1.0, rows=1),
        problem(pooled, (14, 35), dtype, generator, live=0.7),
        problem(smooth, (9, 11), dtype, generator, live=0.7, flags=(True, True, True)),
    ]
