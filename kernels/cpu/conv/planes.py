"""How a convolution's output is cut into bands, and where each weight finds its input in one.

A band is a rectangle of one image's output. Its input, with the border that the window needs, is copied
once into a plane for each channel, in rows of `pitch`. The band's outputs are numbered along the same
rows, so each weight multiplies one contiguous run of a plane, at an offset that is known in advance. The
few outputs that fall in the border are computed and dropped. With a stride, there is a plane for each
phase: the pixels that are a whole number of strides from a corner.
"""

from dataclasses import dataclass

import numpy as np

from sparta_tune.ops import Problem
from sparta_tune.ops.conv import Axis, Window

from ..batched import round_up

_LINE = 16


@dataclass(frozen=True)
class Bands:
    rows: int
    columns: int
    pitch: int
    plane: int
    """Floats from one plane to the next, as `sums` is from one output channel's sums to the next."""
    sums: int
    corners: np.ndarray
    """Each phase's first input pixel, for the first output."""
    phases: np.ndarray
    """Each tap's phase, and in `shifts` its offset in that phase's plane."""
    shifts: np.ndarray
    count: int
    """In one image of the tuned size, as is `vectors`, the number that each weight multiplies."""
    vectors: int

    @property
    def halo(self) -> int:
        return int(self.shifts.max())


def is_pointwise(window: Window) -> bool:
    """Whether pixels do not mix or move, so that an image may be taken as one long row."""
    return all((axis.taps, axis.stride, axis.padding) == (1, 1, 0) for axis in window.axes)


def cut(problem: Problem, positions: int, lanes: int, height: int) -> Bands:
    """Bands of up to about `positions` outputs, for register tiles of `height`."""
    window = Window.of(problem)
    tall, wide = window.down.outputs(problem["height"]), window.across.outputs(problem["width"])
    if is_pointwise(window):
        tall, wide = 1, tall * wide
    (downs, row_phase, row_shift), (acrosses, column_phase, column_shift) = map(_phases, window.axes)
    border = int(column_shift.max())
    # With a border above and below, flat bands would copy each input many times over.
    widest = max(height, positions // (1 + int(row_shift.max())) // height * height)
    columns = wide if wide <= widest else round_up(_even(wide, widest), height) - border % lanes
    pitch = columns + border
    rows = _even(tall, max(1, (positions + border) // pitch))
    shifts = (row_shift[:, None] * pitch + column_shift).ravel()
    size = round_up((rows - 1) * pitch + columns, height)
    sizes = [
        (min(rows, tall - top) - 1) * pitch + np.minimum(columns, wide - np.arange(0, wide, columns))
        for top in range(0, tall, rows)
    ]
    return Bands(
        rows,
        columns,
        pitch,
        plane=_spread(size + int(shifts.max()), height),
        sums=_spread(size, height),
        corners=np.array([(down, across) for down in downs for across in acrosses], dtype=np.int64),
        phases=(row_phase[:, None] * len(acrosses) + column_phase).ravel(),
        shifts=shifts,
        count=np.size(sizes),
        vectors=int((-(-np.array(sizes) // lanes)).sum()),
    )


def _phases(axis: Axis) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The phases' corners, and each tap's phase and its distance from that corner in strides."""
    shift, remainder = np.divmod(np.arange(axis.taps) * axis.dilation, axis.stride)
    corners, phase = np.unique(remainder, return_inverse=True)
    return corners - axis.padding, phase, shift


def _even(size: int, most: int) -> int:
    """The length of the fewest equal parts that are at most `most`."""
    return -(-size // -(-size // most))


def _spread(floats: int, height: int) -> int:
    """An odd number of cache lines, so that the same place in each plane falls in another cache set."""
    return floats if floats == height else (-(-floats // _LINE) | 1) * _LINE
