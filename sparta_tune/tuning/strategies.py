"""Search strategies. Each yields candidates in turn."""

import math
import random
from collections.abc import Collection, Iterator, Sequence

from sparta_tune.store import Trial

ALGOS = ("xgboost", "random", "grid")

_FAIR_CHANCE = 1.5
"""A family gets a trial if its best candidate is expected within this many times the best that is known."""
_HOPELESS = 1.3
"""Once the trials so far put a candidate at this many times the best, it is not worth one."""
_FAILURE = 1.5
"""A candidate that broke counts as this many times slower than expected."""
_FADE = 0.3
"""A trial's weight for a candidate falls by this for each knob that differs, or that is twice as large."""
_OTHER_FAMILY = 6
"""As far apart as so many knobs."""


def grid(candidates: Sequence[Trial]) -> Iterator[Trial]:
    """Every candidate, best estimate first, so that a grid that is cut short is still of use."""
    return iter(sorted(candidates, key=lambda trial: trial.estimate_ms))


def shuffled(candidates: Sequence[Trial], seed: object) -> Iterator[Trial]:
    return iter(random.Random(str(seed)).sample(list(candidates), len(candidates)))


def guided(
    candidates: Sequence[Trial],
    expected_ms: Sequence[float],
    done: Sequence[Trial],
    unknown: Collection[str] = (),
    least: float = math.inf,
) -> Iterator[Trial]:
    """The best of each family that may win, and then whichever candidate looks fastest.

    The caller appends each result to `done`, and a trial that belies `expected_ms` moves the candidates
    near it. The families in `unknown` get a trial whatever is expected of them. After `least` timed trials,
    the search ends once all that is left is hopeless.
    """
    expected = {trial.identity: ms for trial, ms in zip(candidates, expected_ms, strict=True)}
    left = sorted(candidates, key=lambda trial: expected[trial.identity])
    best = min((expected[trial.identity] for trial in left if trial.family not in unknown), default=0)
    for trial in left:
        hopeful = trial.family in unknown or expected[trial.identity] < _FAIR_CHANCE * best
        if hopeful and all(other.family != trial.family for other in done):
            yield trial
    while True:
        tried = {trial.identity: trial for trial in done if trial.identity in expected}
        left = [trial for trial in left if trial.identity not in tried]
        if not left:
            return
        timed = [(t, math.log(t.ms / expected[t.identity])) for t in tried.values() if t.ms]
        usual = max((error for _, error in timed), default=0)
        errors = timed + [(t, usual + math.log(_FAILURE)) for t in tried.values() if not t.ms]
        corrected = [expected[trial.identity] * math.exp(_error_near(trial, errors)) for trial in left]
        if len(timed) >= least and min(corrected) > _HOPELESS * min(t.ms or 0 for t, _ in timed):
            return
        yield left.pop(corrected.index(min(corrected)))


def _error_near(candidate: Trial, errors: Sequence[tuple[Trial, float]]) -> float:
    weights = [_FADE ** _distance(candidate, trial) for trial, _ in errors]
    return sum(w * error for w, (_, error) in zip(weights, errors, strict=True)) / (sum(weights) or 1)


def _distance(a: Trial, b: Trial) -> float:
    if a.family != b.family:
        return _OTHER_FAMILY
    pairs = [(a.config.get(knob), b.config.get(knob)) for knob in a.config | b.config]
    return sum(
        abs(math.log2(x / y)) if type(x) is type(y) is int and min(x, y) > 0 else x != y for x, y in pairs
    )
