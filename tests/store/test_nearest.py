"""Winners serve other rows, threads and CPUs, and a miss names its cause."""

import dataclasses
import shutil

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sparta_tune import Mask
from sparta_tune.backends import Unavailable, cpu, open_device
from sparta_tune.families import families
from sparta_tune.ops import PRECISIONS, Problem, all_ops
from sparta_tune.store import Cache, Winner, binary_name, winner_key
from sparta_tune.store.winner import fittest
from sparta_tune.tuning import Settings, Tuner
from sparta_tune.tuning.candidate import candidates
from sparta_tune.tuning.check import Check
from tests.tuning.helpers import pruned

CPU = torch.device("cpu")
WINS = [[1, 1.0, 3.0], [256, 10.0, 30.0]]


def problem(rows=8, seed=0, dtype=torch.float32, **more):
    return Problem("spmm", Mask.from_nonzeros(pruned(seed).weight), dtype, rows, **more)


def put(problem, family="good", profile=WINS, **hardware):
    key = winner_key(problem, open_device(CPU)) | hardware
    Cache().put_winner(Winner(key, family, {}, problem.rows, 2.0, 1.0, profile=profile))


def look(problem, nearest=True, cache=None):
    with Tuner(cache or Cache(), Settings()) as tuner:
        return tuner.lookup(problem, CPU, nearest=nearest)


@pytest.fixture
def no_compiler(monkeypatch):
    def compiler(self):
        raise Unavailable("there is no compiler")

    return lambda: monkeypatch.setattr(cpu.Cpu, "compiler", compiler)


@pytest.mark.parametrize(
    ("rows", "hardware", "text"),
    [
        (12, {}, "tuned for 12 rows"),
        (8, {"threads": 977}, "tuned for 977 threads"),
        (1, {"device": "Another CPU"}, "tuned for 1 row and Another CPU"),
    ],
)
def test_a_near_winner_is_lent_and_not_stored(rows, hardware, text):
    put(problem(rows), **hardware)
    before = list(Cache().winners())
    found = look(problem())
    assert (found.winner, found.borrowed, found.cached) == (before[0], text, True)
    assert look(problem(), nearest=False).winner is None
    assert list(Cache().winners()) == before
    put(problem(), "slow")
    assert (look(problem()).winner.family, look(problem()).borrowed) == ("slow", "")


def test_the_profile_chooses_and_a_loser_is_never_lent():
    put(problem(1), "leaves", [[1, 1.0, 5.0], [16, 16.0, 8.0], [256, 256.0, 30.0]])
    assert "would not beat dense" in look(problem(64)).reason
    put(problem(256), "good", [[1, 4.0, 5.0], [16, 4.0, 8.0], [256, 10.0, 30.0]])
    assert [look(problem(rows)).winner.family for rows in (2, 12, 4000)] == ["leaves", "good", "good"]


def test_dense_is_lent_only_for_its_own_rows():
    put(problem(8), "dense", [], threads=977)
    assert (look(problem(8)).winner.family, look(problem(64)).winner) == ("dense", None)


def test_what_changes_the_result_or_the_code_is_never_lent_and_is_named_first():
    put(problem(64, dtype=torch.float64), threads=977)
    assert "differs: dtype is float32 here and float64 there, threads is" in look(problem()).reason
    put(problem(precision="int8"))
    assert "precision is None here and int8 there" in look(problem()).reason
    put(problem(seed=1), target="neon")
    assert "here and neon there" in look(problem(seed=1), nearest=False).reason
    assert look(problem(seed=1)).borrowed.startswith("chosen by the cost model")


def test_only_the_winners_on_either_side_of_the_rows_compete():
    def winner(rows, lead):
        return Winner({}, "good", {}, rows, lead, 1.0, profile=[[1, 1.0, lead]])

    winners = [winner(4, 2.0), winner(24, 9.0), winner(512, 3.0)]
    assert [fittest(winners, rows).rows for rows in (1, 8, 100, 512, 4096)] == [4, 24, 24, 512, 512]


def test_a_real_kernel_is_lent_with_no_compiler_unless_its_binary_is_gone(offer, no_compiler, tmp_path):
    offer("native")
    cache = Cache(tmp_path)
    with Tuner(cache, Settings()) as tuner:
        binary = tuner.solve(problem(1), CPU, "").binary
    no_compiler()
    assert binary and look(problem(2), cache=cache).binary == binary
    shutil.rmtree(tmp_path / "kernels")
    for rows in 1, 2:
        assert "missing or damaged, and there is no compiler" in look(problem(rows), cache=cache).reason


def test_a_miss_names_the_state_of_the_cache(tmp_path, cache_dir):
    assert "does not exist" in look(problem(), cache=Cache(tmp_path / "typo")).reason
    assert "is empty" in look(problem()).reason
    put(problem(seed=1))
    assert "only for 1 other of shape 24x24" in look(problem()).reason
    assert "any spmm of shape 3x3" in look(Problem("spmm", Mask(torch.eye(3)), torch.float32, 1)).reason
    (path,) = cache_dir.glob("winners/*/*.json")
    for content, cause in [('{"format": 9}', "in format 9, from a later release"), ("{", "is damaged")]:
        path.write_text(content)
        for rows in 8, 64:
            assert cause in (reason := look(problem(rows, seed=1)).reason) and str(path) in reason


@settings(max_examples=12, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    st.sampled_from([1, 4, 200]), st.integers(1, 300), st.integers(1, 7), st.randoms(use_true_random=False)
)
def test_any_config_is_right_when_planned_for_other_rows_and_threads(
    monkeypatch, tuned, rows, threads, chance
):
    monkeypatch.delenv("SPARTA_TUNE_FAMILIES", raising=False)
    generator, device, cache = torch.Generator().manual_seed(rows), open_device(CPU), Cache()
    mask = Mask(torch.rand(300, 90, generator=generator) < 0.4)
    there = Problem("spmm", mask, torch.float32, tuned, precision=PRECISIONS[-1])
    here = dataclasses.replace(there, rows=rows)
    trial = chance.choice(candidates(there, dataclasses.replace(device, threads=threads)))
    family, kernel = families("spmm", "cpu")[trial.family], None
    if source := family.source(here, trial.config, device):
        assert source == family.source(there, trial.config, dataclasses.replace(device, threads=threads))
        name = binary_name(source, device)
        cache.put_binary(name, cache.binary(name) or device.compile(source))
        kernel = device.load(cache.binary(name))
    plan = family.plan(here, trial.config, device, kernel)
    check = Check(here, all_ops()["spmm"].sample(here, generator))
    check(lambda empty, values, *others: plan.run(empty, plan.pack(values), *others), family, trial.config)
