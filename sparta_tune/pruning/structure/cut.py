"""A model's linear layers at a smaller size. They stand in for its own, whose weights stay as they are."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from sparta_tune.model.samples.sample import floating, tensors_in
from sparta_tune.pruning.structure.sublayers import Sublayer, matrix

_ROUNDING = 1e-3


@dataclass(frozen=True)
class Part:
    """What is left of one layer."""

    weight: Tensor
    bias: Tensor | None
    rows: Tensor
    columns: Tensor
    """Where they lie in the whole weight."""
    keep: Tensor | None = None
    """True where the weight may differ from zero."""

    @property
    def tensors(self) -> list[Tensor]:
        return [self.weight] if self.bias is None else [self.weight, self.bias]

    def map(self, function: Callable[[Tensor], Tensor]) -> Self:
        bias = None if self.bias is None else function(self.bias.detach())
        return replace(self, weight=function(self.weight.detach()), bias=bias)

    def with_rows(self, kept: Tensor) -> Self:
        keep = None if self.keep is None else self.keep[kept]
        return replace(self.map(lambda tensor: tensor[kept]), rows=self.rows[kept], keep=keep)


class Cut:
    """At first it shares the model's memory. Products are in `dtype`, or else in each input's own."""

    def __init__(self, sublayers: list[Sublayer], layers: Iterable[Any], dtype: torch.dtype | None) -> None:
        self.sublayers, self.dtype = sublayers, dtype
        self.parts = {layer: _whole(layer) for layer in layers}
        self.groups = {sublayer: torch.arange(sublayer.groups) for sublayer in sublayers}
        """Those that each has. One that is gone holds a last group, with a reader of zeros."""
        self.gone: frozenset[Sublayer] = frozenset()
        self._wide = frozenset(sublayers)
        """Those that the model's code insists on seeing at their full width, with zeros for what is cut."""

    def kept(self, sublayer: Sublayer) -> int:
        return 0 if sublayer in self.gone else len(self.groups[sublayer])

    def copy(self, function: Callable[[Tensor], Tensor] = torch.clone) -> Self:
        twin = copy.copy(self)
        twin.parts, twin.groups = {k: part.map(function) for k, part in self.parts.items()}, dict(self.groups)
        return twin

    def renewed(self) -> Self:
        """A copy of an uncut one, with the model's own weights in full precision."""
        twin = self.copy(lambda tensor: tensor)
        twin.parts = {layer: _trainable(_whole(layer)) for layer in self.parts}
        return twin

    def keep(self, sublayer: Sublayer, kept: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        """`kept` counts in the groups that it has, in order. `weight` and `bias` are its reader's."""
        reader, mask = self.parts[sublayer.reader], None
        if not len(kept):
            self.gone |= {sublayer}
            kept, weight = kept.new_zeros(1), weight.new_zeros(len(weight), sublayer.size)
            mask = torch.zeros_like(weight, dtype=torch.bool)
        columns = reader.columns.view(-1, sublayer.size)[kept].flatten()
        self.parts[sublayer.reader] = Part(weight, bias, reader.rows, columns, mask)
        groups = self.groups[sublayer] = self.groups[sublayer][kept.cpu()]
        for writer, owners in sublayer.writers.items():
            own = owners[self.parts[writer].rows.cpu()]
            self.parts[writer] = self.parts[writer].with_rows(torch.isin(own, groups) | (own < 0))

    def find_narrow(self, run: Callable[[], Any]) -> None:
        """Try the neurons and then the heads at half their width, to see if the model's code takes that."""
        for size in sorted({sublayer.size for sublayer in self.sublayers}):
            some, trial = (
                {one for one in self.sublayers if one.size == size},
                self.copy(lambda tensor: tensor),
            )
            for sublayer in some:
                weight, kept = trial.parts[sublayer.reader].weight, torch.arange(1, sublayer.groups, 2)
                trial.keep(sublayer, kept, weight.unflatten(1, (-1, size))[:, kept].flatten(1), None)
            trial.dtype, trial._wide = None, frozenset(self.sublayers)
            with torch.no_grad(), trial.applied():
                expected = floating(tensors_in(run()))
            trial._wide -= some
            with contextlib.suppress(Exception), torch.no_grad(), trial.applied():
                pairs = zip(floating(tensors_in(run())), expected, strict=True)
                if all(torch.allclose(a, b, _ROUNDING, _ROUNDING, equal_nan=True) for a, b in pairs):
                    self._wide -= some

    @contextlib.contextmanager
    def applied(self) -> Iterator[None]:
        gathering = {sublayer.reader for sublayer in self._wide}
        scattering = {writer for sublayer in self._wide for writer in sublayer.writers}
        with contextlib.ExitStack() as stack:
            for layer in self.parts:
                own = vars(layer)
                undo = functools.partial(own.update, forward=own["forward"]) if "forward" in own else None
                stack.callback(undo or functools.partial(own.pop, "forward"))
                own["forward"] = functools.partial(
                    self._forward, layer, layer in gathering, layer in scattering
                )
            yield

    def _forward(self, layer: Any, gathers: bool, scatters: bool, *args: Tensor, **kwargs: Tensor) -> Tensor:
        (x,), part = (*args, *kwargs.values()), self.parts[layer]
        x = x.index_select(-1, part.columns) if gathers and len(part.columns) < x.shape[-1] else x
        y = nn.functional.linear(*(t.to(self.dtype or x.dtype) for t in (x, *part.tensors))).to(x.dtype)
        if scatters and len(part.rows) < (width := len(matrix(layer))):
            return y.new_zeros(*y.shape[:-1], width).index_copy(-1, part.rows, y)
        return y

    def own(self, layer: nn.Module, x: Tensor, axis: str) -> Tensor:
        """Of a value that may be at the full width, the "rows" or "columns" that the layer has."""
        kept: Tensor = getattr(self.parts[layer], axis)
        return x if x.shape[-1] == len(kept) else x.index_select(-1, kept)

    def write(self) -> None:
        """Into the model's own weights, with zeros for what is cut."""
        dead = {writer for sublayer in self.gone for writer in sublayer.writers}
        for layer, part in self.parts.items():
            with torch.inference_mode(layer.weight.is_inference()), torch.no_grad():
                weight = torch.zeros_like(matrix(layer))
                weight[part.rows[:, None], part.columns] = part.weight.to(weight)
                matrix(layer).copy_(weight.zero_() if layer in dead else weight)
                if part.bias is not None:
                    layer.bias.zero_().index_copy_(0, part.rows, part.bias.to(layer.bias))


def _whole(layer: Any) -> Part:
    weight = matrix(layer)
    rows, columns = (torch.arange(size, device=weight.device) for size in weight.shape)
    return Part(weight, None if layer.bias is None else layer.bias.detach(), rows, columns)


def _trainable(part: Part) -> Part:
    """A copy in float32 or more, whose zeros stay if it is pruned already."""
    dtype = torch.promote_types(part.weight.dtype, torch.float32)
    part = part.map(lambda tensor: tensor.to(dtype, memory_format=torch.contiguous_format, copy=True))
    is_pruned = part.weight.count_nonzero() < 0.95 * part.weight.numel()
    return replace(part, keep=part.weight != 0 if is_pruned else None)
