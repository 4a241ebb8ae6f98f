"""How far a model's answers agree with the dense model's, in the terms of its task."""

import math
from typing import NamedTuple

import scipy.stats
import torch
from torch import Tensor

from sparta_tune.pruning.structure.answers import EMBEDDINGS, LABELS

_FOLDS, _MOST_COLUMNS, _MOST_RANKED = 8, 16, 10_000
_LEAST_RANKED, _MOST_NEEDED = 32, 1000
_RARE = 3
"""Answers of the commonest label count for at most this many of the others, less one."""


class Agreement(NamedTuple):
    value: float
    error: float
    """Its standard error."""


def least_answers(kind: str, keep: float) -> int:
    """With fewer labels, a model that changed none of them could still be below `keep`."""
    return math.ceil(2 / max(1 - keep, 1 / _MOST_NEEDED) - 1e-9) if kind == LABELS else _LEAST_RANKED


def rows_to_hold_out(keep: float) -> int:
    """For any kind of answer, with some to spare for those that are alike."""
    return 2 * max(least_answers(kind, keep) for kind in (LABELS, EMBEDDINGS))


def telling(kind: str, dense: Tensor) -> int:
    """How many answers these count for. A tagger must not do well by calling every word nothing."""
    if kind != LABELS:
        return len(dense[:_MOST_RANKED, :_MOST_COLUMNS].unique(dim=0))
    return min(len(dense), _RARE * (len(dense) - int(dense.bincount().max())))


def agreement(kind: str, ours: Tensor, dense: Tensor) -> Agreement:
    """Of labels, or of rows of scores or of embeddings."""
    if kind == LABELS:
        changed, count = int((ours != dense).sum()), max(1, telling(kind, dense))
        return Agreement(max(0.0, 1 - changed / count), math.sqrt(changed + 1) / count)
    if kind == EMBEDDINGS:
        others = _neighbours(dense)
        return _order(_cosines(ours, ours, others), _cosines(dense, dense, others))
    pairs = list(zip(ours.T[:, :_MOST_RANKED], dense.T[:, :_MOST_RANKED], strict=True))
    columns = [_order(a[:, None], b[:, None]) for a, b in pairs[:: -(-len(pairs) // _MOST_COLUMNS)]]
    return Agreement(*torch.tensor(columns).mean(0).tolist())


def with_index(ours: Tensor, dense: Tensor) -> float:
    """That of our queries, in an index that is the dense model's, or that has had as many of ours added."""
    others, mixed = _neighbours(dense), dense.where(torch.arange(len(dense))[:, None] % 2 == 0, ours)
    expected = _cosines(dense, dense, others)
    return min(_order(_cosines(ours, index, others), expected).value for index in (dense, mixed))


def _neighbours(dense: Tensor) -> Tensor:
    """Each row's 1st, 2nd, 4th and so on. Random pairs would all be far apart, unlike those that matter."""
    units = torch.nn.functional.normalize(dense)
    ranks = [1 << power for power in range((len(dense) - 1).bit_length())]
    return torch.cat([(part @ units.T).argsort(1, descending=True)[:, ranks] for part in units.split(512)])


def _cosines(queries: Tensor, index: Tensor, others: Tensor) -> Tensor:
    return torch.stack([torch.cosine_similarity(queries, index[column]) for column in others.T], 1)


def _order(ours: Tensor, dense: Tensor) -> Agreement:
    """Spearman's correlation. Its error comes from leaving out a part of the rows at a time."""

    def spearman(rows: Tensor) -> float:
        a, b = ours[rows].flatten(), dense[rows].flatten()
        if not a.isfinite().all() or a.min() == a.max() or b.min() == b.max():
            return float(torch.equal(a, b))
        return float(scipy.stats.spearmanr(a, b).statistic)

    folds = torch.arange(len(dense)) % _FOLDS
    rest = torch.tensor([spearman(folds != fold) for fold in range(_FOLDS)])
    return Agreement(spearman(folds >= 0), float(rest.std(correction=0)) * math.sqrt(_FOLDS - 1))
