"""Instructions that only some CPUs of one vector width have, under torch's names for them."""

import torch

from sparta_tune.backends.cpu.isa import instruction_sets
from sparta_tune.torch_internals import request_amx

_MARK = b"needs "


def host_features() -> frozenset[str]:
    """What this process may execute. Linux kills one that uses AMX before it has asked to."""
    facts = torch.cpu.get_capabilities()
    found = {name for isa in instruction_sets().values() for name in isa.extensions if facts.get(name)}
    amx = {name for name in found if name.startswith("amx_")}
    return frozenset(found - amx if amx and not request_amx() else found)


def marked(code: bytes, features: frozenset[str]) -> bytes:
    """An object file under a line that names its features, if any, so that they travel with it."""
    return _MARK + " ".join(sorted(features)).encode() + b"\n" + code if features else code


def unmarked(binary: bytes) -> tuple[bytes, frozenset[str]]:
    if not binary.startswith(_MARK):
        return binary, frozenset()
    line, _, code = binary.removeprefix(_MARK).partition(b"\n")
    return code, frozenset(line.decode().split())
