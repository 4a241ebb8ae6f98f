"""`tune`, `load`, `refresh` and `restore`."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import nn

from sparta_tune.backends.cpu import release_freed_memory
from sparta_tune.graph.capture import captures, unfused
from sparta_tune.model.binding import winners
from sparta_tune.model.binding.survey import Survey, Task
from sparta_tune.model.binding.winners import Outcomes
from sparta_tune.model.folders import manifest, recipe, weights
from sparta_tune.model.folders.manifest import Manifest
from sparta_tune.model.fusion import fusing
from sparta_tune.model.judging import accuracy, audit
from sparta_tune.model.layers import discovery
from sparta_tune.model.layers.patch import patch_of
from sparta_tune.model.layers.precision import Precision
from sparta_tune.model.report import Report
from sparta_tune.model.reports import reporting
from sparta_tune.model.reports.time_split import in_torch, time_split
from sparta_tune.model.samples.sample import require_module
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.marks import unmark
from sparta_tune.runtime.tensors import has_memory
from sparta_tune.store import Cache
from sparta_tune.tuning import Outcome, Settings, Tuner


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
    precision: Precision = None,
    max_error: float | None = None,
    fuse: bool = False,
    skip_padding: bool = False,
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
        precision: "bfloat16" or "int8": in inference, layers may compute in that precision or a higher
            one, unpruned linear layers too. Also a mapping from names or globs to one of those or None.
        max_error: The most for `Report.error`: 0.1 by default. The most sensitive layers are raised to a
            higher precision.
        fuse: Also capture the model's graph, and in inference run whole regions of it as single kernels.
        skip_padding: With `fuse`: outputs at padded positions, such as a hidden state's, may be zero.

    Ctrl-C ends the search, and returns a report that lists what is left. On any error the model is as it was.
    """
    bound = _checked_options(max_error, fuse, skip_padding)
    with (
        Tuner(Cache(cache_dir), Settings(algo, max_trials, time_budget, force)) as tuner,
        Survey(model, sample_inputs, masks, rows, backward, precision, skip_padding=skip_padding) as survey,
    ):
        accuracy.require_output(survey, max_error)
        solve = functools.partial(winners.solve, tuner, weight_bytes=survey.weight_bytes, progress=progress)
        outcomes = solve(survey.tasks)
        winners.bind(outcomes)
        interrupted = tuner.deadline == winners.AT_ONCE
        has_time = not interrupted and tuner.seconds_left > 0
        with survey.sample.undisturbed():
            if accuracy.is_rounded(survey):
                accuracy.limit_error(
                    survey, outcomes, bound, solve, lambda: has_time and tuner.seconds_left > 0
                )
            survey.pack()
        fusion = fusing.Fusion()
        if fuse and not interrupted:
            fusion = fusing.tune(survey, solve, tuner, bound)
            interrupted = tuner.deadline == winners.AT_ONCE
            has_time = has_time and not interrupted
    report = Report([], tuner.trials, notes=list(tuner.notes), interrupted=interrupted)
    report = _checked(survey, outcomes, fusion, report, tuner.seconds_left if has_time else 0)
    if max_error is not None and report.error is not None and report.error > max_error:
        report.notes.append(f"Rounding alone gives an error of {report.error:.1e}, which is over max_error")
    for reason in dict.fromkeys(outcome.reason for outcome in outcomes.values() if outcome.unavailable):
        warnings.warn(f"the model stays dense: {reason}", stacklevel=2)
    if not tuner.log.path.exists():
        return report
    if report.speedup:
        whole = {name: getattr(report, name) for name in ("dense_ms", "tuned_ms", "error", "time_split")}
        tuner.log.write("model", {"name": type(model).__name__, **whole})
    return replace(report, log=str(tuner.log.path))


def load(
    model: nn.Module,
    sample_inputs: Any = None,
    *,
    masks: Mapping[str, Any] | None = None,
    rows: Iterable[int] = (),
    backward: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
    strict: bool = False,
    precision: Precision = None,
    max_error: float | None = None,
    fuse: bool | None = None,
    skip_padding: bool | None = None,
) -> Report:
    """`tune` from the cache alone: never searches.

    A layer takes the nearest winner for its mask, from other rows, threads or a like processor, and the
    report says so. One with none stays dense, with a warning that names the cause. `strict` binds exact
    winners only, and all of them: a miss is a `LookupError`, and the model is as it was.

    Where `cache_dir` is a folder of `save`, it needs no other argument: the model takes the folder's weights,
    goes into eval mode and runs as it was saved. With `sample_inputs` it keeps its own weights, and the
    folder's `precision`, `fuse` and `skip_padding` are the defaults.
    """
    cache = Cache(cache_dir)
    saved = manifest.read(cache.folder)
    if sample_inputs is not None:
        for name, tuned in saved.places_in(require_module(model))[:1] if saved else ():
            own = {f"{name}.{layer}".strip("."): value for layer, value in tuned.precisions.items()}
            precision = own or None if precision is None else precision
            fuse = tuned.recipe.fuse if fuse is None else fuse
            skip_padding = fuse and tuned.recipe.skip_padding if skip_padding is None else skip_padding
        options = bool(fuse), bool(skip_padding)
        return _load(
            model, sample_inputs, masks, rows, backward, cache, strict, precision, max_error, *options
        )
    if saved is None:
        raise ValueError(f"load needs sample_inputs, as {cache.folder} is not a folder of sparta_tune.save")
    if masks or rows or backward or any(o is not None for o in (precision, max_error, fuse, skip_padding)):
        raise ValueError(
            f"{cache.folder} remembers how it was tuned: to choose otherwise, give sample_inputs"
        )
    saved.require_whole(cache.folder)
    with weights.taken(require_module(model), cache.folder, saved), contextlib.ExitStack() as undo:
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        report = load_as_saved(model.eval(), cache.folder, saved, strict)
        undo.pop_all()
    return report


def load_as_saved(model: nn.Module, folder: Path, saved: Manifest, strict: bool = False) -> Report:
    """For a model that has the folder's weights."""
    factors, report = safetensors.torch.load_file(folder / manifest.SMOOTHING), Report([])
    for index, (name, tuned) in enumerate(saved.places_in(model)):
        module, own = model.get_submodule(name), tuned.recipe
        smoothing = {key.partition("/")[2]: factors[key] for key in factors if key.startswith(f"{index}/")}
        sample = own.sample(next(module.parameters(), torch.zeros(())).device)
        options = tuned.precisions or None, None, own.fuse, own.skip_padding
        found = _load(
            module, sample, None, own.rows, own.backward, Cache(folder), strict, *options, smoothing
        )
        report = replace(found, layers=report.layers + found.layers, regions=report.regions + found.regions)
    return report


def _load(
    model: nn.Module,
    sample_inputs: Any,
    masks: Mapping[str, Any] | None,
    rows: Iterable[int],
    backward: bool,
    cache: Cache,
    strict: bool,
    precision: Precision,
    max_error: float | None,
    fuse: bool,
    skip_padding: bool,
    smoothing: Mapping[str, torch.Tensor] | None = None,
) -> Report:
    """With the `smoothing` of each layer, the sample has only the real one's shapes, and judges nothing."""
    bound = _checked_options(max_error, fuse, skip_padding)
    with Tuner(cache, Settings()) as tuner:
        found: dict[Any, Outcome] = {}

        def look_up(task: Task) -> Outcomes:
            if task.identity not in found:
                found[task.identity] = tuner.lookup(task.problem, task.device, nearest=not strict)
            return {task: found[task.identity]}

        def is_cached(task: Task) -> bool:
            return bool(look_up(task)[task].winner)

        def meet(task: Task) -> None:  # the sample then runs at its tuned speed
            winners.bind(look_up(task))

        def look_up_all(tasks: list[Task], instead: str) -> Outcomes:
            outcomes = {task: look_up(task)[task] for task in tasks}
            if misses := [task for task, outcome in outcomes.items() if not outcome.winner]:
                others = f" and {len(misses) - 1} more" if len(misses) > 1 else ""
                where = f"{misses[0].name or 'the model'}{others}"
                message = f"no winner in {tuner.cache.folder} for {where}: {outcomes[misses[0]].reason}"
                if strict:
                    raise LookupError(message)
                warnings.warn(f"{message}; running {instead} there", stacklevel=4)
            return outcomes

        with Survey(model, sample_inputs, masks, rows, backward, precision, meet, skip_padding) as survey:
            accuracy.require_output(survey, max_error)
            for_layers, for_regions = (
                functools.partial(look_up_all, instead=i) for i in ("dense", "unfused")
            )
            outcomes = for_layers(survey.tasks)
            winners.bind(outcomes)
            with survey.sample.undisturbed():
                if smoothing is not None:
                    for site in survey.sites:
                        if isinstance(site.operator, Layer):
                            site.operator.weight.smooth(smoothing.get(site.name))
                elif accuracy.is_rounded(survey):
                    accuracy.limit_error(survey, outcomes, bound, for_layers)
                survey.pack()
            fusion = fusing.Fusion()
            if fuse:
                fusion = fusing.load(survey, for_regions, is_cached, bound if smoothing is None else None)
            if strict and not (survey.tasks or fusion.captures):
                raise LookupError(
                    "there is nothing to bind: the sample calls no pruned layer and no sparse module"
                    + "; if the model was tuned with a precision, give that here too"
                    * (not survey.precisions)
                )
    return _checked(survey, outcomes, fusion, Report([]), 0, modules=not strict)


def _checked_options(max_error: float | None, fuse: bool, skip_padding: bool) -> float:
    """Returns the bound on the error."""
    if skip_padding and not fuse:
        raise ValueError("skip_padding needs fuse=True")
    return accuracy.checked_bound(max_error)


def _checked(
    survey: Survey,
    outcomes: Outcomes,
    fusion: fusing.Fusion,
    report: Report,
    seconds: float,
    modules: bool = False,
) -> Report:
    """The finished report. With `seconds` to do it in, winners that do not pay in the model are unbound."""
    try:
        with survey.sample.undisturbed():
            if modules or seconds > 0:
                with unfused(survey.model):
                    audit.check_modules(survey, outcomes)
            if seconds > 0 and (fusion.captures or any(outcome.winner for outcome in outcomes.values())):
                whole = audit.check_model(survey, outcomes, seconds)
                report = replace(report, speedup=whole.dense_ms / whole.tuned_ms, **vars(whole))
                report = replace(report, time_split=time_split(survey), in_torch=in_torch(survey))
            elif survey.exact:
                report = replace(
                    report,
                    error=accuracy.relative_error(survey.sample.run(), survey.exact, survey.skip_padding),
                )
            survey.drop_unused_copies()
    except (Exception, KeyboardInterrupt) as error:  # the tuning itself is done
        report = replace(report, interrupted=report.interrupted or isinstance(error, KeyboardInterrupt))
        report.notes.append(f"The whole model was not timed: running it again ended in {error!r}")
    is_fused = bool(fusion.captures)
    if survey.sites or is_fused:
        options = survey.rows, survey.backward, is_fused, survey.skip_padding and is_fused
        recipe.put(survey.model, recipe.made(survey.model, survey.sample.calls, *options))
    for capture in captures(survey.model):
        for trace in capture.traces:
            trace.settle(capture.__wrapped__)
    if any(site.operator.compressed for site in survey.sites):
        release_freed_memory()
    notes = [*report.notes, *reporting.notes(survey, outcomes), *fusion.notes]
    report = replace(report, regions=reporting.regions(fusion))
    report = replace(report, layers=reporting.entries(survey, outcomes), notes=notes)
    return replace(
        report,
        precisions=survey.chosen_precisions,
        advice=reporting.advice(survey, report, bool(fusion.notes)),
    )


def refresh(model: nn.Module) -> None:
    """Read the weights again, after a write through a bare address."""
    for module in require_module(model).modules():
        for product in patch.products if (patch := patch_of(module)) else ():
            product.forget()
    for site in discovery.sites(model):
        if isinstance(site.operator, Layer):
            site.operator.weight.forget()
    for capture in captures(model):
        for region in capture.regions.values():
            region.forget()
        for tower in (tower for trace in capture.traces for tower in trace.towers):
            tower.forget()


def restore(model: nn.Module) -> None:
    """Undo `tune`: plain layers run their own forward again, and sparse modules run plain torch."""
    refresh(model)
    for capture in captures(model):
        capture.detach()
    for module in model.modules():
        recipe.put(module, None)
        if patch := patch_of(module):
            patch.switch(None)
    for site in discovery.sites(model):
        for slot in site.operator.slots:
            slot.precision, slot.is_for_inference = None, False
            slot.set_bindings(())
    for tensor in filter(has_memory, (*model.parameters(), *model.buffers())):
        unmark(tensor)
