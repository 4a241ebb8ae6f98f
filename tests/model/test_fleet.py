"""One folder on processors with other instructions than those of the one that saved it."""

import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import sparta_tune
from sparta_tune.backends import Unavailable, cpu, open_device
from sparta_tune.graph.capture import captures
from sparta_tune.model.fleet import Fleet
from sparta_tune.store import Cache
from sparta_tune.store.winner import ANY
from tests.cli.helpers import cli, mask_file  # noqa: F401
from tests.tuning.helpers import assert_right, inputs, pruned

pytestmark = pytest.mark.skipif("avx2" not in open_device("cpu").targets, reason="it needs AVX2")


def mlp():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).eval()
    sparta_tune.sparsify.prune(model, 0.8)
    return model


def saved(folder, targets, **options):
    sparta_tune.tune(model := mlp(), torch.randn(40, 64), fuse=True, max_trials=1, **options)
    sparta_tune.save(model, folder, targets=targets)


def served(folder, tolerance):
    """The winner that runs, after a load with no warning."""
    dense, model, x = mlp(), mlp(), torch.randn(40, 64)
    with warnings.catch_warnings(action="error"):
        assert sparta_tune.load(model, cache_dir=folder).trials == 0
    with torch.no_grad():
        assert (model(x) - dense(x)).norm() < tolerance * dense(x).norm()
    (region,) = captures(model)[0].regions.values()
    assert region.slot.last is region.slot.bindings[0].kernel
    return region.slot.winners[0]


def remove_compiler(monkeypatch):
    def compiler(self):
        raise Unavailable("there is no compiler")

    monkeypatch.setattr(cpu.Cpu, "compiler", compiler)


def test_the_best_kernels_that_run_are_loaded_with_no_compiler(tmp_path, monkeypatch, kernels_win):
    monkeypatch.delenv("SPARTA_TUNE_TARGETS")
    saved(tmp_path, None, precision="int8")
    remove_compiler(monkeypatch)
    own = served(tmp_path, 0.03)
    assert own.key["target"] == open_device("cpu").target
    monkeypatch.setenv("SPARTA_TUNE_ISA", "avx2")
    narrow = served(tmp_path, 0.03)
    assert (narrow.key["target"], narrow.features, narrow.key["device"]) == ("avx2", [], own.key["device"])


def test_a_kernel_from_a_machine_that_could_not_run_it_is_checked_first(tmp_path, monkeypatch, kernels_win):
    monkeypatch.setenv("SPARTA_TUNE_ISA", "sse")
    saved(tmp_path, ["avx2", "neon"])
    cache = Cache(tmp_path)
    others = [winner for winner in cache.winners() if winner.key["target"] != "sse"]
    assert {(w.key["target"], w.key["device"], w.checked) for w in others} == {
        ("avx2", ANY, False),
        ("neon", ANY, False),
    }
    remove_compiler(monkeypatch)
    monkeypatch.setenv("SPARTA_TUNE_ISA", "avx2")
    chain, layer = (
        next(w for w in others if (w.key["target"], w.key["op"]) == ("avx2", op)) for op in ("chain", "spmm")
    )
    right = cache.binary(chain.binary)
    cache.put_binary(chain.binary, cache.binary(layer.binary))  # a kernel that has no activations
    assert served(tmp_path, 1e-5).key["target"] == "sse"
    cache.put_binary(chain.binary, right)
    assert served(tmp_path, 1e-5).key["target"] == "avx2" and cache.winner(chain.key).checked


def test_a_processor_that_runs_none_of_them_gets_the_cost_models_choice(tmp_path, monkeypatch, kernels_win):
    saved(tmp_path, [])
    monkeypatch.setenv("SPARTA_TUNE_ISA", "sse")
    winner = served(tmp_path, 1e-5)
    assert (winner.key["target"], winner.key["device"], winner.checked) == ("sse", ANY, True)
    remove_compiler(monkeypatch)
    assert served(tmp_path, 1e-5) == winner


def test_a_jobs_bundle_serves_another_target(cli, monkeypatch, kernels_win):  # noqa: F811
    Path("job.toml").write_text(f'max_trials = 1\n[[task]]\nfiles = "{mask_file()}"\nrows = 8')
    cli("run", "job.toml")
    assert "needs --job" in cli.refuses("cache", "export", "all.zip", "--targets", "neon")
    cli("cache", "export", "all.zip", "--job", "job.toml", "--targets", "sse,neon")
    assert "1 of them will not run" in cli("cache", "import", "all.zip", "--cache-dir", "new").err
    remove_compiler(monkeypatch)
    monkeypatch.setenv("SPARTA_TUNE_ISA", "sse")
    report = sparta_tune.load(layer := pruned(), inputs(), cache_dir="new", strict=True)
    assert report.layers[0].kernel != "dense"
    assert_right(layer)


def test_the_setting_narrows_kernels_and_their_worker(monkeypatch):
    monkeypatch.setenv("SPARTA_TUNE_ISA", "SSE")
    device = open_device("cpu")
    assert (device.lanes, device.features, device.environment()["ATEN_CPU_CAPABILITY"]) == (
        4,
        set(),
        "default",
    )
    for name, message in [
        ("avx3", "no instruction set"),
        ("avx2+dot", "no feature 'dot'"),
        ("neon", "finds only"),
    ]:
        monkeypatch.setenv("SPARTA_TUNE_ISA", name)
        with pytest.raises(ValueError, match=f"SPARTA_TUNE_ISA.*{message}"):
            open_device("cpu")


def test_targets_are_ordered_and_leave_out_the_machines_own(monkeypatch):
    monkeypatch.setenv("SPARTA_TUNE_ISA", "avx2")
    assert Fleet("sse, avx2,avx2+avx_vnni avx512", Cache()).targets == ["avx512", "avx2+avx_vnni", "sse"]
    monkeypatch.delenv("SPARTA_TUNE_TARGETS")
    assert Fleet(None, Cache()).targets == []
