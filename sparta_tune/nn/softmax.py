"""`SparseSoftmax`."""

import torch
from torch import Tensor, nn

from sparta_tune.masks import Mask, MaskLike, as_mask
from sparta_tune.nn.inputs import check_masked, check_tensors, describe, is_autocast, without_leading_ones
from sparta_tune.runtime.softmax import MaskedSoftmax

_TEMPERATURES = 1e-30, 1e30
"""Kernels take its inverse as a float32."""


class SparseSoftmax(nn.Module):
    """`softmax(x / temperature)` over the entries that `mask` keeps (**True means keep**); zero elsewhere.

    `softmax` is an `nn.Softmax`, which gives `dim`, or that class itself. An unset `dim` means the last for
    inputs of up to two axes. The input is `(..., *mask.shape)`, or with `compressed` `(..., mask.nnz)`, in
    the mask's row-major order; `dim` still counts the axes of the uncompressed tensor.
    """

    def __init__(
        self,
        softmax: nn.Softmax | type[nn.Softmax],
        mask: MaskLike,
        *,
        temperature: float = 1.0,
        compressed: bool = False,
    ) -> None:
        super().__init__()
        if softmax is not nn.Softmax and not isinstance(softmax, nn.Softmax):
            raise TypeError(f"SparseSoftmax: softmax is {softmax!r}, expected an nn.Softmax or that class")
        low, high = _TEMPERATURES
        if isinstance(temperature, Tensor) or not low <= temperature <= high:
            raise ValueError(
                f"SparseSoftmax: temperature is {temperature!r}, expected a positive number ({low} to {high})"
            )
        self._dim = softmax.dim if isinstance(softmax, nn.Softmax) else None
        self._temperature, self._compressed = float(temperature), bool(compressed)
        self._build(mask)

    @property
    def mask(self) -> Mask:
        return self._mask

    @property
    def dim(self) -> int | None:
        return self._dim

    @property
    def temperature(self) -> float:
        return self._temperature

    @property
    def compressed(self) -> bool:
        return self._compressed

    def set_mask(self, mask: MaskLike) -> None:
        """Use `mask` from the next call on, in plain torch until `tune` runs again."""
        old = self.operator
        self._build(mask)
        self.operator.start_from(old)

    def _build(self, given: MaskLike) -> None:
        self._mask = as_mask(given, what="SparseSoftmax's mask", allow_float=False)
        mask = self._mask if self._compressed else without_leading_ones(self._mask, 1)
        self._item = (mask.nnz,) if self._compressed else mask.shape
        self._extra_rank = mask.ndim - len(self._item)
        # Compressed values do not show whether their batch axes replace a mask's leading ones or come first.
        self._sure_rank = without_leading_ones(mask, 2).ndim
        self._described = describe("the mask", self._mask, self._compressed)
        dim = -1 if self._dim is None else self._dim
        self.operator = MaskedSoftmax(mask, dim, 1 / self._temperature, self._compressed, self._extra_rank)

    def forward(self, x: Tensor) -> Tensor:
        check_tensors("SparseSoftmax", x=x)
        check_masked("SparseSoftmax", "x", x, self._item, self._described)
        rank = x.ndim + self._extra_rank
        if self._dim is None and rank > 2:
            raise ValueError(
                f"SparseSoftmax: dim is unset, which is ambiguous for an input of {rank} axes; "
                "pass nn.Softmax(dim=-1), or the axis that is meant"
            )
        if self._dim is not None and not -rank <= self._dim < rank:
            raise IndexError(f"SparseSoftmax: dim is {self._dim}, but the input has {rank} axes")
        has_leading_ones = self._sure_rank <= self._extra_rank
        if has_leading_ones and x.ndim > 1 and not -self._sure_rank <= self.operator.dim < 0:
            raise ValueError(
                f"SparseSoftmax: dim {self._dim} is ambiguous for a batch in {self._described}, whose "
                "leading axes of size 1 broadcast; count dim from the end, or drop those axes from the mask"
            )
        if x.is_cuda and is_autocast(x):  # As torch's softmax, which autocast leaves alone on the CPU.
            x = x.to(torch.float32)
        return self.operator(x)

    def extra_repr(self) -> str:
        return (
            f"{self._mask}, dim={self._dim}, temperature={self._temperature}, compressed={self._compressed}"
        )
