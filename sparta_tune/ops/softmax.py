"""Softmax over the kept entries of each row, and its gradient.

The mask is 2-D, `Problem.rows` is the batch, and the one param is `compressed`. Every tensor is masked:
`(rows, nnz)` in the mask's row-major order if `compressed`, else `(rows, *mask.shape)`. There, an operand's
dropped entries may hold anything, NaN included, and a result's are zero.
"""

import torch
from torch import Tensor

from sparta_tune.masks import Mask
from sparta_tune.ops.bands import as_stored, kept_values, masked_sample
from sparta_tune.ops.base import Operands, Params, Primitive, Problem

_SAMPLE_SCALE = 0.75


def softmax_params(compressed: bool) -> Params:
    return (("compressed", compressed),)


def entry_rows(mask: Mask, device: torch.device) -> Tensor:
    """Each kept entry's row, counting only the rows that keep something."""
    lengths = torch.from_numpy(mask.row_lengths())
    return torch.repeat_interleave(lengths[lengths > 0]).to(device)


def segment_softmax(values: Tensor, rows: Tensor, height: int, scale: float) -> Tensor:
    """`softmax` on `values (batch, nnz)`, given `entry_rows` and the mask's height."""
    weights = (values - _per_row(values, rows, height, "amax")).mul_(scale).exp_()
    return weights.div_(_per_row(weights, rows, height, "sum"))


def segment_softmax_grad(grad: Tensor, y: Tensor, rows: Tensor, height: int, scale: float) -> Tensor:
    return (grad - _per_row(grad * y, rows, height, "sum")).mul_(y).mul_(scale)


def _per_row(values: Tensor, rows: Tensor, height: int, reduce: str) -> Tensor:
    """For each entry, its row's maximum or sum."""
    index = rows.expand_as(values)
    # Entries are added one by one, which in float32 would lose digits over a long row.
    wide = values.double() if reduce == "sum" and values.device.type != "mps" else values
    totals = wide.new_zeros(len(values), height).scatter_reduce_(1, index, wide, reduce, include_self=False)
    return totals.to(values.dtype).gather(1, index)


class Softmax(Primitive):
    """`softmax(x * scale)` over each row's kept entries, as `exp((x - max) * scale)` so that it is stable.

    Operands: `x`; `scale`, a positive Python float. Output: like `x`.
    """

    name = "softmax"

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        return masked_sample(problem, generator, problem.rows), _SAMPLE_SCALE

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        x, scale = operands
        rows, height = entry_rows(problem.mask, x.device), problem.mask.shape[0]
        return (as_stored(problem, segment_softmax(kept_values(problem, x), rows, height, scale)),)


class SoftmaxGrad(Primitive):
    """`scale * y * (grad - sum(grad * y))`, summing over each row's kept entries.

    Operands: `grad`; `y`, the softmax's output, so zero where dropped; `scale`, a Python float.
    Output: like `grad`.
    """

    name = "softmax_grad"

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        (y,) = Softmax().reference(problem, Softmax().sample(problem, generator))
        return masked_sample(problem, generator, problem.rows), y.to(problem.dtype), _SAMPLE_SCALE

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        grad, y = (kept_values(problem, t) for t in operands[:2])
        rows, height = entry_rows(problem.mask, y.device), problem.mask.shape[0]
        return (as_stored(problem, segment_softmax_grad(grad, y, rows, height, operands[2])),)


OPS = [Softmax(), SoftmaxGrad()]
