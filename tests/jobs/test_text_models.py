"""Text files, and text models from their folders to the folders that are deployed."""

import copy
import importlib.util
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import sparta_tune
from sparta_tune import sparsify
from sparta_tune.jobs import text_models
from sparta_tune.jobs.text_models import TextModel, read_text
from tests.pruning.models import saved_text_model

TEXTS = ["w1 w2 w3", "w9", "w40 w7 w7 w8 w30 w31"]
RELOAD = """
import json, sys
from sentence_transformers import SentenceTransformer
print(json.dumps(SentenceTransformer("deployed").encode(sys.argv[1:]).tolist()))
"""


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_text_is_the_same_however_it_was_saved(encoding, newline):
    Path("corpus.txt").write_text("Größe\n語\n", encoding, newline=newline)
    assert read_text("corpus.txt") == "Größe\n語\n"


def test_a_long_text_is_cut_between_characters(monkeypatch):
    monkeypatch.setattr(text_models, "_MOST_CHARACTERS", 30000)
    Path("corpus.txt").write_text("語" * 100000, "utf-8")
    assert read_text(Path("corpus.txt")) == "語" * 30000


def sentence_model(kind, mode, dense=False):
    """It is saved as "sentences". Also gives the texts that the metric holds out."""
    library = pytest.importorskip("sentence_transformers")
    modules = pytest.importorskip("sentence_transformers.sentence_transformer.modules")
    _, end = saved_text_model(kind)
    tail = [modules.Pooling(16, mode), *[modules.Dense(16, 6)] * dense, modules.Normalize()]
    whole = library.SentenceTransformer(modules=[modules.Transformer("saved"), *tail], device="cpu")
    whole.save("sentences", create_model_card=False)
    return whole, [" ".join(f"w{index - 1}" for index in row) for row in end.view(4, 64).tolist()]


def pruned_twins(task, whole):
    model, twin = copy.deepcopy(task.model), copy.deepcopy(whole)
    for each in (model, twin[0]):
        sparsify.prune(each, 0.5)
    return model, twin


@pytest.mark.parametrize(
    ("kind", "mode", "dense"),
    [("bert", "mean", False), ("bert", "cls", False), ("bert", "mean", True), ("llama", "lasttoken", False)],
)
def test_the_metric_compares_the_models_own_embeddings(kind, mode, dense):
    whole, texts = sentence_model(kind, mode, dense)
    if kind == "llama":  # as the configs of such models have it
        Path("sentences/config.json").write_bytes(Path("saved/config.json").read_bytes())
    task = TextModel("sentences", read_text("own.txt"))
    model, twin = pruned_twins(task, whole)
    expected = torch.cosine_similarity(*(m.encode(texts, convert_to_tensor=True) for m in (twin, whole)))
    assert task.metric()(model) == pytest.approx(expected.mean().item(), abs=1e-5)


def test_only_pooling_other_than_the_mean_needs_sentence_transformers(monkeypatch):
    tasks = []
    for mode in ("mean", "max"):
        sentence_model("bert", mode)
        tasks.append(TextModel("sentences", read_text("own.txt")))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    assert tasks[0].metric()(tasks[0].model) == pytest.approx(1)
    with pytest.raises(ImportError, match="pip install sentence-transformers"):
        tasks[1].metric()


def test_a_saved_folder_gives_the_same_embeddings_in_another_process():
    whole, _ = sentence_model("bert", "max", dense=True)
    task = TextModel("sentences", read_text("own.txt"))
    model, twin = pruned_twins(task, whole)
    sparta_tune.save(model, "deployed")
    found = torch.tensor(json.loads(subprocess.check_output([sys.executable, "-c", RELOAD, *TEXTS])))
    torch.testing.assert_close(found, twin.encode(TEXTS, convert_to_tensor=True))
    assert torch.pdist(found).min() > 0.01

    plain = TextModel("saved", read_text("own.txt"))
    sparta_tune.save(plain.model, "deployed")
    assert not Path("deployed/modules.json").exists()


def test_the_metric_leaves_the_model_as_it_was():
    saved_text_model("llama")
    task = TextModel("saved", read_text("own.txt"))
    task.model.register_buffer("calls", torch.zeros(()))
    task.model.register_forward_pre_hook(lambda model, _: model.calls.add_(1) and None)
    task.metric()(task.model.train())
    assert task.model.calls == 0 and task.model.training
