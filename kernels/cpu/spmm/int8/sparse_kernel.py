"""The sparse int8 kernel: `fill` a panel, multiply it by slices, and `write_out`. See `sparse.py`."""

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from ...tir.builder import (
    OPAQUE_IR,
    ROLLED_IR,
    Array,
    Expr,
    Function,
    T,
    ceildiv,
    function,
    integer,
    let,
    loop,
    opaque,
    registers,
    rolled,
    when,
    workers,
)
from ...tir.stealing import STEALING_IR, Queues
from ...tir.vectors import transpose
from ..panel_kernel import first_task
from ..slices_kernel import Slice, Tile, Weight, accumulate, clear
from .dot_kernel import dot, dot_ir, interleave, separate, spread
from .quantisation_kernel import Output, Scales, packed_weight, round_row
from .sparse import PIECE, SIGNATURE


def build(tile: Tile, shared: bool, form: str, dtype: str) -> Any:
    with function() as f:
        given = f.arguments(SIGNATURE)
        rows, threads, ins, outs = given.rows, given.threads, given.ins, given.outs
        depth, chunks, pitch, worker_size = given.depth, given.chunks, given.pitch, given.worker_size
        queues = Queues(given.scratch + (worker_size - Queues.FLOATS) * 4, worker_size * 4, threads)
        queues.fill(lambda worker: first_task(tile, rows, chunks, worker, threads))
        with workers(threads, llvm=STEALING_IR + ROLLED_IR + OPAQUE_IR + dot_ir(form, tile.lanes)) as worker:
            (x,) = given.arrays("x", dtype)
            outputs, factors, levels = packed_weight(given.values, outs, ins)
            weight = Weight.of(given, unit=2, values=f.array(levels, "int32"))
            panel = let(given.scratch + worker * worker_size * 4, "panel")
            staged = let(panel + tile.height * pitch, "staged")
            scales = Scales.at(staged + tile.lanes * pitch, tile.height)
            across = let(staged + tile.lanes * pitch + 8 * tile.height)
            sums = f.array(across + 4 * tile.lanes * (PIECE + tile.lanes), "int32", "sums")
            across = f.array(across, "int32", "across")
            tiles = let(ceildiv(ins, depth), "tiles")
            held = registers(1, "held", "int64")
            held[0] = integer(-1)
            clear(tile, sums, given.zero_row * tile.height)

            with queues.tasks(worker) as task:
                chunk = let(T.truncmod(task, chunks), "chunk")
                top = let(T.truncdiv(task, chunks) * tile.height, "top")
                height = let(T.min(rows - top, tile.height), "height")
                with when(held[0] != top):
                    fill(tile, form, x, factors, let(top * ins), ins, height, staged, pitch, panel, scales)
                held[0] = top
                weight.each_dead_row(chunk, lambda row: clear(tile, sums, row * tile.height))
                with loop(tiles, name="tile") as t:
                    part = f.array(panel + t * depth * tile.height, "int32", "part")
                    loops = functools.partial(multiply, shared=shared)
                    accumulate(tile, weight, chunk * tiles + t, part, height, sums, tile.height, loops)
                left = let(weight.bounds[chunk], "left")
                count = let(weight.bounds[chunk + 1] - left, "count")

                write_out(tile, sums, across, height, count, Output(given, dtype, scales, outputs, top, left))
    return f.schedule()


def fill(
    tile: Tile,
    form: str,
    x: Array,
    factors: Array,
    corner: Expr,
    ins: Expr,
    height: Expr,
    staged: Expr,
    pitch: Expr,
    panel: Expr,
    scales: Scales,
) -> None:
    """Round `height` rows of x into the panel at this address, by way of a vector's worth at `staged`.

    Rows past `height` and columns past `ins` hold anything: they are not written out, or meet only zeros.
    """
    lanes, quads = tile.lanes, let(ceildiv(ins, 4), "quads")
    as_bytes, as_quads = Function.array(staged, "uint8"), Function.array(staged, "int32")
    target = Function.array(panel, "int32")
    with loop(ceildiv(height, lanes), name="vector") as v:
        with loop(T.min(height - v * lanes, lanes), name="row") as i:
            row = let(v * lanes + i, "row")
            start = let(corner + row * ins)
            round_row(form, lanes, x, factors, start, ins, as_bytes, let(i * pitch), scales, row)
        stride = let(T.truncdiv(pitch, 4), "stride")
        with loop(ceildiv(quads, lanes), name="square") as q:
            square = transpose([as_quads.load(i * stride + q * lanes, lanes) for i in range(lanes)])
            for j, vector in enumerate(square):
                target.store((q * lanes + j) * tile.height + v * lanes, vector)
    if tile.run == 1:
        with loop(quads, name="quad") as q:
            places = [q * tile.height + v * lanes for v in range(4)]
            for at, column in zip(
                places, separate([let(target.load(at, lanes)) for at in places]), strict=True
            ):
                target.store(at, column)


def multiply(part: Slice, shared: bool) -> list[str]:
    """Each step adds four products to each member's sums. Members share their columns, or have their own."""
    tile, weight, lanes = part.tile, part.weight, part.tile.lanes
    first, steps = part.steps()

    def starts(group: Expr, count: int) -> list[Expr]:
        """`count` offsets in one load, since loads are what limits the loop."""
        words = Function.array(T.reinterpret("int64", weight.offsets.address()), f"uint{16 * count}")
        word = opaque(words[group])
        return [opaque((word >> 16 * i) & 0xFFFF) * weight.unit for i in range(count)]

    def quads(step: Expr) -> Iterator[list[Expr]]:
        """The vectors of each member, or of all."""
        lists = 1 if shared else tile.members
        if tile.run == 4:
            for start in starts(step, lists):
                yield [let(part.panel.load(start + r, lanes)) for r in range(0, part.width, lanes)]
        else:
            for i in range(lists):
                columns = [let(part.panel.load(start, lanes)) for start in starts(step * lists + i, 4)]
                yield interleave(columns)[: part.width // lanes]

    with loop(first, first + steps, "step") as step, rolled():
        for member, vectors in zip(range(tile.members), itertools.cycle(quads(step))):
            weights = spread(weight.values[step * tile.members + member], lanes)
            for v, vector in enumerate(vectors):
                at = member * part.width + v * lanes
                part.acc.store(at, dot(part.acc.load(at, lanes), vector, weights))
    return []


def write_out(tile: Tile, sums: Array, across: Array, height: Expr, columns: Expr, output: Output) -> None:
    """Transpose the sums, a piece at a time into `across`, so that each row of y is written in long runs."""
    lanes, pitch = tile.lanes, PIECE + tile.lanes
    with loop(ceildiv(height, lanes), name="vector") as v, loop(ceildiv(columns, PIECE), name="piece") as p:
        count = let(T.min(columns - p * PIECE, PIECE), "count")
        with loop(ceildiv(count, lanes), name="square") as q:
            corner = let((p * PIECE + q * lanes) * tile.height + v * lanes, "corner")
            square = [sums.load(corner + j * tile.height, lanes) for j in range(lanes)]
            for i, row in enumerate(transpose(square)):
                across.store(i * pitch + q * lanes, row)
        with loop(T.min(height - v * lanes, lanes), name="row") as i:
            output.write(v * lanes + i, p * PIECE, count, across, i * pitch, lanes, ahead=2)
