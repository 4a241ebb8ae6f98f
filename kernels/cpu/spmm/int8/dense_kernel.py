"""The dense int8 kernel. `dense.py` describes its layout."""

from typing import Any

from ...tir.builder import (
    FREE_REGISTERS_IR,
    ROLLED_IR,
    Array,
    Expr,
    T,
    broadcast,
    ceildiv,
    free_registers,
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
from .dense import SIGNATURE, Tile
from .dot_kernel import dot, dot_ir, spread
from .quantisation import LINE
from .quantisation_kernel import Output, Scales, packed_weight, round_row

_AHEAD = 2048
"""How many lanes ahead the weight is prefetched."""


def build(tile: Tile, form: str, dtype: str) -> Any:
    with function() as f:
        given = f.arguments(SIGNATURE)
        rows, threads, ins, outs, pitch = given.rows, given.threads, given.ins, given.outs, given.pitch
        strips, quads = let(ceildiv(outs, tile.width), "strips"), let(ceildiv(ins, 4), "quads")
        groups = let(ceildiv(rows, tile.height), "groups")
        panels = let(ceildiv(groups, T.truncdiv(given.height, tile.height)), "panels")
        queues = Queues(
            given.scratch + (given.worker_size - Queues.FLOATS) * 4, given.worker_size * 4, threads
        )
        queues.fill(lambda worker: T.truncdiv(panels * strips * worker, threads))
        with workers(
            threads, llvm=STEALING_IR + ROLLED_IR + FREE_REGISTERS_IR + dot_ir(form, tile.lanes)
        ) as worker:
            (x,) = given.arrays("x", dtype)
            outputs, factors, levels = packed_weight(given.values, outs, ins)
            own = let(given.scratch + worker * given.worker_size * 4, "own")
            staged, scales = (
                f.array(own, "uint8", "staged"),
                Scales.at(own + given.height * pitch, given.height),
            )
            sums = f.array(own + given.height * (pitch + 8), "int32", "sums")
            held = registers(1, "held", "int64")
            held[0] = integer(-1)
            with queues.tasks(worker) as task:
                panel, strip = let(T.truncdiv(task, strips), "panel"), let(T.truncmod(task, strips), "strip")
                top, bottom = (let(T.truncdiv(groups * p, panels) * tile.height) for p in (panel, panel + 1))
                height = let(T.min(bottom, rows) - top, "height")
                with when(held[0] != panel), loop(height, name="row") as r:
                    start = let((top + r) * ins)
                    round_row(form, tile.lanes, x, factors, start, ins, staged, let(r * pitch), scales, r)
                held[0] = panel

                left = let(strip * tile.width, "left")
                filled = let(T.min(outs - left, tile.width), "filled")
                weights = f.array(levels + left * quads * 4, "int32", "weights")
                output = Output(given, dtype, scales, outputs, top, left)
                with loop(ceildiv(height, tile.height), name="group") as group:
                    first = let(group * tile.height, "first")
                    count = let(T.min(height - first, tile.height), "count")
                    activations = f.array(own + first * pitch, "int32", "activations")
                    later = let(quads * (tile.width + T.min(group * 4, tile.width - 4)), "later")
                    for fewer, most in zip([0, *tile.heights], tile.heights, strict=False):
                        with when(T.And(count > fewer, count <= most)):
                            multiply(
                                tile,
                                most,
                                activations,
                                let(T.truncdiv(pitch, 4)),
                                weights,
                                quads,
                                sums,
                                later,
                            )
                    with loop(count, name="row") as r:
                        output.write(
                            first + r, 0, filled, sums, r * tile.width, tile.lanes, ahead=tile.height
                        )
    return f.schedule()


def multiply(
    tile: Tile,
    rows: int,
    activations: Array,
    pitch: Expr,
    weights: Array,
    quads: Expr,
    sums: Array,
    later: Expr,
) -> None:
    """`rows` rows of bytes by one strip of the weight, into rows of `sums`.

    Several rows leave time to fetch part of the next strip into L2: four lanes a step, from `later`.
    """
    lanes, places = tile.lanes, range(0, rows * tile.width, tile.lanes)
    free_registers()
    acc = registers(rows * tile.width, "acc", "int32")
    for at in places:
        acc.store(at, broadcast(T.int32(0), lanes))
    with loop(T.max(quads, 1), name="quad") as q, rolled():
        for line in range(0, tile.width, LINE // 4):
            weights.prefetch(q * tile.width + line + _AHEAD, level=1)
        if rows > 2:
            weights.prefetch(later + q * 4)
        vectors = [let(weights.load(q * tile.width + v, lanes)) for v in range(0, tile.width, lanes)]
        for r in range(rows):
            quad = spread(activations[r * pitch + q], lanes)
            for v, vector in enumerate(vectors):
                at = r * tile.width + v * lanes
                acc.store(at, dot(acc.load(at, lanes), quad, vector))
    for at in places:
        sums.store(at, acc.load(at, lanes))
