"""Writes `format1/`. It is run once, with release 0.1.0's `sparta_tune` and `tests/model` on the path:

    cp -r tests/released RELEASE/tests/ && cd RELEASE && python -m tests.released.write

The files stand for what users have stored, so a failing test is never a reason to write them again.
"""

import contextlib
import io
import json
import lzma
import os
import pickle
import shutil
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

import sparta_tune
from sparta_tune import Mask
from sparta_tune.cli.main import main
from tests.model.winners import launches, tuned
from tests.released import cases, interface

FOLDER = Path(__file__).with_name("format1")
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
    with tarfile.open(FOLDER / "models.tar.xz", "w:xz", preset=9 | lzma.PRESET_EXTREME) as archive:
        for path in sorted(folder.rglob("*.*")):
            entry = tarfile.TarInfo(path.relative_to(folder).as_posix())
            entry.size = path.stat().st_size
            archive.addfile(entry, io.BytesIO(path.read_bytes()))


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


if __name__ == "__main__":
    assert sparta_tune.__version__ == "0.1.0"
    recorded = interface.signatures() | interface.flags()
    lines = ",\n".join(f"{json.dumps(name)}: {json.dumps(value)}" for name, value in recorded.items())
    (FOLDER / "interface.json").write_text(f"{{\n{lines}\n}}\n", "utf-8")
    with tempfile.TemporaryDirectory() as scratch, cases.the_released_machine():
        Path(scratch, "models").mkdir()
        write_models(Path(scratch, "models"))
        write_job(Path(scratch, "job"))
