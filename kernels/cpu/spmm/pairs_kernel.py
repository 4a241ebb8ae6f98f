"""What `pairs.py` changes in the panel kernel, which moves a pair's bits about as those of a float32."""

from dataclasses import dataclass
from typing import Any

from ..tir import pieces
from ..tir.builder import Expr, Function, T, broadcast, integer, let, loop, rolled
from ..tir.pieces import ITEM_BYTES, LANES
from ..tir.simd import lane
from . import panel_kernel
from .pairs import VECTORS
from .slices_kernel import Slice, Tile


@dataclass(frozen=True)
class _Pairs:
    """x, read as an array of pairs."""

    address: Expr
    dtype: str

    def load(self, index: Expr, lanes: int = 1) -> Expr:
        pairs = pieces.load_pairs(self._at(index), self.dtype, integer((1 << 2 * lanes) - 1))
        vector = T.reinterpret("float32x16", pairs)
        return lane(vector, 0) if lanes == 1 else vector

    __getitem__ = load

    def prefetch(self, index: Expr) -> None:
        for line in range(0, 2 * LANES * ITEM_BYTES[self.dtype], 64):
            Function.array(self._at(index), "uint8").prefetch(line)

    def _at(self, index: Expr) -> Expr:
        return self.address + index * (2 * ITEM_BYTES[self.dtype])


def build(native: bool, dtype: str, members: int, shared: bool) -> Any:
    def multiply(part: Slice) -> list[str]:
        (first, steps), weight, places = part.steps(), part.weight, range(0, part.width, LANES)
        with loop(first, first + steps, "step") as step, rolled():
            for member in range(members):
                if not (shared and member):
                    column = let(weight.offsets[step if shared else step * members + member] * weight.unit)
                    rows = [
                        let(T.reinterpret("uint32x16", part.panel.load(column + r, LANES))) for r in places
                    ]
                pair = let(
                    T.reinterpret("uint32x16", broadcast(weight.values[step * members + member], LANES))
                )
                for r, vector in zip(places, rows, strict=True):
                    at = member * part.width + r
                    part.acc.store(at, pieces.dot(part.acc.load(at, LANES), pair, vector))
        return []

    tile, llvm = Tile(LANES, VECTORS, members), pieces.pieces_ir(dtype, native)
    return panel_kernel.build(tile, dtype, multiply, activations=_Pairs, llvm=llvm)
