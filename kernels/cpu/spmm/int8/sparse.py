"""Sparse int8 against a panel of rounded activations. One instruction takes four columns of a vector of rows.

The weight is sliced as in float32 (`../slices.py`), and each step holds four of a row's levels.

With a `run` of 4, these are an aligned quad of columns. A lane of the panel holds a row's quad, so it is
multiplied as it is loaded. With a `run` of 1, they are any four columns. The panel then holds each column as
one vector of bytes, and a step interleaves four of them. In a block of `members` rows, all share that work.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.families import Config, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

from ...batched import offsets_of, round_up, segments
from ...signature import Signature
from .. import block, slices
from .quantisation import Dot, Int8Family, channel_factors, divided, empty_packed, round_weights, staged_pitch

SIGNATURE = Signature(
    slices.CALL,
    slices.LISTS,
    "offsets:uint16",
    slices.TOUCHES,
    "zero_row ins outs depth chunks pitch worker_size",
)
_SCATTERED: Config = {"vectors": 4, "members": 2, "run": 1, "shared": False}
PIECE = 256
"""Outputs that are transposed at a time: a vector of their rows stays in L1."""
_DEEPEST = 4096
"""Columns in a tile, which 16-bit offsets reach on any CPU."""
_INTERLEAVING = 0.4
"""Cycles for each vector that it gives."""


def build(lanes: int, vectors: int, members: int, run: int, shared: bool, form: str, dtype: str) -> Any:
    from ..slices_kernel import Tile
    from . import sparse_kernel

    return sparse_kernel.build(Tile(lanes, vectors, members, run), shared, form, dtype)


def by_quads(mask: Mask, bounds: np.ndarray, config: Config, height: int) -> slices.Slices:
    """The slices of the mask whose entries are this one's quads."""
    edges = segments(mask, 4)
    shape = mask.shape[0], -(-mask.shape[1] // 4)
    quads = Mask.from_csr(np.searchsorted(edges, mask.indptr), mask.indices[edges[:-1]] // 4, shape)
    sliced = _sliced(quads, bounds, config | {"depth": config["depth"] // 4}, height // 2)
    slots = np.repeat(4 * sliced.slots, np.diff(edges)) + mask.indices % 4
    return replace(sliced, slots=slots, size=4 * sliced.size)


def by_columns(mask: Mask, bounds: np.ndarray, config: Config, height: int) -> slices.Slices:
    """Slices of single columns, with every four steps made one."""
    sliced, members = _sliced(mask, bounds, config, height // 8), config["members"]
    lengths = np.diff(sliced.starts)
    starts = offsets_of(-(-lengths // 4))
    steps = np.arange(sliced.starts[-1]) + np.repeat(4 * starts[:-1] - sliced.starts[:-1], lengths)
    moved = ((steps // 4 * 4 * members + steps % 4)[:, None] + 4 * np.arange(members)).ravel()
    offsets = np.zeros(4 * starts[-1] * (1 if config["shared"] else members), np.uint16)
    offsets[steps if config["shared"] else moved] = sliced.offsets
    return replace(
        sliced, starts=starts, offsets=offsets, slots=moved[sliced.slots], size=4 * starts[-1] * members
    )


def _sliced(mask: Mask, bounds: np.ndarray, config: Config, stride: int) -> slices.Slices:
    if config["shared"]:
        return block.by_blocks(mask, bounds, config | {"run": 1}, stride)
    return slices.by_rows(mask, bounds, config["depth"], config["members"], stride)


def _steps(mask: Mask, tile: Config) -> float:
    """How many steps the members take in all, before slices are padded."""
    padding = block.least_padding(mask, tile["members"] if tile["shared"] else 1, tile["run"])[0]
    return mask.nnz * padding / 4


def _step_cycles(tile: Config, device: Cpu, missed: float = 0) -> float:
    """One member's, for one vector of rows, if a share of the panel's loads `missed` L1."""
    sharing = tile["members"] if tile["shared"] else 1
    arithmetic = Dot.of(device).cycles + (tile["run"] == 1) * _INTERLEAVING / sharing
    loads = (1 / sharing + 1 / tile["vectors"]) / 2
    return 1.3 * max(arithmetic, loads) + missed * device.lanes / 24 / sharing


class _Sparse(Int8Family):
    @abstractmethod
    def tiles(self, mask: Mask, device: Cpu) -> list[Config]:
        """The register tiles that are worth a trial."""

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        mask, ins = problem.mask, problem.mask.shape[1]
        if not self.serves(problem) or mask.nnz > slices.MOST_ENTRIES:
            return
        for tile in self.tiles(mask, device):
            height = tile["vectors"] * device.lanes
            counts = {-(-ins * height // int(device.l1 * share)) for share in (0.6, 1, 3)}
            depths = sorted({min(round_up(-(-ins // count), 16), _DEEPEST) for count in counts})
            chunks = {slices.chunk_count(problem, c, height, device.threads): c for c in (1024, 256)}
            yield from (tile | {"depth": d, "chunk": c} for d in depths for c in chunks.values())

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        (outs, ins), vectors, depth = problem.mask.shape, config["vectors"], config["depth"]
        height, used = vectors * device.lanes, -(-problem.rows // device.lanes)
        panels, tiles = -(-problem.rows // height), -(-ins // depth)
        chunks = slices.chunk_count(problem, config["chunk"], height, device.threads)
        steps = max(1.0, _steps(problem.mask, config))
        visits = outs * tiles * -math.expm1(-steps / (outs * tiles))
        steps += visits * (config["run"] == 1) * 3 / 8

        # Cycles for one vector of rows.
        missed = max(0.0, 1 - 0.8 * device.l1 / (min(depth, ins) * height))
        multiply = steps * _step_cycles(config, device, missed) + 3 * visits
        rounding = (ins * 3 + 60 * device.lanes) * min(chunks, max(1, device.threads / panels))
        refills = chunks * ins * device.lanes / 48
        # A short panel of single columns loads as much as a full one.
        loaded = panels * vectors if config["run"] == 1 else (used + panels) * vectors / (vectors + 1)
        cycles = (multiply + refills) * loaded + (rounding + 8 * outs) * used

        weights = steps * (4 + 8 / config["run"] / (config["members"] if config["shared"] else 1))
        activations = problem.rows * (ins + outs) * problem.dtype.itemsize
        flops, tasks = 8 * steps * used * device.lanes, panels * chunks
        return Work(
            flops=flops,
            bytes=activations / 4 + (weights > device.l2 / 2) * weights * (1 + panels) / 8,
            fill=2 * problem.mask.nnz * problem.rows / flops,
            imbalance=-(-tasks // device.threads) * device.threads / tasks,
            efficiency=flops / (4 * device.lanes * cycles),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        dot, tile = Dot.of(device), {knob: config[knob] for knob in ("vectors", "members", "run", "shared")}
        dtype = slices.dtype_name(problem)
        return tir_source(build, dot.features, lanes=device.lanes, form=dot.name, dtype=dtype, **tile)

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, (outs, ins), depth = problem.mask, problem.mask.shape, config["depth"]
        lanes, height, pitch = device.lanes, config["vectors"] * device.lanes, staged_pitch(ins)
        bounds = slices.chunk_bounds(
            mask, slices.chunk_count(problem, config["chunk"], height, device.threads), 16
        )
        sliced = (by_quads if config["run"] == 4 else by_columns)(mask, bounds, config, height)
        zero_row = int(np.diff(bounds).max()) + 1
        # The panel, the staged rows, their scales, a transposed piece, and whole squares of sums.
        floats = (
            (height + lanes) * pitch // 4 + 2 * height + lanes * (PIECE + lanes) + height * (zero_row + lanes)
        )
        worker_size = slices.whole_pages(floats + slices.QUEUE_FLOATS)
        call = SIGNATURE.bind(
            kernel,
            **sliced.arguments,
            **slices.first_touches(sliced, -(-ins // depth), zero_row),
            offsets=sliced.offsets,
            zero_row=zero_row,
            ins=ins,
            outs=outs,
            depth=depth,
            chunks=len(bounds) - 1,
            pitch=pitch,
            worker_size=worker_size,
        )
        pack = functools.partial(_pack, mask, sliced.slots, sliced.size)
        return Plan(slices.spmm_run(problem, call, worker_size), pack, any_rank=True, smooths=True)


def _pack(
    mask: Mask, slots: np.ndarray, size: int, values: Tensor, smoothing: Tensor | None = None
) -> Tensor:
    factors = channel_factors(mask, values, smoothing)
    packed, parts = empty_packed(mask.shape[0], factors, size)
    rounded = round_weights(divided(mask, values, factors), mask.indptr)
    parts.levels[slots], parts.scales[:], parts.totals[:] = rounded
    return packed


def _worth_trying(mask: Mask, device: Cpu, tiles: list[Config], rival: float) -> list[Config]:
    """Those whose inner loops take not much over `rival`'s cycles or dense's. A tiny mask tries them all."""
    most = min(1.3 * rival, 1.1 * math.prod(mask.shape) / 4 * Dot.of(device).cycles)
    return [t for t in tiles if mask.nnz < 4096 or _steps(mask, t) * _step_cycles(t, device) <= most]


class Unstructured(_Sparse):
    name = "unstructured_int8"
    layout_version = 2

    def tiles(self, mask: Mask, device: Cpu) -> list[Config]:
        return _worth_trying(mask, device, [_SCATTERED], math.inf)


class Block(_Sparse):
    name = "block_int8"
    layout_version = 2

    def tiles(self, mask: Mask, device: Cpu) -> list[Config]:
        if not mask.nnz:
            return []
        # A step of single columns fills four vectors, so with 16 registers it leaves room for two members.
        wide = [(4, 4, 4), (4, 4, 1)] if device.registers >= 32 else [(2, 4, 4)]
        tiles = [_SCATTERED | {"run": 4}]
        for vectors, members, run in [*wide, (4, 2, 4), (4, 2, 1)]:
            alike = block.least_padding(mask, members, run)[1]
            tiles.append({"vectors": vectors, "members": members, "run": run, "shared": True, "alike": alike})
        least = min(_steps(mask, tile) * _step_cycles(tile, device) for tile in [_SCATTERED, *tiles])
        return _worth_trying(mask, device, tiles, least)


FAMILIES = [Unstructured(), Block()]
