"""The kernel of `bfloat16.py`. A task is a panel of x's rows and a chunk of the weight's groups.

The panel is a run of strips, each `(pieces, height, 32)` in bfloat16. One group's sums go to y while the
next group is multiplied.
"""

from typing import Any

from ..engines import PIECE, STATE_BYTES, Blocks
from ..product.strips_kernel import Chores, Steps, multiplier
from ..signature import Signature
from ..tir import pieces
from ..tir.builder import (
    Arguments,
    Array,
    Expr,
    Function,
    T,
    ceildiv,
    function,
    integer,
    let,
    loop,
    registers,
    when,
    workers,
)
from ..tir.pieces import ITEM_BYTES, LANES, ROW_BYTES
from ..tir.products import split
from ..tir.stealing import QUEUE_FLOATS, STEALING_IR, Queues
from .call import CALL

DEPTHS = {"amx": 32, "avx512": 2}
SIGNATURE = Signature(
    CALL,
    "bounds:int32 starts:int32 offsets:int32 lists:int32",
    "fills:int64 fill_picks:int8 spreads:int64 spread_picks:int8",
    "ins outs fill_count strip_bytes panel_strips chunks worker_size",
)
"""`bounds` has each chunk's first group, `starts` each group's first block and `lists` its first spread.
`offsets` has the byte in a strip where each block's columns start."""

_PIECES_AHEAD = 2
"""How far along each row of y to prefetch. A strip has more rows than the hardware follows."""


def _move(table: Array, move: Expr) -> list[Expr]:
    return [let(table[3 * move + i], name) for i, name in enumerate(("source", "target", "bits"))]


def _fill(given: Arguments, dtype: str, strip: Expr, height: int, top: Expr, count: Expr) -> None:
    """Copy the kept columns of `count` rows of x into a strip."""
    table, all_picks = given.arrays("fills fill_picks")
    with loop(given.fill_count, name="move") as move:
        source, target, bits = _move(table, move)
        picks = let(all_picks.load(move * PIECE, PIECE), "picks")
        inside = pieces.leading(given.ins - source * PIECE)
        with loop(count, name="row") as row:
            at = given.x + ((top + row) * given.ins + source * PIECE) * ITEM_BYTES[dtype]
            pairs = pieces.pick_words(pieces.load_pairs(at, dtype, inside), picks)
            pieces.store_pairs(strip + (target * height + row) * ROW_BYTES, bits, pairs)


class _Outbox:
    """Two buffers of sums: the one that is being multiplied into, and the one that waits to go to y."""

    def __init__(self, given: Arguments, blocks: Blocks, dtype: str, address: Expr) -> None:
        self._given, self._width, self._dtype, self._address = given, blocks.width, dtype, address
        self._bytes = 4 * blocks.height * blocks.width
        self.end = let(address + 2 * self._bytes)
        self._waiting = registers(5, "waiting", "int64")
        self._set(0, 0, 0, 0, 0)

    @property
    def free(self) -> Expr:
        return let(self._address + self._bytes - self._waiting[4], "free")

    def post(self, group: Expr, top: Expr, count: Expr) -> None:
        """The free buffer now has a group's sums for `count` rows, and the other has been emptied."""
        (lists,) = self._given.arrays("lists")
        self._set(lists[group], lists[group + 1], top, count, self._bytes - self._waiting[4])

    def chores(self) -> Chores:
        first, end, top, count, buffer = (let(self._waiting[i]) for i in range(5))
        return Chores(first, end, lambda move: self._spread(move, self._address + buffer, top, count))

    def _set(self, *values: Expr) -> None:
        for i, value in enumerate(values):
            self._waiting[i] = integer(value)

    def _spread(self, move: Expr, buffer: Expr, top: Expr, count: Expr) -> None:
        given, width, dtype, size = self._given, self._width, self._dtype, ITEM_BYTES[self._dtype]
        (table, all_picks), sums = given.arrays("spreads spread_picks"), Function.array(buffer, "float32")
        _, target, bits = _move(table, move)
        picks = [let(all_picks.load(move * PIECE + i, LANES), "picks") for i in (0, LANES)]
        left = let(target * (PIECE * size), "left")
        bias = pieces.load_floats(given.bias + left, dtype, T.Select(given.bias == 0, integer(0), bits))
        with loop(count, name="row") as row:
            low, high = (let(sums.load(row * width + i, LANES)) for i in (0, width - LANES))
            piece = [pieces.pick_floats(low, high, p) + b for p, b in zip(picks, bias, strict=True)]
            at = let(given.y + (top + row) * given.outs * size + left, "at")
            pieces.store_floats(at, dtype, bits, piece)
            for line in range(0, PIECE * size, 64):
                Function.array(at, "uint8").prefetch(_PIECES_AHEAD * PIECE * size + line)


def build(engine: str, width: int, native: bool, dtype: str) -> Any:
    blocks = Blocks(engine, width, DEPTHS[engine])
    unit, height, block_bytes = multiplier(blocks, native), blocks.height, 2 * blocks.width * blocks.depth
    with function() as f:
        given = f.arguments(SIGNATURE)
        threads, worker_bytes = given.threads, given.worker_size * 4
        strips = let(ceildiv(given.rows, height), "strips")
        panels = let(ceildiv(strips, given.panel_strips), "panels")
        queues = Queues(given.scratch + worker_bytes - QUEUE_FLOATS * 4, worker_bytes, threads)
        queues.fill(lambda worker: T.truncdiv(panels * given.chunks * worker, threads))
        with workers(threads, llvm=STEALING_IR + unit.ir(dtype)) as worker:
            bounds, starts, offsets = given.arrays("bounds starts offsets")
            own = let(given.scratch + worker * worker_bytes, "own")
            outbox = _Outbox(given, blocks, dtype, own + STATE_BYTES)
            held = registers(1, "held", "int64")
            held[0] = integer(-1)
            with unit.thread(own), queues.tasks(worker) as task:
                panel, chunk = split(task, given.chunks)
                first, end = (let(T.truncdiv(strips * i, panels)) for i in (panel, panel + 1))
                with loop(first, end, "strip") as number:
                    strip = let(outbox.end + (number - first) * given.strip_bytes, "strip")
                    top = let(number * height, "top")
                    count = let(T.min(given.rows - top, height), "count")
                    with when(held[0] != panel):
                        _fill(given, dtype, strip, height, top, count)

                    def addresses(step: Expr) -> tuple[Expr, Expr]:
                        return strip + offsets[step], given.values + step * block_bytes

                    with loop(let(bounds[chunk]), let(bounds[chunk + 1]), "group") as group:
                        steps = Steps(let(starts[group]), let(starts[group + 1]), addresses)
                        unit.multiply(steps, count, outbox.free, outbox.chores())
                        outbox.post(group, top, count)
                held[0] = panel
            outbox.chores().do_all()
    return f.schedule()
