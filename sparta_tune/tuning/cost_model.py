"""XGBoost's correction to the analytic estimate. Importing this imports XGBoost, so only the worker does.

The model predicts the logarithm of measured over estimated time, and is fitted to the recorded logs.
"""

import math
from collections.abc import Sequence
from fnmatch import fnmatch
from importlib import resources
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from sparta_tune.families import DENSE
from sparta_tune.store import Trial, read_trials

_ROUNDS = 60
_SETTINGS = {"eta": 0.2, "max_depth": 6, "min_child_weight": 8, "colsample_bytree": 0.6}


def shipped_logs(op: str = "*") -> list[Path]:
    folder = resources.files("sparta_tune.tuning_logs")
    return sorted(Path(str(file)) for file in folder.iterdir() if fnmatch(file.name, f"{op}-*.jsonl.gz"))


def features(trial: Trial) -> dict[str, float]:
    problem = trial.problem
    entries = max(1, math.prod(problem["shape"]))
    found = {
        f"family {problem['op']} {trial.family}": 1.0,
        f"dtype {problem['dtype']}": 1.0,
        f"target {problem['target']}": 1.0,
        f"precision {problem.get('precision')}": 1.0,
        "rows": problem["rows"],
        "height": entries / max(1, problem["shape"][-1]),
        "width": problem["shape"][-1],
        "density": problem["nnz"] / entries,
        "estimate": trial.estimate_ms,
        "intensity": trial.work["flops"] / max(1, trial.work["bytes"]),
        "estimate per product": trial.estimate_ms / max(1, problem["nnz"] * problem["rows"]) * 1e9,
        **trial.work,
    }
    for kind, settings in [("param", problem["params"]), ("knob", trial.config)]:
        for name, value in settings.items():
            found |= {f"{kind} {name} {value}": 1.0} if isinstance(value, str) else {f"{kind} {name}": value}
    return found


class _Trees:
    """Fitted to the differences within each problem: a machine's speed drifts between them."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.families = {trial.family for trial in trials}
        target = np.log([(trial.ms or math.nan) / trial.estimate_ms for trial in trials])
        rows = [features(trial) for trial in trials]
        self._columns = sorted({name for row in rows for name in row})
        _, problem = np.unique([str(trial.problem) for trial in trials], return_inverse=True)
        ms = np.array([trial.ms for trial in trials])
        best = np.full(problem.max() + 1, np.inf)
        np.minimum.at(best, problem, ms)
        weight = best[problem] / ms  # how slow a slow candidate is hardly matters

        def gradient(predicted: np.ndarray, data: Any) -> tuple[np.ndarray, np.ndarray]:
            error = predicted - target
            offset = np.bincount(problem, weight * error) / np.bincount(problem, weight)
            return weight * (error - offset[problem]), weight

        # One thread: XGBoost has its own OpenMP runtime, whose idle threads would spin under the next trial.
        settings = _SETTINGS | {"nthread": 1, "base_score": 0.0, "max_bin": 64, "tree_method": "hist"}
        data = xgboost.DMatrix(self._matrix(rows), target, nthread=1)
        self._booster = xgboost.train(settings, data, _ROUNDS, obj=gradient)

    def __call__(self, trials: Sequence[Trial]) -> np.ndarray:
        return np.asarray(self._booster.inplace_predict(self._matrix([features(t) for t in trials])))

    def _matrix(self, rows: list[dict[str, float]]) -> np.ndarray:
        return np.array([[row.get(name, 0.0) for name in self._columns] for row in rows], dtype=np.float32)


class CostModel:
    """Fitted to `recorded`, or else to the shipped logs, for each primitive when it is first asked about."""

    def __init__(self, recorded: Sequence[Trial] | None = None) -> None:
        self._recorded = recorded
        self._priors: dict[tuple[str, bool], _Trees | None] = {}

    def predict(self, candidates: Sequence[Trial]) -> list[float]:
        """Milliseconds, up to a common factor, for one problem's candidates."""
        expected = np.array([trial.estimate_ms for trial in candidates])
        prior = self._prior(candidates[0])
        if prior and (known := np.array([trial.family in prior.families for trial in candidates])).any():
            correction = prior(candidates)
            # An unknown family stands to the best known candidate as their estimates do.
            correction[~known] = correction[known][(np.log(expected) + correction)[known].argmin()]
            expected *= np.exp(correction)
        return list(map(float, expected))

    def unknown(self, candidates: Sequence[Trial]) -> set[str]:
        """The families among them that were never recorded."""
        prior = self._prior(candidates[0])
        return {trial.family for trial in candidates} - (prior.families if prior else set())

    def _prior(self, trial: Trial) -> _Trees | None:
        kind = _kind(trial)
        if kind not in self._priors:
            shipped = (each for path in shipped_logs(trial.problem["op"]) for each in read_trials(path))
            recorded = shipped if self._recorded is None else self._recorded
            known = [each for each in recorded if each.ms and each.family != DENSE and _kind(each) == kind]
            self._priors[kind] = _Trees(known) if known else None
        return self._priors[kind]


def _kind(trial: Trial) -> tuple[str, bool]:
    """A prior carries over between CPUs, and between GPUs, but not from one to the other."""
    return trial.problem["op"], "threads" in trial.problem
