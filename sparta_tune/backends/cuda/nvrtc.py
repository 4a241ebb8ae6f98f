"""CUDA source to a cubin, through NVRTC. It needs no GPU, driver, toolkit or header."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from sparta_tune.backends.base import Source, Unavailable
from sparta_tune.backends.cuda.driver import import_bindings, install_for

# Warning 177 is for unused constants, which every template has.
_OPTIONS = ("--std=c++17", "-default-device", "--ptxas-options=-v", "--diag-suppress=177")


class CompileError(RuntimeError):
    """NVRTC rejected a source, or its kernels do not fit in registers."""


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    log: str
    """What ptxas reports: each kernel's registers, stack frame and spills."""

    @property
    def local_bytes(self) -> int:
        """The largest stack frame, which holds spills and arrays that did not stay in registers."""
        frames = re.findall(r"(\d+) bytes stack frame", self.log)
        if not frames:
            raise CompileError("NVRTC did not report the kernels' stack frames, so they may spill")
        return max(map(int, frames))


def version() -> tuple[int, int]:
    nvrtc = import_bindings("nvrtc")
    try:
        major, minor = _checked(nvrtc.nvrtcVersion())
    except RuntimeError as error:
        # The bindings load only the NVRTC of their own major version, and torch brings that of its own.
        advice = install_for(int((torch.version.cuda or "13").partition(".")[0]))
        raise Unavailable(f"tuning on a GPU needs NVRTC ({advice}): {error}") from error
    return major, minor


def capabilities() -> list[int]:
    return list(_checked(import_bindings("nvrtc").nvrtcGetSupportedArchs())[0])


def compile_cubin(source: Source, target: str) -> Compiled:
    nvrtc = import_bindings("nvrtc")
    options = [f"--gpu-architecture={target}", *_OPTIONS, *source.options]
    if version() >= (12, 9):
        options.append("--no-cache")  # A result from the driver's cache comes with no log.
    (program,) = _checked(nvrtc.nvrtcCreateProgram(source.text.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = _read(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog).rstrip(b"\0").decode()
        if status:
            raise CompileError(f"NVRTC failed for {target} with {status.name}:\n{log}")
        return Compiled(_read(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _read(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(*_checked(get_size(program)))
    _checked(get(program, buffer))
    return bytes(buffer)


def _checked(returned: tuple[Any, ...]) -> tuple[Any, ...]:
    if returned[0]:
        raise CompileError(f"NVRTC failed with {returned[0].name}")
    return returned[1:]
