"""What kernels ask of an instruction set.

An instruction is a small function in LLVM IR, named `sparta_` and then its name. `n` is the number of lanes,
and a word is 32 bits: one float, two bfloat16 values or four bytes.

| Name | Arguments | Gives |
| --- | --- | --- |
| `dot_bytes` | `n` int32 sums, `n` words of activations, `n` of weights | Each sum plus its four products |
| `dot_mild_bytes` | The same | The same, where each two weights add up to within 128 of zero |
| `dot_wild_bytes` | The same | The same for any weights, but with 128 taken from each activation |
| `dot_squares` | 4 int32 sums, and two rows of 8 bytes twice | Each sum plus one pair of rows' product |
| `dot_pairs` | `n` float sums, and `n` words of bfloat16 twice | Each sum plus its two products |
| `narrow` | `n` floats twice | All of them in bfloat16, in order |
| `expand` | `n` floats, and an i16 of bits | The first floats, in order, in the lanes whose bit is set |
| `spread_bytes`, `spread_pairs` | An address, and an i64 of bits | The same for `n` words of such values |
| `spread_widened` | The same | The same for `n` bfloat16 values, as the bits of floats |
| `opaque_vector` | `n` floats | The same, with LLVM none the wiser as to where they came from |
| `free_registers` | | Makes LLVM give up what it keeps in vector registers |

Those that `portable.py` has may be left out. Without one of the others, kernels that need it are not offered.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Self


@dataclass(frozen=True)
class Instruction:
    name: str
    ir: Callable[[int], str]
    """Its definition for so many lanes."""
    needs: tuple[str, ...] = ()
    """Features, under the names that torch gives them."""
    cycles: float = 1.0
    """For one vector."""
    least_byte: int = 0
    """For a product of bytes: activations run from this to 254 more. Weights run from -127 to 127."""


class Extension(NamedTuple):
    attributes: tuple[str, ...]
    """LLVM's."""
    probe: str
    """A condition in C, by which an exported library learns whether the processor has it."""


@dataclass(frozen=True)
class InstructionSet:
    name: str
    machine: str
    """As `platform.machine` says it."""
    level: str
    """As `torch.backends.cpu.get_cpu_capability` says it, or "" for the machine's other levels."""
    lanes: int
    """float32 values in a vector register."""
    registers: int
    mcpu: str
    """A level rather than a model, so that a binary serves every CPU with these instructions."""
    mattr: tuple[str, ...] = ()
    extensions: Mapping[str, Extension] = field(default_factory=dict, hash=False)
    """The features that only some of its CPUs have."""
    takes_a_lane: bool = False
    """Whether a product broadcasts one lane of a register for nothing, where a load costs an instruction."""
    probe: str = "1"
    """As for an extension."""
    narrower: tuple[str, ...] = ()
    """The other sets that its CPUs run, the best first."""
    fleet: tuple[str, ...] = ()
    """The targets that a model which was tuned with it is shipped with by default."""
    environment: Callable[[frozenset[str]], dict[str, str]] = field(
        default=lambda features: {}, repr=False, compare=False
    )
    """The variables that narrow torch and its libraries to it, with these features."""
    instructions: tuple[Instruction, ...] = field(default=(), repr=False, compare=False)
    """Of those with one name, the first that the CPU has the features for is used."""

    features: frozenset[str] = field(default=frozenset(), compare=False)
    """Those that may be used."""

    def having(self, features: frozenset[str]) -> Self:
        return replace(self, features=features)

    def using(self, *names: str) -> Self:
        """With the features of these instructions alone, so that a kernel runs wherever it can."""
        return self.having(frozenset(feature for name in names for feature in self[name].needs))

    def has(self, *names: str) -> bool:
        return all(name in self._usable for name in names)

    def __getitem__(self, name: str) -> Instruction:
        return self._usable[name]

    @functools.cached_property
    def _usable(self) -> dict[str, Instruction]:
        return {one.name: one for one in reversed(self.instructions) if self.features.issuperset(one.needs)}

    def ir(self, *names: str) -> str:
        """For `workers(llvm=...)`."""
        return "\n".join(["", *(self[name].ir(self.lanes) for name in dict.fromkeys(names))])

    def __str__(self) -> str:
        return " ".join([self.name, str(self.lanes), *sorted(self.features)])

    @property
    def target(self) -> str:
        """As users name it."""
        return "+".join([self.name, *sorted(self.features)])

    def llvm(self, features: frozenset[str] = frozenset()) -> dict[str, Any]:
        attributes = sorted(
            {attribute for name in features for attribute in self.extensions[name].attributes}
        )
        return {
            "mtriple": f"{self.machine}-linux-gnu",
            "mcpu": self.mcpu,
            "mattr": [*self.mattr, *attributes],
        }
