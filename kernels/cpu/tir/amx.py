"""AMX's instructions, each behind a function with a portable twin that follows Intel's pseudo-code.

All eight tiles are 16 rows of 64 bytes. Every function takes the address of `STATE_BYTES` of the thread's
memory, which only the twins use: for the configuration, and after it the tiles.
"""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .builder import Expr, T, integer
from .pieces import FLOATS, PAIRS, ROW_BYTES

TILES, TILE_ROWS = 8, 16
TILE_BYTES = TILE_ROWS * ROW_BYTES
STATE_BYTES = 64 + TILES * TILE_BYTES
# Palette 1 and start row 0; then each tile's bytes to a row, and its rows. What is reserved must be zero.
_CONFIGURATION = struct.pack("<BB14x8H16x8B8x", 1, 0, *[ROW_BYTES] * TILES, *[TILE_ROWS] * TILES)
_CONSTANT = (
    "@sparta_tile_shapes = internal constant [64 x i8] "
    f"[{', '.join(f'i8 {byte}' for byte in _CONFIGURATION)}], align 64"
)

# The instructions take their tiles as immediates. So they are written once for each choice of tiles.
_NATIVE = {
    "configure": "call void @llvm.x86.ldtilecfg(ptr @sparta_tile_shapes)",
    "release": "call void @llvm.x86.tilerelease()",
    "zero": "call void @llvm.x86.tilezero({tiles})",
    "load": "call void @llvm.x86.tileloadd64({tiles}, ptr %memory, i64 %stride)",
    "store": "call void @llvm.x86.tilestored64({tiles}, ptr %memory, i64 %stride)",
    "dot": "call void @llvm.x86.tdpbf16ps({tiles})",
}
_PORTABLE = {
    "configure": "call void @sparta_twin_release(ptr %state)\n"
    "call void @llvm.memcpy(ptr %state, ptr @sparta_tile_shapes, i64 64, i1 false)",
    "release": "call void @sparta_twin_release(ptr %state)",
    "zero": "call void @sparta_twin_zero(ptr %state, {tiles})",
    "load": "call void @sparta_twin_zero(ptr %state, {tiles})\n"
    "call void @sparta_twin_move(ptr %state, {tiles}, ptr %memory, i64 %stride, i1 true)",
    "store": "call void @sparta_twin_move(ptr %state, {tiles}, ptr %memory, i64 %stride, i1 false)",
    "dot": "call void @sparta_twin_dot(ptr %state, {tiles})",
}
_TWINS = f"""
define void @sparta_twin_release(ptr %state) noinline {{
  call void @llvm.memset(ptr %state, i8 0, i64 {STATE_BYTES}, i1 false)
  ret void
}}
; A tile that is not configured is an invalid opcode, as on the hardware.
define i64 @sparta_twin_rows(ptr %state, i8 %tile) alwaysinline {{
  %at = getelementptr [48 x i8], ptr %state, i64 1, i8 %tile
  %rows = load i8, ptr %at
  %palette = load i8, ptr %state
  %known = icmp eq i8 %palette, 1
  %some = icmp ne i8 %rows, 0
  %valid = and i1 %known, %some
  br i1 %valid, label %configured, label %invalid
invalid:
  call void @llvm.trap()
  unreachable
configured:
  %wide = zext i8 %rows to i64
  ret i64 %wide
}}
define i64 @sparta_twin_row_bytes(ptr %state, i8 %tile) alwaysinline {{
  %at = getelementptr [8 x i16], ptr %state, i64 1, i8 %tile
  %bytes = load i16, ptr %at
  %wide = zext i16 %bytes to i64
  ret i64 %wide
}}
define ptr @sparta_twin_row(ptr %state, i8 %tile, i64 %row) alwaysinline {{
  %tiles = getelementptr i8, ptr %state, i64 64
  %at = getelementptr [{TILE_ROWS} x [{ROW_BYTES} x i8]], ptr %tiles, i8 %tile, i64 %row
  ret ptr %at
}}
define void @sparta_twin_zero(ptr %state, i8 %tile) noinline {{
  %rows = call i64 @sparta_twin_rows(ptr %state, i8 %tile)
  %first = call ptr @sparta_twin_row(ptr %state, i8 %tile, i64 0)
  call void @llvm.memset(ptr %first, i8 0, i64 {TILE_BYTES}, i1 false)
  ret void
}}
define void @sparta_twin_move(ptr %state, i8 %tile, ptr %memory, i64 %stride, i1 %loads) noinline {{
  %rows = call i64 @sparta_twin_rows(ptr %state, i8 %tile)
  %bytes = call i64 @sparta_twin_row_bytes(ptr %state, i8 %tile)
  br label %start
start:
  br label %each
each:
  %row = phi i64 [0, %start], [%next, %each]
  %inside = call ptr @sparta_twin_row(ptr %state, i8 %tile, i64 %row)
  %offset = mul i64 %row, %stride
  %outside = getelementptr i8, ptr %memory, i64 %offset
  %to = select i1 %loads, ptr %inside, ptr %outside
  %from = select i1 %loads, ptr %outside, ptr %inside
  call void @llvm.memcpy(ptr %to, ptr %from, i64 %bytes, i1 false)
  %next = add i64 %row, 1
  %more = icmp ult i64 %next, %rows
  br i1 %more, label %each, label %end
end:
  ret void
}}
; c[m] += sum over k of a[m].pair[k] . b[k]. The pairs' low and high halves are summed apart, and then added.
define void @sparta_twin_dot(ptr %state, i8 %c, i8 %a, i8 %b) noinline {{
  %rows = call i64 @sparta_twin_rows(ptr %state, i8 %c)
  %a_bytes = call i64 @sparta_twin_row_bytes(ptr %state, i8 %a)
  %depth = lshr i64 %a_bytes, 2
  br label %start
start:
  br label %each_row
each_row:
  %m = phi i64 [0, %start], [%next_m, %add]
  %a_row = call ptr @sparta_twin_row(ptr %state, i8 %a, i64 %m)
  br label %each_pair
each_pair:
  %k = phi i64 [0, %each_row], [%next_k, %each_pair]
  %even = phi {FLOATS} [zeroinitializer, %each_row], [%new_even, %each_pair]
  %odd = phi {FLOATS} [zeroinitializer, %each_row], [%new_odd, %each_pair]
  %pair_at = getelementptr i32, ptr %a_row, i64 %k
  %pair = load <1 x i32>, ptr %pair_at, align 4
  %left = shufflevector <1 x i32> %pair, <1 x i32> poison, {PAIRS} zeroinitializer
  %b_row = call ptr @sparta_twin_row(ptr %state, i8 %b, i64 %k)
  %right = load {PAIRS}, ptr %b_row, align 4
  %new_even = call {FLOATS} @sparta_half_dot(
    {FLOATS} %even, {PAIRS} %left, {PAIRS} %right, {PAIRS} splat (i32 16))
  %new_odd = call {FLOATS} @sparta_half_dot(
    {FLOATS} %odd, {PAIRS} %left, {PAIRS} %right, {PAIRS} zeroinitializer)
  %next_k = add i64 %k, 1
  %more_pairs = icmp ult i64 %next_k, %depth
  br i1 %more_pairs, label %each_pair, label %add
add:
  %c_row = call ptr @sparta_twin_row(ptr %state, i8 %c, i64 %m)
  %bits = load {PAIRS}, ptr %c_row, align 4
  %old = call {FLOATS} @sparta_flush({PAIRS} %bits)
  %both = fadd {FLOATS} %new_even, %new_odd
  %gain = call {FLOATS} @sparta_flushed({FLOATS} %both)
  %total = fadd {FLOATS} %old, %gain
  %new = call {FLOATS} @sparta_flushed({FLOATS} %total)
  store {FLOATS} %new, ptr %c_row, align 4
  %next_m = add i64 %m, 1
  %more_rows = icmp ult i64 %next_m, %rows
  br i1 %more_rows, label %each_row, label %end
end:
  ret void
}}"""


def tiles_ir(products: list[tuple[int, int, int]], native: bool) -> str:
    """LLVM IR for `Tiles`, whose `dot` may take any of `products`. The twins need `pieces.py`'s twins."""
    choices: list[tuple[str, tuple[int, ...]]] = [("configure", ()), ("release", ())]
    choices += [(name, (tile,)) for name in ("zero", "load", "store") for tile in range(TILES)]
    choices += [("dot", tiles) for tiles in products]
    functions = [
        f"""
define void @{_symbol(name, tiles)}(i64 %own, i64 %address, i64 %stride) alwaysinline {{
  %state = inttoptr i64 %own to ptr
  %memory = inttoptr i64 %address to ptr
  {(_NATIVE if native else _PORTABLE)[name].format(tiles=", ".join(f"i8 {tile}" for tile in tiles))}
  ret void
}}"""
        for name, tiles in choices
    ]
    return "\n".join(["", _CONSTANT, "" if native else _TWINS, *functions])


def _symbol(name: str, tiles: tuple[int, ...]) -> str:
    return "_".join(["sparta_tile", name, *map(str, tiles)])


@dataclass(frozen=True)
class Tiles:
    """One thread's tiles. Addresses and strides are in bytes."""

    state: Expr

    @contextmanager
    def configured(self) -> Iterator[None]:
        """Around each thread's part of each call: oneDNN sets shapes of its own on the same threads."""
        self._emit("configure", ())
        yield
        self._emit("release", ())

    def zero(self, tile: int) -> None:
        self._emit("zero", (tile,))

    def load(self, tile: int, address: Expr, stride: int) -> None:
        self._emit("load", (tile,), address, stride)

    def store(self, tile: int, address: Expr, stride: int) -> None:
        self._emit("store", (tile,), address, stride)

    def dot(self, c: int, a: int, b: int) -> None:
        """`c += a @ b`. A row of `a` is 32 bfloat16, and row `k` of `b` has a pair for each column of `c`."""
        self._emit("dot", (c, a, b))

    def _emit(self, name: str, tiles: tuple[int, ...], address: Expr = 0, stride: int = 0) -> None:
        T.evaluate(T.call_extern("void", _symbol(name, tiles), self.state, integer(address), integer(stride)))
