"""The ways in which a linear step multiplies a panel, and the weight's layout for each.

Weights are sliced as for SpMM (`../spmm/slices.py`), with a chunk for each piece of the output. Whatever the
form, a member's share of a step is four bytes: one float, two bfloat16 values or four int8 levels.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends.cpu import Cpu
from sparta_tune.masks import Mask

from ..spmm import block, slices
from ..spmm.int8 import sparse
from ..spmm.int8.quantisation import Dot, round_weights


class Kind(NamedTuple):
    form: str
    """A lane of "floats" is one channel, of "pairs" two in bfloat16 and of "quads" four in int8.
    In "bytes", a vector is one channel in int8, for four vectors of rows."""
    shared: bool
    """Whether a slice's members share their columns, as in blocks or a dense weight."""

    @property
    def precision(self) -> str | None:
        return {"floats": None, "pairs": "bfloat16"}.get(self.form, "int8")

    @property
    def run(self) -> int:
        """Consecutive channels in a lane."""
        return {"pairs": 2, "quads": 4}.get(self.form, 1)

    def members(self, vectors: int, registers: int) -> int:
        return (
            registers // 2 // vectors if self.shared else min(max(4, 8 // vectors), registers // 2 // vectors)
        )


KINDS = [
    Kind("floats", False),
    Kind("floats", True),
    Kind("pairs", True),
    Kind("quads", False),
    Kind("quads", True),
    Kind("bytes", False),
]


def cycles(kind: Kind, mask: Mask, vectors: int, device: Cpu) -> float:
    """For one panel. A core does two loads or two multiply-adds a cycle."""
    if (kind.form == "bytes" and vectors != 4) or (
        kind.form == "pairs" and "avx512_bf16" not in device.features
    ):
        return np.inf
    if kind.shared and not mask.nnz:
        return np.inf
    members = kind.members(vectors, device.registers) if kind.shared else 1
    padded = members * kind.run > 1 and mask.nnz and mask.sparsity
    steps = mask.nnz * (block.least_padding(mask, members, kind.run)[0] if padded else 1) / kind.run
    # A slow form of a lower precision is still offered: the search sets it against floats.
    each = min(Dot.of(device).cycles, 1.5) if kind.precision == "int8" else 0.5
    if kind.form == "bytes":
        return (steps / 4 + mask.shape[0]) * (4 * each + 2.2)
    return steps * (1.05 * vectors * each if kind.shared else 1.3 * max(vectors * each, (vectors + 1) / 2))


@dataclass(frozen=True)
class Product:
    """A linear step's weight, cut into pieces of `piece` outputs and tiles of `depth` inputs."""

    kind: Kind
    mask: Mask
    members: int
    sliced: slices.Slices
    tiles: int
    targets: np.ndarray
    """Twice each member's row in its piece, and 1 more where this is the row's first slice."""
    dead_lists: np.ndarray
    dead: np.ndarray

    @classmethod
    def of(cls, kind: Kind, mask: Mask, piece: int, depth: int, vectors: int, device: Cpu) -> "Product":
        height, members = vectors * device.lanes, kind.members(vectors, device.registers)
        bounds = np.append(np.arange(0, mask.shape[0], piece), mask.shape[0])
        config = {"members": members, "depth": depth, "run": kind.run, "shared": False}
        if kind.shared:
            alike = bool(mask.sparsity) and block.least_padding(mask, members, kind.run)[1]
            sliced = block.by_blocks(mask, bounds, config | {"alike": alike}, 1)
            step, within = np.divmod(sliced.slots, kind.run * members)
            slots = (step * members + within % members) * kind.run + within // members
            sliced = replace(sliced, slots=slots, offsets=sliced.offsets // kind.run * (height // 2))
        elif kind.form == "floats":
            sliced = slices.by_rows(mask, bounds, depth, members, height // 2)
        else:
            sliced = (sparse.by_quads if kind.form == "quads" else sparse.by_columns)(
                mask, bounds, config, height
            )
        tiles, unused = -(-mask.shape[1] // depth), int(np.diff(bounds).max()) + 1
        touches = slices.first_touches(sliced, tiles, unused)
        targets = 2 * sliced.targets + (touches["sources"] == unused)
        return cls(kind, mask, members, sliced, tiles, targets, touches["dead_lists"], touches["dead"])

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each array that `packed` gives."""
        # A padding member reads the bias and the scale of a spare row, one piece on.
        outs, is_int8 = (
            4 * (self.mask.shape[0] + int(self.sliced.bounds[1]) + 1),
            self.kind.precision == "int8",
        )
        steps = 4 * int(self.sliced.starts[-1]) * self.members
        return {
            "values": steps,
            "bias": outs,
            "scales": outs * is_int8,
            "totals": 4 * len(self.targets) * is_int8,
        }

    def packed(self, values: Tensor, bias: Tensor) -> dict[str, np.ndarray]:
        arrays = {"bias": bias.float().numpy()}
        if self.kind.precision == "int8":
            kept, arrays["scales"], _ = round_weights(values, self.mask.indptr)
        else:
            kept = (values.bfloat16().view(torch.int16) if self.kind.precision else values.float()).numpy()
        arrays["values"] = np.zeros(self.sliced.size, kept.dtype)
        arrays["values"][self.sliced.slots] = kept
        if self.kind.precision == "int8" and len(self.targets):
            steps = arrays["values"].reshape(-1, 4 * self.members)
            totals = np.add.reduceat(steps, self.sliced.starts[:-1], dtype=np.int32)
            arrays["totals"] = totals.reshape(-1, 4).sum(1, dtype=np.int32)
        return arrays
