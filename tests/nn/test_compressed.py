"""Torch's own tools on a compressed layer give what they give on the dense one, or are refused."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, stack_module_state
from torch.nn.utils import prune
from torch.optim import swa_utils

import sparta_tune
from tests.model.winners import close, run_sparse, tuned

X = torch.randn(6, 200, generator=torch.Generator().manual_seed(1))
KINDS = {
    "csr": {"layout": "csr"},
    "bitmap": {"layout": "bitmap"},
    "int8": {"layout": "bitmap", "precision": "int8"},
}
each_kind = pytest.mark.parametrize("kind", KINDS)


def layer_of(kind, shift=0):
    """A compressed layer and its dense self. Every `shift` gives another pattern of the same size."""
    dense = nn.Linear(200, 24)
    dense.weight.data *= (torch.arange(200) + shift) % 4 == 0
    layer = sparta_tune.compress(copy.deepcopy(dense), **KINDS[kind])
    close(layer.to_linear().weight, dense.weight, 1e-3 if kind == "int8" else 0)
    return layer, copy.deepcopy(layer.to_linear())


def tensors_of(layer):
    return {name: t.detach() for name, t in (*layer.named_parameters(), *layer.named_buffers())}


@each_kind
@pytest.mark.parametrize("is_tuned", [False, True])
def test_functional_call_takes_other_values_of_the_same_pattern(kind, is_tuned):
    (layer, own), (other, dense) = layer_of(kind), layer_of(kind)
    if is_tuned:
        tuned(layer, X)
    x = X.clone().requires_grad_()
    found, expected = functional_call(layer, other.state_dict(), x), dense(x)
    close(found, expected)
    close(*(torch.autograd.grad(y.square().sum(), x) for y in (found, expected)))
    close(run_sparse(layer, X, kernels=is_tuned), own(X), 2e-2 if is_tuned else 2e-5)


@each_kind
@pytest.mark.parametrize("state_of", [nn.Module.state_dict, tensors_of])
def test_functional_call_refuses_another_pattern(kind, state_of):
    (layer, dense), (other, _) = layer_of(kind), layer_of(kind, shift=1)
    with pytest.raises(ValueError, match="another pattern"):
        functional_call(layer, state_of(other), X)
    close(layer(X), dense(X))


@pytest.mark.parametrize("kind", ["csr", "bitmap"])
def test_a_parameter_serves_only_its_own_pattern(kind):
    (layer, _), (same, dense), (other, _) = layer_of(kind), layer_of(kind), layer_of(kind, shift=1)
    layer.weight, layer.bias = same.weight, same.bias
    close(layer(X), dense(X))
    with pytest.raises(ValueError, match="the weight of one with another pattern"):
        functional_call(layer, dict(copy.deepcopy(other).named_parameters()), X)


@each_kind
def test_an_ensemble_needs_one_pattern_and_one_set_of_int8_values(kind):
    def run(*layers):
        return torch.vmap(lambda *state: functional_call(layers[0], state, X))(*stack_module_state(layers))

    (layer, dense), (same, other_dense) = layer_of(kind), layer_of(kind)
    with pytest.raises(ValueError, match="another pattern or other int8 values"):
        run(layer, same if kind == "int8" else layer_of(kind, shift=1)[0])
    if kind != "int8":
        close(run(layer, same), torch.stack([dense(X), other_dense(X)]))


@each_kind
@pytest.mark.parametrize("use_buffers", [False, True])
@pytest.mark.parametrize("decay", [None, 0.9, 0.9999])
def test_the_average_of_an_unchanged_layer_is_that_layer(kind, use_buffers, decay):
    layer, dense = layer_of(kind)
    rule = decay and swa_utils.get_ema_multi_avg_fn(decay)
    average = swa_utils.AveragedModel(layer, multi_avg_fn=rule, use_buffers=use_buffers)
    for _ in range(4):
        average.update_parameters(layer)
    close(average(X), dense(X))
    close(functional_call(layer, tensors_of(average.module), X), dense(X))


@each_kind
def test_tools_for_a_matrix_are_refused(kind):
    layer, dense = layer_of(kind)
    with pytest.raises(ValueError, match="prune the layer's to_linear"):
        prune.l1_unstructured(layer, "weight", 0.5)
    with pytest.raises(ValueError, match="prune the layer's to_linear"):
        prune.global_unstructured([(layer, "weight")], prune.L1Unstructured, amount=0.5)
    with pytest.raises((ValueError, KeyError), match="weight"):
        nn.utils.spectral_norm(layer)
    close(layer(X), dense(X))
    with pytest.raises(ValueError, match="weight"):
        nn.utils.parametrizations.spectral_norm(layer)(X)


@each_kind
def test_an_average_refuses_a_layer_that_has_loaded_another_pattern(kind):
    layer, _ = layer_of(kind)
    average = swa_utils.AveragedModel(layer).eval()
    layer.load_state_dict(layer_of(kind, shift=kind != "int8")[0].state_dict())
    average.update_parameters(layer)
    with pytest.raises(ValueError, match="another pattern or other int8 values"):
        average(X)


@each_kind
def test_export_and_gradients_of_a_functional_call(kind):
    layer, dense = layer_of(kind)
    close(torch.export.export(layer, (X,), strict=True).module()(X), dense(X))
    state = layer.state_dict()
    close(torch.func.grad(lambda x: functional_call(layer, state, x).sum())(X)[0], dense.weight.sum(0))


def test_loops_over_parameters_and_casts_spare_int8_values():
    layer, dense = layer_of("int8")
    before = copy.deepcopy(layer.state_dict())
    optimizer = torch.optim.AdamW(nn.Sequential(layer).requires_grad_().parameters(), weight_decay=0.5)
    layer(X).sum().backward()
    optimizer.step()
    after = layer.half().float().state_dict()
    assert {key for key in before if not torch.equal(before[key], after[key])} == {"bias"}
    close(layer(X) - layer.bias, dense(X) - dense.bias)


@each_kind
@pytest.mark.parametrize("assign", [False, True])
def test_a_tuned_layer_follows_a_load_also_after_the_meta_device(kind, assign):
    (layer, _), (other, dense) = layer_of(kind), layer_of(kind)
    tuned(layer, X)
    layer.load_state_dict(other.state_dict(), assign=assign)
    close(run_sparse(layer, X), dense(X), 2e-2)
    layer.to("meta").to_empty(device="cpu").load_state_dict(other.state_dict(), assign=assign)
    close(layer(X), dense(X), 2e-2)
