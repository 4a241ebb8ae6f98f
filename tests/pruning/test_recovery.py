"""`sparsify.recover`."""

import copy
import itertools

import pytest
import torch
from torch import nn

from sparta_tune import sparsify
from sparta_tune.pruning import recovery
from sparta_tune.pruning.adam import MaskedAdam
from tests.pruning.models import correlated, mlp, padded, same_weights, tiny


@pytest.fixture
def case():
    teacher = mlp()
    model = copy.deepcopy(teacher)
    sparsify.prune(model, 0.5)
    return model, teacher, list(correlated(640, 16).split(32))


def recover(*arguments, **options):
    return sparsify.recover(*arguments, **({"autocast": False, "learning_rate": 0.05} | options))


def error(model, teacher, x):
    with torch.no_grad():
        return float(
            (model(x).float() - teacher(x).float()).square().sum() / teacher(x).float().square().sum()
        )


def zeros(model):
    return torch.cat([p.flatten() == 0 for p in model.parameters()])


@pytest.mark.parametrize(
    ("dtype", "autocast"), [(torch.float32, False), (torch.float32, True), (torch.bfloat16, False)]
)
def test_the_error_falls_on_other_data_and_zeros_stay(case, dtype, autocast):
    model, teacher, batches = case[0].to(dtype), case[1].to(dtype), [x.to(dtype) for x in case[2]]
    x, before, dense = correlated(200, 16).to(dtype), copy.deepcopy(model), copy.deepcopy(teacher)
    found = recover(model, teacher, batches, steps=80, autocast=autocast)
    assert error(model, teacher, x) < 0.5 * error(before, teacher, x)
    assert torch.equal(zeros(model), zeros(before)) and found.steps == 80
    held_out = sum(error(model, teacher, x) for x in batches[:2]) / 2
    assert found.loss_after == pytest.approx(held_out, rel=0.1)
    same_weights(teacher, dense)
    assert all(p.grad is None and p.dtype is dtype for p in [*model.parameters(), *teacher.parameters()])
    assert model.training and teacher.training


def test_tuned_kernels_train_as_plain_torch_does(case):
    teacher, x = nn.Linear(64, 64), correlated(320, 64)
    model = copy.deepcopy(teacher)
    sparsify.prune(model, 0.9)
    plain = copy.deepcopy(model)
    found = recover(model, teacher, x.split(32), steps=12, tuning_budget=600)
    recover(plain, teacher, x.split(32), steps=12)
    assert {layer.direction for layer in found.report.layers} > {"forward"}
    same_weights(model, plain, 1e-4)
    assert "forward" not in vars(model)


@pytest.mark.parametrize("shaper", [None, sparsify.Blocks(1, 4)])
@pytest.mark.parametrize("steps", [2, 60])
def test_sparsity_rises_to_its_goal_in_the_pruned_layers_only(shaper, steps):
    teacher = mlp()
    model, batches = copy.deepcopy(teacher), correlated(640, 16).split(32)
    masks = sparsify.prune(model, 0.25, score_shaper=shaper, exclude="4")
    recover(model, teacher, batches, steps=steps, sparsity=0.75, score_shaper=shaper)
    for name, mask in masks.items():
        weight = model.get_submodule(name).weight
        assert torch.equal(weight != 0, sparsify.topk(weight, 0.75, shaper)) and not weight[~mask].any()
    assert model[4].weight.all()


def test_a_rate_that_diverges_never_leaves_worse_weights(case):
    model, teacher, batches = case
    found = recover(model, teacher, batches, steps=24, learning_rate=1e3)
    losses = [loss for _, loss in found.history]
    assert max(losses) > 10 * found.loss_before and found.loss_after == min(losses)
    assert sum(error(model, teacher, x) for x in batches[:2]) / 2 == pytest.approx(min(losses), rel=1e-4)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_failure_leaves_the_best_weights_so_far(case, failure, monkeypatch):
    model, teacher, batches = case
    before, step, count = error(model, teacher, batches[0]), MaskedAdam.step, itertools.count()

    def failing(optimizer, *arguments):
        step(optimizer, *arguments)
        if next(count) == 44:
            next(iter(optimizer.state)).data.fill_(torch.nan)
            raise failure

    monkeypatch.setattr(MaskedAdam, "step", failing)
    if failure is KeyboardInterrupt:
        assert recover(model, teacher, batches, steps=120).interrupted
    else:
        with pytest.raises(failure):
            recover(model, teacher, batches, steps=120)
    assert error(model, teacher, batches[0]) < 0.7 * before


@pytest.mark.parametrize("budget", [0, 100])
def test_the_time_budget_ends_an_endless_stream(case, budget, monkeypatch):
    model, teacher, _ = case
    clock = [0]
    monkeypatch.setattr(recovery, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    teacher.register_forward_hook(lambda *_: clock.__setitem__(0, clock[0] + 1))
    found = recover(model, teacher, (correlated(8, 16) for _ in itertools.count()), time_budget=budget)
    assert (found.steps > 90 and found.seconds <= 100) if budget else found.steps == 0


@pytest.mark.parametrize("form", [list, iter, lambda xs: torch.utils.data.DataLoader(xs, batch_size=None)])
def test_held_out_batches_are_never_trained_on_and_a_lists_are_taught_once(case, form):
    model, teacher, batches = case
    trained, taught = [], []
    model.register_forward_pre_hook(lambda _, args: trained.extend(args * torch.is_grad_enabled()))
    teacher.register_forward_hook(lambda *_: taught.append(1))
    recover(model, teacher, form(batches), steps=40)
    assert {float(x[0, 0]) for x in trained} == {float(x[0, 0]) for x in batches[2:]}
    assert len(taught) == 20 or form not in (list, iter)


def test_logits_are_compared_by_divergence_without_padding_and_embeddings_stay():
    teacher, batch = tiny("llama"), padded(0)
    model = copy.deepcopy(teacher)
    sparsify.prune(model.model, 0.5)
    ours, theirs = (m(**batch).logits[batch["attention_mask"].bool()].softmax(-1) for m in (model, teacher))
    found = recover(model, teacher, [batch], steps=12)
    assert found.loss_before == pytest.approx(
        (theirs * (theirs / ours).log()).sum(-1).mean().item(), rel=1e-4
    )
    assert found.loss_after < 0.8 * found.loss_before
    assert torch.equal(model.model.embed_tokens.weight, teacher.model.embed_tokens.weight)


def test_torchs_own_transformer_trains_under_autocast():
    teacher = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 2)
    model, padding = copy.deepcopy(teacher), padded(0)["attention_mask"] == 0
    sparsify.prune(model, 0.5)
    batch = {"src": torch.randn(6, 12, 16), "src_key_padding_mask": padding}
    found = recover(model, teacher, [batch], steps=12, autocast=True)
    assert found.loss_after < 0.8 * found.loss_before


def test_a_loss_of_ones_own_and_a_frozen_layer(case):
    model, teacher, batches = case
    frozen = copy.deepcopy(model[0].requires_grad_(False))
    expected = nn.functional.l1_loss(model(batches[0]), teacher(batches[0])).item()
    with torch.inference_mode():
        found = recover(model, teacher, [lambda m: m(batches[0])], steps=12, loss=nn.functional.l1_loss)
    assert found.loss_after < found.loss_before == pytest.approx(expected)
    same_weights(model[0], frozen)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batches": []}, "batches is empty"),
        ({"batches": torch.ones(4, 16)}, "put a single batch in a list"),
        ({"batches": [torch.ones(4, 3)]}, "rejected batch 0"),
        ({"batches": [torch.full((4, 16), torch.nan)]}, "teacher's output on batch 0 holds NaN"),
        ({"batches": [lambda model: model(torch.ones(4, 16)).detach()]}, "have no gradient"),
        ({"teacher": nn.Linear(16, 3)}, r"same shapes.*\(32, 8\).*\(32, 3\)"),
        ({"teacher": None}, "teacher must be"),
        ({"time_budget": -1}, "time_budget must be"),
        ({"steps": 0}, "steps must be"),
        ({"sparsity": 80}, "sparsity must be"),
        ({"score_shaper": sparsify.Runs(4)}, "needs sparsity"),
        ({"sparsity": 0.8, "score_shaper": sparsify.Runs(5)}, "does not divide"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(case, options, message):
    before = copy.deepcopy(case[0])
    with pytest.raises((ValueError, TypeError), match=message):
        recover(**dict(zip(["model", "teacher", "batches"], case, strict=True)) | options)
    same_weights(case[0], before)


def test_a_model_cannot_teach_itself(case):
    with pytest.raises(ValueError, match="shares weights"):
        recover(case[0], case[0], case[2])


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"autocast": True}),
        (torch.bfloat16, {}),
        (torch.float16, {"autocast": True}),
        (torch.float32, {"sparsity": 0.05, "learning_rate": 1.0}),
    ],
)
def test_the_loss_is_that_of_the_model_as_it_will_run_and_never_rises(dtype, options):
    teacher, batches = mlp().to(dtype), correlated(128, 16).to(dtype).split(32)
    model = copy.deepcopy(teacher)
    sparsify.prune(model, 0.1 if "sparsity" in options else 0.02)
    before = error(model, teacher, batches[0])
    found = recover(model, teacher, batches, steps=48, **{"learning_rate": 0.002} | options)
    after = error(model, teacher, batches[0])
    assert (found.loss_before, found.loss_after) == pytest.approx((before, after), rel=1e-4)
    assert after <= before


def test_a_few_batches_are_not_learnt_by_heart():
    teacher, x = nn.Linear(64, 64), torch.randn(2000, 64)
    model = copy.deepcopy(teacher)
    sparsify.prune(model, 0.5)  # on independent inputs, no other values of the kept weights do better
    before = error(model, teacher, x)
    recover(model, teacher, torch.randn(24, 64).split(8), steps=60)
    assert error(model, teacher, x) <= before


def test_a_rate_that_diverges_as_sparsity_rises_does_no_worse_than_no_training(case):
    model, teacher, batches = case
    untrained = copy.deepcopy(model)
    sparsify.prune(untrained, 0.6)
    recover(model, teacher, batches, steps=24, sparsity=0.6, learning_rate=100)
    assert error(model, teacher, batches[0]) < 1.2 * error(untrained, teacher, batches[0])


def test_training_goes_on_inside_the_callers_autocast(case):
    with torch.autocast("cpu"):
        found = recover(*case, steps=80, autocast=True)
    assert found.loss_after < 0.5 * found.loss_before
