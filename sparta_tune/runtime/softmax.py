"""Softmax over the kept entries along any axis."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparta_tune.masks import Mask
from sparta_tune.ops.bands import accumulator
from sparta_tune.ops.softmax import softmax_params
from sparta_tune.runtime.autograd import Tensors
from sparta_tune.runtime.dense_forms import Whole, masked_softmax
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.operator import Operator


@dataclass(frozen=True)
class _Axis:
    """The slots for one of the mask's axes. Their mask has that axis last, and the others flattened."""

    forward: Slot
    backward: Slot
    order: Tensor | None
    """For compressed values, where each entry of the slots' mask comes from."""


class MaskedSoftmax(Operator):
    """Softmax of `x * scale`, for `x (..., *mask.shape)` or, if `compressed`, `x (..., nnz)`.

    `dim` is an axis of the uncompressed tensor, which has `extra_rank` more axes than `x`.
    """

    name = "softmax"

    def __init__(self, mask: Mask, dim: int, scale: float, compressed: bool, extra_rank: int) -> None:
        self.mask, self.dim, self.scale = mask, dim, scale
        self.compressed, self.extra_rank = compressed, extra_rank
        # A positive `dim` lands on a different axis of the mask for each rank of input.
        self._axes: dict[int, _Axis] = {}
        self._along(dim if -mask.ndim <= dim < 0 else -1)
        self.register()

    def register(self) -> None:
        super().register()
        self.whole = Whole(self.mask, self.compressed)

    def settings(self) -> tuple[Any, ...]:
        return self.mask.shape, self.dim, self.scale, self.compressed

    def plain(self, *tensors: Any) -> Tensor:
        x = self.whole.expand(tensors[0])
        scaled = x.to(accumulator(x.dtype)) * self.scale
        return self.whole.store(masked_softmax(scaled, self.whole.kept(x.device), self.dim)).to(x.dtype)

    @property
    def slots(self) -> list[Slot]:
        return [slot for axis in self._axes.values() for slot in (axis.forward, axis.backward)]

    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        return [self._apply(False, *tensors)]

    def fake(self, *tensors: Any) -> Sequence[Tensor]:
        return [tensors[0].new_empty(tensors[0].shape)]

    def keep(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return outputs

    def backward(self, grad: Tensor, tensors: Any, saved: Sequence[Tensor], needs: Sequence[bool]) -> Tensors:
        return [self._apply(True, grad, saved[0])]

    def _apply(self, backward: bool, *tensors: Tensor) -> Tensor:
        first = tensors[0]
        if not first.numel():
            return first.new_empty(first.shape)
        axis = self.dim if self.dim < 0 else self.dim - first.ndim - self.extra_rank
        if axis < -self.mask.ndim:
            return self._across_batch(axis + self.extra_rank, backward, *tensors)
        along = self._along(axis)
        slot = along.backward if backward else along.forward
        if axis == -1:
            return self._by_rows(slot, *tensors)
        if along.order is None:
            return self._by_rows(slot, *(t.movedim(axis, -1) for t in tensors)).movedim(-1, axis).contiguous()
        order = along.order.to(first.device)
        result = self._by_rows(slot, *(t[..., order] for t in tensors))
        return torch.empty_like(result).index_copy_(result.ndim - 1, order, result)

    def _by_rows(self, slot: Slot, *tensors: Tensor) -> Tensor:
        shape, item = tensors[0].shape, (slot.mask.nnz,) if self.compressed else slot.mask.shape
        batch = shape.numel() // math.prod(item)
        reshaped = shape != (batch, *item)
        operands = [t.contiguous().view(batch, *item) if reshaped else t.contiguous() for t in tensors]
        result: Tensor = slot(softmax_params(self.compressed), batch, *operands, self.scale)
        return result.view(*shape) if reshaped else result

    def _across_batch(self, axis: int, backward: bool, *tensors: Tensor) -> Tensor:
        """Along an axis that the mask lacks, a line is kept or dropped whole: there is nothing to tune."""
        x, *others = (t.to(accumulator(t.dtype)) for t in tensors)
        if backward:
            result = self.scale * others[0] * (x - (x * others[0]).sum(axis, keepdim=True))
        else:
            result = ((x - x.amax(axis, keepdim=True)) * self.scale).softmax(axis)
        if not self.compressed:
            result.masked_fill_(~self.mask.to_dense(x.device), 0)
        return result.to(tensors[0].dtype).contiguous()

    def _along(self, axis: int) -> _Axis:
        if axis not in self._axes:
            mask, order = self.mask.reshape(self.mask.matrix_shape), None
            if axis != -1:
                length, inner = self.mask.shape[axis], math.prod(self.mask.shape[axis + 1 :])
                stacked = self.mask.reshape((math.prod(self.mask.shape[:axis]), length, inner))
                transposed = stacked.T
                mask = transposed.reshape(transposed.matrix_shape)
                if self.compressed:
                    order = torch.from_numpy(stacked.transposed_order())
            made = _Axis(Slot("softmax", mask), Slot("softmax_grad", mask, "backward"), order)
            self._axes.setdefault(axis, made)
        return self._axes[axis]
