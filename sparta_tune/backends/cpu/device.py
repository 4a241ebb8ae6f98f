"""The host CPU: its instruction set, caches and threads."""

import ctypes
import functools
import importlib.metadata
import importlib.util
import platform
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar

import torch

from sparta_tune.backends.base import Device, Source, Unavailable, Work
from sparta_tune.backends.cpu.features import (
    WITH_AVX2,
    WITH_AVX512,
    host_features,
    marked,
    unmarked,
)

_CYCLES_PER_MS = 2.5e6
_FAR_BYTES_PER_CYCLE = 6
_LAUNCH_MS = 0.005


@dataclass(frozen=True)
class InstructionSet:
    name: str
    lanes: int
    """float32 values in a vector register."""
    registers: int
    triple: str
    mcpu: str
    """A level rather than a model, so that a binary serves every CPU with these instructions."""
    mattr: tuple[str, ...] = ()
    extensions: frozenset[str] = frozenset()
    """The features that go with vectors of this width."""

    @property
    def llvm(self) -> dict[str, Any]:
        return {"mtriple": self.triple, "mcpu": self.mcpu, "mattr": list(self.mattr)}


# Left to its preference, LLVM splits many 512-bit stores in two.
AVX512 = InstructionSet("avx512", 16, 32, "x86_64-linux-gnu", "x86-64-v4", ("-prefer-256-bit",), WITH_AVX512)
AVX2 = InstructionSet("avx2", 8, 16, "x86_64-linux-gnu", "x86-64-v3", (), WITH_AVX2)
SSE = InstructionSet("sse", 4, 16, "x86_64-linux-gnu", "x86-64")
NEON = InstructionSet("neon", 4, 32, "aarch64-linux-gnu", "generic")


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
        object.__setattr__(self, "features", self.isa.extensions & frozenset(self.features))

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
        return self.isa.name if self.openmp else f"{self.isa.name}-serial"

    def compiler(self) -> str:
        if importlib.util.find_spec("tvm") is None:
            raise Unavailable("compiling CPU kernels needs the apache-tvm package, which is not installed")
        return f"apache-tvm {importlib.metadata.version('apache-tvm')}"

    def compile(self, source: Source) -> bytes:
        from sparta_tune.backends.cpu import compiler

        return marked(compiler.compile_object(source, self.isa.llvm, self.openmp), source.features)

    def load(self, binary: bytes) -> Callable[..., None]:
        """A function of the kernel's arguments: numbers, and tensors' `data_ptr()`."""
        code, needed = unmarked(binary)
        # The host is asked again: this object may have been made in another process, or for a test.
        if needed and (missing := needed - (self.features & host_features())):
            raise Unavailable(f"the kernel needs {', '.join(sorted(missing))}, which this CPU lacks")
        return _load(code)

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
    if platform.system() != "Linux" or platform.machine() not in ("x86_64", "aarch64"):
        raise Unavailable(f"CPU kernels need Linux on x86-64 or aarch64, not {platform.platform(terse=True)}")
    if importlib.util.find_spec("tvm_ffi_orcjit") is None:
        raise Unavailable("CPU kernels need the apache-tvm-ffi-orcjit package, which is not installed")
    facts = torch.cpu.get_capabilities()
    # ATen's choice, which ATEN_CPU_CAPABILITY narrows. oneDNN and MKL have variables of their own.
    level = torch.backends.cpu.get_cpu_capability()
    isa = NEON if platform.machine() == "aarch64" else {"AVX512": AVX512, "AVX2": AVX2}.get(level, SSE)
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
def _load(binary: bytes) -> Callable[..., None]:
    import tvm_ffi_orcjit

    try:
        kernel: Callable[..., None] = tvm_ffi_orcjit.default_session().load_module(binary)["kernel"]
    except RuntimeError as error:
        raise Unavailable(f"the kernel's binary cannot be linked: {error}") from error
    return kernel
