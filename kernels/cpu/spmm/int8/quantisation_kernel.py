"""Rounding rows of x to bytes, and turning integer sums back into floats. See `quantisation.py`."""

from collections.abc import Callable
from dataclasses import dataclass

from ...tir.builder import (
    Arguments,
    Array,
    Expr,
    Function,
    T,
    broadcast,
    ceildiv,
    lanes_of,
    let,
    loop,
    otherwise,
    registers,
    sweep,
    vector_type,
    when,
)
from .dot_kernel import LEAST_BYTE
from .quantisation import HALF_SPAN, LEAST_SIZE, LINE


@dataclass(frozen=True)
class Scales:
    """For each row of x or of the weight, a float32 scale and an int32: its zero point, or its total."""

    scales: Array
    integers: Array

    @classmethod
    def at(cls, address: Expr, count: Expr) -> "Scales":
        return cls(Function.array(address, "float32", "scales"), Function.array(address + 4 * count, "int32"))

    def load(self, index: Expr, lanes: int) -> tuple[Expr, Expr]:
        """Those of consecutive rows."""
        integers = self.integers.load(index, lanes).astype(vector_type("int32", lanes))
        return let(self.scales.load(index, lanes)), let(integers)


def packed_weight(address: Expr, outs: Expr, ins: Expr) -> tuple[Scales, Array, Expr]:
    """The outputs' scales, the inputs' factors, and the address of the levels."""
    padded = let(ceildiv(outs, LINE) * LINE, "padded")
    factors = Function.array(address + 8 * padded, "float32", "factors")
    levels = let(address + 8 * padded + 4 * LINE * ceildiv(ins, LINE), "levels")
    return Scales.at(address, padded), factors, levels


def to_floats(sums: Expr, row: tuple[Expr, Expr], output: tuple[Expr, Expr]) -> Expr:
    """Sums of bytes as the products that they stand for. Lanes may be rows or outputs."""
    (row_scale, zero_point), (output_scale, total) = row, output
    # Unsigned, because only the difference is sure to fit, and LLVM assumes that signed values do.
    unsigned, lanes = vector_type("uint32", lanes_of(sums)), lanes_of(sums)
    exact = sums.astype(unsigned) - zero_point.astype(unsigned) * total.astype(unsigned)
    return (
        exact.astype(vector_type("int32", lanes)).astype(vector_type("float32", lanes))
        * output_scale
        * row_scale
    )


@dataclass(frozen=True)
class Output:
    """The part of y that a task writes, from row `top` and output `left`."""

    given: Arguments
    dtype: str
    rows: Scales
    outputs: Scales
    top: Expr
    left: Expr

    def write(
        self, row: Expr, column: Expr, count: Expr, sums: Array, start: Expr, lanes: int, ahead: int
    ) -> None:
        """`count` of one row's sums from `start`, with the bias. It prefetches the row `ahead` of this."""
        (y, bias), outs = self.given.arrays("y bias", self.dtype), self.given.outs
        first = let(self.left + column, "first")
        at = let((self.top + row) * outs + first, "at")
        scale, zero_point = self.rows.load(row, 1)

        def store(i: Expr, n: int) -> None:
            own = broadcast(scale, n), broadcast(zero_point, n)
            value = to_floats(sums.load(start + i, n), own, self.outputs.load(first + i, n))
            y.prefetch(at + i + ahead * outs, level=1)
            y.store(
                at + i, value + T.if_then_else(self.given.bias != 0, bias.load(first + i, n), broadcast(0, n))
            )

        sweep(count, lanes, store)


def round_row(
    form: str,
    lanes: int,
    x: Array,
    factors: Array,
    start: Expr,
    count: Expr,
    staged: Array,
    at: Expr,
    rows: Scales,
    row: Expr,
) -> None:
    """`count` values of `x` from `start` become bytes of `staged` from `at`, for this `form` of `dot`."""
    width = 4 * lanes

    def load(i: Expr, n: int) -> Expr:
        return x.load(start + i, n) * factors.load(i, n)

    high, low = _ends(load, count, width)
    half = let(high * T.float32(0.5) - low * T.float32(0.5))
    half = let(T.Select(half < T.float32(LEAST_SIZE), T.float32(LEAST_SIZE), half), "half")
    inverse = let(T.float32(HALF_SPAN) / half, "inverse")
    zero_point = let(T.int32(LEAST_BYTE[form]) - _nearest(low * inverse), "zero_point")
    rows.scales[row], rows.integers[row] = half / T.float32(HALF_SPAN), zero_point

    def store(i: Expr, n: int) -> None:
        for line in range(0, n * (4 if x.dtype == "float32" else 2), LINE):
            x.prefetch(start + count + i + line // (4 if x.dtype == "float32" else 2), level=1)
        staged.store(at + i, _nearest(load(i, n) * broadcast(inverse, n)) + broadcast(zero_point, n))

    _cover(count, width, store)


def _ends(load: Callable[[Expr, int], Expr], count: Expr, width: int) -> tuple[Expr, Expr]:
    """The greatest and the least of zero and these values. If any is not finite, one of the two is not.

    As signed integers, positive floats are in order with NaN last. As unsigned ones, negative floats are.
    """
    ends = {"int32": registers(width, "high", "int32"), "uint32": registers(width, "low", "uint32")}
    ends["int32"].store(0, broadcast(T.int32(0), width))
    ends["uint32"].store(0, broadcast(T.uint32(1 << 31), width))

    def widen(i: Expr, n: int) -> None:
        values = let(load(i, n))
        for dtype, end in ends.items():
            bits = T.reinterpret(vector_type(dtype, n), values)
            end.store(0, T.max(end.load(0, width), bits if n == width else broadcast(bits, width)))

    _cover(count, width, widen)
    high, low = (
        T.call_llvm_pure_intrin(dtype, f"llvm.vector.reduce.{greatest}", end.load(0, width))
        for (dtype, end), greatest in zip(ends.items(), ("smax", "umax"), strict=True)
    )
    return let(T.reinterpret("float32", high), "high"), let(T.reinterpret("float32", low), "low")


def _cover(count: Expr, width: int, body: Callable[[Expr, int], None]) -> None:
    """Emit `body(index, lanes)` over `count` elements. The last vector may overlap the one before."""
    with when(count >= width), loop(ceildiv(count, width), name="vector") as v:
        body(let(T.min(v * width, count - width)), width)
    with otherwise(count >= width), loop(count) as i:
        body(i, 1)


def _nearest(value: Expr) -> Expr:
    """Ties go to the even integer."""
    return T.call_llvm_pure_intrin(vector_type("int32", lanes_of(value)), "llvm.lrint", value)
