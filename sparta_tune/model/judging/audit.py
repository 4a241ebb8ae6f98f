"""Checking winners where they run. A kernel that is faster by itself may cost more than it saves."""

import contextlib
import functools
import time
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor, nn

from sparta_tune.model.binding.survey import Survey, Task
from sparta_tune.model.binding.winners import Outcomes, bind, unbind, with_kernels
from sparta_tune.model.judging.accuracy import relative_error
from sparta_tune.model.judging.baseline import Baseline, without_kernels
from sparta_tune.model.layers import pruning_tools
from sparta_tune.model.layers.discovery import Site
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.recording import recording
from sparta_tune.torch_internals import leaves
from sparta_tune.tuning.timing import race

_MODULE_SECONDS, _MODEL_SECONDS = 0.04, 1.0
_PAYS, _SLOWER = 0.98, 1.01
"""Times over dense: the most for a module's kernels to stay, and the least for a model to count as slower."""
_MOST_CALLS = 4
_SURE_SAVING_MS, _SURE_SHARE = 0.5, 0.3
"""What kernels must save, in a call and of all its dense products, to be sure to repay a fused path."""

Call = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(frozen=True)
class Measured:
    dense_ms: float
    tuned_ms: float
    error: float | None


def check_modules(survey: Survey, outcomes: Outcomes) -> None:
    """Time each module that pays a price for its kernels, with and without them, on its own inputs."""
    suspects = _suspects(survey, outcomes)
    calls = _calls(survey, list(suspects)) if suspects else {}
    verdicts: dict[Any, bool] = {}
    for module, (why, tasks) in suspects.items():
        slots = {task.slot for task in tasks}
        paying: set[Task] = set()
        operators = [site.operator for site in survey.sites if slots.intersection(site.operator.slots)]
        for sizes, (args, kwargs) in calls[module].items():
            run = functools.partial(module, *args, **kwargs)
            with survey.sample.isolated(), recording(operators, backward=False) as seen:
                run()
            used = [t for t in tasks if any(p.bucket == t.problem.bucket for p, _ in seen[t.slot])]
            alike = type(module), sizes, *(_kind(task, outcomes) for task in used)
            if used and alike not in verdicts:
                tuned, dense = (functools.partial(_seconds, survey, run, off) for off in ((), slots))
                with survey.sample.isolated():
                    bound, unbound = race([tuned, dense], _MODULE_SECONDS, 5, warms_up=True)
                verdicts[alike] = bound < _PAYS * unbound
            paying.update(used if used and verdicts[alike] else ())
        if calls[module]:
            # The price is the same at any number of rows, so what repays it goes on doing so with more.
            least = min((task.problem.rows for task in paying), default=None)
            losing = [task for task in tasks if least is None or task.problem.rows < least]
            unbind(outcomes, losing, f"not in the model: {why}")
            bind({task: _from_its_rows(outcomes[task], task) for task in tasks if task not in losing})


def check_model(survey: Survey, outcomes: Outcomes, seconds: float) -> Measured:
    """Time the whole model against dense. While it is slower, unbind the winners with the least lead."""
    baseline, sample, deadline = Baseline(survey), survey.sample, time.monotonic() + seconds
    compressed = {site.operator.slots[0] for site in survey.sites if _is_compressed(site)}
    tasks = [task for task in with_kernels(outcomes) if task.is_sampled and task.slot not in compressed]
    tasks.sort(key=lambda task: _lead(task, outcomes))
    steps = [part for part in (tasks[: len(tasks) // 2], tasks[len(tasks) // 2 :]) if part]
    outputs: list[Tensor] = []

    def tuned_time() -> float:
        taken = sample.time()
        outputs[:] = sample.outputs
        return taken

    while True:
        for _ in range(2):  # a loss gets a second look
            tuned, dense = race(
                [tuned_time, baseline.time], _MODEL_SECONDS, 5, warms_up=True, deadline=deadline
            )
            if stands := tuned <= _SLOWER * dense or not steps or time.monotonic() > deadline:
                break
        if stands:
            return Measured(
                dense * 1e3, tuned * 1e3, relative_error(outputs, baseline.outputs(), survey.skip_padding)
            )
        unbind(outcomes, steps.pop(0), f"the whole model took {tuned / dense:.2f}x as long with it")


def _suspects(survey: Survey, outcomes: Outcomes) -> dict[nn.Module, tuple[str, list[Task]]]:
    sites = {slot: site for site in survey.sites if not _is_compressed(site) for slot in site.operator.slots}
    fused: dict[nn.Module, nn.Module] = {}
    for parent in survey.model.modules():
        if isinstance(parent, nn.TransformerEncoderLayer | nn.MultiheadAttention):
            for module in parent.modules():
                fused.setdefault(module, parent)
    groups: dict[nn.Module, list[Task]] = defaultdict(list)
    for task in with_kernels(outcomes):
        if (site := sites.get(task.slot)) and isinstance(site.operator, Layer):
            groups[fused.get(site.module, site.module)].append(task)
    found = {}
    for module, tasks in groups.items():
        why = next(filter(None, (_price(sites[task.slot]) for task in tasks)), "")
        if not why and module in fused and not _surely_repays(module, tasks, outcomes):
            why = f"it costs {type(module).__name__} its fused path"
        if why:
            found[module] = why, tasks
    return found


def _price(site: Site) -> str:
    """What the layer must do on each call before its kernel can run, if anything."""
    assert isinstance(site.operator, Layer)
    if pruning_tools.is_recomputed(site.module, site.attribute):
        return "its weight is computed on each call"
    rereads = site.operator.weight.watcher.rereads
    return "its weight is in memory that torch does not own, and is compared on each call" if rereads else ""


def _surely_repays(module: nn.Module, tasks: list[Task], outcomes: Outcomes) -> bool:
    fewest = min(task.problem.bucket for task in tasks)
    tasks = [task for task in tasks if task.problem.bucket == fewest]
    winners = [winner for task in tasks if (winner := outcomes[task].winner)]
    covered = sum(task.slot.mask.shape[0] * task.slot.mask.shape[1] for task in tasks)
    weights = sum(parameter.numel() for parameter in module.parameters() if parameter.dim() == 2)
    saved, dense = sum(w.dense_ms - w.tuned_ms for w in winners), sum(w.dense_ms for w in winners)
    return saved > _SURE_SAVING_MS and saved * covered > _SURE_SHARE * dense * weights


def _calls(survey: Survey, modules: list[nn.Module]) -> dict[nn.Module, dict[Any, Call]]:
    """A few of each module's calls in a run of the sample, by the sizes of their tensors."""
    calls: dict[nn.Module, dict[Any, Call]] = {module: {} for module in modules}

    def note(module: nn.Module, args: Any, kwargs: Any) -> None:
        sizes = tuple(leaf.numel() for leaf in leaves((args, kwargs)) if isinstance(leaf, Tensor))
        if len(calls[module]) < _MOST_CALLS:
            calls[module].setdefault(sizes, (args, kwargs))

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(note, prepend=True, with_kwargs=True))
        survey.sample.run()
    return calls


def _seconds(survey: Survey, run: Any, off: Any) -> float:
    with without_kernels(off):
        run()  # a slot chooses again after each change
        start = survey.sample.clock()
        run()
        return survey.sample.clock() - start


def _from_its_rows(outcome: Any, task: Task) -> Any:
    """The outcome with a profile that shows no lead below the task's bucket."""
    winner, least = outcome.winner, task.problem.bucket // 2
    if not least:
        return outcome
    above = [point for point in winner.profile if point[0] > least]
    above = above or [[task.problem.rows, winner.tuned_ms, winner.dense_ms]]
    return replace(outcome, winner=replace(winner, profile=[[least, 1.0, 1.0], *above]))


def _kind(task: Task, outcomes: Outcomes) -> tuple[Any, ...]:
    winner = outcomes[task].winner
    return task.slot.mask.shape, round(task.slot.mask.sparsity, 2), winner and winner.family


def _lead(task: Task, outcomes: Outcomes) -> float:
    winner = outcomes[task].winner
    return winner.dense_ms / winner.tuned_ms if winner else 1.0


def _is_compressed(site: Site) -> bool:
    """Such a layer has no dense weight to fall back on."""
    return isinstance(site.operator, Layer) and site.operator.compressed
