"""Few rows: each vector of the weight is spread in a register, and multiplied by up to four rows of x.

Several rows of the weight are read at once, far apart, so that each goes on from task to task through memory.
"""

from ..tir.builder import Arguments, Array, Expr, T, broadcast, ceildiv, let, loop, registers, when
from ..tir.simd import first_lanes, lane, sum_each
from .engine import RUN, STREAMS, TOTALS, X_GROUP, Engine
from .words_kernel import Staged, Weight, multiply_add, stride_of


def multiply(
    engine: Engine,
    given: Arguments,
    weight: Weight,
    staged: Staged,
    left: Expr,
    part: Expr,
    totals: Array,
    products: Array,
) -> None:
    """`totals[row * TOTALS + stream * RUN + i]` for output `stream * part + left + i`, or else the last."""
    streams, rows = STREAMS if engine.registers > 16 else STREAMS // 2, given.rows
    with loop(STREAMS // streams, name="turn") as turn, loop(RUN, name="output") as i:
        places = [let((turn * streams + s) * RUN + i) for s in range(streams)]
        outputs = [let(T.min((turn * streams + s) * part + left + i, given.outs - 1)) for s in range(streams)]
        corners = [(weight.first_bits(output), weight.first_scale(output)) for output in outputs]

        def tile(top: Expr, height: int) -> None:
            for r, sums in enumerate(
                _sums(engine, given, weight, staged, outputs, corners, products, top, height)
            ):
                for s, place in enumerate(places):
                    totals[(top + r) * TOTALS + place] = lane(sums, s)

        with loop(T.shift_right(rows, 2), name="four") as four:
            tile(let(four * 4), 4)
        with when((rows & 2) != 0):
            tile(let(rows & -4), 2)
        with when((rows & 1) != 0):
            tile(let(rows - 1), 1)


def _sums(
    engine: Engine,
    given: Arguments,
    weight: Weight,
    staged: Staged,
    outputs: list[Expr],
    corners: list[tuple[Expr, Expr]],
    products: Array,
    top: Expr,
    height: int,
) -> list[Expr]:
    """For each of `height` rows of x, a vector of its products with these rows of the weight."""
    lanes, streams, in_bytes = engine.lanes, len(outputs), engine.words == "bytes"
    groups = let(ceildiv(given.ins, X_GROUP), "groups")
    acc, at = registers(streams * height * lanes), registers(streams, "at", "int64")
    for i in range(streams * height):
        acc.store(i * lanes, broadcast(0, lanes))
    for s, output in enumerate(outputs):
        at[s] = weight.starts[output]
    rows = [let((top + r) * stride_of(engine, groups)) for r in range(height)]
    vectors = X_GROUP // engine.step
    if in_bytes:
        _scale_products(weight, staged, [scale for _, scale in corners], top, height, groups, products)
    with loop(groups, name="group") as group:
        corner = let((group & -lanes) * (streams * height) + (group & lanes - 1), "corner")
        notes = [(top + r) * groups + group for r in range(height)]
        for s, (bits, _) in enumerate(corners):
            for offset in range(0, X_GROUP, 2 * weight.line):
                weight.values.prefetch(at[s] + given.ahead + offset, level=1)
            cells = [(r * streams + s) * lanes for r in range(height)]
            if in_bytes:
                sums = [broadcast(staged.corrections[note].astype("int32"), lanes) for note in notes]
            else:
                sums = [acc.load(cell, lanes) for cell in cells]
            for v in range(vectors):
                weights = weight.take(at, s, bits, group, v)
                x = [staged.words.load(row + group * engine.group_words + v * lanes, lanes) for row in rows]
                sums = [multiply_add(engine, total, weights, own) for total, own in zip(sums, x, strict=True)]
            for cell, total in zip(cells, sums, strict=True):
                if in_bytes:
                    scale = broadcast(products[corner + cell], lanes)
                    total = acc.load(cell, lanes) + total.astype(f"float32x{lanes}") * scale
                acc.store(cell, total)
    return [
        sum_each([acc.load((r * streams + s) * lanes, lanes) for s in range(streams)]) for r in range(height)
    ]


def _scale_products(
    weight: Weight,
    staged: Staged,
    first_scales: list[Expr],
    top: Expr,
    height: int,
    groups: Expr,
    products: Array,
) -> None:
    """Each group's two scales, multiplied a vector at a time: `[vector][row of x][stream][group]`."""
    lanes, streams = staged.engine.lanes, len(first_scales)
    with loop(ceildiv(groups, lanes), name="vector") as v:
        rows = [staged.scales.load((top + r) * groups + v * lanes, lanes) for r in range(height)]
        rows = [first_lanes(groups - v * lanes, scales, 0) for scales in rows]
        for s, first in enumerate(first_scales):
            scales = weight.group_scales(first, v * lanes)
            for r, own in enumerate(rows):
                products.store(((v * height + r) * streams + s) * lanes, scales * own)
