"""`sparta-tune optimize`, its job, and the files that they read."""

import json
from pathlib import Path

import pytest
import torch

import sparta_tune
from sparta_tune.jobs import optimizing
from sparta_tune.jobs.examples import read_examples
from tests.optimizing.conftest import sentences
from tests.optimizing.models import saved, zeros
from tests.pruning.models import saved_text_model

TEXTS = sentences(300)


@pytest.mark.parametrize(
    "content",
    [
        'text,label\n"a, b",1\nc d,0\n',
        "\ufeffid;Text;Label\r\n7;a, b;1\r\n\r\n;;\r\n8; c d ;0\r\n",
        "sep=|\nlabel|text\n1|a, b\n0|c d",
        "text\tlabel\t\na, b\t1\t\nc d\t0\t\n\t1\t\n",
    ],
)
def test_a_table_is_the_same_however_it_was_saved(content):
    Path("own.csv").write_bytes(content.encode())
    assert [one[:2] for one in read_examples(Path("own.csv"))] == [(("a, b",), "1"), (("c d",), "0")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("text\na, b\n", "line 2 has 2 cells"),
        ("a b,1\nc d,0\n", "names its columns"),
        ('text,label\n"a b,1\nc d,0\n', "check its quotes"),
        ("text,mood\na b,glad\n", "--columns"),
        ("text,label\n", "holds no text"),
    ],
)
def test_an_unclear_table_is_refused(content, message):
    Path("own.csv").write_text(content)
    with pytest.raises(ValueError, match=message):
        read_examples(Path("own.csv"))


@pytest.mark.usefixtures("no_kernels")
def test_the_command_judges_by_labels_that_it_does_not_learn_from(cli, monkeypatch):
    model, tokenizer = saved("AutoModelForSequenceClassification")
    labels = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.argmax(1).tolist()
    rows = (f"{text},LABEL_{label}" for text, label in zip(TEXTS, labels, strict=True))
    Path("own.csv").write_text("\n".join(["text,label", *rows]))
    given, optimize = [], optimizing.optimize
    monkeypatch.setattr(optimizing, "optimize", lambda m, t, **own: given.extend(t) or optimize(m, t, **own))
    options = "--text", "own.csv", "--out", "fast", "--keep", "0.9", "--plot", "a.png"
    found = cli("optimize", "saved", *options, "--json").json
    assert found["terms"] == "the metric, over the dense model's 1" and found["quality"] >= 0.9
    assert len(given) == 150 and Path("a.png").exists() and Path("fast/tokenizer.json").exists()
    assert zeros(type(model).from_pretrained("fast")) > 16


@pytest.mark.usefixtures("no_kernels")
def test_a_job_optimizes_once_for_each_request(cli):
    saved()
    Path("own.txt").write_text("\n".join(TEXTS))
    statuses = []
    for keep in (0.9, 0.9, 0.8):
        Path("job.toml").write_text(
            f'[[task]]\noptimize = "saved"\ntext = "own.txt"\nout = "fast"\nkeep = {keep}'
        )
        statuses += [
            result["status"] for result in json.loads(cli(*["run", "job.toml", "--json"]).out)["results"]
        ]
    assert statuses == ["tuned", "cached", "tuned"]
    assert json.loads(Path("fast/report.json").read_text())["keep"] == 0.8


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("saved --text absent.txt --out fast", "--text: there is no file"),
        ("./absent --text own.txt --out fast", "neither a model's folder"),
        ("saved --text own.txt --out saved", "which sparta_tune did not save"),
        ("saved --text own.txt --out fast --keep 99", "--keep"),
        ("saved --text own.csv --out fast", "own.csv, line"),
    ],
)
def test_the_command_refuses_before_any_work(cli, options, message):
    saved("AutoModelForSequenceClassification")
    Path("own.csv").write_text("\n".join(["text,label", *(f"{text},7" for text in TEXTS)]))
    assert message in cli("optimize", *options.split(), status=2).err and not Path("fast").exists()


@pytest.mark.usefixtures("no_kernels")
def test_labels_that_the_dense_model_does_not_know_are_refused(cli):
    model, tokenizer = saved("AutoModelForSequenceClassification")
    labels = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits.argmin(1).tolist()
    Path("own.csv").write_text("\n".join(["text,label", *map("{},{}".format, TEXTS, labels)]))
    assert "guessing would score" in cli("optimize", "saved", "--text", "own.csv", "--out", "a", status=2).err


@pytest.mark.usefixtures("kernels_win")
def test_tune_fuses_a_model_by_its_name_for_load(cli):
    model, _ = saved_text_model("bert", num_hidden_layers=1)
    sparta_tune.sparsify.prune(model, 0.8, exclude="pooler")
    model.save_pretrained("saved")
    found = cli(
        "tune", "saved", "--rows", "16", "--tokens", "8", "--fuse", "--max-trials", "1", "--json"
    ).json
    assert "chain" in {result["op"] for result in found["results"] if result["status"] == "tuned"}
    ids = torch.randint(50, (2, 8))
    report = sparta_tune.load(model, {"input_ids": ids, "attention_mask": ids >= 0}, fuse=True, strict=True)
    assert report.regions and all(region.cached for region in report.regions)


def test_tune_fetches_what_looks_like_a_hub_name(cli, monkeypatch):
    saved()
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: {"org/name": "saved"}[name])
    assert "none of its" in cli("tune", "org/name", "--rows", "4").out
    assert "no folder 'org/other'" in cli("tune", "org/other", "--rows", "4", status=2).err
