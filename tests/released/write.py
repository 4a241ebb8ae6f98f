"""Writes `format1/` or `format2/`. It is run once for each, with the `sparta_tune` that wrote that format.

    cp -r tests/released RELEASE/tests/ && cd RELEASE && python -m tests.released.write 1

Format 1 is commit 85c3159's. Format 2 is commit 9490c1e's, and needs `tests/model/winners.py` copied too.

The files stand for what users have stored, so a failing test is never a reason to write them again.
"""

import contextlib
import io
import lzma
import os
import pickle
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import sparta_tune
from sparta_tune import Mask
from sparta_tune.cli.main import main
from tests.model.winners import launches, tuned
from tests.released import cases

FOLDER, FORMAT2 = (Path(__file__).with_name(f"format{number}") for number in (1, 2))
DOCUMENTS = {
    "run": ["run", "job.toml"],
    "cache-list": ["cache", "list"],
    "sweep": ["sweep", "8x24x40", "--sparsities", "0.9", "--blocks", "1x1", "--time-budget", "0"],
    "doctor": ["doctor"],
}
"""The commands that take `--json`."""


def command(*arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output, contextlib.suppress(SystemExit):
        main([str(argument) for argument in arguments])
    return output.getvalue()


def fused(case, inputs, cache_dir):
    """`load`'s report, once a winner for each region is in the cache."""
    from sparta_tune.graph import search
    from sparta_tune.graph.capture import Capture
    from sparta_tune.store import Cache
    from tests.model.winners import seed_tasks

    capture = Capture(case.model, "")
    capture.attach()
    with search.recording() as calls, torch.no_grad():
        case.model(*inputs)
    capture.detach()
    seed_tasks(calls, case.regions, Cache(cache_dir))
    report = sparta_tune.load(case.model, inputs, cache_dir=cache_dir, fuse=True, strict=True, **case.options)
    assert [region.kernel for region in report.regions] == [case.regions], report
    return report


def write_model(name, folder):
    """The tuned model, and beside it the untuned one's state and results."""
    torch.manual_seed(0)
    case = cases.build(name)
    backward = case.options.get("backward", False)
    inputs = [(torch.randint(-8, 9, shape) / 8).to(case.dtype) for shape in case.shapes]
    plain = cases.build(name).model
    plain.load_state_dict(case.model.state_dict(), strict=False)  # torch.ao saves no mask
    for key, mask in case.options.get("masks", {}).items():
        weight = plain.get_parameter(key or "weight")
        weight.data *= mask
    expected = cases.results(plain, inputs, backward)

    report = tuned(case.model, inputs, family=case.family, cache_dir=folder / "cache" / name, **case.options)
    assert case.family in (None, report.layers[0].kernel), (name, report)
    if case.regions:
        report = fused(case, inputs, folder / "cache" / name)
    if name != "torch_ao":  # torch refuses to pickle a parametrized module
        torch.save(case.model, folder / f"{name}.pt")
    with launches() as counts:
        found = cases.results(case.model, inputs, backward)
    for index in range(1 + len(inputs), len(expected)):
        # A pruned weight gets no gradient, where a plain one that happens to be zero does.
        expected[index] = expected[index] * (found[index] != 0)
    facts = {"state": case.model.state_dict(), "inputs": inputs, "expected": expected}
    winners = [(x.name, x.rows, x.direction, x.op, x.kernel, x.config) for x in report.layers]
    torch.save(facts | {"winners": winners, "launches": dict(counts)}, folder / f"{name}.facts.pt")
    print(name, dict(counts), {(x.op, x.kernel) for x in report.layers})
    return report


def write_models(folder):
    reports = {name: write_model(name, folder) for name in cases.CASES}
    objects = {"report": reports["linear"], "mask": Mask(cases.keep(2, 8, 24))}
    (folder / "objects.pickle").write_bytes(pickle.dumps(objects))
    write_archive(folder, FOLDER)


def write_archive(folder, target):
    with tarfile.open(target / "models.tar.xz", "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for path in sorted(folder.rglob("*.*")):
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            entry.size = path.stat().st_size
            archive.addfile(entry, io.BytesIO(path.read_bytes()))


def unpacked(source, folder):
    """`folder`, with what `write_archive` put in `source`."""
    with tarfile.open(source / "models.tar.xz") as archive:
        for entry in archive:
            (folder / entry.name).parent.mkdir(parents=True, exist_ok=True)
            (folder / entry.name).write_bytes(archive.extractfile(entry).read())
    return folder


def write_job(folder):
    for suffix in (".npz", ".npy", ".mtx", ".smtx"):
        Mask(cases.keep(96, 128, share=40)).save(FOLDER / f"mask{suffix}")
    Mask(cases.keep(2, 8, 24)).save(FOLDER / "heads.npz")
    save_file(cases.pruned(cases.linear()).state_dict(), FOLDER / "pruned.safetensors")
    layer = cases.linear()
    layer.weight.data, layer.bias.data = torch.arange(1.0, 961).view(40, 24), torch.arange(40.0)
    save_file(sparta_tune.compress(cases.pruned(layer)).state_dict(), FOLDER / "csr.safetensors")

    shutil.copytree(FOLDER, folder)
    os.environ["SPARTA_TUNE_CACHE"] = str(folder / "cache")
    with contextlib.chdir(folder):
        for name, arguments in DOCUMENTS.items():
            text = command(*arguments, "--json").replace(f"{folder}/", "")
            (FOLDER / f"{name}.json").write_text(text, "utf-8")
        command("cache", "export", FOLDER / "bundle.zip", "--job", "job.toml")
    (log,) = (folder / "logs").iterdir()
    shutil.copy(log, FOLDER / "trials.jsonl")


def write_format1(scratch):
    assert sparta_tune.__version__ == "0.1.0"
    (scratch / "models").mkdir()
    write_models(scratch / "models")
    write_job(scratch / "job")


def write_format2(scratch):
    """The bundle holds every case's winners."""
    FORMAT2.mkdir()
    for name in cases.FORMAT2_CASES:
        write_model(name, scratch)
        shutil.copytree(scratch / "cache" / name, scratch / "all", dirs_exist_ok=True)
    command("cache", "export", FORMAT2 / "bundle.zip", "--cache-dir", scratch / "all")
    shutil.rmtree(scratch / "all")
    for precision in (None, "int8"):
        torch.manual_seed(0)
        model, folder = cases.bitmap(cases.language_model(), precision), scratch / f"gpt2_{precision}"
        model.save_pretrained(folder)
        ids = torch.arange(8)[None]
        save_file({"ids": ids, "logits": model(ids).logits.detach()}, scratch / f"{folder.name}.safetensors")
    write_archive(scratch, FORMAT2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, cases.the_released_machine():
        {"1": write_format1, "2": write_format2}[sys.argv[1]](Path(scratch))
