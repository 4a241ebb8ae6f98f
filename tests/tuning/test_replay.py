"""The shipped logs, and how well the guided search does on problems that its prior has not seen."""

import pytest

from sparta_tune.families import families

pytest.importorskip("xgboost")

from benchmarks import replay
from sparta_tune.tuning.cost_model import shipped_logs


@pytest.fixture(scope="module")
def problems():
    return replay.problems_in(shipped_logs())


def test_the_logs_are_small_and_cover_every_compiled_family_of_their_primitives(problems):
    assert sum(path.stat().st_size for path in shipped_logs()) <= 5_000_000
    recorded = {(t.problem["op"], t.family) for own in problems for t in own if "threads" in t.problem}
    existing = {(op, name): family for op, _ in recorded for name, family in families(op, "cpu").items()}
    exact = {key: family for key, family in existing.items() if family.precision is None}
    compiled = {key for key, family in exact.items() if ".kernels.cpu." in type(family).__module__}
    assert compiled <= recorded <= set(existing)


def test_guided_search_needs_a_third_of_the_trials_of_random_search(problems):
    needed = replay.replay(problems)
    guided, shuffled = (replay.trials_for_most(needed[name]) for name in ("xgboost", "random"))
    assert len(needed["xgboost"]) > 100
    assert guided <= replay.TRIALS
    assert 3 * guided <= shuffled
