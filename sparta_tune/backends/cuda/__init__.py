"""NVIDIA GPUs: Jinja templates, compiled by NVRTC, launched through the driver on torch's streams.

Importing this package needs neither a GPU nor the `cuda` extra.
"""

import functools
import platform

import torch

from sparta_tune.backends.base import Unavailable
from sparta_tune.backends.cuda.device import CudaDevice
from sparta_tune.backends.cuda.driver import Context, import_bindings
from sparta_tune.backends.cuda.gpu import Gpu
from sparta_tune.backends.cuda.launch import Launch, Module, Resident, Streams
from sparta_tune.backends.cuda.render import render

__all__ = ["CudaDevice", "Gpu", "Launch", "Module", "Resident", "open_device", "render"]


def open_device(device: torch.device) -> CudaDevice:
    if platform.system() != "Linux":
        raise Unavailable(f"GPU kernels need Linux, not {platform.system()}")
    if torch.version.hip:
        raise Unavailable("sparse kernels need an NVIDIA GPU, and this torch is built for ROCm")
    if not torch.cuda.is_available():
        raise Unavailable(f"torch {torch.__version__} finds no GPU")
    return _open(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _open(index: int) -> CudaDevice:
    if index >= torch.cuda.device_count():
        raise Unavailable(f"there is no GPU cuda:{index}: torch finds {torch.cuda.device_count()}")
    found = torch.cuda.get_device_properties(index)
    if found.major < 8:
        raise Unavailable(
            f"sparse kernels need sm_80 (Ampere) or later, and {found.name} is sm_{found.major}{found.minor}"
        )
    context = Context(import_bindings("driver"), index)
    gpu = Gpu(
        name=found.name,
        capability=10 * found.major + found.minor,
        multiprocessors=context.attribute("MULTIPROCESSOR_COUNT"),
        shared_bytes=context.attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        l2_bytes=context.attribute("L2_CACHE_SIZE"),
    )
    return CudaDevice(torch.device("cuda", index), gpu, context, Streams(index))
