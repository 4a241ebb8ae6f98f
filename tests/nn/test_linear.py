import copy

import pytest
import torch
from torch import nn
from torch.nn.functional import linear
from torch.nn.utils import prune

import sparta_tune
from sparta_tune.nn import SparseLinear
from tests.model.winners import close, pruned, run_sparse, tuned

SHAPES = {"weight_mask": (17, 24), "input_mask": (5, 24), "output_mask": (5, 17)}


def masked_dense(layer, x, kind, keep):
    if kind == "weight_mask":
        return linear(x, layer.weight * keep, layer.bias)
    return layer(x * keep) if kind == "input_mask" else layer(x) * keep


@pytest.mark.parametrize("is_tuned", [False, True])
@pytest.mark.parametrize("kind", SHAPES)
def test_each_mask_equals_masked_dense_with_gradients(kind, is_tuned):
    layer, keep = nn.Linear(24, 17), torch.rand(SHAPES[kind]) < 0.3
    sparse, x = SparseLinear(layer, **{kind: keep}), torch.randn(2, 5, 24, requires_grad=True)
    assert sparse.weight is layer.weight and list(sparse.state_dict()) == ["weight", "bias"]
    if is_tuned:
        tuned(sparse, x)
    for _ in range(2):
        found, expected = run_sparse(sparse, x, kernels=is_tuned), masked_dense(layer, x, kind, keep)
        close(found, expected)
        with torch.no_grad():
            close(copy.deepcopy(sparse)(x), expected)
        leaves, grad = [x, *layer.parameters()], torch.randn_like(found)
        close(torch.autograd.grad(found, leaves, grad), torch.autograd.grad(expected, leaves, grad))
        keep, is_tuned = ~keep, False
        sparse.set_mask(keep)


def test_with_no_mask_the_zeros_are_the_mask_unless_all_are_zero():
    layer = pruned(nn.Linear(24, 17))
    assert torch.equal(SparseLinear(layer).mask.to_dense(), layer.weight != 0)
    nn.init.zeros_(layer.weight)
    SparseLinear(layer)(torch.randn(3, 24)).sum().backward()
    assert layer.weight.grad.all()


def test_tune_reads_the_zeros_again():
    sparse, x = SparseLinear(nn.Linear(24, 17)), torch.randn(8, 24)
    for _ in range(2):
        sparse.load_state_dict(pruned(nn.Linear(24, 17)).state_dict())
        assert tuned(sparse, x).layers[0].sparsity > 0.7
        close(run_sparse(sparse, x), linear(x, sparse.weight, sparse.bias))


def test_a_layer_under_torch_prune_shares_its_original():
    layer, x = prune.l1_unstructured(nn.Linear(24, 17), "weight", 0.7), torch.randn(3, 24)
    sparse = SparseLinear(layer)
    assert sparse.weight is layer.weight_orig
    close(sparse(x), layer(x))


def test_tune_gives_it_a_mask_and_restore_unbinds_it():
    layer, keep, x = nn.Linear(24, 17), torch.rand(17, 24) < 0.2, torch.randn(8, 24)
    sparse, expected = SparseLinear(layer), masked_dense(layer, x, "weight_mask", keep)
    tuned(sparse, x, masks={"": keep})
    close(run_sparse(sparse, x), expected)
    sparta_tune.restore(sparse)
    close(run_sparse(sparse, x, kernels=0), expected)


@torch.no_grad()
def test_an_encoder_layers_fused_path_does_not_bypass_the_mask():
    encoder = nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).eval()
    twin, keep, x = copy.deepcopy(encoder), torch.rand(24, 16) < 0.2, torch.randn(2, 4, 16)
    encoder.linear1 = SparseLinear(encoder.linear1, weight_mask=keep)
    dense = copy.deepcopy(twin.state_dict())
    twin.linear1.weight *= keep
    close(encoder(x), twin(x))
    encoder.linear1 = SparseLinear(copy.deepcopy(twin.linear1), weight_mask=keep)
    with pytest.warns(UserWarning, match="outside its given mask"):
        encoder.load_state_dict(dense)
    close(encoder(x), twin(x))


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({"weight_mask": torch.ones(24, 17)}, r"\(24, 17\).*\(17, 24\)"),
        ({"input_mask": torch.ones(5, 17)}, "last axis must be 24"),
        ({"output_mask": torch.ones(5, 24)}, "last axis must be 17"),
        ({"input_mask": torch.ones(5, 24), "output_mask": torch.ones(5, 17)}, "one mask"),
    ],
)
def test_bad_masks(masks, message):
    with pytest.raises(ValueError, match=message):
        SparseLinear(nn.Linear(24, 17), **masks)


def test_bad_layers_and_inputs():
    with pytest.raises(TypeError, match="not ReLU"):
        SparseLinear(nn.ReLU())
    with pytest.raises(TypeError, match="Doubled has its own forward"):
        SparseLinear(type("Doubled", (nn.Linear,), {"forward": lambda self, x: 2 * x})(24, 24))
    with pytest.raises(ValueError, match=r"\(6, 24\) does not fit input_mask of shape \(5, 24\)"):
        SparseLinear(nn.Linear(24, 17), input_mask=torch.ones(5, 24))(torch.randn(6, 24))
