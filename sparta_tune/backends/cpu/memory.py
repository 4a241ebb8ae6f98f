"""Each thread's memory that outlives a call: the kernels' scratch, and the last few large outputs."""

import ctypes
import math
import sys
import threading
from collections.abc import Sequence

import torch
from torch import Tensor

from sparta_tune.torch_internals import is_only_user

_CPU = torch.device("cpu")
_LEAST_RECYCLED, _MOST_RECYCLED = 1 << 20, 128 << 20
"""Bytes: of one block, below which malloc does as well, and of all that a thread keeps."""
_MOST_BLOCKS = 12


class _Kept(threading.local):
    scratch: Tensor | None = None
    size = 0
    address = 0

    def __init__(self) -> None:
        self.outputs: list[tuple[Tensor, int]] = []
        """A flat tensor on each large output's storage, oldest first, and the address that its data had."""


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
    """`torch.empty`, on the memory of an earlier output that nothing else refers to any more.

    malloc gives large blocks back to the system, and faulting one in again can take far longer than a kernel.
    """
    count = math.prod(shape)
    if not _LEAST_RECYCLED <= count * dtype.itemsize <= _MOST_RECYCLED or device != _CPU:
        return torch.empty(size=shape, dtype=dtype, device=device)  # torch parses it faster by name
    flat = _free_output(count, dtype)
    if flat is None:
        _make_room(count * dtype.itemsize)  # first, so that the memory can be used
        flat = torch.empty(count, dtype=dtype, device=device)
    _kept.outputs.append((flat, flat.data_ptr()))
    # Not a view: it has its own version counter, and is an inference tensor only under inference mode.
    return torch.empty(0, dtype=dtype, device=device).set_(flat, 0, shape)  # type: ignore[call-overload]


def _free_output(count: int, dtype: torch.dtype) -> Tensor | None:
    """Takes out the latest that fits, which is the likeliest to be in the cache."""
    for position in reversed(range(len(_kept.outputs))):
        flat, address = _kept.outputs[position]
        if flat.numel() == count and flat.dtype is dtype and is_only_user(flat):
            del _kept.outputs[position]
            # Data that has moved was resized, or is now shared with another process.
            return flat if flat.data_ptr() == address else None
    return None


def _make_room(size: int) -> None:
    outputs = _kept.outputs
    while len(outputs) >= _MOST_BLOCKS or size + sum(flat.nbytes for flat, _ in outputs) > _MOST_RECYCLED:
        del outputs[0]


def release_freed_memory() -> None:
    """Give back to the system what glibc keeps of freed tensors, which may come to several large layers."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(ctypes.c_size_t(0))
