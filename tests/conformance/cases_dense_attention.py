import torch

from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

NAMES = ("heads", "kv_heads", "dim", "value_dim", "queries", "keys", "masks", "additive", "causal")
CASES = [
    (3, 3, 32, 32, 12, 12, "none", False, False),
    (4, 2, 32, 32, 101, 101, "none", False, True),
    (2, 1, 32, 32, 7, 530, "keys", False, False),
    (2, 2, 32, 32, 50, 1, "pairs", False, False),
    (2, 2, 32, 32, 53, 290, "pairs", True, False),
    (2, 2, 21, 70, 1, 47, "keys", True, False),
    (1, 1, 21, 70, 300, 270, "none", False, True),
]


def problems(dtype):
    mask = Mask(torch.ones(1, 1, dtype=torch.bool))
    params = [tuple(zip(NAMES, case, strict=True)) for case in CASES]
    regular = [Problem("dense_attention", mask, dtype, 2, own) for own in params]
    return regular + [
        Problem("dense_attention", mask, dtype, 5, (*own, ("ragged", True))) for own in params[:6]
    ]
