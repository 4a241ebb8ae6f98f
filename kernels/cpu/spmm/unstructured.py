"""SpMM for scattered weights and many rows: sliced ELLPACK against a transposed panel of activations.

Every kept weight costs one load of each panel vector, so the kernel is bound by loads, and `depth` decides
which cache they hit: a shallow tile stays in L1, and a deep one reloads the sums less often. It wins from
about 60% sparsity and a handful of rows. With fewer rows than a vector has lanes, `lanes` narrows it.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.families import Config, Family, Plan
from sparta_tune.ops import Problem

from . import slices

_TALLEST_PANEL = 64
"""Rows. With more, too few columns fit in L1."""


def build(lanes: int, vectors: int, members: int, dtype: str) -> Any:
    from . import panel_kernel
    from .slices_kernel import Tile, apart

    return panel_kernel.build(Tile(lanes, vectors, members), dtype, apart)


def _tiles(rows: int, lanes: int) -> list[tuple[int, int]]:
    """Vectors and members, eight sums in all. Narrow panels load more per product, and are for few rows."""
    tallest = min(_TALLEST_PANEL, max(lanes, 1 << (rows - 1).bit_length())) // lanes
    return [(vectors, 8 // vectors) for vectors in (1, 2, 4, 8) if min(tallest, 8) // 2 <= vectors <= tallest]


def _narrowed(device: Cpu, config: Config) -> Cpu:
    return replace(device, isa=replace(device.isa, lanes=config.get("lanes", device.lanes)))


class Unstructured(Family[Cpu]):
    name = "unstructured"
    layout_version = 1
    op = "spmm"

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        lanes = max(4, problem.bucket)
        configs, narrow = [], {"lanes": lanes} if lanes < device.lanes else {}
        device = _narrowed(device, narrow)
        for vectors, members in _tiles(problem.rows, device.lanes):
            in_l1 = device.l1 // (4 * vectors * device.lanes)
            depths = [in_l1 // 2, in_l1 * 3 // 4, in_l1, in_l1 * 3 // 2, in_l1 * 3, in_l1 * 8]
            tile = {"vectors": vectors, "members": members} | narrow
            configs += [tile | layout for layout in slices.panel_configs(problem, device, vectors, depths)]
        return configs

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        narrow = _narrowed(device, config)
        work = slices.panel_work(problem, config, narrow, problem.mask.nnz, shared=1)
        return replace(work, efficiency=work.efficiency * narrow.lanes / device.lanes)

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        tile = {knob: config[knob] for knob in ("vectors", "members")}
        return tir_source(
            build, lanes=_narrowed(device, config).lanes, dtype=slices.dtype_name(problem), **tile
        )

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> int:
        return slices.chunk_count(
            problem, config["chunk"], config["vectors"] * _narrowed(device, config).lanes, device.threads
        )

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        height = config["vectors"] * _narrowed(device, config).lanes
        count = self.plan_key(problem, config, device)
        bounds = slices.chunk_bounds(problem.mask, count, 16)
        layout = slices.by_rows(problem.mask, bounds, config["depth"], config["members"], height // 2)
        return slices.panel_plan(problem, kernel, layout, height, config["depth"])


FAMILIES = [Unstructured()]
