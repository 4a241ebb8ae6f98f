"""A chain of linear layers, activations, norms, sums and products, in which each row keeps to itself."""

import functools
import itertools
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from sparta_tune.masks import Mask
from sparta_tune.ops.base import Operands, Params, Primitive, Problem, randn
from sparta_tune.ops.spmm import weight_strip

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
    "quick_gelu": lambda x: x * torch.sigmoid(1.702 * x),
}
"""Each is zero at zero."""
NORMS = ("layer_norm", "rms_norm")
MOST_TENSORS = 12
"""Inputs and outputs of one chain."""


def activation(x: Tensor, kind: str) -> Tensor:
    return ACTIVATIONS[kind](x)


def norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, centred: bool) -> Tensor:
    """Over the last axis: a layer norm if `centred`, and else an RMS norm, which has no bias."""
    if centred:
        return functional.layer_norm(x, x.shape[-1:], weight, bias, eps)
    return functional.rms_norm(x, x.shape[-1:], weight, eps)


def rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Each head of `x`, which is as wide as `cos`, has the pairs of its two halves turned."""
    heads = x.unflatten(-1, (-1, cos.shape[-1]))
    low, high = heads.chunk(2, -1)
    return (heads * cos.unsqueeze(-2) + torch.cat([-high, low], -1) * sin.unsqueeze(-2)).flatten(-2)


class Step(NamedTuple):
    """Gives one value of `width` channels from earlier ones, which `sources` counts from 0."""

    kind: str
    """"input", "linear", "affine", "add", "mul", "rotary", or one of `NORMS` or `ACTIVATIONS`."""
    width: int
    sources: tuple[int, ...] = ()
    has_weight: bool = False
    has_bias: bool = False
    number: float = 0.0
    """A norm's epsilon. An affine step is `x * number * weight + bias`."""
    precision: str | None = None
    """The lowest that a linear step may compute in."""


class Stored(NamedTuple):
    """A step's parameters. A linear step's weight is its kept values."""

    weight: Tensor | None
    bias: Tensor | None


@dataclass(frozen=True)
class Chain:
    steps: tuple[Step, ...]
    outputs: tuple[int, ...]

    @property
    def params(self) -> Params:
        return (("chain", json.dumps([self.steps, self.outputs], separators=(",", ":"))),)

    @staticmethod
    @functools.lru_cache(maxsize=64)
    def of(params: Params) -> "Chain":
        steps, outputs = json.loads(str(dict(params)["chain"]))
        return Chain(tuple(Step(k, w, tuple(s), *rest) for k, w, s, *rest in steps), tuple(outputs))

    def indices(self, kind: str) -> list[int]:
        return [index for index, step in enumerate(self.steps) if step.kind == kind]

    def split(self, masks: dict[int, Mask], values: Tensor) -> list[Stored]:
        """Each step's part of the first operand."""
        parts = iter(values.split(self.counts(masks)))
        return [
            Stored(*(next(parts) if has else None for has in (s.has_weight, s.has_bias))) for s in self.steps
        ]

    def counts(self, masks: dict[int, Mask]) -> list[int]:
        found = []
        for index, step in enumerate(self.steps):
            found += [masks[index].nnz if index in masks else step.width] * step.has_weight
            found += [step.width] * step.has_bias
        return found


def stacked(masks: Sequence[Mask]) -> Mask:
    """A chain's mask: those of its linear steps, one below the other, and as wide as the widest."""
    indptr = np.concatenate([[0], *(mask.row_lengths() for mask in masks)]).cumsum()
    shape = len(indptr) - 1, max(mask.shape[1] for mask in masks)
    return Mask.from_csr(indptr, np.concatenate([mask.indices for mask in masks]), shape)


@functools.lru_cache(maxsize=2)
def unstacked(chain: Chain, mask: Mask) -> dict[int, Mask]:
    """The mask of each linear step, by its index."""
    masks, linear = {}, chain.indices("linear")
    tops = itertools.accumulate((chain.steps[index].width for index in linear), initial=0)
    for index, (top, bottom) in zip(linear, itertools.pairwise(tops), strict=True):
        indptr, shape = (
            mask.indptr[top : bottom + 1],
            (bottom - top, chain.steps[chain.steps[index].sources[0]].width),
        )
        masks[index] = Mask.from_csr(indptr - indptr[0], mask.indices[indptr[0] : indptr[-1]], shape)
    return masks


def evaluate(
    chain: Chain, stored: Sequence[Stored], inputs: Sequence[Tensor], linear: Callable[[int, Tensor], Tensor]
) -> list[Tensor]:
    """Every value, in plain torch. `linear(index, x)` computes a linear step, with its bias."""
    values: list[Tensor] = []
    given = iter(inputs)
    for index, step in enumerate(chain.steps):
        sources = [values[source] for source in step.sources]
        if step.kind == "input":
            value = next(given)
        elif step.kind == "linear":
            value = linear(index, *sources)
        elif step.kind in NORMS:
            value = norm(sources[0], *stored[index], step.number, step.kind == "layer_norm")
        elif step.kind == "affine":
            weight, bias = stored[index]
            value = sources[0] * (step.number if weight is None else weight * step.number)
            value = value if bias is None else value + bias
        elif step.kind == "rotary":
            value = rotary(*sources)
        elif step.kind in ACTIVATIONS:
            value = activation(sources[0], step.kind)
        else:
            value = sources[0] + sources[1] if step.kind == "add" else sources[0] * sources[1]
        values.append(value)
    return values


def matrix(mask: Mask, values: Tensor | None) -> Tensor:
    assert values is not None
    return weight_strip(mask, values, 0, mask.shape[0]) if mask.sparsity else values.view(mask.shape)


class ChainOp(Primitive):
    """The steps of `Chain.of(params)`, under the `stacked` mask.

    Operands: one vector of each step's weight and then its bias, which `run` receives packed; and a
    `(rows, width)` matrix for each input step. Outputs: the same for each of the chain's outputs.
    `run` also takes any other leading axes, if all the inputs have them.
    """

    name = "chain"
    is_region = True
    packs_first = True
    probe_rows = (1, 4, 16, 64, 256)

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        """Scaled so that every value is of about unit size, where activations bend."""
        chain = Chain.of(problem.params)
        masks = unstacked(chain, problem.mask)
        values = randn(problem, generator, sum(chain.counts(masks)))
        for index, (weight, _) in enumerate(chain.split(masks, values)):
            if index in masks and weight is not None:
                weight.mul_(max(1, masks[index].nnz / masks[index].shape[0]) ** -0.5)
        widths = [chain.steps[index].width for index in chain.indices("input")]
        return values, *(randn(problem, generator, problem.rows, width) for width in widths)

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        chain, (values, *inputs) = Chain.of(problem.params), (t.double() for t in operands)
        masks = unstacked(chain, problem.mask)
        stored = chain.split(masks, values)

        def linear(index: int, x: Tensor) -> Tensor:
            return functional.linear(x, matrix(masks[index], stored[index].weight), stored[index].bias)

        found = evaluate(chain, stored, inputs, linear)
        return tuple(found[index] for index in chain.outputs)


OPS = [ChainOp()]
