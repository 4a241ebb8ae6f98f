"""Multiplying slices of a weight (see `slices.py`) by a panel of activations, in registers."""

from collections.abc import Callable
from dataclasses import dataclass

from ..tir.builder import (
    Arguments,
    Array,
    Expr,
    Function,
    T,
    block,
    broadcast,
    integer,
    let,
    loop,
    registers,
    rolled,
    when,
)


@dataclass(frozen=True)
class Tile:
    """The register tile: `members` weight rows by `vectors` vectors of activations."""

    lanes: int
    vectors: int
    members: int
    run: int = 1
    """Consecutive columns per index."""

    @property
    def height(self) -> int:
        return self.lanes * self.vectors

    @property
    def widths(self) -> list[int]:
        """The numbers of vectors for which there is code: a last, short panel takes a narrower one."""
        return sorted({1, (self.vectors + 1) // 2, self.vectors})

    def vectors_read(self, height: Expr) -> Expr:
        """By the code that serves a panel of this height."""
        vectors = integer(self.vectors)
        for fewer in reversed(self.widths[:-1]):
            vectors = T.Select(height <= fewer * self.lanes, integer(fewer), vectors)
        return let(vectors, "vectors")


@dataclass(frozen=True)
class Weight:
    """The arrays of a sliced weight. An offset counts `unit` floats."""

    values: Array
    bounds: Array
    lists: Array
    starts: Array
    targets: Array
    offsets: Array
    sources: Array
    dead_lists: Array
    dead: Array
    unit: int

    @classmethod
    def of(cls, given: Arguments, unit: int, values: Array | None = None) -> "Weight":
        values = values or Function.array(given.values, "float32")
        names = "bounds lists starts targets offsets sources dead_lists dead"
        return cls(values, **dict(zip(names.split(), given.arrays(names), strict=True)), unit=unit)

    def each_dead_row(self, chunk: Expr, emit: Callable[[Expr], None]) -> None:
        with loop(let(self.dead_lists[chunk]), let(self.dead_lists[chunk + 1])) as i:
            emit(let(self.dead[i]))


@dataclass(frozen=True)
class Slice:
    """What the loop over one slice works with. It adds to `acc`, which is `members` rows of `width`."""

    tile: Tile
    width: int
    index: Expr
    weight: Weight
    panel: Array
    acc: Array

    def multiply(
        self,
        name: str,
        steps: Expr,
        members: list[int],
        column: Callable[..., Expr],
        value: Callable[..., Expr],
    ) -> str:
        """At each step, member `i` adds `values[value(step, c, i)]` times the panel at `column(step, i)`."""
        name, weight = f"{name}_{self.width}", self.weight
        with (
            loop(steps, name="step") as step,
            rolled(),
            loop(self.tile.run, name="column") as c,
            loop(len(members), name="member") as i,
            loop(self.width, name="row") as r,
            T.sblock(name),
        ):
            step, c, i, r = T.axis.remap("RRSS", [step, c, i, r])
            member = integer(members[0])
            for position in range(1, len(members)):
                member = T.Select(i == position, integer(members[position]), member)
            at = member * self.width + r
            with T.init():  # it carries on from the sums so far
                T.evaluate(0)
            activation = self.panel[weight.offsets[column(step, i)] * weight.unit + c * self.tile.height + r]
            self.acc[at] = self.acc[at] + weight.values[value(step, c, i)] * activation
        return name

    def steps(self) -> tuple[Expr, Expr]:
        """The first step, and how many there are."""
        first = let(self.weight.starts[self.index], "first")
        return first, let(self.weight.starts[self.index + 1] - first, "steps")


Multiply = Callable[[Slice], list[str]]
"""Emits one slice's loops, and returns the names of their blocks."""


def apart(part: Slice) -> list[str]:
    """For members that each have their own columns."""
    (first, steps), members = part.steps(), part.tile.members

    def entry(step: Expr, member: Expr) -> Expr:
        return (first + step) * members + member

    return [part.multiply("multiply", steps, list(range(members)), entry, lambda s, _, i: entry(s, i))]


def together(part: Slice, name: str = "multiply") -> list[str]:
    """For members that share their columns."""
    (first, steps), members, run = part.steps(), part.tile.members, part.tile.run

    def value(step: Expr, column: Expr, member: Expr) -> Expr:
        return ((first + step) * run + column) * members + member

    return [part.multiply(name, steps, list(range(members)), lambda step, _: first + step, value)]


def accumulate(
    tile: Tile,
    weight: Weight,
    own: Expr,
    panel: Array,
    height: Expr,
    sums: Array,
    pitch: Expr,
    multiply: Multiply,
) -> list[str]:
    """Add the products of the slices in list `own` to the sums, whose rows are `pitch` apart."""
    blocks: list[str] = []
    begin, end = let(weight.lists[own]), let(weight.lists[own + 1])

    def places(width: int, rows: Array, s: Expr) -> list[tuple[int, Expr]]:
        """Each vector of slice `s`: where it is in the registers, and among the sums."""
        starts = [let(rows[s * tile.members + member] * pitch) for member in range(tile.members)]
        return [(m * width + r, at + r) for m, at in enumerate(starts) for r in range(0, width, tile.lanes)]

    for fewer, vectors in zip([0, *tile.widths], tile.widths, strict=False):
        width = vectors * tile.lanes
        fits = T.And(height > fewer * tile.lanes, height <= width)
        with when(fits), loop(begin, end, "slice") as s, block(f"slice_{width}"):
            acc = registers(tile.members * width, dtype=sums.dtype)
            for here, there in places(width, weight.sources, s):
                acc.store(here, sums.load(there, tile.lanes))
            blocks += multiply(Slice(tile, width, s, weight, panel, acc))
            for here, there in places(width, weight.targets, s):
                sums.store(there, acc.load(here, tile.lanes))
    return blocks


def clear(tile: Tile, array: Array, start: Expr) -> None:
    """One tile's height of zeros."""
    for r in range(0, tile.height, tile.lanes):
        array.store(start + r, broadcast(0, tile.lanes))
