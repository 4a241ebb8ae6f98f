"""The copy of a pruned model that `recover` trains, with its optimizer and its zeros."""

import contextlib
import copy
import functools
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor, nn

from sparta_tune.pruning.adam import MaskedAdam
from sparta_tune.pruning.targets import Target, mask_of
from sparta_tune.sparsifiers.initialisers import topk
from sparta_tune.sparsifiers.shapers import ScoreShaper
from sparta_tune.torch_internals import map_tensors

_EMBEDDINGS = (nn.Embedding, nn.EmbeddingBag)
_PRUNED = 0.05
"""The share of zeros from which a weight counts as pruned."""


def copy_of(model: nn.Module, user: str) -> nn.Module:
    try:
        return copy.deepcopy(model)
    except (RuntimeError, TypeError) as error:
        raise ValueError(
            f"{user} works on copies of the model, and this one cannot be copied ({error!s:.100}). If a "
            "weight is computed, make it plain first with torch.nn.utils.prune.remove or remove_weight_norm"
        ) from error


class Student:
    """Outside of `on_trial`, the model itself holds the best weights so far."""

    def __init__(self, model: nn.Module, learning_rate: float) -> None:
        self.module = copy_of(model, "recover").eval()
        if any(map(_is_narrow, model.parameters())):  # too few digits for a small step
            for tensor in (*self.module.parameters(), *self.module.buffers()):
                tensor.data = _widened(tensor.data)
            self.module.register_forward_pre_hook(
                lambda _, args, kwargs: map_tensors(functools.cache(_widened), (args, kwargs)),
                with_kwargs=True,
            )
        # Embeddings are left: a step would reach only the words in the data, and double the cost.
        tables = {p for m in self.module.modules() if isinstance(m, _EMBEDDINGS) for p in m.parameters()}
        self._originals: dict[Tensor, Tensor] = {}
        for ours, theirs in zip(self.module.parameters(), model.parameters(), strict=True):
            if ours.requires_grad_(ours.requires_grad and ours not in tables).requires_grad:
                self._originals[ours] = theirs
        if not self._originals:
            raise ValueError("the model has no parameter to train, apart from embeddings: none requires grad")
        self._best = self._copy_of_weights()
        self._keep = {p: (p != 0).to(p.dtype) for p in self._originals if p.ndim > 1 and not p.all()}
        self._targets = {
            Target(f"{name}.{field}".lstrip("."), module, weight): 1 - float(self._keep[weight].mean())
            for name, module in self.module.named_modules()
            for field, weight in module.named_parameters(recurse=False)
            if weight in self._keep and self._keep[weight].mean() <= 1 - _PRUNED
        }
        """Each pruned weight, with the sparsity that it starts at."""
        self.optimizer = MaskedAdam(self._originals, self._keep, learning_rate)

    def falls_short_of(self, sparsity: float, shaper: ScoreShaper | None) -> bool:
        """Whether any weight has to go for that."""
        if not self._targets:
            raise ValueError("sparsity raises that of the pruned layers, and there are none: prune first")
        dropped = [target.weight[~mask_of(target, topk, sparsity, shaper)].any() for target in self._targets]
        return any(
            gone and start < sparsity for gone, start in zip(dropped, self._targets.values(), strict=True)
        )

    @torch.no_grad()
    def prune(self, sparsity: float, share: float, shaper: ScoreShaper | None) -> None:
        """Go `share` of the way to `sparsity`, dropping what the optimizer's curvature says matters least."""
        for target, start in self._targets.items():
            if start < sparsity:
                state = self.optimizer.state.get(target.weight, {})
                score = target.weight * state["exp_avg_sq"].pow(0.25) if state else target.weight
                level = sparsity if share == 1 else start + (sparsity - start) * share
                mask = mask_of(Target(target.name, target.module, score), topk, level, shaper)
                keep = self._keep[target.weight].mul_(mask)
                for tensor in (target.weight, *([state["exp_avg"]] if state else [])):
                    tensor.mul_(keep)

    @contextlib.contextmanager
    def on_trial(self) -> Iterator[None]:
        """The model has the copy's weights, in its own dtype. It keeps them only after a `commit`."""
        try:
            _copy((theirs, ours) for ours, theirs in self._originals.items())
            yield
        finally:
            self.settle()

    def commit(self) -> None:
        self._best = self._copy_of_weights()

    def settle(self) -> None:
        _copy(self._best)

    def _copy_of_weights(self) -> list[tuple[Tensor, Tensor]]:
        return [(weight, weight.detach().clone()) for weight in self._originals.values()]

    def revert(self) -> None:
        _copy(self._originals.items())
        self.optimizer.state.clear()


def _is_narrow(tensor: Tensor) -> bool:
    return tensor.is_floating_point() and tensor.itemsize < 4


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if _is_narrow(tensor) else tensor


def _copy(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for to, source in pairs:
        with torch.inference_mode(to.is_inference()), torch.no_grad():
            to.copy_(source)
