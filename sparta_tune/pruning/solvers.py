"""Wanda (arXiv 2306.11695) and SparseGPT (arXiv 2301.00774) for one weight, from sums over its inputs.

A weight is `(groups, out, in)` here, where only a grouped convolution has more than one group. `select` takes
scores of that shape and returns the mask, so that any score shaper decides the pattern.
"""

from collections.abc import Callable

import torch
from torch import Tensor

Select = Callable[[Tensor], Tensor]

DAMPING = 0.1
"""How hard a weight is held to its old value, as a share of its input's energy."""
_FLOOR = 0.01
"""Of the typical input's energy, added to each: one that is dead in the calibration data may not be later."""
_WINDOW = 128
_MOST_SELECTIONS = 3
_PULL, _TRADE_STEPS = 0.6, 8
_REFIT_STEPS = 4


def wanda(weight: Tensor, energy: Tensor, select: Select) -> Tensor:
    """The mask, from each input's sum of squares. Scores are squared, so that a block's add up."""
    return select(weight.square() * _floored(energy, 1e-12)[:, None])


def sparsegpt(weight: Tensor, gram: Tensor, select: Select) -> tuple[Tensor, Tensor]:
    """The new weight and its mask, for the least squared error on the rows `X` whose `X.T @ X` is `gram`.

    The paper's sweep comes first. Two more steps lower the same error: one trades kept weights for dropped
    ones, and one refits those that are kept.
    """
    # Each input is scaled to unit energy, or one outlier would set the damping for all of them.
    scale = _floored(gram.diagonal(dim1=1, dim2=2), _FLOOR).sqrt()[:, None]
    hessian = gram / scale / scale.mT
    hessian.diagonal(dim1=1, dim2=2).add_(DAMPING)
    # Each row too, or the outputs that happen to be small would lose all their weights.
    target = weight * scale
    size = target.abs().mean(-1, keepdim=True).clamp(min=torch.finfo(target.dtype).tiny)
    target /= size
    alive = weight != 0
    found, mask = _sweep(target, inverse_factor(hessian), alive, select)
    found, mask = _trade(found, mask, target, hessian, alive, select)
    return _refit(found, target, hessian, mask & alive).mul_(size).div_(scale), mask


def _floored(energy: Tensor, share: float) -> Tensor:
    typical = energy.where(energy > 0, torch.nan).nanmedian(-1, keepdim=True).values
    return energy + share * typical.nan_to_num(1.0)


def inverse_factor(hessian: Tensor) -> Tensor:
    """The upper triangular `U` with `U.T @ U` the inverse, from one factorisation in the reverse order."""
    upper = torch.linalg.cholesky(hessian.flip(1, 2)).flip(1, 2)
    identity = torch.eye(hessian.shape[-1], dtype=hessian.dtype, device=hessian.device)
    return torch.linalg.solve_triangular(upper, identity, upper=True).contiguous()


def _sweep(target: Tensor, factor: Tensor, alive: Tensor, select: Select) -> tuple[Tensor, Tensor]:
    """Drop weights input by input, and move each one's error to the inputs still to come.

    The mask is chosen again as the weights move. A shaper sees the whole matrix each time, with scores that
    hold the inputs already passed to their outcome.
    """
    width = target.shape[-1]
    pivots = factor.diagonal(dim1=1, dim2=2)[..., None]
    steps = factor / pivots
    columns = target.mT.clone(memory_format=torch.contiguous_format)
    windows = range(0, width, _WINDOW)
    mask = alive
    for start in windows:
        if start in windows[:: -(-len(windows) // _MOST_SELECTIONS)]:
            score = (columns / pivots).square_().mT.contiguous().mul_(alive)
            score /= score.max().clamp(min=torch.finfo(score.dtype).tiny)
            score[..., :start] = mask[..., :start] * 1e6
            mask = select(score)
        stop = min(start + _WINDOW, width)
        errors = (~(mask & alive)[..., start:stop]).mT.to(columns.dtype).contiguous()
        for index, error in enumerate(errors.split(1, dim=1), start):
            error *= columns[:, index : index + 1]
            columns[:, index:stop].addcmul_(steps[:, index, index:stop, None], error, value=-1)
        columns[:, stop:].baddbmm_(steps[:, start:stop, stop:].mT, errors, alpha=-1)
    return columns.mT.contiguous(), mask


def _trade(
    start: Tensor, mask: Tensor, target: Tensor, hessian: Tensor, alive: Tensor, select: Select
) -> tuple[Tensor, Tensor]:
    """ADMM: fit all the weights while drawn towards the sparse ones, then choose the sparse ones again."""
    shifted = hessian.clone()
    shifted.diagonal(dim1=1, dim2=2).add_(_PULL)
    factor = inverse_factor(shifted)
    pull, live = (factor.mT @ factor).mul_(_PULL), None if alive.all() else alive
    sparse = start * mask
    dual = ((target - sparse) @ hessian).div_(_PULL).masked_fill_(mask & alive, 0)
    for _ in range(_TRADE_STEPS):
        trial = torch.baddbmm(target + dual, (sparse - dual).sub_(target), pull)
        candidates = trial if live is None else trial * live
        mask = select(candidates.square())
        sparse = candidates * mask
        dual = trial.sub_(sparse)
    return sparse, mask


def _refit(start: Tensor, target: Tensor, hessian: Tensor, free: Tensor) -> Tensor:
    """Conjugate gradients towards each row's least-squares solution."""
    free = free.to(start.dtype)
    weight = start * free
    residual = ((target - weight) @ hessian).mul_(free)
    direction, size = residual.clone(), residual.square().sum(-1, keepdim=True)
    for _ in range(_REFIT_STEPS):
        change = (direction @ hessian).mul_(free)
        step = _ratio(size, (direction * change).sum(-1, keepdim=True))
        weight.addcmul_(direction, step)
        residual.addcmul_(change, step, value=-1)
        before, size = size, residual.square().sum(-1, keepdim=True)
        direction.mul_(_ratio(size, before)).add_(residual)
    return weight


def _ratio(top: Tensor, bottom: Tensor) -> Tensor:
    """Zero for a row that is already solved."""
    return (top / bottom).where(bottom > 0, 0)
