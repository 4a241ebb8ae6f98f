"""Each thread's memory that outlives a call: the kernels' scratch, and the last large output."""

import math
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from sparta_tune.torch_internals import is_only_user

_CPU = torch.device("cpu")
_LEAST_RECYCLED, _MOST_RECYCLED = 4 << 20, 128 << 20
"""Bytes. A smaller block is best left to malloc, which hands out what is still in the cache."""


class _Kept(threading.local):
    scratch: Tensor | None = None
    size = 0
    address = 0
    output: tuple[Tensor, int] | None = None
    """A flat tensor on the storage of the last large output, and the address that its data had."""


_kept = _Kept()


def scratch(size: int) -> int:
    """The address of `size` bytes, aligned to a cache line, that are this thread's until its next call.

    They hold whatever the last kernel left there.
    """
    if size > _kept.size:
        _kept.scratch = torch.zeros(size, dtype=torch.uint8, device="cpu")
        _kept.size, _kept.address = size, _kept.scratch.data_ptr()
    return _kept.address


def recycling_empty(shape: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, on the last large output's memory if nothing else refers to that any more.

    malloc gives large blocks back to the system, and faulting one in again can take far longer than a kernel.
    """
    count = math.prod(shape)
    if not _LEAST_RECYCLED <= count * dtype.itemsize <= _MOST_RECYCLED or device != _CPU:
        return torch.empty(size=shape, dtype=dtype, device=device)  # torch parses it faster by name
    flat = _free_output(count, dtype)
    if flat is None:
        _kept.output = None  # first, so that its memory can be used
        flat = torch.empty(count, dtype=dtype, device=device)
        _kept.output = flat, flat.data_ptr()
    # Not a view: it has its own version counter, and is an inference tensor only under inference mode.
    return torch.empty(0, dtype=dtype, device=device).set_(flat, 0, shape)  # type: ignore[call-overload]


def _free_output(count: int, dtype: torch.dtype) -> Tensor | None:
    if _kept.output is None:
        return None
    flat, address = _kept.output
    free = flat.numel() == count and flat.dtype is dtype and is_only_user(flat)
    # Data that has moved was resized, or is now shared with another process.
    return flat if free and flat.data_ptr() == address else None
