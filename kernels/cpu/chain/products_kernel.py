"""The instructions that round a piece to a product's form, and that multiply it."""

import functools
import operator
from collections.abc import Callable
from dataclasses import replace

from ..product import across_kernel, kernel
from ..product.formats import ACROSS
from ..product.forms import BYTES, MILD, QUADS, Form
from ..product.int8_kernel import Ends, Rounding, round_row, to_floats
from ..product.kinds import Kind
from ..tir import pieces
from ..tir.builder import Expr, Function, T, broadcast, ceildiv, let, loop, vector_type, when
from ..tir.vectors import separate, shuffle, transpose
from .instructions_kernel import Instruction, Panel


class _Levels:
    """Gives each row of a piece its scale and zero point, and then rounds it a channel at a time."""

    def __init__(self, panel: Panel, now: Instruction, count: Expr, form: Form) -> None:
        self._panel, (self._source, self._factors) = panel, now.arrays("source scales")
        (scales,), (zero_points,) = now.arrays("other"), now.arrays("other", "int32")
        ends = {row: Ends(panel.lanes) for row in range(0, panel.height, panel.lanes)}
        with loop(count, name="channel") as c:
            for row, own in ends.items():
                own.widen(self._load(c, row))
        self._roundings = {row: Rounding.between(own.each(), panel.isa, form) for row, own in ends.items()}
        for row, rounding in self._roundings.items():
            scales.store(row, rounding.scale)
            zero_points.store(panel.height + row, rounding.zero_point)

    def _load(self, channel: Expr, row: int) -> Expr:
        lanes, height = self._panel.lanes, self._panel.height
        return self._source.load(channel * height + row, lanes) * broadcast(self._factors[channel], lanes)

    def joined(self, places: list[tuple[Expr, int]]) -> Expr:
        """Four vectors, each of a channel and from a row, as the bytes of each lane."""
        lanes, parts = self._panel.lanes, []
        for i, (channel, row) in enumerate(places):
            levels = (
                self._roundings[row].levels(self._load(channel, row)).astype(vector_type("uint32", lanes))
            )
            parts.append((levels & broadcast(T.uint32(255), lanes)) << broadcast(T.uint32(8 * i), lanes))
        return let(functools.reduce(operator.or_, parts))


def _quads(panel: Panel, now: Instruction, form: Form) -> None:
    (target,), count = now.arrays("target", "uint32"), now["count"]
    levels = _Levels(panel, now, count, form)
    with loop(ceildiv(count, 4), name="quad") as q:
        for row in range(0, panel.height, panel.lanes):
            target.store(q * panel.height + row, levels.joined([(4 * q + c, row) for c in range(4)]))


def _bytes(panel: Panel, now: Instruction) -> None:
    """In the order from which `interleave` gives the vectors of rows back."""
    (target,), count, height = now.arrays("target", "uint8"), now["count"], panel.height
    levels = _Levels(panel, now, count, BYTES)
    order = [start + 4 * row + v for start in range(0, height, 16) for v in range(4) for row in range(4)]
    with loop(count, name="channel") as c:
        joined = levels.joined([(c, row) for row in range(0, height, panel.lanes)])
        octets = let(T.reinterpret(vector_type("uint8", height), joined))
        target.store(c * height, shuffle(octets, octets, order))


def _pairs(panel: Panel, now: Instruction) -> None:
    (source,), (target,), count = now.arrays("source"), now.arrays("target", "uint16"), now["count"]
    lanes, height = panel.lanes, panel.height
    with loop(ceildiv(count, 2), name="pair") as p, panel.each_vector() as row:
        both = [
            source.load(channel * height + row, lanes) for channel in (2 * p, T.min(2 * p + 1, count - 1))
        ]
        words = let(T.reinterpret(vector_type("uint16", 2 * lanes), pieces.narrow(*both)))
        target.store(
            2 * (p * height + row), shuffle(words, words, [i // 2 + i % 2 * lanes for i in range(2 * lanes)])
        )


def _load_rounded(panel: Panel, now: Instruction, form: Form) -> None:
    """A piece of an input that is read only in int8. Rounding its rows first leaves a quarter to transpose.

    They wait at `source`, a vector's worth at a time. Spare rows and channels hold anything.
    """
    lanes, height, count, width = panel.lanes, panel.height, now["count"], now["width"]
    x, (scales, factors) = (
        Function.array(panel.tensors[now["number"]], panel.dtype),
        now.arrays("other scales"),
    )
    target, staged, zero_points = now.arrays("target source other", "int32")
    quads, pitch = let(ceildiv(count, 4), "quads"), let((ceildiv(count, 64) | 1) * 16, "pitch")
    with panel.each_vector() as top:
        scales.store(top, broadcast(0.0, lanes))  # so that spare rows are not denormal, which is slow
        with loop(T.min(panel.rows - top, lanes), name="row") as i:
            own = Function.array(now.scratch + now["source"] + 4 * i * pitch, "uint8")
            start = let((panel.top + top + i) * width + now["first"], "start")
            rounding = round_row(panel.isa, form, x, start, count, width, factors, own)
            scales[top + i], zero_points[height + top + i] = rounding.scale, rounding.zero_point
        with loop(ceildiv(quads, lanes), name="square") as q:
            square = transpose([staged.load(i * pitch + q * lanes, lanes) for i in range(lanes)])
            for j, vector in enumerate(square):
                target.store((q * lanes + j) * height + top, vector)
    if form.joins > 1:
        with loop(quads, name="quad") as q:
            places = [q * height + row for row in range(0, height, lanes)]
            for at, column in zip(
                places, separate([let(target.load(at, lanes)) for at in places]), strict=True
            ):
                target.store(at, column)


ROUNDINGS: dict[str, Callable[[Panel, Instruction], None]] = {"pairs": _pairs, "bytes": _bytes}
ROUNDINGS |= {form.name: functools.partial(_quads, form=form) for form in (QUADS, MILD)}
LOADS = {f"load_{form.name}": functools.partial(_load_rounded, form=form) for form in (QUADS, BYTES, MILD)}


def multiply(panel: Panel, now: Instruction, kind: Kind, members: int) -> None:
    """The slices from `first` to `end`, times the tile at `source`, added to their rows of `target`."""
    lanes, height = panel.lanes, panel.height
    source, values = now.arrays("source values", kind.form.dtype)
    starts, targets, corrections, zero_points = now.arrays("starts targets corrections other", "int32")
    target, bias, scales, row_scales = now.arrays("target bias scales other")

    weight = kernel.Sliced(values, starts, targets, let(now.indices + now["offsets"]))
    if kind.form is MILD:
        mild_ends, lifts = now.arrays("mild_ends lifts", "int32")
        weight = replace(weight, offsets=let(now.packed + now["moved_offsets"]), mild_ends=mild_ends)

    def start(member: Expr, row: Expr) -> Expr:
        correction = zero_points.load(height + row, lanes) * kernel.word(corrections, member, lanes)
        return correction + kernel.word(lifts, member, lanes) if kind.form is MILD else correction

    def finish(channel: Expr, sums: list[Expr]) -> list[Expr]:
        scale = kernel.word(scales, channel, lanes)
        return [to_floats(own, scale, row_scales.load(v * lanes, lanes)) for v, own in enumerate(sums)]

    to, slices = kernel.Destination(target, height, bias), (now["first"], now["end"])
    if kind.format is ACROSS:

        def put(member: Expr, row: Expr, sums: Expr) -> None:
            entry = let(targets[member], "entry")
            exact, scale = sums + start(member, row), kernel.word(scales, entry >> 1, lanes)
            to.put(entry, [(row, to_floats(exact, scale, row_scales.load(row, lanes)))])

        across_kernel.multiply(
            panel.isa, kind.form, (members, height), weight, slices, source, panel.rows, put
        )
        return
    to = replace(to, start=start, finish=finish) if kind.form.sums == "int32" else to
    for vectors in range(1, panel.vectors + 1):
        with when(panel.used == vectors):
            kernel.multiply(panel.isa, kind, (members, vectors), weight, slices, source, to)
