"""Ways to make a tensor sparse: mask initialisers, compressors and signal sparsity.

Nothing here changes its input, except `prune` and `recover`.
"""

from sparta_tune.pruning import Recovery, prune, recover
from sparta_tune.sparsifiers.compressors import SCRSparse, STCSparse
from sparta_tune.sparsifiers.initialisers import checkerboard, from_zeros, make_init_method, random, topk
from sparta_tune.sparsifiers.shapers import Blocks, InputGroups, OutputGroups, Runs
from sparta_tune.sparsifiers.signals import SignalSparsity, random_sparse_mask
from sparta_tune.sparsifiers.transforms import Algo, dct, idct, inverse_transform, transform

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
