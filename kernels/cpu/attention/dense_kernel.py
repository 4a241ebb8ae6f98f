"""The kernel of `dense.py`. A worker's scratch is one array of words, which are held as float32.

Each query has four vectors: its largest score so far, its largest in this span by lane, partial sums of its
weights, and the factor that a new largest score puts on its sums.
"""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..batched import round_up
from ..product.forms import FLOATS, PAIRS
from ..product.kernel import Sums, word
from ..signature import Signature
from ..tir import pieces
from ..tir.builder import (
    ROLLED_IR,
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
    tirx,
    when,
    workers,
)
from ..tir.products import split
from ..tir.simd import LINE, LOG2_E, LOWEST, across, add, exp2, hold, larger
from ..tir.stealing import QUEUE_FLOATS, STEALING_IR, Queues
from ..tir.vectors import shuffle, transpose, vector_of

NO_MASK, BOOLEAN, ADDITIVE = range(3)
MEMBERS = 6
"""Queries in a register tile."""
_TOP, _PEAKS, _TOTAL, _DECAY = range(4)
SIGNATURE = Signature(
    "q q_batch q_head q_token k k_batch k_head k_token v v_batch v_head v_token",
    "mask mask_batch mask_head mask_token mask_kind causal scale:real least:real out",
    "scratch worker_size threads spans tokens batch queries keys heads group tile span",
    "scores_at sums_at rows_at packed_at",
)
"""Each tensor has its strides. A query's sums are divided by at least `least`. The last four say where
buffers are in a worker's scratch, in words."""


@dataclass(frozen=True)
class Shape:
    """What is compiled in."""

    lanes: int
    vectors: int
    dim: int
    value_dim: int
    step: int
    """Values in a word."""

    @property
    def panel(self) -> int:
        """Keys in a register tile."""
        return self.lanes * self.vectors

    @property
    def deep(self) -> int:
        """Words that hold a query or a key."""
        return round_up(-(-self.dim // self.step), self.lanes)

    @property
    def wide(self) -> int:
        """Words that hold `step` keys' values, or one query's sums."""
        return round_up(self.value_dim, self.lanes)


def _runs(size: int, step: int, body: Callable[[Expr, int], None]) -> None:
    """Cover `size` by `body(first, count)`, with counts of `step` and then the rest."""
    if size >= step:
        with loop(size // step) as i:
            body(i * step, step)
    if size % step:
        body(integer(size - size % step), size % step)


class _Task:
    """Writes the code for one tile of queries."""

    def __init__(self, given: Arguments, shape: Shape, dtype: str, own: Array, task: Expr) -> None:
        self.given, self.shape, self.own, self.lanes = given, shape, own, shape.lanes
        self.q, self.k, self.v, self.out = given.arrays("q k v out", dtype)
        self.line = LINE * 4 // pieces.ITEM_BYTES[dtype]
        self.matrix, tile = split(task, ceildiv(given.queries, given.tile))
        item, head = split(self.matrix, given.heads)
        self.top, kv_head = let(tile * given.tile, "top"), let(T.truncdiv(head, given.group), "kv_head")
        spans, regular = (
            Function.array(given.spans, "int64"),
            (integer(0), given.queries, integer(0), given.keys),
        )
        first_query, queries, first_key, self.keys = (
            let(T.if_then_else(given.spans != 0, spans[4 * item + i], own)) for i, own in enumerate(regular)
        )
        self.rows = let(T.min(queries - self.top, given.tile), "rows")
        self.strips = let(ceildiv(self.rows, MEMBERS), "strips")
        self.q_at = let(item * given.q_batch + head * given.q_head + (first_query + self.top) * given.q_token)
        self.k_at = let(item * given.k_batch + kv_head * given.k_head + first_key * given.k_token)
        self.v_at = let(item * given.v_batch + kv_head * given.v_head + first_key * given.v_token)
        self.mask_at = let(item * given.mask_batch + head * given.mask_head)
        before = T.Select(given.spans != 0, first_query, item * given.queries)
        self.out_at = let(((before + self.top) * given.heads + head) * shape.value_dim)
        self.padded = let(ceildiv(self.keys, shape.panel) * shape.panel, "padded")
        self.keys_at = let(given.packed_at + self.padded, "keys_at")  # after a row of the mask
        self.values_at = let(self.keys_at + self.padded * shape.deep, "values_at")
        self.pitch = let(given.span + shape.lanes, "pitch")
        self.by_query = tirx.Or(given.mask_token != 0, given.causal != 0)

    def _state(self, row: Expr, which: int) -> Expr:
        return self.given.rows_at + (row * 4 + which) * self.lanes

    def _get(self, at: Expr) -> Expr:
        return let(self.own.load(at, self.lanes))

    def _read(self, array: Array, at: Expr, count: int) -> Expr:
        """A vector of up to `count` values, and then zeros."""
        if count >= self.lanes:
            return let(array.load(at, self.lanes))
        return let(vector_of([array[at + i] if i < count else T.float32(0) for i in range(self.lanes)]))

    def _words(self, vectors: list[Expr]) -> Expr:
        """One vector of words, from `step` vectors of values."""
        return vectors[0] if len(vectors) == 1 else T.reinterpret("float32x16", pieces.narrow(*vectors))

    def _read_words(self, array: Array, at: Expr, count: int) -> Expr:
        firsts = range(0, self.lanes * self.shape.step, self.lanes)
        return self._words([self._read(array, at + first, count - first) for first in firsts])

    def _products(
        self, starts: list[list[Expr]], steps: Expr, a: Expr, a_pitch: Expr, b: Expr, b_pitch: int
    ) -> Any:
        """`starts` plus the products of `MEMBERS` rows of words at `a` with the rows of vectors at `b`."""
        lanes, vectors = self.lanes, len(starts[0])
        sums = Sums(
            FLOATS if self.shape.step == 1 else PAIRS, lanes, MEMBERS, vectors, lambda m, v: starts[m][v]
        )
        a, b = let(a), let(b)
        with loop(steps, name="step") as step, rolled():
            right = [self._get(b + step * b_pitch + v * lanes) for v in range(vectors)]
            for m in range(MEMBERS):
                sums.add(m, right, word(self.own, a + m * a_pitch + step, lanes))
        return [sums[m] for m in range(MEMBERS)]

    def _mask(self, target: Expr, source: Expr, count: Expr, end: Expr) -> None:
        """What to add to `count` scores, and then -inf up to `end`, which is whole vectors."""
        own, kind = self.own, self.given.mask_kind
        flags, biases = (Function.array(self.given.mask, dtype) for dtype in ("uint8", "float32"))

        def flag(i: Expr, lanes: int) -> Expr:
            kept = flags.load(source + i, lanes)
            none = integer(0) if lanes == 1 else broadcast(T.uint8(0), lanes)
            return tirx.Select(kept != none, broadcast(0.0, lanes), broadcast(-math.inf, lanes))

        with loop(T.truncdiv(count, self.lanes), T.truncdiv(end, self.lanes)) as v:
            own.store(target + v * self.lanes, broadcast(-math.inf, self.lanes))
        for case, read in [
            (NO_MASK, lambda i, lanes: broadcast(0.0, lanes)),
            (BOOLEAN, flag),
            (ADDITIVE, lambda i, lanes: biases.load(source + i, lanes)),
        ]:
            with when(kind == case):
                sweep(count, self.lanes, lambda i, n, read=read: own.store(target + i, read(i, n)))  # type: ignore[misc]

    def pack(self, reach: Array) -> None:
        """The head's keys and values, up to the last that a mask of keys keeps: that sets `reach`."""
        given, shape, lanes, own = self.given, self.shape, self.lanes, self.own
        reach[0] = self.keys
        with when(given.mask_token == 0):
            self._mask(given.packed_at, self.mask_at, self.keys, self.padded)
            with T.While(T.And(reach[0] > 1, own[given.packed_at + reach[0] - 1] < T.float32(LOWEST))):
                reach[0] = reach[0] - 1
        last = let(reach[0] - 1, "last")  # Keys past it repeat it, and get a weight of zero.
        with loop(ceildiv(last + 1, lanes * shape.step) * shape.step, name="vector") as v:
            panel, within = split(v, shape.vectors)
            target = let(self.keys_at + panel * (shape.panel * shape.deep) + within * lanes, "target")
            rows = [let(self.k_at + T.min(v * lanes + i, last) * given.k_token) for i in range(lanes)]

            def square(first: Expr, count: int) -> None:
                for j, words in enumerate(
                    transpose([self._read_words(self.k, r + first, count) for r in rows])
                ):
                    own.store(target + (T.truncdiv(first, shape.step) + j) * shape.panel, words)

            _runs(shape.dim, lanes * shape.step, square)
        with loop(ceildiv(last + 1, shape.step), name="key") as j:
            rows = [
                let(self.v_at + T.min(j * shape.step + i, last) * given.v_token) for i in range(shape.step)
            ]

            def vector(first: Expr, count: int) -> None:
                words = self._words([self._read(self.v, row + first, count) for row in rows])
                if shape.step == 2:
                    halves = let(T.reinterpret("uint16x32", words))
                    picks = [side + i for i in range(lanes) for side in (0, lanes)]
                    words = T.reinterpret("float32x16", shuffle(halves, halves, picks))
                own.store(self.values_at + j * shape.wide + first, words)

            _runs(shape.value_dim, lanes, vector)

    def start(self) -> None:
        """Copy the queries. Rows past the last repeat it."""
        shape, lanes, own = self.shape, self.lanes, self.own
        with loop(self.strips * MEMBERS, name="row") as row:
            source = let(self.q_at + T.min(row, self.rows - 1) * self.given.q_token, "source")

            def vector(first: Expr, count: int) -> None:
                words = self._read_words(self.q, source + first, count)
                own.store(row * shape.deep + T.truncdiv(first, shape.step), words)

            _runs(shape.dim, lanes * shape.step, vector)
            for which, value in [(_TOP, LOWEST), (_PEAKS, LOWEST), (_TOTAL, 0.0)]:
                own.store(self._state(row, which), broadcast(value, lanes))
            for first in range(0, shape.wide, lanes):
                own.store(self.given.sums_at + row * shape.wide + first, broadcast(0.0, lanes))

    def score(self, left: Expr, count: Expr, end: Expr) -> None:
        """The scores of `count` keys from `left`, with their scale and mask, and then -inf up to `end`."""
        given, shape, lanes, own = self.given, self.shape, self.lanes, self.own
        with when(self.by_query), loop(self.strips * MEMBERS, name="row") as row:
            query = let(self.top + T.min(row, self.rows - 1), "query")
            seen = let(T.Select(given.causal != 0, T.max(T.min(query + 1 - left, count), 0), count), "seen")
            source = let(self.mask_at + query * given.mask_token + left, "source")
            self._mask(let(given.scores_at + row * self.pitch), source, seen, end)
        masks = let(T.Select(self.by_query, given.scores_at, given.packed_at + left), "masks")
        masks_pitch = let(T.Select(self.by_query, self.pitch, integer(0)), "masks_pitch")
        with loop(ceildiv(end, shape.panel), name="panel") as panel:
            first = let(panel * shape.panel, "first")
            keys, steps = self.keys_at + (left + first) * shape.deep, -(-shape.dim // shape.step)
            for vectors in range(shape.step, shape.vectors + 1, shape.step):
                with when(T.min(end - first, shape.panel) == vectors * lanes), loop(self.strips) as strip:
                    zeros, top = [[broadcast(0.0, lanes)] * vectors] * MEMBERS, let(strip * MEMBERS)
                    found = self._products(zeros, steps, top * shape.deep, shape.deep, keys, shape.panel)
                    for m, sums in enumerate(found):
                        mask = let(masks + (top + m) * masks_pitch + first)
                        target = let(given.scores_at + (top + m) * self.pitch + first)
                        peaks = self._get(self._state(top + m, _PEAKS))
                        for v, value in enumerate(sums):
                            value = let(value * broadcast(given.scale, lanes) + self._get(mask + v * lanes))
                            own.store(target + v * lanes, value)
                            peaks = T.max(peaks, value)
                        own.store(self._state(top + m, _PEAKS), peaks)

    def weigh(self, end: Expr) -> None:
        """Turn the scores into words of weights, in place."""
        given, shape, lanes, own = self.given, self.shape, self.lanes, self.own
        factor, degree = broadcast(LOG2_E, lanes), 6 if shape.step == 1 else 4
        with loop(self.strips * MEMBERS, name="row") as row:
            top = across(self._get(self._state(row, _PEAKS)), larger)
            own.store(
                self._state(row, _DECAY), exp2((self._get(self._state(row, _TOP)) - top) * factor, degree)
            )
            own.store(self._state(row, _TOP), top)
        with loop(self.strips * MEMBERS, name="row") as row:
            top, total = hold(self._get(self._state(row, _TOP))), registers(lanes, "total")
            total.store(0, self._get(self._state(row, _TOTAL)) * self._get(self._state(row, _DECAY)))
            scores = let(given.scores_at + row * self.pitch, "scores")
            self._prefetch(row)
            with loop(T.truncdiv(end, lanes * shape.step), name="vector") as v:
                places = [scores + (v * shape.step + i) * lanes for i in range(shape.step)]
                weights = [exp2((self._get(at) - top) * factor, degree) for at in places]
                own.store(scores + v * lanes, self._words(weights))
                total.store(0, total.load(0, lanes) + sum(weights[1:], weights[0]))
            own.store(self._state(row, _TOTAL), total.load(0, lanes))

    def _prefetch(self, row: Expr) -> None:
        """This token's output, and its next head: the hardware does not foresee such short runs."""
        given, shape, token = self.given, self.shape, self.top + row
        for array, start, size in [
            (self.q, self.q_at + row * given.q_token + given.q_head, shape.dim),
            (self.k, self.k_at + token * given.k_token + given.k_head, shape.dim),
            (self.v, self.v_at + token * given.v_token + given.v_head, shape.value_dim),
            (self.out, self.out_at + row * given.heads * shape.value_dim, shape.value_dim),
        ]:
            for first in range(0, size, self.line):
                array.prefetch(start + first)

    def mix(self, left: Expr, count: Expr) -> None:
        """Add the weighted values to the sums."""
        given, shape, lanes = self.given, self.shape, self.lanes
        values = let(self.values_at + T.truncdiv(left, shape.step) * shape.wide, "values")

        def columns(first: Expr, width: int) -> None:
            with loop(self.strips, name="strip") as strip:
                rows = [let(strip * MEMBERS + m) for m in range(MEMBERS)]
                places = [
                    [given.sums_at + r * shape.wide + first + c for c in range(0, width, lanes)] for r in rows
                ]
                starts = [
                    [self.own.load(at, lanes) * self.own.load(self._state(r, _DECAY), lanes) for at in own]
                    for r, own in zip(rows, places, strict=True)
                ]
                weights, steps = given.scores_at + rows[0] * self.pitch, ceildiv(count, shape.step)
                found = self._products(starts, steps, weights, self.pitch, values + first, shape.wide)
                for at, value in zip(itertools.chain(*places), itertools.chain(*found), strict=True):
                    self.own.store(at, value)

        _runs(shape.wide, shape.panel, columns)

    def attend(self, reach: Expr) -> None:
        given, whole = self.given, self.lanes * self.shape.step
        self.start()
        keys = let(T.Select(given.causal != 0, T.min(reach, self.top + self.rows), reach), "keys")
        with loop(ceildiv(keys, given.span), name="span") as span:
            left = let(span * given.span, "left")
            count = let(T.min(keys - left, given.span), "count")
            end = let(ceildiv(count, whole) * whole, "end")
            self.score(left, count, end)
            self.weigh(end)
            self.mix(left, count)
        self.finish()

    def finish(self) -> None:
        given, shape, lanes, one = self.given, self.shape, self.lanes, broadcast(1.0, self.lanes)
        with loop(self.rows, name="row") as row:
            total = across(self._get(self._state(row, _TOTAL)), add)
            inverse = hold(one / larger(broadcast(given.least, lanes), total))
            target = let(self.out_at + row * given.heads * shape.value_dim, "target")

            def vector(first: Expr, count: int) -> None:
                value = let(self._get(given.sums_at + row * shape.wide + first) * inverse)
                if count == lanes:
                    self.out.store(target + first, value)
                for i in range(count % lanes):
                    self.out[target + first + i] = shuffle(value, value, [i])

            _runs(shape.value_dim, lanes, vector)


def build(dtype: str, engine: str = "", native: bool = False, **sizes: int) -> Any:
    shape = Shape(**sizes)
    llvm = STEALING_IR + ROLLED_IR + (pieces.pieces_ir(dtype, native) if shape.step == 2 else "")
    with function() as f:
        given = f.arguments(SIGNATURE)
        threads, size = given.threads, given.worker_size
        tasks = let(given.batch * given.heads * ceildiv(given.queries, given.tile), "tasks")
        queues = Queues(given.scratch + (size - QUEUE_FLOATS) * 4, size * 4, threads)
        queues.fill(lambda worker: T.truncdiv(tasks * worker, threads))
        with when(given.spans != 0):
            (spans,), (out,), width = (
                given.arrays("spans", "int64"),
                given.arrays("out", dtype),
                given.heads * shape.value_dim,
            )
            with loop(
                let((spans[4 * given.batch - 4] + spans[4 * given.batch - 3]) * width), given.tokens * width
            ) as i:
                out[i] = T.float32(0)
        with workers(threads, llvm=llvm) as worker:
            own = f.array(given.scratch + worker * size * 4, "float32", "own")
            held, reach = registers(1, "held", "int64"), registers(1, "reach", "int64")
            held[0] = integer(-1)
            with queues.tasks(worker) as number:
                task = _Task(given, shape, dtype, own, number)
                with when(task.rows > 0):
                    with when(held[0] != task.matrix):
                        held[0] = task.matrix
                        task.pack(reach)
                    task.attend(reach[0])
    return f.schedule()
