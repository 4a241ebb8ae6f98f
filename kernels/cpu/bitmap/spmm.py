"""SpMM on bitmap storage, whose layout is in `sparta_tune/ops/bitmap.py`. Nothing is packed or copied.

One binary serves every shape and number of rows, since a model that is tuned on a short sample must still be
quick on a long prompt. Up to `few` rows go through `dots_kernel.py`, at the speed of memory. More go through
`tiles_kernel.py`, or with `many="torch"` through torch's own product on strips that the kernel makes dense,
which is how AMX is reached. For int8, x is rounded too, with a scale for each 64 inputs of each row.
Inputs that no weight reads are zeroed before that, so that they set no scale.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import linear

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, scratch, tir_source
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.masks import BitmapMask
from sparta_tune.ops import Operands, Problem
from sparta_tune.ops.bitmap import STORAGES, Stored, mask_of, quantised, scaled
from sparta_tune.torch_internals import read_address

from ..product.forms import FLOATS, PAIRS, QUADS
from .engine import (
    DOTS,
    SIGNATURE,
    SPREAD,
    TILE_OUTS,
    TILE_ROWS,
    TILE_STRIDE,
    TILES,
    TOTALS,
    X_GROUP,
    Engine,
)
from .spmm_kernel import build

_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_CPU = torch.device("cpu")
_FEW = (4, 8, 16)
_AHEAD = (1024, 2048, 4096)
"""Bytes by which each run through the values is prefetched. The first is the usual."""
_STRIP = 1 << 21
"""Entries that `many="torch"` makes dense at a time."""


def _usual(engine: Engine, device: Cpu) -> Config:
    many = "torch" if engine.form is PAIRS and "amx_bf16" in device.features else "tiles"
    return {"few": 4 if engine.form is QUADS else 8, "ahead": _AHEAD[0], "many": many}


class InPlace(Family[Cpu]):
    name = "in_place"
    layout_version = 2
    op = "bitmap_spmm"

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        """A knob varies only where these rows feel it."""
        if problem.dtype not in _DTYPES or 0 in problem.mask.shape:
            return []
        engine, rows = Engine.of(problem, device), problem.bucket
        usual = _usual(engine, device)
        dots: list[Config] = [{"few": max(rows, usual["few"]), "ahead": ahead} for ahead in _AHEAD]
        ways = ["tiles", "torch"] if engine.form is PAIRS and rows > _FEW[-1] else [usual["many"]]
        tiles: list[Config] = [{"few": min(rows // 2, usual["few"]), "many": way} for way in ways]
        knobs = dots if rows <= _FEW[0] else dots[:2] + tiles if rows <= _FEW[-1] else tiles
        return [usual | own for own in knobs]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        mask, engine, rows = problem.mask, Engine.of(problem, device), problem.rows
        entries, few = mask.shape[0] * mask.shape[1], rows <= config["few"]
        flops = 2 * entries * (rows + 2 if few else -(-rows // device.lanes) * device.lanes + 4)
        return Work(
            flops=flops,
            bytes=mask.nnz * STORAGES[engine.storage].itemsize + entries / 8,
            fill=2 * mask.nnz * rows / flops,
            efficiency=engine.form.run * (0.4 if few and engine.form is QUADS else 0.8),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        engine, mask = Engine.of(problem, device), mask_of(problem)
        # With one instruction to spread a vector, a second binary for unpruned weights would gain nothing.
        full = (
            mask.is_full
            and mask.shape[1] % X_GROUP == 0
            and (engine.form is FLOATS or engine.isa[engine.spread].cycles > 1)
        )
        dtype = str(problem.dtype).removeprefix("torch.")
        return tir_source(
            build, isa=engine.isa, form=engine.form.name, storage=engine.storage, dtype=dtype, full=full
        )

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> Hashable:
        return None

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, engine, dtype = mask_of(problem), Engine.of(problem, device), problem.dtype
        (outs, ins), few, by_torch = mask.shape, config["few"], config["many"] == "torch"
        groups = -(-ins // X_GROUP)
        row_bytes = 4 * (groups * (engine.group_words + 2) + 16)
        staging = max(few, engine.lanes) * (row_bytes + 4 * TOTALS)
        own = 128 + 4 * TILE_OUTS * TILE_STRIDE + staging + 4 * TILE_OUTS * TILE_ROWS
        worker_size = -(-own // 4096) * 4096
        call = SIGNATURE.bind(
            kernel,
            worker_size=worker_size,
            bits=mask.bits[:1] if mask.is_full else mask.bits,
            bits_stride=0 if mask.is_full else mask.bits.shape[1],
            starts=mask.indptr,
            ins=ins,
            ahead=config["ahead"] // STORAGES[engine.storage].itemsize,
        )

        unread = _unread(mask) if engine.form is QUADS else None

        def multiply(
            mode: int, values: int, scales_at: int, x: Tensor, bias: Tensor | None, y: Tensor, rows: int
        ) -> None:
            threads = torch.get_num_threads()
            call(
                mode=mode,
                x=read_address(x),
                y=y.data_ptr(),
                bias=0 if bias is None else read_address(bias),
                values=values,
                scales_at=scales_at,
                scratch=scratch(threads * worker_size + (TILE_ROWS * row_bytes if mode == TILES else 0)),
                rows=rows,
                threads=threads,
                first=0,
                outs=outs,
            )

        def run(empty: Empty, stored: Stored, x: Tensor, bias: Tensor | None) -> Tensor:
            if isinstance(stored, tuple):
                values = read_address(stored[0])
                scales_at = read_address(stored[1]) - values
                x = x if unread is None else x.index_fill(-1, unread, 0)
            else:
                values, scales_at = read_address(stored), 0
            *leading, _ = x.shape  # quicker than slicing a torch.Size
            y, rows = empty((*leading, outs), dtype=dtype, device=_CPU), x.numel() // ins
            if rows <= few:
                multiply(DOTS, values, scales_at, x, bias, y, rows)
            elif by_torch:
                _by_torch(call, values, worker_size, x, bias, y)
            else:
                passes = x.view(rows, ins).split(TILE_ROWS), y.view(rows, outs).split(TILE_ROWS)
                for part, result in zip(*passes, strict=True):
                    multiply(TILES, values, scales_at, part, bias, result, len(part))
            return y

        return Plan(run, any_rank=True)

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        stored, x, bias = operands
        if isinstance(stored, tuple):
            unread = _unread(mask_of(problem))
            x = x if unread is None else x.index_fill(-1, unread, 0)
            levels, scales = quantised(x, X_GROUP)
            x = scaled(levels, scales.double(), X_GROUP)
        return super().reference(problem, config, (stored, x, bias))


def _unread(mask: BitmapMask) -> Tensor | None:
    """The inputs whose weights are all pruned, if there are any."""
    read = np.unpackbits(np.bitwise_or.reduce(mask.bits), count=mask.shape[1], bitorder="little")
    return None if read.all() else torch.from_numpy(np.flatnonzero(read == 0))


def _by_torch(
    call: Callable[..., None], values: int, worker_size: int, x: Tensor, bias: Tensor | None, y: Tensor
) -> None:
    ins, outs, threads = x.shape[-1], y.shape[-1], torch.get_num_threads()
    step = min(outs, max(64, _STRIP // ins // 64 * 64))
    strip = torch.empty(step, -(-ins // X_GROUP) * X_GROUP, dtype=x.dtype, device=_CPU)
    unused = {"x": 0, "bias": 0, "rows": 0, "scales_at": 0, "scratch": scratch(threads * worker_size)}
    for start in range(0, outs, step):
        count = min(step, outs - start)
        call(
            mode=SPREAD, y=strip.data_ptr(), values=values, threads=threads, first=start, outs=count, **unused
        )
        part = slice(start, start + count)
        y[..., part] = linear(x, strip[:count, :ins], None if bias is None else bias[part])


FAMILIES = [InPlace()]
