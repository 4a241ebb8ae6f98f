"""`SparseMatMul`."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from sparta_tune.masks import Mask, MaskLike, as_mask
from sparta_tune.nn.inputs import autocast, check_masked, check_tensors, describe, without_leading_ones
from sparta_tune.ops.matmul import flip
from sparta_tune.runtime.matmul import SampledProduct, SparseProduct
from sparta_tune.runtime.operator import Operator


class SparseMatMul(nn.Module):
    """Batched `a @ b` with exactly one of `a`, `b` and the result masked (**True means keep**).

    A mask has the shape of its tensor as passed, before `transpose_a` or `transpose_b` applies, less any
    leading axes that it is the same for. Leading axes broadcast as in `torch.matmul`. With `compressed`, the
    masked tensor is passed or returned as `(..., mask.nnz)`, in the mask's row-major order.
    """

    _positions: Tensor | None

    def __init__(
        self,
        *,
        a_mask: MaskLike = None,
        b_mask: MaskLike = None,
        out_mask: MaskLike = None,
        transpose_a: bool = False,
        transpose_b: bool = False,
        compressed: bool = False,
    ) -> None:
        super().__init__()
        given = {"a": a_mask, "b": b_mask, "out": out_mask}
        masked = [name for name, mask in given.items() if mask is not None]
        if len(masked) != 1:
            raise ValueError(
                f"SparseMatMul: {len(masked)} masks given, expected just one of a_mask, b_mask and out_mask"
            )
        self._masked, self._compressed = masked[0], bool(compressed)
        self._flips = bool(transpose_a), bool(transpose_b)
        self._build(given[self._masked])

    @property
    def mask(self) -> Mask:
        return self._mask

    @property
    def compressed(self) -> bool:
        return self._compressed

    def set_mask(self, mask: MaskLike) -> None:
        """Put `mask` on the same tensor from the next call on, in plain torch until `tune` runs again."""
        old = self.operator
        self._build(mask)
        self.operator.start_from(old)

    def _build(self, given: MaskLike) -> None:
        name = f"{self._masked}_mask"
        whole = as_mask(given, what=f"SparseMatMul's {name}")
        if whole.ndim < 2:
            raise ValueError(f"SparseMatMul: {name} has shape {whole.shape}, expected at least two axes")
        mask = without_leading_ones(whole, 2)
        stacked = mask.ndim > 2
        # The matrices of a stack lie along the diagonal of one, whose values are always compressed.
        matrix, compressed = _diagonal(mask) if stacked else mask, stacked or self._compressed
        flip_a, flip_b = self._flips
        self.operator: Operator
        if self._masked == "out":
            self.operator = SampledProduct(matrix, compressed, (False, True) if stacked else self._flips)
        else:
            # `a @ b` is `(b.T @ a.T).T`, which puts a sparse `b` first.
            flips = (flip_a, flip_b, False) if self._masked == "a" else (not flip_b, not flip_a, True)
            self.operator = SparseProduct(matrix, compressed, (flips[0], False, False) if stacked else flips)
        self._mask, self._shape = whole, mask.shape
        self._item = (mask.nnz,) if self._compressed else mask.shape
        self._described = describe(name, whole, self._compressed)
        positions = torch.from_numpy(mask.flat_indices()) if stacked and not self._compressed else None
        self.register_buffer("_positions", positions, persistent=False)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        a, b = autocast(a), autocast(b)
        check_tensors("SparseMatMul", a=a, b=b)
        batch = self._checked_batch(a, b)
        if len(self._shape) > 2:
            return self._stacked(a, b, batch)
        if self._masked == "out":
            return self._run(a, 2, b, batch)
        sparse, dense = (a, b) if self._masked == "a" else (b, a)
        return self._run(sparse, len(self._item), dense, batch)

    def _run(self, first: Tensor, rank: int, second: Tensor, batch: Sequence[int]) -> Tensor:
        """The operator's result, for operands whose items have `rank` and 2 axes."""
        count, leads = math.prod(batch), (first.shape[:-rank], second.shape[:-2])
        operands = []
        for tensor, lead, other in ((first, *leads), (second, leads[1], leads[0])):
            item = tensor.shape[len(lead) :]
            # At a batch of 1 the ranks decide, so that what is tuned there also serves larger batches.
            if math.prod(lead) == 1 and (count != 1 or len(lead) < len(other)):
                operands.append(tensor.reshape(item))
            elif lead == tuple(batch):
                operands.append(tensor.reshape(count, *item))
            else:
                operands.append(tensor.expand(*batch, *item).reshape(count, *item))
        out = self.operator(*operands)
        return out.view((*batch, *out.shape[1:]))

    def _stacked(self, a: Tensor, b: Tensor, batch: Sequence[int]) -> Tensor:
        """The product where the mask has leading axes of its own."""
        stack, (flip_a, flip_b) = self._shape[:-2], self._flips
        outer = batch[: len(batch) - len(stack)]

        def joined(matrices: Tensor) -> Tensor:
            lead = matrices.shape[: max(0, matrices.ndim - len(self._shape))]
            return matrices.expand(*lead, *stack, -1, -1).flatten(len(lead), -2)

        if self._masked == "out":
            values = self._run(joined(flip(a, flip_a)), 2, joined(flip(b, not flip_b)), outer)
            if self._positions is None:
                return values
            zeros = values.new_zeros(*outer, math.prod(self._shape))
            return zeros.index_copy(-1, self._positions.to(a.device), values).unflatten(-1, self._shape)
        sparse, dense = (a, flip(b, flip_b)) if self._masked == "a" else (b, flip(a, not flip_a))
        if self._positions is not None:
            sparse = sparse.flatten(-len(self._shape)).index_select(-1, self._positions.to(a.device))
        height = self._shape[-1 if (flip_a if self._masked == "a" else not flip_b) else -2]
        out = self._run(sparse, 1, joined(dense), outer).unflatten(-2, (*stack, height))
        return flip(out, self._masked == "b").contiguous()

    def _checked_batch(self, a: Tensor, b: Tensor) -> Sequence[int]:
        """The result's leading axes, or an error if the shapes do not fit."""
        shapes = []
        for name, tensor in (("a", a), ("b", b)):
            shape = tuple(tensor.shape)
            if name == self._masked:
                check_masked("SparseMatMul", name, tensor, self._item, self._described)
                shape = (*shape[: len(shape) - len(self._item)], *self._shape)
            elif len(shape) < 2:
                raise ValueError(f"SparseMatMul: {name} has shape {shape}, expected at least two axes")
            shapes.append(shape)
        left, right = shapes
        height, depth = (left[-1], left[-2]) if self._flips[0] else left[-2:]
        inner, width = (right[-1], right[-2]) if self._flips[1] else right[-2:]
        batch = _broadcast(left[:-2], right[:-2])
        if depth != inner:
            fault = f"their inner sizes, {depth} and {inner}, differ"
        elif batch is None:
            fault = "their leading axes do not broadcast"
        else:
            expected = self._shape if self._masked == "out" else (*self._shape[:-2], height, width)
            product = (*batch, height, width)
            if product[-len(expected) :] == expected:
                return batch
            fault = f"their product, of shape {product}, does not fit {self._described}"
        flips = f"transpose_a={self._flips[0]}, transpose_b={self._flips[1]}"
        raise ValueError(f"SparseMatMul: a has shape {left} and b has shape {right} ({flips}), and {fault}")

    def extra_repr(self) -> str:
        return (
            f"{self._masked}_mask={self._mask}, transpose_a={self._flips[0]}, transpose_b={self._flips[1]}, "
            f"compressed={self._compressed}"
        )


def _broadcast(left: tuple[int, ...], right: tuple[int, ...]) -> tuple[int, ...] | None:
    """As `torch.broadcast_shapes`, which takes longer than a small product does."""
    left, right = (1,) * (len(right) - len(left)) + left, (1,) * (len(left) - len(right)) + right
    if any(x != y and x != 1 and y != 1 for x, y in zip(left, right, strict=True)):
        return None
    return tuple(y if x == 1 else x for x, y in zip(left, right, strict=True))


def _diagonal(mask: Mask) -> Mask:
    """The block-diagonal matrix of a mask's matrices. Its entries are in the same order."""
    *stack, height, width = mask.shape
    columns = mask.indices + mask.row_indices().astype(np.int64) // max(1, height) * width
    return Mask.from_csr(mask.indptr, columns, (math.prod(stack) * height, math.prod(stack) * width))
