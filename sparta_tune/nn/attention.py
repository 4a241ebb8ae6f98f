"""`SparseAttention`."""

import math

import torch
from torch import Tensor, nn

from sparta_tune.masks import Mask, MaskLike, as_mask
from sparta_tune.nn.inputs import autocast, check_tensors, without_leading_ones
from sparta_tune.runtime.attention import MaskedAttention
from sparta_tune.torch_internals import assert_async


class SparseAttention(nn.Module):
    """Torch's `scaled_dot_product_attention` under `mask` (**True means keep**), fused.

    The mask is `(queries, keys)`, or `(heads, queries, keys)`. `scale` defaults to `dim ** -0.5`.
    A query with no key left gives zeros.
    """

    def __init__(self, mask: MaskLike, *, scale: float | None = None) -> None:
        super().__init__()
        if scale is not None and (isinstance(scale, Tensor) or not math.isfinite(scale)):
            raise ValueError(f"SparseAttention: scale is {scale!r}, expected a finite number or None")
        self._build(mask, None if scale is None else float(scale))

    @property
    def mask(self) -> Mask:
        return self._mask

    @property
    def scale(self) -> float | None:
        return self.operator.scale

    def set_mask(self, mask: MaskLike) -> None:
        """Use `mask` from the next call on, in plain torch until `tune` runs again."""
        old = self.operator
        self._build(mask, old.scale)
        self.operator.start_from(old)

    def _build(self, given: MaskLike, scale: float | None) -> None:
        whole = as_mask(given, what="SparseAttention's mask", allow_float=False)
        mask = without_leading_ones(whole, 2)
        if mask.ndim not in (2, 3):
            raise ValueError(
                f"SparseAttention: the mask has shape {whole.shape}, expected (queries, keys) or "
                "(heads, queries, keys); pass padding, which differs within a batch, as key_mask"
            )
        self._mask, self._shape = whole, mask.shape
        self.operator: MaskedAttention = MaskedAttention(mask, scale)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, key_mask: Tensor | None = None) -> Tensor:
        """Attend over `(batch, heads, length, dim)` tensors. `k` and `v` may have fewer heads than `q`.

        `key_mask` is `(batch, keys)`. **True means keep**, the opposite of torch's `key_padding_mask`.
        """
        q, k, v = autocast(q), autocast(k), autocast(v)
        check_tensors("SparseAttention", q=q, k=k, v=v)
        self._check_shapes(q, k, v)
        batch = q.shape[0]
        if k.shape[0] != batch:
            batch = k.shape[0] if batch == 1 else batch
            q, k, v = (t.expand(batch, -1, -1, -1) for t in (q, k, v))
        if key_mask is not None:
            key_mask = _checked_key_mask(key_mask, k)
        return self.operator(q, k, v, key_mask, training=self.training)

    def _check_shapes(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        if not q.ndim == k.ndim == v.ndim == 4:
            need = "each must be (batch, heads, length, dim)"
        elif (q.shape[2], k.shape[2]) != self._shape[-2:]:
            queries, keys = self._shape[-2:]
            need = f"the mask of shape {self._shape} needs {queries} queries and {keys} keys"
        elif len(self._shape) == 3 and q.shape[1] != self._shape[0]:
            need = f"the mask of shape {self._shape} needs {self._shape[0]} heads in q"
        elif k.shape[:3] != v.shape[:3]:
            need = "k and v must have the same batch, heads and length"
        elif q.shape[3] != k.shape[3] or q.shape[3] == 0:
            need = "q and k must have the same last size, of at least 1"
        elif k.shape[1] == 0 or q.shape[1] % k.shape[1]:
            need = "q's heads must be a multiple of k's"
        elif q.shape[0] != k.shape[0] and q.shape[0] != 1 and k.shape[0] != 1:
            need = "their batches must be equal, or 1"
        else:
            return
        shapes = f"{tuple(q.shape)}, {tuple(k.shape)} and {tuple(v.shape)}"
        raise ValueError(f"SparseAttention: q, k and v have shapes {shapes}, but {need}")

    def extra_repr(self) -> str:
        return f"{self._mask}, scale={self.scale}"


def _checked_key_mask(key_mask: Tensor, k: Tensor) -> Tensor:
    if not isinstance(key_mask, Tensor):
        raise TypeError(f"SparseAttention: key_mask is a {type(key_mask).__name__}, expected a tensor")
    if key_mask.is_floating_point():
        raise TypeError(
            f"SparseAttention: key_mask is {key_mask.dtype}, which is ambiguous, as torch adds such masks "
            "to the scores; pass a bool one (True means keep), such as `key_mask == 0` for one of 0 and -inf"
        )
    batch, keys = k.shape[0], k.shape[2]
    if key_mask.shape != (batch, keys) and key_mask.shape != (1, keys):
        raise ValueError(
            f"SparseAttention: key_mask has shape {tuple(key_mask.shape)}, "
            f"but k of shape {tuple(k.shape)} needs ({batch}, {keys})"
        )
    if key_mask.dtype.is_signed:  # Unlike an `if`, this neither waits for a GPU nor breaks a graph.
        assert_async(
            (key_mask >= 0).all(),
            "SparseAttention: key_mask has negative values, as a mask that is added to the scores does; "
            "pass `key_mask == 0` (True means keep)",
        )
    return key_mask.to(k.device, torch.bool).expand(batch, keys)
