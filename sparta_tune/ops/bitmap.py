"""A linear layer whose weight is stored as a bitmap and its kept values, and is read where it lies.

The pattern is a `BitmapMask`: `mask.bits` has the bits, and `mask.indptr` says where each row's values start.
The *stored vector* is contiguous, and of a dtype in `STORAGES`. It has `mask.nnz` values, row by row, and
then `SLACK` zeros, so that a load may overrun the last value.

In int8 the values are levels from -127 to 127, and come in a pair with float32 scales
`(out, ceil(in / GROUP))`. Entry `(r, c)` of the weight is its level times `scales[r, c // GROUP]`.
"""

import contextlib
import math
import mmap
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from sparta_tune.masks import BitmapMask, Mask
from sparta_tune.ops.base import Operands, Params, Primitive, Problem, randn

STORAGES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "int8")}
SLACK = 64
GROUP = 128
"""Consecutive inputs that share a scale in each row of an int8 weight."""
LARGEST_LEVEL = 127
LEAST_PEAK = 2.0**-100
"""A group of smaller values is scaled as if it had this one."""

Stored = Tensor | tuple[Tensor, Tensor]
"""A vector of floats, or one of levels with its scales."""

_STRIP = 1 << 19
"""Entries that are dense at a time."""
_HUGE_PAGE = 2 << 20
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_PERIOD = 262_147
"""Random values repeat after this many. A prime, so that no two rows or vectors are alike."""


def mask_of(problem: Problem) -> BitmapMask:
    return BitmapMask.of(problem.mask)


def storage_params(dtype: torch.dtype) -> Params:
    return (("storage", str(dtype).removeprefix("torch.")),)


def stored_length(mask: BitmapMask) -> int:
    return mask.nnz + SLACK


def scales_shape(mask: Mask) -> tuple[int, int]:
    return mask.shape[0], -(-mask.shape[1] // GROUP)


def stored_bytes(mask: BitmapMask, dtype: torch.dtype) -> int:
    return stored_length(mask) * dtype.itemsize + 4 * math.prod(scales_shape(mask)) * (dtype is torch.int8)


def parts(stored: Stored) -> tuple[Tensor, Tensor | None]:
    """The vector, and its scales if it has any."""
    return stored if isinstance(stored, tuple) else (stored, None)


def row_ranges(mask: BitmapMask) -> Iterator[tuple[int, int]]:
    outs, ins = mask.shape
    step = max(16, _STRIP // max(1, ins) // 16 * 16)
    return ((start, min(outs, start + step)) for start in range(0, outs, step))


def new_values(mask: BitmapMask, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros. Large ones on the CPU lie in huge pages where the system has them, and are read faster there."""
    length = stored_length(mask)
    size = length * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(length, dtype=dtype, device=device)
    # What is never touched takes no memory. So the start can be aligned, and only whole pages are huge.
    memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel that was built without them
        memory.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return torch.frombuffer(memory, dtype=dtype, count=length, offset=start)


def _new_stored(mask: BitmapMask, dtype: torch.dtype, device: torch.device) -> Stored:
    values = new_values(mask, dtype, device)
    return (
        (values, values.new_zeros(scales_shape(mask), dtype=torch.float32)) if dtype is torch.int8 else values
    )


def store(
    mask: BitmapMask, rows: Callable[[int, int], Tensor], dtype: torch.dtype, device: torch.device
) -> Stored:
    """The matrix whose dense strips are `rows(start, stop)`, under `mask`."""
    values, scales = parts(stored := _new_stored(mask, dtype, device))
    for start, stop in row_ranges(mask):
        strip = rows(start, stop).detach().resolve_neg().to(device).contiguous()
        at = None if mask.is_full else _positions(mask, start, stop).to(device)
        if scales is not None:
            if at is not None:  # as integers: quicker than `where`, and a dropped infinity gives no NaN
                raw = _INTEGERS[strip.itemsize]
                strip = (strip.view(raw) * mask.strip(start, stop).to(device, raw)).view(strip.dtype)
            strip, scales[start:stop] = quantised(strip, GROUP)
        flat = strip.to(dtype).reshape(-1)
        values[mask.indptr[start] : mask.indptr[stop]] = flat if at is None else flat.index_select(0, at)
    return stored


def quantised(matrix: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Levels and scales in float32, with a scale for each `group` columns of each row."""
    rows, columns = matrix.shape
    groups = _grouped(matrix.float(), group)
    largest = groups.abs().amax(-1, keepdim=True)
    inverse = largest.new_tensor(LARGEST_LEVEL).div(largest.clamp_min(LEAST_PEAK))
    return (groups * inverse).round_().view(rows, -1)[:, :columns], largest[..., 0] / LARGEST_LEVEL


def scaled(levels: Tensor, scales: Tensor, group: int) -> Tensor:
    """The inverse of `quantised`, in the dtype of `scales`."""
    rows, columns = levels.shape
    return (_grouped(levels, group).to(scales.dtype) * scales[..., None]).view(rows, -1)[:, :columns]


def _grouped(matrix: Tensor, group: int) -> Tensor:
    missing = -matrix.shape[1] % group
    return (pad(matrix, (0, missing)) if missing else matrix).reshape(len(matrix), -1, group)


def dense_strip(mask: BitmapMask, stored: Stored, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    """Rows `start` to `stop` of the weight, outside autograd. It may be a view of `stored`."""
    vector, scales = parts(stored)
    values, shape = vector.detach()[mask.indptr[start] : mask.indptr[stop]], (stop - start, mask.shape[1])
    if mask.is_full:
        strip = values.view(shape)
    else:
        strip, raw = values.new_zeros(shape), _INTEGERS[values.itemsize]
        at = _positions(mask, start, stop).to(values.device)
        strip.view(raw).view(-1).scatter_(0, at, values.view(raw))
    if scales is not None:
        strip = scaled(strip, scales[start:stop].to(torch.promote_types(dtype, torch.float32)), GROUP)
    return strip.to(dtype)


def dense(mask: BitmapMask, stored: Stored, dtype: torch.dtype | None = None) -> Tensor:
    """The whole weight, as a new tensor."""
    values = parts(stored)[0]
    dtype = dtype or values.dtype
    matrix = values.new_empty(mask.shape, dtype=dtype)
    for start, stop in row_ranges(mask):
        matrix[start:stop] = dense_strip(mask, stored, start, stop, dtype)
    return matrix


def _positions(mask: BitmapMask, start: int, stop: int) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask.strip(start, stop).numpy()))


def product(mask: BitmapMask, stored: Stored, x: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` in plain torch, on any device."""
    y = x.new_empty(len(x), mask.shape[0])
    for start, stop in row_ranges(mask):
        strip = dense_strip(mask, stored, start, stop, x.dtype)
        y[:, start:stop] = linear(x, strip, None if bias is None else bias[start:stop])
    return y


def transposed_product(mask: BitmapMask, stored: Stored, grad: Tensor) -> Tensor:
    """`grad @ weight`."""
    total = grad.new_zeros(len(grad), mask.shape[1], dtype=torch.promote_types(grad.dtype, torch.float32))
    for start, stop in row_ranges(mask):
        total += grad[:, start:stop] @ dense_strip(mask, stored, start, stop, grad.dtype)
    return total.to(grad.dtype)


def stored_gradient(mask: BitmapMask, grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad.T @ x` at the mask, as a stored vector of floats."""
    return parts(store(mask, lambda start, stop: grad[:, start:stop].T @ x, dtype, x.device))[0]


class BitmapSpmm(Primitive):
    """`x @ weight.T + bias`. The param `storage` names the stored vector's dtype, whatever the problem's is.

    Operands: the weight, as `Stored`; `x (rows, in)`; `bias (out,)` or None. Output: `(rows, out)`.
    A kernel for int8 may round `x` to int8 too, which it declares in `Family.reference`.
    """

    name = "bitmap_spmm"
    packs_first = reads_in_place = True
    probe_rows = (1, 2, 4, 16, 80)

    def obstacle(self, problem: Problem, device: torch.device) -> str:
        return "" if problem["storage"] in STORAGES else f"no kernel reads a bitmap of {problem['storage']}"

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        mask, dtype, device = mask_of(problem), STORAGES[problem["storage"]], generator.device
        vector, scales = parts(stored := _new_stored(mask, dtype, device))
        values = torch.randn(min(mask.nnz, _PERIOD), generator=generator, device=device)
        if scales is not None:
            values = (values * 50).clamp(-LARGEST_LEVEL, LARGEST_LEVEL)
            scales.uniform_(0.005, 0.03, generator=generator)
            scales[torch.from_numpy(mask.row_lengths() == 0)] = 0
        values = values.to(dtype)
        for part in vector[: mask.nnz].split(_PERIOD):
            part.copy_(values[: len(part)])
        return self.sample_with(problem, generator, stored)

    def sample_with(self, problem: Problem, generator: torch.Generator, weight: Stored) -> Operands:
        outs, ins = problem.mask.shape
        return weight, randn(problem, generator, problem.rows, ins), randn(problem, generator, outs)

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        stored, x, bias = operands
        return (product(mask_of(problem), stored, x.double(), None if bias is None else bias.double()),)


OPS = [BitmapSpmm()]
