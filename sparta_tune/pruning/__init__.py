"""Pruning a model, by its weights or on data. Users reach it as `sparsify.prune` and `sparsify.recover`."""

from sparta_tune.pruning.one_shot import prune
from sparta_tune.pruning.recovery import Recovery, recover

__all__ = ["Recovery", "prune", "recover"]
