"""How far a model's outputs are from its teacher's, on batches whose teacher's outputs are kept."""

import contextlib
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.model.samples.sample import Sample, tensors_in
from sparta_tune.pruning.batches import run
from sparta_tune.pruning.padding import Padding

Loss = Callable[[Any, Any], Tensor]

_KEPT_BYTES = 2**30
_ONE_IN, _MOST_HELD_OUT = 10, 4


@dataclass
class Batch:
    inputs: Any
    name: str
    expected: Any = None
    """The teacher's output, if there was room for it. For the default loss, it holds NaN at padding."""


class Batches:
    """A few batches that only judge the weights, and the others without end."""

    def __init__(self, batches: Iterable[Any]) -> None:
        self._source, self._rest = batches, iter(batches)
        first = [_batch(*pair) for pair in enumerate(itertools.islice(self._rest, _ONE_IN * _MOST_HELD_OUT))]
        if not first:
            raise ValueError("batches is empty; an iterator gives its own only once")
        self._count = max(len(first) // _ONE_IN, min(1, len(first) - 1))
        self.judges = first[: self._count] or first
        self._first = first[self._count :]
        self.are_kept = isinstance(batches, Sequence | Iterator)
        """Otherwise they come from something like a `DataLoader`, which is asked again."""

    def __iter__(self) -> Iterator[Batch]:
        kept, order = [], random.Random(0)
        later = itertools.starmap(_batch, enumerate(self._rest, self._count + len(self._first)))
        for batch in itertools.chain(self._first, later):
            kept += [batch] * self.are_kept
            yield batch
        while True:
            order.shuffle(kept)
            again = itertools.starmap(_batch, itertools.islice(enumerate(self._source), self._count, None))
            is_empty = True
            for batch in kept or again:
                is_empty = False
                yield batch
            if is_empty:  # it could be read only once after all
                kept = self._first


def _batch(index: int, inputs: Any) -> Batch:
    return Batch(inputs, f"batch {index}")


class Distillation:
    def __init__(self, teacher: nn.Module, loss: Loss | None, keeps: bool) -> None:
        self._teacher, self._loss = teacher, loss
        self._room = _KEPT_BYTES * keeps

    def loss(self, model: nn.Module, batch: Batch) -> Tensor:
        expected, output = self._expected(batch), _call(model, batch)
        if self._loss:
            return self._loss(output, expected)
        found = _compared(output)
        ours, theirs = ({key: tuple(t.shape) for key, t in each.items()} for each in (found, expected))
        if not ours or ours != theirs:
            raise ValueError(
                f"the model and the teacher must give floating outputs of the same shapes, but on "
                f"{batch.name} they give {list(ours.values())} and {list(theirs.values())}"
            )
        pairs = []
        for key, tensor in found.items():
            pair = _without_padding(tensor, expected[key].to(tensor.device), isinstance(key, str))
            pairs.append([t.to(torch.promote_types(t.dtype, torch.float32)) for t in pair])
        if isinstance(next(iter(found)), str):
            return torch.stack([divergence(*pair) for pair in pairs]).mean()
        error = torch.stack([nn.functional.mse_loss(a, b, reduction="sum") for a, b in pairs]).sum()
        return error / torch.stack([pair[1].square().sum() for pair in pairs]).sum().clamp(min=1e-30)

    def _expected(self, batch: Batch) -> Any:
        if batch.expected is not None:
            return batch.expected
        weight = next(self._teacher.parameters(), torch.zeros(()))
        as_it_is = torch.autocast(weight.device.type, enabled=False)
        padding = Padding()
        with (
            torch.no_grad(),
            contextlib.nullcontext() if weight.dtype is torch.float32 else as_it_is,
            contextlib.nullcontext() if self._loss else padding.following(self._teacher),
        ):
            output = _call(self._teacher, batch)

        def filled(tensor: Tensor, value: float) -> Tensor:
            where = padding.marks.padding(tensor)  # all of it, where a model pools at a padded place
            return tensor if where is None or where.all() else tensor.masked_fill(where, value)

        expected = output if self._loss else _compared(output)
        tensors = list(tensors_in(expected))
        if not all(bool((filled(t, 0) < torch.inf).all()) for t in tensors if t.is_floating_point()):
            raise ValueError(f"the teacher's output on {batch.name} holds NaN or infinity")
        if not self._loss:
            expected = {key: filled(tensor, torch.nan) for key, tensor in expected.items()}
        if (size := sum(t.nbytes for t in tensors)) <= self._room:
            batch.expected, self._room = expected, self._room - size
        return expected


def _call(model: nn.Module, batch: Batch) -> Any:
    sample = Sample(model, batch.inputs, batch.name)
    try:
        return run(sample, torch.is_grad_enabled())
    except Exception as error:
        raise sample.rejection(error) from error


def _compared(output: Any) -> dict[str | int, Tensor]:
    """The logits by name, if there are any. Else the floating tensors by position, less a loss among them."""
    named = output.items() if isinstance(output, Mapping) else ()
    logits = {key: t for key, t in named if str(key).endswith("logits") and isinstance(t, Tensor)}
    if logits and all(t.ndim in (2, 3) and t.shape[-1] > 1 for t in logits.values()):
        return logits
    tensors = [t for t in tensors_in(logits or output) if t.is_floating_point() and t.numel()]
    return dict(enumerate([t for t in tensors if t.ndim] or tensors))


def _without_padding(found: Tensor, expected: Tensor, are_logits: bool) -> list[Tensor]:
    """Padding is whole rows, or else entries, as in the logits of where an answer starts."""
    is_padding = expected.isnan()
    if not is_padding.any():
        return [found, expected]
    rows, neutral = ~is_padding.all(-1), -torch.inf if are_logits else 0
    return [t[rows].masked_fill(is_padding[rows], neutral) for t in (found, expected)]


def divergence(logits: Tensor, expected: Tensor) -> Tensor:
    """Kullback-Leibler, averaged over the rows. A class that is forbidden has a logit of minus infinity."""
    ours, theirs = (t.log_softmax(-1).clamp(min=-1e4).flatten(0, -2) for t in (logits, expected))
    return nn.functional.kl_div(ours, theirs, reduction="sum", log_target=True) / max(1, len(ours))
