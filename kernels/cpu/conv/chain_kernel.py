"""The kernel of `chain.py`. It serves every stage of a chain, so what differs between them is an argument."""

import math
from collections.abc import Callable
from typing import Any

from sparta_tune.backends.cpu import InstructionSet

from ..signature import Signature
from ..tir.activations import ACTIVATIONS
from ..tir.builder import (
    Arguments,
    Array,
    Expr,
    T,
    broadcast,
    ceildiv,
    function,
    let,
    loop,
    registers,
    tirx,
    when,
    workers,
)
from ..tir.simd import hold, larger
from ..tir.stealing import Queues
from . import direct_kernel, planes_kernel
from .planes_kernel import Planes, Region

VECTORS = 4
POOLING = "pools taps_h taps_w padding_h padding_w dilation_h dilation_w"

SIGNATURE = Signature(
    *direct_kernel.ARGUMENTS,
    "residual stride_w shared last_in last_out activation floor:real ceiling:real",
    POOLING,
)
"""A call convolves, or else it `pools` and takes only the window, the sizes and the scratch."""


def _pool(given: Arguments, lanes: int, stride: int, worker: Expr, queues: Queues) -> None:
    """A task is one channel of one image. As in torch, a NaN in the window is the result."""
    x, y = given.arrays("x y", "float32")
    area, largest = let(given.height * given.width, "area"), registers(lanes, "largest")
    with (
        queues.tasks(worker) as plane,
        loop(given.out_height, name="row") as row,
        loop(ceildiv(given.out_width, lanes), name="vector") as v,
    ):
        largest.store(0, broadcast(-math.inf, lanes))
        with loop(given.taps_w, name="tap") as j:
            across = let(v * lanes * stride + j * given.dilation_w - given.padding_w, "across")
            columns = tirx.Ramp(across.astype("int32"), T.int32(stride), lanes).astype(f"uint32x{lanes}")
            inside = columns < broadcast(given.width.astype("uint32"), lanes)
            with loop(given.taps_h, name="tap") as i:
                down = let(row * given.stride_h + i * given.dilation_h - given.padding_h, "down")
                with when(T.And(down >= 0, down < given.height)):
                    start = let(plane * area + down * given.width, "start")
                    found = planes_kernel.strided_load(x, start, across, given.width, lanes, stride, area)
                    so_far = hold(largest.load(0, lanes))
                    value = tirx.Select(inside, larger(so_far, found), so_far)
                    largest.store(0, tirx.Select(so_far >= broadcast(-math.inf, lanes), value, so_far))
        target = (plane * given.out_height + row) * given.out_width + v * lanes
        planes_kernel.masked_store(y, target, largest.load(0, lanes), given.out_width - v * lanes)


def build(isa: InstructionSet, members: int, strides: str, smooth: str, last_in: bool, last_out: bool) -> Any:
    tile, lanes, each_stride = (
        direct_kernel.Tile(isa, VECTORS, members),
        isa.lanes,
        list(map(int, strides.split())),
    )
    with function() as f:
        given = f.arguments(SIGNATURE)

        def stage(region: Region, planes: Planes) -> None:
            for stride in each_stride:
                with when(T.And(given.last_in == 0, given.stride_w == stride)):
                    planes_kernel.stage_planar(lanes, region, planes, given.stride_h, stride)
            if last_in:
                with when(given.last_in != 0):
                    planes_kernel.stage_interleaved(lanes, region, planes, given.stride_h, given.stride_w)

        def add_products(*arguments: Any) -> None:
            for shared in (False, True):
                with when(given.shared == int(shared)):
                    tile.multiply(given, shared, *arguments)

        def finish(value: Expr, read: Callable[[Array], Expr]) -> Expr:
            cell = registers(lanes, "value")
            cell.store(0, value)
            with when(given.residual != 0):
                cell.store(0, cell.load(0, lanes) + read(*given.arrays("residual", "float32")))
            for index, name in enumerate(smooth.split()):
                with when(given.activation == index):
                    cell.store(0, ACTIVATIONS[name](hold(cell.load(0, lanes))))
            value, ceiling = (
                larger(broadcast(given.floor, lanes), cell.load(0, lanes)),
                broadcast(given.ceiling, lanes),
            )
            return tirx.Select(ceiling < value, ceiling, value)

        def unstage(image: Region, sums: Planes, columns: Expr, bias: Array, limit: Expr) -> None:
            with when(given.last_out == 0):
                planes_kernel.unstage_planar(lanes, image, sums, columns, bias, limit, finish)
            if last_out:
                with when(given.last_out != 0):
                    planes_kernel.unstage_interleaved(lanes, image, sums, columns, bias, limit, finish)

        tasks = T.Select(given.pools != 0, given.rows * given.outs, direct_kernel.tasks(given))
        queues = direct_kernel.share_out(given, let(tasks, "tasks"))
        with workers(given.threads, llvm=tile.ir) as worker:
            for stride in each_stride:
                with when(T.And(given.pools != 0, given.stride_w == stride)):
                    _pool(given, lanes, stride, worker, queues)
            with when(given.pools == 0):
                steps, last = (stage, add_products, unstage), (given.last_in, given.last_out)
                direct_kernel.convolve(given, tile, worker, queues, steps, given.stride_w, last)
    return f.schedule()
