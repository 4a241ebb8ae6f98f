"""A linear layer whose weight is stored as a bitmap and its kept values, and is read where it lies.

The pattern is a `BitmapMask`: `mask.bits` has the bits, and `mask.indptr` says where each row's values start.
The *stored vector* is one contiguous tensor of a dtype in `STORAGES`:

- `mask.nnz` values, row by row, and then at least `SLACK` zeros, so that a load may overrun the last value.
- In int8, the values are levels from -127 to 127, and the zeros run to `scales_at(mask)`, a multiple of 64.
  There the bytes of float32 scales `(out, ceil(in / GROUP))` follow. Entry `(r, c)` of the weight is its
  level times `scales[r, c // GROUP]`.
"""

import contextlib
import mmap
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from sparta_tune.masks import BitmapMask
from sparta_tune.ops.base import Operands, Params, Primitive, Problem, randn

STORAGES = {name: getattr(torch, name) for name in ("float32", "bfloat16", "float16", "int8")}
SLACK = 64
GROUP = 128
"""Consecutive inputs that share a scale in each row of an int8 weight."""
LARGEST_LEVEL = 127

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


def scales_at(mask: BitmapMask) -> int:
    return -(-(mask.nnz + SLACK) // 64) * 64


def stored_length(mask: BitmapMask, dtype: torch.dtype) -> int:
    outs, ins = mask.shape
    return scales_at(mask) + 4 * outs * -(-ins // GROUP) if dtype is torch.int8 else mask.nnz + SLACK


def scales_of(mask: BitmapMask, stored: Tensor) -> Tensor:
    """A view of an int8 vector's scales."""
    return stored[scales_at(mask) :].view(torch.float32).view(mask.shape[0], -1)


def row_ranges(mask: BitmapMask) -> Iterator[tuple[int, int]]:
    outs, ins = mask.shape
    step = max(16, _STRIP // max(1, ins) // 16 * 16)
    return ((start, min(outs, start + step)) for start in range(0, outs, step))


def new_stored(mask: BitmapMask, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Zeros. Large ones on the CPU lie in huge pages where the system has them, and are read faster there."""
    length = stored_length(mask, dtype)
    size = length * dtype.itemsize
    if device.type != "cpu" or size < _HUGE_PAGE or not hasattr(mmap, "MADV_HUGEPAGE"):
        return torch.zeros(length, dtype=dtype, device=device)
    # What is never touched takes no memory. So the start can be aligned, and only whole pages are huge.
    memory = mmap.mmap(-1, size + _HUGE_PAGE, mmap.MAP_PRIVATE)
    start = -np.frombuffer(memory, np.uint8).ctypes.data % _HUGE_PAGE
    with contextlib.suppress(OSError):  # a kernel that was built without them
        memory.madvise(mmap.MADV_HUGEPAGE, start, size // _HUGE_PAGE * _HUGE_PAGE)
    return torch.frombuffer(memory, dtype=dtype, count=length, offset=start)


def store(
    mask: BitmapMask, rows: Callable[[int, int], Tensor], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The stored vector of the matrix whose dense strips are `rows(start, stop)`, under `mask`."""
    stored = new_stored(mask, dtype, device)
    for start, stop in row_ranges(mask):
        strip = rows(start, stop).detach().resolve_neg().to(device).contiguous()
        at = None if mask.is_full else _positions(mask, start, stop).to(device)
        if dtype is torch.int8:
            if at is not None:  # as integers: quicker than `where`, and a dropped infinity gives no NaN
                raw = _INTEGERS[strip.itemsize]
                strip = (strip.view(raw) * mask.strip(start, stop).to(device, raw)).view(strip.dtype)
            strip, scales_of(mask, stored)[start:stop] = quantised(strip, GROUP)
        flat = strip.to(dtype).reshape(-1)
        stored[mask.indptr[start] : mask.indptr[stop]] = flat if at is None else flat.index_select(0, at)
    return stored


def quantised(matrix: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Levels and scales in float32, with a scale for each `group` columns of each row."""
    rows, columns = matrix.shape
    groups = _grouped(matrix.float(), group)
    largest = groups.abs().amax(-1, keepdim=True)
    inverse = largest.new_tensor(LARGEST_LEVEL).div(largest.clamp_min(2.0**-100))
    return (groups * inverse).round_().view(rows, -1)[:, :columns], largest[..., 0] / LARGEST_LEVEL


def scaled(levels: Tensor, scales: Tensor, group: int) -> Tensor:
    """The inverse of `quantised`, in the dtype of `scales`."""
    rows, columns = levels.shape
    return (_grouped(levels, group).to(scales.dtype) * scales[..., None]).view(rows, -1)[:, :columns]


def _grouped(matrix: Tensor, group: int) -> Tensor:
    missing = -matrix.shape[1] % group
    return (pad(matrix, (0, missing)) if missing else matrix).reshape(len(matrix), -1, group)


def dense_strip(mask: BitmapMask, stored: Tensor, start: int, stop: int, dtype: torch.dtype) -> Tensor:
    """Rows `start` to `stop` of the weight, outside autograd. It may be a view of `stored`."""
    values, shape = stored.detach()[mask.indptr[start] : mask.indptr[stop]], (stop - start, mask.shape[1])
    if mask.is_full:
        strip = values.view(shape)
    else:
        strip, raw = values.new_zeros(shape), _INTEGERS[values.itemsize]
        at = _positions(mask, start, stop).to(values.device)
        strip.view(raw).view(-1).scatter_(0, at, values.view(raw))
    if stored.dtype is torch.int8:
        scales = scales_of(mask, stored)[start:stop]
        strip = scaled(strip, scales.to(torch.promote_types(dtype, torch.float32)), GROUP)
    return strip.to(dtype)


def dense(mask: BitmapMask, stored: Tensor, dtype: torch.dtype | None = None) -> Tensor:
    """The whole weight, as a new tensor."""
    dtype = dtype or stored.dtype
    matrix = stored.new_empty(mask.shape, dtype=dtype)
    for start, stop in row_ranges(mask):
        matrix[start:stop] = dense_strip(mask, stored, start, stop, dtype)
    return matrix


def _positions(mask: BitmapMask, start: int, stop: int) -> Tensor:
    return torch.from_numpy(np.flatnonzero(mask.strip(start, stop).numpy()))


def product(mask: BitmapMask, stored: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
    """`x @ weight.T + bias` in plain torch, on any device."""
    y = x.new_empty(len(x), mask.shape[0])
    for start, stop in row_ranges(mask):
        strip = dense_strip(mask, stored, start, stop, x.dtype)
        y[:, start:stop] = linear(x, strip, None if bias is None else bias[start:stop])
    return y


def transposed_product(mask: BitmapMask, stored: Tensor, grad: Tensor) -> Tensor:
    """`grad @ weight`."""
    total = grad.new_zeros(len(grad), mask.shape[1], dtype=torch.promote_types(grad.dtype, torch.float32))
    for start, stop in row_ranges(mask):
        total += grad[:, start:stop] @ dense_strip(mask, stored, start, stop, grad.dtype)
    return total.to(grad.dtype)


def stored_gradient(mask: BitmapMask, grad: Tensor, x: Tensor, dtype: torch.dtype) -> Tensor:
    """`grad.T @ x` at the mask, as a stored vector of floats."""
    return store(mask, lambda start, stop: grad[:, start:stop].T @ x, dtype, x.device)


class BitmapSpmm(Primitive):
    """`x @ weight.T + bias`. The param `storage` names the stored vector's dtype, whatever the problem's is.

    Operands: the stored vector; `x (rows, in)`; `bias (out,)` or None. Output: `(rows, out)`.
    A kernel for int8 may round `x` to int8 too, which it declares in `Family.reference`.
    """

    name = "bitmap_spmm"
    packs_first = reads_in_place = True
    probe_rows = (1, 2, 4, 16, 80)

    def obstacle(self, problem: Problem, device: torch.device) -> str:
        return "" if problem["storage"] in STORAGES else f"no kernel reads a bitmap of {problem['storage']}"

    def sample(self, problem: Problem, generator: torch.Generator) -> Operands:
        mask, dtype, device = mask_of(problem), STORAGES[problem["storage"]], generator.device
        stored = new_stored(mask, dtype, device)
        values = torch.randn(min(mask.nnz, _PERIOD), generator=generator, device=device)
        if dtype is torch.int8:
            values = (values * 50).clamp(-LARGEST_LEVEL, LARGEST_LEVEL)
            scales_of(mask, stored).uniform_(0.005, 0.03, generator=generator)
            scales_of(mask, stored)[torch.from_numpy(mask.row_lengths() == 0)] = 0
        values = values.to(dtype)
        for part in stored[: mask.nnz].split(_PERIOD):
            part.copy_(values[: len(part)])
        return self.sample_with(problem, generator, stored)

    def sample_with(self, problem: Problem, generator: torch.Generator, weight: Tensor) -> Operands:
        outs, ins = problem.mask.shape
        return weight, randn(problem, generator, problem.rows, ins), randn(problem, generator, outs)

    def reference(self, problem: Problem, operands: Operands) -> tuple[Tensor, ...]:
        stored, x, bias = operands
        return (product(mask_of(problem), stored, x.double(), None if bias is None else bias.double()),)


OPS = [BitmapSpmm()]
