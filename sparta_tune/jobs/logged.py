"""What trial logs say of each search and of each whole model, in the shape that the page draws."""

import itertools
import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from sparta_tune.families import DENSE
from sparta_tune.store import Trial, digest, read_lines, read_trials

_BLOCK_KNOBS = ("members", "run", "vectors", "height", "width", "rows", "span", "entries")
"""Knobs that size a block, besides those with "block" or "tile" in their names."""
_LEAST_REPEATS = 3
_RUNNER_UP = re.compile(r"the best sparse kernel \((\w+), (\d+(?:\.\d+)?(?:e[+-]\d+)?) ms\)")
"""Where dense won, its reason has the loser's time in the playoff."""


@dataclass
class Searched:
    """One problem's search, as a log tells it. One that was killed or only recorded has no winner line."""

    name: str
    problem: dict[str, Any]
    trials: dict[str, Trial] = field(default_factory=dict)
    winner: dict[str, Any] | None = None
    repeats: list["Searched"] = field(default_factory=list)
    """The like layers that share its place on the page."""

    @property
    def like(self) -> str:
        """The digest of the mask whose search it took over, if it had none of its own."""
        return str((self.winner and self.winner.get("like")) or "")

    @property
    def place(self) -> str:
        """Equal for problems that differ in their masks alone."""
        rows = max(self.problem["rows"] - 1, 0).bit_length()
        return digest(self.problem | {"mask": None, "nnz": None, "rows": rows})

    @property
    def sparse(self) -> list[Trial]:
        """The trials but dense, scaled alike so that the finalist has its time in the playoff.

        A trial is short, and is timed against another trial. The playoff alone times against dense.
        """
        trials = [trial for trial in self.trials.values() if trial.family != DENSE]
        finalist, ms = self.finalist
        scale = ms / finalist.ms if finalist and finalist.ms else 1
        return [replace(t, ms=ms if t is finalist else t.ms and t.ms * scale) for t in trials]

    @property
    def finalist(self) -> tuple[Trial | None, float]:
        """The playoff's best sparse trial, and its time there."""
        won = self.verdict
        timed = sorted((t for t in self.trials.values() if t.ms), key=lambda trial: trial.ms or 0)
        if won["family"] != DENSE:
            same = (t for t in timed if (t.family, t.config) == (won["family"], won["config"]))
            return next(same, None), won["tuned_ms"]
        if (lost := _RUNNER_UP.search(str(won.get("reason")))) and 0 < float(lost[2]) < math.inf:
            return next((t for t in timed if t.family == lost[1]), None), float(lost[2])
        return None, 0

    @property
    def verdict(self) -> dict[str, Any]:
        if self.winner:
            return self.winner
        timed = [trial for trial in self.trials.values() if trial.ms]
        best = min(timed, key=lambda trial: trial.ms or 0)
        dense_ms = next((trial.ms for trial in timed if trial.family == DENSE), best.ms)
        why = "The log has no playoff for this search, so this is its fastest trial."
        return {
            "family": best.family,
            "config": best.config,
            "tuned_ms": best.ms,
            "dense_ms": dense_ms,
            "reason": why,
        }

    @property
    def speedup(self) -> float:
        return float(self.verdict["dense_ms"] / self.verdict["tuned_ms"])

    @property
    def sparsity(self) -> float:
        return float(1 - self.problem["nnz"] / max(1, math.prod(self.problem["shape"])))

    @property
    def blocks(self) -> list[tuple[str, str, float]]:
        """The best time for each family and block size: the finalist's, and then the fastest first."""
        finalist, ms = self.finalist
        best = {_block_size(finalist): ms} if finalist else {}
        for trial in sorted(self.sparse, key=lambda trial: trial.ms or 0):
            if trial.ms:
                best.setdefault(_block_size(trial), trial.ms)
        return [(*label, ms) for label, ms in best.items()]

    @property
    def progress(self) -> dict[str, Any] | None:
        """Each trial and the best so far, at fractions of a plot whose time axis is logarithmic."""
        trials = self.sparse
        times = [trial.ms for trial in trials if trial.ms]
        if not times:
            return None
        low, high = min(times), max(max(times), 1.25 * min(times))
        points = [
            (
                (index + 0.5) / len(trials),
                math.log(trial.ms / low, high / low) if trial.ms else 1.0,
                trial,
            )
            for index, trial in enumerate(trials)
        ]
        timed = [(x, y) for x, y, trial in points if trial.ms]
        best = zip((x for x, _ in timed), itertools.accumulate((y for _, y in timed), min), strict=True)
        return {"points": points, "best": list(best), "low": low, "high": high}


def read_logs(paths: Iterable[Path]) -> tuple[list[Searched], list[dict[str, Any]]]:
    """Every search, and every whole model's figures."""
    searches, models = [], []
    for path in paths:
        files = sorted([*path.glob("*.jsonl"), *path.glob("*.jsonl.gz")]) if path.is_dir() else [path]
        found = [search for file in files for search in _read(file)]
        if not found:
            raise ValueError(
                f"{path} holds no trial that this release can read: expected a log of tune or run"
            )
        searches += found
        models += [model for file in files for model in read_lines(file, "model") if _is_model(model)]
    return searches, models


def folded(searches: list[Searched]) -> list[Searched]:
    """One search for each kind of layer, with the others as its `repeats`.

    Layers are of a kind if one took over the other's winner, or if their names differ only in numbers and
    the same became of each.
    """
    searched = {(s.place, s.problem["mask"]): s for s in reversed(searches) if not s.like}
    kinds: dict[Any, list[Searched]] = defaultdict(list)
    followers: dict[int, list[Searched]] = defaultdict(list)
    for search in searches:
        first = searched.setdefault((search.place, search.like), search) if search.like else search
        if first is search:
            outcome = round(search.sparsity, 2), search.verdict["family"] == DENSE
            kinds[re.sub(r"\d+", "*", str(search.name)), search.place, outcome].append(search)
        else:
            followers[id(first)].append(search)
    groups = [
        group
        for kind in kinds.values()
        for group in ([kind] if len(kind) >= _LEAST_REPEATS else [[search] for search in kind])
    ]
    return [
        replace(group[0], repeats=[*group[1:], *(other for each in group for other in followers[id(each)])])
        for group in groups
    ]


def knobs(config: dict[str, Any]) -> str:
    return ", ".join(f"{knob} {value}" for knob, value in config.items())


def _block_size(trial: Trial) -> tuple[str, str]:
    sizes = {k: v for k, v in trial.config.items() if k in _BLOCK_KNOBS or "block" in k or "tile" in k}
    return trial.family, knobs(sizes or trial.config)


def _read(path: Path) -> list[Searched]:
    found: dict[str, Searched] = {}
    for trial in read_trials(path):
        search = found.setdefault(digest([trial.name, trial.problem]), Searched(trial.name, trial.problem))
        search.trials[trial.identity] = trial  # a later line overrules: a finalist may yet be rejected
    for winner in read_lines(path, "winner"):
        times = [winner.get("tuned_ms"), winner.get("dense_ms")]
        sound = isinstance(winner.get("config"), dict) and all(isinstance(t, float) and t > 0 for t in times)
        sound = sound and isinstance(winner.get("family"), str)
        if not _is_picture(winner.get("mask")):
            winner["mask"] = None
        if sound and (key := digest([winner.get("name"), winner.get("problem")])) in found:
            found[key].winner = winner
    return [search for search in found.values() if any(trial.ms for trial in search.trials.values())]


def _is_picture(bands: Any) -> bool:
    return isinstance(bands, list) and all(isinstance(b, str) and re.fullmatch("[0-9a-f]+", b) for b in bands)


def _is_model(line: dict[str, Any]) -> bool:
    times, split = [line.get("dense_ms"), line.get("tuned_ms")], line.get("time_split")
    return (
        all(isinstance(ms, float) and 0 < ms < math.inf for ms in times)
        and isinstance(line.get("error", ""), float | None)
        and isinstance(split, dict)
        and all(isinstance(share, int | float) and 0 <= share <= 1 for share in split.values())
    )
