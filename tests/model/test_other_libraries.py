"""Other libraries wrap `forward`, offload and quantise weights, and bring layers of their own."""

import functools
import warnings

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import prune

import sparta_tune
from tests.model.winners import close, mlp, pruned, run_sparse, tuned, with_twin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))


def by_accelerate(layer):
    hooks = pytest.importorskip("accelerate.hooks")
    hooks.add_hook_to_module(layer, hooks.AlignDevicesHook("cpu"))
    return lambda: hooks.remove_hook_from_module(layer)


def by_closure(layer):
    inner = layer.forward
    layer.forward = functools.wraps(inner)(lambda x: inner(x))
    return lambda: setattr(layer, "forward", inner)


def by_closure_then_deleting(layer):
    by_closure(layer)
    return lambda: delattr(layer, "forward")


@pytest.mark.parametrize("wrap", [by_accelerate, by_closure, by_closure_then_deleting])
@pytest.mark.parametrize("unwraps_after", range(4))
def test_set_mask_restore_and_tune_under_a_wrapper_that_goes_at_any_step(wrap, unwraps_after):
    layer, keep = nn.Linear(24, 40), torch.rand(40, 24) < 0.2
    before = set(vars(layer))
    tuned(layer, X, masks={"": keep})
    unwrap = wrap(layer)
    steps = [
        (lambda: layer.set_mask(~keep), ~keep, 0),
        (lambda: sparta_tune.restore(layer), 1, 0),
        (lambda: tuned(layer, X, masks={"": keep}), keep, 1),
        (lambda: sparta_tune.restore(layer), 1, 0),
    ]
    for index, (step, mask, kernels) in enumerate(steps):
        if index == unwraps_after:
            unwrap()
        step()
        close(run_sparse(layer, X, kernels=kernels), linear(X, layer.weight * mask, layer.bias))
    assert set(vars(layer)) == before


def test_a_layer_is_tuned_beneath_a_hook_that_came_first():
    model, twin = with_twin(mlp())
    unwrap = by_accelerate(model[0])
    tuned(model, X)
    close(run_sparse(model, X, kernels=2), twin(X))
    unwrap()
    close(run_sparse(model, X, kernels=2), twin(X))


@torch.no_grad()
def test_offloading_before_and_after_tuning():
    accelerate = pytest.importorskip("accelerate")
    model, twin = with_twin(mlp())
    keep = torch.rand(40, 24) < 0.5
    for is_tuned in (False, True):
        accelerate.cpu_offload(model, "cpu")
        report = tuned(model, X)
        assert ["offloaded" in layer.reason for layer in report.layers] == [not is_tuned] * 2
        close(run_sparse(model, X, kernels=2 * is_tuned), twin(X))
        if is_tuned:
            model[0].set_mask(keep)
            close(model[0](X), linear(X, twin[0].weight * keep, twin[0].bias))
            sparta_tune.restore(model)
            close(run_sparse(model, X, kernels=0), twin(X))
        accelerate.hooks.remove_hook_from_module(model, recurse=True)
        tuned(model, X)
        close(run_sparse(model, X, kernels=2), twin(X))


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 24, 24) * (torch.rand(3, 24, 24) < 0.2))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("qweight", torch.randint(1, 1000, (3, 24), dtype=torch.int32))


def quantised(layer):
    with warnings.catch_warnings(action="ignore"):
        return torch.ao.quantization.quantize_dynamic(nn.Sequential(layer))[0]


def with_weight(convert):
    layer = pruned(nn.Linear(24, 24))
    layer.weight = nn.Parameter(convert(layer.weight.detach()), requires_grad=False)
    return layer


def pruned_lstm():
    return prune.remove(prune.l1_unstructured(nn.LSTM(8, 8), "weight_hh_l0", 0.8), "weight_hh_l0")


UNSERVED = {
    "lstm": (pruned_lstm, "layer.weight_hh_l0", "LSTM"),
    "hooked": (lambda: prune.l1_unstructured(nn.GRU(8, 8), "weight_ih_l0", 0.8), "layer.weight_ih_l0", "GRU"),
    "experts": (Experts, "layer.up", "3-D weight of Experts"),
    "transposed": (lambda: prune.l1_unstructured(nn.ConvTranspose2d(4, 4, 3), "weight", 0.8), "layer", "4-D"),
    "quantised": (lambda: quantised(pruned(nn.Linear(24, 24))), "layer", "quantised"),
    "quantised lstm": (lambda: quantised(pruned_lstm()), "layer.weight_hh_l0", "quantised"),
    "int8": (lambda: with_weight(lambda w: (w * 500).to(torch.int8)), "layer", "int8"),
    "float8": (lambda: with_weight(lambda w: w.to(torch.float8_e4m3fn)), "layer", "float8"),
    "packed": (Packed, "layer.qweight", "packed"),
    "sparse": (lambda: with_weight(torch.Tensor.to_sparse), "layer", "sparse tensor"),
    "subclass": (
        lambda: with_weight(lambda w: w.as_subclass(type("Fancy", (torch.Tensor,), {}))),
        "layer",
        "Fancy",
    ),
}


@pytest.mark.parametrize("kind", UNSERVED)
def test_a_pruned_weight_with_no_kernel_is_listed_with_the_reason(kind):
    make, name, reason = UNSERVED[kind]
    report = sparta_tune.tune(nn.ModuleDict({"layer": make()}), lambda model: None)
    assert [(layer.name, reason in layer.reason) for layer in report.layers] == [(name, True)]
    assert "no pruned layer" not in str(report)


def test_dense_weights_and_an_embedding_tied_to_a_tuned_layer_are_not_listed():
    model = nn.Sequential(nn.Embedding(40, 24), nn.LayerNorm(24), pruned(nn.Linear(24, 40)), nn.LSTM(40, 8))
    model[0].weight = model[2].weight
    assert [layer.name for layer in tuned(model, torch.arange(8)).layers] == ["2"]
