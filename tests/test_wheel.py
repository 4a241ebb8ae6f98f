"""The wheel holds everything, and works from any folder."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

ROOT = Path(__file__).parent.parent
FOLDERS = {
    "sparta_tune": "sparta_tune",
    "kernels": "sparta_tune/kernels",
    "templates": "sparta_tune/templates",
    "tuning_logs": "sparta_tune/tuning_logs",
}
SCRIPT = """
import sys, torch, sparta_tune
from sparta_tune.kernels.cpu.product import slices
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


@pytest.mark.parametrize(
    ("system", "machine", "has_kernels"),
    [
        ("linux", "x86_64", True),
        ("linux", "aarch64", True),
        ("linux", "ppc64le", False),
        ("darwin", "x86_64", False),
        ("win32", "AMD64", False),
    ],
)
def test_requirements_have_lower_bounds_and_suit_the_platform(installed, system, machine, has_kernels):
    (wheel,) = importlib.metadata.distributions(path=[str(installed)])
    place = {"sys_platform": system, "platform_machine": machine, "extra": ""}
    needed = [r for r in map(Requirement, wheel.requires) if not r.marker or r.marker.evaluate(place)]
    assert all(">=" in str(requirement.specifier) for requirement in needed)
    compilers = {r.name for r in needed if r.name.startswith(("apache-tvm", "xgboost"))}
    assert compilers == ({"apache-tvm", "apache-tvm-ffi-orcjit", "xgboost"} if has_kernels else set())
