"""What `export` says of its files."""

from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple


class Tensors(NamedTuple):
    name: str
    dtype: str
    shape: list[int | str]


@dataclass(frozen=True)
class Written:
    """The part that the folder's manifest and README hold too."""

    inputs: list[Tensors]
    outputs: list[Tensors]
    targets: list[str]
    """The instructions that the library's kernels need. Each operator takes the best that runs."""
    regions: dict[str, bool]
    """By name: whether `tuned.onnx` runs it on a kernel."""
    errors: dict[str, float]
    """Of each file, and of the tuned model under "torch", against the model with no kernels."""
    notes: list[str]


@dataclass(frozen=True)
class ExportReport(Written):
    folder: Path
    sizes: dict[str, int]
    """The bytes of each file."""

    def __str__(self) -> str:
        lines = [f"Exported to {self.folder}"]
        for verb, tensors in ("takes", self.inputs), ("gives", self.outputs):
            lines += [
                f"  {verb} {name}: {dtype} [{', '.join(map(str, shape))}]" for name, dtype, shape in tensors
            ]
        for name, size in self.sizes.items():
            if name.endswith((".onnx", ".data", ".so")):
                error = f", error {self.errors[name]:.1e}" if name in self.errors else ""
                lines.append(f"  {name}: {size / 1e6:.1f} MB{error}")
        lines.append(f"In torch its error is {self.errors['torch']:.1e}.")
        count, sets = sum(self.regions.values()), ", ".join(self.targets)
        lines.append(
            f"{count} of {len(self.regions)} regions run on kernels" + f", for {sets}" * bool(sets) + "."
        )
        if left := [name for name, is_fused in self.regions.items() if not is_fused]:
            lines.append(f"These are faster in standard operators: {', '.join(left)}.")
        return "\n".join([*lines, *self.notes])
