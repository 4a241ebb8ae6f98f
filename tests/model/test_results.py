"""A tuned linear layer gives what masked dense gives, whatever it is called with and however it changes."""

import copy
import warnings

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import linear

import sparta_tune
from sparta_tune.backends.cpu import Cpu
from sparta_tune.store import Cache
from tests.model.winners import close, mlp, pruned, run_sparse, tuned, with_twin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))
SIZES = st.sampled_from([1, 17, 48, 53])
BOTH = pytest.mark.parametrize("family", ["unstructured", "dense"])


@settings(max_examples=15)
@given(
    SIZES, SIZES, st.sampled_from([0.0, 0.2, 1.0]), st.booleans(), st.sampled_from([None, "dense", "block"])
)
def test_any_size_and_mask_equals_masked_dense(ins, outs, density, has_bias, family):
    layer, keep = nn.Linear(ins, outs, has_bias), torch.rand(outs, ins) < density
    if density < 1 < outs:
        keep[[0, -1]] = False
    x = torch.randn(2, 3, ins, requires_grad=True)
    before = x.detach().clone()
    tuned(layer, x, masks={"": keep}, family=family)
    found, expected = layer(x), linear(x, layer.weight * keep, layer.bias)
    close(found, expected)
    with torch.no_grad():
        close(layer(x), expected)
    leaves, grad = [x, *layer.parameters()], torch.randn_like(found)
    close(torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, leaves, grad))
    assert torch.equal(x, before)


@pytest.mark.parametrize("grad", [False, True])
def test_strided_and_expanded_inputs(grad):
    model, twin = with_twin(mlp())
    tuned(model, X)
    wide = torch.randn(16, 49)
    inputs = [X.T.contiguous().T, wide[::2, 1::2], X[:1].expand(8, 24), X[:, :1].expand(8, 24)]
    with torch.set_grad_enabled(grad):
        for x in [*inputs, X.view(2, 4, 24).transpose(0, 1), wide.view(-1)[1:193].view(8, 24)] * 2:
            close(run_sparse(model, x, kernels=2), twin(x))


def test_other_row_counts_run_the_faster_side_and_never_compile_or_read(monkeypatch):
    model, twin = with_twin(mlp())
    tuned(model, torch.randn(16, 24))
    monkeypatch.delattr(Cpu, "compile")
    monkeypatch.delattr(Cache, "__init__")
    for shape, kernels in [((0,), 0), ((1,), 0), ((), 0), ((15,), 2), ((17,), 2), ((3, 100), 2), ((2, 0), 0)]:
        x = torch.randn(*shape, 24)
        close(run_sparse(model, x, kernels=kernels), twin(x))


@pytest.mark.parametrize("x", [X.T, X.double(), X.long(), X[0, 0], X[:, :12]], ids=range(5))
def test_inputs_that_dense_refuses_are_refused(x):
    model = mlp()
    tuned(model, X)
    with torch.no_grad():
        run_sparse(model, X)
        with pytest.raises(RuntimeError):
            model(x)


def test_a_weight_or_bias_of_another_shape_never_reaches_the_kernel():
    layer = pruned(nn.Linear(24, 40))
    tuned(layer, X)
    with torch.no_grad():
        run_sparse(layer, X)
        layer.bias = nn.Parameter(torch.randn(80)[::2])
        close(run_sparse(layer, X), X @ layer.weight.T + layer.bias)
        layer.bias = nn.Parameter(torch.ones(1))
        close(run_sparse(layer, X, kernels=0), X @ layer.weight.T + 1)
        layer.weight.data, layer.bias = layer.weight.data[:7], None
        close(run_sparse(layer, X, kernels=0), X @ layer.weight.T)
        layer.weight, layer.bias = nn.Parameter(torch.randn(5, 24)), None
        close(run_sparse(layer, X, kernels=0), X @ layer.weight.T)
    close(layer(X), X @ layer.weight.T)


def test_two_layers_of_one_shape_keep_their_own_masks_and_values():
    first = pruned(nn.Linear(24, 24))
    same_mask = copy.deepcopy(first)
    same_mask.weight.data *= -2
    model, twin = with_twin(nn.Sequential(first, pruned(nn.Linear(24, 24)), same_mask))
    tuned(model, X)
    close(run_sparse(model, X, kernels=3), twin(X))


EDITS = {
    "in place": lambda layer, new: layer.weight.copy_(new),
    "load": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False),
    "assign": lambda layer, new: layer.load_state_dict({"weight": new}, strict=False, assign=True),
    "new data": lambda layer, new: setattr(layer.weight, "data", new),
    "column-major": lambda layer, new: setattr(layer.weight, "data", new.T.contiguous().T),
    "new parameter": lambda layer, new: setattr(layer, "weight", nn.Parameter(new)),
    "all through data": lambda layer, new: layer.weight.data.copy_(new),
    "one row through data, refresh": lambda layer, new: (
        layer.weight.data[0].copy_(new[0]),
        sparta_tune.refresh(layer),
    ),
}


@BOTH
@pytest.mark.filterwarnings("ignore:.*outside its given mask")
@pytest.mark.parametrize("is_given", [False, True])
@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_the_next_call_uses_new_weights(edit, is_given, family):
    layer = pruned(nn.Linear(24, 40))
    keep = layer.weight != 0
    tuned(layer, X, masks={"": keep} if is_given else None, family=family)
    for _ in range(5):
        EDITS[edit](layer, torch.randn(40, 24) * (1 if is_given else keep))
        close(run_sparse(layer, X, kernels=family != "dense"), linear(X, layer.weight * keep, layer.bias))


def test_new_non_zeros_run_dense_and_warn_once():
    layer, other = pruned(nn.Linear(24, 40)), nn.Linear(24, 40)
    original = copy.deepcopy(layer.state_dict())
    tuned(layer, X)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            layer.load_state_dict(other.state_dict())
            close(run_sparse(layer, X, kernels=0), other(X))
    assert len(caught) == 1 and "non-zero weights where it was pruned" in str(caught[0].message)
    close(*(torch.autograd.grad(m(X).square().sum(), m.weight) for m in (layer, other)))
    layer.load_state_dict(original)
    run_sparse(layer, X, kernels=1)


def test_a_model_made_under_inference_mode_follows_loads():
    with torch.inference_mode():
        model = nn.Sequential(mlp(), nn.BatchNorm1d(17)).eval()
        tuned(model, X)
        model.load_state_dict({name: value * 2 for name, value in model.state_dict().items()})
        found = run_sparse(model, X, kernels=2)
        sparta_tune.restore(model)
        close(found, model(X))


def test_tuning_under_inference_mode_does_not_stop_training():
    model, twin = with_twin(mlp())
    with torch.inference_mode():
        tuned(model, X, backward=True)
        close(run_sparse(model, X), twin(X))
    run_sparse(model, X).sum().backward()
    twin(X).sum().backward()
    close(model[0].weight.grad, twin[0].weight.grad * (twin[0].weight != 0))


@BOTH
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_changing_dtype_gives_what_dense_gives(dtype, family):
    model, twin = with_twin(mlp())
    tuned(model, X, family=family)
    close(model.to(dtype)(X.to(dtype)), twin.to(dtype)(X.to(dtype)), 2e-2)
    close(run_sparse(model.float(), X, kernels=2 * (family != "dense")), twin.float()(X))


def test_moving_to_another_device():
    model = mlp()
    tuned(model, X, masks={"0": model[0].weight != 0})
    y = model.to("meta")(X.to("meta"))
    assert y.is_meta and y.shape == (8, 17)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@torch.no_grad()
def test_half_precision_models_get_kernels_that_sum_in_float32(dtype):
    layer, x = pruned(nn.Linear(4096, 16, dtype=dtype), 0.5), torch.rand(8, 4096).to(dtype)
    layer.weight.abs_()
    tuned(layer, x)
    exact = linear(x.double(), layer.weight.double(), layer.bias.double())
    torch.testing.assert_close(run_sparse(layer, x).double(), exact, rtol=torch.finfo(dtype).eps, atol=0)


@BOTH
@pytest.mark.parametrize("tuned_under_autocast", [False, True])
def test_autocast_gives_the_dtype_values_and_gradients_of_dense(tuned_under_autocast, family):
    model, twin = with_twin(mlp())
    with torch.autocast("cpu", enabled=tuned_under_autocast):
        tuned(model, X, family=family)
    with torch.autocast("cpu"):
        kernels = 2 * (tuned_under_autocast and family != "dense")
        found, expected = run_sparse(model, X, kernels=kernels), twin(X)
        with torch.no_grad():
            close(model(X), expected, 2e-2)
    close(found, expected, 2e-2)
    found.sum().backward()
    expected.sum().backward()
    close(model[0].weight.grad, twin[0].weight.grad * (twin[0].weight != 0), 3e-2)
