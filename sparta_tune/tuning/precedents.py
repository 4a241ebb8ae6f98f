"""Searches whose result serves other masks too, so that a model's like layers cost one search.

Two masks are of one kind if every family that could win expects the same time of both. That is what blocks,
dead rows, imbalance and density come to, for any primitive and with no list of them here.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from sparta_tune.families import DENSE
from sparta_tune.store import Key, Trial, Winner, digest, read_lines

_ALIKE = 1.1
_OUT_OF_REACH = 2.0
"""How much slower than the winner's a family's estimate is matters no more beyond this many times."""
_MOST_FILES = 20


def estimates(candidates: Iterable[Trial]) -> dict[str, float]:
    """Each family's best estimate, in milliseconds."""
    return {t.family: t.estimate_ms for t in sorted(candidates, key=lambda trial: -trial.estimate_ms)}


def log_fields(winner: Winner) -> dict[str, Any]:
    """A winner as `Precedents` reads it from a log."""
    return asdict(winner) | {"digest": digest(asdict(winner))}


class Precedents:
    """Winners by everything in their key but the mask, starting from the newest logs in `folder`."""

    def __init__(self, folder: Path | None = None) -> None:
        self._winners: dict[str, list[Winner]] = defaultdict(list)
        for path in sorted(folder.glob("*.jsonl") if folder else [])[-_MOST_FILES:]:
            with contextlib.suppress(OSError):  # a log that cannot be read only costs a search
                for line in read_lines(path, "winner"):
                    record = {field.name: line.get(field.name) for field in fields(Winner)}
                    if line.get("digest") == digest(record) and line["complete"] and not line["disturbed"]:
                        self.add(Winner(**record))  # type: ignore[arg-type]

    def add(self, winner: Winner) -> None:
        if winner.family in winner.estimates:
            self._winners[_place(winner.key)].append(winner)

    def find(self, key: Key, candidates: Sequence[Trial], cold: bool) -> Winner | None:
        """The latest winner for a mask of this kind, which met all these families and is among them."""
        own = estimates(candidates)
        alike = [
            winner
            for winner in self._winners[_place(key)]
            if winner.cold >= cold
            and own.keys() <= set(winner.met or ())
            and _are_alike(own, winner.estimates, _OUT_OF_REACH * winner.estimates[winner.family])
            and any((winner.family, winner.config) == (t.family, t.config) for t in candidates)
        ]
        calm = [winner for winner in alike if not winner.disturbed]
        # What disturbed one search may have passed, so the next layer tries again. No more do.
        return calm[-1] if calm else alike[-1] if len(alike) > 1 else None


def carried_over(precedent: Winner, key: Key, candidates: Sequence[Trial]) -> Winner:
    """`precedent` as the winner for another mask, with its kernel's times scaled by the work there is."""
    family = precedent.family
    scale = 1 if family == DENSE else estimates(candidates)[family] / precedent.estimates[family]
    return replace(
        precedent,
        key=key,
        tuned_ms=precedent.tuned_ms * scale,
        profile=[[rows, own * scale, dense] for rows, own, dense in precedent.profile],
        like=precedent.key["mask"],
        estimates={},
    )


def _place(key: Key) -> str:
    return digest(key | {"mask": None})


def _are_alike(a: dict[str, float], b: dict[str, float], ceiling: float) -> bool:
    pairs = ([min(ceiling, side.get(family, ceiling)) for side in (a, b)] for family in a | b)
    return all(max(pair) <= _ALIKE * min(pair) for pair in pairs)
