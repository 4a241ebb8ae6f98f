"""A 2-D convolution with a sparse weight. A 1-D one is that of an image of one row."""

from dataclasses import asdict, dataclass

import torch
from torch import Tensor
from torch.nn.functional import conv1d, conv2d

from sparta_tune.ops.base import Operands, Params, Primitive, Problem, randn, strips
from sparta_tune.ops.spmm import weight_strip

_LONG_ROW = 256
"""Outputs in a row that fills nearly all of a kernel's tiles, whatever size they were tuned for."""


@dataclass(frozen=True)
class Axis:
    """How a convolution moves along the height or the width."""

    taps: int
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    def outputs(self, size: int) -> int:
        return (size + 2 * self.padding - self.dilation * (self.taps - 1) - 1) // self.stride + 1


@dataclass(frozen=True)
class Window:
    down: Axis
    across: Axis
    groups: int = 1

    @classmethod
    def of(cls, problem: Problem) -> "Window":
        names = ("taps", "stride", "padding", "dilation")
        down, across = (Axis(*(problem[f"{name}_{axis}"] for name in names)) for axis in "hw")
        return cls(down, across, problem["groups"])

    def params(self, height: int, width: int, channels_last: bool) -> Params:
        own = {
            f"{n}_{a}": v for a, axis in zip("hw", self.axes, strict=True) for n, v in asdict(axis).items()
        }
        image = {"height": height, "width": width, "channels_last": channels_last, "groups": self.groups}
        return tuple((image | own).items())

    @property
    def axes(self) -> tuple[Axis, Axis]:
        return self.down, self.across

    @property
    def taps(self) -> int:
        return self.down.taps * self.across.taps

    @property
    def options(self) -> tuple[list[int], list[int], list[int]]:
        """Stride, padding and dilation, as torch takes them."""
        a, b = self.axes
        return [a.stride, b.stride], [a.padding, b.padding], [a.dilation, b.dilation]

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if weight.dim() == 3:
            axis = self.across
            return conv1d(x, weight, bias, axis.stride, axis.padding, axis.dilation, self.groups)
        return conv2d(x, weight, bias, *self.options, self.groups)


def dense_weight(problem: Problem, values: Tensor) -> Tensor:
    outs = problem.mask.shape[0]
    return weight_strip(problem.mask, values, 0, outs).view(outs, -1, problem["taps_h"], problem["taps_w"])


def convolve(problem: Problem, window: Window, weight: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """Torch's convolution, from and to the problem's layout."""
    if problem["channels_last"]:
        return window.convolve(x.permute(0, 3, 1, 2), weight, bias).permute(0, 2, 3, 1).contiguous()
    return window.convolve(x, weight, bias).contiguous()


class Conv2d(Primitive):
    """Torch's `conv2d` for a weight whose mask is flattened to `(out, in * taps_h * taps_w)`.

    Operands: the kept values `(nnz,)`, which `run` receives packed; `x (rows, in, height, width)`, or
    `(rows, height, width, in)` if `channels_last`; `bias (out,)` or None. The output is laid out as `x` is.
    """

    name = "conv2d"
    packs_first = True
    elastic = ("height", "width")

    def obstacle(self, problem: Problem, device: torch.device) -> str:
        if problem["groups"] > 1:
            return "grouped convolutions have no sparse kernel"
        return "" if device.type == "cpu" else "convolutions have sparse kernels on the CPU only"

    def kept_lead(self, tuned: Problem, problem: Problem) -> float:
        is_long = Window.of(problem).across.outputs(problem["width"]) >= _LONG_ROW
        return 1.0 if is_long and problem["height"] == tuned["height"] else super().kept_lead(tuned, problem)

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        window, image = Window.of(problem), (problem["height"], problem["width"])
        channels = problem.mask.shape[1] // window.taps * window.groups
        x = (problem.rows, *image, channels) if problem["channels_last"] else (problem.rows, channels, *image)
        return tuple(randn(problem, generator, *s) for s in [(problem.mask.nnz,), x, problem.mask.shape[:1]])

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        values, x, bias = operands
        window, weight = Window.of(problem), dense_weight(problem, values.double())
        bias = None if bias is None else bias.double()
        batches = strips(len(x), x[0].numel() * window.taps)
        return (torch.cat([convolve(problem, window, weight, x[a:b].double(), bias) for a, b in batches]),)


OPS = [Conv2d()]
