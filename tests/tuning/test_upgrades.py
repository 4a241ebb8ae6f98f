"""A family that a cached winner never met challenges it, once."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from sparta_tune import load, tune
from sparta_tune.backends import Unavailable
from sparta_tune.backends.cpu import Cpu
from sparta_tune.store import Cache, Trial, digest, read_trials
from sparta_tune.tuning import strategies
from tests.tuning.helpers import assert_right, inputs, pruned, stack


def tried(report):
    return [trial.family for trial in read_trials(Path(report.log)) if trial.family != "dense"]


@pytest.mark.parametrize(
    ("old", "new", "before", "after"),
    [
        ("good", "tiled", "good", "tiled"),
        ("tiled", "slow", "tiled", "tiled"),
        ("slow", "good", "dense", "good"),
        ("good", "wrong", "good", "good"),
    ],
)
def test_a_new_family_gets_a_few_trials_once(offer, old, new, before, after):
    offer(old, "level")
    tune(pruned(), inputs())
    offer(old, "level", new)
    assert load(pruned(), inputs(), strict=True).layers[0].kernel == before
    layer = pruned()
    report = tune(layer, inputs())
    assert report.layers[0].kernel == after
    assert set(tried(report)) == {before, new} - {"dense"} and report.trials <= 5
    assert_right(layer)
    assert tune(pruned(), inputs()).trials == 0


@pytest.mark.parametrize(("new", "winner", "trials"), [("leaves", "leaves", 2 + 3), ("slow", "good", 2)])
def test_like_layers_share_a_challenge(offer, new, winner, trials):
    tune(stack(4), inputs())
    offer("good", new)
    report = tune(stack(4), inputs())
    assert ([layer.kernel for layer in report.layers], report.trials) == ([winner] * 4, trials)
    assert tune(stack(4), inputs()).log is None


def test_a_winner_of_format_1_met_the_families_of_its_release(offer, cache_dir):
    tune(pruned(), inputs())
    (path,) = cache_dir.glob("winners/*/*.json")
    record = dict(list(json.loads(path.read_bytes())["winner"].items())[:11])
    path.write_text(json.dumps({"format": 1, "digest": digest(record), "winner": record}))
    offer("good", "unstructured")
    assert tune(pruned(), inputs()).trials == 0
    offer("good", "unstructured", "leaves")
    assert tried(tune(pruned(), inputs())) == ["good", "leaves"]


def test_with_no_time_or_no_compiler_the_old_winner_serves(offer, monkeypatch):
    def no_compiler(self):
        raise Unavailable("no compiler")

    tune(pruned(), inputs())
    (old,) = Cache().winners()
    offer("good", "tiled")
    assert tune(pruned(), inputs(), time_budget=0).layers[0].kernel == "good"
    monkeypatch.setattr(Cpu, "compiler", no_compiler)
    assert tune(pruned(), inputs()).layers[0].kernel == "good"
    assert list(Cache().winners()) == [old]


def test_a_family_that_the_prior_never_saw_is_tried_whatever_its_estimate():
    pytest.importorskip("xgboost")
    from sparta_tune.tuning.cost_model import CostModel, shipped_logs

    recorded = list(read_trials(shipped_logs("weight_grad")[0]))
    known = [replace(trial, ms=None) for trial in recorded if trial.problem == recorded[0].problem]
    model, done = CostModel(recorded), list[Trial]()
    for factor in 0.01, 100:
        offered = [*known, replace(known[0], family="new", estimate_ms=factor * known[0].estimate_ms)]
        done.clear()
        for trial in strategies.guided(offered, model.predict(offered), done, model.unknown(offered)):
            done.append(replace(trial, ms=1.0))
        order = [trial.family for trial in done]
        assert order.index("new") <= (0 if factor < 1 else 2) and order.count("new") == 1


def test_a_new_family_that_overrates_itself_does_not_crowd_out_the_known():
    offered = [Trial("", {}, "new", {"size": size}, {}, 0.1) for size in range(1, 30)]
    offered.append(Trial("", {}, "known", {}, {}, 1.0))
    done = []
    for trial in strategies.guided(offered, [trial.estimate_ms for trial in offered], done, {"new"}):
        done.append(replace(trial, ms=2.0))
    assert [trial.family for trial in done[:2]] == ["new", "known"]
