"""The instructions that round a piece to a product's form, and that multiply it. See `products.py`."""

import functools
import itertools
from collections.abc import Callable, Iterator

from tvm import tirx

from ..spmm.int8.dot_kernel import LEAST_BYTE, interleave, spread
from ..spmm.int8.quantisation import HALF_SPAN, LEAST_SIZE
from ..tir import pieces
from ..tir.builder import (
    Array,
    Expr,
    T,
    block,
    broadcast,
    ceildiv,
    free_registers,
    let,
    loop,
    opaque,
    otherwise,
    registers,
    rolled,
    vector_type,
    when,
)
from ..tir.simd import hold
from ..tir.vectors import shuffle
from .instructions_kernel import Instruction, Panel
from .products import Kind

_AHEAD = 512
"""How many members' steps ahead the weight is prefetched."""


def opaque_vector_ir(lanes: int) -> str:
    """Hides where a vector came from, or LLVM would turn each shuffle of it back into a load. For x86."""
    floats = f"<{lanes} x float>"
    return f"""
    define {floats} @sparta_opaque_vector({floats} %value) alwaysinline {{
      %same = call {floats} asm "", "=v,0"({floats} %value) memory(none) nounwind willreturn
      ret {floats} %same
    }}"""


def _scale(panel: Panel, now: Instruction, source: Array, count: Expr) -> Callable[[Expr, Expr], Expr]:
    """Give each row its scale and zero point, as `round_row` does. Returns what rounds a vector."""
    lanes, height = panel.lanes, panel.height
    signed, unsigned, floats = (vector_type(dtype, lanes) for dtype in ("int32", "uint32", "float32"))
    (scales,), (zero_points,) = now.arrays("other"), now.arrays("other", "int32")
    inverses, zeros = registers(height, "inverses"), registers(height, "zeros", "int32")
    high, low = registers(height, "high", "int32"), registers(height, "low", "uint32")
    rows, (factors,) = range(0, height, lanes), now.arrays("scales")

    def load(channel: Expr, row: Expr) -> Expr:
        return source.load(channel * height + row, lanes) * broadcast(factors[channel], lanes)

    for row in rows:
        high.store(row, broadcast(T.int32(0), lanes))
        low.store(row, broadcast(T.uint32(1 << 31), lanes))
    with loop(count, name="channel") as c:
        for row in rows:
            value = let(load(c, row))
            high.store(row, T.max(high.load(row, lanes), T.reinterpret(signed, value)))
            low.store(row, T.max(low.load(row, lanes), T.reinterpret(unsigned, value)))
    for row in rows:
        top, bottom = (hold(T.reinterpret(floats, end.load(row, lanes))) for end in (high, low))
        half, least = (
            hold(top * broadcast(0.5, lanes) - bottom * broadcast(0.5, lanes)),
            broadcast(LEAST_SIZE, lanes),
        )
        half = hold(T.Select(half < least, least, half))
        inverse = hold(broadcast(HALF_SPAN, lanes) / half)
        inverses.store(row, inverse)
        zeros.store(row, broadcast(T.int32(LEAST_BYTE[panel.dot]), lanes) - _nearest(bottom * inverse, lanes))
        scales.store(row, half / broadcast(HALF_SPAN, lanes))
        zero_points.store(height + row, zeros.load(row, lanes))

    def levels(channel: Expr, row: Expr) -> Expr:
        return _nearest(load(channel, row) * inverses.load(row, lanes), lanes) + zeros.load(row, lanes)

    return levels


def _nearest(value: Expr, lanes: int) -> Expr:
    return T.call_llvm_pure_intrin(vector_type("int32", lanes), "llvm.lrint", value)


def _joined(parts: list[Expr], lanes: int) -> Expr:
    """The low bytes of four vectors, side by side in each lane."""
    unsigned = vector_type("uint32", lanes)
    low = [(part.astype(unsigned) & broadcast(T.uint32(255), lanes)) for part in parts]
    return let(
        functools.reduce(
            lambda a, b: a | b, (p << broadcast(T.uint32(8 * i), lanes) for i, p in enumerate(low))
        )
    )


def _quads(panel: Panel, now: Instruction) -> None:
    (source,), (target,), count = now.arrays("source"), now.arrays("target", "uint32"), now["count"]
    levels = _scale(panel, now, source, count)
    with loop(ceildiv(count, 4), name="quad") as q:
        for row in range(0, panel.height, panel.lanes):
            target.store(
                q * panel.height + row, _joined([levels(4 * q + c, row) for c in range(4)], panel.lanes)
            )


def _bytes(panel: Panel, now: Instruction) -> None:
    """In the order from which `interleave` gives the vectors of rows back."""
    (source,), (target,), count = now.arrays("source"), now.arrays("target", "uint8"), now["count"]
    levels, height = _scale(panel, now, source, count), panel.height
    order = [start + 4 * row + v for start in range(0, height, 16) for v in range(4) for row in range(4)]
    with loop(count, name="channel") as c:
        joined = _joined([levels(c, row) for row in range(0, height, panel.lanes)], panel.lanes)
        octets = let(T.reinterpret(vector_type("uint8", height), joined))
        target.store(c * height, shuffle(octets, octets, order))


def _pairs(panel: Panel, now: Instruction) -> None:
    (source,), (target,), count = now.arrays("source"), now.arrays("target", "uint16"), now["count"]
    lanes, height = panel.lanes, panel.height
    with loop(ceildiv(count, 2), name="pair") as p, panel.each_vector() as row:
        both = [
            source.load(channel * height + row, lanes) for channel in (2 * p, T.min(2 * p + 1, count - 1))
        ]
        words = let(T.reinterpret(vector_type("uint16", 2 * lanes), pieces.narrow(*both)))
        target.store(
            2 * (p * height + row), shuffle(words, words, [i // 2 + i % 2 * lanes for i in range(2 * lanes)])
        )


ROUNDINGS = {"pairs": _pairs, "quads": _quads, "bytes": _bytes}


def multiply(panel: Panel, now: Instruction, kind: Kind, members: int) -> None:
    """The slices from `first` to `end`, times the tile at `source`, added to their rows of `target`."""
    for vectors in range(1, panel.vectors + 1):
        with when(panel.used == vectors):
            _multiply(panel, now, kind, members, vectors)


def _multiply(panel: Panel, now: Instruction, kind: Kind, members: int, vectors: int) -> None:
    lanes, height, is_int8 = panel.lanes, panel.height, kind.precision == "int8"
    held = {None: "float32", "bfloat16": "uint32", "int8": "int32"}[kind.precision]
    together = 1 if kind.shared else 4 if kind.form == "bytes" else min(4, members)
    (source, values), (words,) = (
        now.arrays("source values", held),
        now.arrays("offsets", f"uint{16 * together}"),
    )
    starts, targets, totals, zero_points = now.arrays("starts targets totals other", "int32")
    target, bias, scales, row_scales = now.arrays("target bias scales other")
    rows = range(0, vectors * lanes, lanes)

    def columns(step: Expr) -> Iterator[list[Expr]]:
        """Each member's vectors, or those of all. Loads limit the loop, so offsets come several to a word."""
        count = 1 if kind.shared else members * (4 if kind.form == "bytes" else 1)
        for first in range(0, count, together):
            word = opaque(words[step * (count // together) + first // together])
            starts = (2 * opaque((word >> 16 * i) & 0xFFFF) for i in range(together))
            if kind.form == "bytes":
                yield interleave([let(source.load(start, lanes)) for start in starts])[:vectors]
            else:
                yield from ([let(source.load(start + row, lanes)) for row in rows] for start in starts)

    def weights(step: Expr) -> Iterator[Expr]:
        """For the same reason, four members' floats come in one load, and are spread by shuffles."""
        for first in range(0, members, 4):
            if kind == Kind("floats", False) and members % 4 == 0 and lanes >= 8:
                four = let(values.load(step * members + first, 4))
                quads = tirx.Shuffle([four] * (lanes // 4), [T.int32(lane) for lane in range(lanes)])
                quads = let(T.call_extern(vector_type("float32", lanes), "sparta_opaque_vector", quads))
                yield from (shuffle(quads, quads, [i - i % 4 + m for i in range(lanes)]) for m in range(4))
            else:
                for m in range(first, min(first + 4, members)):
                    yield let(broadcast(values[step * members + m].astype(held), lanes))

    def product(acc: Expr, column: Expr, weight: Expr) -> Expr:
        if is_int8:
            return T.call_extern(vector_type("int32", lanes), "sparta_dot_bytes", acc, column, weight)
        return pieces.dot(acc, column, weight) if kind.precision else acc + column * weight

    with loop(now["first"], now["end"], "slice") as s, block(f"slice_{kind.form}_{kind.shared}_{vectors}"):
        if lanes >= 8:
            free_registers()
        acc = registers(members * height, dtype="int32" if is_int8 else "float32")
        for m in range(members):
            for row in rows:
                acc.store(m * height + row, broadcast(T.int32(0) if is_int8 else 0.0, lanes))
        with loop(let(starts[s]), let(starts[s + 1]), "step") as step, rolled():
            values.prefetch(step * members + _AHEAD, level=1)
            for m, own, weight in zip(range(members), itertools.cycle(columns(step)), weights(step)):
                for row, column in zip(rows, own, strict=True):
                    acc.store(m * height + row, product(acc.load(m * height + row, lanes), column, weight))
        for m in range(members):
            entry = let(targets[s * members + m], "entry")
            channel = let(entry >> 1, "channel")
            sums = [acc.load(m * height + row, lanes) for row in rows]
            if is_int8:
                total, scale = spread(totals[s * members + m], lanes), let(broadcast(scales[channel], lanes))
                exact = [
                    own - zero_points.load(height + row, lanes) * total
                    for own, row in zip(sums, rows, strict=True)
                ]
                sums = [
                    let(own.astype(vector_type("float32", lanes)) * scale) * row_scales.load(row, lanes)
                    for own, row in zip(exact, rows, strict=True)
                ]
            with when((entry & 1) == 1):
                added = let(broadcast(bias[channel], lanes))
                for row, own in zip(rows, sums, strict=True):
                    target.store(channel * height + row, own + added)
            with otherwise((entry & 1) == 1):
                for row, own in zip(rows, sums, strict=True):
                    target.store(channel * height + row, own + target.load(channel * height + row, lanes))
