"""Convolutions that follow one another, each with its batch norm, addition, activation and pooling."""

import functools
import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import astuple, dataclass

import torch
from torch import Tensor
from torch.nn import functional

from sparta_tune.masks import Mask
from sparta_tune.ops import chain
from sparta_tune.ops.base import Operands, Params, Primitive, Problem, randn
from sparta_tune.ops.conv import Axis, Window, dense_weight

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "": lambda x: x,
    "relu6": functional.relu6,
    **chain.ACTIVATIONS,
}


@dataclass(frozen=True)
class Stage:
    """`pool(activation(conv(x) * scale + shift + residual))`, where pooling takes the maximum."""

    ins: int
    outs: int
    window: Window
    activation: str = ""
    pool: Window | None = None


@dataclass(frozen=True)
class Stages:
    stages: tuple[Stage, ...]
    adds: bool
    """Whether the last stage has a residual, in which case it has no pooling."""
    last_in: bool
    """Whether the input is channels last, as `last_out` says of the output and the residual."""
    last_out: bool

    def params(self, height: int, width: int) -> Params:
        text = json.dumps(astuple(self), separators=(",", ":"))
        return ("stages", text), ("height", height), ("width", width)

    @staticmethod
    def of(problem: Problem) -> "Stages":
        def window(saved: list) -> Window:
            return Window(Axis(*saved[0]), Axis(*saved[1]))

        saved, *flags = json.loads(problem["stages"])
        stages = (Stage(i, o, window(w), kind, pool and window(pool)) for i, o, w, kind, pool in saved)
        return Stages(tuple(stages), *flags)

    def images(self, height: int, width: int) -> list[tuple[int, int]]:
        """The input's size, and then the size after each stage's convolution and after its pooling."""
        found = [(height, width)]
        for window in (window for stage in self.stages for window in (stage.window, stage.pool)):
            height, width = found[-1]
            found.append((window.down.outputs(height), window.across.outputs(width)) if window else found[-1])
        return found


@functools.lru_cache(maxsize=2)
def convolutions(problem: Problem) -> list[Problem]:
    """Each stage's own problem."""
    stages, mask, found = Stages.of(problem), problem.mask, []
    tops = itertools.pairwise(itertools.accumulate((stage.outs for stage in stages.stages), initial=0))
    images = stages.images(problem["height"], problem["width"])[::2]
    for stage, (top, bottom), image in zip(stages.stages, tops, images, strict=False):
        indptr, shape = mask.indptr[top : bottom + 1], (stage.outs, stage.ins * stage.window.taps)
        own = Mask.from_csr(indptr - indptr[0], mask.indices[indptr[0] : indptr[-1]], shape)
        found.append(Problem("conv2d", own, problem.dtype, problem.rows, stage.window.params(*image, False)))
    return found


def parts(convs: Sequence[Problem], values: Tensor) -> Iterator[Sequence[Tensor]]:
    """Each stage's kept weights, scale and shift."""
    pieces = values.split([n for c in convs for n in (c.mask.nnz, c.mask.shape[0], c.mask.shape[0])])
    return (pieces[first : first + 3] for first in range(0, len(pieces), 3))


def folded(problem: Problem, values: Tensor) -> list[tuple[Tensor, Tensor]]:
    """Each stage's whole weight, with its scale, and its shift."""
    convs = convolutions(problem)
    return [
        (dense_weight(conv, kept) * scale.view(-1, 1, 1, 1), shift)
        for conv, (kept, scale, shift) in zip(convs, parts(convs, values), strict=True)
    ]


def evaluate(
    stages: Stages, weights: list[tuple[Tensor, Tensor]], x: Tensor, residual: Tensor | None
) -> Tensor:
    """The primitive in plain torch."""
    for stage, (weight, shift) in zip(stages.stages, weights, strict=True):
        x = stage.window.convolve(x, weight, shift)
        if residual is not None and stage is stages.stages[-1]:
            x += residual
        x = ACTIVATIONS[stage.activation](x)
        if stage.pool:
            x = functional.max_pool2d(x, [axis.taps for axis in stage.pool.axes], *stage.pool.options)
    return x


def layout(channels_last: bool) -> torch.memory_format:
    return torch.channels_last if channels_last else torch.contiguous_format


class ConvChain(Primitive):
    """The stages of `Stages.of(problem)`, under their flattened masks, stacked as a chain's are.

    Operands: one vector of each stage's kept weights, scale and shift, which `run` receives packed;
    `x (rows, in, height, width)`; and the residual, like the output, or None.
    Images are dense in the memory formats that the stages name. In float32, `empty` may give a compiled
    kernel the residual's own memory.
    """

    name = "conv_chain"
    packs_first = True
    elastic = ("height", "width")

    def obstacle(self, problem: Problem, device: torch.device) -> str:
        return "" if device.type == "cpu" else "convolutions have sparse kernels on the CPU only"

    def kept_lead(self, tuned: Problem, problem: Problem) -> float:
        """Its rival runs the same convolutions, and more passes over their outputs."""
        return 1.0

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        """Scaled so that every value is of about unit size, where activations bend."""
        stages, convs, rows = Stages.of(problem), convolutions(problem), problem.rows
        values = randn(problem, generator, problem.mask.nnz + 2 * problem.mask.shape[0])
        for conv, (kept, _, _) in zip(convs, parts(convs, values), strict=True):
            kept.mul_(max(1, conv.mask.nnz / conv.mask.shape[0]) ** -0.5)

        def image(channels: int, size: tuple[int, int], last: bool) -> Tensor:
            if last:
                return randn(problem, generator, rows, *size, channels).permute(0, 3, 1, 2)
            return randn(problem, generator, rows, channels, *size)

        sizes = stages.images(problem["height"], problem["width"])
        residual = image(stages.stages[-1].outs, sizes[-1], stages.last_out) if stages.adds else None
        return values, image(stages.stages[0].ins, sizes[0], stages.last_in), residual

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        values, x, residual = operands
        stages, weights = Stages.of(problem), folded(problem, values.double())
        residuals = [None] * len(x) if residual is None else residual.split(1)
        images = zip(x.split(1), residuals, strict=True)
        return (torch.cat([evaluate(stages, weights, image.double(), added) for image, added in images]),)


OPS = [ConvChain()]
