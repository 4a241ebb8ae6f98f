"""Choosing a form for each sublayer, for the least error within a price, as SPDY does (arXiv 2201.13096)."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

_STEPS = 4000
Key = TypeVar("Key")


class Form(NamedTuple):
    groups: int
    """The heads or neurons that are kept."""
    run: int = 0
    """Inside those, weights are pruned in runs of this many inputs: 1, 4, or 0 for not at all."""
    sparsity: float = 0.0
    precision: str | None = None


class Option(NamedTuple):
    form: Form
    price: float
    error: float


def allocate(options: Mapping[Key, Sequence[Option]], price: float) -> dict[Key, Option]:
    """The cheapest of each, where even those cost more."""
    fronts = {key: _front(own) for key, own in options.items()}
    spare = price - sum(front[0].price for front in fronts.values())
    if spare <= 0:
        return {key: front[0] for key, front in fronts.items()}
    least, choices = np.zeros(_STEPS + 1), []
    for front in fronts.values():
        steps = [int(np.ceil((option.price - front[0].price) / spare * _STEPS - 1e-9)) for option in front]
        errors = np.full((len(front), _STEPS + 1), np.inf)
        for row, option, step in zip(errors, front, steps, strict=True):
            row[step:] = least[: max(0, _STEPS + 1 - step)] + option.error
        least = errors.min(0)
        choices.append((steps, errors.argmin(0)))
    found, left = {}, _STEPS
    for (key, front), (steps, best) in reversed(list(zip(fronts.items(), choices, strict=True))):
        found[key], left = front[best[left]], left - steps[best[left]]
    return {key: found[key] for key in options}


def _front(options: Sequence[Option]) -> list[Option]:
    """Those that no cheaper one beats, the cheapest first."""
    found: list[Option] = []
    for option in sorted(options, key=lambda option: (option.price, option.error)):
        if not found or option.error < found[-1].error:
            found.append(option)
    return found
