"""`precision` and `max_error` in the command and in job files."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import sparta_tune
from sparta_tune.jobs.results import Item
from sparta_tune.jobs.spec import make_job
from sparta_tune.jobs.tasks import items
from sparta_tune.model.binding.survey import Survey
from sparta_tune.store import Cache
from tests.cli.helpers import mask_file
from tests.model.winners import seed
from tests.tuning.helpers import WIDTH, inputs, pruned

FACTORY = '[[task]]\nfactory = "tests.jobs.test_precision:{}"\n'
FILES = '[[task]]\nfiles = "model.pt"\nrows = 8\n'


@pytest.fixture(autouse=True)
def real_families(offer, monkeypatch):
    monkeypatch.delenv("SPARTA_TUNE_FAMILIES")


def half_pruned():
    torch.manual_seed(0)
    return nn.Sequential(pruned(), nn.Linear(WIDTH, 17)), inputs()


def silent():
    model, x = half_pruned()
    model.register_forward_hook(lambda *_: "no tensor")
    return model, x


def write(text):
    torch.save(half_pruned()[0].state_dict(), "model.pt")
    Path("job.toml").write_text(text)
    return "job.toml"


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "precision", ["int8", "bfloat16", {"*": "int8", "linear2": None}, {"self_attn.in_proj_weight[k]": "int8"}]
)
def test_a_checkpoint_poses_what_its_model_does(tmp_path, precision, dtype, backward):
    model = nn.TransformerEncoderLayer(WIDTH, 2, 40, dropout=0, batch_first=True, dtype=dtype)
    sparta_tune.sparsify.prune(model.linear1, 0.8)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    task = {"files": "model.pt", "rows": 8, "precision": precision, "backward": backward}
    posed = {x.problem for x in items(make_job({"task": [task]}, tmp_path), tmp_path) if isinstance(x, Item)}
    x = torch.randn(2, 4, WIDTH, dtype=dtype, requires_grad=backward)
    assert posed == {task.problem for task in Survey(model, x, None, (), backward, precision).tasks}


def test_load_finds_what_the_command_tuned_and_exported(cli, tmp_path):
    job = write(FILES)
    results = cli("tune", "model.pt", "--rows", 8, "--precision", "int8", "--max-trials", 1, "--json").json
    assert [result["allowed_precision"] for result in results["results"]] == ["int8"] * 2
    assert "has no winner for 0.weight" in cli.refuses("cache", "export", "out.zip", "--job", job)
    assert "exported 2 winners" in cli("cache", "export", "out.zip", "--job", job, "--precision", "int8").out
    cli("cache", "import", "out.zip", "--cache-dir", "other")
    report = sparta_tune.load(*half_pruned(), precision="int8", strict=True, cache_dir="other")
    assert [(layer.kernel, layer.precision) for layer in report.layers] == [
        (result["kernel"], result["precision"]) for result in results["results"]
    ]
    assert cli("run", job, "--precision", "int8", "--json").json["cached"] == 2


@pytest.mark.parametrize(("most", "expected"), [(0.5, "int8"), (1e-5, None)])
@torch.no_grad()
def test_max_error_gives_the_precisions_that_keep_load_within_it(cli, most, expected):
    for precision, family in {"int8": "dense_int8", "bfloat16": "pairs_bfloat16", None: "dense"}.items():
        seed(*half_pruned(), precision=precision, family=family)
    job = write(FACTORY.format("half_pruned") + f'precision = "int8"\nmax_error = {most}')
    *layers, verdict = cli("run", job, "--json", "--time-budget", 0).json["results"]
    assert [layer["status"] for layer in layers] == ["cached"] * 5
    assert verdict["precisions"]["0"] == expected or verdict["error"] < 1e-6  # a CPU may have no bfloat16
    model, x = half_pruned()
    exact = model(x)
    sparta_tune.load(model, x, precision=verdict["precisions"], strict=True)
    error = float((model(x) - exact).norm() / exact.norm())
    assert error <= most and verdict["error"] == pytest.approx(error, rel=1e-3, abs=1e-9)
    assert (error > 1e-4) == (expected == "int8")
    assert "exported 5 winners" in cli("cache", "export", "out.zip", "--job", job).out


def test_max_error_is_left_when_the_time_runs_out(cli):
    job = write(FACTORY.format("half_pruned") + 'precision = "int8"\nmax_error = 0.1')
    verdict = cli("run", job, "--json", "--time-budget", 0).json["results"][-1]
    assert (verdict["status"], verdict["precisions"]) == ("left", {})


def test_an_operator_takes_a_precision(cli):
    task = {"operator": "linear", "mask": mask_file(), "shapes": [[8, WIDTH]], "precision": "int8"}
    assert [item.problem.precision for item in items(make_job({"task": [task]}, Path()), Path())] == ["int8"]


def test_full_stands_for_none(cli):
    printed = cli("run", write(FILES + 'precision = { "*" = "int8", 1 = "full" }'), "--check").out
    assert json.loads(printed)["task"][0]["precision"] == {"*": "int8", "1": None}


@pytest.mark.parametrize(
    ("text", "message", "status"),
    [
        (FILES + 'precision = "int4"', "task 1, precision: expected bfloat16, int8 or full, found 'int4'", 2),
        (FILES + 'precision.a.b = "int8"', 'put a name with dots in "quotes"', 2),
        (FILES + "max_error = 0.1", "max_error: only a factory's model has outputs to judge", 2),
        ('precision = "int8"\n' + FILES, "precision: unknown key (it goes in a task)", 2),
        (FACTORY.format("half_pruned") + "max_error = nan", "max_error: input should be greater", 2),
        (FILES + 'precision.head = "int8"', "precision names 'head', which matches no layer", 1),
        (
            FACTORY.format("silent") + 'precision = "int8"\nmax_error = 0.1',
            "needs an output to judge",
            1,
        ),
    ],
)
def test_a_fault_is_named_and_nothing_is_tuned(cli, text, message, status):
    assert message in cli.refuses("run", write(text), status=status)
    assert not list(Cache().winners())
