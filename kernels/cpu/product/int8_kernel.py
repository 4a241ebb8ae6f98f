"""Rounding activations to bytes, and making floats of integer sums. See `int8.py`.

It takes any number of lanes: one row at a time, or a row in each lane.
"""

from collections.abc import Callable
from typing import NamedTuple

from sparta_tune.backends.cpu import InstructionSet

from ..tir.builder import (
    Array,
    Expr,
    T,
    broadcast,
    ceildiv,
    lanes_of,
    let,
    loop,
    otherwise,
    registers,
    vector_type,
    when,
)
from ..tir.simd import hold
from .forms import Form

HALF_SPAN = 126.5
"""Half the steps from a row's least value to its greatest. Rounding both ends may add one step."""
LEAST_SIZE = 2.0**-118
"""Smaller rows are scaled as if they were this large, so that scales and their inverses are normal floats."""


class Ends:
    """In each lane, the greatest and the least of zero and the values so far.

    As signed integers, positive floats are in order with NaN last. As unsigned ones, negative floats are. So
    if any value is not finite, one of the two is not.
    """

    def __init__(self, lanes: int) -> None:
        self._lanes = lanes
        self._ends = {dtype: registers(lanes, "end", dtype) for dtype in ("int32", "uint32")}
        for end, zero in zip(self._ends.values(), (T.int32(0), T.uint32(1 << 31)), strict=True):
            end.store(0, broadcast(zero, lanes))

    def widen(self, values: Expr) -> None:
        """By a vector, or by one value."""
        values = let(values if lanes_of(values) > 1 else broadcast(values, self._lanes))
        for dtype, end in self._ends.items():
            bits = T.reinterpret(vector_type(dtype, self._lanes), values)
            end.store(0, T.max(end.load(0, self._lanes), bits))

    def each(self) -> list[Expr]:
        floats = vector_type("float32", self._lanes)
        return [hold(T.reinterpret(floats, end.load(0, self._lanes))) for end in self._ends.values()]

    def across(self) -> list[Expr]:
        """Those of all the lanes."""
        found = (
            T.call_llvm_pure_intrin(dtype, f"llvm.vector.reduce.{greatest}", end.load(0, self._lanes))
            for (dtype, end), greatest in zip(self._ends.items(), ("smax", "umax"), strict=True)
        )
        return [hold(T.reinterpret("float32", bits)) for bits in found]


class Rounding(NamedTuple):
    scale: Expr
    inverse: Expr
    zero_point: Expr

    @classmethod
    def between(cls, ends: list[Expr], isa: InstructionSet, form: Form) -> "Rounding":
        (high, low), lanes = ends, lanes_of(ends[0])
        halved, least, span = (broadcast(value, lanes) for value in (0.5, LEAST_SIZE, HALF_SPAN))
        half = hold(high * halved - low * halved)
        half = hold(T.Select(half < least, least, half))
        inverse, least_byte = (
            hold(span / half),
            broadcast(T.int32(isa[form.instructions[0]].least_byte), lanes),
        )
        return cls(half / span, inverse, let(least_byte - _nearest(low * inverse), "zero_point"))

    def levels(self, values: Expr) -> Expr:
        count = lanes_of(values) // lanes_of(self.inverse)
        return _nearest(values * broadcast(self.inverse, count)) + broadcast(self.zero_point, count)


def round_row(
    isa: InstructionSet,
    form: Form,
    x: Array,
    start: Expr,
    count: Expr,
    ahead: Expr,
    factors: Array,
    staged: Array,
) -> Rounding:
    """`count` values of `x` from `start` become the bytes of `staged`. It prefetches those so far `ahead`."""
    width = 4 * isa.lanes
    ends = Ends(width)

    def load(i: Expr, n: int) -> Expr:
        return x.load(start + i, n) * factors.load(i, n)

    _cover(count, width, lambda i, n: ends.widen(load(i, n)))
    rounding = Rounding.between(ends.across(), isa, form)

    def store(i: Expr, n: int) -> None:
        for line in range(0, n, 16 if x.dtype == "float32" else 32):
            x.prefetch(start + ahead + i + line, level=1)
        staged.store(i, rounding.levels(load(i, n)))

    _cover(count, width, store)
    return rounding


def _cover(count: Expr, width: int, body: Callable[[Expr, int], None]) -> None:
    """Emit `body(index, lanes)` over `count` elements. The last vector may overlap the one before."""
    with when(count >= width), loop(ceildiv(count, width), name="vector") as v:
        body(let(T.min(v * width, count - width)), width)
    with otherwise(count >= width), loop(count) as i:
        body(i, 1)


def _nearest(value: Expr) -> Expr:
    """Ties go to the even integer."""
    return T.call_llvm_pure_intrin(vector_type("int32", lanes_of(value)), "llvm.lrint", value)


def to_floats(exact: Expr, output_scale: Expr, row_scale: Expr) -> Expr:
    """`exact` are sums of products, less each row's zero point times the total of the output's levels."""
    return let(exact.astype(vector_type("float32", lanes_of(exact))) * output_scale) * row_scale
