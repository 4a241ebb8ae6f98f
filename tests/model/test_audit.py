"""The whole model decides. A clock that counts launches stands in for the real one."""

import dataclasses

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize

import sparta_tune
from sparta_tune.families import families
from sparta_tune.model.judging import audit
from sparta_tune.model.layers.discovery import sites
from sparta_tune.nn import CsrLinear
from sparta_tune.runtime.weights import CsrWeight
from tests.model.winners import close, launches, mlp, pruned, run_sparse, seed, tuned, with_twin

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(1))


@pytest.fixture
def winners_stay_bound():
    """Not here."""


@pytest.fixture
def costs(monkeypatch):
    """Sets the time of a run, as a function of the kernels that it launches."""

    def set_costs(seconds):
        def timed(run):
            with launches() as counts:
                run()
            return seconds(counts.total())

        monkeypatch.setattr("sparta_tune.model.samples.sample._SHORT_SECONDS", 0)
        monkeypatch.setattr(audit, "race", lambda laps, *_, **__: list(map(timed, laps)))

    return set_costs


@pytest.mark.parametrize(("times", "kept"), [([2, 1, 1], 2), ([2, 1, 3], 1), ([2, 3, 3], 0)])
def test_winners_are_unbound_until_the_model_is_no_slower(costs, times, kept):
    model, twin = with_twin(mlp())
    seed(model, X)
    costs(times.__getitem__)
    report = sparta_tune.tune(model, X)
    assert report.speedup == times[0] / times[kept] and report.error < 1e-5
    assert sum("the whole model took" in layer.reason for layer in report.layers) == 2 - kept
    close(run_sparse(model, X, kernels=kept), twin(X))


@pytest.mark.parametrize("call", [sparta_tune.tune, sparta_tune.load])
@pytest.mark.parametrize("pays", [False, True])
def test_a_computed_weight_keeps_its_kernel_only_at_rows_where_that_pays(costs, call, pays):
    model, x = mlp(), X.repeat(4, 1)
    parametrize.register_parametrization(model[0], "weight", nn.Hardshrink(1e-9))
    seed(model, x)
    verdicts = iter([1 if pays else 3])
    costs(lambda kernels: next(verdicts, 1) if kernels else 2)
    report = call(model, x)
    assert ("computed on each call" in report.layers[0].reason) != pays
    run_sparse(model, x, kernels=1 + pays)
    run_sparse(model, X, kernels=1)


@torch.no_grad()
def test_an_encoder_layer_gets_its_fused_path_back(costs, monkeypatch):
    layer, fused, fast = (
        nn.TransformerEncoderLayer(24, 2, 40, batch_first=True),
        [],
        torch._transformer_encoder_layer_fwd,
    )
    monkeypatch.setattr(torch, "_transformer_encoder_layer_fwd", lambda *args: fused.append(1) or fast(*args))
    pruned(layer.eval().self_attn.out_proj)
    expected = layer(X[None, :1])
    tuned(layer, X[None])
    fused.clear()
    close(run_sparse(layer, X[None, :1], kernels=0), expected)
    run_sparse(layer, X[None], kernels=1)
    assert len(fused) == 1
    costs(lambda kernels: 1 + kernels)
    assert "its fused path" in sparta_tune.tune(layer, X[None]).layers[0].reason
    fused.clear()
    run_sparse(layer, X[None], kernels=0)
    assert fused


def test_the_baseline_of_a_compressed_model_is_truly_dense_and_its_kernels_stay(costs, monkeypatch):
    model = sparta_tune.compress(mlp())
    seed(model, X)
    costs(lambda kernels: 1 + kernels)
    rebuilt, product = [], CsrWeight.linear
    monkeypatch.setattr(CsrWeight, "linear", lambda *args: rebuilt.append(1) or product(*args))
    report = sparta_tune.tune(model, X)
    assert isinstance(model[0], CsrLinear) and report.speedup == 1 / 3 and report.error < 1e-5
    assert len(rebuilt) == 2  # while the sample was recorded
    run_sparse(model, X, kernels=2)


@pytest.mark.parametrize("threads", [1, 3])
def test_load_binds_the_nearest_winner_and_says_so_unless_strict(threads):
    model, twin = with_twin(mlp())
    before, x = torch.get_num_threads(), X.repeat(5, 1)
    torch.set_num_threads(2)
    seed(model, X)
    torch.set_num_threads(threads)
    try:
        with pytest.raises(LookupError, match="rows is 64 here and 8 there"):
            sparta_tune.load(model, x, strict=True)
        report = sparta_tune.load(model, x)
        close(run_sparse(model, x, kernels=2), twin(x))
    finally:
        torch.set_num_threads(before)
    assert "tuned for 8 rows and 2 threads" in report.layers[0].reason and "nearest" in report.notes[0]


def test_buckets_share_a_plan_only_where_its_layout_is_the_same(monkeypatch):
    family = type(families("spmm", "cpu")["unstructured"])
    monkeypatch.setattr(family, "plan_key", lambda self, problem, *_: problem.rows < 16)
    layer = pruned(nn.Linear(24, 200))
    tuned(layer, X)
    (site,) = sites(layer)
    slot = site.operator.slot
    binding = slot.bindings[0]

    def kernel_for(rows):
        return slot.bind(
            dataclasses.replace(binding.problem, rows=rows), binding.device, binding.winner, binding.binary
        ).kernel

    assert kernel_for(1024) is kernel_for(2048) is not kernel_for(3)
