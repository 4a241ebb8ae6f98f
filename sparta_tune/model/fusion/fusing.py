"""`fuse=True`: capturing the tuned model, and getting a winner for each of its regions."""

import contextlib
import math
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace

from torch import nn

from sparta_tune.families import DENSE
from sparta_tune.graph import search
from sparta_tune.graph.capture import Capture, unfused
from sparta_tune.graph.region import Region
from sparta_tune.graph.towers.trimming import dead_columns
from sparta_tune.graph.trace import Scope
from sparta_tune.model.binding import winners
from sparta_tune.model.binding.survey import Survey, Task
from sparta_tune.model.binding.winners import Outcomes
from sparta_tune.model.fusion.preparing import Preparation
from sparta_tune.model.judging.accuracy import relative_error
from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.runtime.layer import Layer
from sparta_tune.runtime.marks import settle
from sparta_tune.runtime.tensors import has_memory
from sparta_tune.store import Cache
from sparta_tune.tuning import Tuner
from sparta_tune.tuning.timing import race

_SECONDS, _SLOWER = 0.3, 1.02
_ROUNDING = 100
"""How many times one region's tolerance the whole model's outputs may move, where no precision is lowered."""
UNFUSED_CALLS = "Calls run unfused in training, under autocast, or while an inner module has a hook."


@dataclass
class Fusion:
    outcomes: Outcomes = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    captures: list[Capture] = field(default_factory=list)
    regions: dict[Task, Region] = field(default_factory=dict)
    calls: dict[Task, search.Call] = field(default_factory=dict)

    def give_up(self, why: str) -> None:
        for capture in self.captures:
            capture.detach()
        self.captures = []
        for task, outcome in self.outcomes.items():
            if outcome.winner and outcome.winner.family != DENSE:
                self.outcomes[task] = replace(outcome, winner=None, binary=None, reason=why)
        self.notes.append(f"The model runs unfused: {why}.")


@contextlib.contextmanager
def fusing(survey: Survey, scope: Scope) -> Iterator[Fusion]:
    """Traces the sample. The block fills in the `outcomes` of the `calls`, and those are bound."""
    tuned = {site.module for site in survey.sites if isinstance(site.operator, Layer)}
    tuned |= set(filter(_has_dead_inputs, survey.model.modules()))
    roots = search.Roots(survey.model, tuned, survey.earlier_captures, not survey.backward, scope)
    fusion = Fusion()
    roots.tuning = preparation = Preparation(survey.sample, roots)
    try:
        with survey.sample.undisturbed():
            for module in roots.called_by(survey.sample.run) if survey.sample.is_function else [survey.model]:
                roots.attach(module)
            with search.recording() as calls:
                survey.sample.run()
            for call in calls:
                region = call.fused.region
                task = Task(region.name, region.slot, call.problem, call.device, 1)
                fusion.calls[task], fusion.regions[task] = call, region
            fusion.captures = roots.captures
            yield fusion
            for capture in fusion.captures:
                if _gains(capture):
                    preparation.prepare(capture)
                else:
                    capture.detach()
    except BaseException:
        for capture in roots.captures:
            capture.detach()
        raise
    settle()
    for capture in roots.captures:
        capture.tuning, capture.attempts = None, 0
    fusion.captures = [c for c in fusion.captures if vars(c.module).get("forward") is c]
    fusion.calls = {}
    fusion.notes += [
        f"{name or 'The model'} is not fused as a whole: {why}." for name, why in roots.failures.items()
    ]
    if fusion.captures:
        fusion.notes.append(UNFUSED_CALLS)
    elif not fusion.outcomes:
        fusion.notes.append(
            "Nothing was fused: no pattern matches around a tuned layer (on a GPU, only an activation does)."
        )


def _has_dead_inputs(module: nn.Module) -> bool:
    """A few dead heads leave a layer too dense to count as pruned."""
    weight = module._parameters.get("weight") if isinstance(module, nn.Linear) or is_conv1d(module) else None
    if weight is None or not has_memory(weight) or weight.dim() != 2 or not weight.numel():
        return False
    return dead_columns(weight.detach().T if is_conv1d(module) else weight.detach()) is not None


def _gains(capture: Capture) -> bool:
    is_smaller = any(tower.is_smaller for trace in capture.traces for tower in trace.towers)
    return is_smaller or any(region.slot.active for region in capture.regions.values())


def tune(survey: Survey, solve: Callable[[list[Task]], Outcomes], tuner: Tuner, max_error: float) -> Fusion:
    with fusing(survey, Scope(skip_padding=survey.skip_padding)) as fusion:
        fusion.outcomes = solve(list(fusion.calls))
        winners.bind(fusion.outcomes)
        _race(fusion, tuner.cache)
        if any(map(_gains, fusion.captures)) and _is_right(survey, fusion, max_error):
            _require_speed(survey, fusion, tuner.seconds_left)
    return fusion


class _Miss(Exception):
    pass


def load(
    survey: Survey,
    look_up: Callable[[list[Task]], Outcomes],
    is_cached: Callable[[Task], bool],
    max_error: float | None,
) -> Fusion:
    """With no `max_error`, the outputs are not judged.

    A cache of release 0.2.0 has winners for the regions of a graph with no towers.
    """
    usual = Scope(skip_padding=survey.skip_padding)
    for attempt, scope in enumerate([usual, Scope(has_towers=False), usual]):
        with contextlib.suppress(_Miss), fusing(survey, scope) as fusion:
            has_towers = any(trace.towers for capture in fusion.captures for trace in capture.traces)
            has_other_way = attempt == 1 or (
                attempt == 0 and has_towers and any(map(is_cached, survey.tasks))
            )
            if has_other_way and not all(map(is_cached, fusion.calls)):
                raise _Miss
            fusion.outcomes = look_up(list(fusion.calls))
            winners.bind(fusion.outcomes)
            if max_error is not None and any(map(_gains, fusion.captures)):
                _is_right(survey, fusion, max_error)
            break
    return fusion


def _race(fusion: Fusion, cache: Cache) -> None:
    """Like regions with like winners share a race. Its result replaces the winner, in the cache too."""
    examples = {call.kind: call.inputs for call in fusion.calls.values() if call.inputs}
    results: dict[Hashable, list[list[float]]] = {}
    for task in winners.with_kernels(fusion.outcomes):
        outcome, call = fusion.outcomes[task], fusion.calls[task]
        assert outcome.winner
        if search.UNFUSED not in outcome.winner.rivals:
            if (alike := (call.kind, outcome.winner.family)) not in results:
                results[alike] = search.profile(call, examples[call.kind], outcome.winner)
            winner = search.raced(outcome.winner, task.problem.rows, results[alike], task.slot.least_lead)
            fusion.outcomes[task] = replace(
                outcome, winner=winner, binary=outcome.binary if winner.binary else None
            )
            winners.bind({task: fusion.outcomes[task]})
            if outcome.kept:
                cache.put_winner(winner)


def _is_right(survey: Survey, fusion: Fusion, max_error: float) -> bool:
    """Gives up where the whole model is too far off. Running it also packs the weights."""
    bound = _ROUNDING * max((task.problem.tolerance for task in fusion.outcomes), default=math.inf)
    if survey.exact:
        expected, bound = survey.exact, max_error
    else:
        with unfused(survey.model):
            expected, bound = survey.sample.run(), min(bound, max_error)
    try:
        error = relative_error(survey.sample.run(), expected, survey.skip_padding) or 0.0
    except Exception as refusal:
        fusion.give_up(f"fused, it raised {type(refusal).__name__}")
        return False
    if error > bound:
        fusion.give_up(f"fused, its outputs were off by {error:.1e}")
    return error <= bound


def _require_speed(survey: Survey, fusion: Fusion, seconds: float) -> None:
    """Gives up where the whole model is slower. Timing it may take `seconds`."""
    sample, deadline = survey.sample, time.monotonic() + seconds

    def unfused_time() -> float:
        with unfused(survey.model):
            return sample.time()

    for look in range(2 * (seconds > 0)):  # a loss gets a second look
        fused, apart = race([sample.time, unfused_time], _SECONDS, 5, warms_up=True, deadline=deadline)
        if fused <= _SLOWER * apart:
            return
        if look:
            fusion.give_up(f"fused, it took {fused / apart:.2f}x as long")
