"""A kind of product is a form and a format. This says what each costs, and lays a weight out for it."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sparta_tune.backends.cpu import Cpu, InstructionSet
from sparta_tune.families import Config
from sparta_tune.masks import Mask

from ..batched import offsets_of, segments
from . import mild
from .blocks import least_padding
from .formats import ACROSS, BLOCKS, PATTERNS, SCATTERED, Format
from .forms import BYTES, FLOATS, MILD, PAIRS, QUADS, Form
from .int8 import round_weights
from .slices import Slices

_MOST_SPARSITY = 0.65
"""For patterns. Past it, few loads are shared."""
_MOST_ROWS_ACROSS = 32
_MOST_PAIRS = 0.7
"""For each kept weight. Where few weights have a neighbour, float32 does no more work."""


class Kind(NamedTuple):
    form: Form
    format: Format

    def __str__(self) -> str:
        return f"{self.form.name} in {self.format.name}"

    @property
    def code(self) -> str:
        """As configs name it."""
        return f"{KINDS.index(self):x}"

    @property
    def precision(self) -> str | None:
        return self.form.precision

    def members(self, vectors: int, device: Cpu) -> int:
        """The usual number of weight rows in a register tile."""
        if self.format is ACROSS:
            return device.lanes * device.registers // 8
        most = 1 << (device.registers // 2 // vectors).bit_length() - 1
        return most if self.format.pads else 4 if self.format.shared else min(max(4, 8 // vectors), most)

    def has_squares(self, members: int, isa: InstructionSet) -> bool:
        """Whether its loop multiplies two rows by two members in each instruction."""
        return self == Kind(QUADS, BLOCKS) and members % isa.lanes == 0 and isa.has("dot_squares")

    def instructions(self, members: int, isa: InstructionSet) -> tuple[str, ...]:
        return self.form.instructions + ("dot_squares",) * self.has_squares(members, isa)

    def suits(self, mask: Mask, vectors: int, device: Cpu) -> bool:
        """Whether it can run, and has any chance against the plainest kind."""
        if self.form.joins not in (1, vectors) or not device.isa.has(*self.form.instructions):
            return False
        if self.format is ACROSS:
            return mask.nnz > 0 and vectors * device.lanes <= _MOST_ROWS_ACROSS
        if self.format is PATTERNS:
            return (
                1 < vectors <= device.registers // 5 and 0 < mask.sparsity <= _MOST_SPARSITY and mask.nnz > 0
            )
        if self == Kind(PAIRS, SCATTERED):
            return self.steps(mask, 1) <= _MOST_PAIRS * mask.nnz
        return mask.nnz > 0 or not self.format.shared

    def steps(self, mask: Mask, members: int) -> float:
        """The words that all members multiply, before slices are padded to one length."""
        together, run = members if self.format.pads else 1, self.form.run
        padding = least_padding(mask, together, run)[0] if together * run > 1 and mask.nnz else 1
        return mask.nnz * padding / (run * self.form.joins)

    def sharing(self, mask: Mask, members: int) -> float:
        """The members that use each load of activations."""
        if self.format.pads or not self.format.shared:
            return members if self.format.shared else 1
        density = max(1e-9, 1 - mask.sparsity)
        return members * density / (1 - (1 - density) ** members)


KINDS = [
    Kind(FLOATS, SCATTERED),
    Kind(FLOATS, BLOCKS),
    Kind(PAIRS, BLOCKS),
    Kind(QUADS, SCATTERED),
    Kind(QUADS, BLOCKS),
    Kind(BYTES, SCATTERED),
    Kind(FLOATS, PATTERNS),
    Kind(PAIRS, SCATTERED),
    Kind(BYTES, BLOCKS),
    Kind(QUADS, ACROSS),
    Kind(MILD, BLOCKS),
    Kind(MILD, ACROSS),
]
"""Stored configs name them by position."""


def kinds_of(config: Config) -> list[Kind]:
    return [KINDS[int(code, 16)] for code in config["kinds"]]


def cycles(kind: Kind, mask: Mask, vectors: int, members: int, device: Cpu) -> float:
    """For one panel whose tiles are in L1. A core does two loads or two multiply-adds a cycle."""
    form, steps, sharing = kind.form, kind.steps(mask, members), kind.sharing(mask, members)
    # A slow instruction is still offered: the search sets it against floats.
    arithmetic = vectors * (min(device.isa[form.instructions[0]].cycles, 1.5) if form.instructions else 0.5)
    if form.joins > 1:
        return (steps + mask.shape[0]) * (arithmetic + 2.2 / sharing)
    if kind.format is ACROSS:  # Its panels are three quarters full, on average.
        return 0.75 * (steps * arithmetic + 4 * vectors * mask.shape[0])
    if kind.format.pads:
        return 1.05 * steps * max(arithmetic, (vectors / sharing + 1) / 2)
    return 1.3 * steps * max(arithmetic, (vectors / sharing + 1) / 2)


def tile_cycles(kind: Kind, mask: Mask, vectors: int, members: int, depth: int, device: Cpu) -> float:
    """What tiles of `depth` add: sums are read and written for each, and a deep one comes from L2."""
    (outs, ins), steps, sharing = mask.shape, kind.steps(mask, members), kind.sharing(mask, members)
    cells, line = outs * -(-ins // depth), 4 * device.lanes * vectors
    visits = cells * -math.expm1(-steps / (cells * sharing**0.5))
    missed = max(0.0, 1 - 0.8 * device.l1 * kind.form.run * kind.form.joins / (min(depth, ins) * line))
    ends = 10 * (len(kind.format.loops(members)) - 1) / members
    return visits * (4 + line / 24 + ends) + steps / sharing * missed * line / 96


@dataclass(frozen=True)
class Product:
    """A weight, cut into chunks at `sliced.bounds` and into tiles of inputs."""

    kind: Kind
    mask: Mask
    members: int
    sliced: Slices
    tiles: int
    targets: np.ndarray
    """Twice each member's row in its chunk, and 1 more where this is the row's first slice."""
    dead_lists: np.ndarray
    dead: np.ndarray
    """Each chunk's rows that no slice has."""

    @classmethod
    def of(
        cls, kind: Kind, members: int, mask: Mask, bounds: np.ndarray, depth: int, stride: int
    ) -> "Product":
        """`stride` is the offset from one lane's worth of channels to the next."""
        run, tiles = kind.form.run, -(-mask.shape[1] // depth)
        if run == 1:
            sliced = kind.format.cut(mask, bounds, depth, members, stride // kind.form.joins)
        else:
            edges, shape = segments(mask, run), (mask.shape[0], -(-mask.shape[1] // run))
            runs = Mask.from_csr(np.searchsorted(edges, mask.indptr), mask.indices[edges[:-1]] // run, shape)
            sliced = kind.format.cut(runs, bounds, depth // run, members, stride)
            slots = np.repeat(run * sliced.slots, np.diff(edges)) + mask.indices % run
            sliced = replace(sliced, slots=slots, size=run * sliced.size)
        if kind.form.joins > 1:
            sliced = _joined(sliced, kind.form.joins, members, kind.format.shared)
        return cls(kind, mask, members, sliced, tiles, *_first_touches(sliced, tiles, members))

    @property
    def sizes(self) -> dict[str, int]:
        """The bytes of each array that `pack` fills."""
        # A padding member reads the bias and the scale of a spare row, one chunk on.
        outs, form = 4 * (self.mask.shape[0] + int(np.diff(self.sliced.bounds).max()) + 1), self.kind.form
        is_int8, values = form.precision == "int8", 4 * self.sliced.size // (form.run * form.joins)
        return {
            "values": values,
            "bias": outs,
            "scales": outs * is_int8,
            "corrections": 4 * len(self.targets) * is_int8,
        } | {name: size * (form is MILD) for name, size in mild.sizes(self.sliced).items()}

    def pack(self, values: Tensor, arrays: dict[str, Tensor]) -> None:
        """Into zeroed bytes of those `sizes`. The bias is left to the caller."""
        if self.kind.precision == "int8":
            levels, scales, _ = round_weights(values, self.mask.indptr)
            values, arrays["scales"].view(torch.float32)[: len(scales)] = map(
                torch.from_numpy, (levels, scales)
            )
        else:
            values = values.bfloat16() if self.kind.precision else values.float()
        words = (
            arrays["values"].view(values.dtype).index_copy_(0, torch.from_numpy(self.sliced.slots), values)
        )
        if self.kind.precision == "int8" and len(self.targets):
            steps = words.numpy().reshape(-1, 4 * self.members)
            totals = np.add.reduceat(steps, self.sliced.starts[:-1], dtype=np.int32)
            arrays["corrections"].view(torch.int32).numpy()[:] = -totals.reshape(-1, 4).sum(1)
            if self.kind.form is MILD:
                mild.put_in_order(self.sliced, steps, {name: own.numpy() for name, own in arrays.items()})


def _joined(sliced: Slices, count: int, members: int, shared: bool) -> Slices:
    """With every `count` steps made one."""
    lengths = np.diff(sliced.starts)
    starts = offsets_of(-(-lengths // count))
    steps = np.arange(sliced.starts[-1]) + np.repeat(count * starts[:-1] - sliced.starts[:-1], lengths)
    moved = ((steps // count * count * members + steps % count)[:, None] + count * np.arange(members)).ravel()
    offsets = np.zeros(count * starts[-1] * (1 if shared else members), np.uint16)
    offsets[steps if shared else moved] = sliced.offsets
    size = count * int(starts[-1]) * members
    return replace(sliced, starts=starts, offsets=offsets, slots=moved[sliced.slots], size=size)


def _first_touches(sliced: Slices, tiles: int, members: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`Product`'s targets and dead rows, which save clearing the sums."""
    bounds, targets = sliced.bounds, sliced.targets
    left = np.repeat(bounds[:-1], np.diff(sliced.lists[::tiles]) * members)
    real = np.flatnonzero(targets < np.diff(bounds).max())
    rows = left[real] + targets[real]
    first = np.full(bounds[-1], len(targets))
    np.minimum.at(first, rows, real)
    flagged = 2 * targets + 1
    flagged[real[first[rows] < real]] -= 1
    dead = np.flatnonzero(first == len(targets))
    dead_lists = np.searchsorted(dead, bounds)
    return flagged, dead_lists, dead - np.repeat(bounds[:-1], np.diff(dead_lists))
