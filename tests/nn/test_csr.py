"""`CsrLinear` and `compress`."""

import copy

import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import prune

import sparta_tune
from sparta_tune.model.layers.discovery import sites
from sparta_tune.nn import CsrLinear
from tests.model.winners import close, mlp, pruned, run_sparse, tuned, with_twin

pytestmark = pytest.mark.filterwarnings("ignore:Sparse (CSR|CSC|BSR) tensor support")
X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))


def random_layer(density=0.2):
    return CsrLinear((torch.randn(40, 24) * (torch.rand(40, 24) < density)).to_sparse(), torch.randn(40))


def dense_result(layer, x=X):
    return linear(x, layer.sparse_weight().to_dense(), layer.bias)


@given(
    st.sampled_from([(1, 1), (17, 48), (53, 2)]),
    st.sampled_from([0.0, 0.2, 1.0]),
    st.sampled_from([(), (0,), (5,), (2, 3, 40)]),
    st.sampled_from([torch.sparse_coo, torch.sparse_csr, torch.sparse_csc]),
    st.booleans(),
)
def test_equals_masked_dense_with_gradients(shape, density, leading, layout, is_tuned):
    keep = torch.rand(shape) < density
    weight, bias = (torch.randn(shape) * keep).requires_grad_(), torch.randn(shape[0], requires_grad=True)
    layer = CsrLinear(weight.to_sparse(layout=layout), bias)
    x = torch.randn(*leading, shape[1], requires_grad=True)
    if is_tuned:
        tuned(layer, x, backward=True)
    found, expected = layer(x), linear(x, weight, bias)
    close(found, expected)
    grad = torch.randn_like(found)
    dx, dw, db = torch.autograd.grad(expected, [x, weight, bias], grad)
    close(torch.autograd.grad(found, [x, *layer.parameters()], grad), (dx, dw[keep], db), 1e-4)


def test_repeats_add_up_stored_zeros_stay_and_it_prints():
    entries = torch.sparse_coo_tensor([[1, 0, 1], [2, 1, 2]], [1.0, 0.0, 2.0], (2, 3), check_invariants=True)
    layer = CsrLinear(entries)
    assert layer.weight.tolist() == [0, 3] and [name for name, _ in layer.named_parameters()] == ["weight"]
    assert repr(layer) == "CsrLinear(in_features=3, out_features=2, nnz=2, bias=False)"


@pytest.mark.parametrize(
    ("weight", "bias", "message"),
    [
        (torch.eye(3), None, "to_sparse"),
        (torch.ones(2, 2, 2).to_sparse(), None, r"shape \(2, 2, 2\)"),
        (torch.eye(3).long().to_sparse(), None, "int64"),
        (torch.eye(3).to_sparse(), torch.ones(2), r"\(2,\), expected \(3,\)"),
        (torch.eye(3).to_sparse(), torch.ones(3).double(), "bias is torch.float64"),
        (torch.eye(3).to_sparse(), True, "dense tensor or None"),
    ],
)
def test_bad_arguments(weight, bias, message):
    with pytest.raises((TypeError, ValueError), match=message):
        CsrLinear(weight, bias)


def test_trains_with_small_optimizer_state_and_moves():
    layer = random_layer()
    tuned(layer, X, backward=True)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True)
    for _ in range(3):
        run_sparse(layer, X).square().sum().backward()
        optimizer.step()
        close(layer(X), dense_result(layer))
    assert optimizer.state[layer.weight]["exp_avg"].shape == (layer.nnz,)
    close(layer.double()(X.double()), dense_result(layer, X.double()), 1e-12)
    close(layer.bfloat16()(X.bfloat16()), dense_result(layer, X.bfloat16()), 3e-2)
    assert layer.to("meta")(X.bfloat16().to("meta")).shape == (8, 40)


def test_no_dense_copy_is_kept():
    layer = random_layer(0.5)
    close(layer(X.repeat(20, 1)), dense_result(layer, X.repeat(20, 1)))
    assert not layer.operator.weight._derived.packed and layer.operator.weight._derived.masked is None


@torch.no_grad()
def test_a_small_layer_that_dense_wins_builds_its_matrix_once_for_each_write(monkeypatch):
    layer = random_layer()
    tuned(layer, X, family="dense")
    monkeypatch.delattr("sparta_tune.runtime.weights.CsrWeight.linear")
    for _ in range(3):
        layer.weight.data[:5] *= 2
        close(run_sparse(layer, X[None], kernels=0), dense_result(layer, X[None]))


@pytest.mark.parametrize("assign", [False, True])
def test_loading_through_safetensors_may_change_the_pattern(assign):
    layer, other = random_layer(), random_layer(0.3)
    tuned(layer, X)
    weight, alive = layer.weight, layer(X).sum()
    alive.backward()
    layer.load_state_dict(safetensors.torch.load(safetensors.torch.save(other.state_dict())), assign=assign)
    assert layer.mask == other.mask and (assign or layer.weight is weight)
    layer(X).sum().backward()
    close(run_sparse(layer, X, kernels=0), dense_result(other))
    tuned(layer, X)
    layer.load_state_dict({**other.state_dict(), "weight": other.weight * 0})
    close(run_sparse(layer, X), other.bias.expand(8, 40))


DAMAGE = [
    ("crow_indices", lambda t: t[:-1], "40 offsets, expected 41"),
    ("crow_indices", lambda t: t.flip(0), "must rise from 0"),
    ("crow_indices", lambda t: t.index_fill(0, torch.tensor(3), 10**6), "must rise from 0"),
    ("col_indices", lambda t: t + 1, "beyond 0 to 23"),
    ("col_indices", lambda t: t - 1, "runs from -1"),
    ("col_indices", lambda t: t * 0, "no repeats"),
    ("col_indices", lambda t: t.float(), "expected int32 or int64"),
    ("col_indices", None, "lacks col_indices"),
    ("weight", lambda t: t[1:], "values, but the pattern has"),
    ("weight", lambda t: t[None], "1-D"),
    ("bias", lambda t: t[1:], r"bias has shape \(39,\)"),
    ("header", lambda t: t + torch.tensor([0, 0, 1]), r"shape \(40, 25\)"),
    ("header", lambda t: t + torch.tensor([1, 0, 0]), "format"),
]


@pytest.mark.parametrize(("key", "damage", "message"), DAMAGE, ids=[case[2] for case in DAMAGE])
def test_a_bad_checkpoint_is_named_and_changes_nothing(key, damage, message):
    layer, state = random_layer(), random_layer(0.3).state_dict()
    before = copy.deepcopy(layer.state_dict())
    part = state.pop(key)
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict(state | ({key: damage(part)} if damage else {}), strict=False)
    close(layer.state_dict(), before, 0)


def test_compress_keeps_winners_hooks_flags_and_given_masks():
    model, twin = with_twin(mlp().append(nn.Linear(17, 9)).eval())
    keep = torch.rand(9, 17) < 0.2
    twin[3].weight.data *= keep
    model[0].weight.requires_grad_(False)
    tuned(model, X, masks={"3": keep}, backward=True)
    handle = model[3].register_forward_hook(lambda module, args, y: -y)
    assert sparta_tune.compress(model) is model
    assert [type(model[i]) for i in (0, 2, 3)] == [CsrLinear] * 3 and not model[0].training
    assert [p.requires_grad for p in model[0].parameters()] == [False, True]
    close(run_sparse(model, X, kernels=3), -twin(X))
    assert sites(model)[1].operator.input_grad.active
    handle.remove()
    sparta_tune.restore(model)
    close(run_sparse(model, X, kernels=0), twin(X))


def test_compress_goes_by_size_and_skips_tied_and_read_weights():
    class Parent(nn.Module):
        def __init__(self):
            super().__init__()
            self.called, self.read, self.tied, self.tied_too = (pruned(nn.Linear(24, 24)) for _ in range(4))
            self.tied_too.weight, self.again = self.tied.weight, self.called
            self.half_pruned, self.zero = pruned(nn.Linear(24, 24), 0.4), pruned(nn.Linear(24, 24), 1)
            self.hooked = prune.l1_unstructured(nn.Linear(24, 24), "weight", 0.8)
            self.encoder = pruned(nn.TransformerEncoderLayer(24, 2, 24))
            self.inner = Looping()

        def forward(self, x):
            return self.inner(self.hooked(self.again(self.project(x))))

        def project(self, x):
            return x @ self.read.weight

    class Looping(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = pruned(nn.ModuleList([nn.Linear(24, 24)]))

        def forward(self, x):
            return sum(x @ layer.weight for layer in self.layers)

    model = Parent()
    expected = model(X)
    sparta_tune.compress(model)
    assert [name for name, m in model.named_modules() if isinstance(m, CsrLinear)] == ["called", "hooked"]
    assert model.again is model.called
    close(model(X), expected)


def test_a_compressed_checkpoint_is_small_and_loads_into_a_fresh_model():
    def build():
        return nn.Sequential(nn.Linear(256, 256), nn.Linear(256, 4))

    model, x = build(), torch.randn(3, 256)
    pruned(model[0], 0.9)
    dense = len(safetensors.torch.save(model.state_dict()))
    content = safetensors.torch.save(sparta_tune.compress(model).state_dict())
    assert len(content) <= 0.25 * dense
    state = safetensors.torch.load(content)
    fresh = sparta_tune.compress(build(), like=state)
    fresh.load_state_dict(state)
    close(fresh(x), model(x))
    with pytest.raises(ValueError, match=r"layer '0'.*expected \(4, 256\)"):
        sparta_tune.compress(nn.Sequential(nn.Linear(256, 4)), like=state)
    with pytest.raises(RuntimeError, match="saved before compress"):
        fresh.load_state_dict(build().state_dict())


@pytest.mark.parametrize("trainable", [False, True])
def test_compress_keeps_a_pruned_bias_frozen_or_trainable(trainable):
    layer, x = pruned(nn.Linear(24, 24), 0.9), torch.randn(3, 24)
    prune.l1_unstructured(layer, "bias", 0.5)
    compressed = sparta_tune.compress(layer.requires_grad_(trainable))
    assert isinstance(compressed, CsrLinear) and compressed.bias.requires_grad is trainable
    close(compressed(x), layer(x))
