"""Compare search strategies on exhaustive logs, with no measuring: `python -m benchmarks.replay [LOG...]`.

The problems are dealt into folds. Each is searched with a cost model fitted to the other folds alone.
A search succeeds once it has tried a candidate within 5% of the best.
"""

import argparse
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from sparta_tune.store import Trial, read_trials
from sparta_tune.tuning import strategies
from sparta_tune.tuning.cost_model import CostModel, shipped_logs

TRIALS, WITHIN, SHARE = 12, 1.05, 0.9
_SHUFFLES = 50


def problems_in(paths: Iterable[Path]) -> list[list[Trial]]:
    found = defaultdict(list)
    for path in paths:
        for trial in read_trials(path):
            if trial.ms and trial.family != "dense":
                found[str(trial.problem)].append(trial)
    return list(found.values())


def _needed(order: Iterable[Trial], trials: Sequence[Trial]) -> int:
    good = WITHIN * min(trial.ms or math.inf for trial in trials)
    return next(count for count, trial in enumerate(order, 1) if (trial.ms or math.inf) <= good)


def _guided(model: CostModel | None, trials: Sequence[Trial]) -> Iterator[Trial]:
    """The strategy sees a time only after it has asked for that trial. With no model, it knows no more."""
    results = {trial.identity: trial for trial in trials}
    blind, done = [replace(trial, ms=None) for trial in trials], list[Trial]()
    expected, unknown = (model.predict(blind), model.unknown(blind)) if model else ([1.0] * len(blind), ())
    for candidate in strategies.guided(blind, expected, done, unknown):
        done.append(results[candidate.identity])
        yield done[-1]


def replay(problems: list[list[Trial]], folds: int = 5) -> dict[str, list[int]]:
    """By strategy, the trials needed on each problem that has more than `TRIALS` candidates."""
    needed = defaultdict(list)
    for fold in range(folds):
        model = CostModel([t for index, own in enumerate(problems) if index % folds != fold for t in own])
        for trials in (own for own in problems[fold::folds] if len(own) > TRIALS):
            needed["xgboost"].append(_needed(_guided(model, trials), trials))
            needed["analytic order"].append(_needed(strategies.grid(trials), trials))
            needed["guided by trials alone"].append(
                _needed(_guided(None, [*strategies.shuffled(trials, 0)]), trials)
            )
            needed["random"] += [_needed(strategies.shuffled(trials, s), trials) for s in range(_SHUFFLES)]
    return needed


def trials_for_most(counts: Sequence[int]) -> int:
    return int(np.quantile(counts, SHARE, method="inverted_cdf"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("logs", nargs="*", type=Path, help="default: those in tuning_logs/")
    needed = replay(problems_in(parser.parse_args().logs or shipped_logs()))
    print(f"{len(needed['xgboost'])} held-out problems with more than {TRIALS} candidates\n")
    print(
        f"| Strategy | Within 5% after {TRIALS} trials | Trials for {SHARE:.0%} of problems | Mean trials |"
    )
    print("| --- " * 4 + "|")
    for name, counts in needed.items():
        share = np.mean(np.array(counts) <= TRIALS)
        print(f"| {name} | {share:.0%} | {trials_for_most(counts)} | {np.mean(counts):.1f} |")


if __name__ == "__main__":
    main()
