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
from sparta_tune.pruning.structure.answers import EMBEDDINGS, LABELS, Answers, Batch

_MOST_KEPT_BYTES = 256 << 20
_TERMS = {
    "labels": "the share of the dense model's labels that it gives too",
    "scores": "the rank correlation of its scores with the dense model's",
    "embeddings": "the rank correlation of its similarities with the dense model's",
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
        self._answers, self._metric, self._verdicts = answers, metric, list[Verdict]()
        self._dense: dict[Batch, list[Tensor]] = {}
        start, least = time.monotonic(), 0 if metric else agreement.least_answers(answers.kind, keep)
        self._take(parts, least, seconds / (6 if metric else 1))
        if not all(t.isfinite().all() for own in self._dense.values() for t in own if answers.kind != LABELS):
            raise ValueError("the dense model's outputs hold NaN or infinity")
        if metric is None and self._count < least:
            counted = "; those of the commonest label count for little" * (answers.kind == LABELS)
            raise ValueError(
                f"too little data to judge keep={keep}: that takes {least} different {answers.kind} from the "
                f"half of the batches that can be held out, which gives {self._count}{counted}. Give more "
                "data, or a metric"
            )
        answers.measure_spread(list(self._dense.values()))
        self.dense_score = self._score() if metric else None
        if self.dense_score is not None and not (math.isfinite(self.dense_score) and self.dense_score):
            raise ValueError(
                f"metric gives the dense model {self.dense_score}, of which no share can be kept"
            )
        self.has_metric, self.seconds = metric is not None, time.monotonic() - start
        """How long the latest verdict took."""

    def _take(self, parts: list[list[Batch]], least: int, seconds: float) -> None:
        """It stops after a whole part if it can, and inside one at twice the time."""
        start, size = time.monotonic(), 0
        for part in parts:
            for batch in part:
                self._dense[batch] = self._of(batch)
                size += sum(tensor.nbytes for tensor in self._dense[batch])
                allowed = seconds if batch is part[-1] else 2 * seconds
                if (size > _MOST_KEPT_BYTES or time.monotonic() - start > allowed) and self._count >= least:
                    return

    @property
    def terms(self) -> str:
        if self._metric:
            return f"the metric, over the dense model's {self.dense_score:.4g}"
        pooled = f", pooled by the {self._answers.pooling} token" * self._answers.is_pooled
        pooled = pooled.replace("the mean token", "the mean")
        return f"{_TERMS[self._answers.kind]}, on {len(self._joined(self._dense))} held-out answers{pooled}"

    def __call__(self) -> Verdict:
        """Of the model as it is now."""
        start = time.monotonic()
        found, kind = {batch: self._of(batch) for batch in self._dense}, self._answers.kind
        losses = [(float(self._answers.loss(found[b], own)), len(own[0])) for b, own in self._dense.items()]
        loss = sum(loss * rows for loss, rows in losses) / sum(rows for _, rows in losses)
        ours, dense = self._joined(found), self._joined(self._dense)
        has_index = kind == EMBEDDINGS and len(dense) > 2
        with_index = agreement.agreement_with_index(ours, dense) if has_index else None
        if self.dense_score is None:
            value, error = agreement.agreement(kind, ours, dense)
        else:
            value, error = 1 + (self._score() - self.dense_score) / abs(self.dense_score), 0.0
        self.seconds = time.monotonic() - start
        if not (math.isfinite(loss) and math.isfinite(value)):
            return Verdict(-math.inf, 0.0, math.inf)
        self._verdicts.append(verdict := Verdict(value, error, loss, with_index))
        return verdict

    def quality(self, verdict: Verdict) -> float:
        """What can be believed of it, given that the best of all those judged so far is taken.

        An agreement is lowered by what the luckiest of that many would gain. A metric's error is not known,
        so it is held to the trend of all the metrics against their losses.
        """
        if self._metric:
            return min(verdict.measured, self.trend(verdict.loss))
        count = max(1, len(self._verdicts))
        return verdict.measured - verdict.error * NormalDist().inv_cdf(count / (count + 1))

    def trend(self, loss: float) -> float:
        """The measure to expect at that loss."""
        total = sum(verdict.loss for verdict in self._verdicts)
        lost = sum(1 - verdict.measured for verdict in self._verdicts)
        return 1 - max(0.0, lost) * loss / total if total and math.isfinite(loss) else float(not loss)

    @property
    def _count(self) -> int:
        return agreement.telling(self._answers.kind, self._joined(self._dense))

    def _of(self, batch: Batch) -> list[Tensor]:
        with torch.no_grad():
            return [tensor.cpu() for tensor in self._answers.of(batch)]

    def _joined(self, found: dict[Batch, list[Tensor]]) -> Tensor:
        """All the labels, or the first output's rows."""
        if self._answers.kind == LABELS:
            return torch.cat([tensor.argmax(1) for own in found.values() for tensor in own])
        return torch.cat([own[0] for own in found.values()]).float()

    def _score(self) -> float:
        assert self._metric
        with torch.no_grad():
            score = self._metric()
        if not (isinstance(score, numbers.Real) or getattr(score, "shape", None) in ((), (1,))):
            raise TypeError(f"metric must return one number, not {score!r:.80}")
        return float(score)
