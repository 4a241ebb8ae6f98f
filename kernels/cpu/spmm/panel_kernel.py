"""The SpMM kernel over panels of activations, which the many-row families share.

A panel is `vectors * lanes` rows of x, transposed, so that one weight is multiplied by whole vectors.
A task is a panel and a chunk of weight rows: it adds up the chunk's products a tile of columns at a time,
and transposes the sums into y. `slices.py` lays out the weight to match, and each family brings the loop
that multiplies one slice.
"""

from collections.abc import Callable
from typing import Any

from ..tir.builder import (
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
    vectorize,
    when,
    workers,
)
from ..tir.stealing import STEALING_IR, Queues
from ..tir.transposes import from_panel, to_panel
from .slices import PANEL
from .slices_kernel import Multiply, Tile, Weight, accumulate, clear


def build(
    tile: Tile,
    dtype: str,
    multiply: Multiply,
    activations: Callable[[Expr, str], Any] = Function.array,
    llvm: str = "",
) -> Any:
    """`activations` makes x an array that reads as float32. `llvm` defines what it and `multiply` call."""
    with function() as f:
        given = f.arguments(PANEL)
        scratch, rows, threads, worker_size = given.scratch, given.rows, given.threads, given.worker_size
        ins, outs, depth, chunks = given.ins, given.outs, given.depth, given.chunks
        queues = Queues(scratch + (worker_size - Queues.FLOATS) * 4, worker_size * 4, threads)
        queues.fill(lambda worker: first_task(tile, rows, chunks, worker, threads))
        with workers(threads, llvm=STEALING_IR + ROLLED_IR + llvm) as worker:
            has_bias = given.bias != 0
            x, (y, bias) = activations(given.x, dtype), given.arrays("y bias", dtype)
            weight = Weight.of(given, unit=2)
            own = let(scratch + worker * worker_size * 4, "own")
            sums = f.array(own + given.panel_size * 4, "float32", "sums")
            tiles = let(ceildiv(ins, depth), "tiles")
            held = registers(1, "held", "int64")
            held[0] = integer(-1)
            clear(tile, sums, given.zero_row * tile.height)

            with queues.tasks(worker) as task:
                chunk = let(T.truncmod(task, chunks), "chunk")
                top = let(T.truncdiv(task, chunks) * tile.height, "top")
                height = let(T.min(rows - top, tile.height), "height")
                weight.each_dead_row(chunk, lambda row: clear(tile, sums, row * tile.height))
                with loop(tiles, name="tile") as t:
                    # A panel that serves one chunk is never read again, so its tiles share one place in L1.
                    place = let(T.Select(chunks == 1, integer(0), t * depth * tile.height), "place")
                    panel = f.array(own + place * 4, "float32", "panel")
                    with when(held[0] != top):
                        columns = let(T.min(depth, ins - t * depth), "columns")
                        _fill(tile, x, top * ins + t * depth, ins, height, columns, panel)
                    slices = chunk * tiles + t
                    blocks = accumulate(tile, weight, slices, panel, height, sums, tile.height, multiply)
                held[0] = top
                left = let(weight.bounds[chunk], "left")
                outputs = let(weight.bounds[chunk + 1] - left, "outputs")

                def start(column: Expr, lanes: int) -> Expr:
                    return T.if_then_else(has_bias, bias.load(left + column, lanes), broadcast(0, lanes))

                from_panel(tile.lanes, sums, tile.height, y, top * outs + left, outs, height, outputs, start)

    schedule = f.schedule()
    for name in blocks:
        vectorize(schedule, name, tile.lanes, unrolled=1)
    return schedule


def first_task(tile: Tile, rows: Expr, chunks: Expr, worker: Expr, threads: Expr) -> Expr:
    """Where a worker's run of tasks starts. A short last panel counts for less than a full one."""
    panels = let(ceildiv(rows, tile.height), "panels")
    full = let((panels - 1) * chunks, "full")
    last_cost = let(ceildiv(rows - (panels - 1) * tile.height, tile.lanes) + 1, "last_cost")
    full_cost = tile.vectors + 1
    cost = let(T.truncdiv((full * full_cost + chunks * last_cost) * worker, threads))
    beyond = cost - full * full_cost
    nearest = T.truncdiv(cost + full_cost // 2, full_cost)
    return let(T.Select(beyond > 0, full + T.truncdiv(beyond * 2 + last_cost, last_cost * 2), nearest))


def _fill(
    tile: Tile, x: Array, corner: Expr, stride: Expr, height: Expr, columns: Expr, panel: Array
) -> None:
    """Transpose a tile of x into as many of the panel's vectors as the code for `height` reads."""
    to_panel(tile.lanes, x, corner, stride, height, columns, panel, tile.height, tile.vectors_read(height))
    if tile.run > 1:  # a block may hang over the last column
        with loop(columns, ceildiv(columns, tile.run) * tile.run) as column:
            clear(tile, panel, column * tile.height)
