"""Sparse times dense: groups of `members` rows that share a list of columns, against a panel of the other.

Rows are done a strip at a time, which goes straight to the output, or through a buffer where it has to
be transposed or cut short.
"""

from typing import Any

from ..signature import Signature
from ..tir.builder import Array, Expr, T, ceildiv, function, integer, let, loop, otherwise, when, workers
from ..tir.products import Products, share, split
from ..tir.simd import LINE, copy
from ..tir.vectors import transpose
from .packing_kernel import operand, operand_arguments

SIGNATURE = Signature(
    "sparse ordered sparse_items out scratch batch threads",
    "shares:int32 starts:int64 columns:int32 sources:int32",
    "parts slots item_size height total_width transposed",
    operand_arguments("dense"),
)


def build(lanes: int, members: int, vectors: int, strip: int, ahead: int) -> Any:
    """`ahead` is how many steps before its use a row of the panel is prefetched, if any."""
    products, width = Products(lanes), vectors * lanes
    with function() as f:
        given = f.arguments(SIGNATURE)
        sparse, ordered, sparse_items, out = given.sparse, given.ordered, given.sparse_items, given.out
        batch, threads, parts, slots = given.batch, given.threads, given.parts, given.slots
        height, total_width, transposed = given.height, given.total_width, given.transposed

        with when(ordered != 0), workers(threads, name="order_values") as worker:
            unordered, wanted = given.arrays("sparse ordered", "float32")
            (origins,) = given.arrays("sources")
            with loop(sparse_items, name="item") as item, share(slots, worker, threads) as slot:
                source = let(origins[slot])
                value = let(unordered[item * given.item_size + T.max(source, 0)])
                wanted[item * slots + slot] = T.Select(source < 0, T.float32(0), value)

        dense, item_stride, panel_stride, row_stride = operand(given, "dense", lanes)
        with workers(threads) as worker:
            values = f.array(T.Select(ordered == 0, sparse, ordered), "float32", "values")
            dense, y = f.array(dense, "float32", "dense"), f.array(out, "float32")
            shares, columns, starts = given.arrays("shares columns starts")
            own = let(given.scratch + worker * strip * width * 4, "own")
            panels, row_stride = let(ceildiv(total_width, width), "panels"), let(row_stride)
            with share(batch * panels * parts, worker, threads) as task:
                index, part = split(task, parts)
                item, panel = split(index, panels)
                corner = let(item * item_stride + panel * panel_stride, "corner")
                first_value = let(T.min(item, sparse_items - 1) * slots, "first_value")
                origin, left = let(item * height * total_width), let(panel * width, "left")
                filled = let(T.min(total_width - left, width), "filled")

                with loop(let(shares[part]), let(shares[part + 1]), "strip") as s:
                    top = let(s * strip, "top")
                    rows = let(T.min(height - top, strip), "rows")
                    direct = let(T.And(transposed == 0, T.And(filled == width, rows == strip)), "direct")
                    at = let(origin + top * total_width + left, "at")
                    sums = f.array(T.Select(direct, out + at * 4, own), "float32", "sums")
                    stride = let(T.Select(direct, total_width, integer(width)), "stride")
                    with when(transposed != 0), loop(filled, name="column") as column:
                        # The hardware's prefetcher cannot follow this many rows of the output at once.
                        for line in range(LINE, strip + 1, LINE):
                            y.prefetch(origin + (left + column) * height + top + line)
                    with loop(ceildiv(rows, members), name="group") as g:
                        group = s * (strip // members) + g
                        first = let(starts[group], "first")
                        steps = let(starts[group + 1] - first)
                        if ahead:
                            with loop(steps, name="step") as step:
                                later = let(corner + columns[first + step + ahead] * row_stride)
                                for line in range(0, width, LINE):
                                    dense.prefetch(later + line)

                        def term(step: Expr, m: Expr, c: Expr) -> Expr:
                            value = values[first_value + (first + step) * members + m]
                            return value * dense[corner + columns[first + step] * row_stride + c]

                        tile = products.sums(members, vectors, steps, term)
                        for m in range(members):
                            for v in range(vectors):
                                sums.store((g * members + m) * stride + v * lanes, tile[m][v])
                    with when(transposed != 0):
                        _transpose_out(
                            sums, width, y, let(origin + left * height + top), height, rows, filled, lanes
                        )
                    with otherwise(T.Or(direct, transposed != 0)), loop(rows, name="row") as row:
                        copy(sums, row * width, y, at + row * total_width, filled, lanes)
    return products.schedule(f)


def _transpose_out(
    sums: Array, width: int, y: Array, corner: Expr, stride: Expr, rows: Expr, filled: Expr, lanes: int
) -> None:
    whole = let(T.truncdiv(rows, lanes), "whole")
    with loop(ceildiv(filled, lanes), name="vector") as v, loop(whole, name="square") as q:
        square = transpose([sums.load((q * lanes + i) * width + v * lanes, lanes) for i in range(lanes)])
        # Columns past the last land on it, and so go first.
        for j in reversed(range(lanes)):
            y.store(corner + T.min(v * lanes + j, filled - 1) * stride + q * lanes, square[j])
    with loop(whole * lanes, rows, "row") as row, loop(filled, name="column") as column:
        y[corner + column * stride + row] = sums[row * width + column]
