"""Vectors of words: spreading them from a bitmap's values, staging them from x, and multiplying them."""

from dataclasses import dataclass

from sparta_tune.ops.bitmap import GROUP, LARGEST_LEVEL, LEAST_PEAK, STORAGES

from ..spmm.int8.dot_kernel import dot, dot_ir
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
from ..tir.vectors import expand, expand_ir, shuffle
from .engine import X_GROUP, Engine

_PAIRS_IR = """
define <16 x float> @sparta_pairs(<16 x float> %sums, <16 x i32> %a, <16 x i32> %b) alwaysinline {
  %left = bitcast <16 x i32> %a to <32 x bfloat>
  %right = bitcast <16 x i32> %b to <32 x bfloat>
  %new = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %sums, <32 x bfloat> %left, <32 x bfloat> %right)
  ret <16 x float> %new
}"""


def words_ir(engine: Engine) -> str:
    """LLVM IR for `workers(llvm=...)`."""
    if engine.words == "floats":
        return _widening_ir() if _widens_by_table(engine) else expand_ir(engine.lanes)
    spread = _expanding_ir(engine) if engine.expands else _bytes_ir(engine.lanes)
    return spread + (_PAIRS_IR if engine.words == "pairs" else dot_ir(engine.form, engine.lanes))


def _widens_by_table(engine: Engine) -> bool:
    return (engine.storage, engine.lanes) == ("bfloat16", 8)


def _head(lanes: int) -> str:
    return f"define <{lanes} x i32> @sparta_spread(ptr %values, i64 %bits) alwaysinline"


def _expanding_ir(engine: Engine) -> str:
    count, instruction = engine.step, "vpexpandb" if engine.words == "bytes" else "vpexpandw"
    # From a register into itself. On AMD it is three times slower from memory, and waits for its target.
    return f"""{_head(16)} {{
      %narrow = {"trunc" if count < 64 else "bitcast"} i64 %bits to i{count}
      %kept = bitcast i{count} %narrow to <{count} x i1>
      %packed = load <16 x i32>, ptr %values, align 1
      %words = call <16 x i32> asm "{instruction} $0, $0 {{$2}} {{z}}", "=v,0,^Yk"(
        <16 x i32> %packed, <{count} x i1> %kept) memory(none) nounwind willreturn
      ret <16 x i32> %words
    }}"""


def _ranks(bits: int) -> list[int | None]:
    """For each of a byte's eight entries, which of its kept values it is."""
    return [(bits & (1 << i) - 1).bit_count() if bits >> i & 1 else None for i in range(8)]


def _table(picks: list[int | None]) -> str:
    """For a byte shuffle, in which a negative pick gives zero."""
    items = ", ".join(f"i8 {-128 if pick is None else pick}" for pick in picks)
    return f"@sparta_table = internal constant [{len(picks)} x i8] [{items}], align 64\n"


def _widening_ir() -> str:
    """Eight bfloat16 values are spread and widened by one byte shuffle."""
    picks = [
        None if rank is None or byte < 2 else 2 * rank + byte - 2
        for bits in range(256)
        for rank in _ranks(bits)
        for byte in range(4)
    ]
    twice = ", ".join(f"i32 {i % 16}" for i in range(32))
    return f"""{_table(picks)} {_head(8)} {{
      %at = getelementptr <32 x i8>, ptr @sparta_table, i64 %bits
      %picks = load <32 x i8>, ptr %at
      %packed = load <16 x i8>, ptr %values, align 1
      %both = shufflevector <16 x i8> %packed, <16 x i8> poison, <32 x i32> <{twice}>
      %spread = call <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8> %both, <32 x i8> %picks)
      %words = bitcast <32 x i8> %spread to <8 x i32>
      ret <8 x i32> %words
    }}"""


def _bytes_ir(lanes: int) -> str:
    """Each byte of bits has eight picks in a table, for the eight values from its first one on."""
    count, octets = lanes // 2, f"<{4 * lanes} x i8>"
    longs, body = f"<{count} x i64>", ""
    for i in range(count):
        earlier = [f"%{name}{i - 1}" if i else "poison" for name in ("packed", "picks")]
        body += f"""
          %below{i} = and i64 %bits, {(1 << 8 * i) - 1}
          %before{i} = call i64 @llvm.ctpop.i64(i64 %below{i})
          %from{i} = getelementptr i8, ptr %values, i64 %before{i}
          %eight{i} = load i64, ptr %from{i}, align 1
          %packed{i} = insertelement {longs} {earlier[0]}, i64 %eight{i}, i32 {i}
          %shifted{i} = lshr i64 %bits, {8 * i}
          %byte{i} = and i64 %shifted{i}, 255
          %at{i} = getelementptr i64, ptr @sparta_table, i64 %byte{i}
          %entry{i} = load i64, ptr %at{i}
          %picks{i} = insertelement {longs} {earlier[1]}, i64 %entry{i}, i32 {i}"""
    body += f"""
      %packed = bitcast {longs} %packed{count - 1} to {octets}
      %own = bitcast {longs} %picks{count - 1} to {octets}
      %picks = add {octets} %own, <{", ".join(f"i8 {i & 8}" for i in range(4 * lanes))}>"""
    if lanes > 4:
        shuffle = "avx2.pshuf.b" if lanes == 8 else "avx512.pshuf.b.512"
        body += f"\n%spread = call {octets} @llvm.x86.{shuffle}({octets} %packed, {octets} %picks)"
    else:
        body += f"\n%low = and {octets} %picks, splat (i8 15)\n%moved0 = freeze {octets} poison"
        for i in range(16):
            body += f"""
              %pick{i} = extractelement {octets} %low, i32 {i}
              %value{i} = extractelement {octets} %packed, i8 %pick{i}
              %moved{i + 1} = insertelement {octets} %moved{i}, i8 %value{i}, i32 {i}"""
        body += f"""
          %dropped = icmp slt {octets} %picks, zeroinitializer
          %spread = select <16 x i1> %dropped, {octets} zeroinitializer, {octets} %moved16"""
    return f"""{_table([rank for bits in range(256) for rank in _ranks(bits)])} {_head(lanes)} {{ {body}
      %words = bitcast {octets} %spread to <{lanes} x i32>
      ret <{lanes} x i32> %words
    }}"""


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
            if engine.words == "floats" and not _widens_by_table(engine):
                words = expand(self.values.load(start, lanes), bits, lanes)
            else:
                words = T.call_extern(words_type, "sparta_spread", self.values.address(start), bits)
        at[cursor] = start + count
        words = T.reinterpret(words_type, words)
        if is_offset(engine):
            words = words ^ broadcast(T.int32(0x80808080 - (1 << 32)), lanes)
        return let(words, "weights")


def is_offset(engine: Engine) -> bool:
    """Whether the weight's bytes are made unsigned by adding 128. A sum then starts from the correction."""
    return engine.words == "bytes" and engine.form != "pairs"


def multiply_add(engine: Engine, sums: Expr, weights: Expr, x: Expr) -> Expr:
    """The sums are integers for bytes, and else floats."""
    floats = f"float32x{engine.lanes}"
    if engine.words == "floats":
        return sums + T.reinterpret(floats, weights) * T.reinterpret(floats, x)
    if engine.words == "pairs":
        return T.call_extern(floats, "sparta_pairs", sums, weights, x)
    return dot(sums, weights, x) if is_offset(engine) else dot(sums, x, weights)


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
            if engine.words == "pairs":
                high = T.reinterpret(f"uint32x{X_GROUP}", values) >> broadcast(T.uint32(16), X_GROUP)
                values = high.astype(f"uint16x{X_GROUP}")
            elif engine.words == "bytes":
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
        self.corrections[index] = total * T.int32(-128 // share * is_offset(self.engine))
        return levels.astype(f"int8x{X_GROUP}")


def stride_of(engine: Engine, groups: Expr) -> Expr:
    """Words from one staged row to the next. The spare line keeps rows out of each other's cache sets."""
    return groups * engine.group_words + 16
