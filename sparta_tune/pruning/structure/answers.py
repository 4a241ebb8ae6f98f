"""What a model's outputs say: labels, scores or embeddings, a row for each answer, with padding left out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from sparta_tune.model.fusion.preparing import batch_axis
from sparta_tune.model.samples.sample import floating, tensors_in
from sparta_tune.pruning.distillation import divergence
from sparta_tune.pruning.padding import Padding
from sparta_tune.pruning.structure.sublayers import hooked

LABELS, SCORES, EMBEDDINGS = "labels", "scores", "embeddings"
_TEMPERATURE = 2.0
"""So that a sure answer still teaches something."""
_FORBIDDEN = -1e4
_NAMED = [
    {"sentence_embedding": EMBEDDINGS},
    {"scores": LABELS},
    {"logits": LABELS, "_boxes": SCORES, "_embeds": EMBEDDINGS},
    {"last_hidden_state": EMBEDDINGS},
]
"""The ends of the names that Hugging Face's libraries give outputs. The first group that matches counts."""
_ASIDES = ("past_key_values", "hidden_states", "attentions", "encoder_last_hidden_state")


@dataclass(eq=False)
class Batch:
    run: Callable[[nn.Module], Any]
    name: str
    may_be_padded: bool = True
    padding: list[Tensor | None] | None = None
    """Where each output is, once the batch has been run."""


class Reading(NamedTuple):
    """One way to take one output."""

    key: str | int
    """Its name, or its place among the floating tensors."""
    kind: str
    are_probabilities: bool = False


class Answers:
    """`pooling` makes an embedding of tokens: by their "mean", or by the "first" or the "last"."""

    def __init__(self, model: nn.Module, batch: Batch, pooling: str = "mean") -> None:
        self.model, self.pooling, self._axis = model, pooling, batch_axis(model)
        self._spreads: list[float] = []
        ends: list[Tensor] = []
        layers = [module for module in model.modules() if isinstance(module, nn.Linear)]

        def note(layer: nn.Module, x: Tensor, y: Tensor) -> None:
            ends[:] = [*ends[-7:], y.clone()]

        with torch.no_grad(), hooked(layers, note):
            output = batch.run(model)
        problem = getattr(getattr(model, "config", None), "problem_type", None)
        self.readings: list[Reading] = []
        for key, kinds in (_by_name(output) or _by_looks(output, ends)).items():
            tensor = _tensor(output, key)
            is_scored = problem in ("regression", "multi_label_classification") and LABELS in kinds
            kinds = [SCORES] if is_scored or tensor.ndim == 1 or tensor.shape[-1] == 1 else kinds
            self.readings += [Reading(key, kind, _are_probabilities(tensor)) for kind in kinds]
        if not self.readings:
            raise ValueError(f"the model's output on {batch.name} holds no floating tensor to judge it by")
        if any(_tensor(output, reading.key).isnan().all() for reading in self.readings):
            raise ValueError(f"the model's output on {batch.name} is NaN")
        self.is_pooled = any(r.kind == EMBEDDINGS and _tensor(output, r.key).ndim == 3 for r in self.readings)

    @property
    def kinds(self) -> list[str]:
        return [reading.kind for reading in self.readings]

    def of(self, batch: Batch) -> list[Tensor]:
        """For each reading. It runs the model as it is now."""
        if batch.may_be_padded and batch.padding is None:
            padding = Padding()
            with padding.following(self.model):
                output = batch.run(self.model)
            found = [padding.marks.padding(_tensor(output, reading.key)) for reading in self.readings]
            found = [None if where is None or where.all() or where.ndim > 3 else where for where in found]
            batch.padding = [w.all(-1, keepdim=True) if w is not None and w.ndim > 2 else w for w in found]
        else:
            output = batch.run(self.model)
        pairs = zip(self.readings, batch.padding or [None] * len(self.readings), strict=True)
        return [self._rows(reading, _tensor(output, reading.key), where) for reading, where in pairs]

    def _rows(self, reading: Reading, tensor: Tensor, padding: Tensor | None) -> Tensor:
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        if reading.kind == LABELS and reading.are_probabilities:
            tensor = tensor.clamp(min=1e-30).log()
        if tensor.ndim < 3:
            if padding is not None and reading.kind == LABELS:
                tensor = tensor.masked_fill(padding, _FORBIDDEN)
            return tensor.reshape(len(tensor), -1)
        if tensor.ndim > 3:  # an image, whose channels come first
            return tensor.flatten(1) if reading.kind == EMBEDDINGS else tensor.movedim(1, -1).flatten(0, -2)
        if reading.kind != EMBEDDINGS:
            return tensor.flatten(0, 1) if padding is None else tensor[~padding[..., 0]]
        real, along = torch.ones_like(tensor[..., :1]) if padding is None else ~padding, 1 - self._axis
        if self.pooling != "mean":
            place = real.cumsum(along)
            real = real * (place == (1 if self.pooling == "first" else place.amax(along, keepdim=True)))
        return tensor.where(real > 0, 0).sum(along) / real.sum(along).clamp(min=1)

    def measure_spread(self, dense: list[list[Tensor]]) -> None:
        """From the dense model's answers on some batches. Squared errors are relative to it."""
        self._spreads = []
        for kind, own in zip(self.kinds, zip(*dense, strict=True), strict=True):
            rows = torch.zeros(1, 1) if kind == LABELS else torch.cat(own)
            self._spreads.append(float(rows.var(0, correction=0).sum()) or float(rows.square().sum()) or 1.0)

    def loss(self, found: list[Tensor], dense: list[Tensor]) -> Tensor:
        losses = [
            _TEMPERATURE**2 * divergence(ours / _TEMPERATURE, theirs / _TEMPERATURE)
            if kind == LABELS
            else (ours - theirs).square().sum(1).mean() / spread
            for kind, spread, ours, theirs in zip(self.kinds, self._scales, found, dense, strict=True)
        ]
        return torch.stack(losses).mean()

    def probe(self, found: list[Tensor], chance: torch.Generator) -> Tensor:
        """A random sum of the answers, whose gradient's covariance is the curvature of `loss`."""
        total = found[0].new_zeros(())
        for kind, spread, rows in zip(self.kinds, self._scales, found, strict=True):
            noise = torch.randn(rows.shape, generator=chance).to(rows) / spread**0.5
            if kind == LABELS:
                rows = (rows / _TEMPERATURE).log_softmax(-1).clamp(min=_FORBIDDEN)
                noise *= _TEMPERATURE * (rows.detach() / 2).exp()
            total = total + (rows * noise).sum()
        return total

    @property
    def _scales(self) -> list[float]:
        return self._spreads or [1.0] * len(self.readings)


def _by_name(output: Any) -> dict[str | int, list[str]]:
    """A dict of the user's own counts only where every tensor in it has such a name."""
    names = [key for key in output if isinstance(output[key], Tensor)] if isinstance(output, Mapping) else []
    is_own = type(output) is dict and "attention_mask" not in output
    for group in _NAMED:
        found = {name: [kind] for name in names for end, kind in group.items() if str(name).endswith(end)}
        if found and not (is_own and len(found) < len(_others(output))):
            return found
    return {}


def _by_looks(output: Any, ends: list[Tensor]) -> dict[str | int, list[str]]:
    """What comes straight from a linear layer may be labels or a regression, and is held to both."""
    return {
        at: [LABELS, SCORES] if any(_is_from(tensor, end) for end in ends) else [EMBEDDINGS]
        for at, tensor in enumerate(_others(output))
    }


def _others(output: Any) -> list[Tensor]:
    if isinstance(output, Mapping):
        output = [value for key, value in output.items() if key not in _ASIDES]
    return [tensor for tensor in floating(tensors_in(output)) if tensor.ndim]


def _tensor(output: Any, key: str | int) -> Tensor:
    found: Tensor = output[key] if isinstance(key, str) else _others(output)[key]
    return found


def _are_probabilities(tensor: Tensor) -> bool:
    return bool(tensor.ndim > 1 and (tensor >= 0).all() and ((tensor.float().sum(-1) - 1).abs() < 1e-2).all())


def _is_from(tensor: Tensor, y: Tensor) -> bool:
    """But for a softmax or a sigmoid."""
    forms = (y, y.softmax(-1), y.log_softmax(-1), y.sigmoid()) if y.shape == tensor.shape else ()
    return any(torch.allclose(tensor, form.to(tensor)) for form in forms)
