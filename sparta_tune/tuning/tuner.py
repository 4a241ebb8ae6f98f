"""From a problem to its winner: out of the cache, or by a search that then goes into it."""

import contextlib
import functools
import math
import numbers
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from sparta_tune.backends import Device, Unavailable, open_device
from sparta_tune.families import DENSE, families
from sparta_tune.ops import Problem
from sparta_tune.store import Cache, Key, TrialLog, Winner, differences, winner_key
from sparta_tune.tuning.candidate import Built
from sparta_tune.tuning.history import History
from sparta_tune.tuning.search import Search
from sparta_tune.tuning.session import Session
from sparta_tune.tuning.strategies import ALGOS
from sparta_tune.tuning.worker import CandidateError, Worker, borrow

OUT_OF_TIME = "not tuned: the time budget ran out"


@dataclass(frozen=True)
class Settings:
    algo: str = "xgboost"
    max_trials: int | None = None
    """Per problem. None leaves it to the strategy."""
    time_budget: float | None = None
    """Seconds from the tuner's creation."""
    force: bool = False

    def __post_init__(self) -> None:
        if self.algo not in ALGOS:
            raise ValueError(f"unknown algo {self.algo!r}; expected one of {', '.join(map(repr, ALGOS))}")
        trials, budget = self.max_trials, self.time_budget
        if trials is not None and not (isinstance(trials, numbers.Integral) and trials >= 1):
            raise ValueError(f"max_trials must be a positive integer or None, not {trials!r}")
        if budget is not None and not (isinstance(budget, numbers.Real) and budget >= 0):
            raise ValueError(f"time_budget must be a number of seconds or None, not {budget!r}")


@dataclass(frozen=True)
class Outcome:
    winner: Winner | None = None
    binary: bytes | None = None
    cached: bool = False
    reason: str = ""
    """Why there is no winner."""
    unavailable: bool = False
    """Whether that is because this machine cannot run or compile the kernels."""
    kept: bool = True
    """False where dense won only because every candidate broke, which may not last and is not cached."""


class Tuner:
    """A context manager that owns the worker, which starts only if something must be compiled or measured."""

    def __init__(self, cache: Cache, settings: Settings, logs: Path | None = None) -> None:
        self.cache, self.settings = cache, settings
        self.log = TrialLog(logs or cache.logs, cache.cannot_write)
        self.trials = 0
        self.notes: list[str] = []
        """What the user should know about the searches as a whole."""
        budget = settings.time_budget
        self.deadline = None if budget is None or math.isinf(budget) else time.monotonic() + budget
        self._stack = contextlib.ExitStack()
        self._unbuildable: dict[str, Outcome] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def lookup(self, problem: Problem, device: torch.device) -> Outcome:
        """The cached winner, rebuilt and rechecked if its binary is out of date. Never searches."""
        try:
            opened = open_device(device)
            key = winner_key(problem, opened)
            winner = self.cache.winner(key)
            if winner is None:
                return Outcome(reason=self._nearest(key))
            if obstacle := winner.obstacle(opened):
                return Outcome(reason=f"the cached winner cannot run: {obstacle}")
            family = families(problem.op, device.type).get(winner.family)
            if family is None:
                return Outcome(reason=f"the cached winner's family, {winner.family}, no longer exists")
            binary = self.cache.binary(winner.binary) if winner.binary else None
            if winner.is_current(family, problem, opened) and (binary or not winner.binary):
                return Outcome(winner, binary, cached=True)
            if winner.config not in family.configs(replace(problem, rows=winner.rows), opened):
                return Outcome(reason=f"the cached winner's config is no longer one of {winner.family}'s")
            return self._unbuildable.get(repr(winner)) or self._rebuild(
                self._session(problem, opened), winner
            )
        except Unavailable as error:
            return Outcome(reason=str(error), unavailable=True)
        except TimeoutError:
            return Outcome(reason=OUT_OF_TIME)

    def finished(self, problem: Problem, device: torch.device) -> Outcome | None:
        """The cached winner, unless these settings call for a new search."""
        if self.settings.force:
            return None
        found = self.lookup(problem, device)
        return found if found.winner and (found.winner.complete or self.deadline is not None) else None

    def solve(
        self,
        problem: Problem,
        device: torch.device,
        name: str,
        *,
        share: float = 1.0,
        seeds: Sequence[Winner] = (),
        tick: Callable[[], None] = lambda: None,
    ) -> Outcome:
        """The cached winner, or a new one. A search gets `share` of the time left, and ticks each trial."""
        if found := self.finished(problem, device):
            return found
        if self.seconds_left <= 0:
            return Outcome(reason=OUT_OF_TIME)
        try:
            opened = open_device(device)
            opened.compiler()
            with self.cache.measuring(opened, None if self.deadline is None else self.seconds_left):
                if found := self.finished(problem, device):  # by the process that held the lock
                    return found
                until = None if self.deadline is None else time.monotonic() + share * self.seconds_left
                earlier = self.cache.winner(winner_key(problem, opened))
                if earlier and not earlier.complete:
                    seeds = [*seeds, earlier]
                search = Search(self._session(problem, opened), name, self.log, self._history)
                try:
                    winner, binary = search.run(
                        self.settings.algo, self.settings.max_trials, seeds, until, tick
                    )
                finally:
                    self.trials += search.trials
                    self.notes += [note for note in search.notes if note not in self.notes]
                if kept := bool(search.ranked or not search.trials):
                    self.cache.put_winner(winner)
                return Outcome(winner, binary, kept=kept)
        except Unavailable as error:
            return Outcome(reason=str(error), unavailable=True)
        except CandidateError as error:
            return Outcome(reason=f"not tuned: dense could not be measured ({error})")
        except TimeoutError:
            return Outcome(reason=OUT_OF_TIME)

    @functools.cached_property
    def _worker(self) -> Worker:
        return self._stack.enter_context(borrow())

    @functools.cached_property
    def _history(self) -> History:
        return History(self.log.folder)

    def _session(self, problem: Problem, device: Device) -> Session:
        session = Session(self._worker, self.cache, problem, device)
        session.deadline = self.deadline
        return session

    def _rebuild(self, session: Session, winner: Winner) -> Outcome:
        session.dense_ms = winner.dense_ms
        try:
            built = session.build(winner.family, winner.config)
            session.ask("trial", built, None)
            session.ask("profile", built, Built(DENSE, {}))
        except CandidateError as error:
            missed = Outcome(reason=f"the cached winner could not be rebuilt: {error}")
            return self._unbuildable.setdefault(repr(winner), missed)
        winner = session.with_kernel(winner)
        self.cache.put_winner(winner)
        return Outcome(winner, built.binary, cached=True)

    def _nearest(self, key: Key) -> str:
        others = (differences(key, other.key) for other in self.cache.winners(like=key))
        nearest = min(others, key=len, default=None)
        if nearest is None:
            return "the cache has no winner for this mask"
        return f"the cache's nearest winner differs: {', '.join(nearest)}"
