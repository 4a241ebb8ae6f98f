"""Few rows: each vector of the weight is spread in a register, and multiplied by up to four rows of x.

Several rows of the weight are read at once, `spacing` rows apart, so that each is a long run through memory.
"""

from ..tir.builder import Arguments, Array, Expr, T, broadcast, ceildiv, let, loop, registers, when
from ..tir.simd import lane, sum_each
from .engine import STREAMS, TOTALS, X_GROUP, Engine
from .words_kernel import Staged, Weight, multiply_add, stride_of


def multiply(
    engine: Engine, given: Arguments, weight: Weight, staged: Staged, left: Expr, totals: Array
) -> None:
    """`totals[row * TOTALS + i]` for the `STREAMS * spacing` outputs from `left`."""
    streams = STREAMS if engine.registers > 16 else STREAMS // 2
    spacing, rows = let(given.spacing * (STREAMS // streams), "spacing"), given.rows
    count = let(T.min(streams * spacing, given.outs - left), "count")
    spacing = let(ceildiv(count, streams), "spacing")
    with loop(spacing, name="output") as i:
        places = [let(i + s * spacing) for s in range(streams)]
        outputs = [let(left + T.min(place, count - 1)) for place in places]

        def tile(top: Expr, height: int) -> None:
            for r, sums in enumerate(_sums(engine, given, weight, staged, outputs, top, height)):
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
    first_bits, first_scales = map(weight.first_bits, outputs), map(weight.first_scale, outputs)
    corners = list(zip(first_bits, first_scales, strict=True))
    rows = [let((top + r) * stride_of(engine, groups)) for r in range(height)]
    vectors, line = X_GROUP // engine.step, {"int8": 64, "float32": 16}.get(engine.storage, 32)
    with loop(groups, name="group") as group:
        notes = [(top + r) * groups + group for r in range(height)]
        for s, (bits, scale) in enumerate(corners):
            for offset in range(0, X_GROUP, 2 * line):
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
            for cell, note, total in zip(cells, notes, sums, strict=True):
                if in_bytes:
                    floats = total.astype(f"float32x{lanes}") * broadcast(staged.scales[note], lanes)
                    acc.store(
                        cell, acc.load(cell, lanes) + floats * broadcast(weight.scale(scale, group), lanes)
                    )
                else:
                    acc.store(cell, total)
    return [
        sum_each([acc.load((r * streams + s) * lanes, lanes) for s in range(streams)]) for r in range(height)
    ]
