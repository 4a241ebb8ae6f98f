"""A `BitmapMask` is the `Mask` of the same entries in all but its memory."""

import pickle
import tracemalloc

import numpy as np
import pytest
import torch

from sparta_tune.masks import BitmapMask, Mask
from sparta_tune.store import thumbnail


@pytest.mark.parametrize("shape", [(1, 1), (3, 64), (70, 65), (600, 1001), (0, 5), (4, 0)])
@pytest.mark.parametrize("density", [0, 0.4, 1])
def test_equals_the_mask_of_the_same_entries(shape, density):
    kept = torch.rand(shape, generator=torch.Generator().manual_seed(0)) < density
    plain, mask = Mask(kept), BitmapMask.from_nonzeros(kept)
    assert mask == plain and plain == mask and hash(mask) == hash(plain) and mask.digest == plain.digest
    assert torch.equal(mask.to_dense(), kept) and np.array_equal(mask.indices, plain.indices)
    assert (mask.T, mask.nnz, thumbnail(mask)) == (plain.T, kept.sum(), thumbnail(plain))
    assert np.array_equal(mask.bitmap, np.packbits(kept.numpy(), axis=1, bitorder="little"))
    for same in (BitmapMask.of(plain), pickle.loads(pickle.dumps(mask))):
        assert type(same) is BitmapMask and same == plain
    assert (mask == BitmapMask.full(shape)) == bool(kept.all())


def test_hashing_and_pickling_hold_no_index_for_each_entry():
    bits = np.random.default_rng(0).integers(0, 256, (4096, 512), np.uint8)
    tracemalloc.start()
    mask = BitmapMask(bits, (4096, 4096))
    assert pickle.loads(pickle.dumps(mask)) == mask and thumbnail(mask)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2 * mask.nnz
    assert len(pickle.dumps(BitmapMask.full((40_000, 4096)))) < 200


@pytest.mark.parametrize(
    ("bits", "shape", "message"),
    [
        (np.zeros((2, 2), np.uint8), (2, 8), r"expected uint8 of shape \(2, 1\)"),
        (np.zeros((2, 1), np.int8), (2, 8), "is int8"),
        (np.full((2, 1), 32, np.uint8), (2, 5), "beyond its 5 columns"),
        (np.zeros((2, 1), np.uint8), (1, 2, 8), "of a matrix"),
    ],
)
def test_refuses_what_is_no_bitmap(bits, shape, message):
    with pytest.raises(ValueError, match=message):
        BitmapMask(bits, shape)
