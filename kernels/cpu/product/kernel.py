"""The micro-kernel: a register tile of sums, and the walk of a sliced weight that adds to it."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from sparta_tune.backends.cpu import InstructionSet

from ..tir.builder import (
    OPAQUE_IR,
    ROLLED_IR,
    Array,
    Expr,
    Function,
    T,
    block,
    broadcast,
    integer,
    lanes_of,
    let,
    loop,
    opaque,
    otherwise,
    registers,
    rolled,
    tirx,
    vector_type,
    when,
)
from ..tir.vectors import interleave, shuffle, unpack
from .forms import Form
from .kinds import Kind

_AHEAD = 512
"""How many words ahead the weight is prefetched."""


def product_ir(isa: InstructionSet, forms: Iterable[Form]) -> str:
    """LLVM IR for `workers(llvm=...)`."""
    hints = ["free_registers", *filter(isa.has, ("opaque_vector", "dot_squares"))]
    return ROLLED_IR + OPAQUE_IR + isa.ir(*hints, *(name for form in forms for name in form.instructions))


def dot(form: Form, sums: Expr, activations: Expr, weights: Expr, which: int = 0) -> Expr:
    """One step for one vector, by one of the form's instructions. Integer sums wrap around."""
    lanes = lanes_of(sums)
    a, b = (T.reinterpret(vector_type(form.dtype, lanes), words) for words in (activations, weights))
    if not form.instructions:
        return sums + a * b
    return T.call_extern(vector_type(form.sums, lanes), f"sparta_{form.instructions[which]}", sums, a, b)


class Sums:
    """`members` rows of `vectors` vectors, in registers."""

    def __init__(
        self,
        form: Form,
        lanes: int,
        members: int,
        vectors: int,
        start: Callable[[int, int], Expr] | None = None,
    ) -> None:
        self._form, self._lanes, self._members, self._vectors = form, lanes, members, vectors
        self._acc = registers(members * vectors * lanes, dtype=form.sums)
        for m, v in itertools.product(range(members), range(vectors)):
            first = start(m, v) if start else broadcast(tirx.const(0, form.sums), lanes)
            self._acc.store((m * vectors + v) * lanes, first)

    def add(
        self, member: int, activations: Expr | list[Expr], weights: Expr | list[Expr], which: int = 0
    ) -> None:
        """One operand is a vector for each of the member's sums, and the other one vector for them all."""
        own = [x if isinstance(x, list) else [x] * self._vectors for x in (activations, weights)]
        for v, (a, b) in enumerate(zip(*own, strict=True)):
            at = (member * self._vectors + v) * self._lanes
            self._acc.store(at, dot(self._form, self._acc.load(at, self._lanes), a, b, which))

    def pair_up(self) -> None:
        """To or from squares, which each have two members' sums for two rows. It is its own inverse."""
        for m, v in itertools.product(range(0, self._members, 2), range(self._vectors)):
            places = [(own * self._vectors + v) * self._lanes for own in (m, m + 1)]
            upper, lower = (let(self._acc.load(at, self._lanes)) for at in places)
            for at, half in zip(places, unpack(upper, lower, 8), strict=True):
                self._acc.store(at, half)

    def add_squares(self, activations: list[list[Expr]], weights: list[list[Expr]]) -> None:
        """Two steps at once. Each has its vectors of activations, and vectors with a word of each member."""
        pairs = [pair for a, b in zip(*weights, strict=True) for pair in unpack(a, b, 4)]
        kind = vector_type("int32", self._lanes)
        for v, (a, b) in enumerate(zip(*activations, strict=True)):
            for (half, rows), (m, pair) in itertools.product(enumerate(unpack(a, b, 4)), enumerate(pairs)):
                at = ((2 * m + half) * self._vectors + v) * self._lanes
                sums = self._acc.load(at, self._lanes)
                self._acc.store(at, T.call_extern(kind, "sparta_dot_squares", sums, pair, rows))

    def __getitem__(self, member: int) -> list[Expr]:
        firsts = range(member * self._vectors, (member + 1) * self._vectors)
        return [self._acc.load(v * self._lanes, self._lanes) for v in firsts]


def word(array: Array, index: Expr, lanes: int) -> Expr:
    """In every lane."""
    return let(broadcast(array[index].astype(array.dtype), lanes))


def words(isa: InstructionSet, array: Array, at: Expr, count: int) -> Iterator[Expr]:
    """So many `word`s that follow one another."""
    most = isa.lanes if isa.takes_a_lane else 1
    for first in range(0, count, most):
        if (size := min(most, count - first)) == 1:
            yield word(array, at + first, isa.lanes)
        else:
            vector = let(array.load(at + first, size))
            yield from (shuffle(vector, vector, [lane] * isa.lanes) for lane in range(size))


def across(isa: InstructionSet, activations: Expr, weights: list[Expr]) -> tuple[Any, Any]:
    """The operands of `Sums.add` where the activations are broadcast. Only the last may be one lane."""
    return (weights, activations) if isa.takes_a_lane else (activations, weights)


@dataclass(frozen=True)
class Sliced:
    """The arrays of a `Product`."""

    values: Array
    starts: Array
    targets: Array
    offsets: Expr
    """The address of 16-bit offsets that count 8 bytes, or if `wide`, of 32-bit ones that count words."""
    wide: bool = False
    mild_ends: Array | None = None

    def runs(self, number: Expr, first: Expr, end: Expr) -> list[tuple[Expr, Expr]]:
        """Of a slice's steps, those for each instruction that multiplies."""
        middle = [let(self.mild_ends[number], "middle")] if self.mild_ends else []
        return list(itertools.pairwise([first, *middle, end]))


@dataclass(frozen=True)
class Destination:
    """Rows of float32 sums, `pitch` apart. A row's first slice starts it from `bias`, and later ones add."""

    array: Array
    pitch: Expr
    bias: Array | None = None
    start: Callable[[Expr, int], Expr] | None = None
    """What a member's integer sums start from, by its number in all the slices, and their first row."""
    finish: Callable[[Expr, list[Expr]], list[Expr]] = lambda row, sums: sums
    """Makes floats of a row's sums."""

    def put(self, entry: Expr, found: list[tuple[Expr, Expr]]) -> None:
        """For one of a weight's `targets`: vectors of sums, each with its place in the row."""
        start, lanes = let((entry >> 1) * self.pitch, "start"), lanes_of(found[0][1])
        with when((entry & 1) == 1):
            added = let(broadcast(self.bias[entry >> 1] if self.bias else -0.0, lanes))
            for at, total in found:
                self.array.store(start + at, total + added)
        with otherwise((entry & 1) == 1):
            for at, total in found:
                self.array.store(start + at, total + self.array.load(start + at, lanes))


def multiply(
    isa: InstructionSet,
    kind: Kind,
    tile: tuple[int, int],
    weight: Sliced,
    slices: tuple[Expr, Expr],
    source: Array,
    to: Destination,
) -> None:
    """Add the products of a range of slices with `source`, in a `tile` of so many members and vectors."""
    (members, vectors), form, lanes = tile, kind.form, isa.lanes
    rows, loops = range(0, vectors * lanes, lanes), kind.format.loops(members)

    def columns(step: Expr) -> Iterator[list[Expr]]:
        """Each member's vectors, or those of all. Loads limit the loop, so offsets come several to a word."""
        count, bits = (1 if kind.format.shared else members) * form.joins, 32 if weight.wide else 16
        together, ones = min(count, 64 // bits), integer((1 << bits) - 1)
        offsets = Function.array(weight.offsets, f"uint{bits * together}", "offsets")
        for first in range(0, count, together):
            packed = opaque(offsets[step * (count // together) + first // together])
            starts = (32 // bits * opaque((packed >> bits * i) & ones) for i in range(together))
            if form.joins > 1:
                yield interleave([let(source.load(start, lanes)) for start in starts])[:vectors]
            else:
                yield from ([let(source.load(start + row, lanes)) for row in rows] for start in starts)

    def weights_of(at: Expr, count: int) -> Iterator[Expr]:
        """For the same reason, four members' words come in one load, and are spread by shuffles."""
        if kind.format.shared or form.joins > 1 or count % 4 or not isa.has("opaque_vector"):
            yield from words(isa, weight.values, at, count)
            return
        for first in range(0, count, 4):
            four = let(T.reinterpret("float32x4", weight.values.load(at + first, 4)))
            quads = tirx.Shuffle([four] * (lanes // 4), [T.int32(lane) for lane in range(lanes)])
            quads = let(T.call_extern(vector_type("float32", lanes), "sparta_opaque_vector", quads))
            yield from (shuffle(quads, quads, [i - i % 4 + m for i in range(lanes)]) for m in range(4))

    def in_squares(sums: Sums, first: Expr, end: Expr) -> Expr:
        """Takes the steps in pairs, and gives the first that is left."""
        sums.pair_up()
        with loop(pairs := let(T.truncdiv(end - first, 2), "pairs"), name="pair") as pair, rolled():
            steps = [let(first + 2 * pair + i, "step") for i in range(2)]
            weight.values.prefetch(steps[0] * members + _AHEAD, level=1)
            weights = [
                [let(weight.values.load(step * members + m, lanes)) for m in range(0, members, lanes)]
                for step in steps
            ]
            sums.add_squares([next(columns(step)) for step in steps], weights)
        sums.pair_up()
        return let(first + 2 * pairs, "first")

    with loop(*slices, "slice") as s, block(f"slice_{form.name}_{kind.format.name}_{vectors}"):
        T.evaluate(T.call_extern("void", "sparta_free_registers"))
        start = to.start
        sums = Sums(form, lanes, members, vectors, start and (lambda m, v: start(s * members + m, v * lanes)))
        own = s if len(loops) == 1 else s * (len(loops) + 2) + 1
        first = let(weight.starts[own], "first")
        value = let(first * members if len(loops) == 1 else weight.starts[own - 1], "value")
        for number, kept in enumerate(loops):
            end = let(weight.starts[own + number + 1], "end")
            if kind.has_squares(members, isa):
                first = in_squares(sums, first, end)
            for which, (begin, stop) in enumerate(weight.runs(s, first, end)):
                with loop(begin, stop, "step") as step, rolled():
                    at = let(step * members if len(loops) == 1 else value + (step - first) * len(kept))
                    if len(kept) >= 3:  # in a shorter step, one more load shows
                        weight.values.prefetch(at + _AHEAD, level=1)
                    for m, column, weights in zip(
                        kept, itertools.cycle(columns(step)), weights_of(at, len(kept))
                    ):
                        sums.add(m, column, weights, which)
            value, first = let(value + (end - first) * len(kept)), end
        for m in range(members):
            entry = let(weight.targets[s * members + m], "entry")
            to.put(entry, list(zip(rows, to.finish(let(entry >> 1), sums[m]), strict=True)))
