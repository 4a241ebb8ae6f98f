"""SpMM for moderately sparse weights: a few rows at once, with a loop for each pattern of a column in them.

Where several of the rows keep a column they share its load of the panel, and unlike in a block no zero is
multiplied. That eases the limit on loads that holds `unstructured` back, and wins near 50% sparsity. The
idea is from Wilkinson et al. (PLDI 2023).
"""

from collections.abc import Iterable
from typing import Any

import numpy as np

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.families import Config, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem

from ..batched import offsets_of
from . import slices

_MOST_SPARSITY = 0.82


def build(lanes: int, vectors: int, members: int, dtype: str) -> Any:
    from ..tir import let
    from . import panel_kernel
    from .slices_kernel import Slice, Tile

    def multiply(part: Slice) -> list[str]:
        blocks = []
        own = part.index * (1 + (1 << members))
        value, first = let(part.weight.starts[own]), let(part.weight.starts[own + 1])
        for pattern in range(1, 1 << members):
            kept = [member for member in range(members) if pattern >> member & 1]
            last = let(part.weight.starts[own + 1 + pattern])
            blocks.append(
                part.multiply(
                    f"pattern_{pattern}",
                    last - first,
                    kept,
                    lambda step, i: first + step,  # noqa: B023 (called at once)
                    lambda step, c, i: value + step * len(kept) + i,  # noqa: B023
                )
            )
            value, first = let(value + (last - first) * len(kept)), last
        return blocks

    return panel_kernel.build(Tile(lanes, vectors, members), dtype, multiply)


def by_patterns(mask: Mask, bounds: np.ndarray, members: int, depth: int, stride: int) -> slices.Slices:
    """A slice is consecutive rows in one tile, its columns sorted by which of the rows keep them.

    Its `starts` are its first value, then the first step of each pattern from 1 up, and the end.
    """
    outs, ins = mask.shape
    tiles, patterns = -(-ins // depth), 1 << members
    chunk = np.repeat(np.arange(len(bounds) - 1), np.diff(bounds))
    local = np.arange(outs) - bounds[chunk]
    groups = offsets_of(-(-np.diff(bounds) // members))
    group, member = groups[chunk] + local // members, local % members
    lists = offsets_of(np.repeat(np.diff(groups), tiles))
    group_chunk = chunk[member == 0]
    slice_of = (
        lists[group_chunk[:, None] * tiles + np.arange(tiles)]
        + (np.arange(groups[-1]) - groups[group_chunk])[:, None]
    )
    targets = np.full((lists[-1], members), np.diff(bounds).max())
    targets[slice_of[group], member[:, None]] = local[:, None]

    lengths = mask.row_lengths()
    cell = np.repeat(group * (tiles * depth), lengths) + mask.indices
    bit = np.repeat((1 << member).astype(np.uint8), lengths)
    cells = np.zeros(groups[-1] * tiles * depth, dtype=np.uint8)
    np.add.at(cells, cell, bit)
    by_slice = np.empty((lists[-1], depth), dtype=np.uint8)
    by_slice[slice_of.ravel()] = cells.reshape(-1, depth)
    columns = np.argsort(by_slice, axis=1, kind="stable")
    ordered = np.take_along_axis(by_slice, columns, axis=1)
    used = np.flatnonzero(ordered)
    owner, pattern = used // depth, ordered.ravel()[used]
    ones = np.array([bin(p).count("1") for p in range(patterns)])
    first_value = offsets_of(ones[pattern])
    steps = offsets_of(np.bincount(owner * patterns + pattern, minlength=lists[-1] * patterns))
    steps = steps[1:].reshape(-1, patterns)
    starts = np.column_stack([first_value[steps[:, 0]], steps])

    column = columns.ravel()[used]
    value_at = np.empty(cells.size, dtype=np.int32)
    value_at[np.argsort(slice_of.ravel())[owner] * depth + column] = first_value[:-1]
    slots = value_at[cell] + ones[cells[cell] & (bit - 1)]
    return slices.Slices(bounds, lists, starts.ravel(), targets.ravel(), column * stride, slots, mask.nnz)


class Patterns(Family[Cpu]):
    name = "patterns"
    layout_version = 1
    op = "spmm"

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        if problem.mask.sparsity > _MOST_SPARSITY or problem.rows <= device.lanes:
            return []
        configs = []
        for vectors, members in [(4, 4)] if device.registers >= 32 else [(3, 4), (4, 3)]:
            in_l1 = device.l1 // (4 * vectors * device.lanes)
            tile = {"vectors": vectors, "members": members}
            layouts = slices.panel_configs(problem, device, vectors, [in_l1 * 3, in_l1 * 8])
            configs += [tile | layout for layout in layouts]
        return configs

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        density, members = max(1e-9, 1 - problem.mask.sparsity), config["members"]
        shared = members * density / (1 - (1 - density) ** members)
        return slices.panel_work(problem, config, device, problem.mask.nnz, shared, loops=(1 << members) - 1)

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        tile = {knob: config[knob] for knob in ("vectors", "members")}
        return tir_source(build, lanes=device.lanes, dtype=slices.dtype_name(problem), **tile)

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> int:
        return slices.chunk_count(problem, config["chunk"], config["vectors"] * device.lanes, device.threads)

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        height = config["vectors"] * device.lanes
        count = self.plan_key(problem, config, device)
        bounds = slices.chunk_bounds(problem.mask, count, 16)
        layout = by_patterns(problem.mask, bounds, config["members"], config["depth"], height // 2)
        return slices.panel_plan(problem, kernel, layout, height, config["depth"])


FAMILIES = [Patterns()]
