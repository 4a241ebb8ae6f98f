"""A job's problems, and what it has to say about each."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from sparta_tune.families import families
from sparta_tune.ops import Problem
from sparta_tune.store import digest
from sparta_tune.tuning import Outcome, outgrows_cache
from sparta_tune.tuning.tuner import OUT_OF_TIME


@dataclass(frozen=True)
class Item:
    """A problem to tune."""

    task: str
    name: str
    problem: Problem
    device: torch.device
    share: float = 1.0
    """Its part of the time that is left."""
    model_bytes: int = 0
    """The size of all the weights that share the processor's cache with this one."""

    @property
    def cold(self) -> bool:
        return outgrows_cache(self.model_bytes, self.device)


@dataclass(frozen=True)
class Result:
    task: str
    name: str
    status: str
    """"tuned", "cached", "skipped" (nothing to do), "left" (out of time) or "failed"."""
    reason: str = ""
    op: str | None = None
    rows: int | None = None
    sparsity: float | None = None
    kernel: str | None = None
    config: dict[str, Any] = field(default_factory=dict)
    dense_ms: float | None = None
    tuned_ms: float | None = None
    trials: int = 0
    winner: str | None = None
    """Its id in the cache."""
    allowed_precision: str | None = None
    precision: str | None = None
    """What the kernel computes in, where that is less than the layer's dtype."""
    error: float | None = None
    precisions: dict[str, str | None] = field(default_factory=dict)
    """With `error`, in a model's own result under `max_error`: what to give `load` as `precision`."""
    quality: float | None = None
    """Of a model that was optimized."""


def result_of(item: Item, outcome: Outcome, trials: int) -> Result:
    problem, winner = item.problem, outcome.winner
    status = "left" if outcome.reason == OUT_OF_TIME else "failed"
    result = Result(
        item.task,
        item.name,
        status,
        outcome.reason,
        problem.op,
        problem.rows,
        problem.mask.sparsity,
        trials=trials,
        allowed_precision=problem.precision,
    )
    if winner is None:
        return result
    if not outcome.kept:
        return replace(result, reason=winner.reason)
    family = families(problem.op, item.device.type).get(winner.family) if problem.precision else None
    return replace(
        result,
        status="cached" if outcome.cached else "tuned",
        reason=winner.reason,
        kernel=winner.family,
        config=winner.config,
        dense_ms=winner.dense_ms,
        tuned_ms=winner.tuned_ms,
        winner=digest(winner.key),
        precision=family.precision_for(problem) if family else None,
    )


def one_line(error: BaseException) -> str:
    text = " ".join(str(error).split())
    return text if text and isinstance(error, ValueError | OSError) else f"{type(error).__name__}: {text}"
