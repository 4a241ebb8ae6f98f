"""Layers of one shape and kind of mask cost one search, and then a check each."""

from collections import Counter
from pathlib import Path

import pytest
import torch

from sparta_tune import Mask, load, tune
from sparta_tune.backends import open_device
from sparta_tune.ops import Problem
from sparta_tune.store import Cache, Winner, read_trials, winner_key
from sparta_tune.tuning.candidate import candidates
from sparta_tune.tuning.precedents import Precedents, estimates
from tests.tuning.helpers import assert_right, inputs, pruned, stack
from tests.tuning.plugin import BEST_TILE


def trial_counts(report):
    counts = Counter(t.name for t in read_trials(Path(report.log)) if t.family != "dense")
    return sorted(counts.values())


def test_one_search_serves_later_layers_and_later_calls(offer):
    offer("tiled", "slow")
    model = stack(6)
    report = tune(model, inputs())
    *checks, search = trial_counts(report)
    assert checks == [1] * 5 and 5 < search <= 20 and report.trials == search + 5
    assert [layer.config for layer in report.layers] == [BEST_TILE] * 6
    assert_right(model)
    assert sum(bool(winner.like) for winner in Cache().winners()) == 5
    assert len(load(stack(6), inputs(), strict=True).layers) == 6
    later = tune(pruned(99), inputs())
    assert (later.trials, later.layers[0].config) == (1, BEST_TILE)
    assert tune(pruned(99), inputs(), force=True).trials == search


def test_a_kernel_that_is_wrong_for_one_mask_does_not_win_there(offer):
    offer("needs_corner", "good")
    has_corner = {bool(pruned(seed).weight[0, 0]): seed for seed in range(20)}
    assert tune(pruned(has_corner[True]), inputs()).layers[0].kernel == "needs_corner"
    layer = pruned(has_corner[False])
    (found,) = tune(layer, inputs()).layers
    assert found.kernel == "good" and "rejected 1 as wrong" in found.reason
    assert_right(layer)


def test_a_short_search_stands_for_no_other(offer):
    offer("tiled")
    tune(pruned(0), inputs(), max_trials=1)
    assert tune(pruned(1), inputs()).layers[0].config == BEST_TILE


def test_an_edited_log_is_no_precedent(offer):
    offer("good", "slow")
    log = Path(tune(pruned(0), inputs()).log)
    log.write_text(log.read_text().replace('"family": "good"', '"family": "slow"'))
    assert tune(pruned(1), inputs()).layers[0].kernel == "good"


def scattered(density=0.1):
    return torch.rand(512, 512) < density


def blocks():
    return (torch.rand(64, 64) < 0.1).repeat_interleave(8, 0).repeat_interleave(8, 1)


@pytest.mark.parametrize(
    ("mask", "changes", "alike"),
    [
        (scattered, {}, True),
        (blocks, {}, False),
        (lambda: scattered(0.2), {}, False),
        (lambda: scattered(1) & (torch.arange(512) % 8 == 0)[:, None], {}, False),
        (scattered, {"rows": 512}, False),
        (scattered, {"dtype": torch.bfloat16}, False),
        (scattered, {"precision": "int8"}, False),
    ],
)
def test_what_is_alike_under_the_real_families(monkeypatch, mask, changes, alike):
    monkeypatch.delenv("SPARTA_TUNE_FAMILIES")
    device, usual = open_device("cpu"), {"dtype": torch.float32, "rows": 256}
    first, second = (
        Problem("spmm", Mask(scattered()), **usual),
        Problem("spmm", Mask(mask()), **usual | changes),
    )
    found, offered = candidates(first, device), candidates(second, device)
    config = next(trial.config for trial in found if trial.family == "unstructured")
    met = [trial.family for trial in found + offered]
    precedents = Precedents()
    key = winner_key(first, device)
    precedents.add(Winner(key, "unstructured", config, 256, 2, 1, met=met, estimates=estimates(found)))
    assert bool(precedents.find(winner_key(second, device), offered, cold=False)) == alike
