"""Masked tensors as whole ones, in operators that any transform, tracer or second derivative can follow."""

import math

import torch
from torch import Tensor

from sparta_tune.masks import Mask


class Whole:
    """For tensors that end in the mask's shape, or in its number of entries if `compressed`."""

    def __init__(self, mask: Mask, compressed: bool = False) -> None:
        self._mask, self._shape, self._compressed = mask, mask.shape, compressed

    @torch.compiler.assume_constant_result
    def kept(self, device: torch.device) -> Tensor:
        return self._mask.to_dense(device)

    @torch.compiler.assume_constant_result
    def _positions(self, device: torch.device) -> Tensor:
        return torch.from_numpy(self._mask.flat_indices()).to(device)

    def expand(self, stored: Tensor) -> Tensor:
        """With zeros outside the mask."""
        if not self._compressed:
            return torch.where(self.kept(stored.device), stored, 0)
        zeros = stored.new_zeros(*stored.shape[:-1], math.prod(self._shape))
        return zeros.scatter(-1, self._positions(stored.device).expand_as(stored), stored).unflatten(
            -1, self._shape
        )

    def store(self, whole: Tensor) -> Tensor:
        """The inverse."""
        if not self._compressed:
            return torch.where(self.kept(whole.device), whole, 0)
        return whole.flatten(-len(self._shape)).index_select(-1, self._positions(whole.device))


def masked_softmax(x: Tensor, kept: Tensor, dim: int) -> Tensor:
    """A line with nothing kept gives zeros, and zero gradients."""
    kept = kept.expand_as(x)
    outside = torch.where(kept.any(dim, keepdim=True), -torch.inf, 0).to(x.dtype)
    return torch.where(kept, torch.where(kept, x, outside).softmax(dim), 0)
