"""The kernel's three modes, and the layout of its scratch.

Each worker has `worker_size` bytes: its queue of tasks, a tile, finished rows, staged rows of x, and sums.
The transposed blocks of x, which all share, follow the last worker's.
"""

from typing import Any

from sparta_tune.backends.cpu import InstructionSet

from .. import tir
from ..product.forms import FORMS, PAIRS
from ..tir import Array, Expr, T, ceildiv, let, loop, when
from ..tir.products import share
from ..tir.stealing import QUEUE_FLOATS, STEALING_IR, Queues
from . import dots_kernel, tiles_kernel
from .engine import (
    DOTS,
    RUN,
    SIGNATURE,
    SPREAD,
    STREAMS,
    TILE_OUTS,
    TILE_STRIDE,
    TILES,
    TOTALS,
    X_GROUP,
    Engine,
)
from .words_kernel import Staged, Weight


def build(isa: InstructionSet, form: str, storage: str, dtype: str, full: bool) -> Any:
    engine, lanes = Engine(FORMS[form], storage, isa), isa.lanes
    llvm = STEALING_IR + isa.ir(engine.spread, *engine.form.instructions)
    with tir.function() as f:
        given = f.arguments(SIGNATURE)
        rows, threads, ins, outs = given.rows, given.threads, given.ins, given.outs
        groups, block_count = ceildiv(ins, X_GROUP), ceildiv(rows, lanes)
        queues = Queues(given.scratch, given.worker_size, threads)

        def own(worker: Expr, height: Expr) -> tuple[Array, Array, Staged, Array]:
            tile = let(given.scratch + worker * given.worker_size + 4 * QUEUE_FLOATS)
            totals = let(tile + 4 * TILE_OUTS * TILE_STRIDE)
            staged = let(totals + 4 * TOTALS * height)
            return (
                f.array(tile, "int32", "tile"),
                f.array(totals, "float32", "totals"),
                Staged.at(engine, staged, height, groups),
                f.array(staged, "float32", "sums"),  # x is transposed by then
            )

        def blocks() -> Staged:
            return Staged.at(engine, given.scratch + threads * given.worker_size, block_count * lanes, groups)

        def finish(totals: Array, top: Expr, height: Expr, left: Expr, width: int, start: Expr = 0) -> None:
            y, bias = given.arrays("y bias", dtype)
            with loop(height, name="row") as r:

                def store(i: Expr, n: int) -> None:
                    added = T.if_then_else(given.bias != 0, bias.load(left + i, n), tir.broadcast(0, n))
                    y.store((top + r) * outs + left + i, totals.load(r * TOTALS + start + i, n) + added)

                tir.sweep(let(T.max(0, T.min(width, outs - left))), lanes, store)

        tasks = T.Select(given.mode == DOTS, ceildiv(outs, TOTALS), ceildiv(outs, TILE_OUTS))
        queues.fill(lambda worker: T.truncdiv(tasks * worker, threads))

        with when(given.mode == DOTS), tir.workers(threads, llvm, "dots") as worker:
            (x,), weight = given.arrays("x", dtype), Weight(engine, given, full)
            _, totals, staged, _ = own(worker, rows)
            with loop(rows, name="row") as row:
                staged.fill(x, let(row * ins), ins, row, share=lanes)
            with queues.tasks(worker) as task:
                left, part = let(task * RUN, "left"), let(tasks * RUN, "part")
                dots_kernel.multiply(engine, given, weight, staged, left, part, totals)
                with loop(STREAMS, name="stream") as stream:
                    finish(totals, 0, rows, let(stream * part + left), RUN, stream * RUN)

        with when(given.mode == TILES):
            with tir.workers(threads, name="transposing") as worker:
                (x,), staged, shared = given.arrays("x", dtype), own(worker, lanes)[2], blocks()
                with share(block_count, worker, threads) as block:
                    tiles_kernel.transpose_block(engine, given, x, block, staged, shared)
            with tir.workers(threads, name="tiles") as worker:
                weight, (tile, totals, _, sums), shared = (
                    Weight(engine, given, full),
                    own(worker, lanes),
                    blocks(),
                )
                with queues.tasks(worker) as task:
                    left = let(task * TILE_OUTS, "left")
                    tiles_kernel.multiply(engine, given, weight, shared, left, tile, sums)
                    with loop(block_count, name="block") as block:
                        tiles_kernel.transpose_back(engine, sums, block, totals)
                        finish(totals, block * lanes, T.min(lanes, rows - block * lanes), left, TILE_OUTS)

        if engine.form is PAIRS:
            with when(given.mode == SPREAD), tir.workers(threads, name="spreading") as worker:
                weight, (y,) = Weight(engine, given, full), given.arrays("y", "int32")
                with share(outs, worker, threads) as i:
                    row, at = let(given.first + i), tir.registers(1, "at", "int64")
                    at[0] = weight.starts[row]
                    to = let(i * groups * engine.group_words)
                    tiles_kernel.spread_row(engine, weight, row, at, 0, groups, y, to)
    return f.schedule()
