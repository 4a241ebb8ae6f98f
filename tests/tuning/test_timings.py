"""Timings that deserve trust: a busy machine, close calls, and weights that come from memory."""

import itertools
import types

import pytest
import torch

from sparta_tune import Mask, load, tune
from sparta_tune.backends import open_device
from sparta_tune.backends.cpu import Cpu
from sparta_tune.ops import Problem
from sparta_tune.store import Cache
from sparta_tune.tuning import Settings, Tuner, bench, busy, cold, outgrows_cache, session
from sparta_tune.tuning.candidate import Built
from tests.tuning import plugin
from tests.tuning.helpers import inputs, pruned, stack

CPU = torch.device("cpu")


@pytest.fixture
def machine(monkeypatch):
    """While `machine.load` yields True, every timing is 8 ms, and the worker says that it was disturbed."""
    state = types.SimpleNamespace(load=iter(()), busy=False, timings=0)
    ask = session.Session.ask

    def disturbed_ask(self, method, *args, **options):
        if method == "disturbed":
            return state.busy
        result = ask(self, method, *args, **options)
        if method in ("trial", "playoff", "rematch", "profile"):
            state.busy, state.timings = next(state.load, False), state.timings + 1
        return [8.0] * len(result) if state.busy and method in ("trial", "playoff", "rematch") else result

    monkeypatch.delenv("SPARTA_TUNE_IGNORE_BUSY")
    monkeypatch.setattr(busy, "_PAUSES", (0, 0))
    monkeypatch.setattr(session.Session, "ask", disturbed_ask)
    return state


def is_noted(report):
    return any("busy" in note for note in report.notes)


def test_a_busy_machine_is_noted_and_the_next_tune_redoes_its_winners(machine):
    machine.load = itertools.repeat(True)
    report = tune(stack(5), inputs())
    assert is_noted(report) and {layer.kernel for layer in report.layers} == {"dense"}
    assert machine.timings == 2 + 2 * 4  # two more tries at first, and two searches
    assert load(stack(5), inputs(), strict=True).layers[0].cached
    machine.load = iter(())
    report = tune(stack(5), inputs())
    assert not is_noted(report) and {layer.kernel for layer in report.layers} == {"good"}
    assert tune(stack(5), inputs()).trials == 0


def test_a_passing_disturbance_is_measured_again(machine):
    machine.load = itertools.cycle([True, True, False])
    report = tune(pruned(), inputs())
    assert (is_noted(report), report.layers[0].kernel, report.layers[0].tuned_ms) == (False, "good", 5)
    assert tune(pruned(), inputs()).trials == 0


def test_a_disturbed_challenge_leaves_the_winner_in_place(machine, offer):
    tune(pruned(), inputs())
    offer("good", "leaves")
    machine.load = itertools.repeat(True)
    report = tune(pruned(), inputs())
    assert is_noted(report) and report.layers[0].kernel == "good"
    machine.load = iter(())
    assert tune(pruned(), inputs()).layers[0].kernel == "leaves"


@pytest.mark.parametrize(
    ("ms", "waited_ms", "turns", "threads", "expected"),
    [
        (30, 16, 4, 1, True),
        (150, 50, 12, 1, True),
        (150, 12, 3, 1, False),  # a few interruptions
        (4, 4, 1, 1, False),  # just one
        (30, 12, 1200, 1, False),  # threads that sleep between calls
        (30, 16, 4, 100_000, False),  # more threads than cores
    ],
)
def test_what_counts_as_disturbed(tmp_path, monkeypatch, ms, waited_ms, turns, threads, expected):
    monkeypatch.setattr(busy, "_THREADS", tmp_path)
    monkeypatch.setattr(busy, "time", types.SimpleNamespace(perf_counter=iter([1, 1 + ms / 1e3]).__next__))
    for thread in "12":
        (tmp_path / thread).mkdir()
        (tmp_path / thread / "schedstat").write_text(f"5 {10**9} 70\n")
    waits = busy.Waits()
    with waits.timing():
        (tmp_path / "2" / "schedstat").write_text(f"9 {10**9 + waited_ms * 10**6} {70 + turns}\n")
    assert waits.disturbed(threads) == expected
    assert not waits.disturbed(threads)


@pytest.mark.parametrize(
    ("dense_ms", "kernel"),
    [([20], "good"), ([8, 8], "good"), ([8, 4, 4], "dense"), ([4, 8, 8], "good"), ([2], "dense")],
)
def test_a_close_call_takes_two_looks_that_agree(monkeypatch, dense_ms, kernel):
    ask, left = session.Session.ask, list(dense_ms)

    def flipping_ask(self, method, *args, **options):
        times = ask(self, method, *args, **options)
        return [times[0], float(left.pop(0))] if method in ("playoff", "rematch") else times

    monkeypatch.setattr(session.Session, "ask", flipping_ask)
    (layer,) = tune(pruned(), inputs()).layers
    assert (layer.kernel, layer.dense_ms, left) == (kernel, dense_ms[-1], [])


def problem(rows):
    return Problem("spmm", Mask.from_nonzeros(pruned().weight), torch.float32, rows)


@pytest.mark.parametrize(("rows", "redone"), [(8, True), (256, False)])
def test_a_warm_winner_is_redone_cold_only_where_that_could_change_it(rows, redone):
    def trials(cold):
        with Tuner(Cache(), Settings()) as tuner:
            assert tuner.solve(problem(rows), CPU, "", cold=cold).winner.family == "good"
            return tuner.trials

    assert [trials(cold) for cold in (False, True, True, False)] == [1, redone, 0, 0]
    assert [winner.cold for winner in Cache().winners()] == [redone]


def test_a_cold_weight_is_not_read_between_the_eviction_and_its_timing(monkeypatch):
    events, linear = [], torch.nn.functional.linear

    def spy(x, weight, bias):
        events.append(weight.data_ptr())
        return linear(x, weight, bias)

    def time(self, call, repeats):
        call()
        assert events[-1] not in events[len(events) - events[::-1].index("evict") : -1]
        events.append("timed")
        return [1.0]

    monkeypatch.setattr(bench, "evictor", lambda: lambda: events.append("evict"))
    monkeypatch.setattr(plugin.torch.nn.functional, "linear", spy)
    monkeypatch.setattr(Cpu, "time", time)
    worker = bench.Bench()
    worker.open(problem(1), CPU, torch.get_num_threads(), open_device(CPU).instructions, cold=True)
    worker.trial(Built("good", {}), Built("dense", {}))
    assert events.count("timed") == 2 * events.count("evict") > 0


def test_the_last_level_caches_are_counted_once_each(tmp_path, monkeypatch):
    for cpu, index in itertools.product(range(6), (2, 3)):
        folder = tmp_path / f"cpu{cpu}/cache/index{index}"
        folder.mkdir(parents=True)
        (folder / "size").write_text("1024K\n" if index == 2 else "8192K\n")
        (folder / "shared_cpu_list").write_text(f"{cpu}\n" if index == 2 else f"{cpu // 2}\n")
    monkeypatch.setattr(cold, "_CPUS", tmp_path)
    monkeypatch.setattr(cold.os, "sched_getaffinity", lambda pid: {0, 1, 2})
    monkeypatch.setattr(cold, "cache_bytes", cold.cache_bytes.__wrapped__)
    assert [outgrows_cache(size << 20, CPU) for size in (16, 17)] == [False, True]
    assert not outgrows_cache(1 << 40, torch.device("cuda"))
