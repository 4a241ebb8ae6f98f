"""`cache list`, `cache prune`, `show` and `doctor`."""

import itertools
import os
import time
from pathlib import Path

import pytest
import torch

from sparta_tune.backends import Unavailable, cpu, open_device
from sparta_tune.families import families
from sparta_tune.jobs import inspection
from sparta_tune.ops import all_ops
from sparta_tune.store import Cache, Winner, digest, winner_key
from tests.cli.helpers import contents, mask_file
from tests.conformance.harness import problems, some_configs
from tests.cuda.emulator import EmulatedDevice


@pytest.fixture
def cache(cli, offer, monkeypatch):
    """Two compiled winners, in a cache that shares no kernel with another test."""
    offer("native")
    cli("tune", mask_file(0), mask_file(1), "--rows", 7)
    cli("cache", "export", "all.zip")
    monkeypatch.setenv("SPARTA_TUNE_CACHE", "own")
    cli("cache", "import", "all.zip")
    return Cache()


def write(path, content=b"", days_old=0):
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(content)
    os.utime(path, (time.time() - days_old * 86400,) * 2)
    return path


def test_list_has_each_winner_as_text_and_as_json(cli, cache):
    ids = {digest(winner.key) for winner in cache.winners()}
    _, *rows, total = map(str.split, cli("cache", "list").out.splitlines())
    assert {row[0] for row in rows} == {each[:12] for each in ids} and total[:2] == ["2", "winners"]
    assert all(row[1:3] + row[4:8] == ["spmm", "24x24", "7", "float32", "native", "6.7x"] for row in rows)
    assert {winner["id"] for winner in cli("cache", "list", "--json").json["winners"]} == ids


def test_a_cache_that_does_not_exist_is_empty_and_is_not_made(cli):
    assert cli("cache", "list", "--cache-dir", "none").out.startswith("0 winners")
    assert cli("cache", "prune", "--cache-dir", "none").out.startswith("removed nothing")
    assert not Path("none").exists()


def test_prune_removes_only_what_nothing_needs(cli, cache):
    first = next(cache.winners())
    folder, kernel = cache.winner_path(first.key).parent, cache.binary_path(first.binary)
    write(kernel, kernel.read_bytes(), days_old=99)
    write(cache.binary_path("a" * 32))  # a running search may be about to use it
    write(folder / f"{'b' * 32}.json", b'{"format": 99}')
    write(cache.logs / "20200101-1-a.jsonl", days_old=2)
    write(cache.folder / "kernels/notes.bin", days_old=99)
    kept = contents(cache.folder)
    write(cache.binary_path("c" * 32), days_old=1)
    write(folder / f"{'d' * 32}.json", b"{")
    write(folder / f"{'e' * 32}.json.1.tmp", days_old=1)
    write(cache.logs / "20200101-1-b.jsonl", days_old=31)

    before = contents(cache.folder)
    said = "1 damaged winners, 1 kernels that no winner uses, 1 unfinished writes, 1 old logs"
    assert f"would remove {said}" in cli("cache", "prune", "--dry-run").out
    assert contents(cache.folder) == before
    assert f"removed {said}" in cli("cache", "prune").out
    assert contents(cache.folder) == kept


def test_prune_by_age_keeps_a_kernel_that_a_newer_winner_shares(cli, cache):
    old, new = cache.winners()
    for path in cache.winner_path(old.key), cache.binary_path(old.binary):
        write(path, path.read_bytes(), days_old=10)
    cli("cache", "prune", "--older-than", 7)
    assert list(cache.winners()) == [new] and cache.binary(new.binary)


def test_prune_all_leaves_other_peoples_files(cli, cache):
    notes = write(cache.folder / "winners/notes.json")
    cli("cache", "prune", "--all")
    assert list(contents(cache.folder)) == [notes]


def test_show_prints_scheduled_tensorir(cli, cache):
    heading, source = cli("show", digest(next(cache.winners()).key)[:8]).out.split("\n", 1)
    assert heading.startswith("# spmm [24, 24], 7 rows: native")
    assert "@T.prim_func" in source and "other source" not in source


@pytest.mark.parametrize("kind", ["cpu", "cuda"])
def test_show_renders_the_source_that_any_familys_winner_was_checked_with(kind, monkeypatch):
    """A winner holds only its mask's digest and shape."""
    monkeypatch.delenv("SPARTA_TUNE_FAMILIES")
    monkeypatch.setattr(cpu.Cpu, "show", lambda self, source: source.text)
    device = open_device(kind) if kind == "cpu" else EmulatedDevice()
    monkeypatch.setattr(inspection, "open_device", {kind: device}.get)
    shown = 0
    for op in all_ops():
        for problem, family in itertools.product(
            list(problems(op, torch.float32))[::3], families(op, kind).values()
        ):
            for config in some_configs(family, problem, device, most=1):
                if source := family.source(problem, config, device):
                    winner = Winner(
                        winner_key(problem, device), family.name, config, problem.rows, 2, 1, source.digest
                    )
                    assert inspection.source_of(winner).split("\n", 1)[1] == device.show(source), winner
                    shown += 1
    assert shown


def test_show_needs_exactly_one_winner(cli, cache):
    assert "0 winners in" in cli.refuses("show", "xyz")
    assert "2 winners in" in cli.refuses("show", "")


def test_show_says_when_there_is_no_source(cli):
    winner = cli("tune", mask_file(), "--rows", 8, "--json").json["results"][0]["winner"]
    assert "plain torch" in cli("show", winner).out


def test_doctor_runs_a_kernel_and_says_why_a_backend_does_not_work(cli, offer):
    offer("native")
    found = cli("doctor", "--json").json
    assert (
        found["cpu"]["works"] and "its result is right" in found["cpu"]["detail"] and found["cache"]["works"]
    )
    assert all(name in found["cpu"]["detail"] for name in ("features", *open_device("cpu").features))
    assert torch.cuda.is_available() or (not found["cuda"]["works"] and found["cuda"]["detail"])


@pytest.mark.skipif(torch.cuda.is_available(), reason="the GPU would still work")
def test_doctor_fails_where_nothing_can_be_tuned(cli, monkeypatch):
    def missing(self):
        raise Unavailable("no compiler")

    monkeypatch.setattr(cpu.Cpu, "compiler", missing)
    Path("file").touch()
    lines = {
        line.split()[0]: line for line in cli("doctor", "--cache-dir", "file/c", status=1).out.splitlines()
    }
    assert lines["cpu"].split()[1] == "no" and lines["cpu"].endswith("but tuning cannot: no compiler")
    assert lines["cache"].endswith("cannot be written")
