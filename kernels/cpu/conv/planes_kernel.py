"""Moving a band of an image into padded planes, and sums back into an image, in both memory formats."""

from collections.abc import Callable
from dataclasses import dataclass

from ..tir.builder import Array, Expr, T, broadcast, ceildiv, let, loop, registers, tirx, when
from ..tir.vectors import shuffle, transpose

_CHANNELS_AHEAD = 4


def masked_ir(lanes: int) -> str:
    """LLVM IR for loads and stores of the lanes `i` with `0 <= first + i < limit`. Others touch no memory."""
    floats, integers, flags = (f"<{lanes} x {kind}>" for kind in ("float", "i32", "i1"))
    inside = f"""
      %first.0 = insertelement {integers} poison, i32 %first, i32 0
      %limit.0 = insertelement {integers} poison, i32 %limit, i32 0
      %firsts = shufflevector {integers} %first.0, {integers} poison, {integers} zeroinitializer
      %limits = shufflevector {integers} %limit.0, {integers} poison, {integers} zeroinitializer
      %at = add {integers} %firsts, <{", ".join(f"i32 {lane}" for lane in range(lanes))}>
      %inside = icmp ult {integers} %at, %limits"""
    return f"""
    define {floats} @sparta_load(ptr %from, i32 %first, i32 %limit) alwaysinline {{{inside}
      %found = call {floats} @llvm.masked.load.v{lanes}f32.p0(
        ptr align 4 %from, {flags} %inside, {floats} zeroinitializer)
      ret {floats} %found
    }}
    define void @sparta_store(ptr %to, {floats} %value, i32 %first, i32 %limit) alwaysinline {{{inside}
      call void @llvm.masked.store.v{lanes}f32.p0({floats} %value, ptr align 4 %to, {flags} %inside)
      ret void
    }}"""


def masked_load(array: Array, index: Expr, lanes: int, first: Expr, limit: Expr) -> Expr:
    ends = (T.Cast("int32", end) for end in (first, limit))
    return let(T.call_extern(f"float32x{lanes}", "sparta_load", array.address(index), *ends))


def masked_store(array: Array, index: Expr, value: Expr, count: Expr) -> None:
    ends = T.int32(0), T.Cast("int32", count)
    T.evaluate(T.call_extern("void", "sparta_store", array.address(index), value, *ends))


def strided_load(
    array: Array, row: Expr, across: Expr, width: Expr, lanes: int, stride: int, ahead: Expr
) -> Expr:
    """Pixels `stride` apart from column `across` of the row at `row`, with zeros for those outside it."""
    found = None
    for part in sorted({lane * stride // lanes for lane in range(lanes)}):
        first = across + part * lanes
        array.prefetch(row + first + ahead)
        loaded = masked_load(array, row + first, lanes, first, width)
        own = [lane * stride - part * lanes for lane in range(lanes)]
        picks = [lanes + at if 0 <= at < lanes else lane for lane, at in enumerate(own)]
        found = shuffle(loaded if found is None else found, loaded, picks)
    return found


@dataclass(frozen=True)
class Region:
    """Part of one image in `array`: the pixels from `(top, left)` on, for `count` of its channels."""

    array: Array
    start: Expr
    """The first of those channels, at the image's first pixel."""
    height: Expr
    width: Expr
    channels: Expr
    top: Expr
    left: Expr
    count: Expr


@dataclass(frozen=True)
class Planes:
    """A plane for each channel, `step` apart. Each has `size` positions, in rows of `pitch`."""

    array: Array
    step: Expr
    pitch: Expr
    size: Expr


Finish = Callable[[Expr, Callable[[Array], Expr]], Expr]
"""What is written for a vector of outputs. Its second argument reads that place of a like image."""


def _as_it_is(value: Expr, read: Callable[[Array], Expr]) -> Expr:
    return value


def stage_planar(lanes: int, image: Region, planes: Planes, stride_h: Expr, stride_w: int) -> None:
    """Fills whole vectors, so it may write up to one past a plane's `size`. Padding becomes zeros."""
    area, rows = let(image.height * image.width, "area"), let(ceildiv(planes.size, planes.pitch), "rows")
    with loop(image.count, name="channel") as c, loop(rows, name="row") as r:
        down = let(image.top + r * stride_h, "down")
        limit = let(T.Select(T.And(down >= 0, down < image.height), image.width, T.int64(0)), "limit")
        source = let(image.start + c * area + down * image.width, "source")
        with loop(ceildiv(T.min(planes.pitch, planes.size - r * planes.pitch), lanes), name="vector") as v:
            across = let(image.left + v * lanes * stride_w, "across")
            found = strided_load(image.array, source, across, limit, lanes, stride_w, _CHANNELS_AHEAD * area)
            planes.array.store(c * planes.step + r * planes.pitch + v * lanes, found)


def stage_interleaved(lanes: int, image: Region, planes: Planes, stride_h: Expr, stride_w: int) -> None:
    """The same from channels-last, by transposing squares of pixels and channels."""

    def locate(row: Expr, column: Expr) -> tuple[Expr, Expr]:
        return image.top + row * stride_h, image.left + column * stride_w

    with loop(ceildiv(planes.size, lanes), name="vector") as v:
        starts, counts = _pixels(lanes, image, planes, v, locate)
        with loop(ceildiv(image.count, lanes), name="square") as q:
            first = let(q * lanes)
            square = [
                masked_load(image.array, starts[i] + first, lanes, first, counts[i]) for i in range(lanes)
            ]
            for i in range(lanes):
                image.array.prefetch(starts[i] + first + lanes * stride_w * image.channels)
            for j, vector in enumerate(transpose(square)):
                with when(first + j < image.count):
                    planes.array.store((first + j) * planes.step + v * lanes, vector)


def unstage_planar(
    lanes: int,
    image: Region,
    planes: Planes,
    columns: Expr,
    bias: Array,
    limit: Expr,
    finish: Finish = _as_it_is,
) -> None:
    """Writes the first `columns` of each row of the planes, plus `bias[:limit]`: all of it, or none."""
    area, rows = let(image.height * image.width, "area"), let(ceildiv(planes.size, planes.pitch), "rows")
    with loop(image.count, name="channel") as c:
        added = let(broadcast(T.if_then_else(c < limit, bias[c], T.float32(0)), lanes), "added")
        with loop(rows, name="row") as r, loop(ceildiv(columns, lanes), name="vector") as v:
            target = let(image.start + c * area + (image.top + r) * image.width + image.left + v * lanes)
            image.array.prefetch(target + _CHANNELS_AHEAD * area)
            value = planes.array.load(c * planes.step + r * planes.pitch + v * lanes, lanes) + added
            count = let(columns - v * lanes, "count")
            value = finish(value, _reader(target, lanes, count, _CHANNELS_AHEAD * area))
            masked_store(image.array, target, value, count)


def unstage_interleaved(
    lanes: int,
    image: Region,
    planes: Planes,
    columns: Expr,
    bias: Array,
    limit: Expr,
    finish: Finish = _as_it_is,
) -> None:
    """The same to channels-last. It reads whole squares, so up to `lanes` planes past the last."""

    def locate(row: Expr, column: Expr) -> tuple[Expr, Expr]:
        return image.top + row, T.Select(column < columns, image.left + column, T.int64(-1))

    with loop(ceildiv(planes.size, lanes), name="vector") as v:
        starts, counts = _pixels(lanes, image, planes, v, locate)
        with loop(ceildiv(image.count, lanes), name="square") as q:
            first = let(q * lanes)
            added = masked_load(bias, first, lanes, first, limit)
            square = [planes.array.load((first + j) * planes.step + v * lanes, lanes) for j in range(lanes)]
            for i, vector in enumerate(transpose(square)):
                image.array.prefetch(starts[i] + first + lanes * image.channels)
                target, count = let(starts[i] + first, "target"), let(T.max(counts[i] - first, 0), "count")
                value = finish(vector + added, _reader(target, lanes, count, lanes * image.channels))
                masked_store(image.array, target, value, count)


def _reader(index: Expr, lanes: int, count: Expr, ahead: Expr) -> Callable[[Array], Expr]:
    def read(array: Array) -> Expr:
        array.prefetch(index + ahead)
        return masked_load(array, index, lanes, T.int64(0), count)

    return read


def _pixels(
    lanes: int, image: Region, planes: Planes, vector: Expr, locate: Callable[[Expr, Expr], tuple[Expr, Expr]]
) -> tuple[Array, Array]:
    """For each position in a vector of the planes: its pixel's start, and its channels, or 0 if outside."""
    starts, counts = registers(lanes, "starts", "int64"), registers(lanes, "counts", "int64")
    with loop(lanes, name="lane") as i:
        position = let(vector * lanes + i, "position")
        row = let(T.truncdiv(position.astype("uint32"), planes.pitch.astype("uint32")).astype("int64"))
        down, across = (let(at) for at in locate(row, position - row * planes.pitch))
        inside = tirx.all(
            position < planes.size, down >= 0, down < image.height, across >= 0, across < image.width
        )
        # A masked access to an unmapped page is slow, so a pixel that is outside points at the first.
        starts[i] = image.start + T.Select(inside, (down * image.width + across) * image.channels, T.int64(0))
        counts[i] = T.Select(inside, image.count, T.int64(0))
    return starts, counts
