"""Where there are no kernels, the package still imports, and a model stays dense and right."""

import subprocess
import sys
from pathlib import Path

import pytest

WINDOWS = """
import ctypes, mmap, os, platform
import torch._dynamo, filelock, rich.progress, typer  # these have their own code for Windows
for name in "fork register_at_fork getuid sched_getaffinity sched_setaffinity sysconf killpg".split():
    delattr(os, name)
del mmap.MAP_PRIVATE, mmap.MAP_ANONYMOUS
sys.modules.update(fcntl=None, resource=None, pwd=None)
platform.system = platform.platform = lambda **_: "Windows"
ctypes.CDLL = None
"""
SCRIPT = """
import importlib, pickle, pkgutil, warnings
sys.modules.update(dict.fromkeys(["tvm", "tvm_ffi", "tvm_ffi_orcjit", "xgboost"]))
import sparta_tune
from sparta_tune.cli.main import main

for found in pkgutil.iter_modules(importlib.import_module("sparta_tune.jobs").__path__):
    importlib.import_module(f"sparta_tune.jobs.{found.name}")
layer, x = torch.nn.Linear(64, 64), torch.randn(8, 64)
model = torch.nn.Sequential(layer, sparta_tune.nn.SparseSoftmax(torch.nn.Softmax(-1), torch.ones(8, 64) > 0))
sparta_tune.sparsify.prune(model, 0.9)
expected = layer(x).softmax(-1)
for call in (sparta_tune.tune, sparta_tune.load):
    with warnings.catch_warnings(record=True, action="always") as caught:
        report = call(model, x)
    print(*(warning.message for warning in caught))
    assert {entry.kernel for entry in report.layers} == {"dense"}
    torch.testing.assert_close(model(x), expected)
torch.testing.assert_close(pickle.loads(pickle.dumps(sparta_tune.compress(model)))(x), expected)
main(["doctor"])
"""


@pytest.mark.parametrize(
    ("setup", "cause"), [(WINDOWS, "not Windows"), ("", "which is not installed")], ids=["windows", "no TVM"]
)
def test_the_model_stays_dense_with_a_warning(setup, cause):
    command = [sys.executable, "-c", f"import sys, torch\n{setup}{SCRIPT}"]
    ran = subprocess.run(command, cwd=Path(__file__).parent.parent, capture_output=True, text=True)
    assert "Traceback" not in ran.stderr, ran.stderr
    tuned, loaded, _, doctor, *_ = ran.stdout.splitlines()
    assert all(cause in line for line in (tuned, loaded, doctor)) and "stays dense" in tuned
