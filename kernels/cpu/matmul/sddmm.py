"""Dense times dense at a mask.

`unstructured` takes a dot product for each kept entry, `members` of one row at a time, and goes through the
columns in runs of `span` so that their rows of the second operand stay in cache. `block` computes every
non-empty tile of `members` by `vectors` vectors as a dense product, and wins where tiles are well filled.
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

from .. import batched
from ..batched import offsets_of, round_up, segments
from ..signature import Signature
from . import sddmm_kernel
from .packing import Panels, workspace
from .sddmm_kernel import DOTS, TILES

_LEAST_TILE_FILL = 0.08


@functools.lru_cache(maxsize=32)
def _group_count(mask: Mask, span: int, members: int) -> int:
    return int((-(-np.diff(segments(mask, span)) // members)).sum())


def _tile_numbers(mask: Mask, height: int, width: int) -> np.ndarray:
    """Each entry's tile, counting down each panel in turn."""
    return (mask.indices // width).astype(np.int64) * mask.shape[0] + mask.row_indices() // height * height


@functools.lru_cache(maxsize=16)
def _tile_count(mask: Mask, height: int, width: int) -> int:
    return len(np.unique(_tile_numbers(mask, height, width)[segments(mask, width)[:-1]]))


def _rows(size: int, depth: int, transposed: bool, whole_vectors: bool, device: Cpu) -> Panels:
    """An operand as `size` rows of `depth`."""
    padded = round_up(depth, device.lanes)
    return Panels(size, depth, padded, transposed, transposed or (whole_vectors and padded != depth))


def _traffic(problem: Problem) -> int:
    return 4 * (2 * problem["depth"] * sum(problem.mask.shape) + math.prod(batched.item_shape(problem)))


def _plan(
    problem: Problem, signature: Signature, kernel: Any, left: Panels, right: Panels, **layout: Any
) -> Plan:
    shape, compressed = batched.item_shape(problem), problem["compressed"]
    layout |= left.arguments("a") | right.arguments("b")
    call = signature.bind(kernel, parts=len(layout["shares"]) - 1, item_size=math.prod(shape), **layout)

    def run(empty: Empty, a: Tensor, b: Tensor) -> Tensor:
        batch = max(a.shape[0], b.shape[0])
        out = empty((batch, *shape), dtype=torch.float32, device=a.device)
        (a_room, b_room), _held = workspace(left.size(a), right.size(b))
        call(
            out=out.data_ptr(),
            zeros=0 if compressed else out.numel(),
            batch=batch,
            threads=torch.get_num_threads(),
            a_address=a.data_ptr(),
            a_packed=a_room,
            a_items=a.shape[0],
            b_address=b.data_ptr(),
            b_packed=b_room,
            b_items=b.shape[0],
        )
        return out

    return Plan(batched.in_float32(problem, run))


class Unstructured(Family[Cpu]):
    name = "unstructured"
    layout_version = 1
    op = "sddmm"

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        if not batched.serves(problem):
            return []
        columns, row_bytes = problem.mask.shape[1], 4 * round_up(problem["depth"], device.lanes)
        spans = {
            min(columns, max(16, size // row_bytes))
            for size in (device.l1 * 3 // 4, device.l2 // 4, device.l2 // 2)
        }
        return [
            {"members": members, "span": span}
            for members in (2, 4, 8)
            if members <= device.lanes
            for span in sorted({*spans, columns})
        ]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        members, depth = config["members"], round_up(problem["depth"], device.lanes)
        groups = _group_count(problem.mask, config["span"], members)
        flops = 2 * max(1, groups) * (members * (depth + 3 * device.lanes) + depth)
        run_bytes = 4 * depth * config["span"]
        missed = 4 * depth * (problem.mask.nnz if run_bytes > device.l2 else groups // 4)
        return Work(
            flops=problem.rows * flops,
            bytes=problem.rows * (_traffic(problem) + missed),
            fill=2 * problem.mask.nnz * problem["depth"] / flops,
            efficiency=min(members / 8, 0.5 if run_bytes <= device.l1 else 0.3),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return tir_source(sddmm_kernel.dots, lanes=device.lanes, members=config["members"])

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, members, depth = problem.mask, config["members"], problem["depth"]
        edges = segments(mask, config["span"])
        order = np.argsort(mask.indices[edges[:-1]] // config["span"], kind="stable")
        first, end = edges[:-1][order], edges[1:][order]
        counts = -(-(end - first) // members)
        ranks = np.arange(counts.sum()) - np.repeat(offsets_of(counts)[:-1], counts)
        leaders = np.repeat(first, counts) + ranks * members
        # A short group repeats its last entry, which is then written twice.
        entries = np.minimum(leaders[:, None] + np.arange(members), np.repeat(end - 1, counts)[:, None])
        parts = batched.shares(np.ones(len(leaders), np.int64), device)
        left = _rows(mask.shape[0], depth, problem["transpose_a"], True, device)
        right = _rows(mask.shape[1], depth, not problem["transpose_b"], True, device)
        return _plan(
            problem,
            DOTS,
            kernel,
            left,
            right,
            shares=parts,
            rows=mask.row_indices()[leaders],
            columns=mask.indices[entries],
            targets=batched.positions(problem)[entries],
        )


class Block(Family[Cpu]):
    name = "block"
    layout_version = 1
    op = "sddmm"

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        mask, wide = problem.mask, 4 if device.registers > 16 else 2
        if not batched.serves(problem) or not mask.nnz:
            return []
        return [
            {"members": members, "vectors": vectors}
            for members, vectors in sorted({(8, 1), (8, wide // 2), (4, wide)})
            for width in [vectors * device.lanes]
            if mask.nnz >= _LEAST_TILE_FILL * members * width * _tile_count(mask, members, width)
        ]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        mask, members, width = problem.mask, config["members"], config["vectors"] * device.lanes
        flops = 2 * _tile_count(mask, members, width) * members * width * problem["depth"]
        flops += 6 * device.lanes * mask.nnz  # Picking an entry out takes a cycle and a half.
        return Work(
            flops=problem.rows * flops,
            bytes=problem.rows * _traffic(problem),
            fill=2 * mask.nnz * problem["depth"] / flops,
            efficiency=0.6 if config["vectors"] == 1 else 0.8,
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return tir_source(
            sddmm_kernel.tiles, lanes=device.lanes, members=config["members"], vectors=config["vectors"]
        )

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        mask, depth = problem.mask, problem["depth"]
        members, width = config["members"], config["vectors"] * device.lanes
        numbers = _tile_numbers(mask, members, width)
        order = np.argsort(numbers, kind="stable")
        numbers = numbers[order]
        starts = np.append(np.flatnonzero(np.diff(numbers, prepend=-1)), mask.nnz)
        panels, tops = (a.astype(np.int32) for a in np.divmod(numbers[starts[:-1]], mask.shape[0]))
        places = (mask.row_indices() % members * width + mask.indices % width).astype(np.uint16)
        parts = batched.shares(np.diff(starts) + members * config["vectors"] * depth // 3, device)
        left = _rows(mask.shape[0], depth, problem["transpose_a"], False, device)
        right = Panels(depth, mask.shape[1], width, problem["transpose_b"], True)
        return _plan(
            problem,
            TILES,
            kernel,
            left,
            right,
            shares=parts,
            tops=tops,
            panels=panels,
            starts=starts,
            places=places[order],
            targets=batched.positions(problem)[order],
            height=mask.shape[0],
            depth=depth,
        )


FAMILIES = [Unstructured(), Block()]
