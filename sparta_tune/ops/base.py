"""What a primitive is, and one instance of it to tune."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from sparta_tune.masks import Mask

Params = tuple[tuple[str, int | bool | str], ...]
Operands = tuple[Any, ...]

STRIP_ELEMENTS = 1 << 24
"""The most elements in a dense strip of a masked tensor that plain torch code may build."""

PRECISIONS = ("bfloat16", "int8")
"""What a problem may allow its operands to be rounded to, from the highest to the lowest."""

_TOLERANCE = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
_TF32_TOLERANCE = 3e-3


@dataclass(frozen=True)
class Problem:
    """A primitive with a concrete mask, dtype and sizes.

    `rows` is the one size left to run time (activation rows, or the batch): a plan made for a problem
    must be right for any positive value of it. Every other size and layout is in `params`, read as
    `problem["name"]`. `tf32` says that torch's setting lets float32 products use TF32. `precision` is
    the lowest of `PRECISIONS` that candidates may compute in; operands and outputs are of `dtype` still.
    """

    op: str
    mask: Mask
    dtype: torch.dtype
    rows: int
    params: Params = ()
    tf32: bool = False
    precision: str | None = None

    def __post_init__(self) -> None:
        if self.precision is not None and self.precision not in PRECISIONS:
            raise ValueError(f"precision is {self.precision!r}, expected None or one of {PRECISIONS}")

    def __getitem__(self, name: str) -> Any:
        return dict(self.params)[name]

    def allows(self, precision: str | None) -> bool:
        """Whether a candidate may compute in `precision`. None is full precision."""
        order = (None, *PRECISIONS)
        return order.index(precision) <= order.index(self.precision)

    @property
    def bucket(self) -> int:
        """The power of two that `rows` rounds up to. Problems in one bucket share a winner."""
        return 1 << (self.rows - 1).bit_length()

    @property
    def tolerance(self) -> float:
        """The largest error, by relative norm against float64, that counts as rounding."""
        return _TF32_TOLERANCE if self.tf32 else _TOLERANCE[self.dtype]


class Primitive(ABC):
    """A primitive's meaning. Its docstring lists its operands and outputs; all tensors are contiguous."""

    name: str
    packs_first = False
    """Whether the first operand is a weight, which `Plan.pack` rearranges once, ahead of the calls."""
    reads_in_place = False
    """Whether plans read that weight where it lies. It may be very large, so the tuner never copies it."""
    is_region: bool = False
    """Whether only fused models pose it. Their own race then counts the Python around a call."""
    probe_rows: tuple[int, ...] = ()
    """Row counts at which a winner is also timed, where its lead over dense depends on the rows."""
    elastic: tuple[str, ...] = ()
    """Params that a plan is tuned for, but reads from its operands, so that it is right for any value."""

    def obstacle(self, problem: Problem, device: torch.device) -> str:
        """Why no sparse kernel can serve the problem on this kind of device, if so."""
        return ""

    def kept_lead(self, tuned: Problem, problem: Problem) -> float:
        """The least share of its lead over dense that a winner keeps at other values of `elastic`."""
        # Its tiles keep their size, so a smaller input leaves them part empty, and a larger one the last.
        ratios = [problem[name] / tuned[name] for name in self.elastic]
        return math.prod(r / math.ceil(r) for r in ratios)

    @abstractmethod
    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        """Random operands on the generator's device."""

    def sample_with(self, problem: Problem, generator: torch.Generator, weight: Tensor) -> Operands:
        """`sample` for an op that `packs_first`, with this first operand."""
        return weight, *self.sample(problem, generator)[1:]

    @abstractmethod
    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        """The outputs in float64, from plain torch, in strips."""


def randn(problem: Problem, generator: torch.Generator, *shape: int) -> Tensor:
    return torch.randn(shape, generator=generator, device=generator.device).to(problem.dtype)


def strips(rows: int, row_elements: int) -> list[tuple[int, int]]:
    """Runs of rows that each hold at most `STRIP_ELEMENTS` elements, or one row."""
    step = max(1, STRIP_ELEMENTS // max(1, row_elements))
    return [(start, min(rows, start + step)) for start in range(0, rows, step)]


def mismatch(
    problem: Problem,
    found: Tensor | Sequence[Tensor],
    expected: Sequence[Tensor],
    tolerance: float | None = None,
) -> str | None:
    """Why `found` is not the float64 `expected` within `tolerance` (the problem's), or None if it is."""
    tolerance = problem.tolerance if tolerance is None else tolerance
    outputs = (found,) if isinstance(found, Tensor) else found
    if len(outputs) != len(expected):
        return f"{len(outputs)} outputs, expected {len(expected)}"
    for output, reference in zip(outputs, expected, strict=True):
        if output.shape != reference.shape:
            return f"shape {tuple(output.shape)}, expected {tuple(reference.shape)}"
        if not output.numel():
            continue
        error = (output.double() - reference).abs_()
        worst, norm = error.max().item(), error.norm().item()
        if not math.isfinite(worst):
            return "the output holds NaN or infinity"
        if norm > tolerance * reference.norm().item():
            return f"error of norm {norm:.1e} in an output of norm {reference.norm().item():.1e}"
        # One wrong entry among millions would hide in the norm.
        if worst > 4 * tolerance * max(reference.max().item(), -reference.min().item()):
            return f"an entry is off by {worst:.1e}"
    return None
