"""A whole chain in one kernel. Each panel of rows goes through every step in the kernel's own layout.

The kernel runs a program (`program.py`), so one binary serves every chain whose products are of the same
kinds. Each linear step takes the kind that is fastest for its mask, among those that its precision allows.
"""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, Launch, Scratch
from sparta_tune.backends.cpu.formula import threads_for
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import PRECISIONS, Operands, Problem
from sparta_tune.ops.chain import Chain, evaluate, matrix
from sparta_tune.ops.propagation import Shrunk, shrunk

from ..batched import DTYPES
from ..product.formats import ACROSS, PATTERNS, Format
from ..product.kinds import KINDS, Kind, cycles, kinds_of
from ..product.slices import MOST_ENTRIES
from .lowering import Cut
from .panels_kernel import TENSORS
from .tiling import Tiling, panel_shapes, rounded

_ORDER = (None, *PRECISIONS)
_ROUNDED_TOLERANCE = 1e-2
_PIECES = 768, 384


def _shrunk(problem: Problem) -> Shrunk:
    return shrunk(Chain.of(problem.params), problem.mask)


@functools.lru_cache(maxsize=16)
def _fastest(
    chain: Chain, mask: Mask, lowest: str | None, vectors: int, unwanted: tuple[Format, ...], device: Cpu
) -> list[Kind]:
    """For each linear step."""
    found = []
    for index, own in shrunk(chain, mask).masks.items():
        allowed = _ORDER[: 1 + min(_ORDER.index(lowest), _ORDER.index(chain.steps[index].precision))]
        kinds = [kind for kind in KINDS if kind.precision in allowed and kind.suits(own, vectors, device)]
        costs = {k: cycles(k, own, vectors, k.members(vectors, device), device) for k in kinds}
        found.append(min((k for k in kinds if k.format not in unwanted), key=costs.__getitem__))
    return found


def _kinds(small: Shrunk, config: Config) -> dict[int, Kind]:
    return dict(zip(small.masks, kinds_of(config), strict=True))


def _tiling(problem: Problem, config: Config, device: Cpu) -> Tiling:
    small = _shrunk(problem)
    return Tiling(small.chain, small.masks, _kinds(small, config), Cut.of(config), device)


class Panels(Family[Cpu]):
    name = "panels"
    op = "chain"
    layout_version = 5

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        if problem.dtype not in DTYPES or problem.mask.nnz > MOST_ENTRIES:
            return []
        found: dict[Hashable, Config] = {}
        whole, steps = Chain.of(problem.params), _shrunk(problem).chain.steps
        for (vectors, parts), deep in itertools.product(panel_shapes(problem.rows, device), (False, True)):
            # Patterns pay only in deep tiles, and a product across only where one panel has all the rows.
            unwanted = (PATTERNS,) * (not deep) + (ACROSS,) * (problem.rows > vectors * device.lanes)
            kinds = _fastest(whole, problem.mask, self.precision, vectors, unwanted, device)
            if max((kind.precision for kind in kinds), key=_ORDER.index) != self.precision:
                continue
            in_l1 = min(768, device.l1 // (4 * vectors * device.lanes))
            is_tiled = any(not k.precision for k in kinds) and all(k.format is not PATTERNS for k in kinds)
            fixed = {"vectors": vectors, "parts": parts, "kinds": "".join(kind.code for kind in kinds)}
            for piece, depth in itertools.product(
                _PIECES, (in_l1, in_l1 * 2 // 3, in_l1 * 2) if is_tiled else (768,)
            ):
                cut = Cut.of(config := fixed | {"piece": piece, "depth": depth})
                found.setdefault(
                    (vectors, *kinds, *((cut.tile(s.width), cut.size(s.width)) for s in steps)), config
                )
        # With a panel each, threads would each read every weight, which a timing in the cache does not show.
        across = [own for own in found.values() if any(kind.format is ACROSS for kind in kinds_of(own))]
        return across or list(found.values())

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        return _tiling(problem, config, device).work(problem.rows)

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        return _tiling(problem, config, device).source(problem)

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> Hashable:
        return None

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        small, (layout, launcher) = _shrunk(problem), _tiling(problem, config, device).lay_out(kernel)
        widths, dtype = [small.chain.steps[index].width for index in small.chain.outputs], problem.dtype

        def run(
            empty: Empty, packed: Tensor, *inputs: Tensor, launch: Callable[[Launch], None] = Launch.run
        ) -> tuple[Tensor, ...]:
            leading = inputs[0].shape[:-1]
            outputs = tuple(
                [empty((*leading, width), dtype=dtype, device=inputs[0].device) for width in widths]
            )
            call, size, sizes = launcher(math.prod(leading), threads_for(inputs[0]))
            tensors = dict(zip(TENSORS, inputs + outputs, strict=False))
            launch(call.launch(**tensors, packed=packed, scratch=Scratch(size), **sizes))
            return outputs

        def pack(values: Tensor, smoothing: Tensor | None = None) -> Tensor:
            return layout.pack(small.stored(values), {} if smoothing is None else small.by_input(smoothing))

        return Plan(run, pack, smooths=True, records=True)


class _Rounding(Panels):
    def rounding(self, problem: Problem, config: Config) -> Hashable:
        widths = [mask.shape[1] for mask in _shrunk(problem).masks.values()]
        return *(kind.precision for kind in kinds_of(config)), *map(Cut.of(config).size, widths)

    def tolerance(self, problem: Problem) -> float:
        """A value that float32 and float64 round to different levels moves all that follows in its row."""
        return max(problem.tolerance, _ROUNDED_TOLERANCE)

    def row_tolerance(self, problem: Problem) -> float:
        return problem.tolerance

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        small, (values, *inputs) = _shrunk(problem), (t.double() for t in operands)
        stored, kinds = small.stored(values), _kinds(small, config)

        def linear(index: int, x: Tensor) -> Tensor:
            mask, (weight, bias) = small.masks[index], stored[index]
            assert weight is not None
            weight, x = rounded(kinds[index], mask, Cut.of(config), weight, x)
            return torch.nn.functional.linear(x, matrix(mask, weight), bias)

        found = evaluate(small.chain, stored, inputs, linear)
        return tuple(found[index] for index in small.chain.outputs)


class PanelsBfloat16(_Rounding):
    name = "panels_bfloat16"
    precision = "bfloat16"
    layout_version = 5


class PanelsInt8(_Rounding):
    name = "panels_int8"
    precision = "int8"
    layout_version = 5


FAMILIES = [Panels(), PanelsBfloat16(), PanelsInt8()]
