"""Wanda and SparseGPT on one layer, against their definitions."""

import copy

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sparta_tune import sparsify
from sparta_tune.pruning import solvers
from tests.pruning.models import correlated

METHODS = ["wanda", "sparsegpt"]


def least_squares(weight, mask, x):
    best = torch.zeros_like(weight)
    for row, keep in enumerate(mask):
        best[row, keep] = torch.linalg.lstsq(x[:, keep], x @ weight[row, :, None]).solution[:, 0]
    return best


def error(layer, dense, x):
    return float((layer(x) - dense(x)).detach().double().square().sum())


def test_wanda_keeps_each_rows_largest_weights_times_input_norms():
    layer, x = nn.Linear(20, 6), correlated(50, 20)
    weight = layer.weight.detach().clone()
    mask = sparsify.prune(layer, 0.7, "wanda", calibration=x.split(16))[""]
    best = (weight.abs() * x.norm(dim=0)).topk(6).indices
    assert torch.equal(mask, torch.zeros_like(mask).scatter(1, best, True))
    assert torch.equal(layer.weight, weight * mask)


@pytest.mark.parametrize("width", [12, 300])
def test_the_update_is_the_least_squares_solution(width, monkeypatch):
    monkeypatch.setattr(solvers, "DAMPING", 1e-9)
    monkeypatch.setattr(solvers, "_REFIT_STEPS", 60)
    layer, x = nn.Linear(width, 5).double(), correlated(1000, width).double()
    weight = layer.weight.detach().clone()
    mask = sparsify.prune(layer, 0.5, "sparsegpt", calibration=x.split(300))[""]
    torch.testing.assert_close(layer.weight.detach(), least_squares(weight, mask, x), rtol=0, atol=1e-6)


def test_with_damping_the_error_is_near_that_of_least_squares():
    layer, x = nn.Linear(150, 8, bias=False), correlated(1000, 150)
    dense, best = copy.deepcopy(layer), copy.deepcopy(layer)
    mask = sparsify.prune(layer, 0.6, "sparsegpt", calibration=[x])[""]
    best.weight.data = least_squares(dense.weight.detach(), mask, x)
    assert error(best, dense, x) < error(layer, dense, x) < 1.03 * error(best, dense, x)


def test_the_sweep_refits_the_later_inputs_after_each_one_that_it_drops():
    x, weight = correlated(400, 140).double(), torch.randn(1, 3, 140).double()
    mask = torch.rand(weight.shape) < 0.5
    factor = solvers.inverse_factor((x.T @ x)[None])
    found, _ = solvers._sweep(weight, factor, weight != 0, lambda score: mask)
    expected = weight[0].clone()
    for column in range(140):
        lost = expected[:, column] * ~mask[0, :, column]
        expected[:, column] -= lost
        if column < 139:
            expected[:, column + 1 :] += lost[:, None] * (x[:, column + 1 :].pinverse() @ x[:, column])
    torch.testing.assert_close(found[0], expected)


@given(
    st.sampled_from(METHODS),
    st.sampled_from(
        [sparsify.Runs(4), sparsify.Blocks(1, 4), sparsify.Blocks(4, 3), sparsify.InputGroups(2)]
    ),
    st.sampled_from([0, 0.5, 0.75, 1]),
    st.sampled_from([12, 264]),
)
def test_the_mask_is_one_that_the_shaper_allows(method, shaper, sparsity, width):
    torch.manual_seed(0)
    layer = nn.Linear(width, 8)
    mask = sparsify.prune(layer, sparsity, method, shaper, calibration=[correlated(40, width)])[""]
    assert torch.equal(mask, sparsify.topk(mask.float(), sparsity, shaper))
    assert torch.equal(layer.weight != 0, mask)


@pytest.mark.parametrize("shaper", [None, sparsify.Runs(4), sparsify.Blocks(1, 4), sparsify.Blocks(4, 4)])
def test_sparsegpt_beats_wanda_which_beats_magnitude_on_other_data(shaper):
    dense, x = nn.Linear(64, 32), correlated(2000, 64)
    errors = []
    for method in ["sparsegpt", "wanda", "topk"]:
        layer = copy.deepcopy(dense)
        sparsify.prune(layer, 0.5, method, shaper, calibration=None if method == "topk" else [x[:1000]])
        errors.append(error(layer, dense, x[1000:]))
    assert errors == sorted(errors)


def test_dead_inputs_go_first_and_a_duplicate_takes_over_its_twins_weight():
    layer, x = nn.Linear(8, 1), torch.randn(200, 8)
    layer.weight.data = torch.tensor([[2.0, 1, 0.5, 1, 1, 1, 1, 1]])
    x[:, 0], x[:, 2] = 0, x[:, 1]
    dense = copy.deepcopy(layer)
    mask = sparsify.prune(layer, 0.25, "sparsegpt", calibration=[x])[""][0]
    assert not mask[0] and mask[1] != mask[2] and mask[3:].all()
    assert error(layer, dense, x) < 2e-3 * float(dense(x).detach().square().sum())


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("x", [torch.zeros(4, 8), torch.ones(1, 8), torch.full((3, 8), 1e-12)])
def test_inputs_that_say_next_to_nothing_work(method, x):
    layer = nn.Linear(8, 4)
    sparsify.prune(layer, 0.5, method, calibration=[x])
    assert layer.weight.count_nonzero() == 16 and layer.weight.abs().max() < 2


def test_zeros_from_before_stay_zero():
    layer = nn.Linear(16, 8)
    before = sparsify.prune(layer, 0.5, "random")[""]
    for sparsity in (0.25, 0.75):
        sparsify.prune(layer, sparsity, "sparsegpt", calibration=[correlated(50, 16)])
        assert not layer.weight[~before].any()
    assert layer.weight.count_nonzero() == 32


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_any_dtype_gives_nearly_what_float32_does(dtype):
    dense, x = nn.Linear(32, 16), 100 * correlated(300, 32)  # whose squares float16 cannot add up
    exact, layer = copy.deepcopy(dense), copy.deepcopy(dense).to(dtype)
    sparsify.prune(exact, 0.5, "sparsegpt", calibration=[x])
    sparsify.prune(layer, 0.5, "sparsegpt", calibration=[x.to(dtype)])
    assert layer.weight.dtype is dtype
    assert error(layer.float(), dense, x) == pytest.approx(error(exact, dense, x), rel=0.1)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("build", "shape"),
    [
        (lambda: nn.Conv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 2), dilation=(1, 2)), (9, 4, 8, 8)),
        (lambda: nn.Conv2d(4, 6, 2, padding="same", groups=2), (4, 12, 12)),
        (lambda: nn.Conv1d(4, 4, 3, padding=2, padding_mode="reflect", groups=4), (9, 4, 10)),
        (lambda: nn.Conv3d(2, 3, 2, padding="valid"), (4, 2, 4, 5, 3)),
    ],
)
def test_a_convolution_ends_where_its_errors_gradient_vanishes(build, shape, monkeypatch):
    monkeypatch.setattr(solvers, "DAMPING", 1e-9)
    monkeypatch.setattr(solvers, "_REFIT_STEPS", 30)
    monkeypatch.setattr("sparta_tune.pruning.inputs._CHUNK_ENTRIES", 600)
    conv, x = build().double(), torch.randn(shape).double().cumsum(-1)
    expected = conv(x).detach()
    mask = sparsify.prune(conv, 0.5, "sparsegpt", types=type(conv), calibration=[x])[""]
    (conv(x) - expected).square().mean().backward()
    assert mask.sum() == mask.numel() // 2
    assert conv.weight.grad[mask].abs().max() < 1e-6 < conv.weight.grad.abs().max()
