import math

import numpy as np
import pytest
import torch

from sparta_tune import sparsify
from sparta_tune.sparsifiers import selection
from sparta_tune.sparsify import Blocks, InputGroups, OutputGroups, Runs, checkerboard, topk

METHODS = [topk, sparsify.random, sparsify.from_zeros, checkerboard]
DTYPES = [torch.float8_e4m3fn, torch.float16, torch.bfloat16, torch.float32, torch.float64]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("tile", [5, selection.TILE_ENTRIES])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64, torch.int64])
def test_selection_equals_a_stable_sort(dtype, tile, monkeypatch):
    monkeypatch.setattr(selection, "TILE_ENTRIES", tile)
    for levels in (1, 3, 100):
        score = (torch.randint(levels, (2, 3, 17)) - 1).to(dtype)
        for dim in range(3):
            rank = score.argsort(dim=dim, descending=True, stable=True).argsort(dim)
            for k in range(score.shape[dim] + 1):
                assert torch.equal(selection.largest(score, k, dim), rank < k)


def test_worked_example():
    weight = torch.tensor([[1, 2], [0, -0.5]])
    assert topk(weight, 0.5).tolist() == [[True, True], [False, False]]
    assert topk(weight, 0.5, OutputGroups(2)).tolist() == [[False, True], [False, True]]
    assert topk(weight, 0.5, InputGroups(2)).tolist() == [[True, True], [False, False]]
    assert sparsify.from_zeros(weight * torch.tensor([-0.0, 1]), 7).tolist() == [[False, True]] * 2


@pytest.mark.parametrize("method", [topk, sparsify.random])
def test_counts_are_exact_despite_ties_and_binary_fractions(method):
    for percent in range(101):
        typed = percent / 100
        for sparsity in (typed, np.float32(typed), *(torch.tensor(typed, dtype=d) for d in DTYPES[1:])):
            assert method(torch.ones(10, 10), sparsity).sum() == 100 - percent
    assert method(torch.ones(7), 0.5).sum() == 3


@pytest.mark.parametrize("method", [topk, sparsify.random])
def test_groups_are_balanced(method):
    weight = torch.randn(12, 16) * torch.arange(1, 13)[:, None] * torch.arange(1, 17)
    assert method(weight, 0.75, OutputGroups(3)).view(3, -1).sum(1).tolist() == [16] * 3
    assert method(weight, 0.75, InputGroups(4)).view(12, 4, 4).sum((0, 2)).tolist() == [12] * 4
    assert method(weight, 0.5, Runs(4)).view(-1, 4).sum(1).tolist() == [2] * 48
    per_block = method(weight, 0.75, Blocks(3, 4)).view(4, 3, 4, 4).sum((1, 3))
    assert sorted(per_block.flatten().tolist()) == [0] * 12 + [12] * 4


def test_each_group_keeps_its_largest():
    weight = torch.randn(6, 8)
    by_columns = torch.cat([topk(half, 0.75) for half in weight.chunk(2, 1)], 1)
    assert torch.equal(topk(weight, 0.75, InputGroups(2)), by_columns)
    assert torch.equal(topk(weight.view(6, 2, 2, 2), 0.75, InputGroups(2)), by_columns.view(6, 2, 2, 2))
    # The block with the largest sum wins, not the one with the largest entry.
    assert topk(torch.tensor([[5.0, 0, -3, 3]]), 0.5, Blocks(1, 2)).tolist() == [[False, False, True, True]]


def test_block_sums_are_not_rounded_to_half_precision():
    weight = torch.ones(32, 64, dtype=torch.bfloat16)
    weight[0, -1] = 2
    assert topk(weight, 0.5, Blocks(32, 32))[:, 32:].all()


def test_a_users_shaper():
    def smallest_of_each_column(score):
        return -score.T, lambda mask: mask.T

    mask = topk(torch.tensor([[1.0, 4], [3, 2]]), 0.5, smallest_of_each_column)
    assert mask.tolist() == [[True, False], [False, True]]


def test_random_is_uniform_and_follows_the_seed():
    weight = torch.arange(4000.0).view(500, 8)
    torch.manual_seed(1)
    mask = sparsify.random(weight, 0.75, Runs(8))
    assert (mask.float().mean(0) - 0.25).abs().max() < 0.07
    assert not torch.equal(sparsify.random(weight, 0.75, Runs(8)), mask)
    torch.manual_seed(1)
    assert torch.equal(sparsify.random(weight, 0.75, Runs(8)), mask)


@pytest.mark.parametrize(
    ("sparsity", "picture"),
    [
        (0.5, ".#.#.#.# #.#.#.#. .#.#.#.# #.#.#.#."),
        (0.75, "...#...# #...#... .#...#.. ..#...#."),
        (0.7, "...#..#..# #..#..#... #..#...#.."),
        (0, "### ###"),
        (1, "... ..."),
        (1 - 1e-15, "....."),
    ],
)
def test_checkerboard_pictures(sparsity, picture):
    expected = torch.tensor([[place == "#" for place in row] for row in picture.split()])
    assert torch.equal(checkerboard(torch.empty(expected.shape), sparsity), expected)


@pytest.mark.parametrize("density", [0.05, 0.2, 0.37, 0.6, 0.9])
def test_checkerboard_follows_its_definition(density):
    rows, cols = 40, 6
    length = cols + math.ceil(cols / density + 1e-5) - 1
    strip = [math.floor((j + 1) * density + 1e-5) > math.floor(j * density + 1e-5) for j in range(length)]
    expected = [np.roll(strip, -r * math.floor(1 / density - 1e-5))[:cols].tolist() for r in range(rows)]
    sparsity = round(1 - density, 2)
    assert checkerboard(torch.empty(rows, 2, 3), sparsity).flatten(1).tolist() == expected
    assert checkerboard(torch.empty(cols), sparsity).tolist() == expected[0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("method", METHODS)
def test_any_dtype_and_strides_and_the_input_is_unchanged(method, dtype):
    weight = torch.nn.Parameter(torch.randn(16, 6).relu().to(dtype))
    before = weight.detach().double()
    torch.manual_seed(1)
    mask = method(weight[::2].T, 0.75, Runs(4))
    torch.manual_seed(1)
    assert mask.dtype == torch.bool
    assert torch.equal(mask, method(before[::2].T.contiguous(), 0.75, Runs(4)))
    assert torch.equal(weight.double(), before)


@pytest.mark.parametrize("method", METHODS)
def test_meta_and_empty_weights(method):
    huge = torch.empty(10**6, 10**6, device="meta")
    for weight, device in ((huge, None), (torch.ones(2, 3), "meta")):
        mask = method(weight, torch.tensor(0.5, device="meta"), device=device)
        assert (mask.device.type, mask.dtype, mask.shape) == ("meta", torch.bool, weight.shape)
    for shape in ((), (0, 3), (3, 0)):
        assert method(torch.ones(shape), 0.5).shape == shape


def test_make_init_method():
    assert [sparsify.make_init_method(method.__name__) for method in METHODS] == METHODS
    assert sparsify.make_init_method(topk) is topk
    for bad in ("largest", lambda weight, sparsity: weight, 3):
        with pytest.raises(ValueError, match="topk, random, from_zeros, checkerboard"):
            sparsify.make_init_method(bad)


@pytest.mark.parametrize("method", [topk, sparsify.random, checkerboard])
@pytest.mark.parametrize("sparsity", [-0.1, 90, math.nan, "0.5", torch.ones(2)])
def test_bad_sparsity(method, sparsity):
    with pytest.raises(ValueError, match=r"sparsity must be .*\[0, 1\], got"):
        method(torch.ones(4), sparsity)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: topk(w, 0.5, OutputGroups(3)), r"3 does not divide the 4 rows of shape \(4, 6\)"),
        (lambda w: topk(w, 0.5, InputGroups(4)), "4 does not divide the 6 columns"),
        (lambda w: topk(w, 0.5, Blocks(2, 4)), "4 does not divide the 6 columns"),
        (lambda w: topk(w, 0.5, Runs(4)), "4 does not divide the 6 columns"),
        (lambda w: Runs(0), "positive integer, got 0"),
        (lambda w: topk(w * math.nan, 0.5), "NaN in 24 of 24"),
        (lambda w: sparsify.from_zeros(w * math.nan, 0.5), "NaN"),
        (lambda w: topk(w.to("meta"), 0.5, device="cpu"), "meta device"),
        (lambda w: topk(w, 0.5, lambda s: (s.T, lambda m: m)), r"shape \(6, 4\), expected \(4, 6\)"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.ones(4, 6))
