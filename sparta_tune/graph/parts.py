"""Some of a linear layer's outputs, from some of its inputs: what is left of it where the rest is dead."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node
from torch.nn.functional import linear

from sparta_tune.graph.nodes import layer_of
from sparta_tune.masks import Mask
from sparta_tune.ops.propagation import entries_within, part_of
from sparta_tune.runtime.linear import Linear
from sparta_tune.runtime.validity import Watcher


def linear_of(node: Node) -> Linear | None:
    return layer if isinstance(layer := layer_of(node), Linear) else None


def matrix_of(layer: Linear | None, weight: Tensor) -> Tensor:
    """The `(out, in)` matrix that a parameter stands for."""
    return layer.weight.operand(weight.detach()) if layer else weight.detach()


@dataclass(frozen=True)
class Part:
    layer: Linear | None
    """None where it is not tuned."""
    flags: tuple[bytes, bytes]
    """Whether each output is computed, and whether each input is given."""

    @property
    def kept(self) -> list[np.ndarray]:
        return [np.frombuffer(own, bool).copy() for own in self.flags]

    @property
    def _is_sparse(self) -> bool:
        return bool(self.layer and self.layer.weight.mask.sparsity)

    def mask(self) -> Mask:
        if self.layer and self._is_sparse:
            return part_of(self.layer.weight.mask, *self.kept)
        return Mask(np.ones([own.sum() for own in self.kept], bool))

    def values(self, weight: Tensor) -> Tensor | None:
        """The weight at `mask`, or None if it has outgrown that."""
        if not (self.layer and self._is_sparse):
            return self.matrix(weight).reshape(-1)
        found, mask = self.layer.weight.kept(weight), self.layer.weight.mask
        return None if found is None else found[torch.from_numpy(entries_within(mask, *self.kept))]

    def matrix(self, weight: Tensor) -> Tensor:
        rows, columns = self.kept
        return _taken(_taken(matrix_of(self.layer, weight), 0, rows), 1, columns)

    def bias(self, bias: Tensor) -> Tensor:
        return _taken(bias.detach(), 0, self.kept[0])


def _taken(tensor: Tensor, axis: int, flags: np.ndarray) -> Tensor:
    """One run of channels is a view."""
    places = np.flatnonzero(flags)
    if places[-1] - places[0] + 1 == len(places):
        return tensor.narrow(axis, int(places[0]), len(places))
    return tensor.index_select(axis, torch.from_numpy(places).to(tensor.device))


class PartCall:
    """The target of a part's node, with the arguments `x, weight, bias`: a smaller dense layer."""

    __name__ = "part"

    def __init__(self, part: Part) -> None:
        self.part, self._watcher = part, Watcher()
        self._small: tuple[object, Any, Any] = None, None, None

    def __call__(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        token, small = self._watcher.look(weight, *[bias] * (bias is not None)), self._small  # type: ignore[arg-type]
        if token is not small[0]:
            self._small = small = (
                token,
                self.part.matrix(weight),
                None if bias is None else self.part.bias(bias),
            )
        return linear(x, small[1], small[2])
