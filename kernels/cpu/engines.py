"""What the families on bfloat16 instructions share: the engines that multiply, and their blocks.

An engine is `"amx"` or `"avx512"` (AVX512-BF16). A device offers only those that it has. Asked for another
all the same, a family gives its kernel on the instructions' portable twins, which tests run.
"""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sparta_tune.backends import Source
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.ops import Problem

from .batched import DTYPES

PIECE = 32
"""bfloat16 values in a vector, and in a tile's row."""
STATE_BYTES = 9 << 10
"""The start of each worker's scratch, where the twins keep their tiles."""
_FEATURES = {"amx": frozenset({"amx_bf16", "avx512_bf16"}), "avx512": frozenset({"avx512_bf16"})}


@dataclass(frozen=True)
class Blocks:
    engine: str
    width: int
    """Outputs in a block: 16 or 32."""
    depth: int
    """Inputs in a block: 32 on AMX, and any power of two from 2 to 32 on vectors."""

    @property
    def height(self) -> int:
        """Rows in a strip. On AMX its sums are four tiles, and on vectors it stays in L1."""
        return 1024 // self.width if self.engine == "amx" else 16


def engines(problem: Problem, device: Cpu) -> list[str]:
    """Those that the device has, if they take the problem's dtype."""
    if problem.dtype not in DTYPES:
        return []
    return [engine for engine, needed in _FEATURES.items() if needed <= device.features]


def rate(engine: str, device: Cpu) -> float:
    """The engine's speed on full blocks, as a multiple of the float32 peak that `Work.efficiency` counts in.

    AMX's is a third of its peak, as its operands come from L2. Cores that have it are slow at `vdpbf16ps`.
    """
    return 5.0 if engine == "amx" else 0.8 if "amx_bf16" in device.features else 2.1


def rounded_tolerance(problem: Problem) -> float:
    return dataclasses.replace(problem, dtype=torch.bfloat16).tolerance


def engine_source(
    build: Callable[..., Any], problem: Problem, engine: str, device: Cpu, **shape: Any
) -> Source:
    native, dtype = _FEATURES[engine] <= device.features, str(problem.dtype).removeprefix("torch.")
    return tir_source(
        build, _FEATURES[engine] if native else (), engine=engine, native=native, dtype=dtype, **shape
    )
