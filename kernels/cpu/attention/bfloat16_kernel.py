"""The kernel of `bfloat16.py`. A query is a row, so both of its products are those of `tir/strips.py`.

Scores are held without their scale, whose sign goes into the queries. Each query has a vector of its largest
score, one of partial sums of its weights, and one of the factor that a new largest score puts on the sums.
"""

import math
from typing import Any

from ..engines import PIECE, Blocks
from ..product.strips_kernel import Multiplier, Steps, multiplier
from ..signature import Signature
from ..tir import pieces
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
    tirx,
    when,
    workers,
)
from ..tir.pieces import ITEM_BYTES, LANES, ROW_BYTES
from ..tir.simd import LOG2_E, LOWEST, across, add, clear, exp2, hold, lane, larger
from ..tir.stealing import QUEUE_FLOATS, STEALING_IR, Queues
from ..tir.vectors import shuffle, transpose
from .fused_kernel import Unit, forward_units, log_sum_exp

BLOCK_BYTES = 2 * PIECE * PIECE
# Padded, since one query's rows of all the blocks would otherwise fall in one set of the cache.
WEIGHTS_PITCH, SCORES_PITCH = BLOCK_BYTES + 64, 2 * BLOCK_BYTES + 128
SIGNATURE = Signature(
    "q k v out lse scale:real key_mask scratch batch threads parts shares:int32",
    "heads kv_heads queries keys dim value_dim units mask_stride span slots worker_bytes",
    "starts:int64 blocks:int32 places:int32 partial:uint8 bits:uint32",
    "strip_at scores_at weights_at sums_at rows_at tags_at packed_at",
)
"""As in `fused.py`. Each listed block has its number among the keys', its place among the slots, and whether
it drops any pair. The last line says where each buffer is in a worker's scratch."""

_HALVES = (0, LANES)
_ALL = (1 << PIECE) - 1
_DEGREE = 4
_LEAST_FACTOR = 2.0**-126
"""With a scale of zero, a dropped pair's score must still be -inf, and not NaN."""


class _Tile:
    """Writes the code for one tile of queries."""

    def __init__(self, given: Arguments, engine: Multiplier, dtype: str, own: Expr, tile: Unit) -> None:
        self.given, self.engine, self.dtype, self.own, self.tile = given, engine, dtype, own, tile
        self.deep, self.wide = (let(ceildiv(size, PIECE)) for size in (given.dim, given.value_dim))
        self.top = let(tile.query + tile.place * PIECE, "top")
        self.rows = let(T.min(given.queries - tile.place * PIECE, PIECE), "rows")
        self.factor = let(
            T.max(T.max(given.scale, -given.scale) * T.float32(LOG2_E), T.float32(_LEAST_FACTOR))
        )
        self.scores, self.sums = self._floats(given.scores_at), self._floats(given.sums_at)
        self.tops, self.totals, self.decays = (self._floats(given.rows_at + i * PIECE * 64) for i in range(3))
        self.tags = Function.array(own + given.tags_at, "int64", "tags")
        (self.places,) = given.arrays("places")

    def _floats(self, offset: Expr) -> Array:
        return Function.array(self.own + offset, "float32")

    def _read(self, tensor: Expr, size: Expr, row: Expr, piece: Expr, wanted: Expr = 1) -> Expr:
        at = tensor + (row * size + piece * PIECE) * ITEM_BYTES[self.dtype]
        return pieces.load_pairs(at, self.dtype, pieces.leading(size - piece * PIECE) * wanted)

    def _packed(self, entry: Expr, piece: Expr) -> Expr:
        """The address of a piece of a block's keys, or, from `deep` on, of its values."""
        slot = self.places[entry] * (self.deep + self.wide)
        return self.own + self.given.packed_at + (slot + piece) * BLOCK_BYTES

    def start(self) -> None:
        """Copy the queries into a strip. Rows past the last repeat it."""
        given, strip = self.given, Function.array(self.own + self.given.strip_at, "uint32", "strip")
        signs = tirx.Broadcast(let(T.Select(given.scale < 0, T.uint32(0x80008000), T.uint32(0))), LANES)
        with loop(PIECE, name="row") as row:
            self.tops.store(row * LANES, broadcast(LOWEST, LANES))
            self.totals.store(row * LANES, broadcast(0.0, LANES))
            with loop(self.deep, name="piece") as p:
                pairs = self._read(given.q, given.dim, self.top + T.min(row, self.rows - 1), p)
                strip.store((p * PIECE + row) * LANES, pairs ^ signs)

    def pack(self, entry: Expr) -> None:
        """See that a block's slot has its keys and values, and beside its tag a bit for each key present."""
        given, (blocks,) = self.given, self.given.arrays("blocks")
        left, tag = let(blocks[entry] * PIECE, "left"), let(self.places[entry] * 2, "tag")
        first, last = let(self.tile.key + left, "first"), let(T.min(given.keys - left, PIECE) - 1, "last")
        with when(self.tags[tag] != first):
            self.tags[tag], self.tags[tag + 1] = first, pieces.leading(last + 1)
            with when(given.key_mask != 0), loop(last + 1, name="key") as j:
                present = Function.array(given.key_mask, "uint8")[self.tile.padding + left + j]
                self.tags[tag + 1] = self.tags[tag + 1] ^ ((1 - T.min(present, 1)) << j)
            with loop(self.deep, name="piece") as p, loop(2, name="half") as half:
                keys = Function.array(self._packed(entry, p) + half * ROW_BYTES, "uint32", "keys")
                rows = [first + T.min(half * LANES + j, last) for j in range(LANES)]
                for pair, vector in enumerate(
                    transpose([self._read(given.k, given.dim, r, p) for r in rows])
                ):
                    keys.store(pair * PIECE, vector)
            with loop(self.wide, name="piece") as p, loop(LANES, name="pair") as pair:
                values = Function.array(self._packed(entry, self.deep + p), "uint16", "values")
                # A key that is absent has zeros, since its weight of zero would not hide a NaN.
                rows = [(first + j, p, self.tags[tag + 1] >> j & 1) for j in (2 * pair, 2 * pair + 1)]
                a, b = (T.reinterpret("uint16x32", self._read(given.v, given.value_dim, *r)) for r in rows)
                for half in _HALVES:
                    picks = [side + half + i for i in range(LANES) for side in (0, PIECE)]
                    values.store(2 * (pair * PIECE + half), shuffle(a, b, picks))

    def score(self, entry: Expr, j: Expr) -> None:
        """A block's scores, as the span's `j`th, with -inf for the pairs that are dropped."""
        given, (partial, bits) = self.given, self.given.arrays("partial bits")
        strip, keys = let(self.own + given.strip_at, "strip"), let(self._packed(entry, 0), "keys")
        scores = let(self.own + given.scores_at + j * SCORES_PITCH, "scores")
        steps = Steps(0, self.deep, lambda p: (strip + p * BLOCK_BYTES, keys + p * BLOCK_BYTES))
        self.engine.multiply(steps, PIECE, scores)
        present = let(self.tags[self.places[entry] * 2 + 1], "present")
        with when(tirx.Or(partial[entry] != 0, present != _ALL)), loop(PIECE, name="row") as row:
            dropped = let((bits[entry * PIECE + row] & present) ^ _ALL, "dropped")
            nothing = [broadcast(-math.inf, LANES)] * 2
            pieces.store_floats(scores + row * (4 * PIECE), "float32", dropped, nothing)

    def _prefetch(self, row: Expr, entry: Expr) -> None:
        """A row of the next tile's queries, of this one's output, and of the block after `entry`'s."""
        given, size = self.given, ITEM_BYTES[self.dtype]
        (blocks,) = given.arrays("blocks")
        key, query = let(self.tile.key + (blocks[entry] + 1) * PIECE + row), let(self.top + row)
        for dim, rows in [
            (given.dim, [(given.q, query + PIECE), (given.k, key)]),
            (given.value_dim, [(given.out, query), (given.v, key)]),
        ]:
            with loop(ceildiv(dim * size, 64), name="line") as line:
                for tensor, index in rows:
                    Function.array(tensor, "uint8").prefetch(index * dim * size + line * 64)

    def weigh(self, first: Expr, count: Expr, closes: Expr) -> None:
        """Turn `count` blocks of scores into weights, and bring each query's three vectors up to date."""
        weights = Function.array(self.own + self.given.weights_at, "uint32", "weights")
        factor, running = broadcast(self.factor, LANES), registers(PIECE, "running")

        def score(j: Expr, row: Expr, half: int) -> Expr:
            return self.scores.load(j * (SCORES_PITCH // 4) + row * PIECE + half, LANES)

        with loop(PIECE, name="row") as row:
            before = hold(self.tops.load(row * LANES, LANES))
            for half in _HALVES:
                running.store(half, before)
            with loop(count, name="block") as j:
                for half in _HALVES:
                    running.store(half, larger(running.load(half, LANES), score(j, row, half)))
            top = across(larger(running.load(0, LANES), running.load(LANES, LANES)), larger)
            self.tops.store(row * LANES, top)
            self.decays.store(row * LANES, before - top)
        with loop(PIECE, name="row") as row:
            with when(closes):
                self._prefetch(row, first + count - 1)
            top = hold(self.tops.load(row * LANES, LANES))
            decay = exp2(self.decays.load(row * LANES, LANES) * factor, _DEGREE)
            self.decays.store(row * LANES, decay)
            running.store(0, self.totals.load(row * LANES, LANES) * decay)
            with loop(count, name="block") as j:
                low, high = (exp2((score(j, row, half) - top) * factor, _DEGREE) for half in _HALVES)
                weights.store(j * (WEIGHTS_PITCH // 4) + row * LANES, pieces.narrow(low, high))
                running.store(0, running.load(0, LANES) + (low + high))
            self.totals.store(row * LANES, running.load(0, LANES))

    def mix(self, first: Expr, count: Expr, opens: Expr) -> None:
        """Add the weighted values to the sums. A later span's go by way of the scores, which are spent."""
        given = self.given
        with loop(self.wide, name="piece") as p:

            def addresses(j: Expr) -> tuple[Expr, Expr]:
                return self.own + given.weights_at + j * WEIGHTS_PITCH, self._packed(first + j, self.deep + p)

            target = let(self.own + T.Select(opens, given.sums_at + p * (2 * BLOCK_BYTES), given.scores_at))
            self.engine.multiply(Steps(0, count, addresses), PIECE, target)
            with when(tirx.Not(opens)), loop(PIECE, name="row") as row:
                for half in _HALVES:
                    at = (p * PIECE + row) * PIECE + half
                    old = self.sums.load(at, LANES) * self.decays.load(row * LANES, LANES)
                    self.sums.store(at, old + self.scores.load(row * PIECE + half, LANES))

    def finish(self) -> None:
        given, one = self.given, broadcast(1.0, LANES)
        with loop(self.rows, name="row") as row:
            total = across(self.totals.load(row * LANES, LANES), add)
            self.totals[row * LANES] = lane(total, 0)
            inverse = hold(one / larger(one, total))  # Only an empty row's total is less.
            with loop(self.wide, name="piece") as p:
                piece = [self.sums.load((p * PIECE + row) * PIECE + h, LANES) * inverse for h in _HALVES]
                at = given.out + ((self.top + row) * given.value_dim + p * PIECE) * ITEM_BYTES[self.dtype]
                pieces.store_floats(at, self.dtype, pieces.leading(given.value_dim - p * PIECE), piece)
        (lse,) = given.arrays("lse", "float32")
        with loop(self.rows, name="row") as row:
            lse[self.top + row] = log_sum_exp(self.tops[row * LANES] * self.factor, self.totals[row * LANES])


def build(engine: str, native: bool, dtype: str) -> Any:
    unit = multiplier(Blocks(engine, PIECE, PIECE), native)
    with function() as f:
        given = f.arguments(SIGNATURE)
        queues = Queues(
            given.scratch + given.worker_bytes - QUEUE_FLOATS * 4, given.worker_bytes, given.threads
        )
        queues.fill(lambda worker: T.truncdiv(given.batch * given.parts * worker, given.threads))
        with workers(given.threads, llvm=STEALING_IR + unit.ir(dtype)) as worker:
            (starts,) = given.arrays("starts")
            own = let(given.scratch + worker * given.worker_bytes, "own")
            with loop(given.slots, name="slot") as slot:
                f.array(own + given.tags_at, "int64", "tags")[2 * slot] = integer(-1)
            with unit.thread(own), forward_units(given, worker, queues) as queries:
                tile = _Tile(given, unit, dtype, own, queries)
                start = let(starts[queries.index], "start")
                length = let(starts[queries.index + 1] - start, "length")
                spans = let(ceildiv(length, given.span), "spans")
                tile.start()
                with when(length == 0):
                    clear(tile.sums, 0, tile.wide * (PIECE * PIECE))
                with loop(spans, name="span") as span:
                    first, end = (let(start + T.truncdiv(length * i, spans)) for i in (span, span + 1))
                    with loop(first, end, "entry") as entry:
                        tile.pack(entry)
                        tile.score(entry, entry - first)
                    count = let(end - first, "count")
                    tile.weigh(first, count, span == spans - 1)
                    tile.mix(first, count, span == 0)
                tile.finish()
    return f.schedule()
