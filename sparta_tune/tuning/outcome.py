"""What a tuner is asked for, and what it answers."""

import numbers
from dataclasses import dataclass

from sparta_tune.store import Winner
from sparta_tune.tuning.strategies import ALGOS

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

    @property
    def shares(self) -> bool:
        """Whether like masks share one search. A strategy or a number of trials is asked of each."""
        return self.algo == "xgboost" and self.max_trials is None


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
    borrowed: str = ""
    """Such as "tuned for 512 rows and 2 threads", where the winner is another's, as are its times."""
