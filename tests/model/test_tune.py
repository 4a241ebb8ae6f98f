"""`tune`, `load`, `restore` and the report."""

import copy
import gc
import json
import random
import re
import tracemalloc
from collections import UserDict

import pytest
import torch
from torch import nn

import sparta_tune
from sparta_tune.model.layers.discovery import sites
from tests.model.winners import close, mlp, pruned, run_sparse, seed, tuned, with_twin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))


def snapshot(model):
    modules = [
        (sorted(vars(m)), dict(m._load_state_dict_post_hooks), type(m._parameters)) for m in model.modules()
    ]
    operators = [(site.operator, [slot.winners for slot in site.operator.slots]) for site in sites(model)]
    return modules, operators, {name: value.tolist() for name, value in model.state_dict().items()}


@pytest.mark.parametrize("pays", [True, False])
def test_a_real_search_binds_a_winner_that_the_next_call_finds_cached(pays, monkeypatch):
    monkeypatch.setattr("sparta_tune.tuning.playoff.Look.pays", lambda *_: pays)
    model, twin = with_twin(pruned(nn.Linear(64, 48), 0.9))
    x = torch.randn(8, 64)
    expected, first = twin(x), sparta_tune.tune(model, x, max_trials=1, algo="grid")
    assert first.trials == 1 and not first.layers[0].cached
    assert ("the best sparse kernel" in first.layers[0].reason) != pays
    again = sparta_tune.tune(twin, x)
    assert again.trials == 0 and again.layers[0].cached and again.layers[0].kernel == first.layers[0].kernel
    for one in (model, twin):
        close(run_sparse(one, x, kernels=int(pays)), expected)


def test_report_lists_each_layer_bucket_and_pass():
    report = tuned(mlp(), X, rows=[5, 1], backward=True)
    forward = [(layer.name, layer.rows) for layer in report.layers if layer.direction == "forward"]
    assert forward == [("0", 1), ("0", 8), ("2", 1), ("2", 8)]
    assert {layer.op for layer in report.layers if layer.direction == "backward"} == {"spmm", "weight_grad"}
    first = report.layers[1]
    assert (first.kernel, first.dense_ms, first.tuned_ms, first.speedup) == ("unstructured", 2, 1, 2)
    assert 0.7 < first.sparsity < 0.9 and first.config
    assert json.loads(json.dumps(report.to_dict()))["layers"][1]["kernel"] == "unstructured"
    assert "unstructured" in str(report) and "2 of 2 layers" in str(report)


@pytest.mark.parametrize("layer", [nn.Linear(24, 8), nn.Linear(1, 1), nn.ReLU()])
def test_a_model_with_nothing_pruned_says_so_and_is_untouched(layer):
    before = snapshot(layer)
    report = sparta_tune.tune(layer, X[:, : getattr(layer, "in_features", 24)])
    assert not report.layers and report.speedup is None and "Nothing to speed up" in str(report)
    assert snapshot(layer) == before


@pytest.mark.parametrize(("zeros", "found"), [(29, False), (30, True), (99, True), (100, False)])
def test_pruned_means_30_percent_but_not_all(zeros, found):
    layer = nn.Linear(10, 10)
    layer.weight.data.view(-1)[:zeros] = 0
    assert bool(tuned(layer, X[:, :10], family="dense").layers) == found


@pytest.mark.parametrize(
    "inputs",
    [X, [X], (X,), {"input": X}, UserDict(input=X), lambda model: model(X)],
    ids=lambda i: type(i).__name__,
)
def test_forms_of_sample_inputs(inputs):
    model, twin = with_twin(mlp())
    assert [layer.rows for layer in tuned(model, inputs).layers] == [8, 8]
    close(run_sparse(model, X, kernels=2), twin(X))


def test_sample_inputs_survive_a_model_that_writes_to_them():
    x = X.clone()
    tuned(nn.Sequential(nn.ReLU(inplace=True), mlp()), x)
    assert torch.equal(x, X)


KEEP = torch.ones(40, 24, dtype=torch.bool)
BAD = [
    ({"masks": {"0": KEEP.T}}, ValueError, r"masks\['0'\] has shape \(24, 40\).*\(40, 24\)"),
    ({"masks": {"0": KEEP * 0.5}}, ValueError, r"masks\['0'\]"),
    ({"masks": {"0": "mask"}}, (TypeError, ValueError), r"masks\['0'\]"),
    ({"masks": {"00": KEEP}}, ValueError, "'00', which is no module.*did you mean '0'"),
    ({"masks": {"1": KEEP}}, ValueError, "GELU, which takes no weight mask"),
    ({"masks": [KEEP]}, TypeError, "masks must map"),
    ({"masks": {"0": KEEP}, "sample_inputs": X.T}, ValueError, "rejected sample_inputs.*shapes"),
    ({"sample_inputs": X.double()}, ValueError, "rejected sample_inputs.*dtype"),
    ({"sample_inputs": lambda m: m(X).sum().backward()}, ValueError, "run without gradients"),
    ({"sample_inputs": "text"}, TypeError, "sample_inputs must be.*not str"),
    ({"algo": "best"}, ValueError, "unknown algo 'best'"),
    ({"rows": [0]}, ValueError, "rows must be positive"),
    ({"rows": [2.5]}, ValueError, "rows must be positive"),
    ({"max_trials": 0}, ValueError, "max_trials"),
    ({"time_budget": -1}, ValueError, "time_budget"),
]


@pytest.mark.parametrize("already_tuned", [False, True])
@pytest.mark.parametrize(("options", "error", "message"), BAD, ids=[case[2][:20] for case in BAD])
def test_bad_input_names_its_cause_and_changes_nothing(options, error, message, already_tuned):
    model, twin = with_twin(mlp())
    if already_tuned:
        tuned(model, X)
    before = snapshot(model)
    with pytest.raises(error, match=message):
        sparta_tune.tune(model, **{"sample_inputs": X, **options})
    assert snapshot(model) == before
    close(run_sparse(model, X, kernels=2 * already_tuned), twin(X))


@pytest.mark.parametrize("call", ["refresh", "restore", "compress"])
def test_a_model_must_be_a_module(call):
    with pytest.raises(TypeError, match="Module, not Tensor"):
        getattr(sparta_tune, call)(X)


def test_tuning_again_adds_winners_and_keeps_the_earlier_ones():
    model, twin = with_twin(mlp())
    tuned(model, X)
    run_sparse(model, X[:1], kernels=0)
    tuned(model, X[:1], family="few_rows")
    for x in (X, X[:1]):
        close(run_sparse(model, x, kernels=2), twin(x))
    assert {winner.family for winner in sites(model)[0].operator.slot.winners} == {"unstructured", "few_rows"}


def test_a_given_mask_outlives_a_later_call_without_it():
    layer, keep = nn.Linear(24, 40), torch.rand(40, 24) < 0.2
    tuned(layer, X, masks={"": keep})
    tuned(layer, X[:2])
    close(run_sparse(layer, X), X @ (layer.weight * keep).T + layer.bias)


def test_restore_leaves_no_trace():
    model = mlp()
    before, parameters = snapshot(model), list(model.parameters())
    tuned(model, X)
    assert snapshot(model)[2] == before[2]
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    sparta_tune.restore(model)
    assert snapshot(model) == before
    run_sparse(model, X, kernels=0)


def test_load_binds_from_the_cache_with_other_values():
    model, other = with_twin(mlp())
    seed(model, X)
    other[0].weight.data *= 3
    expected = other(X)
    report = sparta_tune.load(other, X, strict=True)
    assert report.trials == 0 and report.speedup is None
    close(run_sparse(other, X, kernels=2), expected)


def test_load_names_what_differs_and_stays_dense():
    model = mlp()
    seed(model, X)
    twin, before = copy.deepcopy(model.double()), snapshot(model)
    with pytest.raises(LookupError, match="dtype is float64 here and float32 there"):
        sparta_tune.load(model, X.double(), strict=True)
    assert snapshot(model) == before
    with pytest.warns(UserWarning, match="dtype is float64 here"):
        report = sparta_tune.load(model, X.double())
    assert {layer.kernel for layer in report.layers} == {"dense"}
    close(run_sparse(model, X.double(), kernels=0), twin(X.double()))


def test_tuning_in_training_mode_leaves_statistics_gradients_modes_and_random_state():
    model = nn.Sequential(mlp(), nn.BatchNorm1d(17), nn.Dropout(), nn.Dropout().eval())
    model(X).sum().backward()
    seed(model, X, backward=True)
    state, grads = copy.deepcopy(model.state_dict()), [p.grad.clone() for p in model.parameters()]
    modes, randoms = [m.training for m in model.modules()], (torch.get_rng_state(), random.getstate())
    assert sparta_tune.tune(model, X, backward=True).speedup > 0
    close(model.state_dict(), state, 0)
    close([p.grad for p in model.parameters()], grads, 0)
    assert [m.training for m in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), randoms[0]) and random.getstate() == randoms[1]


def test_a_sample_that_runs_only_once_still_tunes():
    model, batches = mlp(), iter([X])
    seed(model, X)
    report = sparta_tune.tune(model, lambda m: m(next(batches)))
    assert report.speedup is None and re.search("not timed.*StopIteration", str(report))
    run_sparse(model, X, kernels=2)


def test_packed_data_adds_at_most_40_percent_at_90():
    """NumPy's arrays are traced, and the one packed tensor is counted by hand."""
    layer, x = pruned(nn.Linear(768, 768), 0.9), torch.randn(8, 768)
    seed(layer, x)
    sparta_tune.load(copy.deepcopy(layer), x)
    tracemalloc.start()
    sparta_tune.load(layer, x)
    layer.load_state_dict(layer.state_dict())
    run_sparse(layer, x)
    gc.collect()
    arrays = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    operator = sites(layer)[0].operator
    packed = operator.weight.packed(operator.slot.bindings[0].kernel, layer.weight)
    assert 0.2 < (arrays + packed.nbytes) / layer.weight.nbytes <= 0.4
