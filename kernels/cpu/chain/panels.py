"""A whole chain in one kernel. Each panel of rows goes through every step in the kernel's own layout.

The kernel runs a program (`program.py`), so one binary serves every chain whose products are of the same
kinds. Each linear step takes the kind (`products.py`) that is fastest for its mask, among those that its
precision allows.
"""

import functools
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, scratch, tir_source
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.masks import Mask
from sparta_tune.ops import PRECISIONS, Operands, Problem
from sparta_tune.ops.chain import MOST_TENSORS, Chain, evaluate, matrix
from sparta_tune.ops.propagation import Shrunk, shrunk
from sparta_tune.torch_internals import read_address

from ..batched import DTYPES, round_up
from ..signature import Signature
from ..spmm import slices
from ..spmm.int8.quantisation import Dot, read_channels, round_weights, rounded_rows
from .lowering import Cut, Layout, Lowering
from .products import KINDS, Kind, cycles
from .program import Program, alone, in_stages

TENSORS = [f"tensor_{number}" for number in range(MOST_TENSORS)]
SIGNATURE = Signature(
    *TENSORS,
    "packed scratch rows threads panels team",
    "code:int64 turns:int64 turn_count size indices:uint8",
)
"""`team` threads share a panel and its `size` bytes of scratch. Those start with `COUNTERS` bytes, and a
flag for each task."""
COUNTERS = 256
_ORDER = (None, *PRECISIONS)
_STEP_CYCLES = {"input": 3, "linear": 3, "add": 1, "mul": 1, "affine": 1, "relu": 1}
"""For one vector of one channel. Other steps take 6."""
_ROUNDED_TOLERANCE = 1e-2


def build(lanes: int, vectors: int, registers: int, kinds: str, dot: str, dtype: str) -> Any:
    from . import panels_kernel

    return panels_kernel.build(lanes, vectors, registers, [int(kind) for kind in kinds], dot, dtype)


def _shrunk(problem: Problem) -> Shrunk:
    return shrunk(Chain.of(problem.params), problem.mask)


@functools.lru_cache(maxsize=16)
def _kinds(
    chain: Chain, mask: Mask, lowest: str | None, vectors: int, device: Cpu
) -> dict[int, tuple[float, Kind]]:
    """Each linear step's fastest kind, with its cycles for one panel."""
    found = {}
    for index, own in shrunk(chain, mask).masks.items():
        allowed = _ORDER[: 1 + min(_ORDER.index(lowest), _ORDER.index(chain.steps[index].precision))]
        found[index] = min(
            (cycles(kind, own, vectors, device), kind) for kind in KINDS if kind.precision in allowed
        )
    return found


def _cut(config: Config) -> Cut:
    return Cut(*(config[knob] for knob in ("vectors", "parts", "piece", "depth")))


def _sharing(rows: int, threads: int, cut: Cut, lanes: int) -> tuple[int, int]:
    """The number of panels, and of threads that share one."""
    vectors = -(-rows // lanes)
    panels = -(-vectors // cut.vectors)
    if 2 * panels <= threads and (cut.parts > 1 or vectors < threads):
        return panels, threads // panels
    return min(vectors, round_up(panels, threads)), 1


class Panels(Family[Cpu]):
    name = "panels"
    op = "chain"
    layout_version = 3

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        if problem.dtype not in DTYPES or problem.mask.nnz > slices.MOST_ENTRIES:
            return
        chain, needed = _shrunk(problem).chain, -(-problem.rows // device.lanes)
        tallest = min(4, 1 << (needed - 1).bit_length())
        team = device.threads // -(-needed // tallest)
        tiles = [(tallest, 1)] if team < 2 else [(tallest, team), (tallest, 2 * team)]
        tiles += [(tallest // 2, 1)] * (team > 1 and needed >= device.threads)
        seen = set()
        for vectors, parts in tiles:
            kinds = {i: kind for i, (_, kind) in self._choose(problem, vectors, device).items()}
            if max((kind.precision for kind in kinds.values()), key=_ORDER.index) != self.precision:
                continue
            in_l1 = min(768, device.l1 // (4 * vectors * device.lanes))
            floats = any(kind.form == "floats" for kind in kinds.values())
            for piece, depth in itertools.product(
                (768, 384), (in_l1, in_l1 * 2 // 3, in_l1 * 2) if floats else (768,)
            ):
                config = {"vectors": vectors, "parts": parts, "piece": piece, "depth": depth}
                cut = _cut(config)
                if (
                    sizes := (vectors, *((cut.tile(s.width), cut.size(s.width)) for s in chain.steps))
                ) not in seen:
                    seen.add(sizes)
                    yield config | {"kinds": "".join(str(KINDS.index(kind)) for kind in kinds.values())}

    def _choose(self, problem: Problem, vectors: int, device: Cpu) -> dict[int, tuple[float, Kind]]:
        return _kinds(Chain.of(problem.params), problem.mask, self.precision, vectors, device)

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        cut, small = _cut(config), _shrunk(problem)
        panels, team = _sharing(problem.rows, device.threads, cut, device.lanes)
        vectors = -(-problem.rows // device.lanes)
        products = sum(own for own, _ in self._choose(problem, cut.vectors, device).values()) / cut.vectors
        visits = sum(
            mask.shape[0] * -(-mask.shape[1] // cut.tile(mask.shape[1])) for mask in small.masks.values()
        )
        others = sum(step.width * _STEP_CYCLES.get(step.kind, 6) for step in small.chain.steps)
        kept = max(1, sum(mask.nnz for mask in small.masks.values()))
        flops = 2 * kept * vectors * device.lanes
        return Work(
            flops=flops,
            bytes=kept * (1 + panels) / 2,
            fill=problem.rows / (vectors * device.lanes),
            imbalance=round_up(panels * team, device.threads) / (panels * team),
            efficiency=flops / (4 * device.lanes * (products + 2 * visits + others) * vectors),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        kinds, dot = "".join(sorted(set(config["kinds"]))), Dot.of(device)
        precisions = {KINDS[int(kind)].precision for kind in kinds}
        return tir_source(
            build,
            dot.features if "int8" in precisions else (),
            ["avx512_bf16"] * ("bfloat16" in precisions),
            lanes=device.lanes,
            vectors=config["vectors"],
            registers=device.registers,
            kinds=kinds,
            dot=dot.name if "int8" in precisions else "",
            dtype=slices.dtype_name(problem),
        )

    def plan_key(self, problem: Problem, config: Config, device: Cpu) -> Hashable:
        return None

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        small, cut = _shrunk(problem), _cut(config)
        layout = Layout(small.chain, small.masks, _chosen(small, config), cut, device)
        programs = (
            alone(Lowering(layout, True).jobs),
            in_stages(Lowering(layout, False).jobs, max(2, cut.parts)),
        )

        def pack(values: Tensor, smoothing: Tensor | None = None) -> Tensor:
            return layout.pack(small.stored(values), {} if smoothing is None else small.by_input(smoothing))

        return Plan(_runner(problem, cut, device.lanes, kernel, layout.indices, programs), pack, smooths=True)


def _chosen(small: Shrunk, config: Config) -> dict[int, Kind]:
    return {index: KINDS[int(kind)] for index, kind in zip(small.masks, config["kinds"], strict=True)}


def _runner(
    problem: Problem, cut: Cut, lanes: int, kernel: Any, indices: np.ndarray, programs: Sequence[Program]
) -> Any:
    chain, dtype, cpu = Chain.of(problem.params), problem.dtype, torch.device("cpu")
    widths = [chain.steps[index].width for index in chain.outputs]
    unused = dict.fromkeys(TENSORS[len(chain.indices("input")) + len(widths) :], 0)
    sizes = [round_up(COUNTERS + 64 * len(program.turns) + program.size, 4096) for program in programs]
    calls = [
        SIGNATURE.bind(
            kernel,
            **unused,
            code=own.code,
            turns=own.turns,
            turn_count=len(own.turns),
            size=size,
            indices=indices,
        )
        for own, size in zip(programs, sizes, strict=True)
    ]

    @functools.lru_cache(maxsize=64)
    def launch(rows: int, threads: int) -> tuple[Callable[..., None], int, tuple[int, ...]]:
        """The call, its bytes of scratch, and its arguments after that."""
        panels, team = _sharing(rows, threads, cut, lanes)
        size = sizes[0] * threads if team == 1 else sizes[1] * panels
        return calls[team > 1], size, (rows, threads, panels, team)

    def run(empty: Empty, packed: Tensor, *inputs: Tensor) -> tuple[Tensor, ...]:
        leading = inputs[0].shape[:-1]
        outputs = tuple([empty((*leading, width), dtype=dtype, device=cpu) for width in widths])
        call, size, others = launch(leading.numel(), torch.get_num_threads())
        call(*map(read_address, inputs + outputs), packed.data_ptr(), scratch(size), *others)
        return outputs

    return run


class _Rounding(Panels):
    """An int8 step rounds each piece of each row by a scale of its own, and is otherwise as in SpMM."""

    def rounding(self, problem: Problem, config: Config) -> Hashable:
        widths = [mask.shape[1] for mask in _shrunk(problem).masks.values()]
        return *(KINDS[int(kind)].precision for kind in config["kinds"]), *map(_cut(config).size, widths)

    def tolerance(self, problem: Problem) -> float:
        """A value that float32 and float64 round to different levels moves all that follows in its row."""
        return max(problem.tolerance, _ROUNDED_TOLERANCE)

    def row_tolerance(self, problem: Problem) -> float:
        return problem.tolerance

    def reference(self, problem: Problem, config: Config, operands: Operands) -> tuple[Tensor, ...]:
        small, (values, *inputs) = _shrunk(problem), (t.double() for t in operands)
        stored, kinds = small.stored(values), _chosen(small, config)

        def linear(index: int, x: Tensor) -> Tensor:
            mask, (weight, bias) = small.masks[index], stored[index]
            assert weight is not None
            if kinds[index].precision == "int8":
                levels, scales, _ = round_weights(weight, mask.indptr)
                weight = torch.from_numpy(levels * np.repeat(scales.astype(np.float64), mask.row_lengths()))
                x = x * torch.from_numpy(read_channels(mask))
                x = torch.cat([rounded_rows(piece) for piece in x.split(_cut(config).size(x.shape[1]), 1)], 1)
            elif kinds[index].precision:
                weight, x = (t.float().bfloat16().double() for t in (weight, x))
            return torch.nn.functional.linear(x, matrix(mask, weight), bias)

        found = evaluate(small.chain, stored, inputs, linear)
        return tuple(found[index] for index in small.chain.outputs)


class PanelsBfloat16(_Rounding):
    name = "panels_bfloat16"
    precision = "bfloat16"
    layout_version = 3


class PanelsInt8(_Rounding):
    name = "panels_int8"
    precision = "int8"
    layout_version = 3


FAMILIES = [Panels(), PanelsBfloat16(), PanelsInt8()]
