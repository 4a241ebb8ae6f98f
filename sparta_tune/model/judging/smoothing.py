"""Moving the scale of a layer's outlier channels into its weights, as SmoothQuant does (arXiv 2211.10438).

Int8 kernels round each row of the input by one scale, so a channel that is always large costs the others
their levels. Factors are powers of two, which change nothing but that rounding.
"""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from sparta_tune.model.layers.discovery import Site
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.recording import recording

_ROWS = 64
"""That are kept of a layer's inputs."""
_STRENGTHS = 0.5, 0.75
"""The shares of a channel's excess that may move. The paper calls this alpha."""
_LEAST_GAIN = 1.25
"""In a layer's estimated error. A smaller one may be the sample's own."""
_MOST_HALVINGS = 32


@contextlib.contextmanager
def smoothed(sites: Sequence[Site]) -> Iterator[None]:
    """The block runs the sample in full precision. Each int8 layer then gets factors for its inputs."""
    layers = {
        site.operator: site
        for site in sites
        if isinstance(site.operator, Linear) and site.operator.weight.is_packed
        if site.operator.slot.precision == "int8"
    }
    seen: dict[Linear, Tensor] = {}

    def note(layer: Linear, x: Any, *others: Any) -> Any:
        if x.is_cpu and x.numel():
            for part in x.unbind() if x.is_nested else [x]:
                rows = _some(part.detach().reshape(-1, part.shape[-1])).float()
                seen[layer] = _some(torch.cat([seen[layer], rows])) if layer in seen else rows
        return Linear.call(layer, x, *others)

    with contextlib.ExitStack() as stack:
        stack.enter_context(recording(list(layers), backward=False))  # so that no layer is bypassed
        for layer in layers:
            vars(layer)["call"] = functools.partial(note, layer)
            stack.callback(vars(layer).pop, "call")
        yield
    for layer, x in seen.items():
        weight = layer.weight.operand(layers[layer].weight).detach().float()
        layer.weight.smooth(factors(x, weight) if weight.is_cpu else None)


def _some(rows: Tensor) -> Tensor:
    return rows[:: -(-len(rows) // _ROWS)].clone()


def factors(x: Tensor, weight: Tensor) -> Tensor | None:
    """For the channels of `x @ weight.T`, or None where they would gain little. None is above one."""
    sizes = weight.abs()
    tops, squares = sizes.amax(0), sizes.square().sum(0)
    x = x[x.isfinite().all(1)] * (is_read := tops > 0)
    if not (len(x) and is_read.any()):
        return None
    kept = sizes.sign().mean(0)

    def error(factors: Tensor) -> float:
        """The norm that rounding the rows and the weight adds to the product, up to a constant."""
        rows = x * factors
        spans = rows.amax(1).clamp(min=0) - rows.amin(1).clamp(max=0)
        of_rows = (spans / 253).square().sum() * (squares / factors.square()).sum()
        of_weight = ((sizes / factors).amax(1) / 127).square().sum() * (rows.square() @ kept).sum()
        return float(of_rows + of_weight) ** 0.5

    best, least = None, error(torch.ones_like(tops)) / _LEAST_GAIN
    for strength in _STRENGTHS:
        excess = strength * x.square().mean(0).sqrt().log2() - (1 - strength) * tops.log2()
        if (is_known := excess.isfinite()).any():
            halvings = (
                (excess - excess[is_known].median()).where(is_known, 0).round().clamp(0, _MOST_HALVINGS)
            )
            if halvings.any() and (found := error(torch.exp2(-halvings))) < least:
                best, least = torch.exp2(-halvings), found
    return best
