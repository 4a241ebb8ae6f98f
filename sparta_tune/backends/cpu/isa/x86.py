"""x86-64: AVX-512, AVX2 and SSE."""

import functools

from sparta_tune.backends.cpu.isa import portable
from sparta_tune.backends.cpu.isa.base import Extension, Instruction, InstructionSet


def _vnni(lanes: int) -> str:
    """LLVM picks AVX-VNNI's encoding by itself."""
    sums, octets = f"<{lanes} x i32>", f"<{4 * lanes} x i8>"
    call = f"@llvm.x86.avx512.vpdpbusd.{32 * lanes}({sums} %acc, {octets} %x, {octets} %w)"
    return portable.dot_bytes(lanes, f"%sums = call {sums} {call}")


def _in_pairs(lanes: int, unsigned: str, signed: str) -> str:
    """Adds two products in 16 bits, which saturate."""
    sums, words, octets = f"<{lanes} x i32>", f"<{2 * lanes} x i16>", f"<{4 * lanes} x i8>"
    by_bytes = "avx2.pmadd.ub.sw" if lanes == 8 else "avx512.pmaddubs.w.512"
    by_words = "avx2.pmadd.wd" if lanes == 8 else "avx512.pmaddw.d.512"
    return f"""
      %pairs = call {words} @llvm.x86.{by_bytes}({octets} {unsigned}, {octets} {signed})
      %fours = call {sums} @llvm.x86.{by_words}({words} %pairs, {words} splat (i16 1))
      %sums = add {sums} %acc, %fours"""


def _mild(lanes: int) -> str:
    return portable.dot_bytes(lanes, _in_pairs(lanes, "%x", "%w"), "dot_mild_bytes")


def _by_signs(lanes: int, name: str = "dot_bytes", flipped: int = 0) -> str:
    """Each weight's sign moves to its activation, once that is signed, so that nothing saturates."""
    octets = f"<{4 * lanes} x i8>"
    if lanes == 8:
        signed = f"call {octets} @llvm.x86.avx2.psign.b({octets} %level, {octets} %w)"
    else:
        signed = f"select <{4 * lanes} x i1> %negative, {octets} %negated, {octets} %level"
    body = f"""
      %level = xor {octets} %x, splat (i8 {flipped})
      %negative = icmp slt {octets} %w, zeroinitializer
      %negated = sub {octets} zeroinitializer, %level
      %signed = {signed}
      %size = call {octets} @llvm.abs.v{4 * lanes}i8({octets} %w, i1 false)"""
    return portable.dot_bytes(lanes, body + _in_pairs(lanes, "%size", "%signed"), name)


_DOT_PAIRS = """
define <16 x float> @sparta_dot_pairs(<16 x float> %sums, <16 x i32> %a, <16 x i32> %b) alwaysinline {
  %left = bitcast <16 x i32> %a to <32 x bfloat>
  %right = bitcast <16 x i32> %b to <32 x bfloat>
  %new = call <16 x float> @llvm.x86.avx512bf16.dpbf16ps.512(
    <16 x float> %sums, <32 x bfloat> %left, <32 x bfloat> %right)
  ret <16 x float> %new
}"""
_NARROW = """
define <16 x i32> @sparta_narrow(<16 x float> %low, <16 x float> %high) alwaysinline {
  %words = call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512(<16 x float> %high, <16 x float> %low)
  %pairs = bitcast <32 x bfloat> %words to <16 x i32>
  ret <16 x i32> %pairs
}"""
# The empty asm keeps the load apart: expanding straight from memory is slower on AMD.
_EXPAND = """
  %kept = bitcast i16 %bits to <16 x i1>
  %loaded = call <16 x float> asm "", "=v,0"(<16 x float> %packed) memory(none) nounwind willreturn
  %spread = call <16 x float> @llvm.x86.avx512.mask.expand.v16f32(
    <16 x float> %loaded, <16 x float> zeroinitializer, <16 x i1> %kept)"""


def _expanding(name: str, instruction: str, count: int, lanes: int) -> str:
    """From a register into itself. On AMD it is three times slower from memory, and waits for its target."""
    body = f"""
      %narrow = {"trunc" if count < 64 else "bitcast"} i64 %bits to i{count}
      %kept = bitcast i{count} %narrow to <{count} x i1>
      %packed = load <16 x i32>, ptr %values, align 1
      %words = call <16 x i32> asm "{instruction} $0, $0 {{$2}} {{z}}", "=v,0,^Yk"(
        <16 x i32> %packed, <{count} x i1> %kept) memory(none) nounwind willreturn"""
    return portable.spread(name, lanes, body)


def _shuffled_bytes(lanes: int) -> str:
    octets, shuffle = f"<{4 * lanes} x i8>", "avx2.pshuf.b" if lanes == 8 else "avx512.pshuf.b.512"
    call = f"@llvm.x86.{shuffle}({octets} %packed, {octets} %picks)"
    return portable.spread_bytes(lanes, f"%spread = call {octets} {call}")


def _widened(lanes: int) -> str:
    """Eight bfloat16 values are spread and widened by one byte shuffle."""
    picks = [
        None if rank is None or byte < 2 else 2 * rank + byte - 2
        for bits in range(256)
        for rank in portable.ranks(bits)
        for byte in range(4)
    ]
    twice = ", ".join(f"i32 {i % 16}" for i in range(32))
    body = f"""
      %at = getelementptr <32 x i8>, ptr @sparta_table, i64 %bits
      %picks = load <32 x i8>, ptr %at
      %packed = load <16 x i8>, ptr %values, align 1
      %both = shufflevector <16 x i8> %packed, <16 x i8> poison, <32 x i32> <{twice}>
      %spread = call <32 x i8> @llvm.x86.avx2.pshuf.b(<32 x i8> %both, <32 x i8> %picks)
      %words = bitcast <32 x i8> %spread to <8 x i32>"""
    return portable.spread("spread_widened", lanes, body, picks)


def _opaque_vector(lanes: int) -> str:
    floats = f"<{lanes} x float>"
    return f"""
    define {floats} @sparta_opaque_vector({floats} %value) alwaysinline {{
      %same = call {floats} asm "", "=v,0"({floats} %value) memory(none) nounwind willreturn
      ret {floats} %same
    }}"""


def _free_registers(lanes: int) -> str:
    vectors = ",".join(f"~{{xmm{number}}}" for number in range(32))
    return f"""
    define void @sparta_free_registers() alwaysinline {{
      call void asm sideeffect "", "{vectors}"() memory(inaccessiblemem: readwrite) nounwind willreturn
      ret void
    }}"""


def _supports(names: str) -> str:
    """The compiler's own test, which also asks whether the system saves the registers."""
    return " && ".join(f'__builtin_cpu_supports("{name}")' for name in names.split())


def _extension(attributes: str, subleaf: int, register: str, bit: int) -> Extension:
    """It is a bit of CPUID's leaf 7."""
    return Extension(tuple(attributes.split()), f"cpuid_7({subleaf}).{register} >> {bit} & 1")


def _avx2_environment(features: frozenset[str]) -> dict[str, str]:
    onednn, mkl = ("AVX2_VNNI", "AVX2_E1") if features else ("AVX2", "AVX2")
    return {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": onednn, "MKL_ENABLE_INSTRUCTIONS": mkl}


def _avx512_environment(features: frozenset[str]) -> dict[str, str]:
    levels = {"amx_bf16": "_AMX", "avx512_bf16": "_BF16", "avx512_vnni": "_VNNI"}
    return {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE" + next((levels[f] for f in levels if f in features), "")}


_AVX_VNNI = _extension("+avxvnni", 1, "eax", 4)
_LEVEL_3, _FLEET = "avx2 fma bmi bmi2", ("avx2+avx_vnni", "avx2")
_FROM_AVX2 = (
    Instruction("dot_bytes", _by_signs, cycles=1.5, least_byte=-127),
    Instruction("dot_mild_bytes", _mild, cycles=1.1, least_byte=1),
    Instruction("dot_wild_bytes", lambda lanes: _by_signs(lanes, "dot_wild_bytes", -128)),
    Instruction("spread_bytes", _shuffled_bytes, cycles=8),
    Instruction("opaque_vector", _opaque_vector),
    Instruction("free_registers", _free_registers),
    *portable.PORTABLE,
)
AVX512 = InstructionSet(
    *("avx512", "x86_64", "AVX512", 16, 32, "x86-64-v4"),
    mattr=("-prefer-256-bit",),  # left to its preference, LLVM splits many 512-bit stores in two
    extensions={
        "avx_vnni": _AVX_VNNI,
        "avx512_vnni": _extension("+avx512vnni", 0, "ecx", 11),
        "avx512_vbmi": _extension("+avx512vbmi", 0, "ecx", 1),
        "avx512_vbmi2": _extension("+avx512vbmi2", 0, "ecx", 6),
        "avx512_bf16": _extension("+avx512bf16", 1, "eax", 5),
        # A library would have to ask Linux for the tiles, and no exported kernel uses them.
        "amx_bf16": Extension(("+amx-tile", "+amx-bf16"), "0"),
        "amx_int8": Extension(("+amx-tile", "+amx-int8"), "0"),
    },
    probe=_supports(f"{_LEVEL_3} avx512f avx512vl avx512bw avx512dq avx512cd"),
    narrower=("avx2", "sse"),
    fleet=_FLEET,
    environment=_avx512_environment,
    instructions=(
        Instruction("dot_bytes", _vnni, ("avx512_vnni",), cycles=0.5),
        Instruction("dot_pairs", lambda lanes: _DOT_PAIRS, ("avx512_bf16",), cycles=0.5),
        Instruction("narrow", lambda lanes: _NARROW, ("avx512_bf16",)),
        Instruction("expand", lambda lanes: portable.expand(lanes, _EXPAND)),
        Instruction(
            "spread_bytes", functools.partial(_expanding, "spread_bytes", "vpexpandb", 64), ("avx512_vbmi2",)
        ),
        Instruction(
            "spread_pairs", functools.partial(_expanding, "spread_pairs", "vpexpandw", 32), ("avx512_vbmi2",)
        ),
        *_FROM_AVX2,
    ),
)
AVX2 = InstructionSet(
    *("avx2", "x86_64", "AVX2", 8, 16, "x86-64-v3"),
    extensions={"avx_vnni": _AVX_VNNI},
    probe=_supports(_LEVEL_3),
    narrower=("sse",),
    fleet=_FLEET,
    environment=_avx2_environment,
    instructions=(
        Instruction("dot_bytes", _vnni, ("avx_vnni",), cycles=0.5),
        Instruction("spread_widened", _widened),
        *_FROM_AVX2,
    ),
)
SSE = InstructionSet(
    *("sse", "x86_64", "", 4, 16, "x86-64"),
    environment=lambda features: {
        "ATEN_CPU_CAPABILITY": "default",
        "ONEDNN_MAX_CPU_ISA": "SSE41",
        "MKL_ENABLE_INSTRUCTIONS": "SSE4_2",
    },
    instructions=portable.PORTABLE,
)
SETS = [AVX512, AVX2, SSE]
