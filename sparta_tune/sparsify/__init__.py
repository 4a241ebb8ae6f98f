"""Ways to make a tensor sparse: mask initialisers, compressors and signal sparsity.

Nothing here changes its input, except `prune` and `recover`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from sparta_tune.sparsify.compressors import SCRSparse, STCSparse
from sparta_tune.sparsify.initialisers import checkerboard, from_zeros, make_init_method, random, topk
from sparta_tune.sparsify.shapers import Blocks, InputGroups, OutputGroups, Runs
from sparta_tune.sparsify.signals import SignalSparsity, random_sparse_mask
from sparta_tune.sparsify.transforms import Algo, dct, idct, inverse_transform, transform

if TYPE_CHECKING:
    from sparta_tune.calibration import Recovery, prune, recover

__all__ = [
    "Algo",
    "Blocks",
    "InputGroups",
    "OutputGroups",
    "Recovery",
    "Runs",
    "SCRSparse",
    "STCSparse",
    "SignalSparsity",
    "checkerboard",
    "dct",
    "from_zeros",
    "idct",
    "inverse_transform",
    "make_init_method",
    "prune",
    "random",
    "random_sparse_mask",
    "recover",
    "topk",
    "transform",
]


def __getattr__(name: str) -> Any:
    """What runs a model lives above `sparta_tune.model`, which imports this package."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("sparta_tune.calibration"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
