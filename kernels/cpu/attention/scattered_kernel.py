"""Attention a query at a time, with features along the lanes: it touches the kept pairs and nothing else."""

import math
from typing import Any

from ..tir.builder import (
    Arguments,
    Array,
    Expr,
    Function,
    T,
    broadcast,
    ceildiv,
    function,
    let,
    loop,
    when,
    workers,
)
from ..tir.products import Products
from ..tir.simd import LOG2_E, add, exponentials, first_lanes, fold, hold, lane, larger
from . import fused_kernel
from .fused_kernel import SCATTERED, Unit, signature

_WIDE = 4


class _Row:
    """Writes the code for one query."""

    def __init__(self, members: int, products: Products, call: Arguments, unit: Unit) -> None:
        self.members, self.products, self.call, self.unit = members, products, call, unit
        starts, self.keys = call.arrays("starts key_list")
        self.first = let(starts[unit.index], "first")
        self.count = let(starts[unit.index + 1] - self.first, "count")
        self.query = let(unit.query + unit.place, "query")

    def key(self, j: Expr) -> Expr:
        return self.keys[self.first + j]

    def dots(self, own: Array, others: Array, size: Expr, results: Array, factor: Expr) -> None:
        with loop(ceildiv(self.count, self.members), name="group") as g:
            entries = [T.min(g * self.members + m, self.count - 1) for m in range(self.members)]
            rows = [(self.unit.key + self.key(j)) * size for j in entries]
            sums = self.products.dots(own, let(self.query * size), others, rows, size)
            results.store(g * self.members, sums * broadcast(factor, self.members))

    def scores(self, q: Array, k: Array, results: Array) -> None:
        """In base 2, and -inf for padding."""
        self.dots(q, k, self.call.dim, results, self.call.scale * T.float32(LOG2_E))
        key_mask = Function.array(self.call.key_mask, "uint8")
        with when(self.call.key_mask != 0), loop(self.count, name="key") as j:
            results[j] = T.Select(
                key_mask[self.unit.padding + self.key(j)] == 0, T.float32(-math.inf), results[j]
            )

    def mix(self, tensor: Array, size: Expr, weights: Array, out: Array, factor: Expr) -> None:
        """Write the weighted sum of the keys' rows, times a vector `factor`, as the query's row of `out`."""

        def columns(left: Expr, vectors: int) -> None:
            def term(j: Expr, _: Expr, c: Expr) -> Expr:
                return weights[j] * tensor[(self.unit.key + self.key(j)) * size + left + c]

            for v, vector in enumerate(self.products.sums(1, vectors, self.count, term)[0]):
                out.store(self.query * size + left + v * self.products.lanes, vector * factor)

        self.products.by_vectors(size, _WIDE, columns)

    def spread(self, tensor: Array, size: Expr, weights: Array, sums: Array, own: Expr) -> None:
        """Add the query's row, weighted, to each of its keys' rows of `sums`."""
        lanes = self.products.lanes

        def columns(left: Expr, vectors: int) -> None:
            row = [hold(tensor.load(self.query * size + left + v * lanes, lanes)) for v in range(vectors)]
            with loop(self.count, name="key") as j:
                at, weight = let((own + self.key(j)) * size + left), hold(broadcast(weights[j], lanes))
                for v, vector in enumerate(row):
                    sums.store(at + v * lanes, sums.load(at + v * lanes, lanes) + weight * vector)

        self.products.by_vectors(size, _WIDE, columns)


def forward(lanes: int, members: int) -> Any:
    products = Products(lanes)
    with function() as f:
        call = f.arguments(signature(False, SCATTERED))
        with workers(call.threads) as worker, fused_kernel.forward_units(call, worker) as unit:
            q, k, v, out, lse = call.arrays("q k v out lse", "float32")
            (weights,) = fused_kernel.buffers(call, worker, weights=0)
            row = _Row(members, products, call, unit)
            row.scores(q, k, weights)
            top, total = exponentials(weights, weights, 0, row.count, T.float32(1), lanes)
            one = broadcast(1.0, lanes)  # Only an empty row's total is less.
            row.mix(v, call.value_dim, weights, out, hold(one / larger(one, total)))
            lse[row.query] = fused_kernel.log_sum_exp(lane(top, 0), lane(total, 0))
    return products.schedule(f)


def backward(lanes: int, members: int) -> Any:
    products = Products(lanes)
    with function() as f:
        call = f.arguments(signature(True, SCATTERED))
        with workers(call.threads) as worker:
            grad, q, k, v, out, lse, dq, dk, dv = call.arrays("grad q k v out lse dq dk dv", "float32")
            weights, slopes = fused_kernel.buffers(call, worker, weights=call.span, slopes=0)
            with fused_kernel.backward_units(call, worker, dk, dv) as (unit, own):
                row = _Row(members, products, call, unit)
                row.scores(q, k, weights)
                row.dots(grad, v, call.value_dim, slopes, T.float32(1))
                at = let(row.query * call.value_dim)
                delta = fold(
                    call.value_dim,
                    lanes,
                    0.0,
                    lambda i: grad.load(at + i, lanes) * out.load(at + i, lanes),
                    add,
                )
                shift = hold(broadcast(lse[row.query] * T.float32(LOG2_E), lanes))
                with loop(ceildiv(row.count, lanes)) as i:
                    # What earlier calls left past the row's end could be denormal, and so slow.
                    score, pull = (
                        first_lanes(row.count - i * lanes, a.load(i * lanes, lanes), 0.0)
                        for a in (weights, slopes)
                    )
                    weight = fused_kernel.probability(score - shift)
                    weights.store(i * lanes, weight)
                    slopes.store(i * lanes, (pull - delta) * weight * broadcast(call.scale, lanes))
                row.mix(k, call.dim, slopes, dq, broadcast(1.0, lanes))
                row.spread(q, call.dim, slopes, dk, own)
                row.spread(grad, call.value_dim, weights, dv, own)
    return products.schedule(f)


def build(gradient: bool, lanes: int, members: int) -> Any:
    return (backward if gradient else forward)(lanes, members)
