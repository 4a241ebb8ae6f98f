"""The wheel holds everything, and works from any folder."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOLDERS = {
    "sparta_tune": "sparta_tune",
    "kernels": "sparta_tune/kernels",
    "templates": "sparta_tune/templates",
    "tuning_logs": "sparta_tune/tuning_logs",
}
SCRIPT = """
import sys, torch, sparta_tune
from sparta_tune.kernels.cpu.spmm import slices
assert sparta_tune.__file__.startswith(sys.argv[1]) and slices.__file__.startswith(sys.argv[1])
layer, x = torch.nn.Linear(256, 256), torch.randn(64, 256)
sparta_tune.sparsify.prune(layer, 0.95)
expected = layer(x)
report = sparta_tune.tune(layer, x, max_trials=1)
assert report.trials == 1 and not report.notes and "rejected" not in str(report), report
torch.testing.assert_close(layer(x), expected)
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    source, site = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("site")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for file in ("setup.cfg", "pyproject.toml", "README.md"):
        shutil.copy(ROOT / file, source)
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--no-isolation"], cwd=source, check=True)
    (wheel,) = (source / "dist").glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    return site


def test_wheel_has_one_package_with_every_file(installed):
    assert [path.name for path in installed.iterdir() if path.suffix != ".dist-info"] == ["sparta_tune"]
    missing = [
        str(path)
        for folder, home in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and path.suffix not in (".pyc", ".md")
        if not (installed / home / path.relative_to(ROOT / folder)).exists()
    ]
    assert missing == []


def test_wheel_tunes_from_another_folder(installed, tmp_path):
    environment = {**os.environ, "PYTHONPATH": str(installed)}
    subprocess.run([sys.executable, "-c", SCRIPT, str(installed)], cwd=tmp_path, env=environment, check=True)
