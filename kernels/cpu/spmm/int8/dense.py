"""Dense int8, for any mask: it wins on unpruned and lightly pruned layers, and for a few rows.

The weight is held in strips of a few vectors of outputs. A lane is four consecutive inputs of one output, and
a strip is read from start to end. A task is a panel of at most `height` rows of x, which its thread rounds if
it does not hold them yet, by one strip. Nothing is transposed, so a single row costs no padding.
"""

import functools
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.families import Config, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

from ...batched import round_up
from ...signature import Signature
from .. import slices
from .quantisation import Dot, Int8Family, channel_factors, divided, empty_packed, round_weights, staged_pitch

SIGNATURE = Signature(slices.CALL, "ins outs height pitch worker_size")
_LARGEST_WEIGHT = 1 << 30
_PACKED_AT_ONCE = 1 << 18
"""Entries: few enough to stay in the cache through all the steps of packing."""


@dataclass(frozen=True)
class Tile:
    """The register tile: `height` rows of x by `vectors` vectors of outputs."""

    lanes: int
    vectors: int
    height: int

    @classmethod
    def of(cls, device: Cpu) -> "Tile":
        """All the registers that `dot` leaves."""
        return cls(device.lanes, device.registers // 8, 6 if Dot.of(device).name == "vnni" else 4)

    @property
    def width(self) -> int:
        return self.lanes * self.vectors

    @property
    def heights(self) -> list[int]:
        """The numbers of rows for which there is code."""
        return sorted({1, 2, 4, self.height})


def build(form: str, dtype: str, **tile: int) -> Any:
    from . import dense_kernel

    return dense_kernel.build(Tile(**tile), form, dtype)


def pack(mask: Mask, width: int, values: Tensor, smoothing: Tensor | None = None) -> Tensor:
    (outs, ins), factors = mask.shape, channel_factors(mask, values, smoothing)
    values = divided(mask, values, factors)
    padded, step = round_up(ins, 4), round_up(max(1, _PACKED_AT_ONCE // ins), width)
    packed, parts = empty_packed(outs, factors, round_up(outs, width) * padded)
    strips = parts.levels.view(np.int32).reshape(-1, padded // 4, width)
    for top in range(0, outs, step):
        indptr = mask.indptr[top : top + step + 1]
        levels, parts.scales[top : top + step], parts.totals[top : top + step] = round_weights(values, indptr)
        count = len(indptr) - 1
        rows = np.zeros((round_up(count, width), padded), np.int8)
        if len(levels) == count * ins:
            rows[:count, :ins] = levels.reshape(count, ins)
        else:
            starts = np.repeat(np.arange(count) * padded, np.diff(indptr))
            rows.ravel()[starts + mask.indices[indptr[0] : indptr[-1]]] = levels
        quads = rows.view(np.int32).reshape(-1, width, padded // 4)
        strips[top // width : top // width + len(quads)] = quads.transpose(0, 2, 1)
    return packed


class Dense(Int8Family):
    name = "dense_int8"
    layout_version = 2

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        outs, ins = problem.mask.shape
        if not self.serves(problem) or outs * ins > _LARGEST_WEIGHT:
            return []
        fitting = [height for height in (24, 48, 96, 192) if height == 24 or height * ins <= 2 * device.l2]
        # Of those that take all the rows at once, the tallest serves other row counts best.
        return [{"height": h} for h in fitting[-2:] if h < problem.rows or h == fitting[-1]]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        (outs, ins), tile, rows = problem.mask.shape, Tile.of(device), problem.rows
        panels, strips = -(-rows // config["height"]), -(-outs // tile.width)
        vectors, tasks = strips * tile.vectors, panels * strips
        steps = vectors * -(-ins // 4) * max(2, rows)
        rounding = rows * (ins / device.lanes * 3 + 60) * max(1, device.threads / panels)
        cycles = 1.1 * steps * Dot.of(device).cycles + rounding + 3 * rows * vectors
        flops = 8 * device.lanes * steps
        far = outs * ins > device.l2 * device.threads / 2
        return Work(
            flops=flops,
            bytes=rows * (ins + outs) * problem.dtype.itemsize / 4 + far * outs * ins * (1 + panels) / 8,
            fill=2 * problem.mask.nnz * rows / flops,
            imbalance=-(-tasks // device.threads) * device.threads / tasks,
            efficiency=flops / (4 * device.lanes * cycles),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        dot, dtype = Dot.of(device), slices.dtype_name(problem)
        return tir_source(build, dot.features, form=dot.name, dtype=dtype, **asdict(Tile.of(device)))

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> None:
        return None

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, (outs, ins), height = problem.mask, problem.mask.shape, config["height"]
        pitch, tile = staged_pitch(ins), Tile.of(device)
        worker_size = slices.whole_pages(
            height * (pitch // 4 + 2) + tile.height * tile.width + slices.QUEUE_FLOATS
        )
        call = SIGNATURE.bind(kernel, ins=ins, outs=outs, height=height, pitch=pitch, worker_size=worker_size)
        run = slices.spmm_run(problem, call, worker_size)
        return Plan(run, functools.partial(pack, mask, tile.width), any_rank=True, smooths=True)


FAMILIES = [Dense()]
