"""`precision=` and `max_error=`."""

import copy
import math
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparta_tune
from sparta_tune.model.layers.precision import Precisions
from tests.model.winners import close, mlp, pruned, run_sparse, seed, tuned, with_twin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))
INT8 = {"family": "dense_int8", "precision": "int8"}


def error(found, expected):
    return float((found - expected).norm() / expected.norm())


def half_pruned():
    return nn.Sequential(pruned(nn.Linear(24, 40)), nn.GELU(), nn.Linear(40, 17))


@torch.no_grad()
def test_int8_covers_unpruned_layers_and_reports_its_true_error():
    model, twin = with_twin(half_pruned())
    report = tuned(model, X, **INT8)
    assert [(layer.name, layer.precision) for layer in report.layers] == [("0", "int8"), ("2", "int8")]
    found = run_sparse(model, X, kernels=2)
    assert found.dtype is torch.float32 and 1e-4 < report.error < 0.02
    assert report.error == pytest.approx(error(found, twin(X)), rel=1e-3)
    close(model.state_dict(), twin.state_dict(), 0)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    for other in (pickle.loads(pickle.dumps(model)), copy.deepcopy(model), compiled):
        assert torch.equal(run_sparse(other, X, kernels=2), found)
    model[2].weight.data[3] *= 4
    twin[2].weight.data[3] *= 4
    assert error(model(X), twin(X)) < 0.02


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_with_gradients_enabled_a_layer_runs_in_full_precision(backward, frozen):
    model, twin = with_twin(half_pruned().requires_grad_(not frozen))
    tuned(model, X, backward=backward, **INT8)
    for one in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
        close(run_sparse(one, X, kernels=backward), twin(X))
    if not frozen:
        ours, theirs = (torch.autograd.grad(m(X).square().sum(), m[2].weight) for m in (model, twin))
        close(ours, theirs)


@torch.no_grad()
def test_a_later_call_that_does_not_ask_is_exact_again():
    model, twin = with_twin(half_pruned())
    tuned(model, X, **INT8)
    report = tuned(model, X[:2])
    assert [layer.name for layer in report.layers] == ["0"] and report.precisions == {}
    close(model(X), twin(X))
    assert "forward" not in vars(model[2])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("head", None),
        ("blocks.0.up", "int8"),
        ("blocks.1.up", "bfloat16"),
        ("blocks.1.down", None),
        ("blocks.10.up", "int8"),
        ("attn.in_proj_weight[k]", "bfloat16"),
        ("attn.in_proj_weight[v]", None),
    ],
)
def test_the_most_specific_pattern_decides_in_any_order(name, expected):
    mapping = {"*": "int8", "head": None, "blocks.1": "bfloat16", "blocks.*.down": None}
    mapping |= {"attn.in_proj_weight": "bfloat16", "attn.in_proj_weight[v]": None}
    assert Precisions(mapping).of(name) == Precisions(dict(reversed(mapping.items()))).of(name) == expected


@torch.no_grad()
def test_max_error_raises_the_sensitive_layer_and_load_repeats_the_choices():
    model = nn.Sequential(*(nn.Linear(24, 24, bias=False) for _ in range(3)))
    model[0].weight[:14] *= 300  # too many for outliers: they cost the next layer's other inputs their digits
    model[1].weight[:, :14] /= 300
    twin, other = copy.deepcopy(model), copy.deepcopy(model)
    for precision in ("int8", "bfloat16"):
        seed(model, X, family="dense_int8", precision=precision)
    assert sparta_tune.load(model, X, precision="int8", max_error=math.inf, strict=True).error > 0.1
    assert sparta_tune.load(model, X, precision="int8", strict=True).error < 0.1
    report = sparta_tune.tune(model, X, precision="int8", max_error=0.03)
    assert report.precisions["0"] == report.precisions["2"] == "int8" != report.precisions["1"]
    assert error(model(X), twin(X)) == pytest.approx(report.error, rel=1e-3) and report.error <= 0.03
    sparta_tune.load(other, X, precision=report.precisions, strict=True)
    assert torch.equal(other(X), model(X))


@torch.no_grad()
def test_max_error_holds_with_no_time_left():
    model, twin = with_twin(half_pruned())
    seed(model, X, **INT8)
    report = sparta_tune.tune(model, X, precision="int8", max_error=1e-5, time_budget=0)
    assert report.error <= 1e-5 and {layer.precision for layer in report.layers} == {None}
    close(model(X), twin(X))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"precision": "int4"}, "precision is 'int4', expected 'bfloat16', 'int8' or None"),
        ({"precision": torch.bfloat16}, "precision is torch.bfloat16"),
        ({"precision": {"0": "fp8"}}, r"precision\['0'\] is 'fp8'"),
        ({"precision": {"00": "int8"}}, "'00', which matches no layer.*did you mean '0'"),
        ({"precision": {"1": "int8"}}, "'1', which matches no layer"),
        ({"precision": "int8", "max_error": -1}, "max_error must be"),
        ({"precision": "int8", "max_error": float("nan")}, "max_error must be"),
        ({"precision": "int8", "max_error": 0.1, "sample_inputs": lambda m: None}, "needs an output"),
    ],
)
@torch.no_grad()
def test_bad_input_names_its_cause_and_leaves_the_model_as_it_was(options, message):
    model = half_pruned()
    tuned(model, X, family="dense_int8", precision={"2": "int8"})
    before = model(X)
    with pytest.raises(ValueError, match=message):
        sparta_tune.tune(model, **{"sample_inputs": X, **options})
    assert torch.equal(run_sparse(model, X, kernels=2), before)


def test_a_problem_that_no_kernel_lowers_runs_higher_and_says_so():
    model, twin = with_twin(mlp().double())
    report = tuned(model, X.double(), precision="int8")
    assert "No int8 kernel serves spmm in float64" in str(report) and report.error < 1e-12
    close(model(X.double()), twin(X.double()), 1e-12)


def test_a_reentrant_checkpoint_trains_in_full_precision():
    model, twin = with_twin(half_pruned())
    tuned(model, X, **INT8)
    with torch.no_grad():
        run_sparse(model, X, kernels=2)
    close(checkpoint(model, X.clone().requires_grad_(), use_reentrant=True), twin(X))


@pytest.mark.parametrize("in_eval", [False, True])
def test_eval_mode_runs_int8_with_gradients_on_and_can_still_learn(in_eval):
    model, twin = with_twin(half_pruned().train(not in_eval))
    tuned(model, X, **INT8)
    y = model(X)
    assert set(sparta_tune.last_call(model).layers.values()) == {"dense_int8" if in_eval else "dense"}
    ours, theirs = (torch.autograd.grad(y.sum(), m[0].bias)[0] for y, m in [(y, model), (twin(X), twin)])
    assert error(ours, theirs) < (0.02 if in_eval else 1e-6)


@torch.no_grad()
def test_outlier_channels_are_smoothed_and_stay_in_int8():
    model, x = nn.Sequential(nn.LayerNorm(96), nn.Linear(96, 40)), torch.randn(32, 96)
    model[0].weight[:3] *= 1000
    model[1].weight[:, :3] /= 1000
    expected, report = model(other := torch.randn(32, 96)), tuned(model, x, **INT8)
    assert report.precisions == {"1": "int8"} and error(run_sparse(model, other), expected) < 0.03


@torch.no_grad()
def test_a_sample_that_returns_no_tensor_is_judged_by_the_models_outputs():
    model, twin = with_twin(half_pruned())
    report = tuned(model, lambda m: str(m(X).argmax()), **INT8)
    assert report.error == pytest.approx(error(model(X), twin(X)), rel=1e-3)


@torch.no_grad()
def test_the_scores_of_forbidden_choices_hide_no_error():
    model = half_pruned()
    expected = model(X)[:, 1:]
    model.register_forward_hook(lambda _, __, y: y.index_fill(1, torch.tensor(0), -1e9))
    assert tuned(model, X, **INT8).error == pytest.approx(error(model(X)[:, 1:], expected), rel=1e-3)


@torch.no_grad()
def test_a_layer_that_is_stored_in_int8_keeps_to_the_bound_too():
    model, x = nn.Sequential(nn.Linear(64, 40, bias=False), nn.Linear(40, 8)), torch.randn(8, 64)
    x[:, 0] *= 1000
    model[0].weight[:, 0] = 1e-9
    expected = sparta_tune.compress(model, precision="int8")(x)
    seed(model, x)
    report = sparta_tune.load(model, x)
    assert [layer.kernel for layer in report.layers] == ["dense", "in_place"]
    assert "max_error" in report.layers[0].reason and error(model(x), expected) < 0.1
    model[1].weight = sparta_tune.compress(nn.Linear(40, 8), precision="int8").weight
    with pytest.raises(ValueError, match="other int8 values"):
        model(x)
