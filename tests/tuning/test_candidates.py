"""Candidates that are wrong or broken never win, and never end the search."""

from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from sparta_tune import Mask, tune
from sparta_tune.families import dense_family
from sparta_tune.ops import Problem, all_ops, mismatch
from sparta_tune.store import Cache, read_trials
from sparta_tune.tuning import worker
from sparta_tune.tuning.check import Check, WrongResult
from tests.tuning.helpers import assert_right, inputs, pruned


def last_trials(report):
    return {trial.family: trial for trial in read_trials(Path(report.log))}


@pytest.mark.parametrize(
    ("family", "status", "detail"),
    [
        ("wrong", "wrong", "error of norm"),
        ("wrong_at_one_row", "wrong", "error of norm"),
        ("skips", "wrong", "NaN"),
        ("scribbles", "wrong", "changed an input"),
        ("raises", "failed", "ZeroDivisionError"),
        ("unrenderable", "failed", "no such template"),
        ("uncompilable", "failed", "no_such_kernel"),
        ("exits", "crashed", "status 7"),
    ],
)
def test_a_bad_candidate_is_rejected_reported_and_not_cached(offer, family, status, detail):
    offer(family, "good")
    layer = pruned()
    report = tune(layer, inputs(), algo="grid")
    bad = last_trials(report)[family]
    assert (bad.status, bad.ms) == (status, None)
    assert detail in bad.detail
    assert report.trials == 2
    assert f"rejected 1 as {status} ({family}" in report.layers[0].reason
    assert [winner.family for winner in Cache().winners()] == ["good"]
    assert_right(layer, inputs(1))


def test_a_hung_candidate_is_stopped_and_the_search_goes_on(offer, monkeypatch):
    offer("hangs", "good")
    monkeypatch.setenv("SPARTA_TUNE_HANG_SECONDS", "0")  # which leaves what 200 dense calls take: 4 s
    report = tune(pruned(), inputs(), algo="grid")
    assert last_trials(report)["hangs"].status == "hung"
    assert report.layers[0].kernel == "good"


def test_the_answer_that_a_good_candidate_left_in_memory_is_no_use_to_the_next(offer):
    offer("leaves", "takes")
    trials = last_trials(tune(pruned(), inputs(), algo="grid"))
    assert (trials["leaves"].status, trials["takes"].status) == ("ok", "wrong")


def test_dense_is_not_final_where_every_candidate_broke(offer):
    offer("wrong", "raises")
    layer = pruned()
    assert tune(layer, inputs()).layers[0].kernel == "dense"
    assert_right(layer)
    offer("good")
    assert tune(layer, inputs()).layers[0].kernel == "good"


def test_a_worker_that_died_between_calls_is_blamed_on_no_candidate():
    tune(pruned(0), inputs())
    for idle in worker._idle:
        if idle.running:
            idle._process.kill()
            idle._process.wait()
    (layer,) = tune(pruned(1), inputs()).layers
    assert (layer.kernel, layer.reason) == ("good", "")


@given(st.floats(-8, -2), st.booleans(), st.sampled_from([torch.float32, torch.bfloat16]))
def test_the_quick_check_agrees_with_the_float64_comparison(exponent, everywhere, dtype):
    generator = torch.Generator().manual_seed(0)
    problem = Problem("spmm", Mask(torch.rand(40, 30, generator=generator) < 0.3), dtype, 50)
    operands = all_ops()["spmm"].sample(problem, generator)
    (expected,) = all_ops()["spmm"].reference(problem, operands)
    found = expected.clone()
    found[(...,) if everywhere else (3, 5)] += 10**exponent * problem.tolerance * 1e6
    found = found.to(dtype)
    if mismatch(problem, found, [expected]):
        with pytest.raises(WrongResult):
            Check(problem, operands)(lambda *_: found, dense_family("spmm"), {})
    else:
        Check(problem, operands)(lambda *_: found, dense_family("spmm"), {})
        assert found.isnan().all()
