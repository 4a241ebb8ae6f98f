import math
import shutil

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
    torch.manual_seed(0)
    yield folder
    shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture(autouse=True)
def fresh_compiler():
    """Torch counts every compiled `nn.Sequential` of a process against one limit on recompiles."""
    torch.compiler.reset()


@pytest.fixture(autouse=True)
def winners_stay_bound(monkeypatch):
    """Or whether a tiny model runs its kernels would depend on the clock."""
    for name, value in {
        "_PAYS": math.inf,
        "_SLOWER": math.inf,
        "_MODULE_SECONDS": 0,
        "_MODEL_SECONDS": 0,
    }.items():
        monkeypatch.setattr(f"sparta_tune.model.audit.{name}", value)


@pytest.fixture
def kernels_win(monkeypatch):
    """Each race is run, and the kernel wins it whatever the clock says."""
    monkeypatch.setattr("sparta_tune.tuning.playoff.Look.pays", True)
    monkeypatch.setattr(
        "sparta_tune.graph.search._in_turn",
        lambda runs, *_: [ms for run, ms in zip(runs, (1.0, 2.0), strict=True) if run()],
    )
    for module in ("fusing", "audit"):
        monkeypatch.setattr(
            f"sparta_tune.model.{module}.duel", lambda first, second, *_: (first() * 0 + 1, second() * 0 + 2)
        )
