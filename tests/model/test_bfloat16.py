"""bfloat16 models on the kernels that use the CPU's bfloat16 instructions."""

import copy
import pickle

import pytest
import torch
from torch import nn

from sparta_tune import Mask
from sparta_tune.backends import open_device
from sparta_tune.nn import SparseAttention
from tests.model.winners import close, run_sparse, tuned, with_twin
from tests.store.test_features import offer

pytestmark = pytest.mark.skipif(
    "avx512_bf16" not in open_device("cpu").features, reason="the CPU lacks AVX512-BF16"
)
X = torch.randn(3, 11, 64, generator=torch.Generator().manual_seed(0)).bfloat16()


def half_dead():
    layer = nn.Linear(64, 100, dtype=torch.bfloat16)
    layer.weight.data[::2] = 0
    return with_twin(nn.Sequential(layer))


@pytest.mark.parametrize("family", ["block_bfloat16", "pairs_bfloat16", "dense_bfloat16"])
def test_a_layer_follows_its_weight_and_survives_copying(family, monkeypatch):
    monkeypatch.setattr(
        "sparta_tune.kernels.aten.bfloat16.DenseBfloat16.configs", lambda *_: [{}]
    )  # as with AMX
    model, twin = half_dead()
    assert tuned(model, X, family=family).layers[0].kernel == family
    with torch.no_grad():
        for own in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
            close(run_sparse(own, X), twin(X), 0.02)
        for own in (model, twin):
            own[0].weight.mul_(-2)
        close(run_sparse(model, X), twin(X), 0.02)


def test_a_pickle_runs_dense_on_a_cpu_without_the_instructions(monkeypatch):
    model, twin = half_dead()
    tuned(model, X, family="block_bfloat16")
    saved = pickle.dumps(model)
    offer(monkeypatch)
    with pytest.warns(UserWarning, match="avx512_bf16"):
        loaded = pickle.loads(saved)
    with torch.no_grad():
        close(run_sparse(loaded, X, kernels=0), twin(X), 0.02)


def test_attention_and_its_gradients():
    mask = Mask.sliding_window(100, 20)
    attention = SparseAttention(mask)
    inputs = [torch.randn(2, 3, 100, 32, dtype=torch.bfloat16, requires_grad=True) for _ in range(3)]
    assert tuned(attention, inputs, family="tiled_bfloat16").layers[0].kernel == "tiled_bfloat16"
    found = run_sparse(attention, *inputs)
    exact = nn.functional.scaled_dot_product_attention(*(t.double() for t in inputs), mask.to_dense())
    close(found.double(), exact, 0.02)
    grad = torch.randn_like(found)
    close(torch.autograd.grad(found, inputs, grad), torch.autograd.grad(exact, inputs, grad.double()), 0.03)
