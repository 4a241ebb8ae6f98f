"""The micro-kernel turned round, for a few rows: a lane is a member, and each row's word is broadcast.

So no row is padded to a whole vector. A slice's sums are transposed back once all its rows are done.
"""

from collections.abc import Callable

from sparta_tune.backends.cpu import InstructionSet

from ..tir.builder import Array, Expr, Function, T, ceildiv, let, loop, registers, rolled, when
from ..tir.vectors import transpose
from .forms import Form
from .kernel import Sliced, Sums, across, words

_LINE = 16
"""Words."""
_AHEAD = 512


def multiply(
    isa: InstructionSet,
    form: Form,
    tile: tuple[int, int],
    weight: Sliced,
    slices: tuple[Expr, Expr],
    source: Array,
    rows: Expr,
    put: Callable[[Expr, Expr, Expr], None],
) -> None:
    """`tile` is the members and the most `rows`. `put` takes a member, a row, and the sums from that on."""
    (members, height), lanes, most = tile, isa.lanes, 6 if isa[form.instructions[0]].cycles <= 1 else 4
    offsets, staged = (
        Function.array(weight.offsets, "uint16", "offsets"),
        registers(height * members, "staged", form.sums),
    )
    groups = let(ceildiv(rows, most), "groups")

    def add_step(sums: Sums, step: Expr, later: Expr, top: Expr, count: int, which: int) -> None:
        at, column = let(step * members), let(2 * offsets[step].astype("int64") + top, "column")
        for line in range(0, members, _LINE):
            weight.values.prefetch(at + line + _AHEAD, level=1)
        if count > 2:  # The time that several rows take brings the next slice from memory.
            weight.values.prefetch(later + step * _LINE)
        vectors = [let(weight.values.load(at + left, lanes)) for left in range(0, members, lanes)]
        for row, activations in enumerate(words(isa, source, column, count)):
            sums.add(row, *across(isa, activations, vectors), which)

    def add_products(runs: list[tuple[Expr, Expr]], later: Expr, top: Expr, count: int) -> None:
        T.evaluate(T.call_extern("void", "sparta_free_registers"))
        sums = Sums(form, lanes, count, members // lanes)
        for which, (first, end) in enumerate(runs):
            with loop(first, end, "step") as step, rolled():
                add_step(sums, step, later, top, count, which)
        for at, vector in enumerate(vector for row in range(count) for vector in sums[row]):
            staged.store(top * members + at * lanes, vector)

    with loop(*slices, "slice") as s:
        first, end = let(weight.starts[s], "first"), let(weight.starts[s + 1], "end")
        with loop(groups, name="group") as group:
            top, bottom = (let(T.truncdiv(rows * edge, groups)) for edge in (group, group + 1))
            later = let(end * members + _AHEAD + (group * (end - first) - first) * _LINE, "later")
            for count in range(1, most + 1):
                with when(bottom - top == count):
                    add_products(weight.runs(s, first, end), later, top, count)
        with loop(ceildiv(rows, lanes), name="vector") as v, loop(members // lanes, name="square") as square:
            corner = let(v * (lanes * members) + square * lanes, "corner")
            turned = transpose([staged.load(corner + row * members, lanes) for row in range(lanes)])
            for m, sums in enumerate(turned):
                put(s * members + square * lanes + m, v * lanes, sums)
