"""A chain of convolutions, each on the kernel of `direct.py`, with the rest of its stage done as it writes.

Batch norms are folded into the weights. The images between the stages are planar, and have only the channels
that `propagation.py` leaves. `passes.py` takes `images` of a batch at a time through all the stages.
"""

import functools
import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, tir_source
from sparta_tune.families import Config, Family, Plan
from sparta_tune.ops import Problem
from sparta_tune.ops.conv import Window
from sparta_tune.ops.conv_chain import Stages, convolutions, parts

from ..product import blocks
from ..signature import Call
from . import direct, propagation
from .chain_kernel import POOLING, SIGNATURE, VECTORS, build
from .passes import Pass, Run
from .planes import is_pointwise

CLAMPS = {"": (-math.inf, math.inf), "relu": (0.0, math.inf), "relu6": (0.0, 6.0)}
"""The activations that are arguments. Each other one is compiled in."""


class _Step(NamedTuple):
    """A stage's narrowed convolution, and its config in `direct.py`."""

    conv: Problem
    layout: Config
    work: Work


def _members(device: Cpu) -> int:
    """Output channels in a register tile."""
    return device.registers // 8


def _smooth(stages: Stages) -> list[str]:
    return sorted({stage.activation for stage in stages.stages} - CLAMPS.keys())


@functools.lru_cache(maxsize=2)
def _narrowed(problem: Problem) -> list[propagation.Narrowed]:
    return propagation.narrow(Stages.of(problem).stages, [conv.mask for conv in convolutions(problem)])


@functools.lru_cache(maxsize=32)
def _steps(problem: Problem, band: int, rows: int, device: Cpu) -> list[_Step | None]:
    convs = zip(convolutions(problem), _narrowed(problem), strict=True)
    return [_fastest(replace(conv, mask=own.mask, rows=rows), band, device) for conv, own in convs]


def _fastest(conv: Problem, band: int, device: Cpu) -> _Step | None:
    """By the estimates. A window's bands are larger, since each copies a border."""
    knobs = {
        "vectors": VECTORS,
        "members": _members(device),
        "band": band if Window.of(conv).taps == 1 else 4 * band,
    }
    tiles = [knobs | {"shared": False}]
    padding, _ = blocks.least_padding(conv.mask, _members(device), 1)
    if blocks.is_worth_trying(conv.mask, padding):
        tiles.append(knobs | {"shared": True})
    steps = [
        _Step(conv, layout, direct.Direct("", layout["shared"]).work(conv, layout, device))
        for tile in tiles
        for layout in direct.layouts(conv, tile, device).values()
    ]
    return min(steps, key=lambda step: device.estimate(step.work, conv.dtype), default=None)


def _chosen(problem: Problem, config: Config, device: Cpu) -> list[_Step]:
    """A step for each stage, or none at all where a stage has no layout."""
    steps = _steps(problem, config["band"], min(problem.rows, config["images"]), device)
    return list(filter(None, steps)) if all(steps) else []


class DirectChain(Family[Cpu]):
    name = "direct"
    op = "conv_chain"
    layout_version = 3

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        if not all(map(direct.serves, convolutions(problem))):
            return []
        counts = sorted({min(problem.bucket, device.threads), min(problem.bucket, 4 * device.threads)})
        configs = ({"band": band, "images": images} for images in counts for band in (256, 128, 64))
        return [config for config in configs if _chosen(problem, config, device)]

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        works, turns = (
            [step.work for step in _chosen(problem, config, device)],
            -(-problem.rows // config["images"]),
        )
        flops = sum(work.flops for work in works)
        return Work(
            flops=turns * flops,
            bytes=turns * sum(work.bytes for work in works),
            imbalance=sum(work.flops * work.imbalance for work in works) / flops,
            efficiency=flops / sum(work.flops / work.efficiency for work in works),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        stages = Stages.of(problem)
        windows = [window for stage in stages.stages for window in (stage.window, stage.pool) if window]
        strides = sorted({1, 2, *(window.across.stride for window in windows)})
        return tir_source(
            build,
            isa=device.isa.using(),
            members=_members(device),
            strides=" ".join(map(str, strides)),
            smooth=" ".join(_smooth(stages)),
            last_in=stages.last_in,
            last_out=stages.last_out,
        )

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        chain, convs, narrowed = Stages.of(problem), convolutions(problem), _narrowed(problem)
        stages, smooth = chain.stages, _smooth(chain)
        packers: list[Callable[[Tensor], Tensor]] = []
        passes, worker_size = [], 0
        for stage, (conv, layout, _) in zip(stages, _chosen(problem, config, device), strict=True):
            fixed, packer = direct.lay_out(conv, layout, device, layout["shared"])
            fixed |= {
                "stride_w": stage.window.across.stride,
                "shared": layout["shared"],
                "last_in": chain.last_in and stage is stages[0],
                "last_out": chain.last_out and stage is stages[-1] and not stage.pool,
                "activation": smooth.index(stage.activation) if stage.activation in smooth else -1,
            }
            own = len(packers), fixed["outs"], CLAMPS.get(stage.activation, CLAMPS[""])
            passes.append(Pass(_bind(kernel, fixed), stage.window, is_pointwise(stage.window), *own))
            if stage.pool:
                passes.append(Pass(_bind(kernel, fixed | _pooling(stage.pool)), stage.pool, False, *own))
            packers.append(packer)
            worker_size = max(worker_size, fixed["worker_size"])

        def pack(values: Tensor) -> tuple[Tensor, ...]:
            own = list(parts(convs, values.float()))
            found = propagation.narrow_values(stages, [conv.mask for conv in convs], narrowed, own)
            return tuple(
                t for put, (kept, bias) in zip(packers, found, strict=True) for t in (put(kept), bias)
            )

        return Plan(Run(chain, passes, 4 * worker_size, config["images"]), pack, records=True)


def _pooling(window: Window) -> dict[str, int]:
    own = {name: int(value) for name, value in window.params(0, 0, False) if name in POOLING.split()}
    return own | {"pools": 1, "stride_h": window.down.stride, "stride_w": window.across.stride}


def _bind(kernel: Any, fixed: dict[str, Any]) -> Call:
    return SIGNATURE.bind(kernel, **dict.fromkeys(POOLING.split(), 0) | fixed)


FAMILIES = [DirectChain()]
