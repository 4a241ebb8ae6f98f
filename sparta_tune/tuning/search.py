"""The search for one problem's winner: dense, then trials, then a playoff."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from sparta_tune.families import DENSE
from sparta_tune.store import Trial, TrialLog, Winner, winner_key
from sparta_tune.tuning import playoff, strategies
from sparta_tune.tuning.candidate import Built
from sparta_tune.tuning.session import Session
from sparta_tune.tuning.worker import CandidateError

_FINALISTS = 3
_CLOSE = 1.12
"""A trial this many times slower than the best is no finalist."""
_NEW_PACER = 0.8
"""A faster pacer saves time, but each change passes its own error on to all later trials."""
_GRACE_SECONDS = 1.0
_KNOWN_TRIALS, _UNKNOWN_TRIALS, _RANDOM_TRIALS = 12, 20, 32
_MOST_FAILURES = 20
"""Broken candidates do not use up a search's own allowance of trials, up to this many."""
_DENSE = Built(DENSE, {})


class Search:
    def __init__(self, session: Session, candidates: Sequence[Trial], log: TrialLog) -> None:
        self.done: list[Trial] = []
        """Dense, and then every trial."""
        self._session, self._log = session, log
        self._dense = next(trial for trial in candidates if trial.family == DENSE)
        self._sparse = [trial for trial in candidates if trial.family != DENSE]
        self._pacer: Trial | None = None
        self._unscaled: dict[str, float] = {}

    @property
    def trials(self) -> int:
        return max(0, len(self.done) - 1)

    @property
    def ranked(self) -> list[Trial]:
        """The sparse trials that have a time, fastest first."""
        return sorted((trial for trial in self.done[1:] if trial.ms), key=lambda trial: trial.ms or 0)

    def run(
        self,
        algo: str,
        max_trials: int | None,
        seeds: Sequence[Winner],
        until: float | None,
        tick: Callable[[], None],
        fair: bool = False,
    ) -> tuple[Winner, bytes | None]:
        """Try `seeds`, then what `algo` proposes. After the time `until`, start no further trial.

        With `fair`, a guided search tries every family, whatever the cost model expects of it.
        """
        complete = True
        try:
            for candidate in self.proposals(algo, max_trials, seeds, fair):
                if until is not None and self.ranked and time.monotonic() > until:
                    complete = False
                    break
                self.measure(candidate)
                tick()
        except TimeoutError:
            if not self.ranked:
                raise
            complete = False
        if self._session.deadline is not None:
            self._session.deadline += _GRACE_SECONDS
        winner, binary = self._decide(effort=1 if complete else 0.4)
        return replace(winner, complete=complete), binary

    def proposals(
        self, algo: str, max_trials: int | None, seeds: Sequence[Winner], fair: bool
    ) -> Iterator[Trial]:
        """Measures dense, then yields what to `measure`, each in the light of the results before it."""
        (dense_ms,) = self._session.time("trial", _DENSE, None)
        self._session.dense_ms = dense_ms
        self._record(replace(self._dense, ms=_short(dense_ms)))
        known = [(seed.family, seed.config) for seed in seeds]
        first = [trial for trial in self._sparse if (trial.family, trial.config) in known]
        rest = [trial for trial in self._sparse if (trial.family, trial.config) not in known]
        if algo == "grid":
            order, usual = strategies.grid(rest), len(self._sparse)
        elif algo == "random":
            order, usual = strategies.shuffled(rest, self._dense.problem), _RANDOM_TRIALS
        else:
            expected, unknown = self._session.predict(self._sparse)
            unknown |= {trial.family for trial in self._sparse if fair}
            usual = _UNKNOWN_TRIALS if unknown else _KNOWN_TRIALS
            least = max_trials or usual // 2
            order = strategies.guided(self._sparse, expected, self.done, unknown, least)
        for candidate in itertools.islice(
            itertools.chain(first, order), max_trials or usual + _MOST_FAILURES
        ):
            yield candidate
            if max_trials is None and len(self.ranked) >= usual:
                return

    def measure(self, candidate: Trial) -> None:
        """Timed in turn with a pacer, and scaled by the pacer's first time, which takes out drift.

        The first to run has none: dense may take many times as long, and the playoff compares the two.
        """
        pacer = self._pacer
        try:
            times = self._session.time("trial", self.build(candidate), pacer and self.build(pacer))
        except CandidateError as error:
            self._record(replace(candidate, status=error.status, detail=str(error)))
            return
        ms = pacer.ms * times[0] / times[1] if pacer and pacer.ms else times[0]
        self._record(replace(candidate, ms=_short(ms)))
        self._unscaled[candidate.identity] = times[0]
        if pacer is None or times[0] < _NEW_PACER * times[1]:
            self._pacer = self.done[-1]

    def build(self, trial: Trial) -> Built:
        return self._session.build(trial.family, trial.config)

    def _record(self, trial: Trial) -> None:
        self.done.append(trial)
        self._log.add(trial)

    def _decide(self, effort: float) -> tuple[Winner, bytes | None]:
        """The finalists and dense, timed in turn. The best must also be right at other row counts."""
        session = self._session
        key, rows = winner_key(session.problem, session.device), session.problem.rows
        most = _FINALISTS
        while ranked := self.ranked:
            close = [t for t in ranked[:most] if (t.ms or 0) < _CLOSE * (ranked[0].ms or 0)]
            # One stall of a pacer makes a slow trial look fast, so the fastest by the clock runs too.
            fastest = min(ranked, key=lambda trial: self._unscaled[trial.identity])
            if most > 1 and fastest not in close:
                close.append(fastest)
            try:
                index, look = playoff.playoff(session, [*map(self.build, close)], effort)
            except CandidateError as error:
                if len(close) == 1:
                    self._reject(close[0], error)
                most = 1  # there is no telling which of several broke
                continue
            best, (tuned_ms, dense_ms) = close[index], look
            if not look.pays(self._session.problem):
                why = self._reason(playoff.why_dense(best.family, look))
                return Winner(key, DENSE, {}, rows, dense_ms, dense_ms, reason=why), None
            built = self.build(best)
            winner = Winner(key, best.family, best.config, rows, dense_ms, tuned_ms, reason=self._reason(""))
            try:
                return playoff.profiled(session, winner, built), built.binary
            except CandidateError as error:
                self._reject(best, error)
        ms = session.dense_ms or 0.0
        why = "no sparse kernel ran" if self._sparse else "no sparse kernel serves this problem"
        return Winner(key, DENSE, {}, rows, ms, ms, reason=self._reason(why)), None

    def _reject(self, trial: Trial, error: CandidateError) -> None:
        self.done.remove(trial)
        self._record(replace(trial, status=error.status, ms=None, detail=str(error)))

    def _reason(self, verdict: str) -> str:
        parts = [verdict] if verdict else []
        for status in ("wrong", "failed", "crashed", "hung"):
            if bad := [trial for trial in self.done if trial.status == status]:
                parts.append(f"rejected {len(bad)} as {status} ({bad[0].family}: {bad[0].detail})")
        return "; ".join(parts)


def _short(ms: float) -> float:
    return float(f"{ms:.4g}")
