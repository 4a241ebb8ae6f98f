"""Arithmetic on whole vectors: exponentials, reductions and lane masks."""

import math
from collections.abc import Callable

from .builder import Array, Expr, T, broadcast, ceildiv, lanes_of, let, loop, registers, tirx, vector_type
from .vectors import shuffle

LOG2_E = math.log2(math.e)
LINE = 16
"""float32 values in a cache line."""
LOWEST = -(2 - 2**-23) * 2**127
"""The least float32, where a running maximum starts. From -inf, an empty row would give NaN."""


def hold(value: Expr) -> Expr:
    """`let` for a float in a long chain of them.

    TVM's passes inline each `let` into the next to analyse it, which takes exponential time. They stop at
    memory, and LLVM takes the memory away again.
    """
    lanes = lanes_of(value)
    cell = registers(lanes, "cell")
    cell.store(0, value)
    return let(cell.load(0, lanes))


def larger(bound: Expr, value: Expr) -> Expr:
    """The maximum, as one instruction that passes on a NaN in `value`."""
    bound, value = hold(bound), hold(value)
    return hold(tirx.Select(bound > value, bound, value))


def exp2(x: Expr, degree: int = 6) -> Expr:
    """`2 ** x` to about an ulp, for `x` below 128. It is exactly 1 at 0, and exactly 0 from -127 down.

    A series of `degree` 4 is within 6e-5, which is enough for a result that is rounded to bfloat16.
    """
    lanes = lanes_of(x)
    x = larger(broadcast(-127.0, lanes), x)
    # Adding 1.5 * 2**23 rounds to an integer and leaves it in the low bits, here with the exponent's bias.
    magic = broadcast(1.5 * 2**23 + 127, lanes)
    shifted = hold(x + magic)
    fraction = hold(x - (shifted - magic))
    series = broadcast(math.log(2) ** degree / math.factorial(degree), lanes)
    for power in reversed(range(degree)):
        series = hold(series * fraction + broadcast(math.log(2) ** power / math.factorial(power), lanes))
    exponent = T.reinterpret(vector_type("uint32", lanes), shifted) << broadcast(T.uint32(23), lanes)
    return hold(series * T.reinterpret(vector_type("float32", lanes), exponent))


def across(vector: Expr, combine: Callable[[Expr, Expr], Expr]) -> Expr:
    """All the lanes combined, in every lane."""
    lanes, vector = lanes_of(vector), hold(vector)
    for distance in (1 << bit for bit in range(lanes.bit_length() - 1)):
        vector = hold(combine(vector, shuffle(vector, vector, [i ^ distance for i in range(lanes)])))
    return vector


def sum_each(vectors: list[Expr]) -> Expr:
    """A vector of the sums of `vectors`, whose number is a power of two and at most their lanes."""
    count, lanes = len(vectors), lanes_of(vectors[0])

    def pairwise(a: Expr, b: Expr) -> Expr:
        return hold(shuffle(a, b, list(range(0, 2 * lanes, 2))) + shuffle(a, b, list(range(1, 2 * lanes, 2))))

    vectors = [hold(vector) for vector in vectors]
    for _ in range(lanes.bit_length() - 1):
        pairs = zip(vectors[::2], vectors[1::2] or vectors, strict=True)
        vectors = [pairwise(a, b) for a, b in pairs]
    return shuffle(vectors[0], vectors[0], list(range(count)))


def lane(vector: Expr, index: int) -> Expr:
    return shuffle(vector, vector, [index])


def where_set(bits: Expr, value: Expr, otherwise: float) -> Expr:
    """`value` in the lanes whose bit is set."""
    lanes = lanes_of(value)
    flags = tirx.Shuffle([T.uint32(1 << i) for i in range(lanes)], [T.int32(i) for i in range(lanes)])
    kept = (broadcast(bits.astype("uint32"), lanes) & flags) != broadcast(T.uint32(0), lanes)
    return hold(tirx.Select(kept, value, broadcast(otherwise, lanes)))


def first_lanes(count: Expr, value: Expr, otherwise: float) -> Expr:
    """`value` in the first `count` lanes, which may be more than it has."""
    lanes = lanes_of(value)
    kept = tirx.Ramp(T.int32(0), T.int32(1), lanes) < broadcast(count.astype("int32"), lanes)
    return hold(tirx.Select(kept, value, broadcast(otherwise, lanes)))


def fold(
    count: Expr, lanes: int, start: float, term: Callable[[Expr], Expr], combine: Callable[[Expr, Expr], Expr]
) -> Expr:
    """Combine `count` values, into every lane. `term(i)` is the vector from `i`, and may run past the end."""
    total = registers(lanes, "total")
    total.store(0, broadcast(start, lanes))
    with loop(ceildiv(count, lanes)) as v:
        value = first_lanes(count - v * lanes, term(v * lanes), start)
        total.store(0, combine(total.load(0, lanes), value))
    return across(total.load(0, lanes), combine)


def add(a: Expr, b: Expr) -> Expr:
    return a + b


def exponentials(x: Array, y: Array, first: Expr, count: Expr, factor: Expr, lanes: int) -> tuple[Expr, Expr]:
    """`y = 2 ** ((x - max) * factor)` over a run, overrunning it in `y`. Returns the maximum and the sum."""
    top = fold(count, lanes, LOWEST, lambda i: x.load(first + i, lanes), larger)

    def weight(i: Expr) -> Expr:
        shifted = first_lanes(
            count - i, (x.load(first + i, lanes) - top) * broadcast(factor, lanes), -math.inf
        )
        value = exp2(shifted)
        y.store(first + i, value)
        return value

    return top, fold(count, lanes, 0.0, weight, add)


def copy(source: Array, start: Expr, target: Array, at: Expr, count: Expr, lanes: int) -> None:
    whole = let(T.truncdiv(count, lanes), "whole")
    with loop(whole) as v:
        target.store(at + v * lanes, source.load(start + v * lanes, lanes))
    with loop(whole * lanes, count) as i:
        target[at + i] = source[start + i]


def prefetch(array: Array, start: Expr, count: Expr) -> None:
    with loop(ceildiv(count, LINE), name="line") as line:
        array.prefetch(start + line * LINE)


def clear(target: Array, start: Expr, count: Expr) -> None:
    """LLVM makes this a call to memset."""
    with loop(count) as i:
        target[start + i] = T.float32(0)
