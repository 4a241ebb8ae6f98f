"""Pickled models, checkpoints and caches of release 0.1.0 give its results, on kernels."""

import pickle
import shutil
import warnings

import pytest
import torch

import sparta_tune
from tests.model.winners import close, launches
from tests.released import cases
from tests.released.write import FOLDER, unpacked

PICKLED = [name for name in cases.CASES if name != "torch_ao"]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    return unpacked(FOLDER, tmp_path_factory.mktemp("released"))


@pytest.fixture(autouse=True)
def with_successors(stored, compiled_kernels):
    """The stored caches share the kernels that take the place of their own."""
    for folder in stored.glob("cache/*/kernels"):
        if not folder.is_symlink():
            shutil.copytree(folder, compiled_kernels, dirs_exist_ok=True)
            shutil.rmtree(folder)
            folder.symlink_to(compiled_kernels)


def check(model, facts, kernels=True):
    with launches() as counts:
        found = cases.results(model, facts["inputs"], backward=len(facts["expected"]) > 1)
    close(found, facts["expected"], 2e-5 if found[0].dtype is torch.float32 else 2e-2)
    assert dict(counts) == (facts["launches"] if kernels else {})


def load(model, name, stored, facts):
    options = cases.build(name).options
    report = sparta_tune.load(
        model, facts["inputs"], cache_dir=stored / "cache" / name, strict=True, **options
    )
    for x, (*place, family, config) in zip(report.layers, facts["winners"], strict=True):
        assert [x.name, x.rows, x.direction, x.op] == place and (x.kernel == "dense") == (family == "dense")
        assert x.kernel == family or family == "compact"
        assert x.config.items() <= config.items() or x.op in ("spmm", "conv2d")  # those have new knobs


@pytest.mark.parametrize("name", PICKLED)
def test_a_pickled_model_runs_its_own_kernels(name, stored, released_machine):
    facts = torch.load(stored / f"{name}.facts.pt")
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = torch.load(stored / f"{name}.pt", weights_only=False)
    again = pickle.loads(pickle.dumps(model))
    close(model.state_dict(keep_vars=True), facts["state"], 0)
    check(model, facts)
    check(again, facts)


@pytest.mark.parametrize("name", PICKLED)
@pytest.mark.filterwarnings("ignore:a saved model runs dense")
def test_a_pickled_model_is_right_on_other_hardware_and_loads_again(name, stored, released_machine):
    facts = torch.load(stored / f"{name}.facts.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("platform.machine", lambda: "riscv64")
        model = torch.load(stored / f"{name}.pt", weights_only=False)
    check(model, facts, kernels=False)
    load(model, name, stored, facts)
    check(model, facts)
    sparta_tune.restore(model)
    with launches() as counts:
        cases.results(model, facts["inputs"], backward=False)
    assert not counts


@pytest.mark.parametrize("name", cases.CASES)
def test_a_new_model_takes_the_checkpoint_and_finds_the_winners(name, stored, released_machine):
    facts, model = torch.load(stored / f"{name}.facts.pt"), cases.build(name).model
    model.load_state_dict(facts["state"], strict=False)  # torch.ao saves no mask
    close(model.state_dict(keep_vars=True), facts["state"], 0)
    load(model, name, stored, facts)
    check(model, facts)


def test_a_pickled_mask_and_report(stored):
    objects = pickle.loads((stored / "objects.pickle").read_bytes())
    assert objects["mask"] == sparta_tune.Mask(cases.keep(2, 8, 24))
    assert "unstructured" in str(objects["report"])
    assert {x["kernel"] for x in objects["report"].to_dict()["layers"]} == {"unstructured", "dots"}
