"""A GPU on the host. The product's own device, launch and packing code run unchanged, down to the driver.

`FakeDriver` stands in for `cuda.bindings.driver`, and runs the rendered source, compiled by g++, on the
machine in host/.
"""

import atexit
import ctypes
import functools
import platform
import re
import shutil
import struct
import subprocess
import tempfile
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path

import pytest
import torch

from sparta_tune.backends.cuda import CudaDevice, Gpu, Module, Resident
from sparta_tune.backends.cuda.driver import Context
from sparta_tune.runtime.tensors import span
from sparta_tune.torch_internals import read_address

driver = pytest.importorskip("cuda.bindings.driver", reason="the cuda extra is not installed")

HOST = Path(__file__).parent / "host"
H100 = Gpu("emulated H100", 90, 132, 227 << 10, 50 << 20)
A100 = Gpu("emulated A100", 80, 108, 163 << 10, 40 << 20)
A10 = Gpu("emulated A10", 86, 72, 99 << 10, 6 << 20)
Status = driver.CUresult
OK = Status.CUDA_SUCCESS
DEFAULT_SHARED_BYTES = 48 << 10
ONE_LAUNCH = threading.Lock()

needs_compiler = pytest.mark.skipif(not shutil.which("g++"), reason="the emulator needs g++")


class KernelFault(AssertionError):
    """A kernel did something that is an error, or undefined, on a GPU."""


@functools.cache
def build_folder():
    folder = Path(tempfile.mkdtemp(prefix="cuda_host_"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def gxx(*arguments, text=None):
    command = ["g++", "-std=c++17", "-shared", "-fPIC", "-pipe", "-fno-strict-aliasing", *map(str, arguments)]
    done = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr


@functools.cache
def machine():
    path = build_folder() / "machine.so"
    native = ["-march=native"] * (platform.machine() == "x86_64")
    gxx("-O2", *native, "-Wl,-Bsymbolic", HOST / "machine.cpp", "-o", path)
    library = ctypes.CDLL(str(path))
    library.host_launch.restype = ctypes.c_char_p
    return library


@functools.cache
def host_binary(source):
    """The path of `source` as a host library. Without the standard libraries, the sanitizers' stay out."""
    path = build_folder() / f"{source.digest}.so"
    exports = "".join(
        f"EXPORT({name})\n" for name in re.findall(r"^KERNEL\(.*?\) (\w+)\(", source.text, re.M)
    )
    checks = ["-fsanitize=thread,alignment", "--param=tsan-instrument-func-entry-exit=0", "-nostdlib"]
    options = ["-Og", "-fno-exceptions", *checks, "-include", HOST / "cuda_on_host.h", "-o", path]
    gxx(*options, "-xc++", "-", "-xnone", machine()._name, text=source.text + exports)
    return str(path).encode()


@dataclass
class Function:
    name: str
    library: ctypes.CDLL
    context: int
    shared_limit: int = DEFAULT_SHARED_BYTES


@dataclass(frozen=True)
class Launched:
    name: str
    grid: tuple
    block: tuple
    shared_bytes: int
    stream: int
    values: tuple


def kind_of(argument):
    return {int: "i", float: "d"}.get(type(argument), "p")


def extent(tensor):
    start, stop = span(tensor)
    return stop - start if tensor.numel() else 0


class _PerThread(threading.local):
    def __init__(self):
        self.contexts, self.arguments = [], []


@dataclass
class FakeDriver:
    """Enforces the driver's rules on contexts and limits. Device `i` has context `100 + i`."""

    gpu: Gpu = H100
    version: int = 13000
    sticky: Status = OK
    capturing: set = field(default_factory=set)
    launches: list = field(default_factory=list)
    thread: _PerThread = field(default_factory=_PerThread)

    CUstream = driver.CUstream
    CUdevice_attribute = driver.CUdevice_attribute
    CUfunction_attribute = driver.CUfunction_attribute

    @property
    def context(self):
        return self.thread.contexts[-1] if self.thread.contexts else 0

    def cuInit(self, flags):
        return (OK,)

    def cuDriverGetVersion(self):
        return OK, self.version

    def cuDeviceGet(self, index):
        return OK, driver.CUdevice(index)

    def cuDeviceGetAttribute(self, attribute, device):
        return OK, {
            "CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT": self.gpu.multiprocessors,
            "CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": self.gpu.shared_bytes,
            "CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE": self.gpu.l2_bytes,
        }[attribute.name]

    def cuDevicePrimaryCtxRetain(self, device):
        return OK, driver.CUcontext(100 + int(device))

    def cuCtxGetCurrent(self):
        return OK, driver.CUcontext(self.context)

    def cuCtxPushCurrent(self, context):
        self.thread.contexts.append(int(context))
        return (OK,)

    def cuCtxPopCurrent(self):
        return OK, driver.CUcontext(self.thread.contexts.pop())

    def cuCtxSynchronize(self):
        return (self.sticky if self.context else Status.CUDA_ERROR_INVALID_CONTEXT,)

    def cuStreamIsCapturing(self, stream):
        if not self.context:
            return Status.CUDA_ERROR_INVALID_CONTEXT, None
        return OK, driver.CUstreamCaptureStatus(int(stream in self.capturing))

    def cuModuleLoadData(self, image):
        if not self.context:
            return Status.CUDA_ERROR_INVALID_CONTEXT, None
        if not Path(image.decode()).is_file():
            return Status.CUDA_ERROR_INVALID_IMAGE, None
        return OK, (ctypes.CDLL(image.decode()), self.context)

    def cuModuleGetFunction(self, module, name):
        if not hasattr(module[0], name.decode()):
            return Status.CUDA_ERROR_NOT_FOUND, None
        return OK, Function(name.decode(), *module)

    def cuFuncGetAttribute(self, attribute, function):
        return OK, {"CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES": 0}[attribute.name]

    def cuFuncSetAttribute(self, function, attribute, value):
        assert attribute.name == "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES"
        if value > self.gpu.shared_bytes:
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        function.shared_limit = value
        return (OK,)

    def cuLaunchKernel(self, function, *arguments):
        *shape, shared_bytes, stream, pointers, extra = arguments
        assert all(type(size) is int for size in (*shape, shared_bytes)) and extra == 0
        grid, block = tuple(shape[:3]), tuple(shape[3:])
        if self.sticky:
            return (self.sticky,)
        if function.context != self.context:
            return (Status.CUDA_ERROR_INVALID_HANDLE,)
        if not (0 < grid[0] < 2**31 and 0 < block[0] <= 1024 and shared_bytes <= function.shared_limit):
            return (Status.CUDA_ERROR_INVALID_VALUE,)
        assert grid[1:] == block[1:] == (1, 1) and block[0] % 32 == 0
        describe = getattr(function.library, f"{function.name}_kinds")
        describe.restype = ctypes.c_char_p
        kinds, given = describe().decode(), self.thread.arguments
        assert kinds == "i" + "".join(map(kind_of, given)), f"{function.name} takes {kinds}"
        places = (ctypes.c_void_p * len(kinds)).from_address(pointers)
        words = b"".join(ctypes.string_at(place, 8) for place in places)
        values = struct.unpack(kinds.replace("p", "q").replace("i", "q"), words)
        self.launches = [
            *self.launches[-99:],
            Launched(function.name, grid, block, shared_bytes, int(stream), values),
        ]
        self._run(function, grid[0], block[0], shared_bytes, words)
        return (OK,)

    def _run(self, function, blocks, threads, shared_bytes, words):
        tensors = [a for a in self.thread.arguments if isinstance(a, torch.Tensor)]
        edges = [read_address(t) + offset for t in tensors for offset in (0, extent(t))]
        call = getattr(function.library, f"{function.name}_call")
        with ONE_LAUNCH:
            bounds = (ctypes.c_size_t * len(edges))(*edges)
            fault = machine().host_launch(call, words, blocks, threads, shared_bytes, bounds, len(tensors))
        if fault:
            raise KernelFault(f"{function.name}: {fault.decode()}")


@dataclass
class FakeStreams:
    now: int = 0
    shared: list = field(default_factory=list)

    def handle(self):
        return self.now

    def current(self):
        return self.now

    def share(self, tensor, home):
        self.shared.append((tensor.data_ptr(), home, self.now))


class BoundedModule(Module):
    """Tells the fake driver, which is passed only words, what each is and where each tensor ends."""

    def launcher(self, name, threads, shared_bytes=0, fixed=(), **options):
        launch, thread = (
            super().launcher(name, threads, shared_bytes, fixed, **options),
            self.context.api.thread,
        )

        def bounded(blocks, *arguments):
            thread.arguments = [a._tensor if isinstance(a, Resident) else a for a in (*fixed, *arguments)]
            try:
                launch(blocks, *arguments)
            finally:
                thread.arguments = []

        return bounded


class EmulatedDevice(CudaDevice):
    """Its tensors are on the CPU, and its compiler is g++."""

    def __init__(self, gpu=H100, index=0, api=None):
        self.api = api or FakeDriver(gpu)
        super().__init__(torch.device("cpu"), gpu, Context(self.api, index), FakeStreams())

    def compiler(self):
        return "g++"

    def compile(self, source):
        return host_binary(source)

    def load(self, binary):
        module = super().load(binary)
        module.__class__ = BoundedModule
        return module

    def time(self, call, repeats):
        laps = []
        for _ in range(repeats):
            began = time.perf_counter()
            call()
            laps.append(1e3 * (time.perf_counter() - began))
        return laps
