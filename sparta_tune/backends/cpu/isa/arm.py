"""64-bit ARM."""

from sparta_tune.backends.cpu.isa.base import InstructionSet
from sparta_tune.backends.cpu.isa.portable import PORTABLE

NEON = InstructionSet("neon", "aarch64", "", 4, 32, "generic", instructions=PORTABLE)
SETS = [NEON]
