"""How a device multiplies one kind of storage, and the sizes that its kernel and its plan agree on.

Kernels work on 32-bit *words*. A word is one float32, two bfloat16 or four int8, from consecutive inputs.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from sparta_tune.backends.cpu import Cpu, InstructionSet
from sparta_tune.masks.bitmap import WORD
from sparta_tune.ops import Problem

from ..product.forms import FLOATS, PAIRS, QUADS, Form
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
    form: Form
    storage: str
    isa: InstructionSet

    @classmethod
    def of(cls, problem: Problem, device: Cpu) -> "Engine":
        storage, isa = problem["storage"], device.isa
        is_paired = (storage, problem.dtype) == ("bfloat16", torch.bfloat16) and isa.has(
            "spread_pairs", "dot_pairs"
        )
        engine = cls(QUADS if storage == "int8" else PAIRS if is_paired else FLOATS, storage, isa)
        return replace(engine, isa=isa.using(engine.spread, *engine.form.instructions))

    @property
    def spread(self) -> str:
        """The instruction that makes a vector of words from kept values."""
        if self.form is not FLOATS:
            return "spread_bytes" if self.form is QUADS else "spread_pairs"
        return "spread_widened" if self.storage == "bfloat16" and self.isa.has("spread_widened") else "expand"

    @property
    def lanes(self) -> int:
        return self.isa.lanes

    @property
    def is_offset(self) -> bool:
        """Whether the weight's bytes are made unsigned by adding 128. A sum then starts from a correction."""
        return self.form is QUADS and not self.isa["dot_bytes"].least_byte

    def operands(self, x: Any, weights: Any) -> tuple[Any, Any]:
        """In the order that a step takes them, in which the first is the unsigned one."""
        return (weights, x) if self.is_offset else (x, weights)

    @property
    def step(self) -> int:
        """Inputs in a vector."""
        return self.lanes * self.form.run

    @property
    def group_words(self) -> int:
        return X_GROUP // self.form.run
