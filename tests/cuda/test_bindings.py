"""The launch code through the real `cuda.bindings`, down to a stub of the driver's library."""

import os
import subprocess
import sys

import pytest
import torch

from tests.cuda.emulator import HOST, gxx, needs_compiler

SCRIPT = """
import types, torch
from sparta_tune.backends.cuda import CudaDevice, Gpu, launch
from sparta_tune.backends.cuda.driver import Context, import_bindings

context = Context(import_bindings("driver"), 2)
assert context.attribute("MULTIPROCESSOR_COUNT") == 16002
assert [context.is_capturing(stream) for stream in (5, 6)] == [False, True]
streams = types.SimpleNamespace(handle=iter([0, 1 << 40]).__next__)
device = CudaDevice(torch.device("cpu"), Gpu("stub", 90, 1, 99000, 1), context, streams)
kernel = device.load(b"cubin").launcher("kernel", 64, 512)
tensor = 1 << 46
kernel(3, tensor, None, -5, 0.25)
with context.entered():
    assert context.is_current()
    kernel(2**31 + 1, tensor, None, 1 << 33, 1.0)
assert not context.is_current() and not device.healthy()
"""


@needs_compiler
@pytest.mark.skipif(torch.cuda.is_available(), reason="the real driver would be loaded instead of the stub")
def test_arguments_reach_the_driver_intact(tmp_path):
    gxx(HOST / "libcuda_stub.cpp", "-Wl,-soname,libcuda.so.1", "-o", tmp_path / "libcuda.so.1")
    environment = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    shape, side = "1 1, 64 1 1, 512", f"stream {1 << 40}, extra 0"
    assert done.stdout.splitlines() == [
        "load cubin in 102",
        "find kernel in 7",
        "set 8 8 98000",
        f"launch 8 in 102: 3 {shape}, stream 1, extra 0: 0 {1 << 46} 0 -5 0.25",
        f"launch 8 in 102: {2**31 - 1} {shape}, {side}: 0 {1 << 46} 0 {1 << 33} 1",
        f"launch 8 in 102: 2 {shape}, {side}: {2**31 - 1} {1 << 46} 0 {1 << 33} 1",
    ]
