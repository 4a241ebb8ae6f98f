"""Direct sparse convolution, with no im2col buffer: each kept weight multiplies a shifted run of its input.

`planes.py` lays out the input. The weight is sliced as a linear layer's is (`../product`), with a
column for each input channel and tap, and tiles of `depth` channels. `unstructured` is for scattered weights,
and `block` for output channels that keep the same ones, as after pruning whole channels or filters.
"""

from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends import Source, Work
from sparta_tune.backends.cpu import Cpu, scratch, tir_source
from sparta_tune.families import Config, Empty, Family, Plan
from sparta_tune.ops import Problem
from sparta_tune.ops.conv import Window
from sparta_tune.torch_internals import read_address

from ..batched import DTYPES, whole_pages
from ..product import blocks, slices
from ..product.kinds import Product
from ..tir.stealing import QUEUE_FLOATS
from . import planes
from .direct_kernel import SIGNATURE, build, kind_of

_MOST_COLUMNS = 0xFFFF
"""In one tile: they are numbered in 16 bits."""
_MOST_SCRATCH = 1 << 26
"""Floats for one thread."""
_LARGEST_SIDE = 1 << 30


def _bands(problem: Problem, config: Config, device: Cpu) -> planes.Bands:
    return planes.cut(problem, config["band"], device.lanes, config["vectors"] * device.lanes)


def _chunks(problem: Problem, config: Config, cut: planes.Bands, device: Cpu) -> int:
    outs = problem.mask.shape[0]
    count, tasks = -(-outs // config["chunk"]), problem.rows * cut.count
    if tasks * count % device.threads and tasks * count < 6 * device.threads:
        count = -(-count // device.threads) * device.threads
    return min(count, -(-outs // 16))


def serves(problem: Problem) -> bool:
    window, mask = Window.of(problem), problem.mask
    fits = window.taps <= _MOST_COLUMNS and mask.nnz <= slices.MOST_ENTRIES and 0 not in mask.shape
    return fits and problem.dtype in DTYPES and window.groups == 1


def layouts(problem: Problem, knobs: Config, device: Cpu) -> dict[Hashable, Config]:
    """The configs with this tile and band, by what they lay out."""
    window, cut = Window.of(problem), _bands(problem, knobs, device)
    found: dict[Hashable, Config] = {}
    outs, ins = problem.mask.shape[0], problem.mask.shape[1] // window.taps
    if ins * len(cut.corners) * cut.plane > _MOST_SCRATCH:
        return {}
    # The lines of one channel that one register tile reads.
    touched = len(cut.corners) * min(
        cut.plane, window.down.taps * (knobs["vectors"] * device.lanes + 16) - 16
    )
    for times_l1 in (8, 2, 0.75):
        depth = min(
            max(16, int(device.l1 * times_l1) // (4 * touched) // 16 * 16), ins, _MOST_COLUMNS // window.taps
        )
        for chunk in (2048, 512, 128):
            config = knobs | {"chunk": chunk, "depth": depth}
            chunks = _chunks(problem, config, cut, device)
            if 4 * cut.sums * min(chunk, outs / chunks) <= device.l2 or chunk == 128:
                found[cut.rows, cut.columns, depth, chunks] = config
    return found


def require_small(height: int, width: int) -> None:
    if height * width > _LARGEST_SIDE:
        raise ValueError(f"an image of {height}x{width} is over the limit of {_LARGEST_SIDE} pixels")


def lay_out(
    problem: Problem, config: Config, device: Cpu, shared: bool
) -> tuple[dict[str, Any], Callable[[Tensor], Tensor]]:
    """The arguments that are the same in every call, and the function that packs the weight."""
    window, mask, cut = Window.of(problem), problem.mask, _bands(problem, config, device)
    outs, ins, depth = mask.shape[0], mask.shape[1] // window.taps, config["depth"]
    bounds = slices.chunk_bounds(mask, _chunks(problem, config, cut, device), 16)
    product = Product.of(kind_of(shared), config["members"], mask, bounds, depth * window.taps, 1)
    sliced = product.sliced
    # Within a tile, the planes go by phase and then by channel.
    places = (cut.phases * depth + np.arange(depth)[:, None]) * cut.plane + cut.shifts
    chunks, tiles, phases = len(bounds) - 1, -(-ins // depth), len(cut.corners)
    panel_size = (1 if chunks == 1 else tiles) * phases * depth * cut.plane + 16
    worker_size = whole_pages(panel_size + cut.sums * (int(np.diff(bounds).max()) + 17) + QUEUE_FLOATS)
    fixed = {
        "bounds": bounds,
        "lists": sliced.lists,
        "starts": sliced.starts,
        "targets": product.targets,
        "dead_lists": product.dead_lists,
        "dead": product.dead,
        "offsets": places.astype(np.int32).ravel()[sliced.offsets],
        "corners": cut.corners,
        "phases": phases,
        "stride_h": window.down.stride,
        "band_rows": cut.rows,
        "band_columns": cut.columns,
        "pitch": cut.pitch,
        "halo": cut.halo,
        "plane": cut.plane,
        "sums_step": cut.sums,
        "ins": ins,
        "outs": outs,
        "depth": depth,
        "chunks": chunks,
        "panel_size": panel_size,
        "worker_size": worker_size,
    }
    return fixed, slices.packer(sliced.slots, sliced.size)


class Direct(Family[Cpu]):
    op = "conv2d"
    layout_version = 2

    def __init__(self, name: str, shared: bool) -> None:
        self.name, self._shared = name, shared

    def configs(self, problem: Problem, device: Cpu) -> Iterable[Config]:
        found: dict[Hashable, Config] = {}
        for tile in self._tiles(problem, device) if serves(problem) else []:
            for band in (1024, 512, 256, 128, 64):
                found |= layouts(problem, tile | {"band": band}, device)
        return list(found.values())

    def _tiles(self, problem: Problem, device: Cpu) -> list[Config]:
        if not self._shared:
            return [{"vectors": 4, "members": 2}]
        tile: Config = {"vectors": 4 if device.registers >= 32 else 2, "members": 4}
        padding, _ = blocks.least_padding(problem.mask, tile["members"], 1)
        return [tile] if blocks.is_worth_trying(problem.mask, padding) else []

    def work(self, problem: Problem, config: Config, device: Cpu) -> Work:
        window, mask, cut = Window.of(problem), problem.mask, _bands(problem, config, device)
        outs, ins = mask.shape[0], mask.shape[1] // window.taps
        chunks, tiles = _chunks(problem, config, cut, device), -(-ins // config["depth"])
        shared = config["members"] if self._shared else 1
        products = max(1, mask.nnz * (blocks.least_padding(mask, shared, 1)[0] if self._shared else 1))
        tasks, vectors = problem.rows * cut.count * chunks, problem.rows * cut.vectors
        staged = ins * len(cut.corners) * cut.plane

        # Cycles. A load that is not aligned counts twice, and so does one that misses L1.
        touched = 4 * config["depth"] * len(cut.corners) * config["vectors"] * device.lanes * window.down.taps
        loads = (1.5 if cut.halo else 1) + 0.7 * max(0.0, 1 - 0.8 * device.l1 / touched)
        multiply = products * max(0.5, 0.75 * loads / shared)
        sums = min(outs * tiles, products) * 4 + outs * (8 if problem["channels_last"] else 3)
        copies = problem.rows * cut.count * min(chunks, max(1, device.threads * chunks / tasks))
        staging = copies * staged / device.lanes * (6 if problem["channels_last"] else 3)
        cycles = (multiply + sums) * vectors + staging + 30 * tasks * tiles

        resident = 4 * (cut.sums * outs / chunks + (staged if chunks > 1 else staged / tiles))
        spilled = max(0.0, 1 - 0.6 * device.l2 / resident) * resident * tasks
        weights = 8 * products * (1 if 8 * products < device.l2 / 2 else tasks / chunks / 2 + 1)
        flops = 2 * products * vectors * device.lanes
        return Work(
            flops=flops,
            bytes=2 * vectors * device.lanes * (ins + outs) + weights + spilled,
            fill=mask.nnz / products,
            imbalance=-(-tasks // device.threads) * device.threads / tasks,
            efficiency=flops / (4 * device.lanes * cycles),
        )

    def source(self, problem: Problem, config: Config, device: Cpu) -> Source:
        tile = {knob: config[knob] for knob in ("vectors", "members")}
        layout = {"stride": problem["stride_w"], "channels_last": problem["channels_last"]}
        return tir_source(build, isa=device.isa.using(), shared=self._shared, **tile, **layout)

    def plan(self, problem: Problem, config: Config, device: Cpu, kernel: Any) -> Plan:
        fixed, pack = lay_out(problem, config, device, self._shared)
        call, window = SIGNATURE.bind(kernel, **fixed), Window.of(problem)
        outs, worker_size = fixed["outs"], fixed["worker_size"]
        last, pointwise, cpu = problem["channels_last"], planes.is_pointwise(window), torch.device("cpu")

        def run(empty: Empty, packed: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
            if x.dtype is not torch.float32:
                return run(empty, packed, x.float(), None if bias is None else bias.float()).to(x.dtype)
            rows, height, width = x.shape[:3] if last else (x.shape[0], *x.shape[2:])
            require_small(height, width)
            image = window.down.outputs(height), window.across.outputs(width)
            y = empty((rows, *image, outs) if last else (rows, outs, *image), dtype=x.dtype, device=cpu)
            if pointwise:
                height, width = image = 1, height * width
            threads = torch.get_num_threads()
            call(
                x=x.data_ptr(),
                y=y.data_ptr(),
                bias=0 if bias is None else read_address(bias),
                scratch=scratch(4 * worker_size * threads),
                rows=rows,
                threads=threads,
                height=height,
                width=width,
                out_height=image[0],
                out_width=image[1],
                values=packed.data_ptr(),
            )
            return y

        return Plan(run, pack)


FAMILIES = [Direct("unstructured", shared=False), Direct("block", shared=True)]
