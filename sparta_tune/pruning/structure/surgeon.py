"""What each way of thinning one layer costs, by Optimal Brain Surgeon (as in K-prune, arXiv 2308.03449)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparta_tune.pruning.solvers import inverse_factor
from sparta_tune.pruning.structure.cut import Part
from sparta_tune.pruning.structure.sensing import Moments

_MOST_LEVELS = 48
_LANES = 16
"""Kernels compute this many neurons at once."""


class Removal(NamedTuple):
    order: Tensor
    """The groups, the last to go first."""
    errors: dict[int, float]
    """By the number of groups that are kept."""


def removal(part: Part, moments: Moments, size: int) -> Removal:
    """Remove the cheapest groups, move what they did to the others, and repeat."""
    hessian = moments.hessian(centred=part.bias is not None)
    scale = hessian.diagonal().sqrt()
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(hessian / scale / scale[:, None]))
    values, vectors = torch.linalg.eigh(moments.curvature)
    weight = (vectors * values.clamp(min=0).sqrt()).T @ (part.weight.detach() * scale)
    groups = len(scale) // size
    step = -(-groups // _MOST_LEVELS)
    step = -(-step // _LANES) * _LANES if size == 1 and groups >= 4 * _LANES else step
    is_left = torch.ones(groups, dtype=torch.bool, device=scale.device)
    left, order, errors = groups, [], {groups: 0.0}
    while left:
        costs = _costs(weight, inverse, size, is_left)
        chosen = costs.topk(left % step or step, largest=False).indices
        columns = (chosen[:, None] * size + torch.arange(size, device=chosen.device)).flatten()
        factor = torch.linalg.cholesky(inverse[columns][:, columns])
        moves, lost = (
            torch.linalg.solve_triangular(factor, rows, upper=False)
            for rows in (inverse[columns], weight[:, columns].T)
        )
        weight.addmm_(lost.T, moves, alpha=-1)
        inverse.addmm_(moves.T, moves, alpha=-1)
        is_left[chosen] = False
        order.append(chosen)
        errors[left - len(chosen)] = errors[left] + float(lost.square().sum())
        left -= len(chosen)
    return Removal(torch.cat(order).flip(0), errors)


def _costs(weight: Tensor, inverse: Tensor, size: int, is_left: Tensor) -> Tensor:
    costs = torch.full_like(is_left, torch.inf, dtype=weight.dtype)
    if size == 1:
        return costs.where(~is_left, weight.square().sum(0) / inverse.diagonal())
    blocks = inverse.view(len(is_left), size, -1, size).diagonal(dim1=0, dim2=2).permute(2, 0, 1)[is_left]
    own = weight.T.unflatten(0, (-1, size))[is_left]
    costs[is_left] = (torch.linalg.solve(blocks, own) * own).sum((1, 2))
    return costs


def compensated(part: Part, moments: Moments, columns: Tensor) -> tuple[Tensor, Tensor | None]:
    """The weight and the bias that give the nearest outputs from these inputs alone."""
    hessian, weight = moments.hessian(centred=part.bias is not None), part.weight.detach()
    found = solved(hessian[columns][:, columns], weight @ hessian[:, columns])
    if part.bias is None:
        return found, None
    return found, part.bias.detach() + weight @ moments.mean - found @ moments.mean[columns]


def solved(hessian: Tensor, products: Tensor) -> Tensor:
    """`products @ hessian.inverse()`."""
    scale = hessian.diagonal().sqrt()
    factor = torch.linalg.cholesky(hessian / scale / scale[:, None])
    return (torch.cholesky_solve((products / scale).T, factor).T / scale).contiguous()


def sparsity_errors(part: Part, moments: Moments, runs: Sequence[int], levels: Sequence[float]) -> Tensor:
    """By SparseGPT's own scores: for each length of the runs that go together, and each sparsity."""
    hessian, curvature = moments.hessian(centred=False), moments.curvature
    scale = hessian.diagonal().sqrt()
    pivots = inverse_factor((hessian / scale / scale[:, None])[None])[0].diagonal() / scale
    stride = max(1, part.weight.numel() >> 17)  # some of the rows stand for all
    rows = (curvature.diagonal() if curvature.ndim == 2 else curvature)[::stride, None]
    scores = (part.weight.detach()[::stride] / pivots).square() * rows * stride
    found = []
    for run in runs:
        sums = scores[:, : scores.shape[1] // run * run].reshape(-1, run).sum(1).sort().values.cumsum(0)
        found.append([float(sums[int(level * len(sums))]) if len(sums) else torch.inf for level in levels])
    return torch.tensor(found)


def int8_error(part: Part, moments: Moments) -> float:
    """That of rounding each row of the input and of the weight to 255 levels."""
    weight, curvature = part.weight.detach(), moments.curvature
    of_inputs = moments.spans / 253**2 * weight.square().sum(1)
    of_weight = (weight.abs().amax(1) / 127).square() * moments.upper.trace()
    rows = curvature.diagonal() if curvature.ndim == 2 else curvature
    return float(rows @ (of_inputs + of_weight) / 12 / moments.weight.clamp(min=1e-30))
