"""Instructions in plain LLVM IR, for a set that has none of its own, and what sets share to write theirs."""

from sparta_tune.backends.cpu.isa.base import Instruction


def dot_bytes(lanes: int, body: str, name: str = "dot_bytes") -> str:
    """`body` makes `%sums` from `%acc`, and the bytes `%x` and `%w`."""
    sums, octets = f"<{lanes} x i32>", f"<{4 * lanes} x i8>"
    return f"""
    define {sums} @sparta_{name}({sums} %acc, {sums} %activations, {sums} %weights) alwaysinline {{
      %x = bitcast {sums} %activations to {octets}
      %w = bitcast {sums} %weights to {octets}
      {body}
      ret {sums} %sums
    }}"""


def _dot_bytes(lanes: int) -> str:
    sums = f"<{lanes} x i32>"
    body = f"%sums0 = add {sums} %acc, zeroinitializer"
    for i in range(4):
        body += f"""
          %x_low{i} = lshr {sums} %activations, splat (i32 {8 * i})
          %x{i} = and {sums} %x_low{i}, splat (i32 255)
          %w_high{i} = shl {sums} %weights, splat (i32 {24 - 8 * i})
          %w{i} = ashr {sums} %w_high{i}, splat (i32 24)
          %product{i} = mul {sums} %x{i}, %w{i}
          %sums{i + 1 if i < 3 else ""} = add {sums} %sums{i}, %product{i}"""
    return dot_bytes(lanes, body)


def ranks(bits: int, count: int = 8) -> list[int | None]:
    """For each of `count` entries, which of the kept values it is."""
    return [(bits & (1 << i) - 1).bit_count() if bits >> i & 1 else None for i in range(count)]


def expand(lanes: int, body: str) -> str:
    """`body` makes `%spread` from `%packed` and `%bits`."""
    floats = f"<{lanes} x float>"
    return f"""define {floats} @sparta_expand({floats} %packed, i16 %bits) alwaysinline {{ {body}
      ret {floats} %spread
    }}"""


def _expand(lanes: int) -> str:
    """A permutation from a table, which LLVM makes one instruction where there is one."""
    floats, integers = f"<{lanes} x float>", f"<{lanes} x i32>"
    picks = [
        f"i32 {-1 if rank is None else rank}" for bits in range(1 << lanes) for rank in ranks(bits, lanes)
    ]
    body = f"""
      %row = zext i16 %bits to i64
      %at = getelementptr {integers}, ptr @sparta_picks, i64 %row
      %entry = load {integers}, ptr %at
      %picks = and {integers} %entry, splat (i32 {lanes - 1})
      {_one_by_one(lanes, "float", "i32", "%picks")}
      %dropped = icmp slt {integers} %entry, zeroinitializer
      %spread = select <{lanes} x i1> %dropped, {floats} zeroinitializer, {floats} %moved{lanes}"""
    table = f"@sparta_picks = internal constant [{len(picks)} x i32] [{', '.join(picks)}], align 64\n"
    return table + expand(lanes, body)


def _one_by_one(count: int, item: str, index: str, picks: str) -> str:
    """Makes `%moved<count>` from `%packed`."""
    vector = f"<{count} x {item}>"
    return f"%moved0 = freeze {vector} poison" + "".join(
        f"""
        %pick{i} = extractelement <{count} x {index}> {picks}, i32 {i}
        %value{i} = extractelement {vector} %packed, {index} %pick{i}
        %moved{i + 1} = insertelement {vector} %moved{i}, {item} %value{i}, i32 {i}"""
        for i in range(count)
    )


def byte_table(picks: list[int | None]) -> str:
    """`@sparta_table`, of byte shuffles in which None gives zero."""
    items = ", ".join(f"i8 {-128 if pick is None else pick}" for pick in picks)
    return f"@sparta_table = internal constant [{len(picks)} x i8] [{items}], align 64"


def spread(name: str, lanes: int, body: str, table: list[int | None] | None = None) -> str:
    """`body` makes `%words` from `%values` and `%bits`."""
    return f"""{byte_table(table) if table else ""}
    define <{lanes} x i32> @sparta_{name}(ptr %values, i64 %bits) alwaysinline {{ {body}
      ret <{lanes} x i32> %words
    }}"""


def spread_bytes(lanes: int, shuffle: str) -> str:
    """Each byte of bits has eight picks in a table, for the eight values from its first one on.

    `shuffle` makes `%spread` from the bytes `%packed` and `%picks`, within each 16 of them.
    """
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
      %picks = add {octets} %own, <{", ".join(f"i8 {i & 8}" for i in range(4 * lanes))}>
      {shuffle}
      %words = bitcast {octets} %spread to <{lanes} x i32>"""
    return spread("spread_bytes", lanes, body, [rank for bits in range(256) for rank in ranks(bits)])


_SHUFFLE = f"""
  %low = and <16 x i8> %picks, splat (i8 15)
  {_one_by_one(16, "i8", "i8", "%low")}
  %dropped = icmp slt <16 x i8> %picks, zeroinitializer
  %spread = select <16 x i1> %dropped, <16 x i8> zeroinitializer, <16 x i8> %moved16"""

PORTABLE = (
    Instruction("dot_bytes", _dot_bytes, cycles=5),
    Instruction("expand", _expand),
    Instruction("spread_bytes", lambda lanes: spread_bytes(lanes, _SHUFFLE), cycles=32),
    Instruction(
        "free_registers", lambda lanes: "define void @sparta_free_registers() alwaysinline { ret void }"
    ),
)
