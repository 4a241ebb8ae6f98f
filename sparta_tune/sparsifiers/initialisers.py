"""Mask initialisers: `f(weight, sparsity, score_shaper=None, device=None)` is True where kept."""

import inspect
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
import torch

from sparta_tune.sparsifiers.checks import computable, proportion, require_values
from sparta_tune.sparsifiers.selection import TILE_ENTRIES, largest
from sparta_tune.sparsifiers.shapers import ScoreShaper, matrix_shape, whole_tensor

Sparsity = float | torch.Tensor
Device = torch.device | str | None
InitMethod = Callable[[torch.Tensor, Sparsity, ScoreShaper | None, Device], torch.Tensor]

_NUDGE = 1e-5  # Part of the checkerboard's definition: it stops 3 * (1 / 3) from landing under 1.


def _target(weight: torch.Tensor, device: Device) -> torch.device:
    if not isinstance(weight, torch.Tensor):
        raise TypeError(f"weight must be a tensor, got {type(weight).__name__}")
    return weight.device if device is None else torch.device(device)


def _density(sparsity: Sparsity) -> Fraction:
    if isinstance(sparsity, torch.Tensor) and sparsity.is_meta:
        raise ValueError("sparsity is on the meta device, so it has no value to read")
    return 1 - proportion(sparsity, "sparsity")


def _meta_mask(weight: torch.Tensor, sparsity: Sparsity) -> torch.Tensor:
    if not (isinstance(sparsity, torch.Tensor) and sparsity.is_meta):
        proportion(sparsity, "sparsity")
    return torch.empty(weight.shape, dtype=torch.bool, device="meta")


def _keep_best(score: torch.Tensor, density: Fraction, shaper: ScoreShaper | None) -> torch.Tensor:
    groups, restore = (whole_tensor if shaper is None else shaper)(score)
    if shaper is not None:
        require_values(groups, f"the score from {shaper}")
    mask = restore(largest(groups.detach(), math.floor(density * groups.shape[-1])))
    if mask.shape != score.shape:
        raise ValueError(f"{shaper} gave a mask of shape {tuple(mask.shape)}, expected {tuple(score.shape)}")
    return mask.bool().contiguous()


def topk(
    weight: torch.Tensor, sparsity: Sparsity, score_shaper: ScoreShaper | None = None, device: Device = None
) -> torch.Tensor:
    """Keep the `floor((1 - sparsity) * n)` largest magnitudes of each `n`. Ties go to the first."""
    target = _target(weight, device)
    if target.type == "meta":
        return _meta_mask(weight, sparsity)
    density = _density(sparsity)
    require_values(weight, "weight")
    values = computable(weight.detach()) if weight.is_floating_point() else weight.double()
    # Contiguous whatever the weight's strides, so that shapers can view it without a second copy.
    score = torch.abs(values, out=torch.empty_like(values, memory_format=torch.contiguous_format))
    return _keep_best(score, density, score_shaper).to(target)


def random(
    weight: torch.Tensor, sparsity: Sparsity, score_shaper: ScoreShaper | None = None, device: Device = None
) -> torch.Tensor:
    """Keep as many as `topk` would, chosen uniformly with torch's generator."""
    target = _target(weight, device)
    if target.type == "meta":
        return _meta_mask(weight, sparsity)
    density = _density(sparsity)
    return _keep_best(torch.rand(weight.shape, dtype=torch.float32, device=target), density, score_shaper)


def from_zeros(
    weight: torch.Tensor, sparsity: Sparsity, score_shaper: ScoreShaper | None = None, device: Device = None
) -> torch.Tensor:
    """Keep the non-zeros. `sparsity` and `score_shaper` are ignored."""
    target = _target(weight, device)
    if target.type == "meta":
        return _meta_mask(weight, 0.0)
    require_values(weight, "weight")
    return (computable(weight) != 0).to(target)


def checkerboard(
    weight: torch.Tensor, sparsity: Sparsity, score_shaper: ScoreShaper | None = None, device: Device = None
) -> torch.Tensor:
    """Keep entries spread as evenly as possible, for stress tests. `score_shaper` is ignored.

    Each row is a window on one evenly dotted strip, rotated further for each row.
    """
    target = _target(weight, device)
    if target.type == "meta":
        return _meta_mask(weight, sparsity)
    density = float(_density(sparsity))
    rows, cols = matrix_shape(weight.shape)
    mask = np.zeros((rows, cols), bool)
    if density > 0 and mask.size:
        length = cols + math.ceil(cols / density + _NUDGE) - 1
        shift = math.floor(1 / density - _NUDGE)
        starts = np.array([row * shift % length for row in range(rows)], np.float64)
        # The strip itself is never built: near sparsity 1 it is far longer than the weight.
        step = max(1, TILE_ENTRIES // cols)
        for top in range(0, rows, step):
            place = starts[top : top + step, None] + np.arange(cols)
            place[place >= float(length)] -= float(length)
            before, after = np.floor(place * density + _NUDGE), np.floor((place + 1) * density + _NUDGE)
            mask[top : top + step] = after > before
    return torch.from_numpy(mask).reshape(weight.shape).to(target)


_METHODS: dict[str, InitMethod] = {
    "topk": topk,
    "random": random,
    "from_zeros": from_zeros,
    "checkerboard": checkerboard,
}


def make_init_method(name_or_callable: str | InitMethod) -> InitMethod:
    """The initialiser of that name, or the callable itself once its signature is checked."""
    expected = (
        f"expected one of {', '.join(_METHODS)}, "
        "or a callable that takes (weight, sparsity, score_shaper, device)"
    )
    if isinstance(name_or_callable, str):
        if name_or_callable not in _METHODS:
            raise ValueError(f"unknown method {name_or_callable!r}: {expected}")
        return _METHODS[name_or_callable]
    try:
        inspect.signature(name_or_callable).bind("weight", "sparsity", "score_shaper", "device")
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name_or_callable!r} is not an initialiser ({error}): {expected}") from None
    return name_or_callable
