"""One GPU, as the tuner and the kernel families see it."""

import math
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends.base import Device, Source, Unavailable, Work
from sparta_tune.backends.cuda import nvrtc
from sparta_tune.backends.cuda.driver import Context, CudaError, install_for
from sparta_tune.backends.cuda.gpu import Gpu
from sparta_tune.backends.cuda.launch import Module, Resident, Streams

_LAUNCH_MS = 0.003
_OLDEST_CUDA = 12
_FASTEST_BYTES_PER_MS = 8e9
"""No GPU's memory is faster, so reading so many bytes keeps any of them busy for a millisecond."""
_LEAST_FLUSH_BYTES, _MOST_FLUSHES = 64 << 20, 16
_EVENTS_MS = 0.02
"""Allowed for Python to record two events."""
_FOREIGN_BINARY = ("INVALID_IMAGE", "NO_BINARY_FOR_GPU", "UNSUPPORTED_PTX_VERSION")
_MOST_SPILLED_BYTES = 64
"""A few spilled words stay in L1, and the widest heads of attention cannot avoid them."""


class CudaDevice(Device):
    def __init__(self, torch_device: torch.device, gpu: Gpu, context: Context, streams: Streams) -> None:
        self.torch_device, self.gpu, self.context, self.streams = torch_device, gpu, context, streams
        self._modules: dict[bytes, Module] = {}

    @property
    def signature(self) -> dict[str, str | int]:
        # A MIG slice can carry the whole card's name.
        return {"device": self.gpu.name, "multiprocessors": self.gpu.multiprocessors}

    @property
    def target(self) -> str:
        return f"sm_{self.gpu.capability}"

    def compiler(self) -> str:
        major, minor = nvrtc.version()
        name = f"NVRTC {major}.{minor}"
        if self.gpu.capability not in nvrtc.capabilities():
            raise Unavailable(f"{name} cannot compile for {self.gpu.name} ({self.target}): upgrade it")
        driver = self.context.call("cuDriverGetVersion") // 1000
        if driver < major:
            other = f", or run {install_for(driver)}" if driver >= _OLDEST_CUDA else ""
            raise Unavailable(
                f"the driver runs CUDA {driver} and cannot load kernels from {name}: upgrade it{other}"
            )
        return name

    def compile(self, source: Source) -> bytes:
        compiled = nvrtc.compile_cubin(source, self.target)
        if compiled.local_bytes > _MOST_SPILLED_BYTES:
            raise nvrtc.CompileError(f"over the register limit: {compiled.local_bytes} bytes a thread spill")
        return compiled.cubin

    def load(self, binary: bytes) -> Module:
        if binary not in self._modules:
            try:
                self._modules[binary] = Module(binary, self.context, self.streams, self.gpu.shared_bytes)
            except CudaError as error:
                if not str(error).endswith(_FOREIGN_BINARY):
                    raise
                raise Unavailable(
                    f"this driver cannot load a kernel, which may be from a later CUDA ({error}); "
                    "tune with force=True to compile it here"
                ) from error
        return self._modules[binary]

    def show(self, source: Source) -> str:
        return source.text

    def time(self, call: Callable[[], object], repeats: int) -> list[float]:
        """The GPU's time, from a cold L2: in a model, the other layers have pushed this one's weights out.

        The flush lasts for longer than Python takes to queue the call, so the GPU never waits between the
        events, and a kernel that is shorter than its launch is still told from its rivals.
        """
        with torch.cuda.device(self.torch_device):
            # Reading evicts as well as writing does, and leaves no dirty lines for the call to write back.
            size = max(2 * self.gpu.l2_bytes, _LEAST_FLUSH_BYTES)
            filler = torch.empty(size // 4, dtype=torch.float32, device=self.torch_device)
            began = time.perf_counter()
            call()  # Wakes the clocks, and leaves its buffers in torch's allocator.
            cover_ms = 2e3 * (time.perf_counter() - began) + _EVENTS_MS
            flushes = min(_MOST_FLUSHES, math.ceil(cover_ms * _FASTEST_BYTES_PER_MS / filler.nbytes))
            laps = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
            for start, end in laps:
                for _ in range(flushes):
                    filler.sum()
                start.record()
                call()
                end.record()
            torch.cuda.synchronize()
        return [start.elapsed_time(end) for start, end in laps]

    def estimate(self, work: Work, dtype: torch.dtype) -> float:
        busy = self.gpu.milliseconds(work.flops / work.efficiency, work.bytes, dtype)
        return _LAUNCH_MS + busy * work.imbalance

    def healthy(self) -> bool:
        """False once a kernel has faulted: the context then fails every call until the process ends."""
        try:
            with self.context.entered():
                self.context.call("cuCtxSynchronize")
        except CudaError:
            return False
        return True

    def keep(self, tensor: Tensor) -> Resident:
        """`tensor`, just made on the current stream, as an argument for later launches on any stream."""
        return Resident(tensor, self.context, self.streams)

    def upload(self, array: np.ndarray, dtype: torch.dtype = torch.int32) -> Resident:
        return self.keep(torch.tensor(array, dtype=dtype).contiguous().to(self.torch_device))
