"""Moving rows of a matrix into a transposed panel, and back, a square of vectors at a time.

Each square prefetches the one below it: the hardware's prefetcher does not keep up with so many short runs.
"""

from collections.abc import Callable

from .builder import Array, Expr, T, ceildiv, let, loop, registers, sweep
from .vectors import transpose

_RUN = 256
"""Columns that are transposed at a time: a vector of their rows stays in L1."""


def to_panel(
    lanes: int,
    x: Array,
    corner: Expr,
    stride: Expr,
    height: Expr,
    columns: Expr,
    panel: Array,
    pitch: Expr,
    vectors: Expr,
) -> None:
    """Column `c` of x goes to `vectors` vectors at `panel[c * pitch]`. Rows past `height` repeat the last."""
    whole = let(T.truncdiv(columns, lanes), "whole")
    with loop(vectors, name="vector") as v:
        starts = [let(corner + T.min(v * lanes + i, height - 1) * stride) for i in range(lanes)]
        with loop(whole, name="square") as q:
            for start in starts:
                x.prefetch(start + q * lanes + lanes * stride)
            for j, vector in enumerate(transpose([x.load(start + q * lanes, lanes) for start in starts])):
                panel.store((q * lanes + j) * pitch + v * lanes, vector)
        with loop(whole * lanes, columns, "column") as c, loop(lanes, name="row") as i:
            panel[c * pitch + v * lanes + i] = x[corner + T.min(v * lanes + i, height - 1) * stride + c]


def from_panel(
    lanes: int,
    panel: Array,
    pitch: int,
    y: Array,
    corner: Expr,
    stride: Expr,
    height: Expr,
    columns: Expr,
    addend: Callable[[Expr, int], Expr],
) -> None:
    """The reverse, plus `addend(column, lanes)`. It reads whole squares.

    Those wait in a small buffer, so that each row of y is written in long runs.
    """
    across = registers(lanes * (_RUN + lanes), "across")
    with loop(ceildiv(height, lanes), name="vector") as v, loop(ceildiv(columns, _RUN), name="run") as run:
        left = let(run * _RUN, "left")
        count = let(T.min(columns - left, _RUN), "count")
        with loop(ceildiv(count, lanes), name="square") as q:
            square = [panel.load((left + q * lanes + j) * pitch + v * lanes, lanes) for j in range(lanes)]
            for i, vector in enumerate(transpose(square)):
                across.store(i * (_RUN + lanes) + q * lanes, vector)
        with loop(T.min(height - v * lanes, lanes), name="row") as i:
            at = let(corner + (v * lanes + i) * stride + left, "at")

            def store(c: Expr, n: int) -> None:
                y.prefetch(at + c + 2 * stride, level=1)
                y.store(at + c, across.load(i * (_RUN + lanes) + c, n) + addend(left + c, n))

            sweep(count, lanes, store)
