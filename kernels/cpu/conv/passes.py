"""Running a chain of convolutions (`chain.py`) as calls of its kernel, with the images between them planned.

Those images take turns in two places of the calling thread's scratch, so no call allocates them. A batch goes
through all the passes a few images at a time, which keeps them in the cache.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sparta_tune.backends.cpu import Launch, Scratch
from sparta_tune.backends.cpu.formula import least, threads_for, turns
from sparta_tune.families import Empty
from sparta_tune.ops.conv import Window
from sparta_tune.ops.conv_chain import Stages

from ..batched import whole_pages
from ..signature import Call
from . import direct


class Pass(NamedTuple):
    """A call of the kernel."""

    call: Call
    window: Window
    is_flat: bool
    stage: int
    channels: int
    clamp: tuple[float, float]


class Run:
    def __init__(self, chain: Stages, passes: list[Pass], worker_bytes: int, images: int) -> None:
        self._chain, self._passes, self._worker_bytes, self._images = chain, passes, worker_bytes, images
        self._ins, self._outs = chain.stages[0].ins, chain.stages[-1].outs
        self._sizes = functools.lru_cache(maxsize=16)(functools.partial(_sizes, passes))

    def __call__(
        self,
        empty: Empty,
        packed: Sequence[Tensor],
        x: Tensor,
        residual: Tensor | None,
        launch: Callable[[Launch], None] = Launch.run,
    ) -> Tensor:
        if x.dtype is not torch.float32:
            return self(empty, packed, x.float(), None if residual is None else residual.float(), launch).to(
                x.dtype
            )
        rows, _, height, width = x.shape
        sizes, image, between = self._sizes(height, width)
        is_last = self._chain.last_out and not self._chain.stages[-1].pool
        y: Tensor = empty(
            (rows, *image, self._outs) if is_last else (rows, self._outs, *image),
            dtype=x.dtype,
            device=x.device,
        )
        threads, most = threads_for(x), least(rows, self._images)
        size, last = self._worker_bytes * threads + 2 * between * most, len(sizes) - 1
        places = [Scratch(size, self._worker_bytes * threads + turn * between * most) for turn in range(2)]
        for first in turns(rows, most):
            source: Tensor | Scratch = x[first]
            for index, (step, own) in enumerate(zip(self._passes, sizes, strict=True)):
                target = y[first] if index == last else places[index % 2]
                launch(
                    step.call.launch(
                        x=source,
                        y=target,
                        residual=residual[first] if index == last and residual is not None else 0,
                        values=packed[2 * step.stage],
                        bias=packed[2 * step.stage + 1],
                        floor=step.clamp[0],
                        ceiling=step.clamp[1],
                        scratch=Scratch(size),
                        rows=least(most, rows - first),
                        threads=threads,
                        **dict(zip(("height", "width", "out_height", "out_width"), own, strict=True)),
                    )
                )
                source = target
        if is_last:
            return y.permute(0, 3, 1, 2)
        return y.contiguous(memory_format=torch.channels_last) if self._chain.last_out else y


def _sizes(passes: list[Pass], height: int, width: int) -> tuple[list[tuple[int, ...]], tuple[int, int], int]:
    """Each pass's sizes in and out, the output's size, and the bytes of the largest image between."""
    sizes: list[tuple[int, ...]] = []
    needs = []
    for step in passes:
        image = step.window.down.outputs(height), step.window.across.outputs(width)
        direct.require_small(height, width)
        sizes.append((1, height * width) * 2 if step.is_flat else (height, width, *image))
        height, width = image
        needs.append(step.channels * height * width)
    return sizes, (height, width), 4 * whole_pages(max(needs[:-1], default=0))
