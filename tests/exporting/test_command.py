"""`sparta-tune export`."""

import json
import sys
from pathlib import Path

import pytest
import torch

import sparta_tune
from tests.exporting.serving import WITHOUT_TORCH, output_of, readme_code
from tests.pruning.models import saved_text_model


@torch.no_grad()
def test_a_sentence_model_is_served_by_its_readme(cli):
    library = pytest.importorskip("sentence_transformers")
    saved_text_model("bert", num_hidden_layers=1, max_position_embeddings=64)
    model = library.SentenceTransformer("saved", device="cpu")
    sparta_tune.save(model, "fast")
    Path("texts.txt").write_text("w1 w2 w3\r\nw4 w5\r\n", "utf-8-sig")
    said = cli("export", "fast", "--out", "served", "--text", "texts.txt").out
    assert "gives sentence_embedding: float32 [batch, " in said
    assert Path("served/1_Pooling/config.json").exists() and not list(Path("served").rglob("*.safetensors"))
    code = readme_code(Path("served"), "python").replace("A first text.", "w7 w8")
    code = WITHOUT_TORCH + code.replace("inputs)[0])", "inputs)[0][0].tolist())")
    found = json.loads(output_of([sys.executable, "-c", code], cwd="served"))
    assert found == pytest.approx(model.encode("w7 w8").tolist(), abs=1e-4)


def test_it_refuses_before_any_work(cli):
    sparta_tune.save(torch.nn.Linear(4, 4), "plain")
    for arguments, message in [
        ((".", "--out", "new"), "is not a folder of sparta_tune.save"),
        (("plain", "--out", "new"), "give --factory"),
        (("plain", "--out", "plain", "--factory", "mine:make"), "holds"),
    ]:
        assert message in cli.refuses("export", *arguments)
    assert not Path("new").exists()
