"""The instruction sets. Each module here that has `SETS` adds some, and nothing else names one."""

import functools
import importlib
import pkgutil
from dataclasses import replace

from sparta_tune.backends.cpu.isa.base import Instruction, InstructionSet

__all__ = ["Instruction", "InstructionSet", "instruction_sets", "named", "parse"]


@functools.cache
def instruction_sets() -> dict[str, InstructionSet]:
    modules = [importlib.import_module(f"{__name__}.{one.name}") for one in pkgutil.iter_modules(__path__)]
    return {isa.name: isa for module in modules for isa in getattr(module, "SETS", ())}


def parse(text: str) -> InstructionSet:
    """The inverse of `str`."""
    name, lanes, *features = text.split()
    return replace(instruction_sets()[name], lanes=int(lanes)).having(frozenset(features))


def named(target: str) -> InstructionSet:
    """The inverse of `InstructionSet.target`."""
    name, *features = str(target).strip().lower().split("+")
    if not (isa := instruction_sets().get(name)):
        raise ValueError(f"{target!r} is no instruction set: expected one of {', '.join(instruction_sets())}")
    if unknown := sorted(set(features) - isa.extensions.keys()):
        known = ", ".join(f"+{feature}" for feature in isa.extensions) or "none"
        raise ValueError(f"{name} has no feature {unknown[0]!r}; it has {known}")
    return isa.having(frozenset(features))
