"""From a problem to its winner: out of the cache, or by a search that then goes into it."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Self

import torch

from sparta_tune.backends import Device, Unavailable, open_device
from sparta_tune.families import DENSE, Family, families
from sparta_tune.ops import Problem
from sparta_tune.store import Cache, Trial, TrialLog, Winner, winner_key
from sparta_tune.store.winner import ANY
from sparta_tune.tuning.busy import BUSY, Patience
from sparta_tune.tuning.candidate import Built, candidates, challengers
from sparta_tune.tuning.cold import feels_cold
from sparta_tune.tuning.nearest import lenders, loan, why_missed
from sparta_tune.tuning.outcome import OUT_OF_TIME as OUT_OF_TIME
from sparta_tune.tuning.outcome import Outcome, Settings
from sparta_tune.tuning.session import Session
from sparta_tune.tuning.solver import Request, Solver
from sparta_tune.tuning.worker import CandidateError, Worker, borrow

_RETIRED = {"compact"}
"""Families of earlier releases. Any other that is missing is a plug-in's, and its winners are left alone."""
_LEAST_SHARE = 0.1
"""Of the time left, for a search whose result the like layers after it will take over."""


def is_final(winner: Winner, problem: Problem, device: Device, cold: bool) -> bool:
    """Whether `tune` has no reason to measure again, given that the search was not cut short."""
    return _was_timed_well(winner, problem, device, cold) and not challengers(winner, problem, device)


def _was_timed_well(winner: Winner, problem: Problem, device: Device, cold: bool) -> bool:
    too_warm = cold and not winner.cold and feels_cold(problem, device.torch_device)
    return not (winner.disturbed or too_warm)


class Tuner:
    """A context manager that owns the worker, which starts only if something must be compiled or measured.

    With `instructions`, such as "avx2", it works as it would on a processor that has only those.
    """

    def __init__(
        self, cache: Cache, settings: Settings, logs: Path | None = None, instructions: str = ""
    ) -> None:
        self.cache, self.settings, self._instructions = cache, settings, instructions
        self._workers: dict[str, Worker] = {}
        self.log = TrialLog(logs or cache.logs, cache.cannot_write)
        self._solver = Solver(settings, self.log)
        self.notes = self._solver.notes
        """What the user should know about the searches as a whole."""
        budget = settings.time_budget
        self.deadline = None if budget is None or math.isinf(budget) else time.monotonic() + budget
        self._stack = contextlib.ExitStack()
        self._patience = Patience()
        self._unbuildable: dict[str, Outcome] = {}
        self._keys = functools.cache(lambda: [winner.key for winner in cache.winners()])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._stack.close()

    @property
    def trials(self) -> int:
        return self._solver.trials

    @property
    def seconds_left(self) -> float:
        return math.inf if self.deadline is None else self.deadline - time.monotonic()

    def lookup(self, problem: Problem, device: torch.device, *, nearest: bool = False) -> Outcome:
        """The cached winner, rebuilt and rechecked if its binary is out of date. Never searches.

        With `nearest`, one for other rows, threads, instructions or another model of the device will do: see
        `borrowed`. Where the processor can run none, it gets the cost model's choice.
        """
        found = self._cached(problem, device)
        if found and found.winner:
            return found
        try:
            opened = self.open(device)
        except Unavailable as error:
            return Outcome(reason=str(error), unavailable=True)
        key = winner_key(problem, opened)
        for winner in lenders(problem, key, opened, self.cache.winners(like=key)) if nearest else []:
            lent = self._borrow(winner, problem, opened)
            if lent.winner:
                return replace(lent, borrowed=loan(key, lent.winner))
            found = found or replace(lent, reason=f"there is one {loan(key, winner)}, but {lent.reason}")
        return found or Outcome(reason=why_missed(self.cache, key, self._keys, nearest))

    def finished(self, problem: Problem, device: torch.device, *, cold: bool = False) -> Outcome | None:
        """The cached winner, unless it or these settings call for new measurements."""
        found = None if self.settings.force else self._cached(problem, device)
        if not (found and found.winner and (found.winner.complete or self.deadline is not None)):
            return None
        return found if is_final(found.winner, problem, self.open(device), cold) else None

    def solve(
        self,
        problem: Problem,
        device: torch.device,
        name: str,
        *,
        share: float = 1.0,
        seeds: Sequence[Winner] = (),
        tick: Callable[[], None] = lambda: None,
        cold: bool = False,
    ) -> Outcome:
        """The cached winner, or a new one. A search gets `share` of the time left, and ticks each trial.

        With `cold`, weights are timed as they come from memory: see `outgrows_cache`. A cached winner that
        should be measured again, and cannot be, is returned as it is.
        """
        if found := self.finished(problem, device, cold=cold):
            return found
        try:
            if self.seconds_left <= 0:
                raise TimeoutError
            opened = self.open(device)
            opened.compiler()
            with self.cache.measuring(opened, None if self.deadline is None else self.seconds_left):
                if found := self.finished(problem, device, cold=cold):  # by the process that held the lock
                    return found
                share = max(share, _LEAST_SHARE * self.settings.shares)
                until = None if self.deadline is None else time.monotonic() + share * self.seconds_left
                session = self._session(problem, opened, cold)
                return self._measure(Request(session, name, seeds, until, tick, holder=None))
        except Unavailable as error:
            failure = Outcome(reason=str(error), unavailable=True)
        except CandidateError as error:
            failure = Outcome(reason=f"not tuned: dense could not be measured ({error})")
        except TimeoutError:
            failure = Outcome(reason=OUT_OF_TIME)
        earlier = None if self.settings.force else self._cached(problem, device)
        return self._noted(earlier) if earlier and earlier.winner else failure

    def _measure(self, request: Request) -> Outcome:
        problem, device = request.session.problem, request.session.device
        earlier = None if self.settings.force else self._cached(problem, device.torch_device)
        old = earlier.winner if earlier else None
        if old and old.complete and _was_timed_well(old, problem, device, request.session.cold):
            request = replace(request, holder=earlier)
            request.session.cold |= old.cold
        elif old:
            request = replace(request, seeds=[*request.seeds, old])
        outcome = self._noted(self._solver.solve(request))
        assert outcome.winner
        # A sound winner never gives way to a doubtful one.
        if earlier and old and old.is_sound and not (outcome.kept and outcome.winner.is_sound):
            return earlier
        if outcome.kept:
            self.cache.put_winner(outcome.winner)
        return outcome

    def _noted(self, outcome: Outcome) -> Outcome:
        if outcome.winner and outcome.winner.disturbed and BUSY not in self.notes:
            self.notes.append(BUSY)
        return outcome

    def open(self, device: torch.device) -> Device:
        opened = open_device(device)
        return opened.with_instructions(self._instructions) if self._instructions else opened

    def _session(self, problem: Problem, device: Device, cold: bool = False) -> Session:
        environment = self.open(device.torch_device).environment()
        if (key := repr(environment)) not in self._workers:
            self._workers[key] = self._stack.enter_context(borrow(environment))
        session = Session(self._workers[key], self.cache, problem, device, self._patience)
        session.deadline, session.cold = self.deadline, cold
        return session

    def _cached(self, problem: Problem, device: torch.device) -> Outcome | None:
        """What becomes of the problem's own winner, if it has one."""
        try:
            opened = self.open(device)
        except Unavailable:
            return None
        winner = self.cache.winner(winner_key(problem, opened))
        return self.ready(winner, problem, opened) if winner else None

    def _borrow(self, winner: Winner, problem: Problem, device: Device) -> Outcome:
        tuned = replace(problem, rows=winner.rows)
        lent = self.adapted(winner, tuned, device)
        if lent.winner:
            winner, device = lent.winner, lent.winner.view(device)
            family = families(problem.op, device.torch_device.type)[winner.family]
            if family.source(problem, winner.config, device) != family.source(tuned, winner.config, device):
                return Outcome(reason=f"its kernel is compiled for {winner.rows} rows")
        return lent

    def adapted(self, winner: Winner, problem: Problem, device: Device) -> Outcome:
        """As `ready`, but a CPU that cannot run the winner gets the cost model's choice."""
        if not (device.instructions and (obstacle := winner.obstacle(device))):
            return self.ready(winner, problem, device)
        found = self.estimated(winner, problem, device.torch_device)
        return found if found.winner else replace(found, reason=f"{obstacle}, and {found.reason}")

    def estimated(self, like: Winner, problem: Problem, device: torch.device) -> Outcome:
        """The kernel that the cost model would try first, with the times of `like`, which is another's.

        It is checked where it can run here, and else when it is first loaded.
        """
        opened = self.open(device)
        key = winner_key(problem, opened) | {"device": ANY}
        can_run, known = open_device(device).runs(opened), self.cache.winner(key)
        if known and can_run:
            return self.ready(known, problem, opened)
        try:
            opened.compiler()
            session = self._session(problem, opened)
            session.dense_ms = like.dense_ms
            best = _likeliest(session, [t for t in candidates(problem, opened) if t.family != DENSE])
            built = session.build(best.family, best.config)
            if can_run:
                session.ask("check", built, problem.rows)
        except (Unavailable, CandidateError) as error:
            return Outcome(reason=str(error), unavailable=isinstance(error, Unavailable))
        times = like.rows, like.dense_ms, like.tuned_ms
        winner = Winner(key, best.family, best.config, *times, profile=like.profile, checked=can_run)
        self.cache.put_winner(winner := session.with_kernel(winner))
        return Outcome(winner, built.binary)

    def ready(self, winner: Winner, problem: Problem, device: Device) -> Outcome:
        """`winner` with a binary that runs here, or its successor from an earlier release, or why neither."""
        if obstacle := winner.obstacle(device):
            return Outcome(reason=f"the winner cannot run: {obstacle}")
        family = families(problem.op, device.torch_device.type).get(winner.family)
        if family is None and winner.family not in _RETIRED:
            return Outcome(reason=f"the winner's family, {winner.family}, no longer exists")
        if winner.family == DENSE:
            return Outcome(winner, cached=True)
        if family and (faster := self._with_more_features(winner, family, problem, device)):
            return faster
        binary, device = self.cache.binary(winner.binary) if winner.binary else None, winner.view(device)
        current = family and winner.is_current(family, problem, device)
        is_whole = current and (binary or not winner.binary)
        if is_whole and winner.checked:
            return Outcome(winner, binary, cached=True)
        try:
            if failure := self._unbuildable.get(repr(winner)):
                return failure
            return self._checked(self._session(problem, device), winner, binary if is_whole else None)
        except Unavailable as error:
            fault = "missing or damaged" if current else "from another release"
            return Outcome(reason=f"the winner's kernel is {fault}, and {error}", unavailable=True)
        except TimeoutError:
            return Outcome(reason=OUT_OF_TIME)

    def _with_more_features(
        self, winner: Winner, family: Family, problem: Problem, device: Device
    ) -> Outcome | None:
        """The same kernel compiled again, where this processor has an instruction that its own lacked."""
        has_more = winner.key["target"] == device.target and winner.view(device).features < device.features
        if has_more and not winner.is_current(family, problem, device):
            with contextlib.suppress(Unavailable, TimeoutError):
                found = self._checked(self._session(problem, device), winner, None)
                return found if found.winner else None
        return None

    def _checked(self, session: Session, old: Winner, binary: bytes | None) -> Outcome:
        """With no `binary`, it is built again."""
        session.dense_ms, winner = old.dense_ms, old
        try:
            if binary:
                built = Built(old.family, old.config, binary)
            else:
                session.device.compiler()
                winner = session.with_kernel(_successor(session, old))
                built = session.build(winner.family, winner.config)
            session.ask("check", built, session.problem.rows)
            session.ask("profile", built, Built(DENSE, {}))
        except CandidateError as error:
            what = "failed its first check" if binary else "could not be rebuilt"
            return self._unbuildable.setdefault(repr(old), Outcome(reason=f"the winner {what}: {error}"))
        winner = replace(winner, checked=True)
        # Another device's winner must stay one that runs there.
        if winner.key == winner_key(session.problem, session.device) or winner.features == old.features:
            self.cache.put_winner(winner)
        return Outcome(winner, built.binary, cached=True)


def _likeliest(session: Session, found: list[Trial]) -> Trial:
    if not found:
        raise CandidateError("failed", "no kernel serves its problem")
    expected = session.predict(found)[0]
    return found[expected.index(min(expected))]


def _successor(session: Session, winner: Winner) -> Winner:
    """The winner with its own config if that is still offered, and else with the cost model's choice.

    That is one of its own family's if there is any, and never of a lower precision. Its times stay, since
    nothing is measured.
    """
    problem = replace(session.problem, rows=winner.rows)
    family = families(problem.op, session.device.torch_device.type).get(winner.family)
    problem = replace(problem, precision=family.precision_for(problem) if family else None)
    found = [trial for trial in candidates(problem, session.device) if trial.family != DENSE]
    own = [trial for trial in found if trial.family == winner.family]
    best = _likeliest(session, [t for t in own if t.config.items() <= winner.config.items()] or own or found)
    return replace(winner, family=best.family, config=best.config, met=sorted(winner.rivals), estimates={})
