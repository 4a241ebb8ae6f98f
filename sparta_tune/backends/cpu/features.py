"""Instructions that only some CPUs of one vector width have, under torch's names for them."""

from collections.abc import Iterable

import torch

from sparta_tune.torch_internals import request_amx

_LLVM = {
    "avx_vnni": ("+avxvnni",),
    "avx512_vnni": ("+avx512vnni",),
    "avx512_vbmi": ("+avx512vbmi",),
    "avx512_vbmi2": ("+avx512vbmi2",),
    "avx512_bf16": ("+avx512bf16",),
    "amx_bf16": ("+amx-tile", "+amx-bf16"),
    "amx_int8": ("+amx-tile", "+amx-int8"),
}
WITH_AVX512 = frozenset(_LLVM)
WITH_AVX2 = frozenset({"avx_vnni"})
_MARK = b"needs "


def host_features() -> frozenset[str]:
    """What this process may execute. Linux kills one that uses AMX before it has asked to."""
    facts = torch.cpu.get_capabilities()
    found = {name for name in _LLVM if facts.get(name)}
    amx = {name for name in found if name.startswith("amx_")}
    return frozenset(found - amx if amx and not request_amx() else found)


def llvm_attributes(features: Iterable[str]) -> list[str]:
    return sorted({attribute for name in features for attribute in _LLVM[name]})


def marked(code: bytes, features: frozenset[str]) -> bytes:
    """An object file under a line that names its features, if any, so that they travel with it."""
    return _MARK + " ".join(sorted(features)).encode() + b"\n" + code if features else code


def unmarked(binary: bytes) -> tuple[bytes, frozenset[str]]:
    if not binary.startswith(_MARK):
        return binary, frozenset()
    line, _, code = binary.removeprefix(_MARK).partition(b"\n")
    return code, frozenset(line.decode().split())
