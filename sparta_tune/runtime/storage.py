"""How a layer's parameter holds its sparse weight."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, linear, pad

from sparta_tune.backends.cpu import recycling_empty
from sparta_tune.families import dense_family
from sparta_tune.masks import BitmapMask, Mask
from sparta_tune.ops import Problem, bitmap
from sparta_tune.torch_internals import likeness_test

_GATHER_BELOW = 16
"""Rows times density, below which gathering from the input costs less than building the dense weight."""


class Storage(ABC):
    """Masks are `(out, in)` here, with a convolution's taps flattened into `in`."""

    shape: tuple[int, ...]
    """The parameter's."""
    in_place: ClassVar[bool] = False
    """Whether kernels read the parameter itself, which need not have the input's dtype. Nothing is packed."""

    @abstractmethod
    def positions(self, mask: Mask, transposed: bool) -> np.ndarray | None:
        """Where in the flattened parameter each entry of `mask`, or of its transpose, is. None: in order."""

    @abstractmethod
    def linear(self, mask: Mask, tensor: Tensor, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        """`x @ weight.T + bias`, or `x @ weight` if `transposed`, in plain torch and outside autograd."""


@dataclass(frozen=True)
class Dense(Storage):
    """Every entry, the pruned ones too: `(in, out)` if `transposed`.

    With `part=(index, count)`, the weight is that one of `count` equal ones, stacked in one parameter.
    """

    shape: tuple[int, ...]
    transposed: bool = False
    part: tuple[int, int] = (0, 1)

    @property
    def own_shape(self) -> tuple[int, ...]:
        return self.shape[0] // self.part[1], *self.shape[1:]

    def own(self, tensor: Tensor) -> Tensor:
        """The weight's part of the parameter."""
        return tensor if self.part[1] == 1 else tensor.chunk(self.part[1])[self.part[0]]

    def padded(self, own: Tensor) -> Tensor:
        """The inverse of `own`, with zeros for the other parts."""
        index, count = self.part
        return own if count == 1 else pad(own, (0, 0, index * len(own), (count - 1 - index) * len(own)))

    def stored_mask(self, mask: Mask) -> Mask:
        """`mask` in the shape of the weight's part."""
        return mask.T if self.transposed else mask.reshape(self.own_shape)

    def positions(self, mask: Mask, transposed: bool) -> np.ndarray | None:
        first = self.part[0] * mask.shape[0] * mask.shape[1]
        if transposed == self.transposed and self.part[1] == 1 and not mask.sparsity:
            return None
        wanted = mask.T if transposed else mask
        if transposed == self.transposed:
            return wanted.flat_indices() + first
        return wanted.indices.astype(np.int64) * wanted.shape[0] + wanted.row_indices() + first

    def linear(self, mask: Mask, tensor: Tensor, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        matrix = tensor.to(x.dtype)
        return linear(x, matrix if transposed == self.transposed else matrix.T, bias)


@dataclass(frozen=True)
class Csr(Storage):
    """The vector of kept values, in the mask's row-major order."""

    shape: tuple[int, ...]

    def positions(self, mask: Mask, transposed: bool) -> np.ndarray | None:
        return mask.transposed_order() if transposed else None

    def linear(self, mask: Mask, tensor: Tensor, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        values, matrix = tensor.detach().to(x.dtype), x.detach().reshape(-1, x.shape[-1])
        if transposed:
            mask, values = mask.T, values.take(torch.from_numpy(mask.transposed_order()).to(x.device))
        if len(matrix) * (1 - mask.sparsity) > _GATHER_BELOW:
            plan = dense_family("spmm").plan(Problem("spmm", mask, x.dtype, len(matrix)), {}, None, None)
            y: Tensor = plan.run(recycling_empty, plan.pack(values), matrix, bias)
        else:
            exact = torch.promote_types(x.dtype, torch.float32)
            columns = torch.tensor(mask.indices, device=x.device)
            starts = torch.tensor(mask.indptr[:-1], dtype=columns.dtype, device=x.device)
            table = matrix.T.to(exact).contiguous()
            y = embedding_bag(columns, table, starts, mode="sum", per_sample_weights=values.to(exact)).T
            y = (y if bias is None else y + bias).to(x.dtype).contiguous()
        return y.view(*x.shape[:-1], -1)


@dataclass(frozen=True)
class Bitmap(Storage):
    """The stored vector of `ops/bitmap.py`, under a `BitmapMask`. It is the only copy of the weight."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    scales: Tensor | None = field(default=None, compare=False, repr=False)
    """Those of int8 levels. Like the pattern, they are the layer's own, and no call passes them in."""
    scales_shape: tuple[int, ...] = field(default=(), compare=False, repr=False)
    in_place: ClassVar[bool] = True
    _is_like: Callable[..., bool] | None = field(default=None, compare=False, repr=False, init=False)
    """One quick test for levels and scales like the last that were readable."""

    def readable(self, tensor: Tensor) -> bitmap.Stored | None:
        """The weight, if a kernel may be given its addresses. `tensor` has the right shape."""
        scales = self.scales
        if scales is None:
            return tensor if _is_in_order(tensor, self.dtype) and _is_backed(tensor) else None
        if not (self._is_like and self._is_like(tensor, scales)):
            fits = scales.shape == self.scales_shape and scales.device == tensor.device
            if not (fits and _is_in_order(tensor, self.dtype) and _is_in_order(scales, torch.float32)):
                return None
            vars(self)["_is_like"] = likeness_test(tensor, scales)
        return (tensor, scales) if _is_backed(tensor) and _is_backed(scales) else None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_is_like"}

    def positions(self, mask: Mask, transposed: bool) -> np.ndarray | None:
        return mask.transposed_order() if transposed else np.arange(mask.nnz)

    def linear(self, mask: Mask, tensor: Tensor, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        pattern, matrix = BitmapMask.of(mask), x.detach().reshape(-1, x.shape[-1])
        stored = tensor if self.scales is None else (tensor, self.scales)
        if transposed:
            y = bitmap.transposed_product(pattern, stored, matrix)
        else:
            y = bitmap.product(pattern, stored, matrix, None if bias is None else bias.detach())
        return y.view(*x.shape[:-1], -1)

    def whole(self, kept: Tensor, tensor: Tensor) -> Tensor:
        """The matrix, in operators that any transform or tracer can follow. `kept` is the dense mask."""
        ranks = kept.flatten().cumsum(0).sub(1).clamp_min(0).view(kept.shape)
        matrix = torch.where(kept, tensor[ranks], 0)
        return matrix if self.scales is None else bitmap.scaled(matrix, self.scales, bitmap.GROUP)


def _is_in_order(tensor: Tensor, dtype: torch.dtype) -> bool:
    return tensor.dtype is dtype and tensor.is_contiguous() and not tensor.is_neg()


def _is_backed(tensor: Tensor) -> bool:
    return bool(
        tensor.untyped_storage().nbytes() >= tensor.nbytes + tensor.storage_offset() * tensor.itemsize
    )
