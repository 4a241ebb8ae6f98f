"""The direct convolution kernel. `direct.py` describes its layout."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..spmm.slices_kernel import Multiply, Tile, Weight, accumulate, clear
from ..tir.builder import (
    ROLLED_IR,
    Arguments,
    Array,
    Expr,
    Function,
    T,
    ceildiv,
    function,
    integer,
    let,
    loop,
    registers,
    vectorize,
    when,
    workers,
)
from ..tir.products import split
from ..tir.stealing import STEALING_IR, Queues
from . import planes_kernel
from .direct import SIGNATURE
from .planes_kernel import Planes, Region

Stage = Callable[[Region, Planes], None]
Unstage = Callable[[Region, Planes, Expr, Array, Expr], None]
Accumulate = Callable[[Weight, Expr, Array, Expr, Array, Expr], list[str]]


def _bands(given: Arguments) -> tuple[Expr, Expr]:
    """In one image: how many there are side by side, and in all."""
    strips = let(ceildiv(given.out_width, given.band_columns), "strips")
    return strips, let(ceildiv(given.out_height, given.band_rows) * strips, "bands")


def tasks(given: Arguments) -> Expr:
    return given.rows * _bands(given)[1] * given.chunks


def share_out(given: Arguments, count: Expr) -> Queues:
    size, threads = given.worker_size, given.threads
    queues = Queues(given.scratch + (size - Queues.FLOATS) * 4, size * 4, threads)
    queues.fill(lambda worker: T.truncdiv(count * worker, threads))
    return queues


def llvm(lanes: int) -> str:
    return STEALING_IR + ROLLED_IR + planes_kernel.masked_ir(lanes)


def convolve(
    given: Arguments,
    tile: Tile,
    worker: Expr,
    queues: Queues,
    steps: tuple[Stage, Accumulate, Unstage],
    stride_w: Expr,
    last: tuple[Expr, Expr],
) -> list[str]:
    """One worker's part. `last` is 1 for an input, and an output, that is channels last, and else 0."""
    height, width, out_height, out_width = given.height, given.width, given.out_height, given.out_width
    band_rows, band_columns, pitch, plane = given.band_rows, given.band_columns, given.pitch, given.plane
    ins, outs, depth, chunks, phases = given.ins, given.outs, given.depth, given.chunks, given.phases
    (stage, add_products, unstage), sums_step, array = steps, given.sums_step, Function.array
    x, y, corners = *given.arrays("x y", "float32"), *given.arrays("corners")
    weight, (strips, bands) = Weight.of(given, unit=1), _bands(given)
    own = let(given.scratch + worker * given.worker_size * 4, "own")
    sums = array(own + given.panel_size * 4, "float32", "sums")
    tiles, area = let(ceildiv(ins, depth), "tiles"), let(out_height * out_width, "area")
    in_step, out_step = (
        let(is_last + (1 - is_last) * a) for is_last, a in zip(last, (height * width, area), strict=True)
    )
    held = registers(1, "held", "int64")
    held[0] = integer(-1)

    def clear_row(row: Any) -> None:
        with loop(T.truncdiv(sums_step, tile.height)) as i:
            clear(tile, sums, row * sums_step + i * tile.height)

    clear_row(given.zero_row)
    with queues.tasks(worker) as task:
        band, chunk = split(task, chunks)
        image, within = split(band, bands)
        top = let(T.truncdiv(within, strips) * band_rows, "top")
        left = let(T.truncmod(within, strips) * band_columns, "left")
        columns = let(T.min(band_columns, out_width - left), "columns")
        size = let((T.min(band_rows, out_height - top) - 1) * pitch + columns, "size")
        whole = let(T.truncdiv(size - 1, tile.height) * tile.height, "whole")
        reach = let(whole + tile.vectors_read(size - whole) * tile.lanes + given.halo, "reach")
        weight.each_dead_row(chunk, clear_row)
        with loop(tiles, name="tile") as t:
            # Planes that serve one chunk are never read again, so their tiles share one place.
            first_channel = let(t * depth, "first_channel")
            place = let(own + T.Select(chunks == 1, integer(0), first_channel) * phases * plane * 4)
            with when(held[0] != band), loop(phases, name="phase") as phase:
                start = let(image * ins * height * width + first_channel * in_step, "start")
                down = let(top * given.stride_h + corners[2 * phase], "down")
                across = let(left * stride_w + corners[2 * phase + 1], "across")
                count = let(T.min(depth, ins - first_channel), "count")
                planes = array(place + phase * depth * plane * 4, "float32", "planes")
                stage(
                    Region(x, start, height, width, ins, down, across, count),
                    Planes(planes, plane, pitch, reach),
                )
            with loop(ceildiv(size, tile.height), name="part") as part:
                at = let(part * tile.height, "at")
                panel = array(place + at * 4, "float32", "panel")
                part_sums = array(own + (given.panel_size + at) * 4, "float32", "partial")
                tall = let(T.min(size - at, tile.height), "tall")
                blocks = add_products(weight, chunk * tiles + t, panel, tall, part_sums, sums_step)
        held[0] = band
        first = let(weight.bounds[chunk], "first")
        count = let(weight.bounds[chunk + 1] - first, "count")
        start = let(image * outs * area + first * out_step, "start")
        unstage(
            Region(y, start, out_height, out_width, outs, top, left, count),
            Planes(sums, sums_step, pitch, size),
            columns,
            array(given.bias + first * 4, "float32", "bias"),
            let(T.Select(given.bias != 0, count, integer(0)), "biases"),
        )
    return blocks


def scheduled(f: Function, blocks: list[str], lanes: int) -> Any:
    schedule = f.schedule()
    for name in blocks:
        vectorize(schedule, name, lanes, unrolled=1)
    return schedule


def build(tile: Tile, multiply: Multiply, stride_w: int, channels_last: bool) -> Any:
    stage = planes_kernel.stage_interleaved if channels_last else planes_kernel.stage_planar
    unstage = planes_kernel.unstage_interleaved if channels_last else planes_kernel.unstage_planar
    with function() as f:
        given = f.arguments(SIGNATURE)
        queues, last = share_out(given, tasks(given)), integer(int(channels_last))
        steps = (
            partial(stage, tile.lanes, stride_h=given.stride_h, stride_w=stride_w),
            partial(accumulate, tile, multiply=multiply),
            partial(unstage, tile.lanes),
        )
        with workers(given.threads, llvm=llvm(tile.lanes)) as worker:
            blocks = convolve(given, tile, worker, queues, steps, stride_w, (last, last))
    return scheduled(f, blocks, tile.lanes)
