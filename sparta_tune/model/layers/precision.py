"""Which layers may compute in which precision."""

import difflib
from collections.abc import Collection, Mapping
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from sparta_tune.backends import KINDS, Unavailable, open_device
from sparta_tune.families import Family, families
from sparta_tune.ops import PRECISIONS, Problem

Precision = str | Mapping[str, str | None] | None


class Precisions:
    """One precision for every layer, or a mapping from names and globs. A module's name covers its layers."""

    def __init__(self, precision: Precision) -> None:
        self._is_named = isinstance(precision, Mapping)
        self._by_pattern = dict(precision) if isinstance(precision, Mapping) else {"*": precision}
        for pattern, value in self._by_pattern.items():
            if not isinstance(pattern, str):
                raise TypeError(f"precision's keys must be layers' names or globs, not {pattern!r}")
            if value is not None and not (isinstance(value, str) and value in PRECISIONS):
                what = f"precision[{pattern!r}]" if self._is_named else "precision"
                raise ValueError(f"{what} is {value!r}, expected {', '.join(map(repr, PRECISIONS))} or None")

    def __bool__(self) -> bool:
        return any(self._by_pattern.values())

    def of(self, name: str) -> str | None:
        """By the layer's own name, or else by the longest pattern that matches it."""
        if name in self._by_pattern:
            return self._by_pattern[name]
        found = [pattern for pattern in self._by_pattern if _matches(pattern, name)]
        return (
            self._by_pattern[max(reversed(found), key=lambda p: len(p.replace("*", "")))] if found else None
        )

    def require_matches(self, names: Collection[str]) -> None:
        for pattern in self._by_pattern if self._is_named else ():
            if not any(_matches(pattern, name) for name in names):
                close = difflib.get_close_matches(pattern, names, n=1)
                hint = f"; did you mean {close[0]!r}?" if close else ""
                raise ValueError(
                    f"precision names {pattern!r}, which matches no layer that can be tuned{hint}"
                )


def _matches(pattern: str, name: str) -> bool:
    whole = name.partition("[")[0]  # the parts of a stacked weight end in [q], [k] and [v]
    return pattern in ("", name) or fnmatchcase(whole, pattern) or fnmatchcase(whole, f"{pattern}.*")


def lowered(problem: Problem, device: torch.device, precision: str | None) -> Problem:
    """`problem` at the lowest precision that `precision` allows, and that some family is written for."""
    asked = replace(problem, precision=precision)
    offered = {family.precision_for(problem) for family in _families(problem, device)} if precision else set()
    usable = [one for one in PRECISIONS if one in offered and asked.allows(one)]
    return replace(problem, precision=usable[-1] if usable else None)


def is_offered(problem: Problem, device: torch.device, precision: str) -> bool:
    """Whether any kernel computes this problem in `precision` on this very device."""
    if problem.dtype is getattr(torch, precision):
        return True
    try:
        opened = open_device(device)
    except Unavailable:
        return False
    asked = replace(problem, precision=precision)
    return any(
        family.precision_for(asked) == precision and list(family.configs(asked, opened))
        for family in _families(problem, device)
    )


def _families(problem: Problem, device: torch.device) -> Collection[Family]:
    serves = device.type in KINDS and problem.dtype is not torch.float64
    return families(problem.op, device.type).values() if serves else ()
