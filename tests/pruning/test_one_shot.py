"""Calibrated pruning of whole models: what each layer is shown, and what errors leave behind."""

import copy
import weakref

import pytest
import torch
from torch import nn

import sparta_tune
from sparta_tune import sparsify
from sparta_tune.nn.foreign import is_conv1d
from sparta_tune.pruning import one_shot, solvers
from tests.pruning.models import correlated, mlp, padded, same_weights, tiny


def pruned(model, calibration, method="sparsegpt", **options):
    model = copy.deepcopy(model)
    sparsify.prune(model, 0.5, method, calibration=calibration, **options)
    return model


def plainly(model, blocks, run):
    """The reference: a whole run for each block, and each layer pruned alone on the inputs that it got."""
    model = copy.deepcopy(model).eval()
    for block in blocks:
        layers = model.get_submodule(block).modules()
        seen = {layer: [] for layer in layers if isinstance(layer, nn.Linear) or is_conv1d(layer)}
        hooks = [
            layer.register_forward_pre_hook(lambda _, args, inputs=inputs: inputs.append(args[0].clone()))
            for layer, inputs in seen.items()
        ]
        with torch.no_grad():
            run(model)
        for hook in hooks:
            hook.remove()
        for layer, inputs in seen.items():
            sparsify.prune(layer, 0.5, "sparsegpt", calibration=inputs)
    return model


class Tangled(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        self.wiring, self.layers = wiring, nn.ModuleList(nn.Linear(16, 16) for _ in range(4))

    def forward(self, x):
        a, b, c, d = self.layers
        if self.wiring == "skip":
            first = a(x)
            return d(c(b(first).relu()).relu() + first)
        if self.wiring == "loop":
            return [d(c(b(a(part).relu_()))) for part in x.split(40)]
        for layer in self.layers:
            x = x + layer(x) if self.wiring == "residual" else layer(x).relu_()
        return x


@pytest.mark.parametrize("wiring", ["chain", "skip", "residual", "loop"])
def test_each_block_sees_what_the_pruned_blocks_before_it_give(wiring):
    model, batches = Tangled(wiring).double(), correlated(200, 16).double().split(100)
    expected = plainly(model, [f"layers.{i}" for i in range(4)], lambda m: [m(x) for x in batches])
    same_weights(pruned(model, batches), expected, 1e-9)


@pytest.mark.parametrize(("kind", "stack"), [("llama", "model.layers"), ("gpt2", "transformer.h")])
def test_a_language_model_is_pruned_in_a_few_passes(kind, stack):
    model, ids = tiny(kind).double(), torch.randint(50, (8, 16))
    expected = plainly(model, [f"{stack}.{i}" for i in range(3)], lambda m: [m(x) for x in ids.split(4)])
    calls = []
    next(model.get_submodule(stack)[0].children()).register_forward_hook(lambda *_: calls.append(1))
    sparsify.prune(model, 0.5, "sparsegpt", calibration=ids.split(4), exclude="lm_head")
    same_weights(model, expected, 1e-9)
    assert len(calls) == 3 * 2 + 1  # traced, measured and run once pruned; and one batch checks the short cut


def test_a_function_that_generates_is_a_batch():
    model = tiny("llama").double()

    def generate(model):
        ids = torch.arange(3, 19)[None]
        return model.generate(ids, max_new_tokens=3, prefix_allowed_tokens_fn=lambda _, ids: [len(ids)])

    expected = plainly(model, [f"model.layers.{i}" for i in range(3)], generate)
    same_weights(pruned(model, [generate], exclude="lm_head"), expected, 1e-9)


def test_only_one_blocks_statistics_are_alive(monkeypatch):
    grams, most, solve = [], [], solvers.sparsegpt

    def counting(weight, gram, select):
        grams.append(weakref.ref(gram))
        most.append(sum(each() is not None for each in grams))
        return solve(weight, gram, select)

    monkeypatch.setattr(solvers, "sparsegpt", counting)
    pruned(tiny("bert"), [padded(0)])
    assert len(most) == 19 and max(most) <= 6


@pytest.mark.parametrize("form", [lambda x: [x], lambda x: {"input": x}, lambda x: lambda model: model(x)])
def test_a_batch_takes_any_form_and_may_come_from_a_generator(form):
    model, batches = mlp(), correlated(60, 16).split(30)
    same_weights(pruned(model, map(form, batches)), pruned(model, batches))


@pytest.mark.parametrize("kind", ["bert", "gpt2", "llama"])
@pytest.mark.parametrize("form", [lambda batch: batch, lambda batch: lambda model: model(**batch)])
def test_padding_changes_nothing(kind, form):
    model = tiny(kind).double()
    same_weights(pruned(model, [form(padded(0))]), pruned(model, [form(padded(7))]), 1e-9)


def test_padding_is_as_if_it_were_not_there():
    model, batch = tiny("bert").double(), padded(0)
    alone = [ids[mask.bool()][None] for ids, mask in zip(*batch.values(), strict=True)]
    same_weights(pruned(model, [tuple(batch.values())]), pruned(model, alone), 1e-9)


def test_a_decoder_does_not_take_the_encoders_padding_for_its_own():
    model, batch, targets = tiny("t5").double(), padded(0), torch.randint(50, (6, 12))
    rows = zip(*batch.values(), targets, strict=True)
    alone = [{"input_ids": ids[mask.bool()][None], "decoder_input_ids": y[None]} for ids, mask, y in rows]
    same_weights(pruned(model, [batch | {"decoder_input_ids": targets}]), pruned(model, alone), 1e-5)


@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
@pytest.mark.parametrize("batch_first", [True, False])
def test_torchs_transformer_with_its_padding(batch_first):
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=batch_first)
    model, x = nn.TransformerEncoder(layer, 2).double().eval(), correlated(144, 16).double().view(12, 12, 16)
    lengths = [12, 9, 3, 7, 5, 4] * 2
    padding = torch.arange(12) >= torch.tensor(lengths)[:, None]
    batch = {"src": x if batch_first else x.transpose(0, 1), "src_key_padding_mask": padding}
    found = pruned(model, [batch])
    same_weights(found, pruned(model, [row[:length] for row, length in zip(x, lengths, strict=True)]), 1e-9)
    assert [float((p == 0).float().mean()) for p in found.parameters() if p.ndim == 2] == [0.5] * 8
    assert torch.backends.mha.get_fastpath_enabled()


def test_attentions_projections_each_see_their_own_input():
    model = nn.MultiheadAttention(8, 1, kdim=6, vdim=8, bias=False)
    q, k, v = correlated(30, 8), correlated(20, 6), torch.randn(20, 8) * torch.arange(1, 9)
    mixed = (model(q, k, v)[1] @ v @ model.v_proj_weight.T).detach()
    weights = {name.removesuffix(".weight"): p.detach().clone() for name, p in model.named_parameters()}
    masks = sparsify.prune(model, 0.5, "wanda", calibration=[(q, k, v)])
    for name, x in {"q_proj_weight": q, "k_proj_weight": k, "v_proj_weight": v, "out_proj": mixed}.items():
        score = weights[name].abs() * x.norm(dim=0)
        assert torch.equal(masks[name], score > score.median(1, keepdim=True).values)


def test_a_shared_weight_is_fitted_to_all_of_its_inputs():
    model = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)).double()
    model[2].weight, x = model[0].weight, correlated(80, 16).double()
    expected = pruned(model[0], [x, model[:2](x).detach()])
    masks = sparsify.prune(model, 0.5, "sparsegpt", calibration=[x])
    same_weights(model[0], expected, 1e-9)
    assert masks["0"] is masks["2"]


def test_a_training_model_is_calibrated_without_dropout_and_keeps_its_state(capsys):
    model = nn.Sequential(nn.Linear(16, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.Linear(8, 8))
    x = correlated(40, 16)
    expected = plainly(model, ["0", "3"], lambda m: m(x))
    sparsify.prune(model, 0.5, "sparsegpt", calibration=[x], progress=True)
    same_weights(model, expected, 1e-6)
    assert all(m.training and not m._forward_pre_hooks and "forward" not in vars(m) for m in model.modules())
    assert "pruning" in capsys.readouterr().err


def test_a_tuned_model_can_be_pruned_further():
    model, x = mlp(), correlated(40, 16)
    sparsify.prune(model, 0.5)
    plain = copy.deepcopy(model)
    sparta_tune.tune(model, x, time_budget=0)
    for each in (model, plain):
        sparsify.prune(each, 0.75, "sparsegpt", calibration=[x])
    torch.testing.assert_close(model(x), plain(x))


def test_a_layer_that_is_never_reached_stays_dense_and_is_named():
    model, x = mlp(), correlated(20, 16)
    with pytest.warns(UserWarning, match="no calibration batch reaches them: '2', '4'"):
        masks = sparsify.prune(model, 0.5, "wanda", calibration=[lambda model: model[0](x)])
    assert list(masks) == ["0"] and model[2].weight.all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "needs calibration"),
        ({"calibration": iter([])}, "has no batches"),
        ({"calibration": torch.ones(4, 16)}, "put a single batch in a list"),
        ({"calibration": ["some text"]}, "calibration batch 0 must be a tensor.*tokenizer"),
        ({"calibration": [torch.ones(0, 16)]}, "reach none of the layers"),
        ({"calibration": [torch.ones(4, 16), torch.ones(4, 3)]}, "rejected calibration batch 1"),
        ({"calibration": [torch.full((4, 16), torch.nan)]}, "layer '0': calibration batch 0 gives it NaN"),
        ({"calibration": [torch.full((4, 16), 1e25)]}, "layer '0'.*infinity"),
        ({"calibration": [torch.ones(4, 16)], "method": "topk"}, "calibration is for the methods"),
        ({"method": "sparse_gpt"}, "'wanda', 'sparsegpt' and 'structured'"),
        ({"calibration": [torch.ones(4, 16)], "score_shaper": sparsify.Runs(16)}, "layer '4'.*not divide"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(options, message):
    model = mlp()
    before = copy.deepcopy(model)
    with pytest.raises((ValueError, TypeError), match=message):
        sparsify.prune(model, 0.5, **({"method": "sparsegpt"} | options))
    same_weights(model, before)


def test_a_layer_of_another_kind_is_refused():
    model = nn.ConvTranspose1d(2, 2, 2)
    with pytest.raises(ValueError, match="not ConvTranspose1d"):
        sparsify.prune(model, 0.5, "wanda", types=type(model), calibration=[torch.ones(2, 4)])


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failure_at_the_last_layer_restores_the_others(failure, monkeypatch):
    model, solve = mlp(), one_shot._solve
    before = copy.deepcopy(model)

    def failing(target, *others):
        if target.name == "4":
            assert not model[0].weight.all()
            raise failure
        return solve(target, *others)

    monkeypatch.setattr(one_shot, "_solve", failing)
    with pytest.raises(failure):
        sparsify.prune(model, 0.5, "sparsegpt", calibration=[correlated(20, 16)])
    same_weights(model, before)
