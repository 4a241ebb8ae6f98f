"""The call of a kernel that computes `y (..., outs)` from `x (..., ins)` in one launch."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends.cuda import CudaDevice
from sparta_tune.families import Empty
from sparta_tune.ops import Problem
from sparta_tune.torch_internals import read_address

from .base import CHUNK_BYTES, ceil_div, chunk_size, chunked


def row_stride(problem: Problem, in_chunks: bool = True) -> int:
    """The elements between rows of x, as the kernel is given it."""
    ins = problem.mask.shape[1]
    return ins + -ins % chunk_size(problem) if in_chunks else ins


def row_runner(
    problem: Problem,
    device: CudaDevice,
    launch: Callable[..., None],
    panels: int,
    tile_rows: int,
    in_chunks: bool = True,
) -> Callable[[Empty, Any, Tensor, Tensor | None], Tensor]:
    """For a kernel that takes `(weight, x, bias, y, rows)`, and `panels` blocks for each `tile_rows` rows."""
    (outs, ins), dtype, place = problem.mask.shape, problem.dtype, device.torch_device
    is_ragged = row_stride(problem, in_chunks) != ins

    @functools.lru_cache(maxsize=64)
    def geometry(shape: torch.Size) -> tuple[tuple[int, ...], int, int]:
        rows = shape.numel() // ins
        return (*shape[:-1], outs), rows, panels * ceil_div(rows, tile_rows)

    def run(empty: Empty, weight: Any, x: Tensor, bias: Tensor | None) -> Tensor:
        shape, rows, blocks = geometry(x.shape)
        y = empty(shape, dtype=dtype, device=place)
        if in_chunks and (is_ragged or read_address(x) % CHUNK_BYTES):
            x = chunked(x)
        launch(blocks, weight, x, bias, y, rows)
        return y

    return run
