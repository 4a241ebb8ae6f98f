"""The two primitives of a linear layer with a sparse weight."""

import torch
from torch import Tensor

from sparta_tune.masks import Mask
from sparta_tune.ops.base import Operands, Primitive, Problem, randn, strips


def weight_strip(mask: Mask, values: Tensor, start: int, stop: int) -> Tensor:
    """Rows `start` to `stop` of the dense matrix that holds `values` at `mask`."""
    strip = values.new_zeros(stop - start, mask.shape[1])
    strip.view(-1)[_offsets(mask, start, stop, values.device)] = values[
        mask.indptr[start] : mask.indptr[stop]
    ]
    return strip


def sampled_product(mask: Mask, grad: Tensor, x: Tensor) -> Tensor:
    """The entries of `grad.T @ x` that `mask` keeps."""
    values = x.new_empty(mask.nnz)
    for start, stop in strips(*mask.matrix_shape):
        kept = (grad[:, start:stop].T @ x).view(-1)[_offsets(mask, start, stop, x.device)]
        values[mask.indptr[start] : mask.indptr[stop]] = kept
    return values


def _offsets(mask: Mask, start: int, stop: int, device: torch.device) -> Tensor:
    first = torch.arange(stop - start).numpy() * mask.shape[1]
    columns = mask.indices[mask.indptr[start] : mask.indptr[stop]]
    return torch.from_numpy(first.repeat(mask.row_lengths()[start:stop]) + columns).to(device)


class Spmm(Primitive):
    """`x @ weight.T + bias` for a sparse `(out, in)` weight that stays the same from call to call.

    Operands: the kept values `(nnz,)` in the mask's row-major order, which `run` receives packed;
    `x (rows, in)`; `bias (out,)` or None. Output: `(rows, out)`.
    """

    name = "spmm"
    packs_first = True
    probe_rows = (1, 4, 16, 64, 256)

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        outs, ins = problem.mask.shape
        shapes = [(problem.mask.nnz,), (problem.rows, ins), (outs,)]
        return tuple(randn(problem, generator, *shape) for shape in shapes)

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        values, x, bias = operands
        values, x = values.double(), x.double()
        y = x.new_zeros(len(x), problem.mask.shape[0])
        for start, stop in strips(*problem.mask.matrix_shape):
            y[:, start:stop] = x @ weight_strip(problem.mask, values, start, stop).T
        return (y if bias is None else y.add_(bias),)


class WeightGrad(Primitive):
    """SDDMM that sums over the rows: `grad.T @ x` at an `(out, in)` mask.

    Operands: `grad (rows, out)`; `x (rows, in)`. Output: `(nnz,)` in the mask's row-major order.
    """

    name = "weight_grad"

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        return tuple(randn(problem, generator, problem.rows, width) for width in problem.mask.shape)

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        grad, x = operands
        return (sampled_product(problem.mask, grad.double(), x.double()),)


OPS = [Spmm(), WeightGrad()]
