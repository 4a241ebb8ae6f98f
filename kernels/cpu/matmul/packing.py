"""The plan's side of `packing_kernel.py`: dense operands that a kernel may first copy into panels."""

from dataclasses import dataclass

import torch
from torch import Tensor

from sparta_tune.backends.cpu import scratch

from ..batched import round_up

_LARGEST_SCRATCH = 1 << 26


@dataclass(frozen=True)
class Panels:
    """A `(rows, columns)` matrix, passed as such or `transposed`, that is read in panels of `width`."""

    rows: int
    columns: int
    width: int
    transposed: bool
    packed: bool

    def size(self, tensor: Tensor) -> int:
        """The float32 values that packing needs room for."""
        return tensor.shape[0] * self.rows * round_up(self.columns, self.width) if self.packed else 0

    def arguments(self, name: str) -> dict[str, int]:
        """Those of `operand_arguments(name)` that are the same in every call."""
        sizes = {
            "rows": self.rows,
            "columns": self.columns,
            "width": self.width,
            "transposed": self.transposed,
        }
        return {f"{name}_{part}": size for part, size in sizes.items()}


def workspace(*sizes: int) -> tuple[list[int], Tensor | None]:
    """Addresses for arrays of so many float32 values, and what to hold on to while they are in use.

    An empty array's address is 0. Scratch memory is never given back, so a large request gets a tensor of
    its own.
    """
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + round_up(4 * size, 64))
    total = starts.pop() + 64
    held = torch.empty(total, dtype=torch.uint8, device="cpu") if total > _LARGEST_SCRATCH else None
    base = scratch(total) if held is None else held.data_ptr()
    return [size and base + start for size, start in zip(sizes, starts, strict=True)], held
