"""`cache export` and `cache import`."""

import dataclasses
import hashlib
import json
import zipfile
from pathlib import Path
from unittest import mock

import pytest

from sparta_tune import load
from sparta_tune.backends import Unavailable, cpu, open_device
from sparta_tune.store import Cache, bundle
from tests.cli.helpers import contents, mask_file
from tests.tuning.helpers import assert_right, finish, inputs, pruned, start


@pytest.fixture
def members(cli, offer):
    """The content of all.zip, a bundle of two compiled winners."""
    offer("native")
    cli("tune", mask_file(0), mask_file(1), "--rows", 8)
    assert cli("cache", "export", "all.zip").out == "exported 2 winners to all.zip\n"
    with zipfile.ZipFile("all.zip") as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def refusal(cli, members, new_digests=False, method=zipfile.ZIP_DEFLATED):
    """The line with which a bundle of these members is refused, before anything is written."""
    if new_digests:
        digests = {n: hashlib.sha256(data).hexdigest() for n, data in members.items() if n != "manifest.json"}
        members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | {"sha256": digests})
    with zipfile.ZipFile("bad.zip", "w", method) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    before = contents(Path())
    line = cli.refuses("cache", "import", "bad.zip", "--cache-dir", "deep/new")
    assert "bad.zip is not a usable bundle" in line and contents(Path()) == before
    return line


def named(members, folder):
    return next(name for name in members if name.startswith(folder))


def test_a_new_process_with_new_weights_needs_no_trial_no_compiler_and_no_worker(members):
    code = (
        "import contextlib, sys, sparta_tune\n"
        "sys.modules.update(tvm=None, xgboost=None)  # importing either now fails\n"
        "sys.executable = '/no/worker'\n"
        "from sparta_tune.cli.main import main\n"
        "from tests.tuning.helpers import assert_right, inputs, stack\n"
        "for command in 'cache import all.zip', 'tune mask0.npz --rows 8':\n"
        "    with contextlib.suppress(SystemExit): main(command.split())\n"
        "report = sparta_tune.load(model := stack(2), inputs(), strict=True)\n"
        "assert_right(model)\n"
        "print(report.trials, *(layer.kernel for layer in report.layers))\n"
    )
    lines = finish(start("-c", code, SPARTA_TUNE_CACHE="served")).splitlines()
    assert lines[0].startswith("imported 2 winners") and lines[-2:] == [
        "1 cached, 0 trials",
        "0 native native",
    ]


def test_on_a_like_machine_it_says_that_they_are_borrowed(cli, members, monkeypatch):
    here = open_device("cpu")
    monkeypatch.setattr(cpu, "open_device", lambda _: dataclasses.replace(here, name="another CPU"))
    said = cli("cache", "import", "all.zip", "--cache-dir", "new").err
    assert "2 of them can only be borrowed" in said and f"another CPU here and {here.name} there" in said


def test_on_another_machine_it_is_never_run_and_the_difference_is_named(cli, members, monkeypatch):
    here = open_device("cpu")
    monkeypatch.setattr(cpu, "open_device", lambda _: dataclasses.replace(here, openmp=False))
    monkeypatch.setattr(cpu.Cpu, "load", lambda *_: pytest.fail("foreign code was loaded"))
    monkeypatch.setattr(cpu.Cpu, "compiler", mock.Mock(side_effect=Unavailable("there is no compiler")))
    difference = f"target is {here.isa.name}-serial here and {here.target} there"
    ran = cli("cache", "import", "all.zip", "--cache-dir", "new")
    assert f"2 of them will not run on this machine as it is set up: {difference}" in ran.err
    layer = pruned()
    with pytest.warns(UserWarning) as warned:
        load(layer, inputs(), cache_dir="new")
    assert f"are for {here.target}, and this is {here.isa.name}-serial" in str(warned[0].message)
    assert_right(layer)


def test_a_round_trip_gives_the_same_bytes_and_keeps_what_was_there(cli, members):
    assert cli("cache", "import", "all.zip", "--cache-dir", "new").err == ""
    cli("cache", "export", "again.zip", "--cache-dir", "new")
    assert Path("again.zip").read_bytes() == Path("all.zip").read_bytes()
    cli("tune", mask_file(2), "--rows", 8)
    cli("cache", "import", "all.zip")
    assert len(list(Cache().winners())) == 3


def test_a_bundle_for_one_job_holds_its_winners_and_needs_them_all(cli, members):
    Path("job.toml").write_text('[[task]]\nfiles = "mask1.npz"\nrows = 8')
    cli("cache", "export", "job.zip", "--job", "job.toml")
    cli("cache", "import", "job.zip", "--cache-dir", "new")
    assert len(list(Cache("new").winners())) == 1
    assert load(pruned(1), inputs(), cache_dir="new", strict=True).layers[0].kernel == "native"

    before = Path("job.zip").read_bytes()
    Path("job.toml").write_text('[[task]]\nfiles = "mask1.npz"\nrows = [8, 64]')
    assert "has no winner for mask1.npz" in cli.refuses("cache", "export", "job.zip", "--job", "job.toml")
    assert Path("job.zip").read_bytes() == before


def test_nothing_to_export_and_a_kernel_that_is_gone(cli, members):
    assert "no winner to export" in cli.refuses("cache", "export", "new.zip", "--cache-dir", "new")
    cli("cache", "import", "all.zip", "--cache-dir", "new")
    Path("new", named(members, "kernels")).write_bytes(b"")
    assert "missing or damaged" in cli.refuses("cache", "export", "new.zip", "--cache-dir", "new")
    assert not Path("new.zip").exists()


@pytest.mark.parametrize("folder", ["winners", "kernels"])
@pytest.mark.parametrize(
    ("new_digests", "message"), [(False, "does not match its digest"), (True, "is damaged")]
)
def test_a_changed_byte(cli, members, folder, new_digests, message):
    data = members[name := named(members, folder)]
    members[name] = data[:-40] + bytes([data[-40] ^ 1]) + data[-39:]
    assert f"{name} {message}" in refusal(cli, members, new_digests)


@pytest.mark.parametrize("new_digests", [False, True])
def test_a_missing_kernel(cli, members, new_digests):
    del members[named(members, "kernels")]
    assert "it lacks" in refusal(cli, members, new_digests)


@pytest.mark.parametrize("name", ["../outside", "kernels/../../outside", "{here}/outside", "..\\outside"])
def test_a_path_outside_the_cache(cli, members, name):
    members[name.format(here=Path.cwd())] = b"text"
    assert "no path of a cache entry" in refusal(cli, members, new_digests=True)


def test_an_oversized_archive(cli, members, monkeypatch):
    padded = members | {f"kernels/{'0' * 32}.bin": bytes(bundle.LARGEST_MEMBER + 1)}
    assert "the limits are" in refusal(cli, padded)
    monkeypatch.setattr(bundle, "LARGEST_BUNDLE", sum(map(len, members.values())) - 1)
    assert "the limits are" in refusal(cli, members)


def test_other_formats(cli, members):
    assert "another method" in refusal(cli, members, method=zipfile.ZIP_BZIP2)
    assert "no sound manifest.json" in refusal(cli, {"notes.txt": b""})
    assert "its format is 4" in refusal(cli, members | {"manifest.json": '{"format": 4}'})
    assert "absent.zip: No such file" in cli.refuses("cache", "import", "absent.zip")


def test_a_file_cut_or_changed_anywhere_is_refused_or_is_still_right(members):
    whole, path, expected = Path("all.zip").read_bytes(), Path("bad.zip"), list(Cache().winners())
    for at in [*range(0, len(whole), 97), *range(len(whole) - 300, len(whole))]:
        for data in whole[:at], whole[:at] + bytes([whole[at] ^ 0xFF]) + whole[at + 1 :]:
            path.write_bytes(data)
            try:
                winners, _ = bundle.import_bundle(Cache("new"), path)
            except ValueError as error:
                assert "is not a usable bundle" in str(error)
            else:
                assert sorted(map(repr, Cache("new").winners())) == sorted(map(repr, expected))
                assert len(winners) == 2
