"""`recover`: training a pruned model's kept weights until its outputs match the dense model's again."""

import math
import numbers
import os
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import nn

from sparta_tune.model import Report, restore, tune
from sparta_tune.model.binding.progress import progress_bar
from sparta_tune.model.samples.sample import require_module
from sparta_tune.pruning.batches import evaluating, has_bfloat16, layer_by_layer, require_batches
from sparta_tune.pruning.distillation import Batches, Distillation, Loss
from sparta_tune.pruning.student import Student
from sparta_tune.sparsifiers.checks import proportion, require_count
from sparta_tune.sparsifiers.shapers import ScoreShaper

_DEFAULT_STEPS = 500
_WARM_UP = 0.04
_CHECKS = 12
_RAMP_CHECKS = 6
"""Sparsity rises at each of the first few checks."""
_DIVERGED = 1.1
_TUNING_SHARE, _LEAST_TUNING_SECONDS = 0.1, 20.0


@dataclass
class Recovery:
    """What `recover` did. Losses are on the batches that it held out."""

    loss_before: float = math.nan
    loss_after: float = math.nan
    """Of the weights that the model now has."""
    steps: int = 0
    seconds: float = 0.0
    history: list[tuple[int, float]] = field(default_factory=list)
    """The step and the loss of each check."""
    report: Report | None = None
    """From tuning the training kernels, if there was time to."""
    interrupted: bool = False

    def __str__(self) -> str:
        losses = f"The loss went from {self.loss_before:.4g} to {self.loss_after:.4g}"
        return (
            f"{losses} in {self.steps} steps and {self.seconds:.0f} s{', until Ctrl-C' * self.interrupted}."
        )


def recover(
    model: nn.Module,
    teacher: nn.Module,
    batches: Iterable[Any],
    *,
    time_budget: float | None = None,
    steps: int | None = None,
    sparsity: float | None = None,
    score_shaper: ScoreShaper | None = None,
    learning_rate: float = 0.02,
    loss: Loss | None = None,
    autocast: bool | None = None,
    tuning_budget: float | None = None,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> Recovery:
    """Train the kept weights of a pruned model, in place, to give the outputs of `teacher`. Zeros stay zero.

    Args:
        batches: Each in a form that `tune` takes as `sample_inputs`, with no labels. Of two or more, the
            first one to four are held out to judge the weights by.
        time_budget: Seconds for the whole call.
        steps: The most batches to train on. With neither limit, 500.
        sparsity: Raise each pruned layer to this, over the first half of the training.
        score_shaper: The pattern in which to raise it.
        learning_rate: Adam's peak rate, as a share of each weight's typical size.
        loss: `loss(output, teacher_output)`. By default, the KL divergence of outputs named like `logits`,
            or else the relative squared error. Both leave out padding.
        autocast: Train in bfloat16. By default, where the processor has instructions for it.
        tuning_budget: Seconds to tune the training kernels for; 0 trains in plain torch. By default, a tenth
            of a `time_budget` of 200 or more.

    The model gets only weights that beat its own, and has the best so far after an error too. Ctrl-C ends
    the training and returns.
    """
    started = time.monotonic()
    _check(model, teacher, time_budget, steps, learning_rate, tuning_budget)
    require_batches(batches, "batches")
    goal = None if sparsity is None else float(proportion(sparsity, "sparsity"))
    if score_shaper is not None and goal is None:
        raise ValueError(
            "score_shaper is the pattern in which to raise the sparsity, so it needs sparsity too"
        )
    if tuning_budget is None:
        share = _TUNING_SHARE * (time_budget or 0)
        tuning_budget = share if share >= _LEAST_TUNING_SECONDS else 0
    steps = _DEFAULT_STEPS if steps is None and time_budget is None else steps
    deadline = math.inf if time_budget is None else started + time_budget

    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        evaluating(teacher),
        evaluating(model),
        layer_by_layer(),
    ):
        run = _Run(model, teacher, Batches(batches), learning_rate, loss, autocast)
        if goal is not None and not run.student.falls_short_of(goal, score_shaper):
            goal = None
        try:
            run.train(steps or math.inf, deadline, goal, score_shaper, tuning_budget, cache_dir, progress)
        except KeyboardInterrupt:
            run.result.interrupted = True
            run.student.settle()  # Ctrl-C may come with half of the weights written
    run.result.seconds = time.monotonic() - started
    return run.result


def _check(model: Any, teacher: Any, time_budget: Any, steps: Any, learning_rate: Any, tuning: Any) -> None:
    if not isinstance(teacher, nn.Module):
        raise TypeError(f"teacher must be a torch.nn.Module, not {type(teacher).__name__}")
    trained = {p for p in require_module(model).parameters() if p.requires_grad}
    if model is teacher or trained & set(teacher.parameters()):
        raise ValueError(
            "the teacher shares weights with the model: copy.deepcopy the model before pruning it"
        )
    if steps is not None:
        require_count(steps, "steps")
    numbers_given = {"time_budget": time_budget, "learning_rate": learning_rate, "tuning_budget": tuning}
    for name, value in numbers_given.items():
        if value is not None and not (isinstance(value, numbers.Real) and 0 <= float(value) < math.inf):
            raise ValueError(f"{name} must be a finite number, 0 or more, not {value!r}")


class _Run:
    def __init__(
        self,
        model: nn.Module,
        teacher: nn.Module,
        batches: Batches,
        learning_rate: float,
        loss: Loss | None,
        autocast: bool | None,
    ) -> None:
        self.student, self.batches, self.result = Student(model, learning_rate), batches, Recovery()
        self._model, self._distillation = model, Distillation(teacher, loss, batches.are_kept)
        weight = next(model.parameters())
        if autocast is None:
            autocast = weight.dtype is not torch.float64 and has_bfloat16(weight.device)
        self._device, self._is_autocast = weight.device.type, autocast
        self._check_seconds = 0.0
        self._first_loss, self._caution = math.nan, 1.0
        """The loss at which this sparsity began, and the share of the learning rate that has not diverged."""

    def train(
        self,
        steps: float,
        deadline: float,
        goal: float | None,
        shaper: ScoreShaper | None,
        tuning_budget: float,
        cache_dir: Any,
        progress: bool | None,
    ) -> None:
        result, ramp = self.result, 0 if goal is None else _RAMP_CHECKS
        result.loss_before = result.loss_after = self._first_loss = self._judge()
        if not math.isfinite(result.loss_before):
            raise ValueError(
                f"the loss is {result.loss_before} before any training: check the model's outputs"
            )
        start, checks, batches, step_seconds = time.monotonic(), 0, iter(self.batches), 0.0
        with progress_bar(progress) as bar:
            line = bar.add_task("recovering", total=100)
            while checks < _CHECKS:
                now = time.monotonic()
                if checks == ramp and tuning_budget:  # the masks are final
                    self._tune(max(0, min(tuning_budget, deadline - now)), cache_dir)
                    start, tuning_budget = start + time.monotonic() - now, 0
                    continue
                span = deadline - start - self._check_seconds - step_seconds
                done = min(1, max(result.steps / steps, (now - start) / span if span > 0 else 1))
                bar.update(
                    line, completed=int(100 * done), description=f"recovering: {result.loss_after:.4g}"
                )
                if (due := int(done * _CHECKS)) > checks:
                    self._check()
                    if goal is not None and checks < ramp:
                        self._raise(goal, 1 - (1 - min(1, due / ramp)) ** 3, shaper)
                    checks = due
                    continue
                with self._autocast(self._is_autocast):
                    loss = self._distillation.loss(self.student.module, next(batches))
                if loss.isfinite():
                    warm = min(1, done / _WARM_UP + 0.05)
                    decay = min(1, (1 - done) / (1 - ramp / _CHECKS))
                    self.student.optimizer.step(loss, self._caution * warm * decay)
                result.steps, step_seconds = result.steps + 1, time.monotonic() - now

    def _autocast(self, enabled: bool) -> torch.autocast:
        """Inside a caller's own autocast, cached casts of the weights would outlive each step."""
        return torch.autocast(self._device, torch.bfloat16, enabled=enabled, cache_enabled=False)

    def _tune(self, seconds: float, cache_dir: Any) -> None:
        with self._autocast(self._is_autocast):
            self.result.report = tune(
                self.student.module,
                self.batches.judges[0].inputs,
                backward=True,
                max_trials=2,
                time_budget=seconds,
                cache_dir=cache_dir,
                progress=False,
            )
        if self.result.report.interrupted:
            raise KeyboardInterrupt

    def _judge(self) -> float:
        """The model itself, as it will run: what the copy gains may be lost to rounding."""
        start = time.monotonic()
        with torch.no_grad(), self._autocast(False):
            loss = fmean(float(self._distillation.loss(self._model, batch)) for batch in self.batches.judges)
        self.result.history.append((self.result.steps, loss))
        self._check_seconds = time.monotonic() - start
        return loss

    def _check(self) -> None:
        with self.student.on_trial():
            if (loss := self._judge()) < self.result.loss_after:
                self._commit(loss)
                return
        if not loss < _DIVERGED * self._first_loss:
            self.student.revert()
            self._caution /= 4

    def _raise(self, goal: float, share: float, shaper: ScoreShaper | None) -> None:
        """The losses of denser weights no longer count."""
        restore(self.student.module)
        self.student.prune(goal, share, shaper)
        with self.student.on_trial():
            loss = self._first_loss = self._judge()
            if not math.isfinite(loss):
                raise ValueError(f"the loss became {loss} as sparsity rose: lower the learning_rate")
            self._commit(loss)

    def _commit(self, loss: float) -> None:
        self.student.commit()
        self.result.loss_after = loss
