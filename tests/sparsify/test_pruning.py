import copy
import warnings

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.nn.utils import prune as torch_prune

from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.sparsify import Blocks, Runs, prune, topk


class Conv1D(nn.Module):
    """Stands in for Hugging Face's, which takes seconds to import."""

    __module__ = "transformers.pytorch_utils"

    def __init__(self, nf, nx):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(nx, nf))


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def test_is_conv1d():
    assert is_conv1d(Conv1D(2, 2))
    assert is_conv1d(type("Subclass", (Conv1D,), {})(2, 2))
    assert not is_conv1d(type("Conv1D", (nn.Module,), {})())
    assert not is_conv1d(nn.Conv1d(1, 1, 1))


def test_prunes_linear_weights_in_place_and_nothing_else():
    model = nn.Sequential(nn.Linear(10, 10), nn.LayerNorm(10), nn.Conv2d(2, 2, 3), nn.Linear(10, 5))
    before, weight = copy.deepcopy(model.state_dict()), model[0].weight
    version = weight._version
    masks = prune(model, 0.8)

    assert {name: int(mask.sum()) for name, mask in masks.items()} == {"0": 20, "3": 10}
    assert model[0].weight is weight
    assert weight._version > version  # How packed copies learn of the change.
    for key, value in model.state_dict().items():
        kept = topk(before[key], 0.8) if key in ("0.weight", "3.weight") else True
        assert torch.equal(value, before[key] * kept)


def test_a_bare_layer_made_in_inference_mode():
    with torch.inference_mode():
        layer = nn.Linear(4, 4)
    assert torch.equal(prune(layer, 0.5, "checkerboard")[""], layer.weight != 0)


def test_shapers_see_outputs_by_inputs():
    model = nn.ModuleList([Conv1D(8, 8), nn.Conv2d(4, 6, 3), nn.ConvTranspose2d(4, 6, 3)])
    original = [layer.weight.detach().clone() for layer in model]
    with pytest.warns(UserWarning, match="in Conv2d, ConvTranspose2d"):
        assert list(prune(copy.deepcopy(model), 0.5)) == ["0"]
    masks = prune(model, 0.5, score_shaper=Runs(4), types=[Conv1D, nn.Conv2d, nn.ConvTranspose2d])

    assert torch.equal(masks["0"].T, topk(original[0].T, 0.5, Runs(4)))
    assert torch.equal(masks["1"].flatten(1), topk(original[1].flatten(1), 0.5, Runs(4)))
    assert torch.equal(masks["2"].transpose(0, 1), topk(original[2].transpose(0, 1), 0.5, Runs(4)))
    assert all(torch.equal(layer.weight != 0, masks[str(i)]) for i, layer in enumerate(model))


def test_multihead_attention():
    model = nn.ModuleDict({"own": nn.MultiheadAttention(8, 2), "cross": nn.MultiheadAttention(8, 2, kdim=4)})
    assert list(prune(copy.deepcopy(model.own), 0.5)) == ["in_proj_weight", "out_proj"]
    assert list(prune(copy.deepcopy(model.own), 0.5, types=nn.Linear)) == ["out_proj"]
    masks = prune(model, 0.5, exclude="*.out_proj")
    assert list(masks) == ["own.in_proj_weight", *(f"cross.{x}_proj_weight" for x in "qkv")]
    assert all(torch.equal(model.get_parameter(name) != 0, mask) for name, mask in masks.items())


def test_tied_weights():
    model = nn.ModuleDict({name: nn.Linear(8, 8) for name in ("head", "by_data", "a", "b", "c", "d")})
    model["embedding"] = nn.Embedding(8, 8)
    model.head.weight = model.embedding.weight
    model.by_data.weight.data = model.embedding.weight.data
    model.b.weight, model.d.weight = model.a.weight, model.c.weight
    masks = prune(model, 0.5, "random", exclude=["d"])

    assert list(masks) == ["a", "b"]
    assert all(torch.equal(mask, model.a.weight != 0) and mask.sum() == 32 for mask in masks.values())
    assert model.embedding.weight.all()
    assert model.d.weight.all()


def test_exclude_covers_children_and_second_names():
    shared = nn.Linear(4, 4)
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4)), shared, shared, nn.Linear(4, 4), nn.Linear(4, 4))
    assert list(prune(model, 0.5, exclude=["0", "2", "3.weight"])) == ["4"]


def with_nan():
    layer = nn.Linear(8, 8)
    nn.init.constant_(layer.weight, torch.nan)
    return layer


@pytest.mark.parametrize(
    ("last", "options", "message"),
    [
        (with_nan, {"method": "random"}, "layer '1': weight holds NaN"),
        (lambda: nn.Linear(6, 8), {"score_shaper": Runs(4)}, "layer '1'.*does not divide"),
        (lambda: nn.LazyLinear(8), {}, "layer '1'.*not initialised"),
        (lambda: nn.Linear(8, 8, device="meta"), {}, "layer '1'.*meta device"),
        (lambda: torch_prune.identity(nn.Linear(8, 8), "weight"), {}, r"layer '1'.*prune\.remove"),
        (lambda: parametrizations.weight_norm(nn.Linear(8, 8)), {}, "layer '1'.*remove_parametrizations"),
        (nn.ReLU, {"exclude": ["head"]}, "'head' matches nothing"),
        (nn.ReLU, {"sparsity": 1.5}, r"sparsity must be in \[0, 1\], got 1\.5"),
        (nn.ReLU, {"method": lambda w, s, shaper, device: w}, r"returned torch\.float32"),
    ],
)
def test_an_error_leaves_every_weight_unchanged(last, options, message):
    model = nn.Sequential(nn.Linear(8, 8), last())
    before = model[0].weight.clone()
    with pytest.raises(ValueError, match=message):
        prune(model, **({"sparsity": 0.5} | options))
    assert torch.equal(model[0].weight, before)


def test_different_views_of_one_weight_are_refused():
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = nn.Parameter(model[0].weight.T)
    with pytest.raises(ValueError, match="'0' and '1' hold different views"):
        prune(model, 0.5)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(3, 8, 8))


def test_passing_over_most_weights_warns_before_any_has_changed():
    model = nn.ModuleDict({"gate": nn.Linear(8, 8), "experts": Experts(), "rnn": nn.RNN(8, 8)})
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=r"83% .* in Experts, RNN"):
        prune(model, 0.5)
    assert model.gate.weight.all()
    with pytest.warns(UserWarning, match="100%"):
        assert prune(model, 0.5, types=nn.Conv2d) == {}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("other", "options"),
    [
        (nn.Embedding(100, 8), {}),
        (nn.Conv2d(2, 2, 3), {}),
        (Experts(), {"exclude": "1"}),
        (Experts(), {"types": nn.Linear}),
    ],
)
def test_embeddings_small_parts_and_the_users_own_choices_give_no_warning(other, options):
    assert list(prune(nn.Sequential(nn.Linear(8, 8), other), 0.5, **options)) == ["0"]


@pytest.mark.parametrize("is_transposed", [False, True])
def test_each_stacked_expert_is_pruned_as_a_linear_layer_would_be(is_transposed):
    experts, layers = Experts(), [nn.Linear(8, 8) for _ in range(3)]
    experts.is_transposed, experts.up_bias = is_transposed, nn.Parameter(torch.randn(3, 8))
    for layer, matrix, scale in zip(layers, experts.up.data, (1, 10, 100), strict=True):
        layer.weight.data.copy_(matrix.mul_(scale).T if is_transposed else matrix.mul_(scale))
        prune(layer, 0.5, score_shaper=Blocks(1, 4))
    assert list(prune(experts, 0.5, score_shaper=Blocks(1, 4), types=Experts)) == ["up"]
    assert torch.equal(
        experts.up.mT if is_transposed else experts.up, torch.stack([x.weight for x in layers])
    )


def test_a_recurrent_layer_is_pruned_once_its_type_is_named():
    model = nn.LSTM(8, 8)
    assert list(prune(model, 0.5, types=nn.LSTM)) == ["weight_ih_l0", "weight_hh_l0"]
    assert [float((weight == 0).float().mean()) for weight in model.parameters()] == [0.5, 0.5, 0, 0]
