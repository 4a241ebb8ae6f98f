"""The host CPU: its instruction set, caches and threads."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import os
import platform
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch

from sparta_tune.backends.base import Device, Source, Unavailable, Work
from sparta_tune.backends.cpu.features import host_features, marked, unmarked
from sparta_tune.backends.cpu.isa import InstructionSet, instruction_sets, named

NARROWING = "SPARTA_TUNE_ISA"
_SERIAL = "-serial"
_CYCLES_PER_MS = 2.5e6
_FAR_BYTES_PER_CYCLE = 6
_LAUNCH_MS = 0.005


@dataclass(frozen=True)
class Cpu(Device):
    name: str
    isa: InstructionSet
    threads: int
    l1: int
    """Bytes of data cache per core, as is `l2`."""
    l2: int
    openmp: bool
    """Whether kernels can reach torch's OpenMP threads. If not, they run on the calling thread."""
    features: frozenset[str] = frozenset()
    """Such as `avx512_vnni` and `amx_bf16`. Those that do not go with `isa` are dropped."""

    torch_device: ClassVar[torch.device] = torch.device("cpu")  # type: ignore[misc]

    def __post_init__(self) -> None:
        object.__setattr__(self, "features", frozenset(self.features).intersection(self.isa.extensions))
        object.__setattr__(self, "isa", self.isa.having(self.features))

    @property
    def lanes(self) -> int:
        return self.isa.lanes

    @property
    def registers(self) -> int:
        return self.isa.registers

    @property
    def signature(self) -> dict[str, str | int]:
        return {"device": self.name, "threads": self.threads}

    @property
    def target(self) -> str:
        return self.targets[0]

    @property
    def targets(self) -> list[str]:
        return [name if self.openmp else name + _SERIAL for name in (self.isa.name, *self.isa.narrower)]

    @property
    def instructions(self) -> str:
        return self.isa.target

    def with_instructions(self, instructions: str, features: Iterable[str] = ()) -> Self:
        isa = named(instructions.replace(_SERIAL, ""))
        return replace(self, isa=isa, features=isa.features.union(features))

    def environment(self) -> dict[str, str]:
        is_narrowed = self.instructions != _host().instructions
        return self.isa.environment(self.features) if is_narrowed and _host().runs(self) else {}

    def compiler(self) -> str:
        if importlib.util.find_spec("tvm") is None:
            raise Unavailable("compiling CPU kernels needs the apache-tvm package, which is not installed")
        return f"apache-tvm {importlib.metadata.version('apache-tvm')}"

    def compile(self, source: Source) -> bytes:
        from sparta_tune.backends.cpu import compiler

        return marked(compiler.compile_object(source, self.isa, self.openmp), source.features)

    def load(self, binary: bytes, name: str = "kernel") -> Callable[..., Any]:
        """A function of the kernel's arguments: numbers, and tensors' `data_ptr()`. Or one of `runner.ll`."""
        code, needed = unmarked(binary)
        # The host is asked again: this object may have been made in another process, or for a test.
        if needed and (missing := needed - (self.features & host_features())):
            raise Unavailable(f"the kernel needs {', '.join(sorted(missing))}, which this CPU lacks")
        function: Callable[..., Any] = _load(code)[name]
        return function

    def show(self, source: Source) -> str:
        from sparta_tune.backends.cpu import compiler

        return str(compiler.schedule(source).mod.script())

    def time(self, call: Callable[[], object], repeats: int) -> list[float]:
        times = []
        for _ in range(repeats):
            start = time.perf_counter()
            call()
            times.append((time.perf_counter() - start) * 1e3)
        return times

    def estimate(self, work: Work, dtype: torch.dtype) -> float:
        flops_per_cycle = 4 * self.lanes * work.efficiency  # two fused multiply-adds
        cycles = work.flops / flops_per_cycle + work.bytes / _FAR_BYTES_PER_CYCLE
        return _LAUNCH_MS + cycles * work.imbalance / self.threads / _CYCLES_PER_MS


def open_device(device: torch.device) -> Cpu:
    host = _host()
    if not (asked := os.environ.get(NARROWING)):
        return host
    try:
        narrow = host.with_instructions(asked)
    except ValueError as error:
        raise ValueError(f"${NARROWING}: {error}") from None
    if not host.runs(narrow):
        raise ValueError(f"${NARROWING} is {asked}, and torch finds only {host.instructions} here")
    return narrow


def _host() -> Cpu:
    levels = {isa.level: isa for isa in instruction_sets().values() if isa.machine == platform.machine()}
    if platform.system() != "Linux" or not levels:
        raise Unavailable(f"CPU kernels need Linux on x86-64 or aarch64, not {platform.platform(terse=True)}")
    if importlib.util.find_spec("tvm_ffi_orcjit") is None:
        raise Unavailable("CPU kernels need the apache-tvm-ffi-orcjit package, which is not installed")
    facts = torch.cpu.get_capabilities()
    # ATen's choice, which ATEN_CPU_CAPABILITY narrows. oneDNN and MKL have variables of their own.
    isa = levels.get(torch.backends.cpu.get_cpu_capability(), levels[""])
    return Cpu(
        name=facts["cpu_name"] or platform.machine(),
        isa=isa,
        threads=torch.get_num_threads(),
        l1=facts.get("l1d_cache_size") or 32 << 10,
        l2=facts.get("l2_cache_size") or 512 << 10,
        openmp=torch.backends.openmp.is_available() and hasattr(ctypes.CDLL(None), "GOMP_parallel"),
        features=host_features(),
    )


@functools.cache
def _load(binary: bytes) -> Any:
    import tvm_ffi_orcjit

    try:
        module = tvm_ffi_orcjit.default_session().load_module(binary)
        module["kernel"]  # which links it
    except RuntimeError as error:
        raise Unavailable(f"the kernel's binary cannot be linked: {error}") from error
    return module
