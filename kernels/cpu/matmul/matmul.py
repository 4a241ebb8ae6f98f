"""Sparse times dense, with values that change on each call.

`unstructured` runs each row of the CSR matrix against `vectors` vectors of the dense operand's columns, and
wins on scattered masks. `block` merges the columns of `members` rows and fills the gaps with zeros, so that
those rows share every load: it wins where neighbouring rows keep the same columns. With `pack`, the dense
operand is first copied into panels, which pays where each of its rows is read many times.
"""

import functools
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.ops.matmul import matmul_sizes

from .. import batched
from ..batched import round_up
from .matmul_kernel import SIGNATURE, build
from .packing import Panels, workspace

_STRIP = 32
_AHEAD = 8
_ROW_COST = 4
"""Steps that take as long as storing a row."""


@functools.lru_cache(maxsize=16)
def _step_count(mask: Mask, transposed: bool, members: int) -> int:
    return mask.nnz if members == 1 else int(batched.row_groups(mask.T if transposed else mask, members).nnz)


def _steps(problem: Problem, members: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Each group's first step, each step's column, and where each of its values is (-1 for a zero)."""
    mask, sources = problem.mask, batched.positions(problem)
    if problem["transpose_sparse"]:
        mask, sources = mask.T, sources[mask.transposed_order()]
    if members == 1:
        return mask.indptr, mask.indices, sources
    groups = batched.row_groups(mask, members)
    # Each member's entries are in the order of the steps that have its bit.
    slots, member = np.full((groups.nnz, members), -1, np.int32), mask.row_indices() % members
    for m in range(members):
        slots[groups.data & np.uint64(1 << m) != 0, m] = sources[member == m]
    return groups.indptr.astype(np.int64), groups.indices, slots.ravel()


def _must_pack(problem: Problem, width: int) -> bool:
    return bool(problem["transpose_dense"] or problem["width"] % width)


def _with_packing(problem: Problem, device: Cpu, tiles: Iterable[Config]) -> list[Config]:
    configs = []
    for tile in tiles:
        width = tile["vectors"] * device.lanes
        if tile["vectors"] == 1 or width < 2 * problem["width"]:
            options = (
                [True] if _must_pack(problem, width) else [False, True][: 1 + (width < problem["width"])]
            )
            configs += [{**tile, "pack": pack} for pack in options]
    return configs if batched.serves(problem) else []


class _Matmul(Family[Cpu]):
    op = "matmul"

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        height, depth, columns = matmul_sizes(problem)
        members, vectors = config.get("members", 1), config["vectors"]
        steps = _step_count(problem.mask, problem["transpose_sparse"], members)
        width = vectors * device.lanes
        padded = round_up(columns, width)
        flops = 2 * (steps * members + _ROW_COST * height) * padded
        moved = (depth * (3 if config["pack"] else 1) + height) * padded + 2 * steps * members
        if 4 * depth * width > device.l2:
            moved += steps * padded // (2 if config.get("prefetch") else 1)
        # A vector from L2 takes as long as four multiply-adds, and eight sums hide their latency.
        efficiency = min(members / 4, members * vectors / (vectors + 2) / 2, members * vectors / 8, 0.8)
        return Work(
            flops=problem.rows * flops,
            bytes=problem.rows * 4 * moved,
            fill=2 * problem.mask.nnz * columns / flops,
            efficiency=efficiency,
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        members, ahead = config.get("members", 1), _AHEAD if config.get("prefetch") else 0
        return tir_source(
            build, lanes=device.lanes, members=members, vectors=config["vectors"], strip=_STRIP, ahead=ahead
        )

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        height, depth, width = matmul_sizes(problem)
        members, panel_width = config.get("members", 1), config["vectors"] * device.lanes
        starts, columns, sources = _steps(problem, members)
        edges = np.append(starts[: -1 : _STRIP // members], starts[-1])
        parts = batched.shares(np.diff(edges) * members + _ROW_COST * _STRIP, device)
        slots, flipped = len(sources), problem["transpose_out"]
        in_order = members == 1 and problem["compressed"] and not problem["transpose_sparse"]
        pack = config["pack"] or _must_pack(problem, panel_width)
        panels = Panels(depth, width, panel_width, problem["transpose_dense"], pack)
        call = SIGNATURE.bind(
            kernel,
            shares=parts,
            starts=starts,
            columns=np.pad(columns, (0, _AHEAD)),
            sources=0 if in_order else sources,
            parts=len(parts) - 1,
            slots=slots,
            item_size=math.prod(batched.item_shape(problem)),
            height=height,
            total_width=width,
            transposed=flipped,
            **panels.arguments("dense"),
        )
        shape = (width, height) if flipped else (height, width)

        def run(empty: Empty, sparse: Tensor, dense: Tensor) -> Tensor:
            items, threads = sparse.shape[0], torch.get_num_threads()
            batch = max(items, dense.shape[0])
            out = empty((batch, *shape), dtype=torch.float32, device=dense.device)
            (own, ordered, room), _held = workspace(
                threads * _STRIP * panel_width, 0 if in_order else items * slots, panels.size(dense)
            )
            call(
                sparse=sparse.data_ptr(),
                ordered=ordered,
                sparse_items=items,
                out=out.data_ptr(),
                scratch=own,
                batch=batch,
                threads=threads,
                dense_address=dense.data_ptr(),
                dense_packed=room,
                dense_items=dense.shape[0],
            )
            return out

        return Plan(batched.in_float32(problem, run))


class Unstructured(_Matmul):
    name = "unstructured"
    layout_version = 1

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        _, depth, width = matmul_sizes(problem)
        tiles = [
            {"vectors": vectors, "prefetch": prefetch}
            for vectors in (1, 2, 4, 8)
            if 8 * vectors * device.lanes > width or vectors > 2
            for prefetch in (False, True)
            if not prefetch or 4 * depth * vectors * device.lanes > device.l2 // 2
        ]
        return _with_packing(problem, device, tiles)


class Block(_Matmul):
    name = "block"
    layout_version = 1

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        mask, wide = problem.mask, 4 if device.registers > 16 else 2
        tiles = [
            {"members": members, "vectors": vectors}
            for members, vectors in [(2, 4), (4, wide), (8, wide // 2)]
            if mask.nnz
            and mask.nnz
            >= (1 + batched.LEAST_FILL * members) * _step_count(mask, problem["transpose_sparse"], members)
        ]
        return _with_packing(problem, device, tiles)


FAMILIES = [Unstructured(), Block()]
