"""A strip of bfloat16 rows times a list of blocks, summed in float32, on AMX or on AVX512-BF16.

Each step has two addresses. At the first, the strip's rows are 64 bytes apart, and `depth` values of each are
read. At the second is the block: for each pair of those values, a pair for each of `width` outputs.
The sums are `(height, width)`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from ..engines import Blocks
from ..tir import amx
from ..tir.builder import Expr, Function, T, integer, let, loop, registers, when
from ..tir.pieces import LANES, ROW_BYTES, pieces_ir
from .forms import PAIRS
from .kernel import Sums, word

_SUMS = 16
"""Vectors of sums in registers: enough to hide the latency of two `vdpbf16ps` a cycle."""
_UNROLLED_PAIRS = 2


@dataclass(frozen=True)
class Steps:
    first: Expr
    end: Expr
    addresses: Callable[[Expr], tuple[Expr, Expr]]


@dataclass(frozen=True)
class Chores:
    """Other work, in parts numbered from `first` to `end`, that touches neither the operands nor the sums."""

    first: Expr
    end: Expr
    do: Callable[[Expr], None]

    def do_all(self) -> None:
        with loop(self.first, self.end, "chore") as chore:
            self.do(chore)


class Multiplier(ABC):
    def __init__(self, blocks: Blocks, native: bool) -> None:
        self.blocks, self.native = blocks, native

    def ir(self, dtype: str) -> str:
        """LLVM IR for `workers(llvm=...)`, with that of `pieces.py`."""
        return pieces_ir(dtype, self.native)

    def thread(self, state: Expr) -> AbstractContextManager[None]:
        """Around a thread's work. `state` is the address of `engines.STATE_BYTES` that are the thread's."""
        return nullcontext()

    @abstractmethod
    def multiply(self, steps: Steps, rows: Expr, sums: Expr, chores: Chores | None = None) -> None:
        """Write the sums of at least the first `rows` rows at the address `sums`, and do the chores."""


def multiplier(blocks: Blocks, native: bool) -> Multiplier:
    return (_OnTiles if blocks.engine == "amx" else _OnVectors)(blocks, native)


class _OnVectors(Multiplier):
    """A few rows at a time go through all the steps, with each pair of a row broadcast."""

    def multiply(self, steps: Steps, rows: Expr, sums: Expr, chores: Chores | None = None) -> None:
        if chores:
            chores.do_all()
        most = _SUMS * LANES // self.blocks.width
        if isinstance(rows, int):
            with loop(rows // most, name="part") as part:
                self._rows(steps, part * most, most, sums)
            return
        done = registers(1, "done", "int64")
        done[0] = integer(0)
        for count, spare in [(most, most // 2), (4, 1), (1, 0)]:
            with T.While(done[0] + spare < rows):
                top = let(done[0], "top")
                self._rows(steps, top, count, sums)
                done[0] = top + count

    def _rows(self, steps: Steps, top: Expr, count: int, sums: Expr) -> None:
        width, pairs = self.blocks.width, self.blocks.depth // 2
        unrolled = min(pairs, _UNROLLED_PAIRS)
        acc = Sums(PAIRS, LANES, count, width // LANES)
        with loop(steps.first, steps.end, "step") as step:
            strip, block = steps.addresses(step)
            with loop(pairs // unrolled, name="pairs") as run:
                a = Function.array(strip + top * ROW_BYTES + run * (4 * unrolled), "uint32", "strip")
                b = Function.array(block + run * (4 * unrolled * width), "uint32", "block")
                for pair in range(unrolled):
                    weights = [let(b.load(pair * width + v, LANES)) for v in range(0, width, LANES)]
                    for row in range(count):
                        acc.add(row, weights, word(a, row * LANES + pair, LANES))
        target = Function.array(sums + top * (4 * width), "float32", "sums")
        for at, vector in enumerate(vector for row in range(count) for vector in acc[row]):
            target.store(at * LANES, vector)


class _OnTiles(Multiplier):
    """Tiles 0 to 3 hold the sums. The strip's rows are A tiles as they lie, and a block is B tiles."""

    def __init__(self, blocks: Blocks, native: bool) -> None:
        super().__init__(blocks, native)
        across = blocks.width // LANES
        self._places = [divmod(c, across) for c in range(4)]
        # The other four tiles take the operands, in turn where there are more than fit.
        self._products = [
            (c, 4 + row % (4 - across), 8 - across + column) for c, (row, column) in enumerate(self._places)
        ]

    def ir(self, dtype: str) -> str:
        return super().ir(dtype) + amx.tiles_ir(self._products, self.native)

    def thread(self, state: Expr) -> AbstractContextManager[None]:
        self._tiles = amx.Tiles(state)
        return self._tiles.configured()

    def multiply(self, steps: Steps, rows: Expr, sums: Expr, chores: Chores | None = None) -> None:
        for c in range(4):
            self._tiles.zero(c)
        if chores:
            # AMX runs beside the vector units, but only as far ahead as the core's window of instructions.
            parts = let(T.max(chores.end - chores.first, 1), "parts")
            share = let(T.truncdiv(steps.end - steps.first + parts - 1, parts), "share")
            with loop(parts, name="part") as part:
                first = let(T.min(steps.first + part * share, steps.end))
                self._steps(Steps(first, let(T.min(first + share, steps.end)), steps.addresses))
                with when(chores.first < chores.end):
                    chores.do(let(chores.first + part, "chore"))
        else:
            self._steps(steps)
        pitch = 4 * self.blocks.width
        for c, (row, column) in enumerate(self._places):
            self._tiles.store(c, sums + (row * amx.TILE_ROWS * pitch + column * ROW_BYTES), pitch)

    def _steps(self, steps: Steps) -> None:
        with loop(steps.first, steps.end, "step") as step:
            strip, block = (let(address) for address in steps.addresses(step))
            for (row, column), (c, a, b) in zip(self._places, self._products, strict=True):
                if column == 0:
                    self._tiles.load(a, strip + row * amx.TILE_BYTES, ROW_BYTES)
                if row == 0:
                    self._tiles.load(b, block + column * ROW_BYTES, 4 * self.blocks.width)
                self._tiles.dot(c, a, b)
