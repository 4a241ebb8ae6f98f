"""Kernels for other instruction sets than the tuning machine's, so that one folder serves a fleet."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import torch

from sparta_tune.backends import Unavailable, open_device
from sparta_tune.backends.cpu.isa import named
from sparta_tune.families import DENSE
from sparta_tune.model.binding.progress import progress_bar
from sparta_tune.ops import Problem
from sparta_tune.store import Cache, Winner
from sparta_tune.tuning import Outcome, Settings, Tuner

Targets = Iterable[str] | str | None
DEFAULT = "SPARTA_TUNE_TARGETS"
_CPU = torch.device("cpu")


class Need(NamedTuple):
    name: str
    winner: Winner
    """This machine's own."""
    is_spare: bool = False
    """Whether it runs only where fusion does not, so that the cost model's choice will do."""


class Fleet:
    """`targets` are checked as it is made. They are in order, the widest first.

    With `is_costly`, each takes room of its own, and the default is the plainest of the usual ones.
    """

    def __init__(self, targets: Targets, cache: Cache, is_costly: bool = False) -> None:
        self._cache, self._is_asked = cache, targets is not None
        targets = os.environ.get(DEFAULT) if targets is None else targets
        names = targets.replace(",", " ").split() if isinstance(targets, str) else targets
        try:
            self._here = open_device(_CPU)
        except Unavailable:
            if self._is_asked and names:
                raise
            self.targets: list[str] = []
            return
        own = named(self._here.instructions)
        if names is None:
            usual = own.fleet[-1:] if is_costly else own.fleet
            names = [name for name in usual if self._here.runs(self._here.with_instructions(name))]
        sets = {isa.target: isa for isa in map(named, names) if isa.target != own.target}
        self.targets = sorted(sets, key=lambda name: (-sets[name].lanes, -len(sets[name].features)))

    def winners(
        self, needs: Mapping[Problem, Need], progress: bool | None = None, kernels_only: bool = False
    ) -> dict[str, dict[Problem, Outcome]]:
        """By target. With `kernels_only`, the cost model's choice takes the place of a dense winner."""
        found: dict[str, dict[Problem, Outcome]] = {}
        with progress_bar(progress if self.targets and needs else False, auto_refresh=False) as bar:
            line = bar.add_task("tuning", total=len(self.targets) * len(needs))
            for target in self.targets:
                found[target] = {}
                with Tuner(self._cache, Settings(), instructions=target) as tuner:
                    for problem, need in needs.items():
                        bar.update(line, description=f"tuning {need.name} for {target}", refresh=True)
                        if not self._is_served(problem, target):
                            outcome = self._winner(tuner, problem, need, kernels_only)
                            if not outcome.winner:
                                return self._failed(f"{need.name} has no kernel for {target}", outcome)
                            found[target][problem] = outcome
                        bar.advance(line)
        return found

    def _is_served(self, problem: Problem, target: str) -> bool:
        """Whether its features make no difference to the problem, and another has the same set."""
        isa, own = named(target), named(self._here.instructions)
        if problem.precision == "int8" or (problem.precision and isa.has("dot_pairs")):
            return False
        plainer = [one for one in map(named, self.targets) if one.features < isa.features]
        return any(one.name == isa.name for one in [*plainer, *[own] * (not own.has("dot_pairs"))])

    def _winner(self, tuner: Tuner, problem: Problem, need: Need, kernels_only: bool) -> Outcome:
        if self._here.runs(tuner.open(_CPU)) and not need.is_spare:
            outcome = tuner.solve(problem, _CPU, need.name)
            if not (kernels_only and outcome.winner and outcome.winner.family == DENSE):
                return outcome
        elif need.winner.family == DENSE:
            return Outcome(need.winner)
        return tuner.estimated(need.winner, problem, _CPU)

    def _failed(self, what: str, outcome: Outcome) -> dict[str, dict[Problem, Outcome]]:
        if self._is_asked:
            raise ValueError(f"{what}: {outcome.reason}")
        warnings.warn(f"only this machine's kernels are shipped, as {what}: {outcome.reason}", stacklevel=4)
        return {}
