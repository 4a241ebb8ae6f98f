"""64-bit ARM."""

import functools

from sparta_tune.backends.cpu.isa import portable
from sparta_tune.backends.cpu.isa.base import Extension, Instruction, InstructionSet

_NEON = "@llvm.aarch64.neon"
_SDOT = f"%sums = call <4 x i32> {_NEON}.sdot.v4i32.v16i8(<4 x i32> %acc, <16 x i8> %x, <16 x i8> %w)"
# With no level of -128, two products add up within 16 bits.
_BY_WORDS = f"""
  %wide_x = sext <16 x i8> %x to <16 x i16>
  %wide_w = sext <16 x i8> %w to <16 x i16>
  %products = mul <16 x i16> %wide_x, %wide_w
  %low = call <8 x i16> @llvm.vector.extract.v8i16.v16i16(<16 x i16> %products, i64 0)
  %high = call <8 x i16> @llvm.vector.extract.v8i16.v16i16(<16 x i16> %products, i64 8)
  %pairs = call <8 x i16> {_NEON}.addp.v8i16(<8 x i16> %low, <8 x i16> %high)
  %fours = call <4 x i32> {_NEON}.saddlp.v4i32.v8i16(<8 x i16> %pairs)
  %sums = add <4 x i32> %acc, %fours"""
_DOT_SQUARES = f"""
define <4 x i32> @sparta_dot_squares(<4 x i32> %acc, <4 x i32> %a, <4 x i32> %b) alwaysinline {{
  %left = bitcast <4 x i32> %a to <16 x i8>
  %right = bitcast <4 x i32> %b to <16 x i8>
  %sums = call <4 x i32> {_NEON}.smmla.v4i32.v16i8(<4 x i32> %acc, <16 x i8> %left, <16 x i8> %right)
  ret <4 x i32> %sums
}}"""
_DOT_PAIRS = f"""
define <4 x float> @sparta_dot_pairs(<4 x float> %sums, <4 x i32> %a, <4 x i32> %b) alwaysinline {{
  %left = bitcast <4 x i32> %a to <8 x bfloat>
  %right = bitcast <4 x i32> %b to <8 x bfloat>
  %new = call <4 x float> {_NEON}.bfdot.v4f32.v8bf16(
    <4 x float> %sums, <8 x bfloat> %left, <8 x bfloat> %right)
  ret <4 x float> %new
}}"""
_NARROW = """
define <4 x i32> @sparta_narrow(<4 x float> %low, <4 x float> %high) alwaysinline {
  %both = shufflevector <4 x float> %low, <4 x float> %high,
    <8 x i32> <i32 0, i32 1, i32 2, i32 3, i32 4, i32 5, i32 6, i32 7>
  %words = fptrunc <8 x float> %both to <8 x bfloat>
  %pairs = bitcast <8 x bfloat> %words to <4 x i32>
  ret <4 x i32> %pairs
}"""
_LOOK_UP = f"%spread = call <16 x i8> {_NEON}.tbl1.v16i8(<16 x i8> %packed, <16 x i8> %picks)"
"""A pick past the sixteenth byte gives zero."""


def _picks(count: int, size: int, room: int) -> list[int | None]:
    """For each `count` bits: the bytes that put values of `size` bytes at the top of lanes of `room`."""
    return [
        None if rank is None or byte < 0 else size * rank + byte
        for bits in range(1 << count)
        for rank in portable.ranks(bits, count)
        for byte in range(size - room, size)
    ]


def _spread(name: str, room: int, lanes: int) -> str:
    """Of bfloat16 values."""
    count = 16 // room
    body = f"""
      %at = getelementptr <16 x i8>, ptr @sparta_table, i64 %bits
      %picks = load <16 x i8>, ptr %at
      %values_bits = load i{16 * count}, ptr %values, align 1
      %all_bits = {"zext" if count < 8 else "bitcast"} i{16 * count} %values_bits to i128
      %packed = bitcast i128 %all_bits to <16 x i8>
      {_LOOK_UP}
      %words = bitcast <16 x i8> %spread to <4 x i32>"""
    return portable.spread(name, lanes, body, _picks(count, 2, room))


_EXPAND = f"""{portable.byte_table(_picks(4, 4, 4))}
define <4 x float> @sparta_expand(<4 x float> %floats, i16 %bits) alwaysinline {{
  %row = zext i16 %bits to i64
  %at = getelementptr <16 x i8>, ptr @sparta_table, i64 %row
  %picks = load <16 x i8>, ptr %at
  %packed = bitcast <4 x float> %floats to <16 x i8>
  {_LOOK_UP}
  %moved = bitcast <16 x i8> %spread to <4 x float>
  ret <4 x float> %moved
}}"""

NEON = InstructionSet(
    *("neon", "aarch64", "", 4, 32, "generic"),
    extensions={
        "dot": Extension(("+dotprod",), "getauxval(AT_HWCAP) >> 20 & 1"),
        "i8mm": Extension(("+i8mm",), "getauxval(AT_HWCAP2) >> 13 & 1"),
        "bf16": Extension(("+bf16",), "getauxval(AT_HWCAP2) >> 14 & 1"),
    },
    fleet=("neon+dot",),
    takes_a_lane=True,
    instructions=(
        Instruction("dot_bytes", lambda lanes: portable.dot_bytes(4, _SDOT), ("dot",), 0.5, least_byte=-127),
        Instruction("dot_bytes", lambda lanes: portable.dot_bytes(4, _BY_WORDS), cycles=2, least_byte=-127),
        Instruction("dot_squares", lambda lanes: _DOT_SQUARES, ("i8mm",), cycles=0.5),
        Instruction("dot_pairs", lambda lanes: _DOT_PAIRS, ("bf16",), cycles=0.5),
        Instruction("narrow", lambda lanes: _NARROW, ("bf16",)),
        Instruction("expand", lambda lanes: _EXPAND),
        Instruction("spread_bytes", lambda lanes: portable.spread_bytes(4, _LOOK_UP), cycles=4),
        Instruction("spread_pairs", functools.partial(_spread, "spread_pairs", 2)),
        Instruction("spread_widened", functools.partial(_spread, "spread_widened", 4)),
        *portable.PORTABLE,
    ),
)
SETS = [NEON]
