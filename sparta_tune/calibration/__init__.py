"""Pruning that runs the model on data. Users reach it as `sparsify.prune` and `sparsify.recover`."""

from sparta_tune.calibration.one_shot import prune
from sparta_tune.calibration.recovery import Recovery, recover

__all__ = ["Recovery", "prune", "recover"]
