"""`fuse=True` through `tune`, `load` and a job. Which form wins a race is fixed here, and not timed."""

import copy
import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

import sparta_tune
from sparta_tune.graph import search
from sparta_tune.graph.capture import captures
from tests.conftest import fixed_race
from tests.graph.bound import run_fused
from tests.model.winners import close, pruned, seed

pytestmark = pytest.mark.usefixtures("kernels_win")


def mlp():
    return pruned(nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.Linear(40, 24)), 0.7).eval()


def tuned(model, x, **options):
    seed(model, x, precision=options.get("precision"))
    return sparta_tune.tune(model, x, fuse=True, max_trials=1, **options)


@pytest.mark.parametrize("precision", [None, "int8"])
def test_a_region_is_searched_reported_and_loaded(precision):
    model, x = mlp(), torch.randn(70, 24)
    twin, other = copy.deepcopy(model), copy.deepcopy(model)
    seed(model, x, precision=precision)
    with pytest.raises(LookupError, match="0 to 2"):
        sparta_tune.load(other, x, fuse=True, precision=precision, strict=True)
    assert not any("forward" in vars(module) for module in other.modules())

    report = tuned(model, x, precision=precision)
    (region,) = report.regions
    assert (region.name, region.op, region.speedup) == ("0 to 2", "chain", 2)
    assert "Fused kernels run in 1 of 1 regions" in str(report) and region.kernel in str(report)
    found, expected = run_fused(model, x, regions=1), twin(x).detach()
    assert report.error == pytest.approx(float((found - expected).norm() / expected.norm()), rel=1e-3)
    assert 0 < report.error < (0.03 if precision else 1e-5)

    assert sparta_tune.load(other, x, fuse=True, precision=precision, strict=True).regions[0].cached
    assert torch.equal(run_fused(other, x, regions=1), found)
    sparta_tune.tune(model, x, time_budget=0)
    assert not captures(model)


def test_a_region_that_loses_its_race_stays_unfused_in_the_cache_too(monkeypatch):
    monkeypatch.setattr(search, "race", fixed_race(3.0, 2.0))
    model, x = mlp(), torch.randn(70, 24)
    for report in (tuned(model, x), sparta_tune.load(model, x, fuse=True, strict=True)):
        assert report.regions[0].kernel == "unfused" and "no faster" in report.regions[0].reason
        assert not captures(model)


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList([mlp(), mlp()])
        self.blocks[1][1].register_forward_hook(lambda *_: None)

    def forward(self, x):
        x = self.blocks[0](x)
        return self.blocks[1](x if x.sum() > 0 else -x)


@pytest.mark.parametrize("why", ["blocks.1.1 has a hook", "graph breaks"])
def test_what_cannot_be_captured_whole_is_fused_in_parts(why):
    model, x = Branching(), torch.randn(70, 24)
    if "hook" not in why:
        model.blocks[1][1]._forward_hooks.clear()
    twin, report = copy.deepcopy(model), tuned(model, lambda model: model(x))
    assert why in str(report)
    close(run_fused(model, x, regions=1 if "hook" in why else 2), twin(x))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_torchs_encoder_still_drops_its_padding():
    layer = nn.TransformerEncoderLayer(24, 2, 40, batch_first=True)
    model, x = pruned(nn.TransformerEncoder(layer, 1)).eval(), torch.randn(4, 18, 24)
    twin, padding = copy.deepcopy(model), torch.arange(18) > torch.tensor([17, 3, 9, 12])[:, None]
    tuned(model, x)
    with torch.no_grad():
        close(run_fused(model, x, regions=3), twin(x))
        close(model(x, src_key_padding_mask=padding), twin(x, src_key_padding_mask=padding))


FACTORY = """
import torch
from tests.graph.test_tune import mlp

def build():
    torch.manual_seed(3)
    return mlp(), torch.randn(70, 24)
"""


def test_a_jobs_regions_travel_in_its_bundle(tmp_path, monkeypatch):
    from sparta_tune.cli.main import app

    monkeypatch.chdir(tmp_path)
    (tmp_path / "fused_factory.py").write_text(FACTORY)
    (job := tmp_path / "job.toml").write_text('max_trials = 1\n[[task]]\nfactory = "fused_factory:build"\n')
    torch.manual_seed(3)
    model, x = mlp(), torch.randn(70, 24)
    seed(model, x)

    def command(*words):
        result = CliRunner().invoke(app, list(map(str, words)), catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.stdout

    last = json.loads(command("run", job, "--fuse", "--json"))["results"][-1]
    assert (last["name"], last["op"], last["status"]) == ("build/0 to 2", "chain", "tuned")
    assert "3 winners" in command("cache", "export", tmp_path / "b.zip", "--job", job, "--fuse")
    command("cache", "import", tmp_path / "b.zip", "--cache-dir", tmp_path / "other")
    expected = model(x)
    report = sparta_tune.load(model, x, fuse=True, strict=True, cache_dir=tmp_path / "other")
    assert report.regions[0].kernel == last["kernel"] == "panels"
    close(run_fused(model, x, regions=1), expected)
