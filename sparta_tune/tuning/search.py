"""The search for one problem's winner: dense, then trials, then a playoff."""

import importlib.util
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, replace

from sparta_tune.families import DENSE
from sparta_tune.store import Trial, TrialLog, Winner, thumbnail, winner_key
from sparta_tune.tuning import strategies
from sparta_tune.tuning.candidate import Built, candidates
from sparta_tune.tuning.history import History
from sparta_tune.tuning.session import Session
from sparta_tune.tuning.worker import CandidateError

_FINALISTS = 3
_CLOSE = 1.12
"""A trial this many times slower than the best is no finalist."""
_NOISE = 1.04
_CALL_OVERHEAD_MS = 0.008
"""The Python that a module spends on a sparse call beyond the timed plan, and not on a dense one."""
_NEW_PACER = 0.8
"""A faster pacer saves time, but each change passes its own error on to all later trials."""
_GRACE_SECONDS = 1.0
_FIRST_TRIALS, _LEAST_TRIALS, _RANDOM_TRIALS = 20, 3, 32
_MOST_FAILURES = 20
"""Broken candidates do not use up a search's own allowance of trials, up to this many."""
_DENSE = Built(DENSE, {})


class Search:
    def __init__(self, session: Session, name: str, log: TrialLog | None, history: History) -> None:
        self.done: list[Trial] = []
        """Dense, and then every trial."""
        self.notes: list[str] = []
        self._session, self._log, self._history = session, log, history
        found = candidates(session.problem, session.device, name)
        self._dense = next(trial for trial in found if trial.family == DENSE)
        self._sparse = [trial for trial in found if trial.family != DENSE]
        self._alike = history.alike(self._dense.problem)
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
    ) -> tuple[Winner, bytes | None]:
        """Try `seeds`, then what `algo` proposes. After the time `until`, start no further trial."""
        complete = True
        try:
            for candidate in self.proposals(algo, max_trials, seeds):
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
        # After many layers like this one, its finalists are known to be close.
        winner, binary = self._playoff(effort=1 if complete and self.trials > _LEAST_TRIALS else 0.4)
        winner = replace(winner, complete=complete)
        if self._log:
            about = {"name": self._dense.name, "problem": self._dense.problem}
            self._log.write(
                "winner", about | asdict(winner) | {"mask": thumbnail(self._session.problem.mask)}
            )
        return winner, binary

    def proposals(self, algo: str, max_trials: int | None, seeds: Sequence[Winner] = ()) -> Iterator[Trial]:
        """Measures dense, then yields what to `measure`, each in the light of the results before it."""
        (self._session.dense_ms,) = self._session.ask("trial", _DENSE, None)
        self._record(replace(self._dense, ms=_short(self._session.dense_ms)))
        known = [(seed.family, seed.config) for seed in seeds]
        first = [trial for trial in self._sparse if (trial.family, trial.config) in known]
        rest = [trial for trial in self._sparse if (trial.family, trial.config) not in known]
        if algo == "grid":
            order, usual = strategies.grid(rest), len(self._sparse)
        elif algo == "random":
            order, usual = strategies.shuffled(rest, self._dense.problem), _RANDOM_TRIALS
        elif expected := self._predict():
            # The more that layers like this one have taught, the fewer trials it needs.
            usual = max(_LEAST_TRIALS, _FIRST_TRIALS - len(self._alike) // 2)
            least = max_trials or max(_LEAST_TRIALS, usual // 2)
            order = strategies.guided(self._sparse, expected, self.done, self._alike, least)
        else:
            order, usual = strategies.grid(rest), _FIRST_TRIALS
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
            times = self._session.ask("trial", self.build(candidate), pacer and self.build(pacer))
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

    def _predict(self) -> list[float] | None:
        """The cost model's time for each candidate, or None where the analytic order must do."""
        if importlib.util.find_spec("xgboost") is None:
            self.notes = ["XGBoost is not installed, so candidates were tried in the analytic order"]
        elif len(self._sparse) > _LEAST_TRIALS:
            try:
                history = self._history.trials(self._dense.problem)
                return list(self._session.ask("predict", history, self._sparse, slow=True))
            except CandidateError as error:
                self.notes = [f"the cost model failed, so the analytic order was used: {error}"]
        return None

    def _record(self, trial: Trial) -> None:
        self.done.append(trial)
        self._history.add([trial])
        if self._log:
            self._log.add(trial)

    def _playoff(self, effort: float) -> tuple[Winner, bytes | None]:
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
                *times, dense_ms = session.ask("playoff", [*map(self.build, close), _DENSE], effort)
            except CandidateError as error:
                if len(close) == 1:
                    self._reject(close[0], error)
                most = 1  # there is no telling which of several broke
                continue
            tuned_ms, best = min(zip(times, close, strict=True), key=lambda pair: pair[0])
            if tuned_ms * _NOISE + _CALL_OVERHEAD_MS >= dense_ms:
                why = f"the best sparse kernel ({best.family}, {tuned_ms:.3g} ms) is not clearly faster"
                return Winner(key, DENSE, {}, rows, dense_ms, dense_ms, reason=self._reason(why)), None
            built = self.build(best)
            try:
                probes = session.ask("profile", built, _DENSE)
            except CandidateError as error:
                self._reject(best, error)
                continue
            points = {int(at): (own, dense) for at, own, dense in [*probes, [rows, tuned_ms, dense_ms]]}
            profile = [[at, own + _CALL_OVERHEAD_MS, dense] for at, (own, dense) in sorted(points.items())]
            winner = Winner(key, best.family, best.config, rows, dense_ms, tuned_ms, reason=self._reason(""))
            return replace(session.with_kernel(winner), profile=profile), built.binary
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
