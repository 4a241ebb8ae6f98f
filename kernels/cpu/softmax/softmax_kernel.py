"""Softmax and its gradient, a chunk of rows at a time.

A chunk's kept entries are gathered into a float32 buffer, each row is computed there in whole vectors, and
the results are scattered over zeros. `width` is how many neighbours move together: 0 for compressed
operands, which are only copied; 1 for single entries; more for blocks, with a bit for each entry.
"""

import math
from typing import Any

from ..signature import Signature
from ..tir.builder import Array, Expr, T, broadcast, ceildiv, function, let, loop, when, workers
from ..tir.products import share, split
from ..tir.simd import LOG2_E, add, clear, copy, exponentials, fold, prefetch, where_set


def signature(gradient: bool) -> Signature:
    """`x` is the input, or for the gradient the softmax's output."""
    return Signature(
        "grad x" if gradient else "x",
        "out scale:real scratch batch threads",
        "shares:int32 bounds:int32 starts:int64 places:int32 bits:uint32",
        "parts columns item_size buffer_size",
    )


_MOST_PREFETCHED = 1 << 14


def build(lanes: int, width: int, gradient: bool, dtype: str) -> Any:
    with function() as f:
        given = f.arguments(signature(gradient))
        scale, batch, threads, parts = given.scale, given.batch, given.threads, given.parts
        columns, item_size = given.columns, given.item_size
        with workers(threads) as worker:
            *operands, out = given.arrays("grad x out" if gradient else "x out", dtype)
            shares, bounds, places, starts, bits = given.arrays("shares bounds places starts bits")
            results, *buffers = (
                f.array(given.scratch + (3 * worker + i) * given.buffer_size * 4, "float32", "buffer")
                for i in range(1 + len(operands))
            )
            unit = max(1, width)
            with share(batch * parts, worker, threads) as task:
                item, part = split(task, parts)
                with loop(let(shares[part]), let(shares[part + 1]), "chunk") as chunk:
                    top, bottom = let(bounds[chunk], "top"), let(bounds[chunk + 1], "bottom")
                    first = let(starts[top], "first")
                    count = let(starts[bottom] - first, "count")
                    corner = let(item * item_size + (top * columns if width else first), "corner")

                    for operand, buffer in zip(operands, buffers, strict=True):
                        if not width:
                            copy(operand, corner, buffer, 0, count, lanes)
                            continue
                        with loop(count) as i:
                            value = operand.load(corner + places[first + i], width)
                            if width > 1:
                                value = where_set(bits[first + i], value, 0.0 if gradient else -math.inf)
                            buffer.store(i * width, value)

                    with loop(top, bottom, "row") as row:
                        start = let((starts[row] - first) * unit, "start")
                        length = let((starts[row + 1] - starts[row]) * unit, "length")
                        if width:  # Fetching the lines to be zeroed hides behind the row's arithmetic.
                            prefetch(out, corner + (row - top) * columns, T.min(columns, _MOST_PREFETCHED))
                        with when(length > 0):
                            compute = _gradient_row if gradient else _softmax_row
                            compute(buffers, results, start, length, scale, lanes)

                    if not width:
                        copy(results, 0, out, corner, count, lanes)
                    else:
                        clear(out, corner, (bottom - top) * columns)
                        # Backwards, since a row's last block may lie over the one before, with zeros there.
                        with loop(count) as step:
                            i = let(count - 1 - step if width > 1 else step)
                            value = results.load(i * width, width)
                            if width > 1:
                                value = where_set(bits[first + i], value, 0.0)
                            out.store(corner + places[first + i], value)
    return f.schedule()


def _softmax_row(buffers: list[Array], y: Array, start: Expr, length: Expr, scale: Expr, lanes: int) -> None:
    _, total = exponentials(buffers[0], y, start, length, scale * T.float32(LOG2_E), lanes)
    inverse = let(broadcast(1.0, lanes) / total)
    with loop(ceildiv(length, lanes)) as v:
        y.store(start + v * lanes, y.load(start + v * lanes, lanes) * inverse)


def _gradient_row(
    buffers: list[Array], dx: Array, start: Expr, length: Expr, scale: Expr, lanes: int
) -> None:
    grad, y = buffers
    mean = fold(length, lanes, 0.0, lambda i: grad.load(start + i, lanes) * y.load(start + i, lanes), add)
    with loop(ceildiv(length, lanes)) as v:
        at = start + v * lanes
        dx.store(at, (grad.load(at, lanes) - mean) * y.load(at, lanes) * broadcast(scale, lanes))
