"""Few rows: each vector of the weight is spread in a register, and multiplied by up to four rows of x.

Several rows of the weight are read at once, far apart, so that each goes on from task to task through memory.
"""

from ..product.forms import QUADS
from ..product.kernel import dot
from ..tir.builder import Arguments, Array, Expr, T, broadcast, ceildiv, let, loop, registers, when
from ..tir.simd import first_lanes, lane, sum_each
from .engine import RUN, STREAMS, TOTALS, X_GROUP, Engine
from .words_kernel import Staged, Weight, stride_of


def multiply(
    engine: Engine,
    given: Arguments,
    weight: Weight,
    staged: Staged,
    left: Expr,
    part: Expr,
    totals: Array,
) -> None:
    """`totals[row * TOTALS + stream * RUN + i]` for output `stream * part + left + i`, or else the last."""
    streams, rows = STREAMS if engine.isa.registers > 16 else STREAMS // 2, given.rows
    with loop(STREAMS // streams, name="turn") as turn, loop(RUN, name="output") as i:
        places = [let((turn * streams + s) * RUN + i) for s in range(streams)]
        outputs = [let(T.min((turn * streams + s) * part + left + i, given.outs - 1)) for s in range(streams)]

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
    lanes, streams, in_bytes = engine.lanes, len(outputs), engine.form is QUADS
    groups = let(ceildiv(given.ins, X_GROUP), "groups")
    acc, at = registers(streams * height * lanes), registers(streams, "at", "int64")
    scales = registers(streams * height * lanes, "scales")
    for i in range(streams * height):
        acc.store(i * lanes, broadcast(0, lanes))
    for s, output in enumerate(outputs):
        at[s] = weight.starts[output]
    first_bits = [weight.first_bits(output) for output in outputs]
    rows = [let((top + r) * stride_of(engine, groups)) for r in range(height)]

    def add(group: Expr, place: Expr, prefetches: bool) -> None:
        """`place` is the group's among `scales`."""
        for s, bits in enumerate(first_bits):
            for offset in range(0, X_GROUP * prefetches, 2 * weight.line):
                weight.values.prefetch(at[s] + given.ahead + offset, level=1)
            cells = [(r * streams + s) * lanes for r in range(height)]
            if in_bytes:
                corrections = [staged.corrections[(top + r) * groups + group] for r in range(height)]
                sums = [broadcast(correction.astype("int32"), lanes) for correction in corrections]
            else:
                sums = [acc.load(cell, lanes) for cell in cells]
            for v in range(X_GROUP // engine.step):
                weights = weight.take(at, s, bits, group, v)
                x = [staged.words.load(row + group * engine.group_words + v * lanes, lanes) for row in rows]
                sums = [
                    dot(engine.form, total, *engine.operands(own, weights))
                    for total, own in zip(sums, x, strict=True)
                ]
            for cell, total in zip(cells, sums, strict=True):
                if in_bytes:
                    scale = broadcast(scales[cell + place], lanes)
                    total = acc.load(cell, lanes) + total.astype(f"float32x{lanes}") * scale
                acc.store(cell, total)

    if in_bytes:
        with loop(ceildiv(groups, lanes), name="vector") as v:
            first = let(v * lanes, "first")
            count = let(T.min(lanes, groups - first), "count")
            # Each group's two scales are multiplied ahead, a vector at a time.
            own = [staged.scales.load((top + r) * groups + first, lanes) for r in range(height)]
            own = [first_lanes(count, vector, 0) for vector in own]
            for s, output in enumerate(outputs):
                theirs = weight.group_scales(weight.first_scale(output), first)
                for r in range(height):
                    scales.store((r * streams + s) * lanes, theirs * own[r])
            with loop(T.shift_right(count, 1), name="pair") as pair:
                for half in range(2):  # a pair's values take about one cache line
                    add(first + 2 * pair + half, 2 * pair + half, not half)
            with when((count & 1) != 0):
                add(first + count - 1, count - 1, True)
    else:
        with loop(groups, name="group") as group:
            add(group, 0, True)
    parts = [acc.load(i * lanes, lanes) for i in range(streams * height)]
    return [sum_each(parts[r * streams : (r + 1) * streams]) for r in range(height)]
