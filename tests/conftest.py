import shutil
from pathlib import Path

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", deadline=None, derandomize=True, max_examples=25, database=None)
settings.load_profile("quick")


def pytest_ignore_collect(collection_path, config):
    """A GPU machine may lack what the other tests import."""
    if config.option.markexpr == "gpu" and collection_path.parent.name == "tests":
        return collection_path.name != "cuda" or None
    return None


@pytest.fixture(scope="session")
def compiled_kernels(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(autouse=True)
def cache_dir(tmp_path_factory, monkeypatch, compiled_kernels):
    """Each test's default cache has no winners. Binaries carry over, to save compiling them again."""
    folder = tmp_path_factory.mktemp("cache")
    (folder / "kernels").symlink_to(compiled_kernels)
    monkeypatch.setenv("SPARTA_TUNE_CACHE", str(folder))
    monkeypatch.setenv("SPARTA_TUNE_IGNORE_BUSY", "1")  # or what is cached would depend on the machine's load
    monkeypatch.setenv("SPARTA_TUNE_TARGETS", "")  # a fleet's kernels would double the time of each `save`
    torch.manual_seed(0)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Torch counts every compiled `nn.Sequential` of a process against one limit on recompiles."""
    torch.compiler.reset()


@pytest.fixture(autouse=True, scope="session")
def shipped_logs_stay():
    """A job writes its log to tuning_logs/ in the working folder, so a test that runs one must leave ours."""
    folder = Path(__file__).parent.parent / "tuning_logs"
    before = set(folder.iterdir())
    yield
    assert set(folder.iterdir()) == before


def fixed_race(*times):
    """It runs each lap once, and gives these times."""
    return lambda laps, *_, **__: [ms for lap, ms in zip(laps, times, strict=True) if lap() is not None]


@pytest.fixture(autouse=True)
def winners_stay_bound(monkeypatch):
    """A tuned model takes half as long as dense, whatever the clock says."""
    monkeypatch.setattr("sparta_tune.model.judging.audit.race", fixed_race(1.0, 2.0))


@pytest.fixture
def kernels_win(monkeypatch):
    """So do the best candidate of a search, and each fused region."""
    monkeypatch.setattr("sparta_tune.tuning.playoff.Look.pays", lambda *_: True)
    for module in ("graph.search", "model.fusion.fusing"):
        monkeypatch.setattr(f"sparta_tune.{module}.race", fixed_race(1.0, 2.0))
