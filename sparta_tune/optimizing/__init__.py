"""From a dense model and some data to the fastest model that keeps its quality."""

from sparta_tune.optimizing.api import optimize
from sparta_tune.optimizing.report import Candidate, Kept, OptimizeReport

__all__ = ["Candidate", "Kept", "OptimizeReport", "optimize"]
