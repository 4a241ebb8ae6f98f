"""A linear layer by itself, as a chain of one step. Each family is some kinds of product.

With fewer rows than a vector has lanes, `lanes` narrows the vectors.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, scratch
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.ops import Operands, Problem
from sparta_tune.ops.chain import Chain, Step, Stored
from sparta_tune.torch_internals import read_address

from ..batched import DTYPES
from ..product.formats import ACROSS, BLOCKS, PATTERNS, SCATTERED
from ..product.forms import BYTES, FLOATS, MILD, PAIRS, QUADS
from ..product.kinds import KINDS, Kind, cycles, kinds_of
from ..product.slices import MOST_ENTRIES
from .lowering import Cut
from .panels_kernel import TENSORS
from .tiling import Tiling, panel_shapes, rounded

_FARTHEST = 8 * 0xFFFF
"""Bytes into a tile that an offset reaches."""
_MOST_PIECES = 48
"""A program has an instruction for each piece of the outputs and each tile of the inputs."""
_SLOWEST = 1.35
"""A tile is tried if it looks no more than this much slower than the best of its precision."""


def _narrowed(device: Cpu, config: Config) -> Cpu:
    return replace(device, isa=replace(device.isa, lanes=config["lanes"])) if "lanes" in config else device


def _tiling(problem: Problem, config: Config, device: Cpu) -> Tiling:
    outs, ins = problem.mask.shape
    chain = Chain((Step("input", ins), Step("linear", outs, (0,), True)), (1,))
    kinds = {1: kinds_of(config)[0]}
    return Tiling(chain, {1: problem.mask}, kinds, Cut.of(config), _narrowed(device, config), is_lone=True)


def _tiles(kind: Kind, problem: Problem, device: Cpu) -> Iterator[tuple[Config, float]]:
    """The register tiles, each with its cycles for all the rows."""
    narrow = {"lanes": max(4, problem.bucket)} if problem.bucket < device.lanes and not kind.precision else {}
    device = _narrowed(device, narrow)
    # Fewer vectors leave registers for more members, or let a whole piece of int8 stay in L1.
    is_cramped = kind.format.shared and device.registers < 32 and kind.form.joins == 1
    heights = (4, 3, 2) if is_cramped else (4, 3) if kind == Kind(QUADS, SCATTERED) else (4,)
    shapes = [shape for most in heights for shape in panel_shapes(problem.rows, device, most)]
    for vectors, parts in dict.fromkeys((max(kind.form.joins, v), parts) for v, parts in shapes):
        usual = kind.members(vectors, device)
        counts = {2, 4, min(8, usual)} if kind.format.pads else {usual, max(2, 8 // vectors)}
        for members in sorted({usual} if kind.format is PATTERNS else counts):
            if kind.suits(problem.mask, vectors, device) and (members + 1) * vectors < device.registers:
                tile = {"vectors": vectors, "parts": parts, "members": members, "kinds": kind.code}
                panels = -(-problem.rows // (vectors * device.lanes))
                yield tile | narrow, panels * cycles(kind, problem.mask, vectors, members, device)


class Lone(Family[Cpu]):
    op = "spmm"
    layout_version = 4

    def __init__(self, name: str, *kinds: Kind) -> None:
        self.name, self.precision, self._kinds = name, kinds[0].precision, kinds

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        mask, (outs, ins) = problem.mask, problem.mask.shape
        if problem.dtype not in DTYPES or not outs * ins or mask.nnz > MOST_ENTRIES:
            return []
        rivals = [
            kind
            for kind in KINDS
            if kind.precision in (None, self.precision) and kind.format not in (PATTERNS, ACROSS)
        ]
        least = min(cost for kind in rivals for _, cost in _tiles(kind, problem, device))
        found: dict[Hashable, Config] = {}
        for kind in self._kinds:
            for tile, cost in _tiles(kind, problem, device):
                if cost <= _SLOWEST * least or mask.nnz < 4096:  # a tiny mask tries them all
                    found |= self._cuts(problem, tile, kind, _narrowed(device, tile))
        return list(found.values())

    def _cuts(self, problem: Problem, tile: Config, kind: Kind, device: Cpu) -> dict[Hashable, Config]:
        """By what they lay out. A shallow tile stays in L1, and a deep one reads its sums less often."""
        column = 4 * tile["vectors"] * device.lanes // (kind.form.run * kind.form.joins)
        in_l1, deepest = device.l1 // column, _FARTHEST // column // 16 * 16
        least = -(-max(problem.mask.shape) // _MOST_PIECES)
        depths = [in_l1 // 2, in_l1 * 2 // 3, in_l1, in_l1 * 3, in_l1 * 8][3 * (kind.format is PATTERNS) :]
        found: dict[Hashable, Config] = {}
        for piece, depth in itertools.product((768, 384, 1536), [deepest] if kind.precision else depths):
            piece = min(max(piece, least), deepest if kind.precision else math.inf)
            config = tile | {"piece": piece, "depth": min(max(depth, least // 4), piece, deepest)}
            cut, (outs, ins) = Cut.of(config), problem.mask.shape
            laid_out = cut.size(outs), cut.size(ins), cut.depth_of(kind, ins)
            found.setdefault((*(tile[knob] for knob in ("vectors", "members", "kinds")), *laid_out), config)
        return found

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        tiling = _tiling(problem, config, device)
        work = tiling.work(problem.rows)
        return replace(work, efficiency=work.efficiency * tiling.device.lanes / device.lanes)

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return _tiling(problem, config, device).source(problem)

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> None:
        return None

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        layout, launcher = _tiling(problem, config, device).lay_out(kernel)
        outs, dtype, cpu = problem.mask.shape[0], problem.dtype, torch.device("cpu")

        @functools.lru_cache(maxsize=64)
        def bound(rows: int, threads: int) -> tuple[Callable[..., None], int]:
            call, size, sizes = launcher(rows, threads)
            return call.leading("packed", "scratch", *TENSORS[:3], **sizes), size

        def run(empty: Empty, packed: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
            *leading, _ = x.shape
            y = empty((*leading, outs), dtype=dtype, device=cpu)
            call, size = bound(math.prod(leading), torch.get_num_threads())
            added = 0 if bias is None else read_address(bias)
            call(packed.data_ptr(), scratch(size), read_address(x), y.data_ptr(), added)
            return y

        def pack(values: Tensor, smoothing: Tensor | None = None) -> Tensor:
            return layout.pack(
                [Stored(None, None), Stored(values, None)], {} if smoothing is None else {1: smoothing}
            )

        return Plan(run, pack, any_rank=True, smooths=True)

    def rounding(self, problem: Problem, config: Config) -> Hashable:
        if self.precision == "int8":
            return "pieces", Cut.of(config).size(problem.mask.shape[1])
        return super().rounding(problem, config)

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        values, x, bias = operands
        (kind,) = kinds_of(config)
        return super().reference(
            problem, config, (*rounded(kind, problem.mask, Cut.of(config), values, x), bias)
        )


FAMILIES = [
    Lone("unstructured", Kind(FLOATS, SCATTERED)),
    Lone("patterns", Kind(FLOATS, PATTERNS)),
    Lone("block", Kind(FLOATS, BLOCKS)),
    Lone("pairs_bfloat16", Kind(PAIRS, SCATTERED), Kind(PAIRS, BLOCKS)),
    Lone("unstructured_int8", Kind(BYTES, SCATTERED)),
    Lone("block_int8", Kind(QUADS, SCATTERED), Kind(QUADS, BLOCKS), Kind(BYTES, BLOCKS), Kind(MILD, BLOCKS)),
]
