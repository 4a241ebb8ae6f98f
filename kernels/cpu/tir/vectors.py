"""Shuffles and gathers of whole vector registers."""

from .builder import Expr, T, lanes_of, let, tirx


def shuffle(a: Expr, b: Expr, picks: list[int]) -> Expr:
    """Lanes of `a`, then `b`, chosen by index."""
    return let(tirx.Shuffle([a, b], [tirx.const(pick, "int32") for pick in picks]))


def transpose(vectors: list[Expr]) -> list[Expr]:
    """Transpose a square of `n` vectors of `n` lanes, in rounds that are each one instruction per vector."""
    n = len(vectors)
    quads = range(0, n, 4)
    rounds = [
        # Inside each 128-bit quad, pair single lanes and then pairs of lanes. Then move whole quads.
        (1, [[q + p for q in quads for p in (h, n + h, h + 1, n + h + 1)] for h in (0, 2)]),
        (2, [[q + p for q in quads for p in (h, h + 1, n + h, n + h + 1)] for h in (0, 2)]),
    ]
    alternate_quads = [[q + p for q in range(h, 2 * n, 8) for p in range(4)] for h in (0, 4)]
    rounds += [(distance, alternate_quads) for distance in (4, 8) if distance < n]
    vectors = [let(vector) for vector in vectors]
    for distance, (low, high) in rounds:
        for i in (i for i in range(n) if not i & distance):
            a, b = vectors[i], vectors[i + distance]
            vectors[i], vectors[i + distance] = shuffle(a, b, low), shuffle(a, b, high)
    # The first two rounds leave each quad's middle vectors swapped.
    return [vectors[i - i % 4 + (0, 2, 1, 3)[i % 4]] for i in range(n)]


def gather_ir(lanes: int) -> str:
    """LLVM IR that defines `gather`, for `workers(llvm=...)`. TensorIR would load each lane by itself."""
    floats, pointers = f"<{lanes} x float>", f"<{lanes} x ptr>"
    return f"""
    define {floats} @sparta_gather(ptr %base, <{lanes} x i32> %index) alwaysinline {{
      %at = getelementptr float, ptr %base, <{lanes} x i32> %index
      %taken = call {floats} @llvm.masked.gather.v{lanes}f32.v{lanes}p0(
        {pointers} align 4 %at, <{lanes} x i1> splat (i1 true), {floats} poison)
      ret {floats} %taken
    }}"""


def gather(address: Expr, indices: Expr, lanes: int) -> Expr:
    """The float32 values at a vector of indices from `address`."""
    return T.call_extern(f"float32x{lanes}", "sparta_gather", address, indices.astype(f"int32x{lanes}"))


def vector_of(scalars: list[Expr]) -> Expr:
    return tirx.Shuffle(scalars, [tirx.const(lane, "int32") for lane in range(len(scalars))])


def expand(packed: Expr, bits: Expr, lanes: int) -> Expr:
    """The first lanes of `packed`, moved in order to the lanes whose bit is set. The others are zero."""
    return T.call_extern(f"float32x{lanes}", "sparta_expand", packed, bits.astype("uint16"))


def interleave(columns: list[Expr]) -> list[Expr]:
    """From four vectors that each hold one column's bytes, four in which a lane holds one row of them all."""
    a, b, c, d = columns
    (ab_low, ab_high), (cd_low, cd_high) = unpack(a, b, 1), unpack(c, d, 1)
    return [*unpack(ab_low, cd_low, 2), *unpack(ab_high, cd_high, 2)]


def separate(quads: list[Expr]) -> list[Expr]:
    """The inverse of `interleave`."""
    lanes = lanes_of(quads[0])
    by_column = [
        start + 4 * row + c for start in range(0, 4 * lanes, 16) for c in range(4) for row in range(4)
    ]
    a, b, c, d = (_pick(quad, quad, 1, by_column) for quad in quads)
    (ab_low, ab_high), (cd_low, cd_high) = unpack(a, b, 4), unpack(c, d, 4)
    return [*unpack(ab_low, cd_low, 8), *unpack(ab_high, cd_high, 8)]


def unpack(a: Expr, b: Expr, size: int) -> list[Expr]:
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
