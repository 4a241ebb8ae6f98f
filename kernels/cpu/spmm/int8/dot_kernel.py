"""Arithmetic on bytes. Vectors are typed int32 throughout, and a lane holds four bytes.

`dot` has three forms, which give the same sums. `vnni` is one instruction. `pairs` is for x86 without it,
where the instruction that adds two products saturates at 16 bits: it moves each weight's sign to the
activation, so that neither factor is over 127. `portable` is their twin in plain LLVM IR.
"""

from ...tir.builder import Expr, T, broadcast, lanes_of, let
from ...tir.vectors import shuffle

LEAST_BYTE = {"vnni": 0, "pairs": -127, "portable": 0}
"""Each form takes activations from this to 254 more, and weights from -127 to 127."""


def dot_ir(form: str, lanes: int) -> str:
    """LLVM IR that defines `dot`, for `workers(llvm=...)`."""
    sums, words, octets = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    if form == "vnni":
        instruction = f"llvm.x86.avx512.vpdpbusd.{32 * lanes}"  # LLVM picks AVX-VNNI's encoding by itself
        body = f"%sums = call {sums} @{instruction}({sums} %acc, {octets} %x, {octets} %w)"
    elif form == "pairs":
        if lanes == 8:
            by_bytes, by_words = "avx2.pmadd.ub.sw", "avx2.pmadd.wd"
            signed = f"call {octets} @llvm.x86.avx2.psign.b({octets} %x, {octets} %w)"
        else:
            by_bytes, by_words = "avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"
            signed = f"select <{4 * lanes} x i1> %negative, {octets} %negated, {octets} %x"
        body = f"""
          %negative = icmp slt {octets} %w, zeroinitializer
          %negated = sub {octets} zeroinitializer, %x
          %signed = {signed}
          %size = call {octets} @llvm.abs.v{4 * lanes}i8({octets} %w, i1 false)
          %pairs = call {words} @llvm.x86.{by_bytes}({octets} %size, {octets} %signed)
          %fours = call {sums} @llvm.x86.{by_words}({words} %pairs, {words} splat (i16 1))
          %sums = add {sums} %acc, %fours"""
    else:
        body = f"%sums0 = add {sums} %acc, zeroinitializer"
        for i in range(4):
            body += f"""
              %x_low{i} = lshr {sums} %activations, splat (i32 {8 * i})
              %x{i} = and {sums} %x_low{i}, splat (i32 255)
              %w_high{i} = shl {sums} %weights, splat (i32 {24 - 8 * i})
              %w{i} = ashr {sums} %w_high{i}, splat (i32 24)
              %product{i} = mul {sums} %x{i}, %w{i}
              %sums{i + 1 if i < 3 else ""} = add {sums} %sums{i}, %product{i}"""
    return f"""
    define {sums} @sparta_dot({sums} %acc, {sums} %activations, {sums} %weights) alwaysinline {{
      %x = bitcast {sums} %activations to {octets}
      %w = bitcast {sums} %weights to {octets}
      {body}
      ret {sums} %sums
    }}"""


def dot(acc: Expr, activations: Expr, weights: Expr) -> Expr:
    """`acc` plus each lane's four products, modulo 2**32."""
    return T.call_extern(f"int32x{lanes_of(acc)}", "sparta_dot", acc, activations, weights)


def spread(value: Expr, lanes: int) -> Expr:
    """An integer in every lane."""
    return let(broadcast(value.astype("int32"), lanes))


def interleave(columns: list[Expr]) -> list[Expr]:
    """From four vectors that each hold one column's bytes, four in which a lane holds one row of them all."""
    a, b, c, d = columns
    (ab_low, ab_high), (cd_low, cd_high) = _unpack(a, b, 1), _unpack(c, d, 1)
    return [*_unpack(ab_low, cd_low, 2), *_unpack(ab_high, cd_high, 2)]


def separate(quads: list[Expr]) -> list[Expr]:
    """The inverse of `interleave`."""
    lanes = lanes_of(quads[0])
    by_column = [
        start + 4 * row + c for start in range(0, 4 * lanes, 16) for c in range(4) for row in range(4)
    ]
    a, b, c, d = (_pick(quad, quad, 1, by_column) for quad in quads)
    (ab_low, ab_high), (cd_low, cd_high) = _unpack(a, b, 4), _unpack(c, d, 4)
    return [*_unpack(ab_low, cd_low, 8), *_unpack(ab_high, cd_high, 8)]


def _unpack(a: Expr, b: Expr, size: int) -> list[Expr]:
    """Items of `size` bytes from `a` and `b` in turn: from each 128 bits' low half, and its high."""
    count, half = 4 * lanes_of(a) // size, 8 // size
    low = [
        start + i + side for start in range(0, count, 2 * half) for i in range(half) for side in (0, count)
    ]
    return [_pick(a, b, size, [pick + shift for pick in low]) for shift in (0, half)]


def _pick(a: Expr, b: Expr, size: int, picks: list[int]) -> Expr:
    items = f"int{8 * size}x{len(picks)}"
    picked = shuffle(T.reinterpret(items, a), T.reinterpret(items, b), picks)
    return let(T.reinterpret(f"int32x{lanes_of(a)}", picked))
