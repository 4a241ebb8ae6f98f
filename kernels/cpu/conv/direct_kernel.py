"""The direct convolution kernel. `direct.py` describes its layout."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from sparta_tune.backends.cpu import InstructionSet

from ..product import kernel
from ..product.formats import BLOCKS, SCATTERED
from ..product.forms import FLOATS
from ..product.kinds import Kind
from ..signature import Signature
from ..tir.builder import (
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
    when,
    workers,
)
from ..tir.products import split
from ..tir.simd import clear
from ..tir.stealing import QUEUE_FLOATS, STEALING_IR, Queues
from . import planes_kernel
from .planes_kernel import Planes, Region

ARGUMENTS = (
    "x y bias scratch rows threads height width out_height out_width values",
    "bounds:int32 lists:int32 starts:int32 targets:int32 offsets:int32 dead_lists:int32 dead:int32",
    "corners:int64 phases stride_h band_rows band_columns pitch halo plane",
    "sums_step ins outs depth chunks panel_size worker_size",
)
SIGNATURE = Signature(*ARGUMENTS)

Stage = Callable[[Region, Planes], None]
Unstage = Callable[[Region, Planes, Expr, Array, Expr], None]


def kind_of(shared: bool) -> Kind:
    return Kind(FLOATS, BLOCKS if shared else SCATTERED)


@dataclass(frozen=True)
class Tile:
    """The register tile: `members` output channels by `vectors` vectors of pixels."""

    isa: InstructionSet
    vectors: int
    members: int

    @property
    def height(self) -> int:
        return self.isa.lanes * self.vectors

    @property
    def ir(self) -> str:
        return STEALING_IR + kernel.product_ir(self.isa, [FLOATS]) + planes_kernel.masked_ir(self.isa.lanes)

    def multiply(
        self, given: Arguments, shared: bool, own: Expr, pixels: Expr, source: Array, sums: Array
    ) -> None:
        """Add the products of the slices in list `own` to the sums of so many pixels."""
        (lists, starts, targets), (values,) = (
            given.arrays("lists starts targets"),
            given.arrays("values", "float32"),
        )
        weight, to = (
            kernel.Sliced(values, starts, targets, given.offsets, True),
            kernel.Destination(sums, given.sums_step),
        )
        slices, used = (let(lists[own]), let(lists[own + 1])), let(ceildiv(pixels, self.isa.lanes), "used")
        for vectors in range(1, self.vectors + 1):
            with when(used == vectors):
                kernel.multiply(
                    self.isa, kind_of(shared), (self.members, vectors), weight, slices, source, to
                )


def _bands(given: Arguments) -> tuple[Expr, Expr]:
    """In one image: how many there are side by side, and in all."""
    strips = let(ceildiv(given.out_width, given.band_columns), "strips")
    return strips, let(ceildiv(given.out_height, given.band_rows) * strips, "bands")


def tasks(given: Arguments) -> Expr:
    return given.rows * _bands(given)[1] * given.chunks


def share_out(given: Arguments, count: Expr) -> Queues:
    size, threads = given.worker_size, given.threads
    queues = Queues(given.scratch + (size - QUEUE_FLOATS) * 4, size * 4, threads)
    queues.fill(lambda worker: T.truncdiv(count * worker, threads))
    return queues


def convolve(
    given: Arguments,
    tile: Tile,
    worker: Expr,
    queues: Queues,
    steps: tuple[Stage, Callable[[Expr, Expr, Array, Array], None], Unstage],
    stride_w: Expr,
    last: tuple[Expr, Expr],
) -> None:
    """One worker's part. `last` is 1 for an input, and an output, that is channels last, and else 0."""
    height, width, out_height, out_width = given.height, given.width, given.out_height, given.out_width
    band_rows, band_columns, pitch, plane = given.band_rows, given.band_columns, given.pitch, given.plane
    ins, outs, depth, chunks, phases = given.ins, given.outs, given.depth, given.chunks, given.phases
    (stage, add_products, unstage), sums_step, array = steps, given.sums_step, Function.array
    x, y, corners = *given.arrays("x y", "float32"), *given.arrays("corners")
    (bounds, dead_lists, dead), (strips, bands) = given.arrays("bounds dead_lists dead"), _bands(given)
    own = let(given.scratch + worker * given.worker_size * 4, "own")
    sums = array(own + given.panel_size * 4, "float32", "sums")
    tiles, area = let(ceildiv(ins, depth), "tiles"), let(out_height * out_width, "area")
    in_step, out_step = (
        let(is_last + (1 - is_last) * a) for is_last, a in zip(last, (height * width, area), strict=True)
    )
    held = registers(1, "held", "int64")
    held[0] = integer(-1)
    with queues.tasks(worker) as task:
        band, chunk = split(task, chunks)
        image, within = split(band, bands)
        top = let(T.truncdiv(within, strips) * band_rows, "top")
        left = let(T.truncmod(within, strips) * band_columns, "left")
        columns = let(T.min(band_columns, out_width - left), "columns")
        size = let((T.min(band_rows, out_height - top) - 1) * pitch + columns, "size")
        reach = let(ceildiv(size, tile.isa.lanes) * tile.isa.lanes + given.halo, "reach")
        with loop(let(dead_lists[chunk]), let(dead_lists[chunk + 1])) as i:
            clear(sums, let(dead[i] * sums_step), sums_step)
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
                add_products(let(chunk * tiles + t), tall, panel, part_sums)
        held[0] = band
        first = let(bounds[chunk], "first")
        count = let(bounds[chunk + 1] - first, "count")
        start = let(image * outs * area + first * out_step, "start")
        unstage(
            Region(y, start, out_height, out_width, outs, top, left, count),
            Planes(sums, sums_step, pitch, size),
            columns,
            array(given.bias + first * 4, "float32", "bias"),
            let(T.Select(given.bias != 0, count, integer(0)), "biases"),
        )


def build(
    isa: InstructionSet, vectors: int, members: int, shared: bool, stride: int, channels_last: bool
) -> Any:
    tile = Tile(isa, vectors, members)
    stage = planes_kernel.stage_interleaved if channels_last else planes_kernel.stage_planar
    unstage = planes_kernel.unstage_interleaved if channels_last else planes_kernel.unstage_planar
    with function() as f:
        given = f.arguments(SIGNATURE)
        queues, last = share_out(given, tasks(given)), integer(int(channels_last))
        steps = (
            partial(stage, isa.lanes, stride_h=given.stride_h, stride_w=stride),
            partial(tile.multiply, given, shared),
            partial(unstage, isa.lanes),
        )
        with workers(given.threads, llvm=tile.ir) as worker:
            convolve(given, tile, worker, queues, steps, stride, (last, last))
    return f.schedule()
