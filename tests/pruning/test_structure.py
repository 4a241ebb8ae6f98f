"""Finding heads and neurons, and removing them."""

import copy
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from sparta_tune import sparsify
from sparta_tune.pruning.batches import layer_by_layer
from sparta_tune.pruning.structure import surgeon
from sparta_tune.pruning.structure.allocation import Form, Option, allocate
from sparta_tune.pruning.structure.anatomy import Anatomy
from sparta_tune.pruning.structure.answers import Answers, Batch
from sparta_tune.pruning.structure.cut import Part
from sparta_tune.pruning.structure.sensing import Moments
from sparta_tune.pruning.structure.training import Training
from tests.pruning.models import Growing, correlated, mlp, padded, same_weights, tiny

IDS = {"input_ids": padded(1)["input_ids"]}


class Fused(nn.Module):
    """Its heads are interleaved in one projection, and its code fixes their number."""

    def __init__(self):
        super().__init__()
        self.table, self.qkv, self.out = nn.Embedding(50, 12), nn.Linear(12, 36), nn.Linear(12, 12)

    def forward(self, input_ids):
        x = self.table(input_ids)
        q, k, v = self.qkv(x).unflatten(-1, (3, 3, 4)).permute(3, 0, 2, 1, 4)
        return x + self.out(((q @ k.mT).softmax(-1) @ v).transpose(1, 2).flatten(2))


MODELS = {
    "bert": (lambda: tiny("bert", num_attention_heads=4), IDS, [(4, 4), (32, 1)] * 3),
    "gpt2": (lambda: tiny("gpt2"), IDS, [(2, 8), (64, 1)] * 3),
    "llama": (
        lambda: tiny("llama", num_attention_heads=4, num_key_value_heads=2),
        IDS,
        [(2, 8), (32, 1)] * 3,
    ),
    "t5": (lambda: tiny("t5").encoder, IDS, [(2, 8), (32, 1)] * 2),
    "fused": (Fused, IDS, [(3, 4)]),
    "mlp": (mlp, {"input": correlated(40, 16)}, [(32, 1), (24, 1)]),
    "torch": (lambda: nn.TransformerEncoderLayer(16, 2, 24).eval(), {"src": torch.ones(5, 3, 16)}, [(24, 1)]),
}


def anatomy_of(model, inputs):
    batch = Batch(lambda m: m(**inputs), "a batch")
    with layer_by_layer():
        return Anatomy(Answers(model, batch), batch, set(model.modules()), is_exact=True), batch


@pytest.mark.parametrize("kind", MODELS)
def test_a_cut_model_is_the_model_with_its_zeros_written(kind):
    make, inputs, expected = MODELS[kind]
    model = make()
    before, (own, batch) = copy.deepcopy(model), anatomy_of(model, inputs)
    assert [(one.groups, one.size) for one in own.sublayers] == expected
    cut = own.whole()
    for number, one in enumerate(own.sublayers):
        kept, part = torch.arange(1, one.groups, 2)[: 0 if number == 2 else None], cut.parts[one.reader]
        cut.keep(one, kept, part.weight.unflatten(1, (-1, one.size))[:, kept].flatten(1), part.bias)
    with torch.no_grad(), layer_by_layer():
        with cut.applied():
            found = own.answers.of(batch)
        same_weights(model, before)
        readers = {one.reader: one for one in own.sublayers}
        for layer, twin in zip(model.modules(), before.modules(), strict=True):
            if one := readers.get(layer):  # the reference has zeros in its readers alone
                weight = twin.weight if isinstance(twin, nn.Linear) else twin.weight.T
                weight *= (torch.arange(one.groups) % 2 * (one not in cut.gone)).repeat_interleave(one.size)
        cut.write()
        for reference in (model, before):
            torch.testing.assert_close(found, Answers(reference, batch).of(batch), atol=2e-5, rtol=1e-4)


def test_layers_that_are_shared_or_read_twice_are_no_sublayers():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.a, self.b, self.c, self.d = (nn.Linear(8, 8) for _ in range(4))

        def forward(self, x):
            hidden = self.a(x).relu()
            return self.d(self.c(self.c(self.b(hidden) + hidden)).relu())

    assert anatomy_of(Twice(), {"x": torch.randn(4, 8)})[0].sublayers == []
    with pytest.raises(ValueError, match="no heads or neurons"):
        sparsify.prune(Twice(), 0.5, "structured", calibration=[torch.randn(4, 8)])


@pytest.mark.parametrize("size", [1, 3])
def test_removal_gives_the_errors_of_least_squares(size):
    x, weight, bias = correlated(20000, 12).double() + 1, torch.randn(5, 12).double(), torch.randn(5).double()
    moments, part = Moments(gradients=torch.eye(5).double()), Part(weight, bias, *map(torch.arange, (5, 12)))
    moments.add_inputs(x, torch.ones(len(x)).double())
    order, errors = surgeon.removal(part, moments, size)
    y = x @ weight.T + bias
    for groups in range(12 // size):
        columns = torch.arange(12).view(-1, size)[order[:groups].sort().values].flatten()
        design = torch.cat([x[:, columns], torch.ones(len(x), 1)], 1)
        least = float((design @ torch.linalg.lstsq(design, y).solution - y).square().sum(1).mean())
        ours = nn.functional.linear(x[:, columns], *surgeon.compensated(part, moments, columns))
        assert float((ours - y).square().sum(1).mean()) == pytest.approx(least, rel=0.02)
        assert errors[groups] == pytest.approx(least, rel=0.25)  # which has the damping in it


@given(
    st.lists(st.lists(st.tuples(*[st.integers(0, 9)] * 2), min_size=1, max_size=4), min_size=1, max_size=4)
)
def test_allocation_is_the_best_of_all_choices(lists):
    options = {at: [Option(Form(0), *pair) for pair in pairs] for at, pairs in enumerate(lists)}
    price = sum(min(pairs)[0] for pairs in lists) + 6.5
    allowed = [own for own in itertools.product(*lists) if sum(pair[0] for pair in own) <= price]
    chosen = allocate(options, price).values()
    assert sum(option.price for option in chosen) <= price
    assert sum(option.error for option in chosen) == min(sum(pair[1] for pair in own) for own in allowed)


def test_prune_removes_what_others_can_stand_in_for():
    model, x = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 4)), torch.randn(9, 512, 8)
    with torch.no_grad():
        for tensor in model[0].parameters():
            tensor[16:] = 3 * tensor[:16]
    expected = model(x[0])
    masks = sparsify.prune(model, 0.5, "structured", calibration=list(x[1:]))
    assert masks["0"].any(1).sum() == 16 and torch.equal(masks["0"].any(1), masks["2"].any(0))
    assert all(torch.equal(mask, model.get_submodule(name).weight != 0) for name, mask in masks.items())
    assert (model(x[0]) - expected).norm() < 0.03 * expected.norm()


def test_prune_sees_no_padding_and_spares_what_is_excluded():
    dense = tiny("bert")
    models = [copy.deepcopy(dense) for _ in range(2)]
    for filler, model in enumerate(models):
        masks = sparsify.prune(
            model, 0.4, "structured", calibration=[padded(filler)], exclude="encoder.layer.0"
        )
    same_weights(*models, tolerance=1e-3)
    same_weights(model.encoder.layer[0], dense.encoder.layer[0])
    assert 0.5 < sum(mask.sum() for mask in masks.values()) / sum(map(torch.numel, masks.values())) <= 0.6


def test_prune_leaves_the_models_state_and_refuses_bad_input():
    model = Growing()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match="NaN"):
        sparsify.prune(model, 0.5, "structured", calibration=[torch.full((2, 9, 16), torch.nan)])
    with pytest.raises(ValueError, match="no score_shaper"):
        sparsify.prune(model, 0.5, "structured", sparsify.Runs(4), calibration=[torch.ones(2, 9, 16)])
    same_weights(model, before)
    state = torch.get_rng_state()
    sparsify.prune(model, 0.5, "structured", calibration=[torch.arange(288.0).view(2, 9, 16).sin()])
    assert model.length == 4 and torch.equal(state, torch.get_rng_state())
    assert all(parameter.grad is None for parameter in model.parameters())


def test_training_mends_a_cut_and_keeps_its_zeros():
    model = tiny("bert", num_hidden_layers=2)
    own, batch = anatomy_of(model, padded(0))
    cut, (*_, heads, neurons) = own.whole(), own.sublayers
    cut.keep(heads, torch.arange(0), cut.parts[heads.reader].weight, cut.parts[heads.reader].bias)
    cut.keep(neurons, torch.arange(8), cut.parts[neurons.reader].weight[:, :8].clone(), None)

    @torch.no_grad()
    def loss():
        with cut.applied():
            found = own.answers.of(batch)
        return own.answers.loss(found, own.answers.of(batch))

    before = loss()
    assert Training(own.dense, own.answers, own.streams, itertools.repeat(batch)).train(cut, 600, 100) == 100
    assert loss() < before / 2 and not cut.parts[heads.reader].weight.any()
    assert all(parameter.grad is None for parameter in model.parameters())
