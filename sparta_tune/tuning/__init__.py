"""Search strategies, the cost model and the measuring worker."""

from sparta_tune.tuning.cold import outgrows_cache
from sparta_tune.tuning.outcome import Outcome, Settings
from sparta_tune.tuning.strategies import ALGOS
from sparta_tune.tuning.tuner import Tuner

__all__ = ["ALGOS", "Outcome", "Settings", "Tuner", "outgrows_cache"]
