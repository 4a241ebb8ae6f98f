"""Distilling the dense model into a cut one: its answers, and its streams at the tokens that matter."""

import functools
import random
import time
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from sparta_tune.backends.cpu import release_freed_memory
from sparta_tune.pruning.adam import MaskedAdam
from sparta_tune.pruning.structure.answers import Answers, Batch
from sparta_tune.pruning.structure.cut import Cut
from sparta_tune.pruning.structure.streams import Streams
from sparta_tune.pruning.structure.sublayers import Sublayer

_LEARNING_RATE, _USUAL_WIDTH = 0.0025, 768
"""As for `MaskedAdam`. All of a row's steps add up in its output, so a narrower model takes longer ones."""
_WARM_UP_STEPS, _TIDY_STEPS = 40, 10
_STREAMS = 10.0
"""Their weight in the loss, beside the answers'."""
_USES = 3
"""The dense model costs as much as a step, so each of its lessons is used this often."""
_KEPT_BYTES = 128 << 20


class _Lesson(NamedTuple):
    batch: Batch
    answers: list[Tensor]
    streams: dict[Sublayer, Tensor]

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in (*self.answers, *self.streams.values()))


class Training:
    def __init__(self, dense: Cut, answers: Answers, streams: Streams, batches: Iterator[Batch]) -> None:
        self._dense, self._answers, self._streams, self._batches = dense, answers, streams, batches
        summed = [sublayer for sublayer in dense.sublayers if sublayer in streams.summed]
        self._watched = [sublayer for sublayer in summed if sublayer.size == 1] or summed
        self._lessons, self._chance = deque[_Lesson](), random.Random(0)
        width = max(len(dense.parts[sublayer.reader].weight) for sublayer in dense.sublayers)
        self._rate = _LEARNING_RATE * min(4, (_USUAL_WIDTH / width) ** 1.5)

    def train(self, cut: Cut, seconds: float, most_steps: int, share: float = 1.0) -> int:
        """In place, from `share` of the usual rate to none as the time or steps end. Gives the steps."""
        parts, start = cut.parts.values(), time.monotonic()
        keep = {part.weight: part.keep for part in parts if part.keep is not None}
        parameters = [tensor.requires_grad_() for part in parts for tensor in part.tensors]
        optimizer, step = MaskedAdam(parameters, keep, share * self._rate), 0
        while seconds > 0 and (left := 1 - max((time.monotonic() - start) / seconds, step / most_steps)) > 0:
            lesson, step = self._lesson(is_new=step % _USES == 0), step + 1
            with torch.enable_grad(), cut.applied():
                with self._streams.watching(self._watched, functools.partial(self._pull, lesson)):
                    loss = self._answers.loss(self._answers.of(lesson.batch), lesson.answers)
                if loss.isfinite():
                    optimizer.step(loss, min(1, step / _WARM_UP_STEPS) * min(1, 1.5 * left))
            if step % _TIDY_STEPS == 0:
                release_freed_memory()
        for parameter in parameters:
            parameter.requires_grad_(False)
        return step

    def _lesson(self, is_new: bool) -> _Lesson:
        if self._lessons and not is_new:
            return self._chance.choice(self._lessons)
        batch, streams = next(self._batches), {}

        def remember(sublayer: Sublayer, x: Tensor, stream: Tensor) -> None:
            streams[sublayer] = stream.to(self._dense.dtype or stream.dtype, copy=True)

        with torch.no_grad(), self._dense.applied(), self._streams.watching(self._watched, remember):
            self._lessons.append(lesson := _Lesson(batch, self._answers.of(batch), streams))
        while len(self._lessons) > 64 or sum(kept.nbytes for kept in self._lessons) > _KEPT_BYTES:
            self._lessons.popleft()
        return lesson

    def _pull(self, lesson: _Lesson, sublayer: Sublayer, x: Tensor, stream: Tensor) -> None:
        """Adds the gradient of the stream's squared error. Each token counts by the gradient that it has."""
        target = lesson.streams.get(sublayer)
        if target is None or target.shape != stream.shape or not stream.requires_grad:
            return
        miss, sizes = stream.detach() - target, _norms(target).square()

        def with_pull(gradient: Tensor) -> Tensor:
            shares = _norms(gradient)
            shares /= shares.sum(list(range(1, shares.ndim)), keepdim=True).clamp(min=1e-30)
            weights = shares / sizes.clamp(min=1e-12) * (2 * _STREAMS / len(self._watched) / len(shares))
            return gradient.addcmul(miss, weights.to(gradient))

        stream.register_hook(with_pull)


def _norms(x: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(x, dim=-1, keepdim=True)
    return norms.float()
