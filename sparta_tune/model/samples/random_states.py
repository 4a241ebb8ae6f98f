"""Giving back the random numbers that a run has drawn."""

import contextlib
import random
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch

_LISTENING_SECONDS = 0.05


class RandomStates:
    """Those of Python, NumPy and torch, which all threads share.

    To rewind them would hand another thread the same numbers twice. Where one is drawing, no sequence could
    be reproduced anyway, so they are left as they are.
    """

    def __init__(self) -> None:
        self._others_draw: bool | None = None

    @contextlib.contextmanager
    def kept(self, gpus: Sequence[int]) -> Iterator[None]:
        before = _read(gpus)
        try:
            yield
        finally:
            if not _are_equal(before, after := _read(gpus)):
                if self._others_draw is None and threading.active_count() > 1:
                    time.sleep(_LISTENING_SECONDS)
                    self._others_draw = not _are_equal(after, _read(gpus))
                if not self._others_draw:
                    _write(gpus, *before)


def _read(gpus: Sequence[int]) -> list[Any]:
    on_gpus = map(torch.cuda.get_rng_state, gpus)
    return [random.getstate(), np.random.get_state(), torch.get_rng_state(), *on_gpus]


def _write(gpus: Sequence[int], python: Any, numpy: Any, cpu: Any, *on_gpus: Any) -> None:
    random.setstate(python)
    np.random.set_state(numpy)
    torch.set_rng_state(cpu)
    for gpu, state in zip(gpus, on_gpus, strict=True):
        torch.cuda.set_rng_state(state, gpu)


def _are_equal(one: list[Any], other: list[Any]) -> bool:
    same_numpy = all(map(np.array_equal, one[1], other[1]))
    return one[0] == other[0] and same_numpy and all(map(torch.equal, one[2:], other[2:]))
