"""Compressors for lists of weights or updates: sparse ternary (STC) and structured (SCR)."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from sparta_tune.sparsifiers.checks import computable, proportion, require_values
from sparta_tune.sparsifiers.selection import largest

Array = np.ndarray | torch.Tensor


def _map(function: Callable[[torch.Tensor], torch.Tensor], weights: Iterable[Array]) -> list[Any]:
    """Apply `function` to each weight as a tensor, and give each result its weight's kind and dtype."""
    if isinstance(weights, np.ndarray | torch.Tensor | Mapping):
        raise TypeError(f"expected a list of arrays or tensors, got one {type(weights).__name__}")
    results: list[Array] = []
    for index, weight in enumerate(weights):
        name = f"weights[{index}]"
        if isinstance(weight, torch.Tensor) and weight.is_floating_point():
            require_values(weight, name, finite=True)
            result = function(computable(weight.detach()))
            results.append(result if result.dtype == torch.bool else result.to(weight.dtype))
        elif isinstance(weight, np.ndarray) and weight.dtype.kind == "f":
            # A copy, because torch takes no negative stride, foreign byte order or read-only buffer.
            tensor = torch.from_numpy(np.array(weight, f"f{min(weight.itemsize, 8)}", order="C"))
            require_values(tensor, name, finite=True)
            array = function(tensor).numpy()
            results.append(array if array.dtype == bool else array.astype(weight.dtype, copy=False))
        else:
            found = getattr(weight, "dtype", type(weight).__name__)
            raise TypeError(f"{name} must be a floating NumPy array or tensor, got {found}")
    return results


@dataclass(frozen=True)
class STCSparse:
    """Sparse ternary compression.

    Drops the `round(sparse_rate * n)` smallest magnitudes of each weight, and sets each survivor to its
    sign times the survivors' mean magnitude.
    """

    sparse_rate: float

    def __post_init__(self) -> None:
        proportion(self.sparse_rate, "sparse_rate")

    def __call__(self, weights: Iterable[Array]) -> list[Any]:
        return _map(self._compress, weights)

    def masks(self, weights: Iterable[Array]) -> list[Any]:
        """The survivors, as bools of each weight's kind."""
        return _map(self._keep, weights)

    def _keep(self, weight: torch.Tensor) -> torch.Tensor:
        dropped = round(float(proportion(self.sparse_rate, "sparse_rate")) * weight.numel())
        return largest(weight.abs(), weight.numel() - dropped, None)

    def _compress(self, weight: torch.Tensor) -> torch.Tensor:
        keep = self._keep(weight)
        survivors = weight.where(keep, 0)
        mean = survivors.abs().sum(dtype=torch.float64) / keep.count_nonzero().clamp(min=1)
        return survivors.sign() * mean.to(weight.dtype)


@dataclass(frozen=True)
class SCRSparse:
    """Structured compression of 2-D and 4-D weights. Other ranks pass through, as copies.

    Zeroes each slice along axis 0 whose summed magnitude is at most `threshold` times the largest such
    sum, then does the same along axis 1 on that result.
    """

    threshold: float

    def __post_init__(self) -> None:
        proportion(self.threshold, "threshold")

    def __call__(self, weights: Iterable[Array]) -> list[Any]:
        return _map(self._compress, weights)

    def masks(self, weights: Iterable[Array]) -> list[Any]:
        """The result's non-zeros, as bools of each weight's kind."""
        return _map(lambda weight: self._compress(weight) != 0, weights)

    def _compress(self, weight: torch.Tensor) -> torch.Tensor:
        result = weight.clone()
        if weight.ndim not in (2, 4) or weight.numel() == 0:
            return result
        threshold = float(proportion(self.threshold, "threshold"))
        for axis in (0, 1):
            others = [other for other in range(weight.ndim) if other != axis]
            sums = result.abs().sum(others, keepdim=True, dtype=torch.float64)
            if sums.max() > 0:
                result.masked_fill_(sums / sums.max() <= threshold, 0)
        return result
