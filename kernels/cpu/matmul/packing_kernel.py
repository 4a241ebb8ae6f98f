"""Copying a dense operand into panels: runs of columns whose rows lie one after another."""

from ..tir.builder import Arguments, Array, Expr, Function, T, ceildiv, let, loop, otherwise, when, workers
from ..tir.products import share, split
from ..tir.simd import clear, copy, first_lanes
from ..tir.vectors import transpose

OPERAND_PARTS = ("address", "packed", "items", "rows", "columns", "width", "transposed")


def operand_arguments(name: str) -> str:
    """An operand's arguments, for a `Signature`. `packed` is the address of room to pack it in, or 0."""
    return " ".join(f"{name}_{part}" for part in OPERAND_PARTS)


_ROWS_PER_TASK = 512


def operand(given: Arguments, name: str, lanes: int) -> tuple[Expr, Expr, Expr, Expr]:
    """Pack a float32 operand (see `packing.py`), if it is given room for that.

    Returns the address to read, and the distances from one batch item, panel and row to the next.
    """
    parts = (getattr(given, f"{name}_{part}") for part in OPERAND_PARTS)
    address, packed, items, rows, columns, width, transposed = parts
    threads = given.threads
    panels = ceildiv(columns, width)
    with when(packed != 0), workers(threads, name=f"pack_{name}") as worker:
        source, target = Function.array(address, "float32"), Function.array(packed, "float32")
        runs = let(ceildiv(rows, _ROWS_PER_TASK), "runs")
        with share(items * panels * runs, worker, threads) as task:
            index, run = split(task, runs)
            item, panel = split(index, panels)
            top, left = let(run * _ROWS_PER_TASK, "top"), let(panel * width, "left")
            height, filled = let(T.min(rows - top, _ROWS_PER_TASK)), let(T.min(columns - left, width))
            origin, at = let(item * rows * columns), let((index * rows + top) * width)
            with when(transposed != 0):
                corner = let(origin + left * rows + top)
                _transposed(source, corner, rows, target, at, width, height, filled, lanes)
            with otherwise(transposed != 0), loop(height, name="row") as row:
                copy(source, origin + (top + row) * columns + left, target, at + row * width, filled, lanes)
                clear(target, at + row * width + filled, width - filled)

    in_place = packed == 0
    row_stride = T.Select(in_place, columns, width)
    item_stride = T.Select(in_place, columns, panels * width) * rows * T.min(items - 1, 1)
    return (
        T.Select(in_place, address, packed),
        item_stride,
        T.Select(in_place, width, rows * width),
        row_stride,
    )


def _transposed(
    source: Array,
    corner: Expr,
    stride: Expr,
    target: Array,
    at: Expr,
    width: Expr,
    height: Expr,
    filled: Expr,
    lanes: int,
) -> None:
    """`height` rows of a panel, from `filled` rows of the source. The other columns become zeros."""
    whole = let(T.truncdiv(height, lanes), "whole")
    with loop(T.truncdiv(width, lanes), name="vector") as v:
        starts = [let(corner + T.min(v * lanes + i, filled - 1) * stride) for i in range(lanes)]
        with loop(whole, name="square") as q:
            square = transpose([source.load(start + q * lanes, lanes) for start in starts])
            for j, vector in enumerate(square):
                target.store(
                    at + (q * lanes + j) * width + v * lanes, first_lanes(filled - v * lanes, vector, 0.0)
                )
    with loop(whole * lanes, height, "row") as row:
        with loop(filled, name="column") as column:
            target[at + row * width + column] = source[corner + column * stride + row]
        clear(target, at + row * width + filled, width - filled)
