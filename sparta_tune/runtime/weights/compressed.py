"""Weights whose parameter holds only the kept values, in the mask's row-major order."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from sparta_tune.backends.cpu import recycling_empty
from sparta_tune.families import dense_family
from sparta_tune.masks import BitmapMask, Mask
from sparta_tune.ops import Problem, bitmap
from sparta_tune.runtime.dense_forms import Whole
from sparta_tune.runtime.dispatch import Kernel, Slot
from sparta_tune.runtime.weights.base import Weight

_GATHER_BELOW = 16
"""Rows times density, below which gathering from the input costs less than building the dense weight."""
_LARGEST_KEPT_DENSE = 1 << 19
"""Entries, up to which rebuilding the weight takes longer than the product."""


class CsrWeight(Weight):
    _SAVED = ("mask",)

    def __init__(self, mask: Mask) -> None:
        super().__init__(mask, (mask.nnz,), True, "a CsrLinear")
        self._whole = Whole(mask, compressed=True)

    def wants_dense_plan(self) -> bool:
        return math.prod(self.mask.shape) <= _LARGEST_KEPT_DENSE

    def gradient(self, slot: Slot, grad: Tensor, x: Tensor, tensor: Tensor) -> Tensor:
        self.watcher.expect_write(tensor)
        values: Tensor = slot((), len(x), grad, x)
        return values.to(tensor.dtype)

    def linear(self, tensor: Tensor, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        mask = self.mask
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

    def operand(self, tensor: Any, x: Any = None) -> Tensor:
        self._require_shape(tensor)
        return self._whole.expand(tensor)


class BitmapWeight(Weight):
    """The stored vector of `ops/bitmap.py`, of `dtype`. It is the only copy, and kernels read it in place.

    `scales` are those of int8 levels. Like the pattern, they are the layer's own, and no call passes them in.
    """

    op = "bitmap_spmm"
    is_packed = False
    mask: BitmapMask
    _SAVED = "mask", "dtype", "scales"

    def __init__(self, mask: BitmapMask, dtype: torch.dtype, scales: Tensor | None) -> None:
        super().__init__(mask, (bitmap.stored_length(mask),), True, "a BitmapLinear")
        self.dtype, self.scales, self.params = dtype, scales, bitmap.storage_params(dtype)
        self._whole, self._scales_shape = Whole(mask, compressed=True), bitmap.scales_shape(mask)

    def dtype_for(self, tensor: Tensor, x: Tensor) -> torch.dtype:
        return x.dtype

    def packed(self, kernel: Kernel, tensor: Tensor) -> bitmap.Stored | None:
        """The weight itself, if a kernel may be given its addresses."""
        if (scales := self.scales) is None:
            return tensor if _is_readable(tensor, self.dtype) else None
        fits = scales.shape == self._scales_shape and scales.device == tensor.device
        is_readable = fits and _is_readable(tensor, self.dtype) and _is_readable(scales, torch.float32)
        return (tensor, scales) if is_readable else None

    def gradient(self, slot: Slot, grad: Tensor, x: Tensor, tensor: Tensor) -> Tensor:
        return bitmap.stored_gradient(self.mask, grad, x, tensor.dtype)

    def linear(self, tensor: Tensor, x: Tensor, bias: Tensor | None, transposed: bool) -> Tensor:
        stored, matrix = (
            tensor if self.scales is None else (tensor, self.scales),
            x.detach().reshape(-1, x.shape[-1]),
        )
        if transposed:
            y = bitmap.transposed_product(self.mask, stored, matrix)
        else:
            y = bitmap.product(self.mask, stored, matrix, None if bias is None else bias.detach())
        return y.view(*x.shape[:-1], -1)

    def operand(self, tensor: Any, x: Any = None) -> Tensor:
        """In operators that any transform or tracer can follow, and in the dtype of `x`."""
        self._require_shape(tensor)
        is_float = isinstance(x, Tensor) and x.is_floating_point()
        if is_float and not x.is_nested and not x.numel():  # an expert with no tokens
            return x.new_zeros(()).expand(self.mask.shape)
        kept = self._whole.kept(tensor.device)
        matrix = torch.where(kept, tensor[kept.flatten().cumsum(0).sub(1).clamp_min(0).view(kept.shape)], 0)
        matrix = matrix if self.scales is None else bitmap.scaled(matrix, self.scales, bitmap.GROUP)
        return matrix.to(x.dtype) if is_float else matrix


def _is_readable(tensor: Tensor, dtype: torch.dtype) -> bool:
    if tensor.dtype is not dtype or tensor.is_neg() or not tensor.is_contiguous():
        return False
    return bool(
        tensor.untyped_storage().nbytes() >= tensor.nbytes + tensor.storage_offset() * tensor.itemsize
    )
