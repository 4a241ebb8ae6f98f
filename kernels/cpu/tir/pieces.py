"""Pieces of 32 values, and the AVX512-BF16 instructions on them, each with a portable twin.

A piece is two vectors of 16 floats, or one vector of 16 pairs of bfloat16 with the earlier value in a pair's
low half. Addresses are in bytes, and `bits` has a bit for each value of a piece that may be touched.
A twin follows the instruction's pseudo-code in Intel's manual: denormals are zero, going in and coming out.
"""

from sparta_tune.backends.cpu.isa.x86 import AVX512

from ..engines import PIECE
from .builder import Expr, T, integer, lanes_of, let, tirx

LANES, ROW_BYTES = 16, 64
ITEM_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}
FLOATS, PAIRS, _WORDS = "<16 x float>", "<16 x i32>", "<32 x i16>"

_NATIVE = f"""
{AVX512.having(frozenset(["avx512_bf16"])).ir("dot_pairs", "narrow")}
define {_WORDS} @sparta_permute_words({_WORDS} %piece, {_WORDS} %picks) alwaysinline {{
  %moved = call {_WORDS} @llvm.x86.avx512.permvar.hi.512({_WORDS} %piece, {_WORDS} %picks)
  ret {_WORDS} %moved
}}
define {FLOATS} @sparta_permute_floats({FLOATS} %low, {FLOATS} %high, {PAIRS} %picks) alwaysinline {{
  %moved = call {FLOATS} @llvm.x86.avx512.vpermi2var.ps.512({FLOATS} %low, {PAIRS} %picks, {FLOATS} %high)
  ret {FLOATS} %moved
}}"""


def _lanes(start: int, stop: int) -> str:
    return f"<{stop - start} x i32> <{', '.join(f'i32 {lane}' for lane in range(start, stop))}>"


def _permuted(element: str, index: str, lanes: int) -> str:
    """The body that returns the lanes of `%piece` at the low five bits of each of `%picks`."""
    result, indices = f"<{lanes} x {element}>", f"<{lanes} x {index}>"
    return f"""
  %table = alloca <32 x {element}>
  store <32 x {element}> %piece, ptr %table
  %low_bits = and {indices} %picks, splat ({index} 31)
  %at = getelementptr {element}, ptr %table, {indices} %low_bits
  %moved = call {result} @llvm.masked.gather(
    <{lanes} x ptr> align 2 %at, <{lanes} x i1> splat (i1 true), {result} poison)
  ret {result} %moved"""


_PORTABLE = f"""
define {FLOATS} @sparta_flush({PAIRS} %bits) alwaysinline {{
  %exponent = and {PAIRS} %bits, splat (i32 u0x7F800000)
  %tiny = icmp eq {PAIRS} %exponent, zeroinitializer
  %sign = and {PAIRS} %bits, splat (i32 u0x80000000)
  %kept = select <16 x i1> %tiny, {PAIRS} %sign, {PAIRS} %bits
  %value = bitcast {PAIRS} %kept to {FLOATS}
  ret {FLOATS} %value
}}
define {FLOATS} @sparta_flushed({FLOATS} %value) alwaysinline {{
  %bits = bitcast {FLOATS} %value to {PAIRS}
  %kept = call {FLOATS} @sparta_flush({PAIRS} %bits)
  ret {FLOATS} %kept
}}
; Adds the products of the pairs' high halves if shift is 0, and of their low halves if it is 16.
define {FLOATS} @sparta_half_dot({FLOATS} %sums, {PAIRS} %a, {PAIRS} %b, {PAIRS} %shift) alwaysinline {{
  %a_moved = shl {PAIRS} %a, %shift
  %b_moved = shl {PAIRS} %b, %shift
  %a_bits = and {PAIRS} %a_moved, splat (i32 u0xFFFF0000)
  %b_bits = and {PAIRS} %b_moved, splat (i32 u0xFFFF0000)
  %left = call {FLOATS} @sparta_flush({PAIRS} %a_bits)
  %right = call {FLOATS} @sparta_flush({PAIRS} %b_bits)
  %old = call {FLOATS} @sparta_flushed({FLOATS} %sums)
  %exact = call {FLOATS} @llvm.fmuladd({FLOATS} %left, {FLOATS} %right, {FLOATS} %old)
  %new = call {FLOATS} @sparta_flushed({FLOATS} %exact)
  ret {FLOATS} %new
}}
define {FLOATS} @sparta_dot_pairs({FLOATS} %sums, {PAIRS} %a, {PAIRS} %b) noinline {{
  %odd = call {FLOATS} @sparta_half_dot({FLOATS} %sums, {PAIRS} %a, {PAIRS} %b, {PAIRS} zeroinitializer)
  %both = call {FLOATS} @sparta_half_dot({FLOATS} %odd, {PAIRS} %a, {PAIRS} %b, {PAIRS} splat (i32 16))
  ret {FLOATS} %both
}}
define <16 x i16> @sparta_round({FLOATS} %value) alwaysinline {{
  %normal = call {FLOATS} @sparta_flushed({FLOATS} %value)
  %bits = bitcast {FLOATS} %normal to {PAIRS}
  %top = lshr {PAIRS} %bits, splat (i32 16)
  %odd = and {PAIRS} %top, splat (i32 1)
  %bias = add {PAIRS} %odd, splat (i32 u0x7FFF)
  %raised = add {PAIRS} %bits, %bias
  %nearest = lshr {PAIRS} %raised, splat (i32 16)
  %quiet = or {PAIRS} %top, splat (i32 64)
  %nan = fcmp uno {FLOATS} %normal, %normal
  %chosen = select <16 x i1> %nan, {PAIRS} %quiet, {PAIRS} %nearest
  %words = trunc {PAIRS} %chosen to <16 x i16>
  ret <16 x i16> %words
}}
define {PAIRS} @sparta_narrow({FLOATS} %low, {FLOATS} %high) noinline {{
  %first = call <16 x i16> @sparta_round({FLOATS} %low)
  %second = call <16 x i16> @sparta_round({FLOATS} %high)
  %words = shufflevector <16 x i16> %first, <16 x i16> %second, {_lanes(0, 32)}
  %pairs = bitcast {_WORDS} %words to {PAIRS}
  ret {PAIRS} %pairs
}}
define {_WORDS} @sparta_permute_words({_WORDS} %piece, {_WORDS} %picks) noinline {{
  {_permuted("i16", "i16", 32)}
}}
define {FLOATS} @sparta_permute_floats({FLOATS} %low, {FLOATS} %high, {PAIRS} %picks) noinline {{
  %piece = shufflevector {FLOATS} %low, {FLOATS} %high, {_lanes(0, 32)}
  {_permuted("float", "i32", 16)}
}}"""

_PICKS = f"""
define {PAIRS} @sparta_pick_words({PAIRS} %pairs, <32 x i8> %bytes) alwaysinline {{
  %picks = sext <32 x i8> %bytes to {_WORDS}
  %piece = bitcast {PAIRS} %pairs to {_WORDS}
  %moved = call {_WORDS} @sparta_permute_words({_WORDS} %piece, {_WORDS} %picks)
  %none = icmp slt {_WORDS} %picks, zeroinitializer
  %words = select <32 x i1> %none, {_WORDS} zeroinitializer, {_WORDS} %moved
  %picked = bitcast {_WORDS} %words to {PAIRS}
  ret {PAIRS} %picked
}}
define {FLOATS} @sparta_pick_floats({FLOATS} %low, {FLOATS} %high, <16 x i8> %bytes) alwaysinline {{
  %picks = sext <16 x i8> %bytes to {PAIRS}
  %moved = call {FLOATS} @sparta_permute_floats({FLOATS} %low, {FLOATS} %high, {PAIRS} %picks)
  %none = icmp slt {PAIRS} %picks, zeroinitializer
  %picked = select <16 x i1> %none, {FLOATS} zeroinitializer, {FLOATS} %moved
  ret {FLOATS} %picked
}}"""


def _masked_ir(name: str, lanes: int, element: str, value: str, into: str, back: str, inlining: str) -> str:
    """A masked load that converts `into` a `value`, and the store that converts it `back`."""
    held = f"<{lanes} x {element}>"
    opening = f"""
  %at = inttoptr i64 %address to ptr
  %low_bits = trunc i64 %bits to i{lanes}
  %mask = bitcast i{lanes} %low_bits to <{lanes} x i1>"""
    return f"""
define {value} @sparta_load_{name}(i64 %address, i64 %bits) {inlining} {{{opening}
  %held = call {held} @llvm.masked.load(ptr align 2 %at, <{lanes} x i1> %mask, {held} zeroinitializer)
  %value = {into} {held} %held to {value}
  ret {value} %value
}}
define void @sparta_store_{name}(i64 %address, i64 %bits, {value} %value) {inlining} {{{opening}
  %held = {back} {value} %value to {held}
  call void @llvm.masked.store({held} %held, ptr align 2 %at, <{lanes} x i1> %mask)
  ret void
}}"""


def pieces_ir(dtype: str, native: bool) -> str:
    """LLVM IR for this module's functions on tensors of `dtype`, for `workers(llvm=...)`."""
    inlining = "alwaysinline" if native else "noinline"  # without AVX-512, a mask is a branch for each lane
    parts = [_NATIVE if native else _PORTABLE, _PICKS]
    parts.append(_masked_ir("bfloat16", 32, "i16", PAIRS, "bitcast", "bitcast", inlining))
    parts.append(_masked_ir("float32", 16, "float", FLOATS, "bitcast", "bitcast", inlining))
    if dtype == "float16":
        parts.append(_masked_ir(dtype, 16, "half", FLOATS, "fpext", "fptrunc", inlining))
    return "".join(parts)


def narrow(low: Expr, high: Expr) -> Expr:
    """`vcvtne2ps2bf16`: a piece of floats as pairs."""
    return let(T.call_extern(f"uint32x{lanes_of(low)}", "sparta_narrow", low, high))


def pick_words(pairs: Expr, picks: Expr) -> Expr:
    """A piece of the values at 32 int8 `picks`, with zero where one is negative."""
    return let(T.call_extern("uint32x16", "sparta_pick_words", pairs, picks))


def pick_floats(low: Expr, high: Expr, picks: Expr) -> Expr:
    """A vector of a piece's values at 16 int8 `picks`, with zero where one is negative."""
    return let(T.call_extern("float32x16", "sparta_pick_floats", low, high, picks))


def leading(count: Expr) -> Expr:
    """The bits of a piece's first `count` values. It may be more than the piece has, but not negative."""
    return let((integer(1) << T.min(count, PIECE)) - 1, "bits")


def load_floats(address: Expr, dtype: str, bits: Expr) -> list[Expr]:
    """A piece of `dtype`, with zeros for the values that are not touched."""
    if dtype == "bfloat16":
        words = let(T.reinterpret("uint16x32", load_pairs(address, dtype, bits)))
        halves = [tirx.Shuffle([words], [T.int32(first + i) for i in range(LANES)]) for first in (0, LANES)]
        shift = tirx.Broadcast(T.uint32(16), LANES)
        return [let(T.reinterpret("float32x16", half.astype("uint32x16") << shift)) for half in halves]
    halves = [(address + first * ITEM_BYTES[dtype], bits >> first) for first in (0, LANES)]
    return [let(T.call_extern("float32x16", f"sparta_load_{dtype}", *half)) for half in halves]


def load_pairs(address: Expr, dtype: str, bits: Expr) -> Expr:
    if dtype == "bfloat16":
        return let(T.call_extern("uint32x16", "sparta_load_bfloat16", address, bits))
    return narrow(*load_floats(address, dtype, bits))


def store_pairs(address: Expr, bits: Expr, pairs: Expr) -> None:
    T.evaluate(T.call_extern("void", "sparta_store_bfloat16", address, bits, pairs))


def store_floats(address: Expr, dtype: str, bits: Expr, piece: list[Expr]) -> None:
    if dtype == "bfloat16":
        store_pairs(address, bits, narrow(*piece))
        return
    for first, vector in zip((0, LANES), piece, strict=True):
        at = address + first * ITEM_BYTES[dtype]
        T.evaluate(T.call_extern("void", f"sparta_store_{dtype}", at, bits >> first, vector))
