"""Tracing a fused model's usual kinds of call ahead, so that no request waits for a trace."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.graph.capture import Capture
from sparta_tune.graph.gradients import saving_nothing
from sparta_tune.graph.search import Roots
from sparta_tune.graph.trace import Call
from sparta_tune.model.judging.accuracy import relative_error
from sparta_tune.model.samples.sample import Sample, copies_in
from sparta_tune.torch_internals import leaves, map_tensors

_ROUNDING = 1e-4
_SIMPLE = (Tensor, bool, int, float, str, type(None))


class Preparation:
    """The `Tuning` of a model's captures. It notes the calls that they trace, to derive others from."""

    def __init__(self, sample: Sample, roots: Roots) -> None:
        self._sample, self._roots = sample, roots
        self._examples: dict[Capture, list[Any]] = {}
        self._is_varying = False

    def ignores_grad_mode(self, capture: Capture, call: Call) -> bool:
        _, args, kwargs = call
        if not self._is_varying and all(isinstance(leaf, _SIMPLE) for leaf in leaves((args, kwargs))):
            self._examples.setdefault(capture, []).append(_cloned((args, kwargs)))
        if capture.module.training or not capture.is_for_inference:
            return False
        try:
            without, learning = (self._outputs(call, learning) for learning in (False, True))
        except Exception:  # it runs in one mode only
            return False
        return (relative_error(learning, without) or 0.0) <= _ROUNDING

    def failed(self, capture: Capture, why: str) -> None:
        if not self._is_varying:
            self._roots.descend(capture, why)

    def prepare(self, capture: Capture) -> None:
        """Each example with a batch of one and of several, with and without gradients.

        Each runs twice, since a first call may leave a table behind that changes the next one's path.
        """
        self._is_varying = True
        modes = [False, True] if capture.is_for_inference and not capture.module.training else [False]
        for example in self._examples.get(capture, ()):
            for arguments in batch_sizes(capture.module, example):
                capture.attempts = 0
                with contextlib.suppress(Exception):  # the model takes no such call
                    if arguments is not example:
                        args, kwargs = _cloned(arguments)
                        self._outputs((capture.__wrapped__, args, kwargs), False)
                    for learning in modes:
                        with self._isolated(learning):
                            for args, kwargs in (_cloned(arguments), _cloned(arguments)):
                                capture(*args, **kwargs)

    def _outputs(self, call: Call, learning: bool) -> list[Tensor]:
        forward, args, kwargs = call
        with self._isolated(learning, args, kwargs), saving_nothing():
            return copies_in(forward(*args, **kwargs))

    @contextlib.contextmanager
    def _isolated(self, learning: bool, *arguments: Any) -> Iterator[None]:
        with self._sample.isolated(*arguments), torch.set_grad_enabled(learning):
            yield


def _cloned(arguments: Any) -> Any:
    """A tensor that is passed twice stays one tensor."""
    return map_tensors(
        functools.cache(lambda t: t.detach().clone().requires_grad_(t.requires_grad)), arguments
    )


def batch_axis(module: nn.Module) -> int:
    return int(any(getattr(part, "batch_first", True) is False for part in module.modules()))


def batch_sizes(module: nn.Module, arguments: Any, fewest: int = 1) -> Iterator[Any]:
    """Dynamo traces a size of one apart from all others. The batch is an axis of the first tensor."""
    yield arguments
    axis = batch_axis(module)
    sizes = [t.shape[axis] for t in leaves(arguments) if isinstance(t, Tensor) and t.dim() > axis]
    if sizes and (size := sizes[0]):

        @functools.cache
        def resized(t: Tensor) -> Tensor:
            if t.dim() <= axis or t.shape[axis] != size:
                return t
            return t.narrow(axis, 0, fewest) if size > 1 else torch.cat([t, t], axis)

        yield map_tensors(resized, arguments)
