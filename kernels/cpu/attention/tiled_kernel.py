"""Attention on tiles of queries, each against the list of keys that any of them keeps.

Queries lie along the lanes. So keys and values are read in place and broadcast, any list of keys will do,
and a softmax's maximum and sum need no shuffles. The list starts with the keys that the whole tile keeps;
the others have a bit for each query. Scores are in base 2.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ..tir.builder import (
    Arguments,
    Array,
    Expr,
    Function,
    T,
    broadcast,
    function,
    integer,
    let,
    loop,
    otherwise,
    registers,
    when,
    workers,
)
from ..tir.products import Products, offsets
from ..tir.simd import LOG2_E, LOWEST, clear, exp2, hold, larger, where_set
from ..tir.vectors import transpose
from . import fused_kernel
from .fused_kernel import TILED, Unit, signature


@dataclass(frozen=True)
class Shape:
    """The register tile: `members` keys by `vectors` vectors of queries."""

    lanes: int
    vectors: int
    members: int
    wide: int
    """Vectors of a key's gradient that fit in registers for all the members."""

    @property
    def height(self) -> int:
        return self.lanes * self.vectors


class _Tile:
    """Writes the code for one tile of queries. A panel is `(size, height)`: a row for each key or feature."""

    def __init__(self, shape: Shape, products: Products, call: Arguments, unit: Unit) -> None:
        self.shape, self.products, self.call, self.unit = shape, products, call, unit
        starts, whole, self.keys, self.bits = call.arrays("starts whole key_list bits")
        self.key_mask = Function.array(call.key_mask, "uint8")
        self.first, self.end = let(starts[unit.index], "first"), let(starts[unit.index + 1], "end")
        self.unmasked = let(self.first + T.Select(call.key_mask == 0, whole[unit.index], integer(0)))
        self.top = let(unit.query + unit.place * shape.height, "top")
        self.rows = let(T.min(call.queries - unit.place * shape.height, shape.height), "rows")

    def vector(self, panel: Array, row: Expr, v: Expr) -> Expr:
        return panel.load(row * self.shape.height + v * self.shape.lanes, self.shape.lanes)

    def put(self, panel: Array, row: Expr, v: Expr, value: Expr) -> None:
        panel.store(row * self.shape.height + v * self.shape.lanes, value)

    def gather(self, tensor: Array, size: Expr, panel: Array, factor: Expr) -> None:
        """Transpose the tile's rows into a panel. Rows past the last repeat it."""
        lanes = self.shape.lanes
        with loop(self.shape.vectors) as v, loop(T.truncdiv(size, lanes), name="square") as q:
            rows = [(self.top + T.min(v * lanes + i, self.rows - 1)) * size for i in range(lanes)]
            for j, column in enumerate(transpose([tensor.load(row + q * lanes, lanes) for row in rows])):
                self.put(panel, q * lanes + j, v, column * broadcast(factor, lanes))

    def scatter(self, panel: Array, size: Expr, tensor: Array, factor: Callable[[Expr], Expr]) -> None:
        lanes = self.shape.lanes
        with loop(T.truncdiv(self.rows + lanes - 1, lanes)) as v:
            scale = hold(factor(v))
            with loop(T.truncdiv(size, lanes), name="square") as q:
                square = transpose([self.vector(panel, q * lanes + j, v) * scale for j in range(lanes)])
                for i in reversed(range(lanes)):  # Rows past the last land on it, and so go first.
                    row = self.top + T.min(v * lanes + i, self.rows - 1)
                    tensor.store(row * size + q * lanes, square[i])

    def dots(self, tensor: Array, size: Expr, entry: Expr, panel: Array) -> list[list[Expr]]:
        """The products of a group of keys' rows with every query's column of the panel."""
        shape = self.shape
        rows = offsets([(self.unit.key + self.keys[entry + m]) * size for m in range(shape.members)])

        def term(d: Expr, m: Expr, c: Expr) -> Expr:
            return tensor[rows[m] + d] * panel[d * shape.height + c]

        return self.products.sums(shape.members, shape.vectors, size, term)

    def masked(self, entry: Expr, scores: list[list[Expr]], use: Callable[[int, int, Expr], None]) -> None:
        """`use(member, vector, score)` for a group of keys, with -inf for the pairs that are dropped."""
        with when(entry < self.unmasked):
            for m, row in enumerate(scores):
                for v, score in enumerate(row):
                    use(m, v, score)
        with otherwise(entry < self.unmasked):
            for m, row in enumerate(scores):
                present = self.key_mask[self.unit.padding + self.keys[entry + m]]
                kept = let(T.if_then_else(self.call.key_mask == 0, integer(1), T.min(present, 1)))
                for v, score in enumerate(row):
                    bits = self.bits[(entry + m) * self.shape.vectors + v] * kept
                    use(m, v, where_set(bits, score, -math.inf))

    def mix(
        self,
        tensor: Array,
        size: Expr,
        entries: tuple[Expr, Expr],
        weights: Array,
        sums: Array,
        decay: Array | None,
    ) -> None:
        """Add each query's weighted sum of the keys' rows to `sums`, after multiplying it by `decay`."""
        shape, (first, count) = self.shape, entries
        with loop(T.truncdiv(size, shape.members), name="features") as g:
            feature = let(g * shape.members, "feature")

            def term(j: Expr, m: Expr, c: Expr) -> Expr:
                row = (self.unit.key + self.keys[first + j]) * size
                return tensor[row + feature + m] * weights[j * shape.height + c]

            def start(m: Expr, c: Expr) -> Expr:
                before = sums[(feature + m) * shape.height + c]
                return before if decay is None else before * decay[c]

            for m, row in enumerate(self.products.sums(shape.members, shape.vectors, count, term, start)):
                for v, vector in enumerate(row):
                    self.put(sums, feature + m, v, vector)

    def spread(
        self, tensor: Array, size: Expr, entries: tuple[Expr, Expr], weights: Array, sums: Array, own: Expr
    ) -> None:
        """Add each key's weighted sum of the queries' rows to its row of `sums`."""
        shape, (first, count) = self.shape, entries
        with loop(T.truncdiv(count, shape.members), name="group") as g:
            j = let(g * shape.members)

            def columns(left: Expr, vectors: int) -> None:
                def term(i: Expr, m: Expr, c: Expr) -> Expr:
                    return weights[(j + m) * shape.height + i] * tensor[(self.top + i) * size + left + c]

                # Added afterwards, one by one, since a key that pads the list may be in it twice.
                for m, row in enumerate(self.products.sums(shape.members, vectors, self.rows, term)):
                    at = let((own + self.keys[first + j + m]) * size + left)
                    for v, vector in enumerate(row):
                        sums.store(
                            at + v * shape.lanes, sums.load(at + v * shape.lanes, shape.lanes) + vector
                        )

            self.products.by_vectors(size, shape.wide, columns)

    def steps(self) -> Any:
        return loop(let(T.truncdiv(self.end - self.first + self.call.span - 1, self.call.span)), name="span")

    def entries(self, step: Expr) -> tuple[Expr, Expr]:
        first = let(self.first + step * self.call.span)
        return first, let(T.min(self.end - first, self.call.span), "count")


def forward(shape: Shape) -> Any:
    products, lanes, height, vectors = Products(shape.lanes), shape.lanes, shape.height, range(shape.vectors)
    with function() as f:
        call = f.arguments(signature(False, TILED))
        with workers(call.threads) as worker, fused_kernel.forward_units(call, worker) as unit:
            q, k, values, out, lse = call.arrays("q k v out lse", "float32")
            queries, sums, scores = fused_kernel.buffers(
                call, worker, queries=call.dim * height, sums=call.value_dim * height, scores=0
            )
            tile = _Tile(shape, products, call, unit)
            tile.gather(q, call.dim, queries, call.scale * T.float32(LOG2_E))
            clear(sums, 0, call.value_dim * height)
            tops, totals, state = (
                registers(height, "tops"),
                registers(height, "totals"),
                registers(2 * height),
            )
            for v in vectors:
                tile.put(tops, 0, v, broadcast(LOWEST, lanes))
                tile.put(totals, 0, v, broadcast(0.0, lanes))

            with tile.steps() as step:
                first, count = entries = tile.entries(step)
                before = [hold(tile.vector(tops, 0, v)) for v in vectors]
                with loop(T.truncdiv(count, shape.members), name="group") as g:

                    def keep(m: int, v: int, score: Expr) -> None:
                        tile.put(scores, g * shape.members + m, v, score)
                        tile.put(tops, 0, v, larger(tile.vector(tops, 0, v), score))

                    entry = let(first + g * shape.members, "entry")
                    tile.masked(entry, tile.dots(k, call.dim, entry, queries), keep)

                top = [hold(tile.vector(tops, 0, v)) for v in vectors]
                decay, added = registers(height, "decay"), registers(height, "added")
                for v in vectors:
                    tile.put(decay, 0, v, exp2(before[v] - top[v]))
                    tile.put(added, 0, v, broadcast(0.0, lanes))
                with loop(count, name="key") as j:
                    for v in vectors:
                        weight = exp2(tile.vector(scores, j, v) - top[v])
                        tile.put(scores, j, v, weight)
                        tile.put(added, 0, v, tile.vector(added, 0, v) + weight)
                for v in vectors:
                    decayed = tile.vector(totals, 0, v) * tile.vector(decay, 0, v)
                    tile.put(totals, 0, v, decayed + tile.vector(added, 0, v))
                tile.mix(values, call.value_dim, entries, scores, sums, decay)

            # Copied out, so that `tops` and `totals` have constant indices only, and stay in registers.
            for v in vectors:
                tile.put(state, 0, v, tile.vector(tops, 0, v))
                tile.put(state, 1, v, tile.vector(totals, 0, v))
            one = broadcast(1.0, lanes)  # Only an empty row's total is less.
            tile.scatter(sums, call.value_dim, out, lambda v: one / larger(one, tile.vector(state, 1, v)))
            with loop(tile.rows, name="row") as i:
                lse[tile.top + i] = fused_kernel.log_sum_exp(state[i], state[height + i])
    return products.schedule(f)


def backward(shape: Shape) -> Any:
    products, lanes, height, vectors = Products(shape.lanes), shape.lanes, shape.height, range(shape.vectors)
    with function() as f:
        call = f.arguments(signature(True, TILED))
        with workers(call.threads) as worker:
            grad, q, k, values, out, lse, dq, dk, dv = call.arrays("grad q k v out lse dq dk dv", "float32")
            size, span = T.max(call.dim, call.value_dim) * height, call.span * height
            queries, grads, sums, weights, slopes, state = fused_kernel.buffers(
                call, worker, queries=size, grads=size, sums=size, weights=span, slopes=span, state=0
            )
            with fused_kernel.backward_units(call, worker, dk, dv) as (unit, own):
                tile = _Tile(shape, products, call, unit)
                tile.gather(q, call.dim, queries, call.scale * T.float32(LOG2_E))
                tile.gather(grad, call.value_dim, grads, T.float32(1))
                tile.gather(out, call.value_dim, sums, T.float32(1))
                # The state's first row is the log-sum-exp, and its second is `sum(grad * out)`.
                with loop(height, name="row") as i:
                    state[i] = lse[tile.top + T.min(i, tile.rows - 1)] * T.float32(LOG2_E)
                    state[height + i] = T.float32(0)
                with loop(call.value_dim, name="feature") as d:
                    for v in vectors:
                        product = tile.vector(grads, d, v) * tile.vector(sums, d, v)
                        tile.put(state, 1, v, tile.vector(state, 1, v) + product)
                clear(sums, 0, call.dim * height)

                with tile.steps() as step:
                    first, count = entries = tile.entries(step)
                    with loop(T.truncdiv(count, shape.members), name="group") as g:
                        entry = let(first + g * shape.members, "entry")
                        scores = tile.dots(k, call.dim, entry, queries)
                        tile.masked(
                            entry, scores, lambda m, v, x: tile.put(weights, g * shape.members + m, v, x)
                        )
                    with loop(count, name="key") as j:
                        for v in vectors:
                            shifted = tile.vector(weights, j, v) - tile.vector(state, 0, v)
                            tile.put(weights, j, v, fused_kernel.probability(shifted))
                    with loop(T.truncdiv(count, shape.members), name="group") as g:
                        j = let(g * shape.members)
                        for m, row in enumerate(tile.dots(values, call.value_dim, let(first + j), grads)):
                            for v, pull in enumerate(row):
                                slope = (pull - tile.vector(state, 1, v)) * tile.vector(weights, j + m, v)
                                tile.put(slopes, j + m, v, slope * broadcast(call.scale, lanes))
                    tile.spread(grad, call.value_dim, entries, weights, dv, own)
                    tile.spread(q, call.dim, entries, slopes, dk, own)
                    tile.mix(k, call.dim, entries, slopes, sums, None)
                tile.scatter(sums, call.dim, dq, lambda v: broadcast(1.0, lanes))
    return products.schedule(f)


def build(gradient: bool, **shape: int) -> Any:
    return (backward if gradient else forward)(Shape(**shape))
