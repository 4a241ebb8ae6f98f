"""The quality of a model, over the dense model's, on data that nothing was learnt from."""

import math
import numbers
import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist

import torch
from torch import Tensor

from sparta_tune.optimizing import agreement
from sparta_tune.pruning.batches import evaluating
from sparta_tune.pruning.structure.answers import EMBEDDINGS, LABELS, SCORES, Answers, Batch

_MOST_KEPT_BYTES = 128 << 20
_NEAR = 0.4
"""The difference in the logarithm of their losses within which candidates should score alike."""
_TERMS = {
    LABELS: "the share of the dense model's labels that it gives too",
    SCORES: "the rank correlation of its scores with the dense model's",
    EMBEDDINGS: "the rank correlation of its similarities with the dense model's",
}


@dataclass(frozen=True)
class Verdict:
    measured: float
    """The metric over the dense model's, or the agreement with it."""
    error: float
    """The standard error of an agreement."""
    loss: float
    """Of its answers. It is far less noisy than a quality."""
    with_index: float | None = None
    """For embeddings: the agreement of its queries in the dense model's index."""


class Judge:
    """Made while the model is dense. It takes `seconds` worth of the `parts`, or as many as it needs."""

    def __init__(
        self,
        answers: Answers,
        parts: list[list[Batch]],
        metric: Callable[[], float] | None,
        keep: float,
        seconds: float,
    ) -> None:
        self._answers, self._metric, self._keep, self._verdicts = answers, metric, keep, list[Verdict]()
        self._dense: dict[Batch, list[Tensor]] = {}
        start = time.monotonic()
        self._take(parts, seconds / (3 if metric else 1))
        if any(t.isnan().any() or (t == math.inf).any() for own in self._dense.values() for t in own):
            raise ValueError("the dense model's outputs hold NaN or infinity")
        if metric is None and not self._telling():
            kind = answers.kinds[-1]
            count = agreement.telling(kind, self._joined(self._dense)[-1])
            raise ValueError(
                f"too little data to judge keep={keep}: that takes {agreement.least_answers(kind, keep)} "
                f"different {kind}, and what can be held out of the batches gives {count}"
                + ", as the commonest label counts for little" * (kind == LABELS)
                + ". Give more data, or a metric"
            )
        answers.measure_spread(list(self._dense.values()))
        self._dense_score = self._score() if metric else None
        if self._dense_score is not None and not (math.isfinite(self._dense_score) and self._dense_score):
            raise ValueError(
                f"metric gives the dense model {self._dense_score}, of which no share can be kept"
            )
        self.has_metric, self.seconds = metric is not None, time.monotonic() - start
        """How long the latest verdict took."""

    def _take(self, parts: list[list[Batch]], seconds: float) -> None:
        """It stops after a whole part if it can, and inside one at twice the time."""
        start, size = time.monotonic(), 0
        for part in parts:
            for batch in part:
                self._dense[batch] = self._of(batch)
                size += sum(tensor.nbytes for tensor in self._dense[batch])
                allowed = seconds if batch is part[-1] else 2 * seconds
                is_spent = size > _MOST_KEPT_BYTES or time.monotonic() - start > allowed
                if is_spent and (self._metric or self._telling()):
                    return

    @property
    def terms(self) -> str:
        if self._metric:
            return f"the metric, over the dense model's {self._dense_score:.4g}"
        telling, pooling = self._telling(), self._answers.pooling
        kinds = list(dict.fromkeys(_TERMS[self._answers.kinds[at]] for at in telling))
        count = len(self._joined(self._dense)[telling[0]])
        pooled = ", pooled by " + ("the mean" if pooling == "mean" else f"the {pooling} token")
        what = "the least of " * (len(kinds) > 1) + " and ".join(kinds)
        return f"{what}, on {count} held-out answers{pooled * self._answers.is_pooled}"

    def __call__(self) -> Verdict:
        """Of the model as it is now."""
        start, kinds = time.monotonic(), self._answers.kinds
        found = {batch: self._of(batch) for batch in self._dense}
        losses = [(float(self._answers.loss(found[b], own)), len(own[0])) for b, own in self._dense.items()]
        loss = sum(loss * rows for loss, rows in losses) / sum(rows for _, rows in losses)
        pairs = list(zip(self._joined(found), self._joined(self._dense), strict=True))
        indexed = [pair for kind, pair in zip(kinds, pairs, strict=True) if kind == EMBEDDINGS]
        with_index = min((agreement.with_index(*pair) for pair in indexed if len(pair[0]) > 2), default=None)
        if self._dense_score is None:
            value, error = min(agreement.agreement(kinds[at], *pairs[at]) for at in self._telling())
        else:
            value, error = 1 + (self._score() - self._dense_score) / abs(self._dense_score), 0.0
        self.seconds = time.monotonic() - start
        if not (math.isfinite(loss) and math.isfinite(value)):
            return Verdict(0.0, 0.0, math.inf)
        self._verdicts.append(verdict := Verdict(value, error, max(loss, 1e-12), with_index))
        return verdict

    def quality(self, verdict: Verdict) -> float:
        """What can be believed of it, given that the best of all those judged so far is taken.

        An agreement is lowered by what the luckiest of that many would gain. A metric's error is not known,
        so it is held to what the candidates with about its loss have scored.
        """
        if self._metric:
            return min(verdict.measured, self.trend(verdict.loss))
        count = max(1, len(self._verdicts))
        return verdict.measured - verdict.error * NormalDist().inv_cdf(count / (count + 1))

    def trend(self, loss: float) -> float:
        """The measure to expect at the loss of one of the verdicts."""
        if not math.isfinite(loss):
            return 0.0
        near = [(math.exp(-((math.log(one.loss / loss) / _NEAR) ** 2) / 2), one) for one in self._verdicts]
        lost = sum(weight * (1 - one.measured) for weight, one in near)
        return 1 - max(0.0, lost) * loss / sum(weight * one.loss for weight, one in near)

    def _telling(self) -> list[int]:
        """The readings that have enough answers to judge by."""
        pairs = enumerate(zip(self._answers.kinds, self._joined(self._dense), strict=True))
        return [
            at
            for at, (kind, dense) in pairs
            if agreement.telling(kind, dense) >= agreement.least_answers(kind, self._keep)
        ]

    def _of(self, batch: Batch) -> list[Tensor]:
        with torch.no_grad():
            return [tensor.cpu() for tensor in self._answers.of(batch)]

    def _joined(self, found: dict[Batch, list[Tensor]]) -> list[Tensor]:
        """Each reading's labels or rows."""
        return [
            torch.cat([tensor.argmax(1) if kind == LABELS else tensor.float() for tensor in own])
            for kind, own in zip(self._answers.kinds, zip(*found.values(), strict=True), strict=True)
        ]

    def _score(self) -> float:
        assert self._metric
        with torch.no_grad(), evaluating(self._answers.model):
            score = self._metric()
        if not (isinstance(score, numbers.Real) or getattr(score, "shape", None) in ((), (1,))):
            raise TypeError(f"metric must return one number, not {score!r:.80}")
        return float(score)
