"""Vectors of words: spreading them from a bitmap's values, staging them from x, and multiplying them."""

from dataclasses import dataclass

from sparta_tune.ops.bitmap import GROUP, LARGEST_LEVEL, LEAST_PEAK, STORAGES

from ..product.forms import PAIRS, QUADS
from ..tir.builder import (
    Arguments,
    Array,
    Expr,
    Function,
    T,
    broadcast,
    ceildiv,
    let,
    loop,
    otherwise,
    registers,
    when,
)
from ..tir.vectors import expand, shuffle
from .engine import X_GROUP, Engine


class Weight:
    """The stored weight. Make it inside `workers`. If `full`, rows are whole groups, and every bit is set."""

    def __init__(self, engine: Engine, given: Arguments, full: bool) -> None:
        self._engine, self._full, self._given = engine, full, given
        self._width = max(8, engine.step)
        self.line = 64 // STORAGES[engine.storage].itemsize
        """Values in a cache line."""
        self.values = Function.array(given.values, engine.storage, "values")
        self.starts = Function.array(given.starts, "int64", "starts")
        self.bits = Function.array(given.bits, f"uint{self._width}", "bits")
        self.scales = Function.array(given.values + given.scales_at, "float32", "scales")

    def first_bits(self, row: Expr) -> Expr:
        return let(row * T.truncdiv(self._given.bits_stride, self._width // 8), "first_bits")

    def first_scale(self, row: Expr) -> Expr:
        return let(row * ceildiv(self._given.ins, GROUP), "first_scale")

    def scale(self, first_scale: Expr, group: Expr) -> Expr:
        return self.scales[first_scale + T.shift_right(group, (GROUP // X_GROUP).bit_length() - 1)]

    def group_scales(self, first_scale: Expr, group: Expr) -> Expr:
        """A vector of `scale` from that group on. Lanes past the row's last group hold other rows'."""
        lanes, repeats = self._engine.lanes, GROUP // X_GROUP
        count, start = lanes // repeats, let(first_scale + T.truncdiv(group, repeats))
        last, held = let(self._given.outs * ceildiv(self._given.ins, GROUP) - 1), registers(count, "held")
        with when(start + count <= last):
            held.store(0, self.scales.load(start, count))
        with otherwise(start + count <= last), loop(count) as i:
            held[i] = self.scales[T.min(start + i, last)]
        scales = let(held.load(0, count))
        return shuffle(scales, scales, [lane // repeats for lane in range(lanes)])

    def bits_index(self, first_bits: Expr, group: Expr) -> Expr:
        return first_bits + group * (X_GROUP // self._width)

    def take(self, at: Array, cursor: Expr, first_bits: Expr, group: Expr, vector: int) -> Expr:
        """That vector of a row's group, as words. Its values start at `at[cursor]`, which advances."""
        engine, lanes, step = self._engine, self._engine.lanes, self._engine.step
        start, words_type = let(at[cursor], "start"), f"int32x{lanes}"
        if self._full:
            words, count = self.values.load(start, step), step
        else:
            index, shift = divmod(vector * step, self._width)
            bits = let(self.bits[self.bits_index(first_bits, group) + index], "bits")
            if step < self._width:
                bits = let(T.shift_right(bits, shift) & (1 << step) - 1)
            count = T.popcount(bits)
            if engine.spread == "expand":
                words = expand(self.values.load(start, lanes), bits, lanes)
            else:
                words = T.call_extern(words_type, f"sparta_{engine.spread}", self.values.address(start), bits)
        at[cursor] = start + count
        words = T.reinterpret(words_type, words)
        if engine.is_offset:
            words = words ^ broadcast(T.int32(0x80808080 - (1 << 32)), lanes)
        return let(words, "weights")


@dataclass(frozen=True)
class Staged:
    """Rows of x as words, padded with zeros to whole groups. Bytes have a scale and a correction a group."""

    engine: Engine
    words: Array
    scales: Array
    corrections: Array

    @classmethod
    def at(cls, engine: Engine, address: Expr, rows: Expr, groups: Expr) -> "Staged":
        scales = let(address + 4 * rows * stride_of(engine, groups))
        return cls(
            engine,
            Function.array(address, "int32", "staged"),
            Function.array(scales, "float32", "x_scales"),
            Function.array(scales + 4 * rows * groups, "int32", "corrections"),
        )

    def fill(self, x: Array, start: Expr, ins: Expr, row: Expr, share: int) -> None:
        """From `x[start]` on. A correction is one of `share` equal parts of the group's."""
        engine, groups = self.engine, let(ceildiv(ins, X_GROUP), "groups")
        first, held = let(row * stride_of(engine, groups)), registers(X_GROUP, "held")
        with loop(groups, name="group") as group:
            left = let(group * X_GROUP)
            with when(left + X_GROUP <= ins):
                held.store(0, x.load(start + left, X_GROUP))
            with otherwise(left + X_GROUP <= ins):
                held.store(0, broadcast(0, X_GROUP))
                with loop(ins - left) as i:
                    held[i] = x[start + left + i]
            values = let(held.load(0, X_GROUP))
            if engine.form is PAIRS:
                high = T.reinterpret(f"uint32x{X_GROUP}", values) >> broadcast(T.uint32(16), X_GROUP)
                values = high.astype(f"uint16x{X_GROUP}")
            elif engine.form is QUADS:
                values = self._rounded(values, row * groups + group, share)
            words = T.reinterpret(f"int32x{engine.group_words}", values)
            self.words.store(first + group * engine.group_words, words)

    def _rounded(self, values: Expr, index: Expr, share: int) -> Expr:
        """As `ops.bitmap.quantised` does it. As integers, sizes are in order with NaN last."""
        integers = f"int32x{X_GROUP}"
        sizes = T.reinterpret(integers, values) & broadcast(T.int32(0x7FFFFFFF), X_GROUP)
        largest = T.call_llvm_pure_intrin("int32", "llvm.vector.reduce.smax", sizes)
        largest, least = let(T.reinterpret("float32", largest), "largest"), T.float32(LEAST_PEAK)
        inverse = let(T.float32(LARGEST_LEVEL) / T.Select(largest < least, least, largest))
        levels = let(T.call_llvm_pure_intrin(integers, "llvm.lrint", values * broadcast(inverse, X_GROUP)))
        total = T.call_llvm_pure_intrin("int32", "llvm.vector.reduce.add", levels)
        self.scales[index] = largest / T.float32(LARGEST_LEVEL)
        self.corrections[index] = total * T.int32(-128 // share * self.engine.is_offset)
        return levels.astype(f"int8x{X_GROUP}")


def stride_of(engine: Engine, groups: Expr) -> Expr:
    """Words from one staged row to the next. The spare line keeps rows out of each other's cache sets."""
    return groups * engine.group_words + 16
