"""Dense times dense at a mask: as dot products, or as register tiles whose kept entries are picked out."""

from typing import Any

from ..signature import Signature
from ..tir.builder import Expr, Function, T, function, let, loop, registers, when, workers
from ..tir.products import Products, offsets, share, split
from ..tir.simd import clear, lane
from .packing_kernel import operand, operand_arguments

DOTS = Signature(
    "out zeros batch threads",
    "shares:int32 rows:int32 columns:int32 targets:int32 parts item_size",
    operand_arguments("a"),
    operand_arguments("b"),
)
TILES = Signature(
    "out zeros batch threads",
    "shares:int32 tops:int32 panels:int32 starts:int64 places:uint16 targets:int32",
    "parts item_size height depth",
    operand_arguments("a"),
    operand_arguments("b"),
)


def _zeros(f: Function, out: Expr, count: Expr, threads: Expr) -> None:
    with when(count > 0), workers(threads, name="zeros") as worker:
        first = let(T.truncdiv(count * worker, threads))
        clear(f.array(out, "float32"), first, T.truncdiv(count * (worker + 1), threads) - first)


def dots(lanes: int, members: int) -> Any:
    """A group is one row of `a` and `members` rows of `b`, which are padded to whole vectors."""
    products = Products(lanes)
    with function() as f:
        given = f.arguments(DOTS)
        out, batch, threads = given.out, given.batch, given.threads
        parts, item_size = given.parts, given.item_size
        _zeros(f, out, given.zeros, threads)
        a, a_items, _, depth = operand(given, "a", lanes)
        b, b_items, _, _ = operand(given, "b", lanes)
        with workers(threads) as worker:
            a, b, out = f.array(a, "float32", "a"), f.array(b, "float32", "b"), f.array(out, "float32")
            shares, rows, columns, targets = given.arrays("shares rows columns targets")
            depth = let(depth, "depth")
            with share(batch * parts, worker, threads) as task:
                item, part = split(task, parts)
                a_origin, b_origin = let(item * a_items), let(item * b_items)
                with loop(let(shares[part]), let(shares[part + 1]), "group") as g:
                    others = [b_origin + columns[g * members + m] * depth for m in range(members)]
                    sums = products.dots(a, let(a_origin + rows[g] * depth), b, others, depth)
                    for m in range(members):
                        out[item * item_size + targets[g * members + m]] = lane(sums, m)
    return products.schedule(f)


def tiles(lanes: int, members: int, vectors: int) -> Any:
    """A tile is `members` rows of `a` by one panel of `b`."""
    products, width = Products(lanes), vectors * lanes
    with function() as f:
        given = f.arguments(TILES)
        out, batch, threads, parts = given.out, given.batch, given.threads, given.parts
        item_size, height, depth = given.item_size, given.height, given.depth
        _zeros(f, out, given.zeros, threads)
        a, a_items, _, a_rows = operand(given, "a", lanes)
        b, b_items, b_panels, b_rows = operand(given, "b", lanes)
        with workers(threads) as worker:
            a, b, out = f.array(a, "float32", "a"), f.array(b, "float32", "b"), f.array(out, "float32")
            shares, tops, panels, targets = given.arrays("shares tops panels targets")
            starts, places = given.arrays("starts places")
            a_rows, b_rows, sums = let(a_rows), let(b_rows), registers(members * width, "sums")
            with share(batch * parts, worker, threads) as task:
                item, part = split(task, parts)
                with loop(let(shares[part]), let(shares[part + 1]), "tile") as t:
                    rows = offsets(
                        [item * a_items + T.min(tops[t] + m, height - 1) * a_rows for m in range(members)]
                    )
                    corner = let(item * b_items + panels[t] * b_panels, "corner")

                    def term(step: Expr, m: Expr, c: Expr) -> Expr:
                        return a[rows[m] + step] * b[corner + step * b_rows + c]

                    for m, row in enumerate(products.sums(members, vectors, depth, term)):
                        for v, vector in enumerate(row):
                            sums.store(m * width + v * lanes, vector)
                    with loop(let(starts[t]), let(starts[t + 1]), "entry") as entry:
                        out[item * item_size + targets[entry]] = sums[places[entry]]
    return products.schedule(f)
