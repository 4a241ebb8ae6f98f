"""The calls that sparta_tune makes into the CUDA driver, through NVIDIA's `cuda.bindings`."""

import contextlib
import importlib
from collections.abc import Iterator
from typing import Any

from sparta_tune.backends.base import Unavailable

INSTALL = "pip install 'sparta_tune[cuda]'"


def install_for(major: int) -> str:
    """The command that installs the bindings and the NVRTC of one major version of CUDA."""
    nvrtc = "nvidia-cuda-nvrtc-cu12" if major == 12 else f"'nvidia-cuda-nvrtc=={major}.*'"
    return f"pip install 'cuda-bindings=={major}.*' {nvrtc}"


class CudaError(RuntimeError):
    """The driver refused a call."""


def import_bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ImportError as error:
        raise Unavailable(f"sparse kernels on a GPU need the cuda extra ({INSTALL}): {error}") from error


class Context:
    """One device's primary context, which is the one that torch uses. `api` is `cuda.bindings.driver`."""

    def __init__(self, api: Any, index: int) -> None:
        self.api = api
        try:
            self.call("cuInit", 0)
            self._device = self.call("cuDeviceGet", index)
            # Never released: torch holds the same context until the process ends.
            self._handle = self.call("cuDevicePrimaryCtxRetain", self._device)
        except RuntimeError as error:
            raise Unavailable(f"the CUDA driver cannot open cuda:{index}: {error}") from error
        self._address = int(self._handle)

    def call(self, name: str, *arguments: Any) -> Any:
        """The call's result, or None if it has only a status."""
        status, *results = getattr(self.api, name)(*arguments)
        if status:
            raise CudaError(f"{name} failed with {status.name}")
        return results[0] if results else None

    def attribute(self, name: str) -> int:
        attribute = getattr(self.api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(self.call("cuDeviceGetAttribute", attribute, self._device))

    def is_current(self) -> bool:
        """False on a thread that has not used CUDA yet, or while torch's current device is another."""
        status, handle = self.api.cuCtxGetCurrent()
        return not status and int(handle) == self._address

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        self.call("cuCtxPushCurrent", self._handle)
        try:
            yield
        finally:
            self.api.cuCtxPopCurrent()

    def is_capturing(self, stream: int) -> bool:
        """The default stream, 0, cannot be captured."""
        return stream != 0 and bool(self.call("cuStreamIsCapturing", stream))
