"""`tune` with the CUDA families: search, cache, binding, packing and both passes, on the emulated GPU."""

import pickle
from dataclasses import replace

import pytest
import torch

import sparta_tune
from benchmarks import gpu as benchmark
from sparta_tune import families
from sparta_tune.backends import Unavailable, cpu
from sparta_tune.graph.chains import ChainRegion
from sparta_tune.graph.towers.layout import Layout, Masks, Sight
from sparta_tune.model.layers.patch import patch_of
from sparta_tune.ops.chain import Chain
from tests.cuda import scenarios
from tests.cuda.emulator import needs_compiler

pytestmark = [pytest.mark.cuda_host, needs_compiler]


@pytest.mark.parametrize("scenario", scenarios.ALL)
def test_tuned_modules_run_cuda_kernels_in_both_passes(emulated, scenario):
    report = scenario("cpu", 48, algo="grid", max_trials=4)
    assert {layer.direction for layer in report.layers} == {"forward", "backward"}
    assert {layer.kernel for layer in report.layers} <= {"block", "staged", "gemv", "gather", "elementwise"}


def test_a_model_keeps_working_where_the_extra_is_missing(monkeypatch):
    def unavailable(_):
        raise Unavailable("sparse kernels on a GPU need the cuda extra")

    monkeypatch.setattr(cpu, "open_device", unavailable)
    layer, _ = scenarios.pruned_linear("cpu", 48)
    x = torch.randn(4, 48, dtype=scenarios.DTYPE)
    before = layer(x)
    with pytest.warns(UserWarning, match="stays dense: .*the cuda extra"):
        sparta_tune.tune(layer, x)
    assert torch.equal(layer(x), before)


def test_the_benchmark_measures_its_workloads(emulated, cache_dir, monkeypatch):
    """At a tiny size, and without the peers that compile."""
    monkeypatch.setattr(benchmark, "LAP", 1)
    for build in benchmark.workloads(torch.device("cpu"), shrink=64):
        workload = build()
        workload.peers = workload.peers[:1]
        (row,) = benchmark.measure(workload, cache_dir, seconds=0, algo="grid", max_trials=1)
        assert row.tuned_ms > 0
        assert row.peer_ms > 0, row
    assert list((cache_dir / "logs").glob("*.jsonl"))


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_the_benchmark_says_when_there_is_no_gpu(capsys):
    benchmark.main()
    assert "Skipped" in capsys.readouterr().out


def test_a_pickle_from_other_sources_is_compiled_again_from_its_config(emulated, monkeypatch):
    layer, _ = scenarios.pruned_linear("cpu", 48)
    x = torch.randn(4, 48, dtype=scenarios.DTYPE)
    sparta_tune.tune(layer, x, algo="grid", max_trials=2)
    slot = patch_of(layer).operators["weight"][0].slot
    slot.set_bindings(
        replace(b, winner=replace(b.winner, source="old"), binary=b"old") for b in slot.bindings
    )
    expected, saved = layer(x), pickle.dumps(layer)
    loaded = pickle.loads(saved)
    emulated.api.launches = []
    assert torch.equal(loaded(x), expected)
    assert emulated.api.launches

    monkeypatch.setattr("sparta_tune.tuning.check._Reference.mismatch", lambda *_: "an entry is off")
    with pytest.warns(UserWarning, match="runs dense .* could not be rebuilt: an entry is off"):
        scenarios.assert_close(pickle.loads(saved)(x), expected.double())


@pytest.mark.parametrize("scenario", [scenarios.bitmap_llama, scenarios.int8_llama])
def test_a_compressed_language_model_generates_from_its_bitmaps(emulated, scenario):
    report = scenario("cpu", algo="grid", max_trials=1)
    assert {layer.kernel for layer in report.layers} == {"in_place"}
    assert emulated.api.launches[-1].name == "bitmap_tuned"


def test_a_float32_model_runs_the_bfloat16_kernels(emulated, monkeypatch):
    offered = families._package_families
    wanted = ("dense", "gemv_bfloat16")
    monkeypatch.setattr(families, "_package_families", lambda k: [f for f in offered(k) if f.name in wanted])
    report = scenarios.in_bfloat16("cpu", algo="grid", max_trials=1)
    assert {(layer.kernel, layer.precision) for layer in report.layers} == {("gemv_bfloat16", "bfloat16")}


def test_fuse_puts_the_activation_in_the_layers_kernel(emulated, monkeypatch):
    monkeypatch.setattr("sparta_tune.graph.chains.is_queued", lambda tensor: True)
    monkeypatch.setattr("sparta_tune.graph.search._PAYS", 0)
    monkeypatch.setattr("sparta_tune.model.fusion.fusing._SLOWER", torch.inf)
    ran, launch = [], ChainRegion.launch
    monkeypatch.setattr(ChainRegion, "launch", lambda *args: ran.append(args[0]) or launch(*args))
    asked, packed = [], ChainRegion.packed
    monkeypatch.setattr(ChainRegion, "packed", lambda *args: asked.append(args[1:]) or packed(*args))
    scenarios.fused("cpu", algo="grid", max_trials=3)
    region, (kernel, stored) = ran[-1], asked[-1]
    assert [step.kind for step in Chain.of(region.settings).steps] == ["input", "linear", "gelu"]
    assert kernel.family in ("block", "gemv", "staged")
    assert region.slot.active
    monkeypatch.setattr("sparta_tune.graph.region.is_capturing", lambda tensor: True)
    assert region.packed(kernel, stored) is None  # a CUDA graph would replay an old copy


def test_dead_heads_become_smaller_layers(emulated, monkeypatch):
    monkeypatch.setattr("sparta_tune.graph.chains.is_queued", lambda tensor: True)
    scenarios.dead_heads("cpu", algo="grid", max_trials=1)


def test_a_layout_never_reads_a_mask_that_is_on_another_device():
    like, mask = torch.empty(3, 7, 8, device="meta"), torch.empty(3, 4, 7, 7, device="meta")
    sights = [Sight(0, None, False, is_picked, (1, 3)) for is_picked in (False, True)]
    layout = Layout(like, sights, Masks([mask], [], -1))
    assert [t.shape for t in layout.operands[1::2]] == [
        (3, 2, 7, 7),
        (3, 2, 1, 7),
    ] and layout.picks.shape == (3,)
    assert layout.unpack(layout.pack(like)).shape == like.shape
