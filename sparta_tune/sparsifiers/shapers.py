"""Score shapers say which entries compete.

`shaper(score)` returns a tensor whose last axis holds the competitors, and a function that puts a mask of
that shape back into the weight's. A vector is one row, and higher ranks are viewed as `(shape[0], -1)`.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch

from sparta_tune.sparsifiers.checks import require_count

Shaped = tuple[torch.Tensor, Callable[[torch.Tensor], torch.Tensor]]
ScoreShaper = Callable[[torch.Tensor], Shaped]


def matrix_shape(shape: torch.Size) -> tuple[int, int]:
    return (shape[0], math.prod(shape[1:])) if len(shape) > 1 else (1, math.prod(shape))


def _divide(size: int, by: int, what: str, shaper: object, shape: torch.Size) -> int:
    if size % by:
        raise ValueError(f"{shaper}: {by} does not divide the {size} {what} of shape {tuple(shape)}")
    return size // by


def whole_tensor(score: torch.Tensor) -> Shaped:
    """The default: every entry competes with every other."""
    shape = score.shape
    return score.reshape(-1), lambda mask: mask.reshape(shape)


@dataclass(frozen=True)
class OutputGroups:
    """Splits the rows into `groups` equal runs that each keep the same count."""

    groups: int

    def __post_init__(self) -> None:
        require_count(self.groups, "OutputGroups: groups")

    def __call__(self, score: torch.Tensor) -> Shaped:
        shape = score.shape
        rows, cols = matrix_shape(shape)
        height = _divide(rows, self.groups, "rows", self, shape)
        return score.reshape(self.groups, height * cols), lambda mask: mask.reshape(shape)


@dataclass(frozen=True)
class InputGroups:
    """Splits the columns into `groups` equal runs that each keep the same count."""

    groups: int

    def __post_init__(self) -> None:
        require_count(self.groups, "InputGroups: groups")

    def __call__(self, score: torch.Tensor) -> Shaped:
        shape = score.shape
        rows, cols = matrix_shape(shape)
        width = _divide(cols, self.groups, "columns", self, shape)

        def restore(mask: torch.Tensor) -> torch.Tensor:
            return mask.reshape(self.groups, rows, width).transpose(0, 1).reshape(shape)

        return score.reshape(rows, self.groups, width).transpose(0, 1).flatten(1), restore


@dataclass(frozen=True)
class Blocks:
    """Keeps or drops whole blocks by their summed score."""

    height: int
    width: int

    def __post_init__(self) -> None:
        require_count(self.height, "Blocks: height")
        require_count(self.width, "Blocks: width")

    def __call__(self, score: torch.Tensor) -> Shaped:
        shape = score.shape
        rows, cols = matrix_shape(shape)
        down = _divide(rows, self.height, "rows", self, shape)
        across = _divide(cols, self.width, "columns", self, shape)
        tiled = (down, self.height, across, self.width)

        def restore(mask: torch.Tensor) -> torch.Tensor:
            return mask.reshape(down, 1, across, 1).expand(tiled).reshape(shape)

        # In 16 bits, the sums of large blocks would round to a few values and tie.
        sums = score.reshape(tiled).sum((1, 3), dtype=torch.promote_types(score.dtype, torch.float32))
        return sums.reshape(-1), restore


@dataclass(frozen=True)
class Runs:
    """Makes each `length` consecutive entries of a row a group. `Runs(4)` at sparsity 0.5 is 2:4."""

    length: int

    def __post_init__(self) -> None:
        require_count(self.length, "Runs: length")

    def __call__(self, score: torch.Tensor) -> Shaped:
        shape = score.shape
        rows, cols = matrix_shape(shape)
        runs = _divide(cols, self.length, "columns", self, shape)
        return score.reshape(rows * runs, self.length), lambda mask: mask.reshape(shape)
