"""What the families on the panel kernel share: how a chain is cut, what that costs, and the call."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.backends.cpu.formula import Size, choose, least
from sparta_tune.masks import Mask
from sparta_tune.ops import Problem
from sparta_tune.ops.chain import Chain

from ..batched import dtype_name, round_up
from ..product.int8 import rounded_operands
from ..product.kinds import KINDS, Kind, cycles, tile_cycles
from ..signature import Call
from .lowering import Cut, Layout, Lowering
from .panels_kernel import COUNTERS, SIGNATURE, TENSORS, build
from .program import alone, in_stages

_STEP_CYCLES = {"input": 3, "linear": 3, "add": 1, "mul": 1, "affine": 1, "relu": 1}
"""For one vector of one channel. Other steps take 6."""
Launcher = Callable[[Size, Size], tuple[Call, Size, dict[str, Size]]]
"""From rows and threads to the call, its bytes of scratch, and its sizes."""


def panel_shapes(rows: int, device: Cpu, most: int = 4) -> Iterator[tuple[int, int]]:
    """The vectors of rows in a panel, and the parts of each value, by which threads can share one."""
    needed = -(-rows // device.lanes)
    tallest = min(most, 1 << (needed - 1).bit_length())
    team = device.threads // -(-needed // tallest)
    yield from [(tallest, 1)] if team < 2 else [(tallest, team), (tallest, 2 * team)]
    yield from [(tallest // 2, 1)] * (team > 1 and needed >= device.threads)


def _sharing(rows: Size, threads: Size, cut: Cut, lanes: int) -> tuple[Size, Size]:
    """The number of panels, and of threads that share one."""
    vectors = -(-rows // lanes)
    panels = -(-vectors // cut.vectors)
    shares = (2 * panels <= threads) & ((cut.parts > 1) | (vectors < threads))
    apart = least(vectors, round_up(panels, threads))
    return choose(shares, panels, apart), choose(shares, threads // panels, 1)


@dataclass(frozen=True)
class Tiling:
    """A chain with a mask and a kind for each linear step."""

    chain: Chain
    masks: dict[int, Mask]
    kinds: dict[int, Kind]
    cut: Cut
    device: Cpu
    is_lone: bool = False
    """Whether it is a layer by itself, whose bias is a third tensor."""

    def work(self, rows: int) -> Work:
        cut, device = self.cut, self.device
        panels, team = _sharing(rows, device.threads, cut, device.lanes)
        vectors, products = -(-rows // device.lanes), 0.0
        for index, mask in self.masks.items():
            own = self.kinds[index], mask, cut.vectors, cut.members_of(self.kinds[index], device)
            products += cycles(*own, device) + tile_cycles(*own, cut.depth_of(own[0], mask.shape[1]), device)
        others = sum(step.width * _STEP_CYCLES.get(step.kind, 6) for step in self.chain.steps)
        kept = max(1, sum(mask.nnz for mask in self.masks.values()))
        flops = 2 * kept * vectors * device.lanes
        # A short panel loads as many weights as a full one.
        spent = products * (vectors + panels) / (cut.vectors + 1) + others * vectors
        return Work(
            flops=flops,
            bytes=kept * (1 + panels) / 2,
            fill=rows / (vectors * device.lanes),
            imbalance=round_up(panels * team, device.threads) / (panels * team),
            efficiency=flops / (4 * device.lanes * spent),
        )

    def source(self, problem: Problem) -> Source:
        kinds = set(self.kinds.values())
        products = sorted(f"{KINDS.index(kind)}:{self.cut.members_of(kind, self.device)}" for kind in kinds)
        isa = self.device.isa
        isa = isa.using(
            *(name for k in kinds for name in k.instructions(self.cut.members_of(k, self.device), isa))
        )
        shape = {"vectors": self.cut.vectors, "products": " ".join(products), "is_lone": self.is_lone}
        return tir_source(build, isa=isa, dtype=dtype_name(problem), **shape)  # type: ignore[arg-type]

    def lay_out(self, kernel: Any) -> tuple[Layout, Launcher]:
        """The launcher does not hold on to the layout, which only packing needs."""
        layout = Layout(self.chain, self.masks, self.kinds, self.cut, self.device)
        cut, lanes, added = self.cut, self.device.lanes, 2 * self.is_lone
        calls = []
        for program in (
            alone(Lowering(layout, True, added).jobs),
            in_stages(Lowering(layout, False, added).jobs, max(2, cut.parts)),
        ):
            size = round_up(COUNTERS + 64 * len(program.turns) + program.size, 4096)
            own = {"code": program.code, "turns": program.turns, "indices": layout.indices}
            own |= dict.fromkeys(TENSORS, 0) | {"turn_count": len(program.turns), "size": size}  # type: ignore[arg-type]
            calls.append((SIGNATURE.bind(kernel, **own), size))

        (solo, solo_size), (shared, shared_size) = calls

        def launcher(rows: Size, threads: Size) -> tuple[Call, Size, dict[str, Size]]:
            panels, team = _sharing(rows, threads, cut, lanes)
            sizes = {"rows": rows, "threads": threads, "panels": panels, "team": team}
            return (
                solo.unless(team > 1, shared),
                choose(team > 1, shared_size * panels, solo_size * threads),
                sizes,
            )

        return layout, launcher


def rounded(
    kind: Kind, mask: Mask, cut: Cut, values: torch.Tensor, x: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """What a product of this kind takes its operands for, in float64."""
    if kind.precision == "int8":
        return rounded_operands(mask, values, x, cut.size(x.shape[1]))
    return tuple(t.float().bfloat16().double() if kind.precision else t.double() for t in (values, x))
