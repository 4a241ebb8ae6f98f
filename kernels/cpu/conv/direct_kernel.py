"""The direct convolution kernel. `direct.py` describes its layout."""

from typing import Any

from ..spmm.slices_kernel import Multiply, Tile, Weight, accumulate, clear
from ..tir.builder import (
    ROLLED_IR,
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
from ..tir.stealing import STEALING_IR, Queues
from . import planes_kernel
from .direct import SIGNATURE


def build(tile: Tile, multiply: Multiply, stride_w: int, channels_last: bool) -> Any:
    stage = planes_kernel.stage_interleaved if channels_last else planes_kernel.stage_planar
    unstage = planes_kernel.unstage_interleaved if channels_last else planes_kernel.unstage_planar
    with function() as f:
        given = f.arguments(SIGNATURE)
        bias, scratch, rows, threads = given.bias, given.scratch, given.rows, given.threads
        height, width, out_height, out_width = given.height, given.width, given.out_height, given.out_width
        band_rows, band_columns, pitch, plane = given.band_rows, given.band_columns, given.pitch, given.plane
        ins, outs, depth, chunks, phases = given.ins, given.outs, given.depth, given.chunks, given.phases
        sums_step, panel_size, worker_size = given.sums_step, given.panel_size, given.worker_size
        strips = let(ceildiv(out_width, band_columns), "strips")
        bands = let(ceildiv(out_height, band_rows) * strips, "bands")
        queues = Queues(scratch + (worker_size - Queues.FLOATS) * 4, worker_size * 4, threads)
        queues.fill(lambda worker: T.truncdiv(rows * bands * chunks * worker, threads))
        with workers(threads, llvm=STEALING_IR + ROLLED_IR + planes_kernel.masked_ir(tile.lanes)) as worker:
            x, y, corners = *given.arrays("x y", "float32"), *given.arrays("corners")
            weight = Weight.of(given, unit=1)
            own = let(scratch + worker * worker_size * 4, "own")
            sums = f.array(own + panel_size * 4, "float32", "sums")
            tiles = let(ceildiv(ins, depth), "tiles")
            held = registers(1, "held", "int64")
            held[0] = integer(-1)

            def clear_row(row: Any) -> None:
                with loop(T.truncdiv(sums_step, tile.height)) as i:
                    clear(tile, sums, row * sums_step + i * tile.height)

            clear_row(given.zero_row)
            with queues.tasks(worker) as task:
                band, chunk = let(T.truncdiv(task, chunks), "band"), let(T.truncmod(task, chunks), "chunk")
                image, within = let(T.truncdiv(band, bands), "image"), let(T.truncmod(band, bands), "within")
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
                        start = first_channel if channels_last else first_channel * height * width
                        region = planes_kernel.Region(
                            x,
                            let(image * ins * height * width + start, "start"),
                            height,
                            width,
                            ins,
                            let(top * given.stride_h + corners[2 * phase], "down"),
                            let(left * stride_w + corners[2 * phase + 1], "across"),
                            let(T.min(depth, ins - first_channel), "count"),
                        )
                        planes = f.array(place + phase * depth * plane * 4, "float32", "planes")
                        stage(
                            tile.lanes,
                            region,
                            planes_kernel.Planes(planes, plane, pitch, reach),
                            given.stride_h,
                            stride_w,
                        )
                    with loop(ceildiv(size, tile.height), name="part") as part:
                        at = let(part * tile.height, "at")
                        panel = f.array(place + at * 4, "float32", "panel")
                        partial = f.array(own + (panel_size + at) * 4, "float32", "partial")
                        tall = let(T.min(size - at, tile.height), "tall")
                        slices = chunk * tiles + t
                        blocks = accumulate(tile, weight, slices, panel, tall, partial, sums_step, multiply)
                held[0] = band
                first = let(weight.bounds[chunk], "first")
                count = let(weight.bounds[chunk + 1] - first, "count")
                area = let(out_height * out_width, "area")
                start = let(image * outs * area + (first if channels_last else first * area), "start")
                unstage(
                    tile.lanes,
                    planes_kernel.Region(y, start, out_height, out_width, outs, top, left, count),
                    planes_kernel.Planes(sums, sums_step, pitch, size),
                    columns,
                    f.array(bias + first * 4, "float32", "bias"),
                    let(T.Select(bias != 0, count, integer(0)), "biases"),
                )

    schedule = f.schedule()
    for name in blocks:
        vectorize(schedule, name, tile.lanes, unrolled=1)
    return schedule
