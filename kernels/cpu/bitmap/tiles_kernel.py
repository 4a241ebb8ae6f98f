"""Many rows: a tile of the weight is spread into a small buffer, and multiplied as a dense one.

x is transposed once, into *blocks* of as many rows as a vector has lanes: `[block][word][row]`. Each word of
the tile is broadcast against a vector of rows, so the sums are `[block][output][row]` until they are stored.
"""

from collections.abc import Callable

from ..product.forms import QUADS
from ..product.kernel import Sums, word
from ..tir.builder import Arguments, Array, Expr, T, broadcast, ceildiv, let, loop, registers, when
from ..tir.vectors import transpose
from .engine import TILE_OUTS, TILE_STRIDE, TILE_WORDS, TOTALS, X_GROUP, Engine
from .words_kernel import Staged, Weight, stride_of


def transpose_block(
    engine: Engine, given: Arguments, x: Array, block: Expr, staged: Staged, blocks: Staged
) -> None:
    """Rows past the last repeat it."""
    lanes, groups = engine.lanes, let(ceildiv(given.ins, X_GROUP), "groups")
    stride = let(stride_of(engine, groups), "stride")
    with loop(lanes, name="row") as row:
        staged.fill(x, let(T.min(block * lanes + row, given.rows - 1) * given.ins), given.ins, row, share=1)
        if engine.form is QUADS:
            with loop(groups, name="group") as group:
                source, target = row * groups + group, (block * groups + group) * lanes + row
                blocks.scales[target] = staged.scales[source]
                blocks.corrections[target] = staged.corrections[source]
    with loop(groups * (engine.group_words // lanes), name="square") as square:
        rows = [staged.words.load(r * stride + square * lanes, lanes) for r in range(lanes)]
        for i, column in enumerate(transpose(rows)):
            blocks.words.store((block * stride + square * lanes + i) * lanes, column)


def spread_row(
    engine: Engine, weight: Weight, row: Expr, at: Array, first: Expr, count: Expr, target: Array, to: Expr
) -> None:
    """`count` groups of a row, from group `first` and from value `at[0]`, become words from `target[to]`."""
    bits = weight.first_bits(row)
    with loop(count, name="group") as group:
        for v in range(X_GROUP // engine.step):
            words = weight.take(at, 0, bits, first + group, v)
            target.store(to + group * engine.group_words + v * engine.lanes, words)


def multiply(
    engine: Engine, given: Arguments, weight: Weight, blocks: Staged, left: Expr, tile: Array, sums: Array
) -> None:
    """`sums` for the `TILE_OUTS` outputs from `left`. Those past the last repeat it."""
    lanes, most = engine.lanes, TILE_WORDS // engine.group_words
    groups, count = let(ceildiv(given.ins, X_GROUP), "groups"), let(ceildiv(given.rows, lanes), "blocks")
    members = 12 if engine.isa.registers > 16 else 4 if engine.form is QUADS else 6
    cursors, scales = registers(TILE_OUTS, "cursors", "int64"), registers(TILE_OUTS * most, "scales")
    with loop(TILE_OUTS) as i:
        cursors[i] = weight.starts[T.min(left + i, given.outs - 1)]
    with loop(count * TILE_OUTS) as i:
        sums.store(i * lanes, broadcast(0, lanes))
    with loop(ceildiv(groups, most), name="chunk") as chunk:
        first = let(chunk * most, "first")
        depth = let(T.min(most, groups - first), "depth")
        with loop(TILE_OUTS, name="output") as i:
            row, at = let(T.min(left + i, given.outs - 1), "row"), registers(1, "at", "int64")
            at[0] = cursors[i]
            spread_row(engine, weight, row, at, first, depth, tile, let(i * TILE_STRIDE))
            cursors[i] = at[0]
            if engine.form is QUADS:
                first_scale = weight.first_scale(row)
                with loop(depth, name="group") as group:
                    scales[i * most + group] = weight.scale(first_scale, first + group)

        def product(block: Expr, vectors: int) -> None:
            with loop(TILE_OUTS // members, name="part") as part:
                top = let(part * members, "top")
                with when(block == 0), loop(members) as m:
                    _prefetch(engine, given, weight, cursors[top + m], left + top + m, first + most)
                _product(
                    engine, groups, first, depth, blocks, block, vectors, tile, scales, top, members, sums
                )

        with loop(T.shift_right(count, 1), name="pair") as pair:
            product(let(pair * 2), 2)
        with when((count & 1) != 0):
            product(let(count - 1), 1)


def _prefetch(engine: Engine, given: Arguments, weight: Weight, cursor: Expr, row: Expr, group: Expr) -> None:
    """What the next tile takes of a row: the rest of it, or else the start of the next task's."""
    line, goes_on = weight.line, let(group * X_GROUP < given.ins)
    row = let(T.min(row + T.Select(goes_on, 0, TILE_OUTS), given.outs - 1))
    start, kept = (
        let(T.Select(goes_on, cursor, weight.starts[row])),
        weight.starts[row + 1] - weight.starts[row],
    )
    share = T.truncdiv(kept * (TILE_WORDS * engine.form.run), T.max(given.ins, TILE_WORDS * engine.form.run))
    weight.bits.prefetch(weight.bits_index(weight.first_bits(row), T.Select(goes_on, group, group * 0)))
    with loop(T.truncdiv(share, line) + 1, name="line") as i:
        weight.values.prefetch(start + i * line)


def _product(
    engine: Engine,
    groups: Expr,
    first: Expr,
    depth: Expr,
    blocks: Staged,
    block: Expr,
    vectors: int,
    tile: Array,
    scales: Array,
    top: Expr,
    members: int,
    sums: Array,
) -> None:
    """Add `members` rows of the tile from `top`, times `vectors` blocks of x, to `sums`."""
    lanes, in_bytes = engine.lanes, engine.form is QUADS
    stride = stride_of(engine, groups)
    starts = [let(((block + v) * stride + first * engine.group_words) * lanes) for v in range(vectors)]
    corner, cells = let(top * TILE_STRIDE), [(m, v) for m in range(members) for v in range(vectors)]
    places = [let(((block + v) * TILE_OUTS + top) * lanes) for v in range(vectors)]

    def accumulate(begin: Expr, count: Expr, initial: Callable[[int, int], Expr]) -> list[Expr]:
        acc = Sums(engine.form, lanes, members, vectors, initial)
        with loop(begin, begin + count, "word") as at:
            x = [let(blocks.words.load(start + at * lanes, lanes)) for start in starts]
            for m in range(members):
                acc.add(m, *engine.operands(x, word(tile, corner + at + m * TILE_STRIDE, lanes)))
        return [vector for m in range(members) for vector in acc[m]]

    if not in_bytes:
        totals = accumulate(
            0, depth * engine.group_words, lambda m, v: sums.load(places[v] + m * lanes, lanes)
        )
        for (m, v), total in zip(cells, totals, strict=True):
            sums.store(places[v] + m * lanes, total)
        return
    with loop(depth, name="group") as group:
        notes = [let(((block + v) * groups + first + group) * lanes) for v in range(vectors)]
        # A count that LLVM knew would have it unroll the loop, and spill the sums.
        count = let(T.min(engine.group_words, (depth - group) * engine.group_words))
        totals = accumulate(
            group * engine.group_words, count, lambda m, v: blocks.corrections.load(notes[v], lanes)
        )
        x_scales = [let(blocks.scales.load(note, lanes)) for note in notes]
        for (m, v), total in zip(cells, totals, strict=True):
            scale = broadcast(scales[(top + m) * (TILE_WORDS // engine.group_words) + group], lanes)
            floats, place = total.astype(f"float32x{lanes}") * x_scales[v], places[v] + m * lanes
            sums.store(place, sums.load(place, lanes) + floats * scale)


def transpose_back(engine: Engine, sums: Array, block: Expr, totals: Array) -> None:
    """One block's sums become `totals[row * TOTALS + output]`."""
    lanes = engine.lanes
    with loop(TILE_OUTS // lanes, name="square") as square:
        columns = [sums.load((block * TILE_OUTS + square * lanes + i) * lanes, lanes) for i in range(lanes)]
        for r, row in enumerate(transpose(columns)):
            totals.store(r * TOTALS + square * lanes, row)
