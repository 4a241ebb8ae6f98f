"""Plain torch over bands of rows, each without its empty columns: what matmul, softmax and attention share.

It is the `dense` family where a whole masked tensor would not fit.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends import Work
from sparta_tune.masks import Mask
from sparta_tune.ops import STRIP_ELEMENTS, Problem
from sparta_tune.ops.bands import Band, bands, compress, decompress, positions

from .base import GEMM_EFFICIENCY

_LARGEST_WHOLE = 4 * STRIP_ELEMENTS
_CPU = torch.device("cpu")
_LAYOUTS: "weakref.WeakValueDictionary[tuple[Any, ...], Layout]" = weakref.WeakValueDictionary()


def area(mask: Mask) -> int:
    rows, columns = mask.matrix_shape
    return rows * columns


def fits(mask: Mask) -> bool:
    """Whether to build the masked tensor whole."""
    return area(mask) <= _LARGEST_WHOLE


@functools.lru_cache(maxsize=4)
def banded_area(mask: Mask) -> int:
    return sum(band.area for band in bands(mask, _CPU))


def product_work(problem: Problem, elements: int, depth: int) -> Work:
    """The work of `depth` multiply-adds for each of `elements` entries of each batch item."""
    traffic = 2 * elements + depth * sum(problem.mask.matrix_shape)
    return Work(
        flops=2 * problem.rows * max(1, elements) * depth,
        bytes=problem.rows * traffic * problem.dtype.itemsize,
        fill=problem.mask.nnz / max(1, elements),
        efficiency=GEMM_EFFICIENCY,
    )


def layout_of(problem: Problem, copies: int = 1) -> "Layout":
    """One for all of a mask's plans, of which there is another for each size of operand."""
    key = problem.mask, dict(problem.params).get("compressed"), copies
    return _LAYOUTS.get(key) or _LAYOUTS.setdefault(key, Layout(problem, copies))


class Layout:
    """A problem's mask as tensors, each made on its first use on a device."""

    def __init__(self, problem: Problem, copies: int = 1) -> None:
        mask = self._mask = problem.mask
        self._compressed = dict(problem.params).get("compressed")
        self.bands: Callable[[torch.device], list[Band]] = functools.cache(
            lambda device: list(bands(mask, device, copies))
        )
        self.positions = functools.cache(lambda device: positions(mask, device))
        self.dropped = functools.cache(lambda device: mask.to_dense(device).logical_not_())

    def values(self, stored: Tensor) -> Tensor:
        """`(batch, nnz)` from a masked operand."""
        return stored if self._compressed else compress(stored, self.positions(stored.device))

    def whole(self, stored: Tensor, fill: float = 0.0) -> Tensor:
        """A new `(batch, *mask.shape)` from a masked operand, with `fill` where it is dropped."""
        if self._compressed:
            return decompress(stored, self.positions(stored.device), self._mask.shape, fill)
        return torch.where(self.dropped(stored.device), fill, stored)

    def from_values(self, values: Tensor) -> Tensor:
        """A masked result from `(batch, nnz)`."""
        if self._compressed:
            return values
        return decompress(values, self.positions(values.device), self._mask.shape)

    def from_whole(self, whole: Tensor) -> Tensor:
        """A masked result from `(batch, *mask.shape)`, which it may overwrite."""
        if self._compressed:
            return compress(whole, self.positions(whole.device))
        return whole.masked_fill_(self.dropped(whole.device), 0)
