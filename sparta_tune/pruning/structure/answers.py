"""What a model's outputs say: labels, scores or embeddings, a row for each answer, with padding left out."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.model.samples.sample import floating, tensors_in
from sparta_tune.pruning.distillation import divergence
from sparta_tune.pruning.padding import Padding
from sparta_tune.pruning.structure.sublayers import hooked

LABELS, SCORES, EMBEDDINGS = "labels", "scores", "embeddings"
_TEMPERATURE = 2.0
"""So that a sure answer still teaches something."""
_FORBIDDEN = -1e4
_NAMED = [
    ("sentence_embedding", EMBEDDINGS),
    ("scores", LABELS),
    ("logits", LABELS),
    ("_embeds", EMBEDDINGS),
    ("last_hidden_state", EMBEDDINGS),
]
"""The ends of outputs' names, from the most telling."""


@dataclass(eq=False)
class Batch:
    run: Callable[[nn.Module], Any]
    name: str
    may_be_padded: bool = True
    padding: list[Tensor | None] | None = None
    """Where each output is, once the batch has been run."""


class Answers:
    """`pooling` makes an embedding of tokens: by their "mean", or by the "first" or the "last"."""

    def __init__(self, model: nn.Module, batch: Batch, pooling: str = "mean") -> None:
        self.model, self.pooling = model, pooling
        self._spreads: list[float] = []
        last: list[Tensor] = []
        layers = [module for module in model.modules() if isinstance(module, nn.Linear)]
        with torch.no_grad(), hooked(layers, lambda layer, x, y: last.__setitem__(slice(None), [y])):
            output = batch.run(model)
        names = [str(key) for key in output if isinstance(output[key], Tensor)] if _is_named(output) else []
        matches = (([name for name in names if name.endswith(end)], kind) for end, kind in _NAMED)
        self._names, kind = next((match for match in matches if match[0]), ([], ""))
        if not (tensors := self._tensors(output)):
            raise ValueError(f"the model's output on {batch.name} holds no floating tensor to judge it by")
        first, problem = tensors[0], getattr(getattr(model, "config", None), "problem_type", None)
        self._are_probabilities = _are_probabilities(first)
        self.kind = kind or (LABELS if _are_logits(first, last) else EMBEDDINGS)
        if first.ndim == 1 or first.shape[-1] == 1 or problem in ("regression", "multi_label_classification"):
            self.kind = (
                SCORES if first.ndim == 1 or first.shape[-1] == 1 or self.kind == LABELS else self.kind
            )
        self.is_pooled = self.kind == EMBEDDINGS and first.ndim == 3

    def of(self, batch: Batch) -> list[Tensor]:
        """Runs the model as it is now."""
        if batch.may_be_padded and batch.padding is None:
            padding = Padding()
            with padding.following(self.model):
                tensors = self._tensors(batch.run(self.model))
            found = [padding.marks.padding(tensor) for tensor in tensors]
            found = [None if where is None or where.all() else where for where in found]
            batch.padding = [w.all(-1, keepdim=True) if w is not None and w.ndim > 2 else w for w in found]
        else:
            tensors = self._tensors(batch.run(self.model))
        return list(map(self._rows, tensors, batch.padding or [None] * len(tensors)))

    def _tensors(self, output: Any) -> list[Tensor]:
        if self._names:
            return [output[name] for name in self._names]
        return [tensor for tensor in floating(tensors_in(output)) if tensor.ndim][:1]

    def _rows(self, tensor: Tensor, padding: Tensor | None) -> Tensor:
        tensor = tensor.to(torch.promote_types(tensor.dtype, torch.float32))
        if self.kind == LABELS and self._are_probabilities:
            tensor = tensor.clamp(min=1e-30).log()
        if self.is_pooled and tensor.ndim == 3:
            real = torch.ones_like(tensor[..., :1]) if padding is None else (~padding).to(tensor)
            if self.pooling != "mean":
                place = real.cumsum(1)
                real = real * (place == (1 if self.pooling == "first" else place[:, -1:]))
            return (tensor.where(real > 0, 0)).sum(1) / real.sum(1).clamp(min=1)
        if tensor.ndim < 3:
            rows = (
                tensor if padding is None or self.kind != LABELS else tensor.masked_fill(padding, _FORBIDDEN)
            )
            return rows.reshape(len(tensor), -1)
        if self.kind == EMBEDDINGS:
            return tensor.flatten(1)
        return tensor.flatten(0, -2) if padding is None else tensor[~padding[..., 0]]

    def measure_spread(self, dense: list[list[Tensor]]) -> None:
        """From the dense model's answers on some batches. Squared errors are relative to it."""
        parts = [] if self.kind == LABELS else [torch.cat(own) for own in zip(*dense, strict=True)]
        self._spreads = [float(p.var(0, correction=0).sum()) or float(p.square().sum()) or 1.0 for p in parts]

    def loss(self, found: list[Tensor], dense: list[Tensor]) -> Tensor:
        pairs = list(zip(found, dense, strict=True))
        if self.kind == LABELS:
            losses = [_TEMPERATURE**2 * divergence(a / _TEMPERATURE, b / _TEMPERATURE) for a, b in pairs]
        else:
            spreads = self._spreads or [1.0] * len(pairs)
            losses = [
                (a - b).square().sum(1).mean() / own for (a, b), own in zip(pairs, spreads, strict=True)
            ]
        return torch.stack(losses).mean()

    def probe(self, found: list[Tensor], chance: torch.Generator) -> Tensor:
        """A random sum of the answers, whose gradient's covariance is the curvature of `loss`."""
        total = found[0].new_zeros(())
        for rows in found:
            noise = torch.randn(rows.shape, generator=chance).to(rows)
            if self.kind == LABELS:
                rows = (rows / _TEMPERATURE).log_softmax(-1).clamp(min=_FORBIDDEN)
                noise *= (rows.detach() / 2).exp()
            total = total + (rows * noise).sum()
        return total


def _is_named(output: Any) -> bool:
    return isinstance(output, Mapping) and all(isinstance(key, str) for key in output)


def _are_probabilities(tensor: Tensor) -> bool:
    return bool(tensor.ndim > 1 and (tensor >= 0).all() and ((tensor.float().sum(-1) - 1).abs() < 1e-2).all())


def _are_logits(tensor: Tensor, last: list[Tensor]) -> bool:
    """Whether it is the last linear layer's output, but for a softmax."""
    if not last or last[0].shape != tensor.shape:
        return False
    return any(torch.allclose(tensor, y) for y in (last[0], last[0].softmax(-1), last[0].log_softmax(-1)))
