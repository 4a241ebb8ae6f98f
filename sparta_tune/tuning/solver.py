"""The three ways to a new winner: a check of a like mask's, a challenge to an earlier one, or a search."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from sparta_tune.families import DENSE
from sparta_tune.ops import Problem, all_ops
from sparta_tune.store import Trial, TrialLog, Winner, thumbnail, winner_key
from sparta_tune.tuning.candidate import candidate, candidates
from sparta_tune.tuning.outcome import Outcome, Settings
from sparta_tune.tuning.playoff import Look
from sparta_tune.tuning.precedents import Precedents, carried_over, estimates, log_fields
from sparta_tune.tuning.search import Search
from sparta_tune.tuning.session import Session
from sparta_tune.tuning.worker import CandidateError

_CHALLENGES = 4
"""Trials for each family that an earlier winner never met."""
_CHECKED_ROWS = 131
"""Two of the tallest panels, and a ragged end."""


@dataclass(frozen=True)
class Request:
    session: Session
    name: str
    seeds: Sequence[Winner]
    until: float | None
    tick: Callable[[], None]
    holder: Outcome | None
    """An earlier winner that lacks nothing but to have met some families."""


def _rows_to_check(problem: Problem) -> int:
    """The kernel has passed at all the rows, and at others. What is new is the layout, which they all use."""
    return min(problem.rows, _CHECKED_ROWS) if all_ops()[problem.op].probe_rows else problem.rows


class Solver:
    def __init__(self, settings: Settings, log: TrialLog) -> None:
        self.trials = 0
        self.notes: list[str] = []
        self._settings, self._log = settings, log
        self._challenges = Precedents()

    def solve(self, request: Request) -> Outcome:
        session, holder = request.session, request.holder
        found = candidates(session.problem, session.device, request.name)
        outcome = (self._settings.shares and self._follow(request, found)) or self._search(request, found)
        assert outcome.winner
        met = {trial.family for trial in found} | (
            holder.winner.rivals if holder and holder.winner else set()
        )
        winner = replace(outcome.winner, met=sorted(met))
        if outcome.kept and holder:
            self._challenges.add(winner)
            winner = replace(winner, estimates={})
        elif outcome.kept:
            self._searches.add(winner)
        about = {"name": request.name, "problem": found[0].problem, "mask": thumbnail(session.problem.mask)}
        self._log.write("winner", about | log_fields(winner))
        return replace(outcome, winner=winner)

    @functools.cached_property
    def _searches(self) -> Precedents:
        return Precedents(None if self._settings.force else self._log.folder)

    def _follow(self, request: Request, found: list[Trial]) -> Outcome | None:
        """The winner for a mask of this kind, if there is one and it is right for this mask too."""
        session, holder = request.session, request.holder
        key = winner_key(session.problem, session.device)
        sources = [self._searches, self._challenges] if holder else [self._searches]
        precedent = next(filter(None, (each.find(key, found, session.cold) for each in sources)), None)
        if precedent is None:
            return None
        if holder and holder.winner and precedent.family in holder.winner.rivals:  # the challengers lost
            doubts = {"complete": precedent.complete, "disturbed": precedent.disturbed}
            return replace(holder, winner=replace(holder.winner, estimates={}, **doubts))  # type: ignore[arg-type]
        winner, binary = carried_over(precedent, key, found), None
        if winner.family != DENSE:
            if not Look(winner.tuned_ms, winner.dense_ms).pays(session.problem):
                return None
            session.dense_ms = winner.dense_ms
            try:
                built = session.build(winner.family, winner.config)
                session.ask("check", built, _rows_to_check(session.problem))
            except CandidateError:
                return None  # the search will meet the fault again, and report it
            self.trials += 1
            winner, binary = session.with_kernel(winner), built.binary
        for family, (config, ms) in {
            DENSE: ({}, winner.dense_ms),
            winner.family: (winner.config, winner.tuned_ms),
        }.items():
            trial = next(t for t in found if (t.family, t.config) == (family, config))
            self._log.add(replace(trial, ms=ms, detail="timed on a mask of the same kind"))
        return Outcome(winner, binary)

    def _search(self, request: Request, found: list[Trial]) -> Outcome:
        session, entrants, seeds = request.session, found, request.seeds
        algo, most = self._settings.algo, self._settings.max_trials
        if holder := request.holder and request.holder.winner:
            entrants = [t for t in found if t.family == DENSE or t.family not in holder.rivals]
            new = len({trial.family for trial in entrants}) - 1
            algo, seeds = "xgboost", [holder]
            most = max(new, min(most or _CHALLENGES * new, _CHALLENGES * new))
            if holder.family != DENSE:
                entrants.append(candidate(session.problem, session.device, request.name, holder))
                most += 1
        search = Search(session, entrants, self._log)
        try:
            winner, binary = search.run(algo, most, seeds, request.until, request.tick, fair=bool(holder))
        finally:
            self.trials += search.trials
            self.notes += [note for note in session.notes if note not in self.notes]
        winner = replace(winner, cold=session.cold, disturbed=session.disturbed)
        winner = replace(winner, estimates=estimates(found) if self._settings.shares else {})
        return Outcome(winner, binary, kept=bool(search.ranked or not search.trials))
