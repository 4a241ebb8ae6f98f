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

    def arguments(self, tensor: Tensor, room: int) -> tuple[int, ...]:
        sizes = tensor.shape[0], self.rows, self.columns, self.width, int(self.transposed)
        return tensor.data_ptr(), room if self.packed else 0, *sizes


def workspace(*sizes: int) -> tuple[list[int], Tensor | None]:
    """Addresses for arrays of so many float32 values, and what to hold on to while they are in use.

    Scratch memory is never given back, so a large request gets a tensor of its own.
    """
    starts = [0]
    for size in sizes:
        starts.append(starts[-1] + round_up(4 * size, 64))
    total = starts.pop() + 64
    held = torch.empty(total, dtype=torch.uint8, device="cpu") if total > _LARGEST_SCRATCH else None
    base = scratch(total) if held is None else held.data_ptr()
    return [base + start for start in starts], held
