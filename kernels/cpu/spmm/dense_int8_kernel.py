"""The dense int8 kernel: the micro-kernel with outputs in its lanes. `dense_int8.py` describes its layout."""

from dataclasses import dataclass
from typing import Any

from sparta_tune.backends.cpu import InstructionSet

from ..product.forms import QUADS
from ..product.int8_kernel import round_row, to_floats
from ..product.kernel import Sums, across, product_ir, words
from ..signature import Signature
from ..tir.builder import (
    Arguments,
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
    sweep,
    vector_type,
    when,
    workers,
)
from ..tir.stealing import QUEUE_FLOATS, STEALING_IR, Queues
from .call import CALL

SIGNATURE = Signature(CALL, "ins outs height pitch worker_size")
LINE = 64
"""Bytes. Outputs and inputs are padded to a multiple of this, which is whole vectors on any CPU."""
_AHEAD = 2048
"""How many lanes ahead the weight is prefetched."""


@dataclass(frozen=True)
class Tile:
    """The register tile: `height` rows of x by `vectors` vectors of outputs."""

    lanes: int
    vectors: int
    height: int

    @classmethod
    def of(cls, isa: InstructionSet) -> "Tile":
        """All the registers that a step leaves."""
        return cls(
            isa.lanes, isa.registers // 8, 6 if isa["dot_bytes"].cycles <= 1 and not isa.takes_a_lane else 4
        )

    @property
    def width(self) -> int:
        return self.lanes * self.vectors


class _Worker:
    """Its scratch has `height` rounded rows of x, their scales and zero points, and a tile's sums."""

    def __init__(self, given: Arguments, isa: InstructionSet, dtype: str, worker: Expr) -> None:
        self.given, self.isa, self.tile, array = given, isa, Tile.of(isa), Function.array
        self.x, self.y, self.bias = given.arrays("x y bias", dtype)
        self.own = let(given.scratch + worker * given.worker_size * 4, "own")
        notes, padded = let(self.own + given.height * given.pitch), let(ceildiv(given.outs, LINE) * LINE)
        self.row_scales, self.zero_points = array(notes, "float32"), array(notes + 4 * given.height, "int32")
        self.sums = array(notes + 8 * given.height, "int32", "sums")
        self.scales, self.totals = array(given.values, "float32"), array(given.values + 4 * padded, "int32")
        self.factors = array(given.values + 8 * padded, "float32", "factors")
        self.levels = let(given.values + 8 * padded + 4 * LINE * ceildiv(given.ins, LINE), "levels")

    def round_row(self, start: Expr, row: Expr) -> None:
        staged, ins = Function.array(self.own + row * self.given.pitch, "uint8"), self.given.ins
        rounding = round_row(self.isa, QUADS, self.x, start, ins, ins, self.factors, staged)
        self.row_scales[row], self.zero_points[row] = rounding.scale, rounding.zero_point

    def multiply(self, first: Expr, rows: int, weights: Array, quads: Expr, later: Expr) -> None:
        """Several rows leave time to fetch the next strip into L2: four lanes a step, from `later`."""
        tile, lanes, pitch = self.tile, self.tile.lanes, let(T.truncdiv(self.given.pitch, 4))
        activations = Function.array(self.own + first * self.given.pitch, "int32", "activations")
        T.evaluate(T.call_extern("void", "sparta_free_registers"))
        sums = Sums(QUADS, lanes, rows, tile.vectors)

        def steps(first: Expr, count: int) -> None:
            by_row = [words(self.isa, activations, r * pitch + first, count) for r in range(rows)]
            for q in (first + i for i in range(count)):
                for line in range(0, tile.width, LINE // 4):
                    weights.prefetch(q * tile.width + line + _AHEAD, level=1)
                if rows > 2 and count == 1:
                    weights.prefetch(later + q * 4)
                vectors = [let(weights.load(q * tile.width + v, lanes)) for v in range(0, tile.width, lanes)]
                for r, own in enumerate(by_row):
                    sums.add(r, *across(self.isa, next(own), vectors))

        if self.isa.takes_a_lane:
            with loop(runs := let(T.truncdiv(quads, lanes), "runs"), name="run") as run, rolled():
                steps(let(run * lanes), lanes)
        first, end = (runs * lanes, quads) if self.isa.takes_a_lane else (0, T.max(quads, 1))
        with loop(first, end, "quad") as q, rolled():
            steps(q, 1)
        for at, vector in enumerate(vector for r in range(rows) for vector in sums[r]):
            self.sums.store(at * lanes, vector)

    def write(self, top: Expr, row: Expr, left: Expr, start: Expr) -> None:
        """One row's sums from `start`, with the bias."""
        outs, own = self.given.outs, (let(self.row_scales[row]), let(self.zero_points[row].astype("int32")))
        at = let((top + row) * outs + left, "at")

        def store(i: Expr, n: int) -> None:
            # Unsigned, because only the difference is sure to fit, and LLVM assumes that signed values do.
            parts = self.sums.load(start + i, n), broadcast(own[1], n), self.totals.load(left + i, n)
            sums, zero_point, total = (part.astype(vector_type("uint32", n)) for part in parts)
            exact = (sums - zero_point * total).astype(vector_type("int32", n))
            value = to_floats(exact, self.scales.load(left + i, n), broadcast(own[0], n))
            self.y.prefetch(at + i + self.tile.height * outs, level=1)
            added = T.if_then_else(self.given.bias != 0, self.bias.load(left + i, n), broadcast(0, n))
            self.y.store(at + i, value + added)

        sweep(let(T.min(outs - left, self.tile.width)), self.tile.lanes, store)


def build(isa: InstructionSet, dtype: str) -> Any:
    tile = Tile.of(isa)
    heights = sorted({1, 2, 4, tile.height})
    with function() as f:
        given = f.arguments(SIGNATURE)
        rows, threads, size = given.rows, given.threads, given.worker_size
        strips, quads = let(ceildiv(given.outs, tile.width), "strips"), let(ceildiv(given.ins, 4), "quads")
        groups = let(ceildiv(rows, tile.height), "groups")
        panels = let(ceildiv(groups, T.truncdiv(given.height, tile.height)), "panels")
        queues = Queues(given.scratch + (size - QUEUE_FLOATS) * 4, size * 4, threads)
        queues.fill(lambda worker: T.truncdiv(panels * strips * worker, threads))
        with workers(threads, llvm=STEALING_IR + product_ir(isa, [QUADS])) as worker:
            own, held = _Worker(given, isa, dtype, worker), registers(1, "held", "int64")
            held[0] = integer(-1)
            with queues.tasks(worker) as task:
                panel, left = let(T.truncdiv(task, strips)), let(T.truncmod(task, strips) * tile.width)
                top, bottom = (let(T.truncdiv(groups * p, panels) * tile.height) for p in (panel, panel + 1))
                height = let(T.min(bottom, rows) - top, "height")
                with when(held[0] != panel), loop(height, name="row") as r:
                    own.round_row(let((top + r) * given.ins), r)
                held[0] = panel
                weights = f.array(own.levels + left * quads * 4, "int32", "weights")
                with loop(ceildiv(height, tile.height), name="group") as group:
                    first = let(group * tile.height, "first")
                    count = let(T.min(height - first, tile.height), "count")
                    later = let(quads * (tile.width + T.min(group * 4, tile.width - 4)), "later")
                    for fewer, most in zip([0, *heights], heights, strict=False):
                        with when(T.And(count > fewer, count <= most)):
                            own.multiply(first, most, weights, quads, later)
                    with loop(count, name="row") as r:
                        own.write(top, first + r, left, r * tile.width)
    return f.schedule()
