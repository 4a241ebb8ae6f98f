"""Python's time for one call of a tuned layer on the CUDA route: `python -m benchmarks.gpu_call`.

It needs g++ and no GPU. The real `cuda.bindings` call a driver library that does nothing, and CPU tensors
stand in for the GPU's, so the time includes the CPU's allocator and not the driver's own work.
"""

import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
import types
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import sparta_tune
from benchmarks.timing import machine
from sparta_tune.backends.cuda import CudaDevice, Gpu
from sparta_tune.backends.cuda.driver import Context, import_bindings
from sparta_tune.families import families
from sparta_tune.model.layers.patch import Patch
from sparta_tune.ops import Problem
from sparta_tune.runtime import dispatch
from sparta_tune.store import Winner

STUB = Path(__file__).parent.parent / "tests/cuda/host/libcuda_stub.cpp"
LAP, ROUNDS = 200, 1000


def bound(family: str, device: CudaDevice) -> torch.nn.Linear:
    """A pruned layer, patched as `tune` patches it, that runs the family's first config."""
    layer = torch.nn.Linear(512, 512, dtype=torch.bfloat16)
    layer.weight.detach().mul_(torch.rand(512, 512) < 0.1)
    sparta_tune.tune(layer, torch.zeros(1, 512, dtype=torch.bfloat16), time_budget=1e-9)
    patch = next(value for value in vars(layer).values() if isinstance(value, Patch))
    slot, offered = patch.operators["weight"][0].slot, families("spmm", "cuda")
    problem = Problem("spmm", slot.mask, torch.bfloat16, 1)
    config = next(iter(offered[family].configs(problem, device)))
    winner = Winner({"target": device.target}, family, config, 1, 2.0, 1.0)
    with mock.patch.multiple(dispatch, open_device=lambda _: device, families=lambda *_: offered):
        slot.bind(problem, device.torch_device, winner, b"cubin")
    return layer


@torch.no_grad()
def measure() -> None:
    context = Context(import_bindings("driver"), 0)
    launches = ctypes.c_long.in_dll(ctypes.CDLL("libcuda.so.1"), "launches")
    streams: Any = types.SimpleNamespace(handle=int, current=int)
    device = CudaDevice(torch.device("cpu"), Gpu("stub", 90, 132, 227 << 10, 50 << 20), context, streams)
    layers = {family: bound(family, device) for family in ("gemv", "block")}
    x = torch.randn(1, 1, 512, dtype=torch.bfloat16)

    def lap(layer: torch.nn.Module) -> float:
        before, began = launches.value, time.perf_counter()
        for _ in range(LAP):
            layer(x)
        spent = time.perf_counter() - began
        assert launches.value == before + LAP
        return 1e6 * spent / LAP

    with context.entered():
        rounds = [[lap(layer) for layer in layers.values()] for _ in range(ROUNDS)]
        assert context.is_current()
    print(f"{machine()}\nMicroseconds for a whole module call (target: at most 8)")
    for family, laps in zip(layers, zip(*rounds, strict=True), strict=True):
        # A shared machine's speed flips for seconds at a time, which the two figures show.
        print(f"{family}: median {statistics.median(laps):.1f}, fastest lap {min(laps):.1f}")


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        options = ["-O2", "-shared", "-fPIC", "-DQUIET", "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["g++", *options, STUB, "-o", f"{folder}/libcuda.so.1"], check=True)
        command = [sys.executable, "-c", "from benchmarks.gpu_call import measure; measure()"]
        subprocess.run(command, env={**os.environ, "LD_LIBRARY_PATH": folder}, check=True)


if __name__ == "__main__":
    main()
