import itertools

import torch

from sparta_tune.masks import BitmapMask
from sparta_tune.ops import Problem
from sparta_tune.ops.bitmap import storage_params
from tests.conformance.harness import awkward_masks


def problems(dtype):
    rows = itertools.cycle([1, 17, 2, 67, 3, 7, 131])
    masks = [BitmapMask.of(mask) for mask in awkward_masks().values()]
    storages = [dtype, torch.int8]
    return [Problem("bitmap_spmm", m, dtype, next(rows), storage_params(s)) for s in storages for m in masks]
