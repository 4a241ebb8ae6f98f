"""A given mask hides weights from its layer and leaves them in place. Other readers must not find them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sparta_tune.runtime.tensors import has_memory
from sparta_tune.runtime.weights import DenseWeight
from sparta_tune.torch_internals import read_address


@dataclass(frozen=True)
class Readers:
    """Who else uses a layer's weight. `tune` finds out."""

    parent: bool = False
    tied: bool = False


def hides(weights: Sequence[DenseWeight], tensor: Tensor) -> bool:
    """Whether these parts of one parameter have given masks over non-zero values."""
    is_given = (
        bool(weights) and weights[0].imposed and has_memory(tensor) and tensor.shape == weights[0].shape
    )
    return is_given and not all(weight.is_zero_outside(tensor) for weight in weights)


def kept(weights: Sequence[DenseWeight], device: Any = None) -> Tensor:
    return torch.cat([weight.stored_mask.to_dense(device) for weight in weights])


def require_no_bypass(weights: Sequence[DenseWeight], tensor: Tensor, readers: Readers) -> None:
    if readers.parent and hides(weights, tensor):
        raise ValueError(
            "the mask covers non-zero weights, but the model reads that weight itself and would bypass "
            "the mask; set those weights to zero first"
        )


def save(
    state: dict[str, Any], key: str, weights: Sequence[DenseWeight], tensor: Tensor, readers: Readers
) -> None:
    """Make the layer's entry of a `state_dict` the weight that it computes with.

    A weight that is computed, or that another layer needs whole, gets its mask as one more entry. Only a
    layer with that mask accepts it.
    """
    if hides(weights, tensor):
        stored = key if key in state else f"{key}_orig"  # as torch's pruning calls it
        others = (t for name, t in state.items() if name != stored and has_memory(t))
        is_shared = readers.tied or any(read_address(t) == read_address(tensor) for t in others)
        if is_shared or not (key in state or f"{key}_mask" in state):
            state[f"{key}_given_mask"] = kept(weights)
        else:
            state[stored] = state[stored].where(kept(weights, tensor.device), 0)


def accept(state: dict[str, Any], key: str, weights: Sequence[DenseWeight]) -> None:
    """Take the layer's own mask out of a `state_dict` that is being loaded."""
    mask = state.get(f"{key}_given_mask")
    if mask is not None and weights and weights[0].imposed and torch.equal(mask.cpu(), kept(weights)):
        del state[f"{key}_given_mask"]


class SharingLayer(nn.Module):
    """A layer that masks another layer's weight as it reads it."""

    weight: nn.Parameter
    bias: nn.Parameter | None
    operator: Any
    readers = Readers()

    @property
    def _weights(self) -> list[DenseWeight]:
        return [self.operator.weight] if self.operator else []

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if not keep_vars:  # a tracer asks for the parameters themselves
            save(destination, f"{prefix}weight", self._weights, self.weight, self.readers)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        accept(state_dict, f"{prefix}weight", self._weights)
        super()._load_from_state_dict(state_dict, prefix, *arguments)
