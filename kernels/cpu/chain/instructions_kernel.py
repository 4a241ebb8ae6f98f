"""The instructions of `program.py` that work on floats. A lane is a row, so none looks across lanes."""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from sparta_tune.backends.cpu import InstructionSet

from ..tir.activations import ACTIVATIONS
from ..tir.builder import Array, Expr, Function, T, broadcast, ceildiv, integer, let, loop, registers, when
from ..tir.simd import hold
from ..tir.transposes import from_panel, to_panel
from .program import FIELDS


@dataclass(frozen=True)
class Panel:
    """`rows` rows from `top`, in `used` of each channel's `vectors`. Spare lanes are never stored."""

    isa: InstructionSet
    vectors: int
    dtype: str
    tensors: Array
    top: Expr
    rows: Expr
    used: Expr

    @property
    def lanes(self) -> int:
        return self.isa.lanes

    @property
    def height(self) -> int:
        return self.lanes * self.vectors

    @contextmanager
    def each_vector(self) -> Iterator[Expr]:
        with loop(self.used if self.vectors > 1 else 1, name="vector") as vector:
            yield let(vector * self.lanes)


@dataclass(frozen=True)
class Instruction:
    code: Array
    at: Expr
    scratch: Expr
    indices: Expr
    packed: Expr

    def __getitem__(self, name: str) -> Expr:
        return let(self.code[self.at + FIELDS.index(name)], name)

    def arrays(self, names: str, dtype: str = "float32") -> list[Array]:
        bases = dict.fromkeys(("target", "source", "other"), self.scratch)
        bases |= dict.fromkeys(("starts", "targets", "offsets"), self.indices)
        return [
            Function.array(bases.get(name, self.packed) + self[name], dtype, name) for name in names.split()
        ]


def _load(panel: Panel, now: Instruction) -> None:
    x, width = Function.array(panel.tensors[now["number"]], panel.dtype, "x"), now["width"]
    corner, (target,) = let(panel.top * width + now["first"]), now.arrays("target")
    to_panel(panel.lanes, x, corner, width, panel.rows, now["count"], target, panel.height, panel.used)


def _store(panel: Panel, now: Instruction) -> None:
    """`bias` is the number of a tensor that is added, if it is not 0."""
    y, width = Function.array(panel.tensors[now["number"]], panel.dtype, "y"), now["width"]
    corner, (source,) = let(panel.top * width + now["first"]), now.arrays("source")
    address = let(T.Select(now["bias"] > 0, panel.tensors[now["bias"]], integer(0)), "address")
    bias, first = Function.array(address, panel.dtype, "bias"), now["first"]

    def added(channel: Expr, lanes: int) -> Expr:
        return T.if_then_else(address != 0, bias.load(first + channel, lanes), broadcast(-0.0, lanes))

    from_panel(panel.lanes, source, panel.height, y, corner, width, panel.rows, now["count"], added)


def _fill(panel: Panel, now: Instruction) -> None:
    """The listed channels are their bias."""
    (target, bias), (channels,) = now.arrays("target bias"), now.arrays("targets", "int32")
    with loop(now["first"], now["end"]) as i:
        channel = let(channels[i], "channel")
        for row in range(0, panel.height, panel.lanes):
            target.store(channel * panel.height + row, broadcast(bias[channel], panel.lanes))


def _pointwise(
    panel: Panel, now: Instruction, function: Callable[..., Expr], operands: str = "source"
) -> None:
    target, *sources = now.arrays(f"target {operands}")
    count = now["count"]

    def emit(at: Expr) -> None:
        target.store(at, function(*(hold(source.load(at, panel.lanes)) for source in sources)))

    with when(panel.used == panel.vectors), loop(count * panel.vectors, name="vector") as vector:
        emit(vector * panel.lanes)
    if panel.vectors > 1:
        with when(panel.used < panel.vectors), loop(count, name="channel") as c, panel.each_vector() as row:
            emit(c * panel.height + row)


def _affine(panel: Panel, now: Instruction, before: Callable[[Expr, Expr], Expr] = lambda x, row: x) -> None:
    target, source, scales, bias = now.arrays("target source scales bias")
    with loop(now["count"], name="channel") as c:
        scale, added = (let(broadcast(vector[c], panel.lanes)) for vector in (scales, bias))
        with panel.each_vector() as row:
            at = c * panel.height + row
            target.store(at, before(source.load(at, panel.lanes), row) * scale + added)


def _rotate(panel: Panel, now: Instruction) -> None:
    """`first` and `end` are the places in the scratch of the cosines and sines, and `number` is the sign."""
    (target, source, other), lanes = now.arrays("target source other"), panel.lanes
    cos, sin = (Function.array(now.scratch + now[name], "float32") for name in ("first", "end"))
    sign = let(_spread(now["number"], lanes))
    with loop(now["count"], name="channel") as c, panel.each_vector() as row:
        at = c * panel.height + row
        turned = other.load(at, lanes) * sign * sin.load(at, lanes)
        target.store(at, source.load(at, lanes) * cos.load(at, lanes) + turned)


def _total(panel: Panel, count: Expr, term: Callable[[Expr], Expr]) -> Expr:
    """In four running sums, which hides the latency and keeps the rounding error down."""
    lanes, whole = panel.lanes, let(T.truncdiv(count, 4))
    sums = registers(4 * lanes, "sums")
    for k in range(4):
        sums.store(k * lanes, broadcast(0.0, lanes))
    with loop(whole) as i:
        for k in range(4):
            sums.store(k * lanes, sums.load(k * lanes, lanes) + term(4 * i + k))
    with loop(4 * whole, count) as i:
        sums.store(0, sums.load(0, lanes) + term(i))
    a, b, c, d = (sums.load(k * lanes, lanes) for k in range(4))
    return hold((a + b) + (c + d))


def _spread(count: Expr, lanes: int) -> Expr:
    return broadcast(count.astype("float32"), lanes)


def _moments(panel: Panel, now: Instruction) -> None:
    """A piece's mean, or zero unless `number` is set, and its sum of squares about that.

    Means are of distances from the first value, so that of equal values is exact. A small epsilon would
    magnify its rounding error.
    """
    (target, source), count, lanes = now.arrays("target source"), now["count"], panel.lanes
    centred = let(count * now["number"])
    with panel.each_vector() as row:
        first = hold(T.if_then_else(centred > 0, source.load(row, lanes), broadcast(0.0, lanes)))
        total = _total(panel, centred, lambda c: source.load(c * panel.height + row, lanes) - first)
        mean = hold(first + total / _spread(count, lanes))

        def square(c: Expr) -> Expr:
            distance = let(source.load(c * panel.height + row, lanes) - mean)
            return distance * distance

        target.store(row, mean)
        target.store(panel.height + row, _total(panel, count, square))


def _normalise(panel: Panel, now: Instruction) -> None:
    """`other` has the moments of each `piece` of the `width` channels, and `number` the bits of epsilon."""
    (moments,), width, piece, lanes = now.arrays("other"), now["width"], now["piece"], panel.lanes
    eps = broadcast(T.reinterpret("float32", now["number"].astype("int32")), lanes)
    pieces, found = let(ceildiv(width, piece)), registers(2 * panel.height, "found")
    with panel.each_vector() as row:

        def weighted(p: Expr, value: Expr) -> Expr:
            return value * _spread(T.min(piece, width - p * piece), lanes)

        def own(p: Expr, which: int) -> Expr:
            return moments.load((2 * p + which) * panel.height + row, lanes)

        first = hold(own(0, 0))
        total = _total(panel, pieces, lambda p: weighted(p, own(p, 0) - first))
        mean = hold(first + total / _spread(width, lanes))
        squares = _total(
            panel, pieces, lambda p: own(p, 1) + weighted(p, (own(p, 0) - mean) * (own(p, 0) - mean))
        )
        found.store(row, mean)
        found.store(panel.height + row, broadcast(1.0, lanes) / T.sqrt(squares / _spread(width, lanes) + eps))
    _affine(panel, now, lambda x, row: (x - found.load(row, lanes)) * found.load(panel.height + row, lanes))


INSTRUCTIONS: dict[str, Callable[[Panel, Instruction], None]] = {
    "load": _load,
    "store": _store,
    "fill": _fill,
    "add": functools.partial(_pointwise, function=lambda a, b: a + b, operands="source other"),
    "mul": functools.partial(_pointwise, function=lambda a, b: a * b, operands="source other"),
    "affine": _affine,
    "rotate": _rotate,
    "moments": _moments,
    "normalise": _normalise,
    **{name: functools.partial(_pointwise, function=function) for name, function in ACTIVATIONS.items()},
}
