"""Strategies, limits and the trial log, through `tune`."""

import functools
import json
import sys
import time
import types
from pathlib import Path

import pytest

from sparta_tune import tune
from sparta_tune.store import Cache, read_lines, read_trials
from sparta_tune.tuning import search, session, tuner
from sparta_tune.tuning.timing import race
from tests.tuning.helpers import WIDTH, assert_right, inputs, pruned, stack
from tests.tuning.plugin import BEST_TILE, DENSE_MS


def sparse_trials(report):
    return [trial for trial in read_trials(Path(report.log)) if trial.family != "dense"]


def test_grid_tries_everything_and_finds_the_best(offer):
    offer("tiled", "good", "slow")
    report = tune(pruned(), inputs(), algo="grid")
    assert report.trials == len({trial.identity for trial in sparse_trials(report)}) == 38
    (layer,) = report.layers
    assert (layer.kernel, layer.config, layer.tuned_ms, layer.dense_ms) == ("tiled", BEST_TILE, 2, DENSE_MS)


@pytest.mark.parametrize("algo", ["xgboost", "random", "grid"])
def test_max_trials_is_per_problem_and_the_best_tried_wins(offer, algo):
    offer("tiled")
    report = tune(stack(2), inputs(), algo=algo, max_trials=5)
    assert report.trials == 10
    for layer in report.layers:
        own = {trial.identity: trial.ms for trial in sparse_trials(report) if trial.name == layer.name}
        assert len(own) == 5
        assert layer.tuned_ms == pytest.approx(min(own.values()), rel=0.005)


def test_random_search_is_repeatable_and_is_not_the_grid(offer):
    offer("tiled")
    first, second, grid = (
        [
            trial.config
            for trial in sparse_trials(tune(pruned(), inputs(), algo=algo, max_trials=6, force=True))
        ]
        for algo in ("random", "random", "grid")
    )
    assert first == second != grid


def test_without_xgboost_the_analytic_order_is_used_and_reported(offer, monkeypatch):
    offer("slow", "good", "level")
    monkeypatch.setitem(sys.modules, "xgboost", None)
    report = tune(pruned(), inputs())
    assert [trial.family for trial in sparse_trials(report)] == ["good", "level", "slow"]
    assert "XGBoost is not installed" in str(report)


@pytest.mark.parametrize(("family", "verdict"), [("slow", "1.5x slower"), ("level", "not clearly faster")])
def test_dense_stays_unless_it_loses_by_more_than_the_noise(offer, family, verdict):
    offer(family)
    (layer,) = tune(pruned(), inputs()).layers
    assert layer.kernel == "dense"
    assert verdict in layer.reason
    assert tune(pruned(), inputs()).trials == 0


@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"algo": "anneal"}, "'anneal'"),
        ({"max_trials": 0}, "max_trials"),
        ({"time_budget": -1}, "time_budget"),
    ],
)
def test_bad_settings_are_named(option, message):
    with pytest.raises(ValueError, match=message):
        tune(pruned(), inputs(), **option)


@pytest.fixture
def clock(monkeypatch):
    """The tuner's clock, on which each measurement takes 100 s and nothing else takes any time."""
    fake = types.SimpleNamespace(now=time.monotonic())
    fake.monotonic = lambda: fake.now
    ask = session.Session.ask

    def slow_ask(self, method, *args, **options):
        fake.now += 100 * (method == "trial")
        return ask(self, method, *args, **options)

    monkeypatch.setattr(session.Session, "ask", slow_ask)
    monkeypatch.setattr(tuner, "time", fake)
    monkeypatch.setattr(search, "time", fake)
    return fake


def test_twelve_layers_on_a_short_budget_end_on_time_and_list_what_is_left(offer, clock):
    offer("tiled")
    model, began = stack(12), clock.now
    report = tune(model, inputs(), algo="grid", time_budget=1000)
    assert 1000 <= round(clock.now - began) <= 1200
    left = [layer for layer in report.layers if layer.kernel == "dense"]
    assert 0 < len(left) < 12
    assert all("time budget" in layer.reason for layer in left)
    assert report.notes[-1].startswith(f"Left to tune: {left[0].name}")
    assert_right(model)


def test_a_search_cut_short_serves_until_there_is_time_for_a_whole_one(offer, clock):
    offer("tiled")
    assert 0 < tune(pruned(), inputs(), algo="grid", time_budget=450).trials < 36
    assert tune(pruned(), inputs(), algo="grid", time_budget=450).trials == 0
    assert tune(pruned(), inputs(), algo="grid").trials == 36


def test_the_budget_ends_a_hung_candidate(offer, monkeypatch):
    offer("hangs")
    monkeypatch.setenv("SPARTA_TUNE_HANG_SECONDS", "1000")
    layer = pruned()
    assert "time budget" in tune(layer, inputs(), time_budget=0.5).layers[0].reason
    assert_right(layer)


def test_ctrl_c_keeps_the_finished_layers_and_lists_the_rest(monkeypatch):
    ask = session.Session.ask

    def interrupt_the_third(self, *args, **options):
        if len(list(Cache().winners())) == 2:
            raise KeyboardInterrupt
        return ask(self, *args, **options)

    model = stack(4)
    with monkeypatch.context() as patch:
        patch.setattr(session.Session, "ask", interrupt_the_third)
        report = tune(model, inputs())
    assert sorted(layer.kernel for layer in report.layers) == ["dense", "dense", "good", "good"]
    assert sum("interrupted" in layer.reason for layer in report.layers) == 2
    assert_right(model)
    assert tune(model, inputs()).trials == 2


def test_the_log_has_every_trial_and_the_winner_with_its_mask(offer):
    offer("good", "slow")
    model = stack(1)
    log = Path(tune(model, inputs(5)).log)
    *lines, whole = [json.loads(line) for line in log.read_text().splitlines()]
    assert whole["kind"] == "model" and whole["tuned_ms"] > 0
    assert [
        (line["format"], line["kind"], line["name"], line["family"], line.get("ms")) for line in lines
    ] == [
        (1, "trial", "0", "dense", DENSE_MS),
        (1, "trial", "0", "good", 5),
        (1, "trial", "0", "slow", 30),
        (1, "winner", "0", "good", None),
    ]
    assert (lines[0]["problem"]["rows"], lines[0]["problem"]["nnz"]) == (5, WIDTH * WIDTH // 4)
    (winner,) = read_lines(log, "winner")
    assert [[cell == "f" for cell in row] for row in winner["mask"]] == (model[0].weight != 0).tolist()


def test_a_damaged_log_does_not_disturb_the_next_search(offer):
    offer("tiled")
    log = Path(tune(pruned(0), inputs()).log)
    line = json.loads(log.read_text().splitlines()[1])
    edits = [{"ms": "fast"}, {"ms": -1}, {"problem": {}}, {"work": {}}, {"config": 3}, {"format": 2}]
    log.write_text("\n".join(json.dumps(line | edit) for edit in edits) + '\n[]\n{"format": 1, "ki')
    report = tune(pruned(1), inputs())
    assert (report.layers[0].config, report.notes) == (BEST_TILE, [])


def test_a_race_sees_through_drift_and_drops_the_hopeless():
    calls_made = []

    def time_with_drift(call):
        calls_made.append(call)
        return call * (1 + len(calls_made) / 200)

    times = race([functools.partial(time_with_drift, ms) for ms in (1.02, 1.0, 9.0)], 100, 3)
    assert [ms / times[1] for ms in times] == pytest.approx([1.02, 1, 9], rel=0.01)
    assert calls_made.count(9.0) == 2 < calls_made.count(1.0)


def test_one_stall_of_the_pacer_does_not_put_the_best_out_of_the_playoff(offer, monkeypatch):
    offer("good", "slow")
    ask = session.Session.ask

    def stalling_ask(self, method, *args, **options):
        times = ask(self, method, *args, **options)
        return [times[0], 100 * times[1]] if method == "trial" and len(times) == 2 else times

    monkeypatch.setattr(session.Session, "ask", stalling_ask)
    monkeypatch.setattr(search.strategies, "grid", lambda found: sorted(found, key=lambda t: t.family))
    assert tune(pruned(), inputs(), algo="grid").layers[0].kernel == "good"
