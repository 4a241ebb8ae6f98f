"""Products with a masked operand or a masked result. The gradients of each are made of both.

Masks are 2-D. Tensors have one batch axis, which an operand that serves the whole batch leaves out.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from sparta_tune.masks import Mask
from sparta_tune.ops.matmul import flip, matmul_params, sddmm_params
from sparta_tune.runtime.autograd import Tensors
from sparta_tune.runtime.dispatch import Slot
from sparta_tune.runtime.operator import Operator


def _batched(operand: Tensor, rank: int) -> Tensor:
    return (operand if operand.ndim > rank else operand.unsqueeze(0)).contiguous()


def _summed_like(gradient: Tensor, operand: Tensor) -> Tensor:
    return gradient if gradient.ndim == operand.ndim else gradient.sum(0)


def _matmul_shape(mask: Mask, sparse: Tensor, dense: Tensor, flips: Sequence[bool]) -> tuple[int, int, int]:
    flip_sparse, flip_dense, flip_out = flips
    batch = dense.shape[0] if dense.ndim == 3 else sparse.shape[0]
    height, width = mask.shape[flip_sparse], dense.shape[-2 if flip_dense else -1]
    return (batch, width, height) if flip_out else (batch, height, width)


def _matmul(slot: Slot, compressed: bool, sparse: Tensor, dense: Tensor, *flips: bool) -> Tensor:
    """The `matmul` primitive. `flips` are its `transpose_sparse`, `transpose_dense` and `transpose_out`."""
    shape, rank = _matmul_shape(slot.mask, sparse, dense, flips), 1 if compressed else 2
    if 0 in shape or 0 in slot.mask.shape:
        return dense.new_zeros(shape)
    shared = "sparse" if sparse.ndim == rank else "dense" if dense.ndim == 2 else "none"
    params = matmul_params(shape[1 if flips[2] else 2], compressed, flips[0], flips[1], flips[2], shared)
    out: Tensor = slot(params, shape[0], _batched(sparse, rank), _batched(dense, 2))
    return out


def _sddmm_shape(mask: Mask, compressed: bool, a: Tensor, b: Tensor) -> tuple[int, ...]:
    batch = a.shape[0] if a.ndim == 3 else b.shape[0]
    return (batch, mask.nnz) if compressed else (batch, *mask.shape)


def _sddmm(slot: Slot, compressed: bool, a: Tensor, b: Tensor, flip_a: bool, flip_b: bool) -> Tensor:
    shape = _sddmm_shape(slot.mask, compressed, a, b)
    if not a.numel() or not b.numel():
        return a.new_zeros(shape)
    shared = "a" if a.ndim == 2 else "b" if b.ndim == 2 else "none"
    params = sddmm_params(a.shape[-2 if flip_a else -1], compressed, flip_a, flip_b, shared)
    out: Tensor = slot(params, shape[0], _batched(a, 2), _batched(b, 2))
    return out


class SparseProduct(Operator):
    """`matmul` of `(sparse, dense)`. `flips` says whether each of them, and the result, is transposed."""

    name = "matmul"

    def __init__(self, mask: Mask, compressed: bool, flips: tuple[bool, bool, bool]) -> None:
        self.compressed, self.flips = compressed, flips
        self.product = Slot("matmul", mask)
        self.sparse_grad = Slot("sddmm", mask, "backward")
        self.dense_grad = Slot("matmul", mask, "backward")
        self.register()

    def settings(self) -> tuple[Any, ...]:
        return self.compressed, self.flips

    def plain(self, *tensors: Any) -> Tensor:
        (sparse, dense), flips = tensors, self.flips
        return flip(flip(self.whole.expand(sparse), flips[0]) @ flip(dense, flips[1]), flips[2]).contiguous()

    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        sparse, dense = tensors
        return [_matmul(self.product, self.compressed, sparse, dense, *self.flips)]

    def fake(self, *tensors: Any) -> Sequence[Tensor]:
        sparse, dense = tensors
        return [dense.new_empty(_matmul_shape(self.product.mask, sparse, dense, self.flips))]

    def backward(self, grad: Tensor, tensors: Any, saved: Sequence[Tensor], needs: Sequence[bool]) -> Tensors:
        sparse, dense = tensors
        flip_sparse, flip_dense, flip_out = self.flips
        grad = grad.contiguous()
        grads: list[Tensor | None] = [None, None]
        if needs[0]:
            if flip_sparse:
                found = _sddmm(self.sparse_grad, self.compressed, dense, grad, flip_dense, not flip_out)
            else:
                found = _sddmm(self.sparse_grad, self.compressed, grad, dense, flip_out, not flip_dense)
            grads[0] = _summed_like(found, sparse)
        if needs[1]:
            flips = not flip_sparse, flip_out, flip_dense
            grads[1] = _summed_like(_matmul(self.dense_grad, self.compressed, sparse, grad, *flips), dense)
        return grads


class SampledProduct(Operator):
    """`sddmm` of `(a, b)`. `flips` says whether each of them is transposed."""

    name = "sddmm"

    def __init__(self, mask: Mask, compressed: bool, flips: tuple[bool, bool]) -> None:
        self.compressed, self.flips = compressed, flips
        self.product = Slot("sddmm", mask)
        self.factor_grads = Slot("matmul", mask, "backward")
        self.register()

    def settings(self) -> tuple[Any, ...]:
        return self.compressed, self.flips

    def plain(self, *tensors: Any) -> Tensor:
        a, b = tensors
        return self.whole.store(flip(a, self.flips[0]) @ flip(b, self.flips[1]))

    def forward(self, *tensors: Any) -> Sequence[Tensor]:
        a, b = tensors
        return [_sddmm(self.product, self.compressed, a, b, *self.flips)]

    def fake(self, *tensors: Any) -> Sequence[Tensor]:
        a, b = tensors
        return [a.new_empty(_sddmm_shape(self.product.mask, self.compressed, a, b))]

    def backward(self, grad: Tensor, tensors: Any, saved: Sequence[Tensor], needs: Sequence[bool]) -> Tensors:
        a, b = tensors
        flip_a, flip_b = self.flips
        grad = grad.contiguous()

        def gradient(factor: Tensor, other: Tensor, *flips: bool) -> Tensor:
            return _summed_like(_matmul(self.factor_grads, self.compressed, grad, other, *flips), factor)

        return [
            gradient(a, b, False, not flip_b, flip_a) if needs[0] else None,
            gradient(b, a, True, flip_a, not flip_b) if needs[1] else None,
        ]
