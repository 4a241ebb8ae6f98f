"""How a device multiplies one kind of storage, and the sizes that its kernel and its plan agree on.

Kernels work on 32-bit *words*. A word is one float32 (`floats`), two bfloat16 (`pairs`) or four int8
(`bytes`), from consecutive inputs, and one instruction multiplies two vectors of words into a vector of sums.
"""

from dataclasses import dataclass

import torch

from sparta_tune.backends.cpu import Cpu
from sparta_tune.masks.bitmap import WORD
from sparta_tune.ops import Problem

from ..signature import Signature

X_GROUP = WORD
"""Consecutive inputs that share a scale in each row of x, when that is rounded to int8."""
TILE_OUTS, TILE_WORDS, TILE_ROWS = 48, 256, 512
"""A tile of the weight is made dense, and multiplied by all the rows of a pass."""
TILE_STRIDE = TILE_WORDS + 16
STREAMS, RUN = 4, 16
"""With few rows, the weight is read as so many equal parts at once. A task has `RUN` outputs of each."""
TOTALS = STREAMS * RUN
"""The stride of a task's finished rows."""
DOTS, TILES, SPREAD = range(3)
"""What a call does. `SPREAD` only writes `outs` dense rows of words to `y`."""

SIGNATURE = Signature(
    "mode x y bias values scratch rows threads worker_size first outs",
    "bits:uint8 bits_stride starts:int64 ins scales_at ahead",
)
"""`scales_at` is the address of the scales, less that of the values."""


@dataclass(frozen=True)
class Engine:
    words: str
    storage: str
    lanes: int
    registers: int
    expands: bool
    """Whether the device spreads bytes and 16-bit values in one instruction."""
    form: str
    """For bytes: which of `int8/dot_kernel.py`'s."""

    @classmethod
    def of(cls, problem: Problem, device: Cpu) -> "Engine":
        storage, has = problem["storage"], device.features
        words, expands, form = "floats", "avx512_vbmi2" in has, ""
        if storage == "int8":
            vnni = {"avx512": "avx512_vnni", "avx2": "avx_vnni"}.get(device.isa.name)
            words, form = "bytes", "vnni" if vnni in has else "pairs" if vnni else "portable"
        elif (storage, problem.dtype) == ("bfloat16", torch.bfloat16) and expands and "avx512_bf16" in has:
            words = "pairs"
        return cls(words, storage, device.lanes, device.registers, expands and words != "floats", form)

    @property
    def features(self) -> list[str]:
        vnni = "avx512_vnni" if self.lanes == 16 else "avx_vnni"
        used = {"avx512_vbmi2": self.expands, "avx512_bf16": self.words == "pairs", vnni: self.form == "vnni"}
        return [feature for feature, is_used in used.items() if is_used]

    @property
    def per_word(self) -> int:
        return {"floats": 1, "pairs": 2, "bytes": 4}[self.words]

    @property
    def step(self) -> int:
        """Inputs in a vector."""
        return self.lanes * self.per_word

    @property
    def group_words(self) -> int:
        return X_GROUP // self.per_word
