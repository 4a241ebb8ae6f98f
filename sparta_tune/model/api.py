"""`tune`, `load`, `refresh` and `restore`."""

import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from sparta_tune.families import DENSE
from sparta_tune.model import discovery
from sparta_tune.model.patch import patch_of
from sparta_tune.model.report import LayerReport, Report
from sparta_tune.model.speedup import measure_speedup
from sparta_tune.model.survey import Survey, Task, require_module
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.tensors import has_memory
from sparta_tune.runtime.writes import unmark
from sparta_tune.store import Cache
from sparta_tune.tuning import Outcome, Settings, Tuner

_INTERRUPTED = "not tuned: interrupted"


def tune(
    model: nn.Module,
    sample_inputs: Any,
    *,
    masks: Mapping[str, Any] | None = None,
    rows: Iterable[int] = (),
    algo: str = "xgboost",
    max_trials: int | None = None,
    time_budget: float | None = None,
    backward: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    force: bool = False,
    progress: bool | None = None,
) -> Report:
    """Make the model's pruned layers and sparse modules run their fastest kernels, in place.

    Args:
        sample_inputs: A tensor, a list or tuple of arguments, a mapping of keyword arguments, or a function
            that takes the model and runs it.
        masks: Masks by module name, for layers whose weights do not show them. True means keep.
        rows: Row counts to tune for, besides those that the sample inputs give.
        algo: "xgboost", "random" or "grid".
        max_trials: Candidates to measure for each distinct problem.
        time_budget: Seconds for the whole call.
        backward: Tune the backward passes too.
        cache_dir: Where winners are kept; else `$SPARTA_TUNE_CACHE`, else the user's cache directory.
        force: Search even where the cache has a winner.
        progress: Show a progress bar. By default, one shows on a terminal and in a notebook.

    Ctrl-C ends the search, and returns a report that lists what is left. On any error the model is as it was.
    """
    with Tuner(Cache(cache_dir), Settings(algo, max_trials, time_budget, force)) as tuner:
        survey = Survey(model, sample_inputs, masks, rows, backward)
        try:
            outcomes = _solve(tuner, survey.tasks, progress)
            _bind(survey, outcomes)
        except BaseException:
            survey.undo()
            raise
    speedup, notes = None, list(tuner.notes)
    interrupted = any(outcome.reason == _INTERRUPTED for outcome in outcomes)
    if not interrupted and tuner.seconds_left > 0 and any(outcome.winner for outcome in outcomes):
        try:
            speedup = measure_speedup(survey, tuner.seconds_left)
        except (Exception, KeyboardInterrupt) as error:  # the tuning itself is done
            interrupted = isinstance(error, KeyboardInterrupt)
            notes.append(f"The whole model was not timed: running it again ended in {error!r}")
    if left := list(
        dict.fromkeys(t.name for t, o in zip(survey.tasks, outcomes, strict=True) if not o.winner)
    ):
        notes.append(f"Left to tune: {', '.join(name or '(model)' for name in left)}")
    for reason in dict.fromkeys(o.reason for o in outcomes if o.unavailable):
        warnings.warn(f"the model stays dense: {reason}", stacklevel=2)
    log = str(tuner.log.path) if tuner.log.path.exists() else None
    return Report(_layers(survey, outcomes), tuner.trials, speedup, notes, log, interrupted)


def load(
    model: nn.Module,
    sample_inputs: Any,
    *,
    masks: Mapping[str, Any] | None = None,
    rows: Iterable[int] = (),
    backward: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    strict: bool = False,
) -> Report:
    """`tune` from the cache alone: never searches.

    A layer with no winner stays dense, with a warning that names what differs from the nearest entry. With
    `strict` that is a `LookupError`, and the model is as it was.
    """
    with Tuner(Cache(cache_dir), Settings()) as tuner:
        survey = Survey(model, sample_inputs, masks, rows, backward)
        try:
            distinct = {task.identity: task for task in survey.tasks}
            found = {key: tuner.lookup(task.problem, task.device) for key, task in distinct.items()}
            outcomes = [found[task.identity] for task in survey.tasks]
            misses = [(task, o) for task, o in zip(survey.tasks, outcomes, strict=True) if not o.winner]
            if misses:
                task, outcome = misses[0]
                others = f" and {len(misses) - 1} more" if len(misses) > 1 else ""
                where = f"{task.name or 'the model'}{others}"
                message = f"no winner in {tuner.cache.folder} for {where}: {outcome.reason}"
                if strict:
                    raise LookupError(message)
                warnings.warn(f"{message}; running dense there", stacklevel=2)
            _bind(survey, outcomes)
        except BaseException:
            survey.undo()
            raise
    return Report(_layers(survey, outcomes))


def refresh(model: nn.Module) -> None:
    """Read the weights again, after writes from outside torch, such as those through an older NumPy view."""
    for module in require_module(model).modules():
        for product in patch.products if (patch := patch_of(module)) else ():
            product.forget()
    for site in discovery.sites(model):
        if isinstance(site.operator, Layer):
            site.operator.weight.forget()


def restore(model: nn.Module) -> None:
    """Undo `tune`: plain layers run their own forward again, and sparse modules run plain torch."""
    refresh(model)
    for module in model.modules():
        if patch := patch_of(module):
            patch.switch(None)
    for site in discovery.sites(model):
        for slot in site.operator.slots:
            slot.set_bindings(())
    for tensor in filter(has_memory, (*model.parameters(), *model.buffers())):
        unmark(tensor)


def _solve(tuner: Tuner, tasks: list[Task], progress: bool | None) -> list[Outcome]:
    """Each task's outcome. Equal problems share a search, and the heaviest go first."""
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    distinct = {task.identity: task for task in sorted(tasks, key=lambda task: -task.importance)}
    solved = {}
    console = Console(file=None if "ipykernel" in sys.modules else sys.stderr)
    shown = console.is_terminal or console.is_jupyter if progress is None else progress
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    try:
        solved = {key: found for key, t in distinct.items() if (found := tuner.finished(t.problem, t.device))}
        left = [task for key, task in distinct.items() if key not in solved]
        with Progress(*columns, console=console, disable=not (shown and left), auto_refresh=False) as bar:
            line = bar.add_task("tuning", total=len(left))
            for index, task in enumerate(left):
                bar.update(line, description=f"tuning {task.name}", refresh=True)
                share, seeds = 1 / (len(left) - index), task.slot.earlier
                solved[task.identity] = tuner.solve(
                    task.problem, task.device, task.name, share=share, seeds=seeds, tick=bar.refresh
                )
                bar.advance(line)
    except KeyboardInterrupt:
        pass
    return [solved.get(task.identity, Outcome(reason=_INTERRUPTED)) for task in tasks]


def _bind(survey: Survey, outcomes: list[Outcome]) -> None:
    for task, outcome in zip(survey.tasks, outcomes, strict=True):
        if outcome.winner:
            task.slot.bind(task.problem, task.device, outcome.winner, outcome.binary)
    survey.settle()


def _layers(survey: Survey, outcomes: list[Outcome]) -> list[LayerReport]:
    layers = []
    for task, outcome in zip(survey.tasks, outcomes, strict=True):
        winner = outcome.winner
        layers.append(
            LayerReport(
                task.name,
                task.problem.rows,
                task.slot.direction,
                task.problem.mask.sparsity,
                kernel=winner.family if winner else DENSE,
                config=dict(winner.config) if winner else {},
                dense_ms=winner.dense_ms if winner else None,
                tuned_ms=winner.tuned_ms if winner else None,
                cached=outcome.cached,
                reason="; ".join(filter(None, [winner.reason if winner else outcome.reason, task.note])),
                op=task.problem.op,
            )
        )
    return layers + survey.untuned
