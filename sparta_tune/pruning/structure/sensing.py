"""How much an error in each layer matters to the answers, from their gradients.

An error `D` in a weight costs about `trace(G @ D @ H @ D.T)`, as in K-FAC (arXiv 1503.05671). `G` is the
second moment of the gradient at the layer's output, and `H` that of its input, in which each token counts by
the size of its gradient. Padding and unread tokens have none.
"""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge, get_gradient_edge

from sparta_tune.backends.cpu import release_freed_memory
from sparta_tune.pruning.inputs import upper_gram
from sparta_tune.pruning.structure.answers import Answers, Batch
from sparta_tune.pruning.structure.cut import Cut
from sparta_tune.pruning.structure.sublayers import hooked

_LEAST_BATCHES = 4
_FLOOR = 0.1
"""The weight of every real token, as a share of the mean. A few read tokens alone would be overfitted."""
_BLEND = 0.05
"""The share of `G` that is spread evenly, for the directions that these batches happen not to need."""
_LEAST_DAMPING, _DAMPING = 0.01, 0.1
"""The second is for as many tokens as inputs, and falls as there are more."""


@dataclass
class Moments:
    """Sums over one layer's weighted tokens. Those of a writer keep only the diagonal of `G`."""

    upper: Any = 0
    """At least the upper triangle of the inputs' second moment."""
    sums: Any = 0
    weight: Any = 0
    squared_weights: Any = 0
    gradients: Any = 0
    spans: Any = 0
    """Of the squared range of each input row, which int8 divides into its levels."""
    read: int = 0
    real: int = 0
    """How many tokens have a gradient here, and how many are not padding."""
    length: int = 1
    token_weights: list[Tensor] = field(default_factory=list)
    """For each batch."""

    def add(self, x: Tensor, gradient: Tensor, is_real: Tensor | None, is_reader: bool) -> None:
        self.length = x.shape[-2] if x.ndim > 2 else 1
        dtype = torch.promote_types(x.dtype, torch.float32)
        x, gradient = (t.reshape(-1, t.shape[-1]).to(dtype) for t in (x, gradient))
        sizes = gradient.norm(dim=1)
        is_real = sizes > 0 if is_real is None or is_real.shape != sizes.shape else is_real
        weights = sizes + is_real * (_FLOOR * sizes.sum() / is_real.sum().clamp(min=1))
        self.token_weights.append(weights)
        self.read, self.real = self.read + int((sizes > 0).sum()), self.real + int(is_real.sum())
        x, gradient, weights = x[weights > 0], gradient[sizes > 0], weights[weights > 0]
        self.add_inputs(x, weights)
        self.spans += weights @ (x.amax(1).clamp(min=0) - x.amin(1).clamp(max=0)).square()
        self.gradients += gradient.T @ gradient if is_reader else gradient.square().sum(0)

    def add_inputs(self, x: Tensor, weights: Tensor) -> None:
        self.upper += upper_gram((x * weights.sqrt()[:, None])[None])[0]
        self.sums += weights @ x
        self.weight += weights.sum()
        self.squared_weights += weights.square().sum()

    def of_inputs(self, columns: Tensor) -> Self:
        """`columns` are in order."""
        return replace(self, upper=self.upper[columns][:, columns], sums=self.sums[columns])

    @property
    def gram(self) -> Tensor:
        gram: Tensor = self.upper.triu() + self.upper.triu(1).T
        return gram

    @property
    def mean(self) -> Tensor:
        mean: Tensor = self.sums / self.weight.clamp(min=1e-30)
        return mean

    def hessian(self, centred: bool, caution: float = 1.0) -> Tensor:
        """`H`, about the mean where a bias takes that up. It is damped the more, the fewer tokens it has."""
        second: Tensor = self.gram / self.weight.clamp(min=1e-30)
        second = second - torch.outer(self.mean, self.mean) if centred else second
        energy = second.diagonal().clamp(min=0)
        tokens = float(self.weight**2 / self.squared_weights.clamp(min=1e-30))
        damping = _LEAST_DAMPING + caution * _DAMPING * min(4.0, len(energy) / max(1.0, tokens))
        second.diagonal().copy_(energy + damping * (energy + 0.01 * energy.mean()) + 1e-12)
        return second

    @property
    def curvature(self) -> Tensor:
        """`G`, or its diagonal."""
        found: Tensor = self.gradients
        diagonal = found.diagonal() if found.ndim == 2 else found
        even = (diagonal + diagonal.mean()) / 2
        return (1 - _BLEND) * found + _BLEND * (even.diag() if found.ndim == 2 else even)


def sense(
    cut: Cut, answers: Answers, batches: Iterable[Batch], seconds: float = math.inf, most: float = math.inf
) -> tuple[dict[nn.Module, Moments], list[Batch]]:
    """For the layers of each sublayer. Also the batches that there was time for."""
    readers, used = {sublayer.reader for sublayer in cut.sublayers}, []
    moments = {layer: Moments() for sublayer in cut.sublayers for layer in sublayer.layers}
    deadline, chance = time.monotonic() + seconds, torch.Generator().manual_seed(0)
    seen: dict[nn.Module, tuple[Tensor, torch.Size, GradientEdge]] = {}

    def note(layer: nn.Module, x: Tensor, y: Tensor) -> Tensor:
        y = y.requires_grad_().clone()  # neither a leaf nor a view, as the model may write over it
        seen[layer] = x.detach(), y.shape, get_gradient_edge(y)
        return y

    for batch in batches:
        seen.clear()
        with torch.enable_grad(), cut.applied(), hooked(moments, note):
            probe = answers.probe(answers.of(batch), chance)
        if not probe.isfinite():
            raise ValueError(f"the model's output on {batch.name} holds NaN or infinity")
        if seen.keys() != moments.keys():
            continue  # it takes another path through the model
        found = torch.autograd.grad(probe, [edge for *_, edge in seen.values()], allow_unused=True)
        gradients = [
            x.new_zeros(shape) if own is None else own
            for (x, shape, _), own in zip(seen.values(), found, strict=True)
        ]
        real: dict[torch.Size, Tensor] = {}
        for gradient in gradients:
            shape = gradient.shape[:-1]
            real[shape] = (gradient != 0).any(-1).flatten() | real.get(shape, False)
        del found
        for layer in list(seen):
            x, gradient = (
                cut.own(layer, seen.pop(layer)[0], "columns"),
                cut.own(layer, gradients.pop(0), "rows"),
            )
            moments[layer].add(x, gradient, real[gradient.shape[:-1]], layer in readers)
        used.append(batch)
        if len(used) % 2 == 0:  # batches of many shapes leave holes that none fits
            release_freed_memory()
        if (time.monotonic() > deadline and len(used) >= _LEAST_BATCHES) or len(used) >= most:
            break
    if not used:
        raise ValueError("no batch calls all the layers that the first one does, so none can be pruned")
    return moments, used
