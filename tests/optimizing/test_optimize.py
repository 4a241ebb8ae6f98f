"""`optimize`, from its arguments to its report."""

import copy
import itertools
import json
import subprocess
import sys
from pathlib import Path

import pytest
import scipy.stats
import torch
from torch import nn

import sparta_tune
from sparta_tune.optimizing import corpus, prices, search, serving
from sparta_tune.optimizing.subject import Subject
from tests.conftest import fixed_race
from tests.model.winners import mlp, run_sparse, tuned
from tests.optimizing.conftest import sentences
from tests.optimizing.models import saved, zeros
from tests.pruning.models import Growing, same_weights

TEXTS, UNSEEN = sentences(400), sentences(200, seed=1)
CLASSIFIER = "AutoModelForSequenceClassification"
RELOAD = """
import json, sys, warnings, sparta_tune, transformers
from sparta_tune.graph.capture import captures
warnings.filterwarnings("error", ".*(winner|unfused)")
model = sparta_tune.from_pretrained(transformers.AutoModel, "fast")
traces = len(captures(model)[0].traces)
inputs = transformers.AutoTokenizer.from_pretrained("fast")(sys.argv[1:], padding=True, return_tensors="pt")
output = model(**inputs)[0].tolist()
assert len(captures(model)[0].traces) == traces and "tvm" not in sys.modules
print(json.dumps([output, sparta_tune.last_call(model).regions]))
"""


def encoded(tokenizer, texts=UNSEEN):
    return tokenizer(texts, padding=True, return_tensors="pt")


@torch.no_grad()
def similarities(model, tokenizer):
    inputs = encoded(tokenizer)
    pooled = (model(**inputs)[0] * inputs.attention_mask[..., None]).sum(1)
    return torch.cosine_similarity(pooled[::2], pooled[1::2])


@pytest.mark.usefixtures("kernels_win")
def test_from_a_dense_model_to_another_process(monkeypatch):
    measure = prices.Rates.measure  # of the dense kernel alone
    monkeypatch.setattr(prices.Rates, "measure", lambda *arguments: measure(*arguments[:-1], 0))
    monkeypatch.setattr(prices.Rates, "fixed", lambda *_: 0)  # which is most of so small a model
    timed = itertools.count(1)  # each tuning is found faster than the one before
    monkeypatch.setattr(
        "sparta_tune.model.judging.audit.race", lambda *own, **_: fixed_race(1 / next(timed), 2.0)(*own)
    )
    model, tokenizer = saved()
    expected = similarities(model, tokenizer)
    report = sparta_tune.optimize(model, TEXTS, keep=0.97, time_budget=800)
    assert (
        report.quality >= 0.97 and scipy.stats.spearmanr(similarities(model, tokenizer), expected)[0] > 0.97
    )
    assert [one.name for one in report.candidates[:2]] == ["untouched", "unpruned, int8"]
    (chosen,) = (one for one in report.candidates if one.is_chosen)
    assert chosen.name.startswith("round") and chosen.is_served and chosen.quality == report.quality
    for layer, neurons in zip(model.encoder.layer, report.kept[1::2], strict=True):
        assert layer.output.dense.weight.any(0).sum() <= neurons.kept < neurons.total == 64
    assert "index" in str(report) and json.loads(json.dumps(report.to_dict()))["quality"] == report.quality
    report.plot("quality.svg")
    assert "quality over dense" in Path("quality.svg").read_text()

    sparta_tune.save(model, "fast")
    output, regions = json.loads(subprocess.check_output([sys.executable, "-c", RELOAD, *UNSEEN[:5]]))
    assert output == model(**encoded(tokenizer, UNSEEN[:5]))[0].tolist()
    assert regions == sparta_tune.last_call(model).regions and any("int8" in one for one in regions.values())
    plain = type(model).from_pretrained("fast")
    assert scipy.stats.spearmanr(similarities(plain, tokenizer), expected)[0] > 0.97


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("form", ["texts", "lists", "keywords", "positions", "pipeline", "functions"])
def test_a_classifier_keeps_its_labels(form):
    model, tokenizer = saved(CLASSIFIER)
    expected, parts = model(**encoded(tokenizer)).logits.argmax(1), [TEXTS[at::10] for at in range(10)]
    pipe = pytest.importorskip("transformers").pipeline("text-classification", model, tokenizer=tokenizer)
    batches = {
        "lists": parts,
        "keywords": ({**encoded(tokenizer, part), "labels": torch.zeros(40).long()} for part in parts),
        "positions": [[own.input_ids, own.attention_mask] for own in (encoded(tokenizer, p) for p in parts)],
        "functions": [lambda _, part=part: pipe(part, batch_size=40) for part in parts],
    }.get(form, TEXTS)
    report = sparta_tune.optimize(pipe if form == "pipeline" else model, batches, keep=0.9)
    assert zeros(model) > 16 and "labels" in report.terms and report.rebuild_index is None
    assert (model(**encoded(tokenizer)).logits.argmax(1) == expected).float().mean() > 0.88


@pytest.mark.parametrize("kind", ["SentenceTransformer", "CrossEncoder"])
def test_a_sentence_model_takes_texts_and_has_its_transformer_tuned(kind, no_kernels):
    library = pytest.importorskip("sentence_transformers")
    saved() if kind == "SentenceTransformer" else saved(CLASSIFIER, num_labels=1)
    model = getattr(library, kind)("saved", device="cpu")
    texts = TEXTS if kind == "SentenceTransformer" else list(zip(TEXTS[::2], TEXTS[1::2], strict=True))
    report = sparta_tune.optimize(model, texts, keep=0.95)
    inner, sample, options = no_kernels[-1]
    assert zeros(model) > 16 and ("similarities" if texts is TEXTS else "scores") in report.terms
    assert inner is model.transformers_model and options["skip_padding"] == (texts is TEXTS)
    assert [len(output[0]) for output in sample(inner)] == [32, 1]
    if texts is not TEXTS:
        with pytest.raises(ValueError, match="pairs"):
            sparta_tune.optimize(model, TEXTS)


@pytest.mark.usefixtures("no_kernels")
def test_a_metric_that_nothing_pruned_meets_leaves_the_weights():
    model, _ = saved()
    before = copy.deepcopy(model)
    reference = before(torch.arange(9)[None])[0]
    report = sparta_tune.optimize(
        model, TEXTS, metric=lambda m: -1 - 1e4 * (m(torch.arange(9)[None])[0] - reference).norm()
    )
    same_weights(model, before)
    assert [one.name for one in report.candidates if one.is_chosen] == ["unpruned, int8"]
    assert len(report.candidates) == 5 and "No pruned model kept" in str(report)


def test_a_finalist_that_fails_as_it_is_served_is_not_chosen(no_kernels):
    model, _ = saved()
    before = copy.deepcopy(model)
    report = sparta_tune.optimize(model, TEXTS, metric=lambda m: 0.5 if zeros(m) else 1.0)
    same_weights(model, before)
    assert report.quality >= 0.99 and any(one.is_served and one.quality <= 0.5 for one in report.candidates)


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("call", range(5))
def test_an_error_at_any_point_leaves_the_model_as_it_was(error, call):
    model, x, calls = mlp().train(), torch.randn(4, 24), itertools.count()
    tuned(model, x)
    before, state = copy.deepcopy(model), torch.get_rng_state()

    def metric(_):
        if next(calls) == call:
            raise error
        return 1 + 0 * torch.rand(())

    with pytest.raises(error):
        sparta_tune.optimize(model, [x + at for at in range(9)], metric=metric)
    same_weights(model, before)
    assert model.training and torch.equal(torch.get_rng_state(), state)
    assert torch.equal(run_sparse(model, x), before(x))


@pytest.mark.usefixtures("no_kernels")
def test_batches_leave_no_state_and_the_clock_ends_the_rounds(monkeypatch):
    now = itertools.count()
    monkeypatch.setattr("time.monotonic", lambda: next(now) / 2)
    for limit in ("_MOST_STEPS", "_MOST_ROUNDS"):
        monkeypatch.setattr(search, limit, 10**6)
    model = Growing()
    report = sparta_tune.optimize(model, list(torch.randn(10, 8, 9, 16)), keep=0.99, time_budget=200)
    assert 100 < report.seconds <= 200 and model.length == 4 and not model.training
    assert all(weight.grad is None for weight in model.parameters())


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_every_output_counts_in_any_dtype(dtype):
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.heads = nn.ModuleList(
                nn.Sequential(nn.Linear(4, 64), nn.Tanh(), nn.Linear(64, 2)) for _ in "ab"
            )

        def forward(self, x):
            return {"logits": self.heads[0](x), "place": self.heads[1](x)}

    model, (x, *batches) = Two().to(dtype).requires_grad_(False), torch.randn(12, 200, 4).to(dtype)
    expected = model(x)
    sparta_tune.optimize(model, batches, keep=0.95)
    assert zeros(model) > 32 and all(weight.dtype is dtype for weight in model.parameters())
    assert all((found - expected[name]).norm() < 0.4 * found.norm() for name, found in model(x).items())


def test_ctrl_c_while_tuning_is_not_swallowed(no_kernels, monkeypatch):
    monkeypatch.setattr(serving, "tune", lambda *_, **__: sparta_tune.Report([], interrupted=True))
    with pytest.raises(KeyboardInterrupt):
        sparta_tune.optimize(mlp(), list(torch.randn(9, 4, 24)), metric=lambda _: 1)


@pytest.mark.usefixtures("no_kernels")
@pytest.mark.parametrize(
    ("batches", "options", "message"),
    [
        (TEXTS[:150], {}, "too little data to judge keep=0.99: that takes 200"),
        (TEXTS[:1] * 900, {}, "has 1 different rows"),
        ([], {}, "has 0 different"),
        ("one text", {}, "iterable of batches"),
        ([torch.ones(2, 3)] * 2 + [torch.zeros(2, 3)], {}, "rejected a batch"),
        (TEXTS, {"keep": 99}, "keep must be"),
        (TEXTS, {"time_budget": 0}, "time_budget must be"),
        (TEXTS, {"precision": "int4"}, "precision is 'int4'"),
        (TEXTS, {"metric": lambda _: 0}, "gives the dense model 0"),
        (TEXTS, {"metric": lambda _: {"accuracy": 1}}, "one number"),
    ],
)
def test_bad_input_is_refused(batches, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        sparta_tune.optimize(saved(CLASSIFIER)[0], batches, **options)


def test_texts_need_a_tokenizer():
    with pytest.raises(ValueError, match="no tokenizer"):
        sparta_tune.optimize(nn.Linear(3, 3), TEXTS)


def test_no_held_out_row_is_learnt_from_and_an_endless_text_ends(monkeypatch):
    monkeypatch.setattr(corpus, "MOST_ROWS", 1000)
    found = corpus.read(Subject(saved()[0]), itertools.cycle(TEXTS), 0, 600)

    def rows(batches):
        return [tuple(row) for batch in batches for row in batch.run.kwargs["input_ids"].tolist()]

    held, learnt = rows(itertools.chain(*found.held_out)), rows(found.calibration())
    assert (len(set(held)), len(learnt)) == (80, 320) and not set(held) & set(learnt)
    assert len(set(rows(itertools.islice(found.training, 20)))) > 2 * 320
