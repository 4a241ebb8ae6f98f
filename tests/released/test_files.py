"""Masks, checkpoints, job files, bundles and logs of release 0.1.0 open, and `--json` keeps its fields."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import sparta_tune
from sparta_tune import Mask
from sparta_tune.store import read_trials
from tests.released.cases import keep, linear, pruned
from tests.released.write import DOCUMENTS, FOLDER


def released(name):
    return json.loads((FOLDER / f"{name}.json").read_bytes())


def within(old, new, same=lambda old, new: old == new):
    """Whether `new` is `old`, apart from fields that were added."""
    if isinstance(old, dict):
        return all(key in new and within(value, new[key], same) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(within(a, b, same) for a, b in zip(old, new, strict=True))
    return same(old, new)


@pytest.fixture
def imported(cli, tmp_path, released_machine):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    assert "on this machine" not in cli("cache", "import", "bundle.zip").err


@pytest.mark.parametrize("name", ["mask.npz", "mask.npy", "mask.mtx", "mask.smtx", "heads.npz"])
def test_masks(name):
    expected = keep(2, 8, 24) if name == "heads.npz" else keep(96, 128, share=40)
    assert torch.equal(Mask.load(FOLDER / name).to_dense(), expected)


def test_a_csr_checkpoint_brings_its_pattern():
    layer = sparta_tune.compress(pruned(linear(), lambda *shape: keep(*shape, share=3)))
    layer.load_state_dict(load_file(FOLDER / "csr.safetensors"))
    weight = torch.arange(1.0, 961).view(40, 24) * keep(40, 24)
    assert torch.equal(layer(torch.eye(24)), weight.T + torch.arange(40))


def test_a_bundle_lists_as_it_did(cli, imported):
    assert within(released("cache-list")["winners"], cli("cache", "list", "--json").json["winners"])


def test_a_job_finds_its_winners_in_its_bundle(cli, imported):
    expected = released("run")
    expected |= {"cached": expected["tuned"], "tuned": 0, "trials": 0}
    expected["results"] = [result | {"status": "cached", "trials": 0} for result in expected["results"]]
    expected["results"][0]["config"] = {"vectors": 4}  # its successor has other knobs
    assert within(expected, cli("run", "job.toml", "--json").json)


@pytest.mark.parametrize("name", ["sweep", "doctor"])
def test_json_keeps_its_fields(cli, name):
    found = cli(*DOCUMENTS[name], "--json").json
    assert found["format"] == 1 and within(released(name), found, lambda old, new: type(old) is type(new))


def test_trial_logs_are_read_whole_and_drawn(cli, tmp_path):
    lines = [json.loads(line) for line in (FOLDER / "trials.jsonl").read_bytes().splitlines()]
    expected = [(line["family"], line["config"], line["ms"]) for line in lines if line["kind"] == "trial"]
    assert [(t.family, t.config, t.ms) for t in read_trials(FOLDER / "trials.jsonl")] == expected
    assert "wrote 3 searches" in cli("report", FOLDER / "trials.jsonl").out
    assert "mask.npz" in (tmp_path / "report.html").read_text("utf-8")
