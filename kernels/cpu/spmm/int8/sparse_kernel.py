"""The sparse int8 kernel: `fill` a panel, multiply it by slices, and `write_out`. See `sparse.py`."""

import functools
from typing import Any

from ...tir.builder import (
    ROLLED_IR,
    Array,
    Expr,
    Function,
    T,
    broadcast,
    ceildiv,
    function,
    integer,
    let,
    loop,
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
from .quantisation_kernel import Scales, packed_weight, round_row, to_floats
from .sparse import SIGNATURE


def build(tile: Tile, shared: bool, form: str, dtype: str) -> Any:
    with function() as f:
        given = f.arguments(SIGNATURE)
        rows, threads, ins, outs = given.rows, given.threads, given.ins, given.outs
        depth, chunks, pitch, worker_size = given.depth, given.chunks, given.pitch, given.worker_size
        queues = Queues(given.scratch + (worker_size - Queues.FLOATS) * 4, worker_size * 4, threads)
        queues.fill(lambda worker: first_task(tile, rows, chunks, worker, threads))
        with workers(threads, llvm=STEALING_IR + ROLLED_IR + dot_ir(form, tile.lanes)) as worker:
            x, y, bias = given.arrays("x y bias", dtype)
            outputs, levels = packed_weight(given.values, outs)
            weight = Weight.of(given, unit=2, values=f.array(levels, "int32"))
            panel = let(given.scratch + worker * worker_size * 4, "panel")
            staged = let(panel + tile.height * pitch, "staged")
            scales = Scales.at(staged + tile.lanes * pitch, tile.height)
            sums = f.array(staged + tile.lanes * pitch + 8 * tile.height, "int32", "sums")
            tiles = let(ceildiv(ins, depth), "tiles")
            held = registers(1, "held", "int64")
            held[0] = integer(-1)
            clear(tile, sums, given.zero_row * tile.height)

            with queues.tasks(worker) as task:
                chunk = let(T.truncmod(task, chunks), "chunk")
                top = let(T.truncdiv(task, chunks) * tile.height, "top")
                height = let(T.min(rows - top, tile.height), "height")
                with when(held[0] != top):
                    fill(tile, form, x, let(top * ins), ins, height, staged, pitch, panel, scales)
                held[0] = top
                weight.each_dead_row(chunk, lambda row: clear(tile, sums, row * tile.height))
                with loop(tiles, name="tile") as t:
                    part = f.array(panel + t * depth * tile.height, "int32", "part")
                    loops = functools.partial(multiply, shared=shared)
                    accumulate(tile, weight, chunk * tiles + t, part, height, sums, tile.height, loops)
                left = let(weight.bounds[chunk], "left")
                count = let(weight.bounds[chunk + 1] - left, "count")

                def finisher(column: Expr, n: int) -> Any:
                    output = outputs.load(left + column, n)
                    added = let(T.if_then_else(given.bias != 0, bias.load(left + column, n), broadcast(0, n)))
                    return lambda row, total: to_floats(total, scales.spread(row, n), output) + added

                write_out(tile, sums, y, let(top * outs + left), outs, height, count, finisher)
    return f.schedule()


def fill(
    tile: Tile,
    form: str,
    x: Array,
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
            round_row(form, lanes, x, let(corner + row * ins), ins, as_bytes, let(i * pitch), scales, row)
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

    def quads(index: Expr) -> list[Expr]:
        if tile.run == 4:
            start = let(weight.offsets[index] * weight.unit)
            return [let(part.panel.load(start + r, lanes)) for r in range(0, part.width, lanes)]
        columns = [let(part.panel.load(weight.offsets[index * 4 + c] * weight.unit, lanes)) for c in range(4)]
        return interleave(columns)[: part.width // lanes]

    with loop(first, first + steps, "step") as step, rolled():
        common = quads(step) if shared else None
        for member in range(tile.members):
            index = step * tile.members + member
            weights = spread(weight.values[index], lanes)
            for v, vector in enumerate(common or quads(index)):
                at = member * part.width + v * lanes
                part.acc.store(at, dot(part.acc.load(at, lanes), vector, weights))
    return []


def write_out(
    tile: Tile, sums: Array, y: Array, corner: Expr, stride: Expr, height: Expr, columns: Expr, finisher: Any
) -> None:
    """Transpose the sums into y. `finisher(column, lanes)` gives the function from a row's sums to floats."""
    lanes = tile.lanes
    whole = let(T.truncdiv(columns, lanes), "whole")
    with loop(ceildiv(height, lanes), name="vector") as v:
        starts = [let(corner + T.min(v * lanes + i, height - 1) * stride) for i in range(lanes)]
        with loop(whole, name="square") as q:
            finish = finisher(q * lanes, lanes)
            square = transpose(
                [sums.load((q * lanes + j) * tile.height + v * lanes, lanes) for j in range(lanes)]
            )
            # Rows past the last land on it, and so go first.
            for i in reversed(range(lanes)):
                y.prefetch(starts[i] + q * lanes + lanes * stride)
                y.store(starts[i] + q * lanes, finish(v * lanes + i, square[i]))
    with loop(whole * lanes, columns, "column") as c:
        finish = finisher(c, 1)
        with loop(height, name="row") as row:
            y[corner + row * stride + c] = finish(row, sums[c * tile.height + row])
