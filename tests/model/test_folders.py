"""`save`, and opening what it wrote."""

import copy
import json
import warnings
from pathlib import Path

import pytest
import torch
from torch import nn

import sparta_tune
from sparta_tune.graph.capture import captures
from sparta_tune.model.folders import recipe
from sparta_tune.model.samples.calls import Call
from tests.model.winners import mlp, pruned, run_sparse, tuned
from tests.pruning.models import padded, same_weights, saved_text_model, tiny

X = torch.randn(8, 24, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved_mlp(folder="fast", x=X, **options):
    model = mlp().eval()
    tuned(model, x, **options)
    sparta_tune.save(model, folder)
    return model


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def test_a_plain_model_gets_its_weights_precision_and_smoothing_back():
    x = X * torch.where(torch.arange(24) == 3, 300, 1)
    model, served = saved_mlp(x=x, family="dense_int8", precision="int8"), mlp()
    assert sparta_tune.model.layers.discovery.sites(model)[0].operator.weight.smoothing is not None
    report = sparta_tune.load(served, cache_dir="fast", strict=True)
    assert set(report.precisions.values()) == {"int8"} and not served.training
    assert torch.equal(run_sparse(served, x), model(x))
    sparta_tune.restore(served)
    assert sparta_tune.load(served, x, cache_dir="fast", strict=True).precisions == report.precisions
    sparta_tune.save(served, "fast")
    assert torch.equal(run_sparse(served, x), model(x))


@pytest.mark.usefixtures("kernels_win")
def test_a_sentence_model_opens_fused_as_itself_and_as_its_transformer():
    library = pytest.importorskip("sentence_transformers")
    transformers = pytest.importorskip("transformers")
    saved_text_model("bert", num_hidden_layers=1)
    model, texts = library.SentenceTransformer("saved", device="cpu").eval(), ["w1 w2 w3 w4", "w9"]
    inputs = model.tokenizer(texts, padding=True, return_tensors="pt")
    options = {"precision": "int8", "fuse": True, "skip_padding": True, "max_trials": 1}
    sparta_tune.tune(model.transformers_model, {**inputs, "return_dict": True}, **options)
    sparta_tune.save(model, "fast")
    served = sparta_tune.from_pretrained(library.SentenceTransformer, "fast")
    traces = list(captures(served)[0].traces)
    assert (served.encode(texts) == model.encode(texts)).all() and captures(served)[0].traces == traces
    inner = sparta_tune.from_pretrained(transformers.AutoModel, "fast")
    assert inner(**inputs)[0][0].all() and "unfused" not in sparta_tune.last_call(inner).regions.values()


def test_a_language_model_is_saved_from_generate():
    model, ids = pruned(tiny("llama", num_hidden_layers=1)), torch.arange(5, 13)[None]
    tuned(model, lambda m: m.generate(ids, max_new_tokens=2))
    sparta_tune.save(model, "fast")
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "no winner")
        served = sparta_tune.from_pretrained(type(model), "fast")
    assert torch.equal(run_sparse(served, ids).logits, model(ids).logits)


def test_a_recipe_has_shapes_and_masks_and_none_of_the_data():
    given = {**padded(0), "pixels": X, "again": X, "texts": ["secret words"], "mode": "mean"}
    made = recipe.made(nn.Identity(), [Call("", (given,), {})], (), False, False, False)
    assert "secret" not in str(made) and f"{X[0, 0]:.3f}"[:-1] not in str(made)
    (found,) = made.sample(torch.device("cpu"))(nn.Identity())
    assert torch.equal(found["attention_mask"], given["attention_mask"]) and found["mode"] == "mean"
    assert torch.equal(found["input_ids"], given["input_ids"].clamp(max=3))
    assert found["pixels"] is found["again"] and found["pixels"].shape == X.shape


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda: Path("fast/model.safetensors").write_bytes(b"other"), "not the file that was saved"),
        (lambda: Path("fast/sparta_tune/smoothing.safetensors").unlink(), "lacks sparta_tune/smoothing"),
        (lambda: Path("fast/sparta_tune.json").write_text("{"), "is damaged"),
        (lambda: Path("fast/sparta_tune.json").write_text(json.dumps({"format": 2})), "in format 2"),
        (lambda: Path("fast/sparta_tune.json").unlink(), "needs sample_inputs"),
    ],
)
def test_a_damaged_folder_is_refused(damage, message):
    saved_mlp()
    damage()
    with pytest.raises((ValueError, OSError), match=message):
        sparta_tune.load(mlp(), cache_dir="fast")


@pytest.mark.parametrize("make", [lambda: mlp().double(), lambda: nn.Sequential(*mlp(), nn.Linear(17, 2))])
def test_another_model_is_refused_and_keeps_its_weights(make):
    saved_mlp()
    model = make()
    before = copy.deepcopy(model)
    with pytest.raises(ValueError, match=r"saved in torch\.float32|not like"):
        sparta_tune.load(model, cache_dir="fast")
    same_weights(model, before)


def test_a_model_that_its_config_does_not_describe_is_not_saved():
    model = tiny("bert")
    model.encoder.layer = model.encoder.layer[:2]
    with pytest.raises(ValueError, match="would not open again"):
        sparta_tune.save(model, "fast")
    assert not list(Path().iterdir())


@pytest.mark.parametrize("step", range(8))
def test_a_save_that_fails_leaves_the_earlier_folder(step, monkeypatch):
    saved_mlp()
    Path("fast/notes.txt").write_text("mine")
    before, rename, steps = files("fast"), Path.rename, iter(range(99))

    def failing(source, target):
        if next(steps) == step:
            raise KeyboardInterrupt
        return rename(source, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", failing)
        saved_mlp()
    assert files("fast") == before
    model, served = saved_mlp(), mlp()
    sparta_tune.load(served, cache_dir="fast")
    assert torch.equal(run_sparse(served, X), model(X)) and Path("fast/notes.txt").read_text() == "mine"


def test_another_folder_is_never_written_over():
    tiny("bert").save_pretrained("dense")
    before = files("dense")
    with pytest.raises(FileExistsError, match="did not save"):
        sparta_tune.save(tiny("bert"), "dense")
    assert files("dense") == before
