"""Fused masked attention. The backward pass recomputes the scores from the log-sum-exp."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends.cpu import recycling_empty
from sparta_tune.masks import Mask
from sparta_tune.ops.attention import attention_params
from sparta_tune.ops.bands import accumulator
from sparta_tune.runtime.autograd import Tensors
from sparta_tune.runtime.dense_forms import masked_softmax
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.operator import Operator


class MaskedAttention(Operator):
    """The `attention` primitive on `(q, k, v, key_mask)`, which all have the same batch."""

    name, lowers = "attention", True

    def __init__(self, mask: Mask, scale: float | None) -> None:
        self.scale = scale
        self.attend = Slot("attention", mask)
        self.attend_grad = Slot("attention_grad", mask, "backward")
        self.register()

    def settings(self) -> tuple[Any, ...]:
        return (self.scale,)

    def plain(self, *tensors: Any) -> Tensor:
        q, k, v, key_mask = tensors
        kept = self.whole.kept(q.device)
        if key_mask is not None:
            kept = kept & key_mask[:, None, None]
            k, v = (torch.where(key_mask[:, None, :, None], t, 0) for t in (k, v))
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        scores = (q @ k.mT).to(accumulator(q.dtype)) * self._scale(q)
        return masked_softmax(scores, kept, -1).to(v.dtype) @ v

    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        q, k, v, key_mask, *inference = tensors
        if not q.numel() or not v.numel():
            return [output.zero_() for output in self.fake(*tensors)]
        params = attention_params(q.shape[1], k.shape[1], q.shape[3], v.shape[3])
        kernel = self.attend.select(params, len(q), q.dtype, q.device, any(inference))
        if not kernel.any_strides:
            q, k, v = q.contiguous(), *_padded(k, v, key_mask)
        outputs: Sequence[Tensor] = kernel.run(
            recycling_empty, q, k, v, _contiguous(key_mask), self._scale(q)
        )
        return outputs

    def fake(self, *tensors: Any) -> Sequence[Tensor]:
        q, _, v, *_ = tensors
        return q.new_empty(*q.shape[:3], v.shape[3]), q.new_empty(q.shape[:3], dtype=accumulator(q.dtype))

    def keep(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs

    def backward(self, grad: Tensor, tensors: Any, saved: Sequence[Tensor], needs: Sequence[bool]) -> Tensors:
        q, k, v, key_mask = tensors
        if not q.numel() or not v.numel():
            grads = [t.new_zeros(t.shape) for t in (q, k, v)]
        else:
            params = attention_params(q.shape[1], k.shape[1], q.shape[3], v.shape[3])
            operands = grad.contiguous(), q.contiguous(), *_padded(k, v, key_mask), *map(_contiguous, saved)
            grads = self.attend_grad(params, len(q), *operands, _contiguous(key_mask), self._scale(q))
        return [*(found if need else None for found, need in zip(grads, needs, strict=False)), None]

    def _scale(self, q: Tensor) -> float:
        return q.shape[3] ** -0.5 if self.scale is None else self.scale


def _contiguous(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def _padded(k: Tensor, v: Tensor, key_mask: Tensor | None) -> list[Tensor]:
    """Contiguous keys and values with zeros for padding, which may hold anything: 0 * NaN is NaN."""
    if key_mask is None:
        return [k.contiguous(), v.contiguous()]
    kept, zero = key_mask[:, None, :, None], k.new_zeros(())
    return [torch.where(kept, t.detach(), zero, out=t.new_empty(t.shape)) for t in (k, v)]
