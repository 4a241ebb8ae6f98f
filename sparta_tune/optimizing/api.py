"""`optimize`."""

import contextlib
import functools
import math
import numbers
import os
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import nn

from sparta_tune.model.binding.progress import progress_bar
from sparta_tune.model.samples.sample import Sample
from sparta_tune.ops import PRECISIONS
from sparta_tune.optimizing import agreement, corpus
from sparta_tune.optimizing.judge import Judge
from sparta_tune.optimizing.outcome import Tried, report_of
from sparta_tune.optimizing.prices import Rates
from sparta_tune.optimizing.report import OptimizeReport
from sparta_tune.optimizing.search import Attempt, Search
from sparta_tune.optimizing.serving import Serving, starting_plain
from sparta_tune.optimizing.subject import Subject
from sparta_tune.pruning.batches import layer_by_layer
from sparta_tune.pruning.structure.anatomy import Anatomy
from sparta_tune.pruning.structure.answers import Answers
from sparta_tune.pruning.structure.sublayers import hooked
from sparta_tune.store import Cache
from sparta_tune.tuning import Settings, Tuner

_READING, _JUDGING, _UNPRUNED, _PRICING, _FINALISTS = 0.03, 0.015, 0.35, 0.03, 0.45
"""The shares of the budget that these may take."""
_LAYER_SECONDS, _SUBLAYER_SECONDS = 0.4, 1.2
"""About what tuning takes for each, where no kernel is cached."""
_WORTH_IT = 1.03
"""How much faster a model must be than one that is changed less."""
_SECONDS_A_TRIAL = 600
"""Of the budget, for each candidate that a kernel's search measures."""


def optimize(
    model: Any,
    batches: Any,
    *,
    keep: float = 0.99,
    metric: Callable[[Any], float] | None = None,
    time_budget: float = 900,
    precision: str | None = "int8",
    sample_inputs: Any = None,
    skip_padding: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
) -> OptimizeReport:
    """Prune, distil, quantise and tune in place, for the fastest model that keeps its quality.

    Args:
        model: A torch model, a `SentenceTransformer`, a `CrossEncoder` or a pipeline. It ends in eval mode.
        batches: Unlabelled data. Each is in a form that `tune` takes as `sample_inputs`, or is a text, a list
            of texts or a tuple of two, where the model has a tokenizer. A fifth is held out to judge by.
        keep: The least quality, as a share of the dense model's.
        metric: Takes `model` and returns its score, higher for better, on data that is not in `batches`. By
            default, quality is agreement with the dense model's labels, or with the order of its scores or of
            its embeddings' similarities.
        time_budget: Seconds for the whole call.
        precision: The lowest that layers may compute in: "int8", "bfloat16" or None.
        sample_inputs: The calls to be fast on. By default, a usual batch and one row of it.
        skip_padding: As for `tune`.
        cache_dir: As for `tune`.
        progress: Show a progress bar. By default, one shows on a terminal and in a notebook.

    After an error or Ctrl-C, the model is as it was.
    """
    start = time.monotonic()
    _check(keep, metric, time_budget, precision)
    subject = Subject(model)
    with torch.inference_mode(False), starting_plain(subject.model), progress_bar(progress) as bar:
        line = bar.add_task("reading the data", total=math.ceil(time_budget))

        def say(what: str) -> None:
            bar.update(line, description=what, completed=int(min(time.monotonic() - start, time_budget)))

        run = _Run(subject, keep, start + time_budget, time_budget, cache_dir, say)
        with run.prepare(batches, metric, sample_inputs, skip_padding):
            run.find(precision)
            return replace(run.finish(), seconds=time.monotonic() - start)


def _check(keep: Any, metric: Any, time_budget: Any, precision: Any) -> None:
    if not (isinstance(keep, numbers.Real) and 0 < float(keep) <= 1):
        raise ValueError(f"keep must be above 0 and at most 1, such as 0.99, not {keep!r}")
    if not (isinstance(time_budget, numbers.Real) and 0 < float(time_budget) < math.inf):
        raise ValueError(f"time_budget must be a finite number of seconds, above 0, not {time_budget!r}")
    if metric is not None and not callable(metric):
        raise TypeError(f"metric must be a function that takes the model, not {type(metric).__name__}")
    if not (precision is None or (isinstance(precision, str) and precision in PRECISIONS)):
        raise ValueError(f"precision is {precision!r}, expected {', '.join(map(repr, PRECISIONS))} or None")


@dataclass
class _Run:
    subject: Subject
    keep: float
    deadline: float
    budget: float
    cache_dir: Any
    say: Callable[[str], None]

    def prepare(self, batches: Any, metric: Any, sample_inputs: Any, skip_padding: bool) -> Serving:
        """All that can refuse the input."""
        subject, self._trials = self.subject, max(1, min(4, round(self.budget / _SECONDS_A_TRIAL)))
        least = 0 if metric else agreement.rows_to_hold_out(self.keep)
        self._corpus = corpus.read(subject, batches, least, _READING * self.budget)
        self._sample = self._corpus.sample if sample_inputs is None else subject.given_sample(sample_inputs)
        with self._studying():
            first = self._corpus.example
            try:
                first.run(subject.model)
            except Exception as error:
                raise Sample(subject.model, (), first.name).rejection(error) from error
            answers = Answers(subject.model, first, subject.pooling)
            self.say("judging the dense model")
            score = functools.partial(metric, subject.given) if metric else None
            self._judge = Judge(answers, self._corpus.held_out, score, self.keep, _JUDGING * self.budget)
            self._anatomy = Anatomy(answers, first, set(subject.tuned.modules()))
        self._serving = Serving(
            subject, self._anatomy, self._sample, skip_padding, self.cache_dir, self._trials
        )
        self._tried, self._attempts, self._notes = list[Tried](), list[Attempt](), self._corpus.notes
        self._served: Tried | None = None
        return self._serving

    def find(self, precision: str | None) -> None:
        """Serves the unpruned model, and then the fastest pruned one that passes."""
        order, start = [*reversed(PRECISIONS), None], time.monotonic()
        precisions = order[order.index(precision) :]
        unpruned = self._serve(None, precision, _UNPRUNED * self.budget)
        self._reloading = (time.monotonic() - start) / 2
        if not self._passes(unpruned) and precision:
            precisions = precisions[1:]
        own = self._anatomy
        searches = sum(_SUBLAYER_SECONDS + _LAYER_SECONDS * len(one.layers) for one in own.sublayers)
        self._finalist = max(2.4 * self._reloading, self._reloading + searches)
        until = self.deadline - min(2 * self._finalist, _FINALISTS * self.budget)
        if not own.sublayers:
            self._notes.append(
                "Nothing was pruned: no linear layer feeds just one other, as in a transformer."
            )
        elif until - time.monotonic() < 3 * self._judge.seconds + 0.05 * self.budget:
            self._notes.append("Nothing was pruned: time_budget ran out. Give it more.")
        else:
            self._prune(precisions, unpruned.verdict.loss * (precisions[0] == precision), until)
        for higher in order[order.index(precision) + 1 :]:
            if not any(map(self._passes, self._tried)) and self._left > self._reloading:
                self._serve(None, higher, self._left)

    def _prune(self, precisions: list[str | None], rounding: float, until: float) -> None:
        self._serving.untouched()
        self._served = None
        self.say("timing kernels")
        rates, rows, seconds = Rates(precisions), self._rows(), _PRICING * self.budget
        with Tuner(
            Cache(self.cache_dir), Settings(max_trials=self._trials, time_budget=3 * seconds)
        ) as tuner:
            rates.measure(tuner, self._anatomy.sublayers, max(rows), seconds)
        parts = self._anatomy, self._corpus, self._judge, rates
        search = Search(*parts, rows, self.keep, rounding, self.say, until)
        self._attempts = search.attempts
        with self._studying():
            search.run()
        finalists, needed = search.finalists(), 0.0
        if self._left < 1.7 * self._finalist:  # there is time for one only
            finalists = finalists[-1:]
        del search
        for attempt in self._attempts:
            attempt.cut = attempt.cut if attempt in finalists else None
        for attempt in finalists:
            if self._left < needed:
                break
            start = time.monotonic()
            if self._passes(self._serve(attempt, precisions[0], self._left - 2 * self._judge.seconds)):
                return
            needed = 0.6 * (time.monotonic() - start)
        self._notes.append(
            "No pruned model kept the quality. More time, more data or a lower keep may find one."
        )

    def finish(self) -> OptimizeReport:
        """Leaves the best in the model. One that has to be tuned again is judged again."""
        if (best := self._best(self._tried)) and best is not self._served:
            self._tried.remove(best)
            best = self._best([self._serve(best.attempt, best.precision, max(self._left, self._reloading))])
        if best is None:
            self._serving.untouched()
        found = report_of(
            best, self._tried, self._attempts, self._judge, self._anatomy, self._serving.dense_ms, self.keep
        )
        return replace(found, notes=[*self._notes, *found.notes])

    def _serve(self, attempt: Attempt | None, lowest: str | None, seconds: float) -> Tried:
        self.say(f"tuning the {'pruned' if attempt else 'unpruned'} model")
        forms = attempt.forms.items() if attempt else ()
        raised = {
            layer: form.precision for one, form in forms if form.precision != lowest for layer in one.layers
        }
        report = self._serving.serve(attempt.cut if attempt else None, lowest, raised, seconds)
        self.say("judging it as it will be served")
        with self._isolated():
            self._served = Tried(attempt, lowest, report, self._judge())
        self._tried.append(self._served)
        return self._served

    def _best(self, tried: list[Tried]) -> Tried | None:
        best, speedup = None, 1.0
        for one in sorted(filter(self._passes, tried), key=lambda one: -one.price):
            if (one.report.speedup or 0) > _WORTH_IT * speedup:
                best, speedup = one, one.report.speedup or 0
        return best

    def _passes(self, tried: Tried) -> bool:
        return self._judge.quality(tried.verdict) >= self.keep

    @property
    def _left(self) -> float:
        return self.deadline - time.monotonic()

    def _rows(self) -> list[int]:
        """The tokens of each of the sample's calls."""
        found, sample = set[int](), Sample(self.subject.tuned, self._sample)

        def note(layer: nn.Module, x: torch.Tensor, y: torch.Tensor) -> None:
            found.add(y.shape[:-1].numel())

        with sample.undisturbed(), layer_by_layer(), hooked([self._anatomy.sublayers[0].reader], note):
            sample.run()
        return sorted(found - {0}) or [1]

    @contextlib.contextmanager
    def _isolated(self) -> Iterator[None]:
        """Whatever the batches and the metric do to the model's state, or to random numbers, is undone."""
        sample = Sample(self.subject.model, ())
        with sample.undisturbed(), sample.isolated():
            yield

    @contextlib.contextmanager
    def _studying(self) -> Iterator[None]:
        with self._isolated(), layer_by_layer():
            yield
